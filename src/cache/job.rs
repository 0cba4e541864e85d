//! Running git for the cache, under a runner.

use std::io::Write;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;

use super::frames::MOST_DATA;
use crate::runner::{Runner, Scheduler, Stop};
use crate::sys::fd;

/// How often [`Job::read`] calls back while git prints nothing.
const TICK: Duration = Duration::from_millis(20);

pub struct Job<'a> {
    pub(super) runner: &'a mut Runner,
    pub(super) scheduler: &'a mut dyn Scheduler,
    /// Why it has been ended for good. What has only met a ceiling can still be tried another way.
    pub(super) stop: Option<Stop>,
}

impl<'a> Job<'a> {
    pub fn new(runner: &'a mut Runner, scheduler: &'a mut dyn Scheduler) -> Self {
        Self { runner, scheduler, stop: None }
    }

    /// Runs `command` with `input`, and gives `take` the child's id and what it prints. While the child prints nothing,
    /// `take` is called now and then with no bytes.
    pub(super) fn read(
        &mut self,
        mut command: Command,
        input: &[u8],
        take: impl FnMut(u32, &[u8]) -> Result<()>,
    ) -> Result<()> {
        if let Some(stop) = &self.stop {
            return Err(stop.clone().into());
        }
        command.stdin(fd::file_with(input)?).stderr(Stdio::null()).env("GIT_FLUSH", "0");
        let status = self.runner.read(&mut command, (2 * MOST_DATA, TICK), self.scheduler, take);
        let stop = status.as_ref().err().and_then(|error| error.downcast_ref::<Stop>());
        self.stop = stop.filter(|stop| !matches!(stop, Stop::Ceiling(_))).cloned();
        match status? {
            0 => Ok(()),
            status => Err(Failed(status).into()),
        }
    }

    /// All that `command` prints.
    pub(super) fn ask(&mut self, command: Command, input: &[u8]) -> Result<Vec<u8>> {
        let mut answer = Vec::new();
        self.read(command, input, |_, bytes| Ok(answer.write_all(bytes)?))?;
        Ok(answer)
    }
}

/// Git has run to its end, with this exit status.
#[derive(Debug)]
pub struct Failed(pub u8);

impl std::fmt::Display for Failed {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("git failed")
    }
}

impl std::error::Error for Failed {}
