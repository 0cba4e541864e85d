//! The whole host, from `/proc`.

use std::path::Path;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use super::procfs::{field, slurp};

/// The CPUs that this process may run on.
pub fn affinity() -> Vec<usize> {
    match sched_getaffinity(Pid::from_raw(0)) {
        Ok(set) => (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect(),
        Err(_) => (0..std::thread::available_parallelism().map_or(1, usize::from)).collect(),
    }
}

pub struct CpuTicks {
    pub busy: u64,
    pub total: u64,
    /// Whether the ticks are of the allowed CPUs alone.
    pub subset: bool,
}

pub fn cpu_ticks(proc: &Path, allowed: &[usize]) -> Option<CpuTicks> {
    let stat = slurp(proc.join("stat"))?;
    let lines: Vec<(&str, &str)> =
        stat.lines().filter_map(|line| line.strip_prefix("cpu")?.split_once(' ')).collect();
    let is_allowed = |name: &str| name.parse().is_ok_and(|cpu| allowed.binary_search(&cpu).is_ok());
    let ours = lines.iter().filter(|(name, _)| is_allowed(name)).count();
    let subset = ours > 0 && ours + 1 < lines.len();
    let mut ticks = CpuTicks { busy: 0, total: 0, subset };
    for (_, numbers) in
        lines.iter().filter(|(name, _)| if subset { is_allowed(name) } else { name.is_empty() })
    {
        // user, nice, system, idle, iowait, irq, softirq, steal. Guest time is inside user already.
        let numbers: Vec<u64> =
            numbers.split_whitespace().take(8).map(|n| n.parse().ok()).collect::<Option<_>>()?;
        let total = numbers.iter().fold(0, |sum: u64, &n| sum.saturating_add(n));
        let idle = numbers.get(3)?.saturating_add(*numbers.get(4).unwrap_or(&0));
        ticks.busy = ticks.busy.saturating_add(total - idle);
        ticks.total = ticks.total.saturating_add(total);
    }
    (ticks.total > 0).then_some(ticks)
}

/// A limit, and how much of it cannot be reclaimed; in bytes.
#[derive(Clone, Copy)]
pub struct Memory {
    pub limit: u64,
    pub used: Option<u64>,
}

pub fn memory(proc: &Path) -> Option<Memory> {
    let info = slurp(proc.join("meminfo"))?;
    let bytes = |name: &str| field(&info, name)?.checked_mul(1024);
    let limit = bytes("MemTotal").filter(|&total| total > 0)?;
    let available = bytes("MemAvailable").map(|bytes| bytes.saturating_add(zfs_cache(proc).unwrap_or(0)));
    Some(Memory { limit, used: available.map(|available| limit.saturating_sub(available)) })
}

/// The part of ZFS's cache that it gives back on demand. The kernel leaves all of it out of `MemAvailable`.
fn zfs_cache(proc: &Path) -> Option<u64> {
    let table = slurp(proc.join("spl/kstat/zfs/arcstats"))?;
    // Each row is a name, a type and a value.
    let bytes = |name: &str| {
        let row = table.lines().find(|row| row.split_whitespace().next() == Some(name))?;
        row.split_whitespace().nth(2)?.parse::<u64>().ok()
    };
    bytes("size")?.checked_sub(bytes("c_min")?)
}

pub fn oom_kills(proc: &Path) -> Option<u64> {
    field(&slurp(proc.join("vmstat"))?, "oom_kill")
}

/// The microseconds in which some task has stalled, from a PSI file.
pub fn pressure(file: &Path) -> Option<u64> {
    let text = slurp(file)?;
    text.lines().find(|line| line.starts_with("some "))?.rsplit_once("total=")?.1.trim().parse().ok()
}

pub fn boot_id(proc: &Path) -> Option<String> {
    slurp(proc.join("sys/kernel/random/boot_id"))
}
