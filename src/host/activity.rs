//! What a process and its descendants have used, and whether they have done anything since the last look.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use super::process::{Stat, anonymous_memory, family, is_service, stat, thread_state, threads};
use super::procfs::{field, slurp};
use crate::policy::machine::Measurement;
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
    /// Whether any process that has been read was waiting for a disk.
    pub waits_for_a_disk: bool,
}

impl ActivityReader {
    pub fn read(&mut self, root: u32) -> Option<Measurement> {
        let mut all_signs = vec![self.backlog(root).filter(|&bytes| bytes >= LEAST_BACKLOG).unwrap_or(0)];
        let mut measurement = Measurement { cpu_ms: 0, memory: 0, is_runnable: false, activity: 0 };
        let mut cpu = Duration::ZERO;
        for (pid, stat) in family(root)?.into_iter().filter_map(|pid| Some((pid, stat(pid)?))) {
            let status = slurp(format!("/proc/{pid}/status")).unwrap_or_default();
            all_signs.extend(signs(pid, &stat, &status));
            cpu += stat.cpu_time(pid);
            measurement.memory += anonymous_memory(&status);
            // The main thread may be waiting for others that do the work.
            let states: Vec<char> = match stat.threads {
                1 => vec![stat.state],
                _ => threads(pid).into_iter().filter_map(|thread| thread_state(pid, thread)).collect(),
            };
            // The process that measures is always running just then, so it does not count.
            measurement.is_runnable |= states.contains(&'R') && pid != std::process::id();
            self.waits_for_a_disk |= states.contains(&'D');
        }
        let activity = fingerprint(bytemuck::cast_slice(&all_signs)) as u32;
        Some(Measurement { cpu_ms: cpu.as_millis() as u32, activity, ..measurement })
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
fn signs(pid: u32, stat: &Stat, status: &str) -> [u64; 6] {
    let io = slurp(format!("/proc/{pid}/io"));
    let [read, written, writes] =
        ["rchar", "wchar", "syscw"].map(|name| io.as_ref().and_then(|io| field(io, name)).unwrap_or(0));
    if stat.is_ours && io.is_some() {
        // A process of ours also wakes to look at other processes. Only passing a pack on counts as its work.
        return [pid.into(), stat.reaped_ticks, 0, written, 0, 0];
    }
    let [output, cpu, wake_ups] = if io.is_some() && is_service(pid) {
        // A service that waits for a hung child still wakes to send keepalives. They cancel out of the first
        // number, and are too brief to be caught running.
        let running = if stat.state == 'R' { Moment::now().0 } else { 0 };
        [written.wrapping_sub(writes * KEEPALIVE_BYTES), running, stat.page_faults]
    } else {
        // Byte counts miss `send` and `recv`, and are hidden from other accounts, but no byte moves without a
        // context switch.
        [written, stat.own_ticks, field(status, "voluntary_ctxt_switches").unwrap_or(0)]
    };
    [pid.into(), stat.reaped_ticks, read, output, cpu, wake_ups]
}
