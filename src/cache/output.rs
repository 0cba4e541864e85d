//! Where a builder puts the output of `pack-objects`: into a file at full speed or, once that can take no more, straight
//! to the fetch that started it.

use std::io::{PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::flight::Lead;
use super::frames::{self, MOST_DATA};
use super::key::{Key, Recipe};
use super::message::Message;
use super::store::{Part, Store};
use crate::git::interrupt;
use crate::git::supervisor::{Supervisor, Terms};
use crate::git::trailer::TrailerCheck;
use crate::sys::fd;
use crate::sys::process::Launch;

/// Git writes 8 KiB at a time. Gathering for this long wakes the reader far less often.
const GATHER: Duration = Duration::from_millis(20);
/// Letting the pipe fill for this long spares both its ends most of their wake-ups.
const NAP: Duration = Duration::from_micros(400);
/// The free disk is looked at again after this much has been written.
const ALLOWANCE: u64 = 32 << 20;

pub struct Output<'a> {
    store: &'a Store<'a>,
    recipe: &'a Recipe<'a>,
    key: &'a Key,
    pub part: Part,
    /// `None` once the fetch that started the builder has left.
    reader: Option<PipeWriter>,
    /// `None` once nobody else can have the pack.
    pub lead: Option<Lead<'a>>,
    checksum: u32,
    pub bytes: u64,
    allowance: u64,
    /// What `pack-objects` has said in a run that is held back.
    held_back: Option<Vec<u8>>,
    /// Why the rest of the pack goes straight to the reader.
    pub spilled: Option<anyhow::Error>,
    pub supervisor: Supervisor,
}

impl<'a> Output<'a> {
    pub fn new(
        store: &'a Store<'a>,
        recipe: &'a Recipe,
        key: &'a Key,
        part: Part,
        reader: PipeWriter,
        lead: Lead<'a>,
    ) -> Self {
        let (reader, lead, checksum) = (Some(reader), Some(lead), key.salt);
        Self {
            store,
            recipe,
            key,
            part,
            reader,
            lead,
            checksum,
            bytes: 0,
            allowance: 0,
            held_back: None,
            spilled: None,
            supervisor: Supervisor::new(Terms::default()),
        }
    }

    /// Never waits: a reader whose pipe is full has plenty to wake up to.
    pub fn tell(&self, message: &Message) {
        self.reader.iter().for_each(|reader| fd::write_if_room(reader.as_fd(), &message.encode()));
    }

    /// Returns whether a whole pack came out.
    pub fn run(&mut self, launch: &Launch) -> Result<bool> {
        if self.is_cut_short() {
            return Ok(false);
        }
        let (mut command, request) = (launch.child(), self.recipe.request);
        command.stdin(request.as_input()?).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.supervisor.spawn(&mut command)?;
        // Git itself fails if its pack is not whole, but a hook need not.
        let mut trailer = self.recipe.has_hook().then(|| TrailerCheck::new(request.shape.is_sha256));
        let pumped = self.pump(&mut child, &mut trailer).inspect_err(|_| _ = child.kill());
        let status = child.wait()?;
        pumped.map(|()| {
            status.success() && !self.is_cut_short() && trailer.as_mut().is_none_or(TrailerCheck::is_right)
        })
    }

    /// The same, but the client gets nothing until the pack is whole and `is_sound`, given its size. Otherwise all is as before the run.
    pub fn run_held_back(&mut self, launch: &Launch, is_sound: impl FnOnce(u64) -> bool) -> Result<bool> {
        self.held_back = Some(Vec::new());
        let is_good = self.run(launch).unwrap_or(false) && is_sound(self.bytes);
        let said = self.held_back.take().unwrap_or_default();
        if is_good {
            fd::write_if_room(fd::STDERR, &said);
        } else {
            self.part.file.set_len(0)?;
            (self.checksum, self.bytes) = (self.key.salt, 0);
        }
        Ok(is_good)
    }

    /// Marks the pack as whole.
    pub fn end(&mut self) -> Result<()> {
        self.emit(&[])
    }

    /// Lets all who wait go on with the file as it is.
    pub fn close(&mut self) {
        self.store.folder.remove(&self.part.name);
        (self.lead, self.reader) = (None, None);
    }

