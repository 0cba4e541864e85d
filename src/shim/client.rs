//! The git client at the other end of our standard streams, before git has said anything to it.

use std::io::{self, ErrorKind, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use super::spool::Spool;
use crate::git::executable::RealGit;
use crate::git::invocation::{Invocation, Service, speaks_protocol_2};
use crate::git::pkt_line::{Band, is_cheap_request, on_band, packet, packets};
use crate::log::say;
use crate::pool::{Peer, Progress};
use crate::sys::fd::{self, PollFd, PollFlags, Raw, STDIN, STDOUT};

/// How long a stateless request may take to start arriving. Git could do nothing in that time either.
const ARRIVES_WITHIN: Duration = Duration::from_secs(1);
const LONGEST_PACKET: usize = 65520;
/// Often enough for any proxy, and for a CGI gateway to notice soon that the client has gone.
const KEEPALIVE_EVERY: Duration = Duration::from_secs(1);
/// In the request of a client that passes over an `ERR` line, but shows what comes on the error band.
const SKIPS_ERRORS: &[u8] = b"agent=git/isomorphic-git";

pub struct Client<'a> {
    call: &'a Invocation<'a>,
    /// Under HTTP and `git daemon`, stderr leads only to the server's log.
    reads_stderr: bool,
    /// Whether the end of our input would mean that the client has gone. A stateless request ends normally.
    input_tells: bool,
    /// For a request that has a body.
    spool: Option<Spool<'a>>,
    /// The first packets of whatever we have read.
    start: Vec<u8>,
    kept_alive: Instant,
}

impl<'a> Client<'a> {
    pub fn new(call: &'a Invocation<'a>, reads_stderr: bool, git: &'a RealGit, repo: &Path) -> Self {
        Self {
            call,
            reads_stderr,
            input_tells: !call.stateless && !call.advertises,
            spool: (call.stateless && !call.advertises).then(|| Spool::new(git, repo.to_owned())),
            start: Vec::new(),
            kept_alive: Instant::now(),
        }
    }

    /// Leaves the client's whole request for git to read.
    pub fn hand_over(self) -> io::Result<()> {
        self.spool.map_or(Ok(()), Spool::put_back)
    }

    fn has_asked_for(&self, capability: &str) -> bool {
        let names = |packet: &[u8]| {
            let mut capabilities =
                packet.split(|&byte| byte == 0).skip(1).flat_map(|list| list.split(u8::is_ascii_whitespace));
            capabilities.any(|word| word.starts_with(capability.as_bytes()))
        };
        self.call.service == Service::ReceivePack && packets(&self.start).flatten().any(names)
    }

    /// Whether the request is a push that has been sent whole, and whose reply may have other bands than data. Some web
    /// servers stop taking a request once the reply begins.
    fn listens_to_bands(&self) -> bool {
        self.spool.as_ref().is_some_and(Spool::is_complete) && self.has_asked_for("side-band")
    }

    /// Reads once. Returns nothing at the end of the input.
    fn read<'b>(&mut self, buffer: &'b mut [u8]) -> &'b [u8] {
        let length = nix::unistd::read(STDIN, buffer).unwrap_or(0);
        let room = (2 * LONGEST_PACKET).saturating_sub(self.start.len());
        self.start.extend(buffer[..length].iter().take(room));
        &buffer[..length]
    }

    /// Reads the input to its end, or until it is `complete`, idle or out of time.
    fn drain(&mut self, patience: Duration, complete: impl Fn(&[u8]) -> bool) {
        let deadline = Instant::now() + patience;
        let mut buffer = vec![0; LONGEST_PACKET];
        while !complete(&self.start)
            && Instant::now() < deadline
            && fd::readable(STDIN, patience.min(Duration::from_secs(5)))
        {
            if self.read(&mut buffer).is_empty() {
                break;
            }
        }
    }

    /// Whether the client asks only for refs. This only peeks at the input.
    pub fn asks_little(&self) -> bool {
        if self.call.advertises || !self.call.stateless {
            return self.call.advertises;
        }
        let protocol_2 = self.call.service == Service::UploadPack && speaks_protocol_2();
        let deadline = Instant::now() + ARRIVES_WITHIN;
        let has_ended = || fd::wait(vec![PollFd::new(&STDIN, PollFlags::RDHUP)], Duration::ZERO)[0];
        let mut start = [0; 1024];
        while let Some(time) = deadline.checked_duration_since(Instant::now()) {
            fd::readable(STDIN, time);
            let length = match fd::peek(STDIN, &mut start) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                Ok(0) | Err(_) => break,
                Ok(length) => length,
            };
            match is_cheap_request(&start[..length], protocol_2) {
                Some(cheap) => return cheap,
                None if length == start.len() || has_ended() => break,
                // Half a packet has come, and poll cannot wait for the rest of unread data.
                None => std::thread::sleep(Duration::from_millis(1)),
            }
        }
        false
    }

    /// Sends `reason` in the one form that this client will show.
    pub fn refuse(&mut self, reason: &str) {
        let line = format!("git-throttle: {reason}\n");
        if self.spool.is_some() {
            // A server that cannot deliver the whole request reports that, and not our answer.
            self.drain(Duration::from_secs(60), |_| false);
        }
        let skips_errors = self.start.windows(SKIPS_ERRORS.len()).any(|part| part == SKIPS_ERRORS);
        let reply = if self.has_asked_for("side-band") || skips_errors {
            on_band(Band::Error, &line) + "0000"
        } else if self.call.advertises {
            // Dulwich shows nothing until it has read up to a flush.
            packet(&format!("ERR {line}")) + "0000"
        } else {
            packet(&format!("ERR {line}"))
        };
        if Raw(STDOUT).write_all(reply.as_bytes()).is_ok() && self.call.service == Service::UploadArchive {
            // This client talks first, and would die of SIGPIPE if we left before it had finished.
            self.drain(ARRIVES_WITHIN, |request| request.ends_with(b"0000"));
        }
    }
}

impl Peer for Client<'_> {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        let mut fds = vec![fd::for_hang_up(&STDOUT)];
        match &self.spool {
            Some(spool) if spool.wants_more() => fds.push(PollFd::new(&STDIN, PollFlags::IN)),
            None if self.input_tells => fds.push(PollFd::new(&STDIN, PollFlags::RDHUP)),
            _ => {}
        }
        fds
    }

    fn has_left(&mut self, events: &[bool]) -> bool {
        if events[0] {
            return true;
        }
        if let Some(mut spool) = self.spool.take() {
            spool.add(self.read(&mut vec![0; LONGEST_PACKET]));
            self.spool = Some(spool);
            return false;
        }
        // A script may send its whole request and close; one that sent only a flush wants the refs.
        self.input_tells = false;
        fd::unread(STDIN) == Some(0)
    }

    fn tell(&mut self, progress: &Progress) {
        if self.listens_to_bands() && !self.has_asked_for("quiet") {
            fd::write_if_room(
                STDOUT,
                on_band(Band::Progress, &format!("git-throttle: {progress}\n")).as_bytes(),
            );
        } else if self.reads_stderr {
            say(progress);
        }
    }

    fn keep_alive(&mut self) -> Duration {
        if !self.listens_to_bands() {
            return Duration::MAX;
        }
        if self.kept_alive.elapsed() >= KEEPALIVE_EVERY {
            fd::write_if_room(STDOUT, on_band(Band::Data, "").as_bytes());
            self.kept_alive = Instant::now();
        }
        KEEPALIVE_EVERY.saturating_sub(self.kept_alive.elapsed())
    }
}
