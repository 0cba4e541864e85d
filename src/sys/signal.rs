//! Borrowing signals for a moment, and giving them back as they were.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, SigmaskHow, Signal, sigaction, signal,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use nix::unistd::Pid;

/// The signals by which a failed write kills, and whether we are the ones who ignore each.
static SHIELDED: [(Signal, AtomicBool); 2] =
    [(Signal::SIGPIPE, AtomicBool::new(false)), (Signal::SIGXFSZ, AtomicBool::new(false))];

/// Turns a closed pipe and the file size limit into errors, until [`unshield`].
pub fn shield() {
    for (number, ours) in &SHIELDED {
        // SAFETY: ignoring a signal installs no handler.
        if matches!(unsafe { signal(*number, SigHandler::SigIgn) }, Ok(SigHandler::SigDfl)) {
            ours.store(true, Ordering::Relaxed);
        }
    }
}

/// Restores the dispositions that this process was started with.
pub fn unshield() {
    for (number, ours) in &SHIELDED {
        if ours.swap(false, Ordering::Relaxed) {
            // SAFETY: the default disposition installs no handler.
            let _ = unsafe { signal(*number, SigHandler::SigDfl) };
        }
    }
}

/// Lets `wait` see our children even if whoever started us ignored SIGCHLD.
pub fn keep_children() {
    // SAFETY: the default disposition installs no handler.
    let _ = unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) };
}

/// This also drops the signal if it is pending.
pub fn ignore(number: Signal) {
    // SAFETY: ignoring a signal installs no handler.
    let _ = unsafe { signal(number, SigHandler::SigIgn) };
}

pub fn is_ignored(number: libc::c_int) -> bool {
    let mut action = std::mem::MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: with no new action the call only fills in the old one, and all zeros are a valid one too.
    unsafe {
        libc::sigaction(number, std::ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// Has the kernel kill a process group if this process dies before this is dropped.
///
/// It is both ends of a pipe. Whichever end is closed first, the kernel signals the owner of the other.
pub struct Tether([OwnedFd; 2]);

impl Tether {
    pub fn to(group: Pid) -> nix::Result<Self> {
        const F_SETSIG: libc::c_int = 10;
        let tether = Self(nix::unistd::pipe2(OFlag::O_CLOEXEC)?.into());
        for end in &tether.0 {
            for (command, value) in [(libc::F_SETOWN, -group.as_raw()), (F_SETSIG, libc::SIGKILL)] {
                // SAFETY: each of these commands takes one integer.
                Errno::result(unsafe { libc::fcntl(end.as_raw_fd(), command, value) })?;
            }
            fcntl(end, FcntlArg::F_SETFL(OFlag::O_ASYNC))?;
        }
        Ok(tether)
    }
}

impl Drop for Tether {
    fn drop(&mut self) {
        for end in &self.0 {
            let _ = fcntl(end, FcntlArg::F_SETFL(OFlag::empty()));
        }
    }
}

/// Holds back the signals that ask a process to end, until it is dropped.
pub struct DeferredSignals(Option<SigSet>);

impl DeferredSignals {
    pub fn begin() -> Self {
        let signals = Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP | Signal::SIGQUIT | Signal::SIGTSTP;
        Self(signals.thread_swap_mask(SigmaskHow::SIG_BLOCK).ok())
    }
}

impl Drop for DeferredSignals {
    fn drop(&mut self) {
        if let Some(mask) = self.0 {
            let _ = mask.thread_set_mask();
        }
    }
}

/// Interrupts blocking system calls with EINTR until it is dropped.
pub struct Alarm {
    timer: Option<Timer>,
    action: SigAction,
    mask: SigSet,
}

/// This signal is harmless by default and means nothing to git, so one that comes late can do no damage.
const ALARM: Signal = Signal::SIGURG;

extern "C" fn interrupt(_: libc::c_int) {}

impl Alarm {
    /// Repeats, so that a signal which comes just before the call blocks is not the last.
    pub fn every(period: Duration) -> nix::Result<Self> {
        let event = SigEvent::new(SigevNotify::SigevSignal { signal: ALARM, si_value: 0 });
        let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event)?;
        let mask = SigSet::from(ALARM).thread_swap_mask(SigmaskHow::SIG_UNBLOCK)?;
        let handler = SigAction::new(SigHandler::Handler(interrupt), SaFlags::empty(), SigSet::empty());
        // SAFETY: the handler does nothing.
        let action = unsafe { sigaction(ALARM, &handler) }?;
        let armed = timer.set(Expiration::Interval(period.into()), TimerSetTimeFlags::empty());
        let alarm = Self { timer: Some(timer), action, mask };
        armed.map(|()| alarm)
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        self.timer = None;
        // SAFETY: this is the action that was in force before.
        let _ = unsafe { sigaction(ALARM, &self.action) };
        let _ = self.mask.thread_set_mask();
    }
}
