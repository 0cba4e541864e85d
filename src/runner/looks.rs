//! When a runner looks at its child.
//!
//! A child cannot grow without running, so looks go by a timer on its CPU time. One that sleeps or starves then costs
//! nothing. That timer misses what the child's own children use, and that it has fallen asleep, so there are also looks by the
//! clock.

use std::time::{Duration, Instant};

use nix::sys::signal::{SigEvent, SigSet, SigevNotify, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use super::terms::Use;
use crate::sys::fd::{self, PollFd};

/// This signal is ignored by default, so one that comes late does no harm.
const TIMER: Signal = Signal::SIGWINCH;
/// The most memory that git takes in a second of CPU time.
const FASTEST_GROWTH: f64 = 2e9;
const LEAST_CPU: Duration = Duration::from_millis(2);
const MOST_CPU: Duration = Duration::from_millis(50);
/// Looks by the clock start this far apart, and grow rarer while they find nothing that the timer would not.
const SOONEST: Duration = Duration::from_millis(20);
const LATEST_WHILE_IT_MAY_RUN: Duration = Duration::from_millis(160);
const LATEST: Duration = Duration::from_secs(1);

pub struct Looks {
    timer: Option<Timer>,
    signals: Option<SignalFd>,
    mask: Option<SigSet>,
    gap: Duration,
    planned: Instant,
    next: Option<Instant>,
}

#[derive(Default)]
pub struct Heard {
    pub is_due: bool,
    /// `upload-pack` ends its hook with the signal that ends it, and a server does the same to a page.
    pub is_told_to_end: bool,
}

impl Looks {
    /// The child must have started, or it would inherit the blocked signals.
    pub fn at(child: u32) -> Self {
        let wanted = TIMER | Signal::SIGTERM;
        let signals = SignalFd::with_flags(&wanted, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC).ok();
        let event = SigEvent::new(SigevNotify::SigevSignal { signal: TIMER, si_value: 0 });
        Self {
            timer: clock_getcpuclockid(Pid::from_raw(child as i32))
                .and_then(|clock| Timer::new(clock, event))
                .ok(),
            mask: signals.as_ref().and_then(|_| wanted.thread_swap_mask(SigmaskHow::SIG_BLOCK).ok()),
            signals,
            gap: SOONEST,
            planned: Instant::now(),
            next: None,
        }
    }

    /// Arranges for a look before the child can have used `headroom`.
    pub fn plan(&mut self, headroom: Option<Use>) {
        self.planned = Instant::now();
        self.next = headroom.map(|_| self.planned + self.gap);
        if let Some((headroom, timer)) = headroom.zip(self.timer.as_mut()) {
            let to_fill = Duration::from_secs_f64(headroom.memory as f64 / FASTEST_GROWTH);
            let cpu = headroom.cpu.min(to_fill).clamp(LEAST_CPU, MOST_CPU);
            let _ = timer.set(Expiration::OneShot(cpu.into()), TimerSetTimeFlags::empty());
        }
    }

    /// Takes in what a look has found: the CPU time since the last, and whether the child has children. Returns whether
    /// the child has run for under a tenth of that time.
    pub fn note(&mut self, cpu: Duration, is_a_family: bool) -> bool {
        let needs_the_clock = is_a_family || self.timer.is_none();
        self.gap = match (needs_the_clock, cpu >= SOONEST / 2) {
            (true, true) => SOONEST,
            (false, false) => (self.gap * 2).min(LATEST),
            _ => (self.gap * 2).min(LATEST_WHILE_IT_MAY_RUN),
        };
        cpu * 10 < self.planned.elapsed()
    }

    pub fn until_next(&self) -> Duration {
        self.next.map_or(Duration::MAX, |next| next.saturating_duration_since(Instant::now()))
    }

    pub fn poll_fds(&self) -> Vec<PollFd<'_>> {
        self.signals.iter().map(fd::for_input).collect()
    }

    /// `has_a_signal` says whether there was an event on [`Looks::poll_fds`].
    pub fn hear(&self, has_a_signal: bool) -> Heard {
        let mut heard = Heard { is_due: self.until_next().is_zero(), ..Heard::default() };
        while has_a_signal && let Some(Ok(Some(signal))) = self.signals.as_ref().map(SignalFd::read_signal) {
            heard.is_due |= signal.ssi_signo == TIMER as u32;
            heard.is_told_to_end |= signal.ssi_signo == Signal::SIGTERM as u32;
        }
        heard
    }
}

impl Drop for Looks {
    fn drop(&mut self) {
        if let Some(mask) = self.mask {
            let _ = mask.thread_set_mask();
        }
    }
}
