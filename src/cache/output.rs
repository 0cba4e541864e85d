//! A pack that git builds from scratch. It goes into a file at full speed, and from there to the client at the client's
//! pace. Once the file can take no more, the rest goes straight to the client.

use std::io::{Read, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::entry::{Entry, Reached};
use super::frames::{self, MOST_DATA};
use super::job::Job;
use super::key::Order;
use crate::git::trailer::TrailerCheck;
use crate::runner::Work;
use crate::sys::fd::{self, Raw, STDOUT, WithoutWaiting};

/// Git writes 8 KiB at a time. Gathering for this long makes far fewer frames.
const GATHER: Duration = Duration::from_millis(20);
/// Letting the pipe fill for this long spares both its ends most of their wake-ups.
const NAP: Duration = Duration::from_micros(400);

pub struct Output<'o, 'a> {
    entry: &'o mut Entry<'a>,
    /// Adds a frame to the entry, and returns whether there was room.
    store: &'o mut dyn FnMut(&[u8]) -> bool,
    /// `None` once the file can take no more.
    storing: Option<WithoutWaiting>,
    is_client_behind: bool,
    pub bytes: u64,
}

impl<'o, 'a> Output<'o, 'a> {
    pub fn new(entry: &'o mut Entry<'a>, store: &'o mut dyn FnMut(&[u8]) -> bool) -> Result<Self> {
        frames::widen(STDOUT);
        Ok(Self {
            entry,
            store,
            storing: Some(WithoutWaiting::on(STDOUT)?),
            is_client_behind: false,
            bytes: 0,
        })
    }

    /// Returns git's exit status. The error is a [`crate::runner::Stop`] if git has had to be ended.
    pub fn run(&mut self, job: &mut Job, order: &Order) -> Result<u8> {
        let mut command = order.launch.child();
        // Git's progress is passed on from here, since git would die of writing it to a client who has left.
        command.stdin(order.request.as_input()?).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut work = job.runner.start(&mut command, job.scheduler)?;
        // Git itself fails if its pack is not whole, but a hook need not.
        let mut trailer = order.has_hook().then(|| TrailerCheck::new(order.request.shape.hash));
        self.pump(job, &mut work, &mut trailer)?;
        match job.runner.finish(work, job.scheduler)? {
            0 if trailer.is_none_or(TrailerCheck::is_right) => self.emit(&[]).map(|()| 0),
            status => Ok(status.max(1)),
        }
    }

    fn pump(&mut self, job: &mut Job, work: &mut Work, trailer: &mut Option<TrailerCheck>) -> Result<()> {
        let mut pack = work.process.stdout.take().context("no pipe")?;
        let mut stderr = work.process.stderr.take();
        frames::widen(&pack);
        let mut buffer = vec![0; MOST_DATA];
        let mut filled = 0;
        let mut flushed = Instant::now();
        let mut is_open = true;
        while is_open || stderr.is_some() {
            let fds = [
                is_open.then(|| fd::for_input(&pack)),
                stderr.as_ref().map(fd::for_input),
                self.is_client_behind.then(|| fd::for_output(&STDOUT)),
            ];
            let timeout = if filled > 0 { GATHER } else { Duration::MAX };
            let events =
                job.runner.wait_for(work, fds.into_iter().flatten().collect(), timeout, job.scheduler)?;
            if self.is_client_behind && events.last() == Some(&true) {
                self.pass_on();
            }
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
                if is_open && filled < MOST_DATA && self.bytes > 0 {
                    std::thread::sleep(NAP);
                }
            }
            if filled == MOST_DATA || filled > 0 && (!is_open || flushed.elapsed() >= GATHER) {
                if let Some(trailer) = trailer {
                    trailer.update(&buffer[..filled]);
                }
                self.emit(&buffer[..filled])?;
                filled = 0;
                flushed = Instant::now();
            }
        }
        Ok(())
    }

    /// If the client has left, the scheduler says whether the pack goes on for others.
    fn pass_on(&mut self) {
        self.is_client_behind = matches!(self.entry.send(STDOUT), Ok(Reached::FullOutput));
    }

    fn emit(&mut self, data: &[u8]) -> Result<()> {
        self.bytes += data.len() as u64;
        if self.storing.is_some() && (self.store)(data) {
            self.pass_on();
            return Ok(());
        }
        if self.storing.take().is_some() {
            self.is_client_behind = false;
            self.entry.send(STDOUT)?;
        }
        Raw(STDOUT).write_all(data)?;
        self.entry.sent_bytes += data.len() as u64;
        self.entry.was_ended_past_it = data.is_empty();
        Ok(())
    }
}
