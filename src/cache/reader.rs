//! Sending a pack on from an entry: a complete one, or one that this fetch's own builder is writing.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, Write};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::Signal;

use super::frames::{self, Decoder, Frame, Located, MOST_DATA, Pointer, extend_checksum};
use super::hang_detector::{HangDetector, LOOK_EVERY};
use super::in_use::InUse;
use super::key::Key;
use super::message::Message;
use super::seed;
use crate::git::outlet::Outlet;
use crate::git::pack_request::PackRequest;
use crate::history::CacheResult;
use crate::history::notes::Notes;
use crate::runner::{Runner, Scheduler};
use crate::sys::fd::{self, PollFd};
use crate::sys::folder::Folder;
use crate::sys::process::{Launch, send};

#[derive(Debug)]
pub enum Interruption {
    ClientLeft,
    /// The fetch or its builder got no ticket, or the pack met a ceiling. This is the line for the client.
    Refused(String),
    /// Another builder has begun the same pack.
    Overtaken,
    /// `pack-objects` failed.
    Failed,
    /// The builder is gone or stopped, or the entry is damaged.
    Broken,
}

/// How much of a pack has gone to the client.
#[derive(Clone, Copy)]
pub struct Sent {
    pub bytes: u64,
    outlet: Outlet,
    salt: u32,
    checksum: u32,
}

/// The builder that a fetch has started.
pub struct OwnBuilder {
    /// Reads do not wait.
    pipe: BufReader<PipeReader>,
    detector: HangDetector,
    is_spilling: bool,
    /// How the builder has waited, for a ticket and for a seed.
    pub waits: Vec<Notes>,
    pub result: CacheResult,
}

pub struct PackReader<'a> {
    pub entry: InUse<'a>,
    /// The seed's pack, which the entry's frames point into.
    seed: Option<(File, InUse<'a>)>,
    pub builder: Option<OwnBuilder>,
    pub sent: Sent,
}

impl OwnBuilder {
    pub fn new(pipe: PipeReader, pid: u32) -> io::Result<Self> {
        fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self {
            pipe: BufReader::new(pipe),
            detector: HangDetector::new(pid),
            is_spilling: false,
            waits: Vec::new(),
            result: CacheResult::Miss,
        })
    }

    /// Returns when there is something to read. An event on `client` means that the client has left.
    fn sleep(&mut self, client: &[PollFd]) -> Result<(), Interruption> {
        loop {
            match self.pipe.fill_buf() {
                Ok([]) => return Err(Interruption::Broken),
                Ok(_) => return Ok(()),
                Err(_) => {}
            }
            let events = fd::wait([&[fd::for_input(self.pipe.get_ref())], client].concat(), LOOK_EVERY);
            if events[1..].contains(&true) {
                return Err(Interruption::ClientLeft);
            }
            // A stopped builder is killed, because it has our stderr, which `upload-pack` waits to see closed.
            if !events[0] && self.detector.stays_stopped() {
                send(self.detector.pid, Signal::SIGKILL);
            }
        }
    }

    /// Sends on the frames that follow on the pipe.
    fn relay(&mut self, sent: &mut Sent, client: &[PollFd]) -> Result<(), Interruption> {
        let mut decoder = Decoder::new(sent.checksum);
        loop {
            match decoder.next(&mut self.pipe) {
                Frame::Data(data) => {
                    sent.outlet.write_all(data).map_err(|_| Interruption::ClientLeft)?;
                    sent.bytes += data.len() as u64;
                    sent.checksum = decoder.checksum;
                }
                Frame::End => return Ok(()),
                Frame::Damaged => return Err(Interruption::Broken),
                Frame::Partial => self.sleep(client)?,
            }
        }
    }

    /// For a pack that is whole: waits until the builder has let go of our stderr.
    fn await_its_end(&mut self, client: &[PollFd]) -> Result<(), Interruption> {
        loop {
            match self.listen(client) {
                Err(Interruption::Broken) => return Ok(()),
                heard => heard?,
            }
        }
    }

    /// Waits until there is more to send.
    pub fn listen(&mut self, client: &[PollFd]) -> Result<(), Interruption> {
        loop {
            self.sleep(client)?;
            match Message::read(&mut self.pipe).map_err(|_| Interruption::Broken)? {
                Message::Waited(wait) => self.waits.push(wait),
                Message::Seeded => self.result = CacheResult::Seeded,
                Message::Refused(reason) => return Err(Interruption::Refused(reason)),
                Message::Overtaken => return Err(Interruption::Overtaken),
                Message::Failed => return Err(Interruption::Failed),
                Message::Grown => return Ok(()),
                Message::Spilling => {
                    self.is_spilling = true;
                    return Ok(());
                }
            }
        }
    }
}

