//! Making work yield the CPU.
//!
//! With autogroups, which most distributions turn on, the kernel shares the CPU out between process sessions first.
//! Niceness then counts only within a session, and sshd gives each connection its own. So a session that belongs to
//! one operation has its autogroup lowered too. A session that a server shares is never lowered.

use std::env;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use nix::unistd::{Pid, getpgid, getpgrp, getpid, getppid, getsid, setpgid, setsid};

use super::cgroup::Cgroups;
use super::process::{family, is_git_worker, is_ours, threads};
use super::procfs::slurp;
use crate::sys::scheduling::{self, lower_niceness_to, raise_niceness_to, schedule_as_idle, set_time_slice};

/// Since Linux 6.12, a thread that wakes takes the CPU at once from one with a longer slice. Otherwise it waits that
/// slice out, however low the other's priority is, and a small job wakes many times. The usual slice is up to 3 ms.
const LONG_SLICE: Duration = Duration::from_millis(10);

static AUTOGROUPS_APPLY: LazyLock<bool> = LazyLock::new(|| {
    slurp("/proc/sys/kernel/sched_autogroup_enabled").is_some_and(|text| text.trim() == "1")
        && !Cgroups::find(Path::new("/proc"), None).has_cpu_group()
});

fn session_niceness(pid: u32) -> Option<i8> {
    slurp(format!("/proc/{pid}/autogroup"))?.split_whitespace().next_back()?.parse().ok()
}

/// Whether a busy machine may leave this process without a CPU for long.
pub fn is_lowered() -> bool {
    let own = std::process::id();
    scheduling::niceness(own) > 0 || scheduling::is_idle(own) || session_niceness(own) > Some(0)
}

fn session(pid: u32) -> Option<u32> {
    getsid(Some(Pid::from_raw(pid as i32))).ok().map(|leader| leader.as_raw() as u32)
}

/// Gives `niceness` to the session that `pid` leads, if any. The session's priority is raised only if it still has the
/// niceness that we have `given` it.
///
/// The kernel allows all but root one such change in 100 ms, for the whole machine. Returns false if that is why the
/// change failed, so that it must be tried again.
fn renice_session(pid: u32, given: u8, niceness: u8) -> bool {
    let file = format!("/proc/{pid}/autogroup");
    let must_change = |present: i8| present < niceness as i8 || present == given as i8 && given > niceness;
    if session(pid) != Some(pid) || !session_niceness(pid).is_some_and(must_change) {
        return true;
    }
    let written = std::fs::write(&file, niceness.to_string());
    !written.is_err_and(|error| error.raw_os_error() == Some(libc::EAGAIN))
}

/// Lowers the priority of a process that does heavy work. Only root can raise it again. `has_own_group` says that no other
/// operation shares the process's autogroup.
fn lower_worker(pid: u32, niceness: u8, has_own_group: bool) {
    for thread in threads(pid) {
        raise_niceness_to(thread, niceness.into());
        set_time_slice(thread, LONG_SLICE);
        // The kernel treats the CPU of an idle-class thread as free for whatever wakes up. A process that is alone in its
        // autogroup cannot starve in that class.
        if has_own_group {
            schedule_as_idle(thread);
        }
    }
}

/// An operation's session can be lowered only if it is the operation's own. We start one only under sshd, since elsewhere
/// the server or a user's terminal may want to signal our process group.
pub fn take_own_session_under_sshd() {
    if env::var_os("SSH_CONNECTION").is_some() && env::var_os("SSH_TTY").is_none() {
        // A group's leader, as `gitea serv` makes us, cannot start a session. It leads a group again once it has.
        let own = getpgrp();
        if own == getpid() && getsid(None) != Ok(own) {
            let _ = getpgid(Some(getppid())).and_then(|parents| setpgid(own, parents));
        }
        if setsid().is_err() {
            let _ = setpgid(getpid(), own);
        }
    }
}

/// Applies the `nice` key to `pid` and to the session that it leads, if any.
pub fn add_niceness(pid: u32, amount: u8) {
    if amount > 0 {
        raise_niceness_to(pid, scheduling::niceness(pid) + i32::from(amount));
        renice_session(pid, 0, amount);
    }
}

/// Lowers this process, which is about to do heavy work.
pub fn lower_self(niceness: u8) {
    let own = std::process::id();
    lower_worker(own, niceness, session(own) == Some(own) && *AUTOGROUPS_APPLY);
}

/// Only the autogroup is lowered, so the programs that this process starts inherit nothing that would outlast the session.
pub fn lower_own_session(niceness: u8) {
    if *AUTOGROUPS_APPLY {
        renice_session(std::process::id(), 0, niceness);
    }
}

/// Lowers a child that leads a session of its own, whatever program it is.
pub fn lower_child(child: u32, niceness: u8) {
    if niceness > 0 {
        lower_worker(child, niceness, *AUTOGROUPS_APPLY);
        if *AUTOGROUPS_APPLY {
            renice_session(child, 0, niceness);
        }
    }
}

/// Lowers git's processes in a holder, and renices its sessions but for those in which we stay on. Returns false if it
/// must be tried again, or if they keep the greater niceness that they were `given`.
pub fn renice_family(root: u32, given: u8, niceness: u8) -> bool {
    let family = family(root).unwrap_or_default();
    let our_sessions: Vec<u32> =
        family.iter().copied().filter(|&pid| is_ours(pid)).filter_map(session).collect();
    let is_own_group =
        |leader: &u32| *AUTOGROUPS_APPLY && family.contains(leader) && !our_sessions.contains(leader);
    let mut is_done = true;
    for &pid in family.iter().filter(|&&pid| is_git_worker(pid)) {
        let has_own_group = session(pid).is_some_and(|leader| is_own_group(&leader));
        // Within a group of its own, a process's niceness makes no difference.
        if niceness < given && !has_own_group && scheduling::niceness(pid) == i32::from(given) {
            is_done &= threads(pid).into_iter().all(|thread| lower_niceness_to(thread, niceness.into()));
        }
        if niceness > 0 {
            lower_worker(pid, niceness, has_own_group);
        }
    }
    family.iter().filter(|leader| is_own_group(leader)).all(|&leader| renice_session(leader, given, niceness))
        && is_done
}
