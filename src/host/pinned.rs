//! Signalling a process that is known to be the right one. A pidfd goes on naming its process when the id is reused.
//! Where there is none, the time at which the process started tells it from a later one.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::process::{children, started, stat};
use crate::sys::{fd, process};

pub struct Pinned {
    pub pid: u32,
    pidfd: Option<OwnedFd>,
    started: Option<u64>,
}

impl Pinned {
    /// `find` is asked before and after the pidfd is opened, so that the id and the pidfd name the same process.
    pub fn find(find: impl Fn() -> Option<u32>) -> Option<Self> {
        let pid = find()?;
        let pinned = Self { pid, pidfd: process::pidfd(pid).ok(), started: started(pid) };
        (find() == Some(pid) && !pinned.has_ended()).then_some(pinned)
    }

    pub fn has_ended(&self) -> bool {
        match (&self.pidfd, stat(self.pid)) {
            (Some(pidfd), _) => fd::readable(pidfd.as_fd(), Duration::ZERO),
            (None, Some(stat)) => stat.state == 'Z' || Some(stat.started) != self.started,
            (None, None) => self.started.is_some() || kill(self.id(), None) == Err(Errno::ESRCH),
        }
    }

    fn id(&self) -> Pid {
        Pid::from_raw(self.pid as i32)
    }

    /// Whether the process has no child, not even one that has ended and is yet to be waited for.
    pub fn is_childless(&self) -> bool {
        children(self.pid).is_some_and(|children| children.is_empty())
    }

    pub fn children(&self) -> Vec<Self> {
        let pin =
            |pid: u32| Self::find(|| (stat(pid)?.parent == self.pid && !self.has_ended()).then_some(pid));
        children(self.pid).unwrap_or_default().into_iter().filter_map(pin).collect()
    }

    /// The descendants of a process for which `is_leaf` holds are left out.
    pub fn descendants(&self, is_leaf: fn(&Self) -> bool) -> Vec<Self> {
        let mut family = self.children();
        let below: Vec<Self> = family
            .iter()
            .filter(|child| !is_leaf(child))
            .flat_map(|child| child.descendants(is_leaf))
            .collect();
        family.extend(below);
        family
    }

    pub fn is_ours(&self) -> bool {
        stat(self.pid).is_some_and(|stat| stat.is_ours)
    }

    pub fn send(&self, signal: Signal) {
        match &self.pidfd {
            Some(pidfd) => process::send_through(pidfd, signal),
            None if !self.has_ended() => _ = process::send(self.pid, signal),
            None => {}
        }
    }

    /// Opens the process's descriptor `number` for writing, if that is a pipe to which the process itself can write.
    pub fn pipe(&self, number: u8) -> Option<File> {
        let path = format!("/proc/{}/fd/{number}", self.pid);
        let is_pipe = |status: std::fs::Metadata| status.file_type().is_fifo();
        let is_for_writing = std::fs::symlink_metadata(&path).is_ok_and(|link| link.mode() & 0o200 != 0);
        if !is_for_writing || !std::fs::metadata(&path).is_ok_and(is_pipe) {
            return None;
        }
        let pipe = File::options().append(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
        (pipe.metadata().is_ok_and(is_pipe) && !self.has_ended()).then_some(pipe)
    }
}
