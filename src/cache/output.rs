//! Where a builder puts a pack that git builds from scratch: into a file at full speed or, once the file can take no
//! more, straight to the fetch that started it.

use std::io::Read;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::frames::{self, MOST_DATA};
use super::job::Job;
use super::key::Recipe;
use super::message::Message;
use super::part::Part;
use crate::git::trailer::TrailerCheck;
use crate::runner::Work;
use crate::sys::fd;

/// Git writes 8 KiB at a time. Gathering for this long wakes the reader far less often.
const GATHER: Duration = Duration::from_millis(20);
/// Letting the pipe fill for this long spares both its ends most of their wake-ups.
const NAP: Duration = Duration::from_micros(400);

pub struct Output<'o, 'a, 'b, 'p> {
    pub job: &'o mut Job<'a, 'b>,
    pub part: &'o mut Part<'p>,
    /// Why the rest of the pack goes straight to the reader.
    pub spilled: Option<anyhow::Error>,
}

impl Output<'_, '_, '_, '_> {
    /// Returns whether a whole pack came out. The error is a [`crate::runner::Stop`] if git has had to be ended.
    pub fn run(&mut self, recipe: &Recipe) -> Result<bool> {
        let mut command = recipe.launch.child();
        command.stdin(recipe.request.as_input()?).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut work = self.job.start(&mut command)?;
        // Git itself fails if its pack is not whole, but a hook need not.
        let mut trailer = recipe.has_hook().then(|| TrailerCheck::new(recipe.request.shape.hash));
        self.pump(&mut work, &mut trailer)?;
        let is_whole = self.job.finish(work)? == 0 && trailer.is_none_or(TrailerCheck::is_right);
        if is_whole {
            self.emit(&[]);
        }
        Ok(is_whole)
    }

    fn pump(&mut self, work: &mut Work, trailer: &mut Option<TrailerCheck>) -> Result<()> {
        let mut pack = work.process.stdout.take().context("no pipe")?;
        let mut stderr = work.process.stderr.take();
        frames::widen(&pack);
        let mut buffer = vec![0; MOST_DATA];
        let mut filled = 0;
        let mut flushed = Instant::now();
        let mut is_open = true;
        while is_open || stderr.is_some() {
            let fds = [is_open.then(|| fd::for_input(&pack)), stderr.as_ref().map(fd::for_input)];
            let timeout = if filled > 0 { GATHER } else { Duration::MAX };
            let events = self.job.wait_for(work, fds.into_iter().flatten().collect(), timeout)?;
            if let Some(pipe) = &mut stderr
                && events[usize::from(is_open)]
            {
                let mut text = [0; 1024];
                match pipe.read(&mut text)? {
                    0 => stderr = None,
                    length => fd::write_if_room(fd::STDERR, &text[..length]),
                }
            }
            if is_open && events[0] {
                let length = pack.read(&mut buffer[filled..])?;
                filled += length;
                is_open = length > 0;
                if is_open && filled < MOST_DATA && !self.part.is_empty() {
                    std::thread::sleep(NAP);
                }
            }
            if filled == MOST_DATA || filled > 0 && (!is_open || flushed.elapsed() >= GATHER) {
                if let Some(trailer) = trailer {
                    trailer.update(&buffer[..filled]);
                }
                self.emit(&buffer[..filled]);
                filled = 0;
                flushed = Instant::now();
            }
        }
        Ok(())
    }

    fn emit(&mut self, data: &[u8]) {
        let frame = self.part.frame(data);
        if self.spilled.is_none() {
            match self.part.store(&frame) {
                Ok(()) => return self.job.tell(&Message::Grown),
                Err(cause) => self.spill(cause),
            }
        }
        self.job.send(&frame);
    }

    /// Followers have sent nothing yet, so they can build their own packs, each at its own client's pace.
    fn spill(&mut self, cause: anyhow::Error) {
        self.part.give_up();
        self.job.audience.lead = None;
        self.spilled = Some(cause);
        self.job.send(&Message::Spilling.encode());
    }
}
