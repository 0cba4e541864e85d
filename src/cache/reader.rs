//! Sending a pack on from an entry, whether it is complete or still growing.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt};

use super::frames::{self, Decoder, Frame, MOST_DATA, extend_checksum};
use super::key::Key;
use super::message::Message;
use crate::git::pack_request::PackRequest;
use crate::host::process::is_stopped;
use crate::sys::fd::{self, PollFd, Raw};
use crate::sys::process::Launch;
use crate::text::printable;

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// How often the builder hears that our client is taking data.
const ANSWER_EVERY: Duration = Duration::from_secs(5);
/// A builder that is found stopped on this many looks in a row is given up on.
const STOPPED_LOOKS: u32 = 4;

#[derive(Debug)]
pub enum Interruption {
    ClientLeft,
    /// The builder was refused its ticket, with this line for the client.
    Refused(String),
    /// This reader was refused its own ticket, with this line for the client.
    NoTicket(String),
    /// `pack-objects` failed.
    Failed,
    /// The builder is gone, stopped, hung or held by another client's cap, or the entry is damaged.
    Broken,
    /// The builder did not start within the reader's patience.
    Impatient,
}

/// How much of a pack has gone to the client.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub bytes: u64,
    seed: u32,
    checksum: u32,
}

pub struct Reader {
    pub(super) file: File,
    /// Whether the builder was started for this very request.
    pub asked_first: bool,
    /// Whether the entry was complete when it was found.
    stored: bool,
    /// `None` once there is nothing more to hear.
    builder: Option<BufReader<UnixStream>>,
    builder_pid: u32,
    queues_for: Option<u32>,
    started: bool,
    spilling: bool,
    decoder: Decoder,
    sent: Sent,
}

impl Reader {
    pub(super) fn new(key: &Key, file: File, builder: Option<UnixStream>) -> Self {
        let sent = Sent { bytes: 0, seed: key.seed, checksum: key.seed };
        // Until the builder names itself, this is whoever made the socket.
        let builder_pid =
            builder.as_ref().and_then(|socket| getsockopt(socket, sockopt::PeerCredentials).ok());
        let builder_pid = builder_pid.map_or(0, |peer| peer.pid() as u32);
        let builder = builder.map(BufReader::new);
        Self {
            file,
            asked_first: false,
            stored: builder.is_none(),
            builder,
            builder_pid,
            queues_for: None,
            started: false,
            spilling: false,
            decoder: Decoder::new(key.seed),
            sent,
        }
    }

    pub fn sent(&self) -> Sent {
        self.sent
    }

    /// Waits until there is something to send. An event on `client` means that the client has left. Now and then,
    /// `holds_us_up` is asked about the client in whose name the builder queues.
    pub fn await_data(
        &mut self,
        client: &[PollFd],
        patience: Option<Duration>,
        note: impl Fn(&str),
        mut holds_us_up: impl FnMut(u32) -> bool,
    ) -> Result<(), Interruption> {
        let arrived = Instant::now();
        while !self.spilling && self.file.metadata().is_ok_and(|status| status.len() == 0) {
            if !self.started && patience.is_some_and(|patience| arrived.elapsed() >= patience) {
                return Err(Interruption::Impatient);
            }
            self.listen(client, patience.filter(|_| !self.started), &note)?;
            if self.queues_for.take().is_some_and(|other| !self.started && holds_us_up(other)) {
                return Err(Interruption::Broken);
            }
        }
        Ok(())
    }

    pub fn copy_to(&mut self, output: BorrowedFd<'static>, client: &[PollFd]) -> Result<(), Interruption> {
        if self.stored && !self.is_intact() {
            return Err(Interruption::Broken);
        }
        frames::widen(output);
        let (mut from_socket, mut answered) = (false, Instant::now());
        loop {
            let frame = match &mut self.builder {
                Some(socket) if from_socket => self.decoder.next(socket),
                _ => self.decoder.next(&mut self.file),
            };
            match frame {
                Frame::Data(data) => {
                    Raw(output).write_all(data).map_err(|_| Interruption::ClientLeft)?;
                    self.sent.bytes += data.len() as u64;
                    self.sent.checksum = self.decoder.checksum;
                    if let Some(socket) = self.builder.as_mut().filter(|_| answered.elapsed() >= ANSWER_EVERY)
                    {
                        let _ = socket.get_mut().write(&[1]);
                        answered = Instant::now();
                    }
                }
                Frame::End => return Ok(()),
                Frame::Damaged => return Err(Interruption::Broken),
                Frame::Partial if from_socket => {
                    self.sleep(client, None)?;
                    let socket = self.builder.as_mut().map(BufRead::fill_buf);
                    if !matches!(socket, Some(Ok([_, ..]))) {
                        return Err(Interruption::Broken);
                    }
                }
                Frame::Partial if self.spilling => {
                    self.decoder.restart_frame();
                    from_socket = true;
                }
                Frame::Partial => self.listen(client, None, &|_| {})?,
            }
        }
    }

