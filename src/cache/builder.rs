//! Running `pack-objects` once, at full speed, for everybody who wants its output.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::{Signal, killpg};

use super::frames::{self, MOST_DATA};
use super::hang_detector::HangDetector;
use super::key::Key;
use super::message::Message;
use super::spill;
use super::store::Store;
use crate::git::pack_request::PackRequest;
use crate::git::repository;
use crate::git::trailer::TrailerCheck;
use crate::pool::{Peer, Progress};
use crate::sys::fd::{self, PollFd};
use crate::sys::process::Launch;

/// Readers beyond these wait unaccepted, so that the builder never runs out of descriptors.
const MOST_ACCEPTED: usize = 512;
/// Git writes 8 KiB at a time. Gathering for this long wakes the readers far less often.
const GATHER: Duration = Duration::from_millis(20);

pub struct Builder<'a> {
    store: &'a Store<'a>,
    key: &'a Key,
    file: File,
    listener: UnixListener,
    readers: Vec<UnixStream>,
    /// The key of the client in whose name it queues.
    client: u32,
    started: bool,
    checksum: u32,
    /// What may still be written before the cache's size must be looked at again.
    allowance: u64,
    /// Why the rest of the pack goes straight to the readers.
    spilled: Option<anyhow::Error>,
}

impl<'a> Builder<'a> {
    pub(super) fn new(store: &'a Store<'a>, key: &'a Key, file: File, listener: UnixListener) -> Self {
        let allowance = store.first_allowance();
        Self {
            store,
            key,
            file,
            listener,
            readers: Vec::new(),
            client: 0,
            started: false,
            checksum: key.seed,
            allowance,
            spilled: None,
        }
    }

    /// In the forked process: lets go of the first client's streams, all but stderr. Returns whether
    /// anybody still wants the pack.
    pub fn detach(&mut self, client: u32, connection: Option<BorrowedFd<'static>>) -> bool {
        self.client = client;
        fd::let_go(&[fd::STDIN, fd::STDOUT]);
        connection.into_iter().for_each(fd::close_inherited);
        self.update_readers()
    }

    /// Takes in new readers and drops those who have left. Returns whether any remain.
    fn update_readers(&mut self) -> bool {
        self.readers.retain(|reader| !fd::abandoned(reader.as_fd()));
        while self.readers.len() < MOST_ACCEPTED
            && let Ok((mut reader, _)) = self.listener.accept()
        {
            let state = if self.started { Message::Started } else { Message::QueuesFor(self.client) };
            let greeting = [Message::Builder(std::process::id()).encode(), state.encode()].concat();
            if reader.set_nonblocking(true).is_ok() && reader.write_all(&greeting).is_ok() {
                self.readers.push(reader);
            }
        }
        !self.readers.is_empty()
    }

    /// Never waits: a reader whose socket is full has plenty to wake up to.
    fn announce(&self, message: &Message) {
        let bytes = message.encode();
        self.readers.iter().for_each(|mut reader| _ = reader.write(&bytes));
    }

    /// Takes the entry away before the readers hear why, so that one of them can start another.
    fn give_up(&mut self, message: &Message) {
        self.abandon();
        self.update_readers();
        self.announce(message);
    }

    /// Takes the entry away, so that no new reader joins.
    pub fn abandon(&self) {
        self.store.withdraw(self.key, &self.file);
    }

    pub fn refuse(&mut self, reason: &str) {
        self.give_up(&Message::Refused(reason.to_owned()));
    }

    /// The entry is kept if `still_valid` when the pack is done. An error need not mean that the
    /// readers went without.
    pub fn build(
        &mut self,
        launch: &Launch,
        request: &PackRequest,
        still_valid: impl Fn() -> bool,
    ) -> Result<()> {
        self.started = true;
        self.announce(&Message::Started);
        let repacked = repository::packs_changed();
        let mut child = launch
            .child()
            .stdin(request.as_input()?)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let mut trailer = TrailerCheck::new(request.shape.is_sha256);
        if !self.pump(&mut child, &mut trailer)? {
            self.abandon();
            // This process leads a group of its own: it, pack-objects, and any hook between them.
            return Ok(killpg(nix::unistd::getpid(), Signal::SIGKILL)?);
        }
        if !child.wait()?.success() || !trailer.is_right() {
            if self.spilled.is_none() {
                self.give_up(&Message::Failed);
            }
            return Ok(());
        }
        let keep = still_valid() && repository::packs_changed() == repacked;
        self.emit(&[]);
        if let Some(cause) = self.spilled.take() {
            return Err(cause);
        }
        let published = if keep { self.store.publish(self.key, &self.file) } else { Ok(()) };
        self.abandon();
        self.announce(&Message::Grown);
        published
    }

