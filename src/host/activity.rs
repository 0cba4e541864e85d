//! Telling whether a process and its descendants have done anything since they were last looked at.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;

use super::process::{family, is_service, stat};
use super::procfs::{field, slurp};
use crate::sys::clock::Moment;
use crate::sys::fd;
use crate::text::fingerprint;

/// Each of git's keepalives is one write of this many bytes.
const KEEPALIVE_BYTES: u64 = 5;
/// Less unread output than this cannot be what holds a writer up, and may be nothing but keepalives.
const LEAST_BACKLOG: u64 = 4096;

#[derive(Default)]
pub struct ActivityReader {
    /// The kernel's TCP table, read at most once.
    sockets: Option<String>,
}

impl ActivityReader {
    /// A digest that changes whenever the family runs, moves a byte, or has a byte taken from it.
    pub fn digest(&mut self, root: u32) -> Option<u32> {
        let backlog = self.backlog(root).filter(|&bytes| bytes >= LEAST_BACKLOG).unwrap_or(0);
        let signs: Vec<u64> =
            family(root)?.into_iter().filter_map(signs).flatten().chain([backlog]).collect();
        Some(fingerprint(bytemuck::cast_slice(&signs)) as u32)
    }

    /// Output that the client has yet to take. A slow reader lowers it long before the writer wakes.
    fn backlog(&mut self, pid: u32) -> Option<u64> {
        let path = format!("/proc/{pid}/fd/1");
        let target = fs::read_link(&path).ok()?.into_os_string().into_string().ok()?;
        if target.starts_with("pipe:") {
            let pipe = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
            return fd::unread(pipe);
        }
        let inode = target.strip_prefix("socket:[")?.strip_suffix(']')?;
        let read =
            || ["/proc/net/tcp", "/proc/net/tcp6"].map(|file| slurp(file).unwrap_or_default()).concat();
        let mut sockets = self.sockets.get_or_insert_with(read).lines();
        let socket = sockets.find(|line| line.split_whitespace().nth(9) == Some(inode))?;
        u64::from_str_radix(socket.split_whitespace().nth(4)?.split(':').next()?, 16).ok()
    }
}

/// Numbers of which at least one changes when the process does any work.
fn signs(pid: u32) -> Option<[u64; 6]> {
    let stat = stat(pid)?;
    let io = slurp(format!("/proc/{pid}/io"));
    let [read, written, writes] =
        ["rchar", "wchar", "syscw"].map(|name| io.as_ref().and_then(|io| field(io, name)).unwrap_or(0));
    let [output, cpu, wake_ups] = if io.is_some() && is_service(pid) {
        // A service that waits for a hung child still wakes to send keepalives. They cancel out of the first
        // number, and are too brief to be caught running.
        let running = if stat.state == 'R' { Moment::now().0 } else { 0 };
        [written.wrapping_sub(writes * KEEPALIVE_BYTES), running, stat.page_faults]
    } else {
        // Byte counts miss `send` and `recv`, and are hidden from other accounts, but no byte moves without a switch.
        let status = slurp(format!("/proc/{pid}/status")).unwrap_or_default();
        [written, stat.own_ticks, field(&status, "voluntary_ctxt_switches").unwrap_or(0)]
    };
    Some([pid.into(), stat.reaped_ticks, read, output, cpu, wake_ups])
}
