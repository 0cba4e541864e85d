//! Running git for a builder: within the ceilings, and for as long as somebody may want the pack.

use std::io::{PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::flight::Lead;
use super::frames::{self, MOST_DATA};
use super::hang_detector::LOOK_EVERY;
use super::message::Message;
use crate::git::interrupt;
use crate::git::supervisor::Supervisor;
use crate::host::activity::ActivityReader;
use crate::policy::level::SMALL_MS;
use crate::pool::Admission;
use crate::sys::fd::{self, PollFd};

/// How often [`Runner::read`] calls back while git prints nothing.
const TICK: Duration = Duration::from_millis(20);

pub struct Runner<'a, 'b> {
    pub admission: &'a mut Admission<'b>,
    pub supervisor: Supervisor,
    /// `None` once the fetch that started the builder has left.
    reader: Option<PipeWriter>,
    /// `None` once nobody else can have the pack.
    pub lead: Option<Lead<'a>>,
    /// Since when nobody has been waiting for the pack, and how long that may last.
    deserted: Option<Instant>,
    patience: Duration,
    /// Whether the pack has been served, so that what is left is for later fetches.
    is_served: bool,
}

impl<'a, 'b> Runner<'a, 'b> {
    pub fn new(
        admission: &'a mut Admission<'b>,
        reader: PipeWriter,
        lead: Lead<'a>,
        patience: Duration,
    ) -> Self {
        let supervisor = Supervisor::new(admission.terms());
        Self {
            admission,
            supervisor,
            reader: Some(reader),
            lead: Some(lead),
            deserted: None,
            patience,
            is_served: false,
        }
    }

    /// Starts the clock of the ceilings again.
    pub fn start_afresh(&mut self) {
        self.supervisor = Supervisor::new(self.admission.terms());
    }

    /// Never waits: a reader whose pipe is full has plenty to wake up to.
    pub fn tell(&self, message: &Message) {
        if let Some(reader) = &self.reader {
            fd::write_if_room(reader.as_fd(), &message.encode());
        }
    }

    /// Waits for the reader to take `bytes`.
    pub fn send(&mut self, bytes: &[u8]) {
        if let Some(reader) = &mut self.reader
            && reader.write_all(bytes).is_err()
        {
            self.reader = None;
        }
    }

    /// Lets all who wait go on with the pack.
    pub fn serve(&mut self) {
        self.is_served = true;
        self.close();
    }

    fn close(&mut self) {
        self.lead = None;
        self.reader = None;
    }

    pub fn has_lost_its_client(&self) -> bool {
        self.reader.is_none()
    }

    pub fn is_given_up(&self) -> bool {
        self.reader.is_none() && self.lead.is_none() && !self.is_served
    }

    /// A client that has given up on a heavy pack is likely to try again, and would otherwise start from nothing.
    fn is_still_wanted(&mut self) -> bool {
        if self.is_served || self.reader.is_some() || self.lead.as_ref().is_some_and(Lead::has_followers) {
            self.deserted = None;
            return true;
        }
        let is_heavy =
            || ActivityReader::default().read(std::process::id()).is_some_and(|seen| seen.cpu_ms >= SMALL_MS);
        if self.deserted.is_none() && is_heavy() {
            self.deserted = Some(Instant::now());
        }
        self.lead.is_some()
            && self.deserted.is_some_and(|since| since.elapsed() < self.patience)
            && !self.admission.was_cancelled()
    }

    /// Waits for an event on one of `fds`, and returns a flag for each. `None` if `child` has had to be ended.
    pub fn wait(&mut self, child: u32, fds: Vec<PollFd>, timeout: Duration) -> Option<Vec<bool>> {
        let count = fds.len();
        let timeout = timeout.min(self.supervisor.until_next_look()).min(LOOK_EVERY);
        let events =
            fd::wait(fds.into_iter().chain(self.reader.iter().map(fd::for_hang_up)).collect(), timeout);
        if events.get(count) == Some(&true) {
            self.reader = None;
        }
        if !self.is_still_wanted() {
            self.close();
            interrupt::own_child(child);
            return None;
        }
        if self.supervisor.enforce(child) { None } else { Some(events) }
    }

    /// Runs `command` with `input`, and gives `take` the child's id and what it prints. While the child prints nothing,
    /// `take` is called now and then with no bytes.
    pub fn read(
        &mut self,
        mut command: Command,
        input: &[u8],
        mut take: impl FnMut(u32, &[u8]) -> Result<()>,
    ) -> Result<()> {
        ensure!(!self.is_given_up(), "nobody wants the pack");
        command.stdin(fd::file_with(input)?).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = self.supervisor.spawn(command.env("GIT_FLUSH", "0"))?;
        let mut output = child.stdout.take().context("no pipe")?;
        frames::widen(&output);
        let mut buffer = vec![0; MOST_DATA];
        let mut pump = || loop {
            let events =
                self.wait(child.id(), vec![fd::for_input(&output)], TICK).context("git was ended")?;
            let length = if events[0] { output.read(&mut buffer)? } else { 0 };
            if events[0] && length == 0 {
                return anyhow::Ok(());
            }
            take(child.id(), &buffer[..length])?;
        };
        let pumped = pump();
        if pumped.is_err() {
            let _ = child.kill();
        }
        let status = child.wait()?;
        pumped?;
        ensure!(status.success(), Failed(status.code()));
        Ok(())
    }

    /// All that `command` prints.
    pub fn ask(&mut self, command: Command, input: &[u8]) -> Result<Vec<u8>> {
        let mut answer = Vec::new();
        self.read(command, input, |_, bytes| Ok(answer.write_all(bytes)?))?;
        Ok(answer)
    }
}

/// Git has run to its end, with this exit status.
#[derive(Debug)]
pub struct Failed(pub Option<i32>);

impl std::fmt::Display for Failed {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("git failed")
    }
}
