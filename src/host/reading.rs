//! One look at the machine, and the sample that lies between two looks.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytemuck::{Pod, Zeroable};

use super::cgroup::{self, Cgroups};
use super::system;
use crate::policy::limit::sample::Sample;
use crate::sys::clock::Moment;
use crate::text::fingerprint;

const RESOURCES: [&str; 3] = ["cpu", "memory", "io"];

/// A count that only rises, and what it was read from. The next look may be taken by a process in
/// another cgroup, and counts from different sources must never be subtracted.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct KernelCounter {
    /// 0 if it could not be read.
    source: u64,
    value: u64,
}

impl KernelCounter {
    fn new(source: u64, value: Option<u64>) -> Self {
        value.map_or(Self::zeroed(), |value| Self { source: source | 1, value })
    }

    fn of(path: &Path, value: Option<u64>) -> Self {
        Self::new(fingerprint(path.as_os_str().as_bytes()), value)
    }

    fn gain(self, earlier: Self) -> Option<u64> {
        if self.source == 0 || self.source != earlier.source {
            return None;
        }
        self.value.checked_sub(earlier.value)
    }
}

/// The raw counters of one look. They wait in shared memory for the next.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct KernelCounters {
    pub at: Moment,
    busy_ticks: KernelCounter,
    total_ticks: KernelCounter,
    quota_used_micros: KernelCounter,
    throttled_micros: KernelCounter,
    exhausted_micros: KernelCounter,
    stalled_micros: [KernelCounter; 3],
    oom_kills: KernelCounter,
}

#[derive(Clone, Debug)]
pub struct Reading {
    pub counters: KernelCounters,
    /// The smaller of CPU affinity and cgroup quota.
    pub cpus: f64,
    quota: Option<f64>,
    /// The tightest of the host's and the cgroups' limits, in bytes.
    pub memory_total: Option<u64>,
    pub memory_available: Option<u64>,
    memory_share: Option<f64>,
    /// A digest of the boot id; 0 if unknown.
    pub boot: u64,
    /// The cgroup whose limit or whose name made us read it.
    pub cgroup: Option<PathBuf>,
}

/// Where to look.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub proc: Option<&'a Path>,
    pub cgroup: Option<&'a Path>,
}

