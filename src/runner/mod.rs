//! The parent of every child that may prove heavy. It sets the child's priority, keeps the ceilings, holds the child
//! while the scheduler has no room for it, and ends it when its client has gone.

mod hold;
mod looks;
mod terms;

use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::{Child, Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use anyhow::Context;
use hold::Hold;
use looks::Looks;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::Signal;
pub use terms::{Terms, Use};

use crate::config::Ceilings;
use crate::git::config::PARAMETERS;
use crate::git::interrupt;
use crate::host::priority;
use crate::host::process::usage;
use crate::sys::fd::{self, PollFd};
use crate::sys::process::{Launch, children_cpu, in_own_session, pidfd, shell_status};
use crate::sys::signal::{ignore, keep_children};
use crate::text;

/// For a kernel with no pidfd.
const POLL_EVERY: Duration = Duration::from_millis(5);

/// Why a child was ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Stop {
    /// Its client has gone, or the runner has been told to end.
    Abandoned,
    /// Each of these has the line for the client.
    Refused(String),
    Ceiling(String),
}

impl fmt::Display for Stop {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("git was ended")
    }
}

impl std::error::Error for Stop {}

/// Whoever has let the work in, and knows its client.
pub trait Scheduler {
    fn terms(&self) -> Terms;

    /// The descriptors that have an event when the client leaves.
    fn client(&self) -> Vec<PollFd<'_>>;

    /// `events` has a flag for each of [`Scheduler::client`].
    fn is_abandoned(&mut self, events: &[bool]) -> bool;

    /// Whether the work goes on for others, though this process has been told to end.
    fn goes_on_for_others(&mut self) -> bool;

    /// Returns once work that has `used` its allowance may go on. Before it waits, it calls `hold`, which says whether the
    /// work could be stopped. The wait is over too once there is input on `ended`.
    fn ask(
        &mut self,
        used: Use,
        ended: Option<BorrowedFd>,
        hold: &mut dyn FnMut() -> bool,
    ) -> Result<(), Stop>;
}

/// A runner's child. It is killed if it is dropped before it has ended.
pub struct Work {
    pub process: Child,
    ended: Option<Rc<OwnedFd>>,
    looks: Looks,
}

impl Drop for Work {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Runs the children of one operation, one after another.
pub struct Runner {
    terms: Terms,
    /// When the clock of the ceilings began. Time that was spent held moves it on.
    started: Instant,
    /// The CPU time of all children so far, and the most memory that one has been seen to hold.
    pub used: Use,
    /// Whether a ceiling has been met, and the work let go on.
    pub was_spared: bool,
}

impl Default for Runner {
    fn default() -> Self {
        Self { terms: Terms::default(), started: Instant::now(), used: Use::default(), was_spared: false }
    }
}

impl Runner {
    pub fn restart_the_clock(&mut self) {
        self.started = Instant::now();
    }

    /// Runs `launch` with our own streams, and returns the status to exit with.
    pub fn run(&mut self, launch: &Launch, scheduler: &mut dyn Scheduler) -> io::Result<Result<u8, Stop>> {
        let work = self.start(&mut launch.child_that_gets(Signal::SIGTERM), scheduler)?;
        Ok(self.finish(work, scheduler))
    }

    /// Runs `command`, and gives `take` the child's id and what it prints, up to `at_once` bytes at a time. While it prints nothing, `take` is called each
    /// `tick` with no bytes. Returns its status.
    pub fn read(
        &mut self,
        command: &mut Command,
        (at_once, tick): (usize, Duration),
        scheduler: &mut dyn Scheduler,
        mut take: impl FnMut(u32, &[u8]) -> anyhow::Result<()>,
    ) -> anyhow::Result<u8> {
        let mut work = self.start(command.stdout(Stdio::piped()), scheduler)?;
        let mut output = work.process.stdout.take().context("no pipe")?;
        let _ = fcntl(&output, FcntlArg::F_SETPIPE_SZ(at_once as i32));
        let mut buffer = vec![0; at_once];
        loop {
            let is_readable = self.wait_for(&mut work, vec![fd::for_input(&output)], tick, scheduler)?[0];
            let length = if is_readable { output.read(&mut buffer)? } else { 0 };
            if is_readable && length == 0 {
                return Ok(self.finish(work, scheduler)?);
            }
            take(work.process.id(), &buffer[..length])?;
        }
    }

    /// The child has a session of its own, so that it can be lowered and stopped and this process not.
    pub fn start(&mut self, command: &mut Command, scheduler: &dyn Scheduler) -> io::Result<Work> {
        keep_children();
        self.terms = scheduler.terms();
        if self.terms.may_be_lowered {
            in_own_session(command);
        }
        command.envs(self.terms.git_parameters.iter().map(|value| (PARAMETERS, value)));
        let process = command.spawn()?;
        let child = process.id();
        priority::add_niceness(child, self.terms.added_niceness);
        priority::lower_child(child, self.terms.niceness);
        let mut work = Work { process, ended: pidfd(child).ok().map(Rc::new), looks: Looks::at(child) };
        work.looks.plan(self.headroom(Use { cpu: children_cpu(), memory: 0 }));
        Ok(work)
    }

