//! Stopping a child, in such a way that it never stays stopped.

use std::time::Instant;

use nix::sys::signal::{SigSet, SigmaskHow, Signal, killpg};
use nix::unistd::{Pid, getpgid};

use crate::host::process::{family, holds_a_lock};
use crate::sys::signal::Tether;

/// A process group that goes on when this is dropped, and that the kernel kills if this process dies first.
pub struct Hold {
    group: Pid,
    pub since: Instant,
    mask: SigSet,
    _tether: Tether,
}

impl Hold {
    /// `None` if `child` cannot be stopped safely.
    pub fn begin(child: u32, may_lock: bool) -> Option<Self> {
        let group = Pid::from_raw(child as i32);
        let is_locking =
            || may_lock && family(child).is_none_or(|family| family.into_iter().any(holds_a_lock));
        if getpgid(Some(group)) != Ok(group) || is_locking() {
            return None;
        }
        let tether = Tether::to(group).ok()?;
        // A waiter does not listen for this signal, so it must have its usual effect.
        let mask = SigSet::from(Signal::SIGTERM).thread_swap_mask(SigmaskHow::SIG_UNBLOCK).ok()?;
        let hold = Self { group, since: Instant::now(), mask, _tether: tether };
        killpg(group, Signal::SIGSTOP).ok()?;
        // It may have taken a lock just before it stopped.
        (!is_locking()).then_some(hold)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let _ = killpg(self.group, Signal::SIGCONT);
        let _ = self.mask.thread_set_mask();
    }
}
