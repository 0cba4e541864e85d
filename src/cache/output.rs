//! Where a builder puts a pack that git builds from scratch: into a file at full speed or, once the file can take no
//! more, straight to the fetch that started it.

use std::io::Read;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::frames::{self, MOST_DATA};
use super::key::Recipe;
use super::message::Message;
use super::part::Part;
use super::runner::Runner;
use crate::git::trailer::TrailerCheck;
use crate::sys::fd;

/// Git writes 8 KiB at a time. Gathering for this long wakes the reader far less often.
const GATHER: Duration = Duration::from_millis(20);
/// Letting the pipe fill for this long spares both its ends most of their wake-ups.
const NAP: Duration = Duration::from_micros(400);

pub struct Output<'o, 'a, 'b, 'p> {
    pub runner: &'o mut Runner<'a, 'b>,
    pub part: &'o mut Part<'p>,
    /// Why the rest of the pack goes straight to the reader.
    pub spilled: Option<anyhow::Error>,
}

impl Output<'_, '_, '_, '_> {
    /// Returns whether a whole pack came out.
    pub fn run(&mut self, recipe: &Recipe) -> Result<bool> {
        let mut command = recipe.launch.child();
        command.stdin(recipe.request.as_input()?).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.runner.supervisor.spawn(&mut command)?;
        // Git itself fails if its pack is not whole, but a hook need not.
        let mut trailer = recipe.has_hook().then(|| TrailerCheck::new(recipe.request.shape.hash));
        let pumped = self.pump(&mut child, &mut trailer);
        if pumped.is_err() {
            let _ = child.kill();
        }
        let status = child.wait()?;
        let is_whole = pumped? && status.success() && trailer.is_none_or(TrailerCheck::is_right);
        if is_whole {
            self.emit(&[]);
        }
        Ok(is_whole)
    }

    /// Returns false if `child` has had to be ended.
    fn pump(&mut self, child: &mut Child, trailer: &mut Option<TrailerCheck>) -> Result<bool> {
        let mut pack = child.stdout.take().context("no pipe")?;
        let mut stderr = child.stderr.take();
        frames::widen(&pack);
        let mut buffer = vec![0; MOST_DATA];
        let mut filled = 0;
        let mut flushed = Instant::now();
        let mut is_open = true;
        while is_open || stderr.is_some() {
            let fds = [is_open.then(|| fd::for_input(&pack)), stderr.as_ref().map(fd::for_input)];
            let timeout = if filled > 0 { GATHER } else { Duration::MAX };
            let Some(events) = self.runner.wait(child.id(), fds.into_iter().flatten().collect(), timeout)
            else {
                return Ok(false);
            };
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
        Ok(true)
    }

    fn emit(&mut self, data: &[u8]) {
        let frame = self.part.frame(data);
        if self.spilled.is_none() {
            match self.part.store(&frame) {
                Ok(()) => return self.runner.tell(&Message::Grown),
                Err(cause) => self.spill(cause),
            }
        }
        self.runner.send(&frame);
    }

    /// Followers have sent nothing yet, so they can build their own packs, each at its own client's pace.
    fn spill(&mut self, cause: anyhow::Error) {
        self.part.give_up();
        self.runner.lead = None;
        self.spilled = Some(cause);
        self.runner.send(&Message::Spilling.encode());
    }
}
