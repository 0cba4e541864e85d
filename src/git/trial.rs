//! Building a pack whose size is in doubt. `pack-objects` changes nothing, and its output is held back, so one that
//! outgrows its level can be ended and run again later.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use nix::fcntl::{SpliceFFlags, splice};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use super::pack_request::PackRequest;
use super::supervisor::Supervisor;
use crate::host::activity::ActivityReader;
use crate::policy::level::SMALL_MEMORY;
use crate::sys::fd::{self, PollFd, PollFlags, Raw, STDOUT};
use crate::sys::process::Launch;

/// A pack that has come this far has done its counting and its search for deltas.
const MOST_HELD_BACK: usize = 2 << 20;
const CHUNK: usize = 1 << 16;
/// Git takes some 20 MiB at most in this time.
const LOOK_EVERY: Duration = Duration::from_millis(20);

pub struct Trial {
    child: Child,
    output: ChildStdout,
    held_back: Vec<u8>,
    pub supervisor: Supervisor,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TrialStep {
    Whole,
    /// No more of the pack can be held back.
    Flowing,
    /// Git has used this much CPU time, and the pack is neither whole nor flowing.
    Unfinished(Duration),
}

impl Trial {
    pub fn start(
        pack_objects: &Launch,
        request: &PackRequest,
        supervisor: Supervisor,
        stderr: Stdio,
    ) -> io::Result<Self> {
        let mut command = pack_objects.child();
        let mut child =
            supervisor.spawn(command.stdin(request.as_input()?).stdout(Stdio::piped()).stderr(stderr))?;
        let output = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { child, output, held_back: Vec::new(), supervisor })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn wants_a_cpu(&self) -> bool {
        ActivityReader::default().read(self.id()).is_some_and(|seen| seen.is_runnable)
    }

    /// Whether git holds no more memory than small work may.
    pub fn is_lean(&self) -> bool {
        ActivityReader::default().read(self.id()).is_none_or(|seen| seen.memory <= SMALL_MEMORY)
    }

    /// Lets git run until it has used `budget` in all, or until `is_over`.
    pub fn run_until(&mut self, budget: Duration, is_over: impl Fn(&Self) -> bool) -> io::Result<TrialStep> {
        let clock = clock_getcpuclockid(Pid::from_raw(self.id() as i32))?;
        let mut buffer = vec![0; CHUNK];
        while self.held_back.len() < MOST_HELD_BACK {
            let used = Duration::from(clock.now()?);
            if used >= budget || is_over(self) {
                return Ok(TrialStep::Unfinished(used));
            }
            // Git's threads can use the time up faster than the clock runs.
            let timeout = ((budget - used) / 2)
                .clamp(Duration::from_millis(5), LOOK_EVERY)
                .min(self.supervisor.until_next_look());
            let events = fd::wait(vec![fd::for_input(&self.output), fd::for_hang_up(&STDOUT)], timeout);
            if self.supervisor.enforce(self.id()) || events[1] {
                return Ok(TrialStep::Flowing);
            }
            if events[0] {
                match self.output.read(&mut buffer)? {
                    0 => return Ok(TrialStep::Whole),
                    length => self.held_back.extend(&buffer[..length]),
                }
            }
        }
        Ok(TrialStep::Flowing)
    }

    /// Passes the whole pack on to `upload-pack`. Returns the exit status to end with, and how many bytes were sent.
    pub fn send(&mut self) -> (u8, u64) {
        let mut bytes = 0;
        let status = self.relay(&mut bytes).and_then(|()| self.supervisor.wait(&mut self.child));
        (status.unwrap_or(1), bytes)
    }

    fn relay(&mut self, bytes: &mut u64) -> io::Result<()> {
        let held_back = std::mem::take(&mut self.held_back);
        for chunk in held_back.chunks(CHUNK) {
            self.await_event(STDOUT, PollFlags::OUT)?;
            Raw(STDOUT).write_all(chunk)?;
            *bytes += chunk.len() as u64;
        }
        drop(held_back);
        let output = self.output.as_fd().try_clone_to_owned()?;
        loop {
            self.await_event(output.as_fd(), PollFlags::IN)?;
            self.await_event(STDOUT, PollFlags::OUT)?;
            match splice(&output, None, STDOUT, None, MOST_HELD_BACK, SpliceFFlags::empty())? {
                0 => return Ok(()),
                length => *bytes += length as u64,
            }
        }
    }

    /// With no ceiling to look after, the call that follows can do the waiting.
    fn await_event(&mut self, fd: impl AsFd, event: PollFlags) -> io::Result<()> {
        while self.supervisor.breach.is_none() {
            let timeout = self.supervisor.until_next_look();
            let is_ready = timeout == Duration::MAX || fd::wait(vec![PollFd::new(&fd, event)], timeout)[0];
            if !self.supervisor.enforce(self.id()) && is_ready {
                return Ok(());
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