impl Host<'_> {
    /// Whether the cgroup that the operator named, if any, is there.
    pub fn finds_cgroup(&self) -> bool {
        let cgroups = Cgroups::find(self.proc(), self.cgroup);
        self.cgroup.is_none()
            || ["cpu", "memory"].iter().any(|controller| cgroups.named_folder(controller).is_some())
    }

    fn proc(&self) -> &Path {
        self.proc.unwrap_or(Path::new("/proc"))
    }

    /// A digest of the boot id; 0 if unknown.
    pub fn boot(&self) -> u64 {
        system::boot_id(self.proc()).map_or(0, |id| fingerprint(id.as_bytes()))
    }

    pub fn read(&self) -> Reading {
        let proc = self.proc();
        let cgroups = Cgroups::find(proc, self.cgroup);
        let allowed = system::affinity();
        let mut counters = KernelCounters { at: Moment::now(), ..KernelCounters::zeroed() };

        if let Some(ticks) = system::cpu_ticks(proc, &allowed) {
            let source = if ticks.subset { fingerprint(bytemuck::cast_slice(&allowed)) } else { 0 };
            counters.busy_ticks = KernelCounter::new(source, Some(ticks.busy));
            counters.total_ticks = KernelCounter::new(source, Some(ticks.total));
        }
        let quota = cgroups.quota();
        if let Some(quota) = &quota {
            counters.quota_used_micros = KernelCounter::of(&quota.folder, quota.used_micros);
            counters.throttled_micros = KernelCounter::of(&quota.folder, quota.throttled_micros);
            counters.exhausted_micros = KernelCounter::of(&quota.folder, quota.exhausted_micros);
        }

        let limits = cgroups.memory();
        let tightest = limits.iter().min_by_key(|(_, memory)| memory.limit).map(|(folder, _)| folder.clone());
        let memories: Vec<_> = limits.iter().map(|&(_, memory)| memory).chain(system::memory(proc)).collect();
        let known = || memories.iter().filter_map(|memory| Some((memory.used?, memory.limit)));
        let memory_cgroup = cgroups.named_folder("memory").or(tightest);
        counters.oom_kills = (memory_cgroup.as_ref())
            .and_then(|folder| Some(KernelCounter::of(folder, Some(cgroup::oom_kills(folder)?))))
            .unwrap_or_else(|| KernelCounter::of(proc, system::oom_kills(proc)));

        let cgroup = (cgroups.named_folder("unified"))
            .or_else(|| quota.as_ref().map(|quota| quota.folder.clone()))
            .or(memory_cgroup);
        counters.stalled_micros = RESOURCES.map(|resource| {
            let own = cgroup.iter().map(|folder| folder.join([resource, ".pressure"].concat()));
            let mut files = own.chain([proc.join("pressure").join(resource)]);
            let counter =
                files.find_map(|file| Some(KernelCounter::of(&file, Some(system::pressure(&file)?))));
            counter.unwrap_or(KernelCounter::zeroed())
        });

        let quota = quota.map(|quota| quota.cpus);
        Reading {
            counters,
            cpus: (allowed.len() as f64).min(quota.unwrap_or(f64::INFINITY)),
            quota,
            memory_total: memories.iter().map(|memory| memory.limit).min(),
            memory_available: known().map(|(used, limit)| limit.saturating_sub(used)).min(),
            memory_share: known().map(|(used, limit)| (used as f64 / limit as f64).min(1.0)).reduce(f64::max),
            boot: self.boot(),
            cgroup,
        }
    }
}

impl Reading {
    /// The time by the clock that the cgroup was throttled. The kernel adds up the time of every CPU, which on 64
    /// of them makes a hiccup look like most of a round. In a period whose quota runs out, each CPU first runs and
    /// is then throttled, so the throttled share of those periods is `throttled / (throttled + quota)`.
    fn throttled_micros(&self, earlier: &KernelCounters) -> Option<u64> {
        let summed = self.counters.throttled_micros.gain(earlier.throttled_micros)?;
        let Some(exhausted) = self.counters.exhausted_micros.gain(earlier.exhausted_micros) else {
            return Some(summed);
        };
        let (throttled, ran) = (summed as f64, exhausted as f64 * self.quota?);
        Some((exhausted as f64 * throttled / (throttled + ran).max(1.0)).round() as u64)
    }

    /// What happened between an `earlier` look and this one.
    pub fn since(&self, earlier: &KernelCounters) -> Sample {
        let now = &self.counters;
        let micros = now.at.0.saturating_sub(earlier.at.0) as f64;
        let share = |part: Option<u64>, whole: f64| {
            if whole > 0.0 { part.map(|part| (part as f64 / whole).min(1.0)) } else { None }
        };
        let ticks = now.total_ticks.gain(earlier.total_ticks).unwrap_or(0);
        let host = share(now.busy_ticks.gain(earlier.busy_ticks), ticks as f64);
        let quota =
            share(now.quota_used_micros.gain(earlier.quota_used_micros), micros * self.quota.unwrap_or(0.0));
        let [cpu_pressure, memory_pressure, io_pressure] = [0, 1, 2].map(|resource| {
            share(now.stalled_micros[resource].gain(earlier.stalled_micros[resource]), micros)
        });
        Sample {
            seconds: Some(micros / 1e6),
            // A container is as busy as its quota, or as its host if neighbours have taken that.
            cpu: host.into_iter().chain(quota).reduce(f64::max),
            memory: self.memory_share,
            throttled: share(self.throttled_micros(earlier), micros),
            cpu_pressure,
            memory_pressure,
            io_pressure,
            oom_kills: now.oom_kills.gain(earlier.oom_kills),
            running: None,
            queued: None,
        }
    }
}