    fn pump(&mut self, child: &mut Child, trailer: &mut Option<TrailerCheck>) -> Result<()> {
        let mut pack = child.stdout.take().context("no pipe")?;
        let mut notes = child.stderr.take();
        frames::widen(&pack);
        let mut buffer = vec![0; MOST_DATA];
        let (mut filled, mut flushed, mut open) = (0, Instant::now(), true);
        while open || notes.is_some() {
            let audience =
                self.reader.as_ref().map(fd::for_hang_up).or(self.lead.as_ref().map(Lead::poll_fd));
            let Some(audience) = audience else { return self.stop(child) };
            let fds = [Some(audience), open.then(|| fd::for_input(&pack)), notes.as_ref().map(fd::for_input)];
            let timeout =
                self.supervisor.until_next_look().min(if filled > 0 { GATHER } else { Duration::MAX });
            let events = fd::wait(fds.into_iter().flatten().collect(), timeout);
            if self.supervisor.enforce(child.id()) {
                return Ok(());
            }
            if events[0] && self.reader.take().is_none() {
                return self.stop(child);
            }
            if let Some(pipe) = notes.as_mut().filter(|_| events[events.len() - 1]) {
                let mut note = [0; 1024];
                match (pipe.read(&mut note)?, &mut self.held_back) {
                    (0, _) => notes = None,
                    (length, Some(said)) => said.extend(&note[..length]),
                    (length, None) => fd::write_if_room(fd::STDERR, &note[..length]),
                }
            }
            if open && events[1] {
                let length = pack.read(&mut buffer[filled..])?;
                (filled, open) = (filled + length, length > 0);
                if open && filled < MOST_DATA && self.bytes > 0 {
                    std::thread::sleep(NAP);
                }
            }
            if filled == MOST_DATA || filled > 0 && (!open || flushed.elapsed() >= GATHER) {
                trailer.iter_mut().for_each(|trailer| trailer.update(&buffer[..filled]));
                self.emit(&buffer[..std::mem::take(&mut filled)])?;
                flushed = Instant::now();
            }
        }
        Ok(())
    }

    /// For when nobody wants the pack.
    fn stop(&mut self, child: &Child) -> Result<()> {
        self.close();
        interrupt::own_child(child.id());
        Ok(())
    }

    /// Whether the pack has met a ceiling, or nobody wants it.
    pub fn is_cut_short(&self) -> bool {
        self.supervisor.breach.is_some() || self.reader.is_none() && self.lead.is_none()
    }

    fn emit(&mut self, data: &[u8]) -> Result<()> {
        let frame = frames::encode(&mut self.checksum, data);
        if self.spilled.is_none() {
            match self.store_frame(&frame) {
                stored if self.held_back.is_some() => return stored,
                Ok(()) => {
                    self.tell(&Message::Grown);
                    return Ok(());
                }
                Err(cause) => self.spill(cause),
            }
        }
        self.send(&frame);
        Ok(())
    }

    /// Followers have sent nothing yet, so they can build their own packs, each at its own client's pace.
    fn spill(&mut self, cause: anyhow::Error) {
        self.store.note_too_large(self.key);
        self.store.folder.remove(&self.part.name);
        (self.lead, self.spilled) = (None, Some(cause));
        self.send(&Message::Spilling.encode());
    }

    fn send(&mut self, bytes: &[u8]) {
        self.reader.take_if(|reader| reader.write_all(bytes).is_err());
    }

    fn store_frame(&mut self, frame: &[u8]) -> Result<()> {
        let (length, bounds) = (frame.len() as u64, self.store.bounds());
        ensure!(self.bytes + length <= bounds.settings.max_size, "it is larger than max_size");
        if self.allowance < length {
            if bounds.spare_disk()? < length.into() {
                bounds.sweep(length)?;
            }
            self.allowance = bounds.spare_disk()?.clamp(0, ALLOWANCE.into()) as u64;
        }
        self.allowance = self.allowance.checked_sub(length).context("min_free leaves no room")?;
        self.bytes += length;
        Ok(self.part.file.write_all(frame)?)
    }
}
