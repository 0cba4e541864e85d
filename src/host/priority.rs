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
use crate::policy::niceness::COSTLY;
use crate::sys::process::{raise_niceness_to, schedule_as_idle};

fn autogroups_apply() -> bool {
    slurp("/proc/sys/kernel/sched_autogroup_enabled").is_some_and(|text| text.trim() == "1")
        && !Cgroups::find(Path::new("/proc"), None).has_cpu_group()
}

fn session(pid: u32) -> Option<u32> {
    getsid(Some(Pid::from_raw(pid as i32))).ok().map(|leader| leader.as_raw() as u32)
}

/// Sets the niceness of the autogroup of `pid`, if that process leads its session and `wanted` says what to make of the
/// present one. The kernel allows all but root one such change in 100 ms, for the whole machine. Returns false if that
/// is why it failed.
fn renice_session(pid: u32, wanted: impl Fn(u8) -> Option<u8>) -> bool {
    let file = format!("/proc/{pid}/autogroup");
    let present = || slurp(&file)?.split_whitespace().next_back()?.parse::<i8>().ok();
    let niceness =
        (session(pid) == Some(pid)).then(present).flatten().and_then(|present| wanted(present.max(0) as u8));
    niceness.is_none_or(|niceness| {
        !std::fs::write(&file, niceness.to_string())
            .is_err_and(|error| error.raw_os_error() == Some(libc::EAGAIN))
    })
}

/// Lowers the session that `pid` leads, if any. Returns false if that must be tried again.
pub fn lower_session(pid: u32, niceness: u8) -> bool {
    renice_session(pid, |present| (present < niceness).then_some(niceness))
}

/// The same, either way. A session is raised only from the niceness that we gave it.
pub fn move_session(pid: u32, given: u8, niceness: u8) -> bool {
    !autogroups_apply()
        || renice_session(pid, |present| (present < niceness || present == given).then_some(niceness))
}

/// Lowers `workers`, and the sessions that `family` leads. Returns false if that must be tried again.
fn lower(family: &[u32], workers: impl Iterator<Item = u32>, niceness: u8) -> bool {
    let has_autogroups = autogroups_apply();
    for pid in workers {
        let has_own_group = has_autogroups && session(pid).is_some_and(|leader| family.contains(&leader));
        for thread in threads(pid) {
            // No further, since only root can raise a thread again.
            raise_niceness_to(thread, COSTLY.into());
            // The kernel then treats its CPU as a free one for whatever wakes up. Alone in its group, it cannot starve.
            if has_own_group {
                schedule_as_idle(thread);
            }
        }
    }
    !has_autogroups || family.iter().all(|&pid| lower_session(pid, niceness))
}

/// For this process, which is about to become costly work.
pub fn lower_self(niceness: u8) {
    let own = std::process::id();
    lower(&[own], std::iter::once(own), niceness);
}

/// The same, but what it starts inherits nothing that would outlast the session.
pub fn lower_own_session(niceness: u8) {
    lower(&[std::process::id()], std::iter::empty(), niceness);
}

/// For a holder that has proved costly. Returns false if it must be tried again.
pub fn lower_family(root: u32, niceness: u8) -> bool {
    let family = family(root).unwrap_or_default();
    lower(&family, family.iter().copied().filter(|&pid| is_git_worker(pid)), niceness)
}
