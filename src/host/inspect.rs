//! What `doctor` and `enable` ask about a server's processes. No request waits for these answers.

use std::collections::BTreeSet;
use std::path::PathBuf;

use procfs::net::{TcpState, UnixState};
use procfs::process::{FDTarget, Process};

/// `None` if it has ended.
pub fn process(pid: u32) -> Option<Process> {
    Process::new(pid.try_into().ok()?).ok()
}

pub fn uid(pid: u32) -> Option<u32> {
    Some(process(pid)?.status().ok()?.ruid)
}

pub fn executable(pid: u32) -> Option<PathBuf> {
    process(pid)?.exe().ok()
}

/// What each of the process's descriptors leads to.
pub fn open_files(pid: u32) -> Vec<FDTarget> {
    let descriptors = process(pid).and_then(|process| process.fd().ok());
    descriptors.into_iter().flatten().flatten().map(|descriptor| descriptor.target).collect()
}

/// Whether the process accepts connections on any socket.
pub fn listens(pid: u32) -> bool {
    let Some(process) = process(pid) else { return false };
    let on_tcp = [process.tcp(), process.tcp6()].into_iter().flatten().flatten();
    let on_tcp = on_tcp.filter(|socket| socket.state == TcpState::Listen).map(|socket| socket.inode);
    let named = process.unix().into_iter().flatten().filter(|socket| socket.path.is_some());
    let on_unix = named.filter(|socket| socket.state == UnixState::UNCONNECTED).map(|socket| socket.inode);
    let listeners: BTreeSet<u64> = on_tcp.chain(on_unix).collect();
    open_files(pid).iter().any(|file| matches!(file, FDTarget::Socket(inode) if listeners.contains(inode)))
}