    /// Waits for the child to end, and returns its status as a shell would.
    pub fn finish(&mut self, mut work: Work, scheduler: &mut dyn Scheduler) -> Result<u8, Stop> {
        let ended = work.ended.clone();
        let timeout = if ended.is_some() { Duration::MAX } else { POLL_EVERY };
        loop {
            match work.process.try_wait() {
                Ok(Some(status)) => return Ok(shell_status(status)),
                Ok(None) => {
                    self.wait_for(&mut work, ended.iter().map(fd::for_input).collect(), timeout, scheduler)?
                }
                Err(_) => return Ok(1),
            };
        }
    }

    /// Looks after `work` until there is an event on one of `fds`, or for at most `timeout`. Returns a flag for each.
    pub fn wait_for(
        &mut self,
        work: &mut Work,
        fds: Vec<PollFd>,
        timeout: Duration,
        scheduler: &mut dyn Scheduler,
    ) -> Result<Vec<bool>, Stop> {
        let (count, client) = (fds.len(), scheduler.client());
        let client_end = count + client.len();
        let timeout = timeout.min(work.looks.until_next()).min(self.time_left());
        let mut events = fd::wait([fds, client, work.looks.poll_fds()].concat(), timeout);
        let heard = work.looks.hear(events[client_end..].contains(&true));
        // A client that has had all that it wants may leave before the child's end is heard of.
        let has_news = events[..count].contains(&true);
        let must_end = heard.is_told_to_end && !scheduler.goes_on_for_others();
        let outcome = if must_end || !has_news && scheduler.is_abandoned(&events[count..client_end]) {
            Err(Stop::Abandoned)
        } else if heard.is_due || self.time_left().is_zero() {
            self.look(work, scheduler)
        } else {
            Ok(())
        };
        if outcome == Err(Stop::Abandoned) {
            // The service above may end first, and must not take this process along before the work is recorded.
            ignore(Signal::SIGTERM);
        }
        events.truncate(count);
        outcome.map(|()| events).inspect_err(|_| interrupt::own_child(work.process.id()))
    }

    fn ceilings(&self) -> Ceilings {
        if self.was_spared { Ceilings::default() } else { self.terms.ceilings }
    }

    fn time_left(&self) -> Duration {
        self.ceilings().max_time.map_or(Duration::MAX, |most| most.saturating_sub(self.started.elapsed()))
    }

    /// What the work can use before it meets its allowance or its ceiling; `None` if it has neither.
    fn headroom(&self, now: Use) -> Option<Use> {
        let allowance = self.terms.allowance;
        let memory = allowance.map(|most| most.memory).into_iter().chain(self.ceilings().max_memory).min()?;
        Some(Use {
            cpu: allowance.map_or(Duration::MAX, |most| most.cpu.saturating_sub(now.cpu)),
            memory: memory.saturating_sub(now.memory),
        })
    }

    fn look(&mut self, work: &mut Work, scheduler: &mut dyn Scheduler) -> Result<(), Stop> {
        let child = work.process.id();
        let seen = usage(child).unwrap_or_default();
        let now = Use {
            cpu: children_cpu() + Duration::from_secs_f64(seen.cpu_seconds),
            memory: seen.memory_bytes,
        };
        let was_idle = work.looks.note(now.cpu.saturating_sub(self.used.cpu), seen.processes > 1);
        if was_idle && !seen.is_runnable {
            self.terms.give_up_memory(now.memory);
        }
        self.used = Use { cpu: now.cpu, memory: self.used.memory.max(now.memory) };
        self.keep_the_ceilings(now.memory)?;
        if self.terms.allowance.is_some_and(|most| now.cpu >= most.cpu || now.memory >= most.memory) {
            self.ask(work, scheduler)?;
        }
        work.looks.plan(self.headroom(now));
        Ok(())
    }

    fn ask(&mut self, work: &Work, scheduler: &mut dyn Scheduler) -> Result<(), Stop> {
        let (child, may_lock) = (work.process.id(), self.terms.may_lock);
        // Memory can go far past its allowance in the time that an answer takes.
        let is_urgent = self.terms.is_enforcing
            && self.terms.allowance.is_some_and(|most| self.used.memory >= most.memory);
        let mut hold = if is_urgent { Hold::begin(child, may_lock) } else { None };
        scheduler.ask(self.used, work.ended.as_deref().map(AsFd::as_fd), &mut || {
            hold = hold.take().or_else(|| Hold::begin(child, may_lock));
            hold.is_some()
        })?;
        let before = std::mem::replace(&mut self.terms, scheduler.terms());
        priority::add_niceness(child, self.terms.added_niceness.saturating_sub(before.added_niceness));
        if self.terms.niceness > before.niceness {
            priority::lower_child(child, self.terms.niceness);
        }
        self.started += hold.map_or(Duration::ZERO, |hold| hold.since.elapsed());
        Ok(())
    }

    fn keep_the_ceilings(&mut self, memory: u64) -> Result<(), Stop> {
        let (what, most) = match self.ceilings() {
            Ceilings { max_memory: Some(most), .. } if memory > most => ("memory", text::size(most)),
            Ceilings { max_time: Some(most), .. } if self.time_left().is_zero() => {
                ("time", text::duration(most))
            }
            _ => return Ok(()),
        };
        if !self.terms.is_enforcing {
            self.was_spared = true;
            return Ok(());
        }
        Err(Stop::Ceiling(format!(
            "this fetch needs more {what} than the server allows (max_{what} is {most}); ask for less, as with --depth or --filter"
        )))
    }
}
