//! Running `pack-objects` as a child: at its priority, within its ceilings, and to see it end.

use std::io;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::interrupt;
use crate::config::Ceilings;
use crate::host::priority;
use crate::host::process::usage;
use crate::sys::fd;
use crate::sys::process::{Launch, in_own_session, pidfd, shell_status};
use crate::sys::signal::keep_children;
use crate::text;

/// Memory is measured this often. Git can grow by a few tens of megabytes in that time.
const MEASURE_EVERY: Duration = Duration::from_millis(20);
/// For a kernel with no pidfd.
const POLL_EVERY: Duration = Duration::from_millis(5);

/// `upload-pack` ends its hook with the signal that ends it. The first use of this flag installs a handler, and from
/// then on the signal is passed to the child.
static IS_TOLD_TO_END: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| {
    let flag = Arc::new(AtomicBool::new(false));
    let _ = signal_hook::flag::register(libc::SIGTERM, Arc::clone(&flag));
    flag
});

/// What one pack is held to.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub ceilings: Ceilings,
    /// If this is false, a ceiling is only noted.
    pub is_enforcing: bool,
    /// The niceness for the pack's size, and what the `nice` key adds.
    pub niceness: u8,
    pub added_niceness: u8,
    pub may_be_lowered: bool,
}

pub struct Supervisor {
    terms: Terms,
    started: Instant,
    measured: Instant,
    /// Whether a ceiling has been met, and the pack let go on.
    pub was_spared: bool,
    /// The line for the client, once a ceiling has been met.
    pub breach: Option<String>,
}

impl Supervisor {
    pub fn new(terms: Terms) -> Self {
        Self { terms, started: Instant::now(), measured: Instant::now(), was_spared: false, breach: None }
    }

    /// The child has a session of its own, so that it can be lowered and this process not.
    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        keep_children();
        if self.terms.may_be_lowered {
            in_own_session(command);
        }
        let child = command.spawn()?;
        priority::add_niceness(child.id(), self.terms.added_niceness);
        priority::lower_child(child.id(), self.terms.niceness);
        Ok(child)
    }

    pub fn until_next_look(&self) -> Duration {
        let Ceilings { max_memory, max_time } = self.terms.ceilings;
        let memory = max_memory.map(|_| MEASURE_EVERY.saturating_sub(self.measured.elapsed()));
        let time = max_time.map(|most| most.saturating_sub(self.started.elapsed()));
        memory.into_iter().chain(time).min().unwrap_or(Duration::MAX)
    }

    /// If `child` and its descendants have met a ceiling, ends them and returns true.
    pub fn enforce(&mut self, child: u32) -> bool {
        if !self.until_next_look().is_zero() {
            return false;
        }
        self.measured = Instant::now();
        let Ceilings { max_memory, max_time } = self.terms.ceilings;
        let memory = max_memory.filter(|&most| usage(child).is_some_and(|usage| usage.memory_bytes > most));
        let time = max_time.filter(|&most| self.started.elapsed() >= most);
        let (what, most) = match (memory, time) {
            (Some(most), _) => ("memory", text::size(most)),
            (None, Some(most)) => ("time", text::duration(most)),
            (None, None) => return false,
        };
        if !self.terms.is_enforcing {
            self.terms.ceilings = Ceilings::default();
            self.was_spared = true;
            return false;
        }
        self.breach = Some(format!(
            "this fetch needs more {what} than the server allows (max_{what} is {most}); ask for less, as with --depth or --filter"
        ));
        interrupt::own_child(child);
        true
    }

    /// Runs `launch` with our own streams, and returns the status to exit with.
    pub fn run(&mut self, launch: &Launch) -> io::Result<u8> {
        let mut child = self.spawn(&mut launch.child_that_gets(Signal::SIGTERM))?;
        self.wait(&mut child)
    }

    pub fn wait(&mut self, child: &mut Child) -> io::Result<u8> {
        let ended = pidfd(child.id()).ok();
        loop {
            if IS_TOLD_TO_END.swap(false, Ordering::Relaxed) {
                interrupt::own_child(child.id());
            }
            if let Some(status) = child.try_wait()? {
                return Ok(shell_status(status));
            }
            let timeout =
                self.until_next_look().min(if ended.is_some() { Duration::MAX } else { POLL_EVERY });
            if fd::wait(ended.iter().map(fd::for_input).collect(), timeout).contains(&true) {
                return child.wait().map(shell_status);
            }
            self.enforce(child.id());
        }
    }
}
