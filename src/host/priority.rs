//! Making work yield the CPU.
//!
//! With autogroups, which most distributions turn on, the kernel shares the CPU out between process sessions first.
//! Niceness then counts only within a session, and sshd gives each connection its own. So a session that belongs to
//! one operation has its autogroup lowered too. A session that a server shares never has.

use std::path::Path;
use std::time::Duration;

use nix::unistd::{Pid, getsid};

use super::cgroup::Cgroups;
use super::process::{family, is_git_worker, threads};
use super::procfs::slurp;
use crate::policy::niceness::COSTLY;
use crate::sys::process::{raise_niceness_to, schedule_as_idle, set_time_slice};

/// Since Linux 6.12, a thread that wakes takes the CPU at once from one with a longer slice. Otherwise it waits that
/// slice out, however low the other's priority is, and a small job wakes many times. The usual slice is up to 3 ms.
const LONG_SLICE: Duration = Duration::from_millis(10);

fn autogroups_apply() -> bool {
    slurp("/proc/sys/kernel/sched_autogroup_enabled").is_some_and(|text| text.trim() == "1")
        && !Cgroups::find(Path::new("/proc"), None).has_cpu_group()
}

fn session(pid: u32) -> Option<u32> {
    getsid(Some(Pid::from_raw(pid as i32))).ok().map(|leader| leader.as_raw() as u32)
}

/// Gives `niceness` to the session that `pid` leads, if any. It is raised only from the niceness that we have `given` it.
///
/// The kernel allows all but root one such change in 100 ms, for the whole machine. Returns false if that is why it
/// failed, and it must be tried again.
pub fn renice_session(pid: u32, given: u8, niceness: u8) -> bool {
    let file = format!("/proc/{pid}/autogroup");
    let present = || slurp(&file)?.split_whitespace().next_back()?.parse::<i8>().ok();
    let must_change = |present: i8| present < niceness as i8 || present == given as i8 && given > niceness;
    session(pid) != Some(pid)
        || !present().is_some_and(must_change)
        || !std::fs::write(&file, niceness.to_string())
            .is_err_and(|error| error.raw_os_error() == Some(libc::EAGAIN))
}

/// For a process that does costly work. `has_own_group` says that no other operation shares its autogroup.
fn lower_worker(pid: u32, has_own_group: bool) {
    for thread in threads(pid) {
        // No further, since only root can raise a thread again.
        raise_niceness_to(thread, COSTLY.into());
        set_time_slice(thread, LONG_SLICE);
        // The kernel then treats its CPU as a free one for whatever wakes up. Alone in its group, it cannot starve.
        if has_own_group {
            schedule_as_idle(thread);
        }
    }
}

/// For this process, which is about to do costly work for the operation whose first process is `root`.
pub fn lower_self(root: u32) {
    let own = std::process::id();
    lower_worker(own, session(own) == Some(root) && autogroups_apply());
}

/// What this process starts inherits nothing from this that would outlast the session. Returns false if it must be tried
/// again.
pub fn lower_own_session(niceness: u8) -> bool {
    !autogroups_apply() || renice_session(std::process::id(), 0, niceness)
}

/// Lowers git's processes in a costly holder, and renices its sessions. Returns false if it must be tried again.
pub fn renice_family(root: u32, given: u8, niceness: u8) -> bool {
    let (family, has_autogroups) = (family(root).unwrap_or_default(), autogroups_apply());
    for &pid in family.iter().filter(|&&pid| is_git_worker(pid)) {
        lower_worker(pid, has_autogroups && session(pid).is_some_and(|leader| family.contains(&leader)));
    }
    !has_autogroups || family.iter().all(|&pid| renice_session(pid, given, niceness))
}
