//! The git client at the other end of our standard streams, before git has said anything to it.

use std::io::{ErrorKind, Write};
use std::time::{Duration, Instant};

use super::classify::{Invocation, Service};
use super::packets::{is_cheap_request, packets};
use crate::pool::{Presence, Progress};
use crate::sys::fd::{self, Raw, STDIN, STDOUT, Watch};

/// How long a stateless request may take to start arriving. Git could do nothing in that time either.
const ARRIVES_WITHIN: Duration = Duration::from_secs(1);
const LONGEST_PACKET: usize = 65520;

pub struct Client<'a> {
    call: &'a Invocation<'a>,
    /// Under HTTP and `git daemon`, stderr leads only to the server's log.
    reads_stderr: bool,
    /// Whether the end of its input would mean that it has gone. A stateless request ends normally.
    input_tells: bool,
}

impl<'a> Client<'a> {
    pub fn new(call: &'a Invocation<'a>, reads_stderr: bool) -> Self {
        Self { call, reads_stderr, input_tells: !call.stateless && !call.advertises }
    }

    /// Whether it asks only for refs. Its input is looked at, not read.
    pub fn asks_little(&self) -> bool {
        if self.call.advertises || !self.call.stateless {
            return self.call.advertises;
        }
        let protocol = std::env::var("GIT_PROTOCOL").unwrap_or_default();
        let protocol_2 =
            self.call.service == Service::UploadPack && protocol.split(':').any(|part| part == "version=2");
        let deadline = Instant::now() + ARRIVES_WITHIN;
        let mut start = [0; 1024];
        while let Some(time) = deadline.checked_duration_since(Instant::now()) {
            let mut input = [Watch::new(STDIN, libc::POLLIN | libc::POLLRDHUP)];
            fd::wait(&mut input, time);
            let length = match fd::peek(STDIN, &mut start) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                Ok(0) | Err(_) => break,
                Ok(length) => length,
            };
            match is_cheap_request(&start[..length], protocol_2) {
                Some(cheap) => return cheap,
                None if length == start.len() || input[0].hung_up() => break,
                // Half a packet has come, and poll cannot wait for the rest of unread data.
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        false
    }

    /// Sends `reason` in the one form that this client will show.
    pub fn refuse(&self, reason: &str) {
        let line = format!("git-throttle: {reason}\n");
        let mut request = Vec::new();
        if self.call.stateless && !self.call.advertises {
            // A server that cannot deliver the whole request reports that, and not our answer.
            drain(&mut request, Duration::from_secs(60), |_| false);
        }
        // The reply to a push is read through the side band, if the push asked for one.
        let has_band = |packet: &[u8]| packet.windows(9).any(|word| word == b"side-band");
        let banded = self.call.service == Service::ReceivePack && packets(&request).flatten().any(has_band);
        let (kind, end) = if banded { ("\x03", "0000") } else { ("ERR ", "") };
        let packet = format!("{:04x}{kind}{line}{end}", 4 + kind.len() + line.len());
        if Raw(STDOUT).write_all(packet.as_bytes()).is_ok() && self.call.service == Service::UploadArchive {
            // This client talks first, and would die of SIGPIPE if we left before it had finished.
            drain(&mut request, ARRIVES_WITHIN, |request| request.ends_with(b"0000"));
        }
    }
}

/// Reads the input to its end, or until it is `complete`, idle or out of time. Keeps the start of it.
fn drain(start: &mut Vec<u8>, patience: Duration, complete: impl Fn(&[u8]) -> bool) {
    let deadline = Instant::now() + patience;
    let mut buffer = vec![0; LONGEST_PACKET];
    while !complete(start)
        && Instant::now() < deadline
        && fd::readable(STDIN, patience.min(Duration::from_secs(5)))
    {
        let Ok(length @ 1..) = nix::unistd::read(STDIN, &mut buffer) else { break };
        start.extend(buffer[..length].iter().take((2 * LONGEST_PACKET).saturating_sub(start.len())));
    }
}

impl Presence for Client<'_> {
    fn watches(&self) -> Vec<Watch> {
        let input = self.input_tells.then(|| Watch::new(STDIN, libc::POLLRDHUP));
        [Watch::new(STDOUT, 0)].into_iter().chain(input).collect()
    }

    fn has_left(&mut self, watches: &[Watch]) -> bool {
        if watches[0].fired() {
            return true;
        }
        // A script may send its whole request and close; one that sent only a flush wants the refs.
        self.input_tells = false;
        fd::unread(STDIN) == Some(0)
    }

    fn tell(&mut self, progress: &Progress) {
        if self.reads_stderr {
            super::say(progress);
        }
    }
}