    /// Moves the child's output until it ends. Returns false if all readers left first.
    fn pump(&mut self, child: &mut Child, trailer: &mut TrailerCheck) -> Result<bool> {
        let mut pack = child.stdout.take().context("no pipe")?;
        let mut notes = child.stderr.take();
        frames::widen(&pack);
        let mut detector = Some(HangDetector::new(child.id()));
        let mut buffer = vec![0; MOST_DATA];
        let (mut filled, mut flushed, mut open) = (0, Instant::now(), true);
        while open || notes.is_some() {
            let mut fds = self.poll_fds();
            let own = fds.len();
            fds.extend(open.then(|| fd::for_input(&pack)));
            fds.extend(notes.as_ref().map(fd::for_input));
            let idle = detector.as_ref().map_or(Duration::MAX, HangDetector::until_next_look);
            let events = fd::wait(fds, if filled > 0 || self.readers.is_empty() { GATHER } else { idle });
            // After a hang the detector is dropped. Its timer wakes this process, which would look like activity
            // and keep the pool from setting the builder aside as stalled.
            if detector.take_if(HangDetector::has_hung).is_some() && self.spilled.is_none() {
                self.give_up(&Message::Hung);
            }
            if (self.readers.is_empty() || events[..own].contains(&true)) && !self.update_readers() {
                return Ok(false);
            }
            if let Some(pipe) = notes.as_mut().filter(|_| events[events.len() - 1]) {
                let mut note = [0; 1024];
                match pipe.read(&mut note)? {
                    0 => notes = None,
                    length => fd::write_if_room(fd::STDERR, &note[..length]),
                }
            }
            if open && events[own] {
                let length = pack.read(&mut buffer[filled..])?;
                (filled, open) = (filled + length, length > 0);
            }
            if filled == MOST_DATA || filled > 0 && (!open || flushed.elapsed() >= GATHER) {
                trailer.update(&buffer[..filled]);
                self.emit(&buffer[..std::mem::take(&mut filled)]);
                self.announce_growth();
                flushed = Instant::now();
            }
        }
        Ok(true)
    }

    fn announce_growth(&self) {
        if self.spilled.is_none() {
            self.announce(&Message::Grown);
        }
    }

    /// One frame: to the file if it fits, else to each reader.
    fn emit(&mut self, data: &[u8]) {
        let frame = frames::encode(&mut self.checksum, data);
        if self.spilled.is_none() {
            let Err(cause) = self.store_frame(&frame) else { return };
            self.abandon();
            self.update_readers();
            self.spilled = Some(cause);
            spill::deliver(&mut self.readers, &Message::Spilling.encode());
        }
        spill::deliver(&mut self.readers, &frame);
    }

    fn store_frame(&mut self, frame: &[u8]) -> Result<()> {
        let length = frame.len() as u64;
        if self.allowance < length {
            self.allowance = self.store.make_room(length)?;
        }
        self.allowance = self
            .allowance
            .checked_sub(length)
            .ok_or_else(|| anyhow!("max_size or min_free leaves no room"))?;
        Ok(self.file.write_all(frame)?)
    }
}

/// While it queues, a builder waits on behalf of all its readers.
impl Peer for Builder<'_> {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        let arrivals = (self.readers.len() < MOST_ACCEPTED).then(|| fd::for_input(&self.listener));
        self.readers.iter().map(fd::for_hang_up).chain(arrivals).collect()
    }

    fn has_left(&mut self, _: &[bool]) -> bool {
        !self.update_readers()
    }

    fn tell(&mut self, progress: &Progress) {
        self.announce(&Message::Waiting(progress.to_string()));
        self.announce(&Message::QueuesFor(self.client));
    }
}