    /// Returns when the builder has said something or has gone, or after `patience`.
    fn sleep(&self, client: &[PollFd], patience: Option<Duration>) -> Result<(), Interruption> {
        let socket = self.builder.as_ref().ok_or(Interruption::Broken)?;
        let length = || self.file.metadata().map_or(0, |status| status.len());
        let (mut stopped, seen) = (0, length());
        while socket.buffer().is_empty() {
            let events = fd::wait(
                [client, &[fd::for_input(socket.get_ref())]].concat(),
                patience.unwrap_or(LOOK_EVERY),
            );
            if events[..client.len()].contains(&true) {
                return Err(Interruption::ClientLeft);
            }
            // A reader whom the builder had no descriptor for hears nothing, and goes by the file.
            if events[client.len()] || patience.is_some() || !self.spilling && length() != seen {
                break;
            }
            stopped = if is_stopped(self.builder_pid) { stopped + 1 } else { 0 };
            if stopped == STOPPED_LOOKS {
                return Err(Interruption::Broken);
            }
        }
        Ok(())
    }

    fn listen(
        &mut self,
        client: &[PollFd],
        patience: Option<Duration>,
        note: &impl Fn(&str),
    ) -> Result<(), Interruption> {
        self.sleep(client, patience)?;
        self.take_news(note)
    }

    /// Where the builder's news would show.
    pub fn poll_fd(&self) -> Option<PollFd<'_>> {
        self.builder.as_ref().map(|socket| fd::for_input(socket.get_ref()))
    }

    /// Whether the builder waits for us, because the rest of the pack does not go to the file.
    pub fn is_spilling(&self) -> bool {
        self.spilling
    }

    /// Takes in what the builder has said so far.
    pub fn take_news(&mut self, note: &impl Fn(&str)) -> Result<(), Interruption> {
        while let Some(socket) = self.builder.as_mut().filter(|_| !self.spilling) {
            if socket.fill_buf().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                break;
            }
            match Message::read(socket) {
                Ok(Message::Builder(pid)) => self.builder_pid = pid,
                Ok(Message::Waiting(text)) => note(&printable(text.as_bytes())),
                Ok(Message::QueuesFor(client)) => self.queues_for = Some(client),
                Ok(Message::Hung) if !self.asked_first => return Err(Interruption::Broken),
                Ok(Message::Hung) => {}
                Ok(Message::Refused(reason)) => {
                    return Err(Interruption::Refused(printable(reason.as_bytes())));
                }
                Ok(Message::Started | Message::Grown) => self.started = true,
                Ok(Message::Failed) => return Err(Interruption::Failed),
                Ok(Message::Spilling) => self.spilling = true,
                // The file has the last word on whether it finished.
                Err(_) => self.builder = None,
            }
        }
        Ok(())
    }

    /// Whether a stored entry is whole, from its first frame to its last.
    fn is_intact(&mut self) -> bool {
        let mut decoder = Decoder::new(self.sent.seed);
        loop {
            match decoder.next(&mut self.file) {
                Frame::Data(_) => {}
                Frame::End => return io::Seek::rewind(&mut self.file).is_ok(),
                Frame::Partial | Frame::Damaged => return false,
            }
        }
    }
}

impl Sent {
    /// Builds the pack anew and, if it starts with the bytes that were sent, sends the rest.
    pub fn resume(&self, launch: &Launch, request: &PackRequest, output: BorrowedFd<'static>) -> Result<()> {
        let mut child = launch.child().stdin(request.as_input()?).stdout(Stdio::piped()).spawn()?;
        let mut pack = child.stdout.take().context("no pipe")?;
        let (mut start, mut checksum) = ((&mut pack).take(self.bytes), self.seed);
        let mut buffer = vec![0; MOST_DATA];
        while let length @ 1.. = start.read(&mut buffer)? {
            checksum = extend_checksum(checksum, &buffer[..length]);
        }
        ensure!(start.limit() == 0 && checksum == self.checksum, "the pack came out differently");
        io::copy(&mut pack, &mut Raw(output))?;
        ensure!(child.wait()?.success(), "pack-objects failed");
        Ok(())
    }
}