impl<'a> PackReader<'a> {
    pub fn new(key: &Key, entry: InUse<'a>, builder: Option<OwnBuilder>) -> Self {
        Self {
            entry,
            seed: None,
            builder,
            sent: Sent { bytes: 0, outlet: Outlet::Relayed, salt: key.salt, checksum: key.salt },
        }
    }

    /// Where the bytes of `frame` lie. A frame that only names a seed has none.
    fn place_of(&mut self, cache: &'a Folder, frame: &Located) -> Result<Option<(&File, Range<u64>)>> {
        Ok(match &frame.pointer {
            None => Some((&self.entry.file, frame.body.clone())),
            Some(Pointer::Range(range)) => {
                Some((&self.seed.as_ref().context("no seed is named")?.0, range.clone()))
            }
            Some(Pointer::Seed { folder, pack }) => {
                if self.seed.is_none() {
                    self.seed = Some(seed::open_file(cache, folder, pack)?);
                }
                None
            }
        })
    }

    fn check(&mut self, cache: &'a Folder) -> Result<()> {
        let mut offset = 0;
        let mut checksum = self.sent.salt;
        let mut buffer = vec![0; MOST_DATA];
        loop {
            let frame = frames::locate(&self.entry.file, offset).context("the entry is cut short")?;
            offset = frame.body.end;
            let Some((file, range)) = self.place_of(cache, &frame)? else { continue };
            let data = buffer
                .get_mut(..range.end.wrapping_sub(range.start) as usize)
                .context("a frame is too long")?;
            file.read_exact_at(data, range.start)?;
            checksum = frames::advance(checksum, data);
            ensure!(checksum == frame.checksum, "the entry is damaged");
            if data.is_empty() {
                return Ok(());
            }
        }
    }

    /// A pack that is whole goes straight to the client's `connection`.
    pub fn send(
        &mut self,
        cache: &'a Folder,
        mut connection: Option<BorrowedFd<'static>>,
        client: &[PollFd],
    ) -> Result<(), Interruption> {
        match &mut self.builder {
            None => self.check(cache).map_err(|_| Interruption::Broken)?,
            Some(builder) if builder.result == CacheResult::Seeded => builder.await_its_end(client)?,
            Some(_) => connection = None,
        }
        let mut offset = 0;
        loop {
            let Some(frame) = frames::locate(&self.entry.file, offset) else {
                match &mut self.builder {
                    Some(builder) if builder.is_spilling => {
                        return builder.relay(&mut self.sent, client);
                    }
                    Some(builder) => builder.listen(client)?,
                    None => return Err(Interruption::Broken),
                }
                continue;
            };
            offset = frame.body.end;
            let Sent { bytes, mut outlet, .. } = self.sent;
            let Some((file, range)) = self.place_of(cache, &frame).map_err(|_| Interruption::Broken)? else {
                continue;
            };
            if range.is_empty() {
                return Ok(());
            }
            // Until the first byte, the fetch can still do without the cache, and needs its stdout for that.
            if bytes == 0 {
                outlet = connection.map_or(outlet, Outlet::take_over);
                frames::widen(outlet.fd());
            }
            outlet.send_file(file, range.clone()).map_err(|_| Interruption::ClientLeft)?;
            self.sent.outlet = outlet;
            self.sent.bytes += range.end - range.start;
            self.sent.checksum = frame.checksum;
        }
    }
}

impl Sent {
    /// Builds the pack anew and, if it starts with the bytes that were sent, sends the rest.
    pub fn resume(
        mut self,
        launch: &Launch,
        request: &PackRequest,
        scheduler: &mut dyn Scheduler,
    ) -> Result<()> {
        let (mut left, mut checksum) = (self.bytes, self.salt);
        let mut command = launch.child();
        let status = Runner::default().read(
            command.stdin(request.as_input()?),
            (MOST_DATA, Duration::MAX),
            scheduler,
            |_, bytes| {
                let (sent, new) = bytes.split_at(left.min(bytes.len() as u64) as usize);
                checksum = extend_checksum(checksum, sent);
                left -= sent.len() as u64;
                ensure!(left > 0 || checksum == self.checksum, "the pack came out differently");
                Ok(self.outlet.write_all(new)?)
            },
        )?;
        ensure!(status == 0 && left == 0, "pack-objects failed");
        Ok(())
    }
}
