//! Signalling a process that is known to be the right one. A pidfd goes on naming its process when the id is reused.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::time::Duration;

pub use rustix::process::Signal;
use rustix::process::pidfd_send_signal;

use super::process::{children, stat};
use crate::sys::{fd, process};

pub struct Pinned {
    pub pid: u32,
    pidfd: OwnedFd,
}

impl Pinned {
    /// `find` is asked before and after the pidfd is opened, so that both are of the same process.
    pub fn find(find: impl Fn() -> Option<u32>) -> Option<Self> {
        let pid = find()?;
        let pinned = Self { pid, pidfd: process::pidfd(pid).ok()? };
        (find() == Some(pid) && !pinned.ends_within(Duration::ZERO)).then_some(pinned)
    }

    pub fn ends_within(&self, time: Duration) -> bool {
        fd::readable(self.pidfd.as_fd(), time)
    }

    pub fn children(&self) -> Vec<Self> {
        let pin = |pid: u32| {
            Self::find(|| (stat(pid)?.parent == self.pid && !self.ends_within(Duration::ZERO)).then_some(pid))
        };
        children(self.pid).unwrap_or_default().into_iter().filter_map(pin).collect()
    }

    /// Those below a process that `is_leaf` are left out.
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

    /// Returns false if that is not allowed.
    pub fn send(&self, signal: Signal) -> bool {
        pidfd_send_signal(&self.pidfd, signal) != Err(rustix::io::Errno::PERM)
    }

    pub fn may_be_signalled(&self) -> bool {
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.pid as i32), None)
            != Err(nix::errno::Errno::EPERM)
    }

    /// One of its descriptors, opened for writing, if that is a pipe.
    pub fn pipe(&self, number: u8) -> Option<File> {
        let path = format!("/proc/{}/fd/{number}", self.pid);
        let is_pipe = |status: std::fs::Metadata| status.file_type().is_fifo();
        std::fs::metadata(&path).is_ok_and(is_pipe).then_some(())?;
        let pipe = File::options().append(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
        (pipe.metadata().is_ok_and(is_pipe) && !self.ends_within(Duration::ZERO)).then_some(pipe)
    }
}
