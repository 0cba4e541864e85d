//! Making work yield the CPU.
//!
//! With autogroups, which most distributions turn on, the kernel shares the CPU out between process sessions first.
//! Niceness then counts only within a session, and sshd gives each connection its own. So a session that belongs to
//! one operation has its autogroup lowered too. A session that a server shares never has.

use std::path::Path;

use nix::unistd::{Pid, getsid};

use super::cgroup::Cgroups;
use super::process::{family, is_git_worker, threads};
use super::procfs::slurp;
use crate::sys::process::{raise_niceness_to, schedule_as_idle};

/// Its weight is a third of the normal one. At any less, a busy neighbour would slow a clone more than threefold.
const COSTLY_NICENESS: i32 = 5;

fn autogroups_apply() -> bool {
    slurp("/proc/sys/kernel/sched_autogroup_enabled").is_some_and(|text| text.trim() == "1")
        && !Cgroups::find(Path::new("/proc"), None).has_cpu_group()
}

fn session(pid: u32) -> Option<u32> {
    getsid(Some(Pid::from_raw(pid as i32))).ok().map(|leader| leader.as_raw() as u32)
}

/// Lowers the autogroup of `pid`, if that process leads its session. The kernel allows all but root one such change
/// in 100 ms, for the whole machine. Returns false if that is why it failed.
pub fn lower_session(pid: u32, niceness: i32) -> bool {
    let file = format!("/proc/{pid}/autogroup");
    let present = || slurp(&file)?.split_whitespace().next_back()?.parse::<i32>().ok();
    session(pid) != Some(pid)
        || present().is_none_or(|present| present >= niceness)
        || !std::fs::write(&file, niceness.to_string())
            .is_err_and(|error| error.raw_os_error() == Some(libc::EAGAIN))
}

/// Lowers `workers`, and the sessions that `family` leads. Returns false if that must be tried again.
fn lower(family: &[u32], workers: impl Iterator<Item = u32>) -> bool {
    let has_autogroups = autogroups_apply();
    for pid in workers {
        let has_own_group = has_autogroups && session(pid).is_some_and(|leader| family.contains(&leader));
        for thread in threads(pid) {
            raise_niceness_to(thread, COSTLY_NICENESS);
            // The kernel then treats its CPU as a free one for whatever wakes up. Alone in its group, it cannot starve.
            if has_own_group {
                schedule_as_idle(thread);
            }
        }
    }
    !has_autogroups || family.iter().all(|&pid| lower_session(pid, COSTLY_NICENESS))
}

/// For this process, which is about to become costly work.
pub fn lower_self() {
    let own = std::process::id();
    lower(&[own], std::iter::once(own));
}

/// For a holder that has proved costly. Returns false if it must be tried again.
pub fn lower_family(root: u32) -> bool {
    let family = family(root).unwrap_or_default();
    lower(&family, family.iter().copied().filter(|&pid| is_git_worker(pid)))
}
