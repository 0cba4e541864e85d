//! Control groups: version 1, version 2, and the hybrid of both.

use std::path::{Path, PathBuf};

use super::procfs::{field, slurp};
use super::system::Memory;

/// Version 1 writes "no limit" as the largest number of whole pages.
const V1_UNLIMITED: u64 = 1 << 62;

struct Mount {
    /// The cgroup that is seen at `point`; in a container it may not be `/`.
    root: PathBuf,
    point: PathBuf,
    /// Empty under version 2.
    controllers: String,
}

/// The cgroup that we watch, in each hierarchy.
pub struct Cgroups {
    mounts: Vec<Mount>,
    membership: String,
    named: Option<PathBuf>,
}

/// The tightest CPU quota, and the counters of the cgroup that has it.
pub struct Quota {
    pub folder: PathBuf,
    pub cpus: f64,
    pub used_micros: Option<u64>,
    /// Summed over all CPUs.
    pub throttled_micros: Option<u64>,
    /// The length of all periods in which the quota ran out.
    pub exhausted_micros: Option<u64>,
}

fn lists(list: &str, name: &str) -> bool {
    list.split(',').any(|item| item == name)
}

fn mount(line: &str) -> Option<Mount> {
    let (place, filesystem) = line.split_once(" - cgroup")?;
    let controllers = if filesystem.starts_with('2') { "" } else { filesystem.rsplit(' ').next()? };
    let mut paths = place.split(' ').skip(3).map(|path| path.replace("\\040", " ").replace("\\134", "\\"));
    Some(Mount {
        root: paths.next()?.into(),
        point: paths.next()?.into(),
        controllers: controllers.to_owned(),
    })
}

fn number(folder: &Path, file: &str) -> Option<u64> {
    slurp(folder.join(file))?.trim().parse().ok()
}

impl Cgroups {
    /// `named` is a cgroup's path as `/proc/self/cgroup` gives it, or its folder.
    pub fn find(proc: &Path, named: Option<&Path>) -> Self {
        let mounts: Vec<Mount> =
            slurp(proc.join("self/mountinfo")).unwrap_or_default().lines().filter_map(mount).collect();
        let named = named.map(|path| {
            let within =
                mounts.iter().find_map(|mount| Some(mount.root.join(path.strip_prefix(&mount.point).ok()?)));
            within.unwrap_or_else(|| path.to_owned())
        });
        Self { mounts, membership: slurp(proc.join("self/cgroup")).unwrap_or_default(), named }
    }

    /// The watched cgroup's folder and then its ancestors', in the hierarchy that has `controller`.
    fn chain(&self, controller: &str) -> Vec<PathBuf> {
        // A cgroup of another namespace may be bind-mounted alone, with no hierarchy around it.
        let is_cgroup = |path: &&PathBuf| {
            ["cgroup.procs", "cpu.stat", "memory.stat"].iter().any(|file| path.join(file).exists())
        };
        if let Some(folder) = self.named.as_ref().filter(is_cgroup) {
            return vec![folder.clone()];
        }
        let version_1 = self.mounts.iter().any(|mount| lists(&mount.controllers, controller));
        let wanted = if version_1 { controller } else { "" };
        let own = self.membership.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            lists(controllers, wanted).then_some(Path::new(path))
        });
        let Some(path) = self.named.as_deref().or(own) else { return Vec::new() };
        let mut mounts = self.mounts.iter().filter(|mount| lists(&mount.controllers, wanted));
        let chain = mounts.find_map(|mount| {
            let inside = path.strip_prefix(&mount.root).ok()?;
            Some(inside.ancestors().map(|ancestor| mount.point.join(ancestor)).collect())
        });
        chain.unwrap_or_default()
    }

    /// The folder of the cgroup that the operator named, in the hierarchy that has `controller`.
    pub fn named_folder(&self, controller: &str) -> Option<PathBuf> {
        self.named.as_ref()?;
        self.chain(controller).into_iter().next().filter(|folder| folder.is_dir())
    }

    /// Whether the cpu controller has put the watched cgroup, or one above it, in a scheduling group of its own.
    pub fn has_cpu_group(&self) -> bool {
        // Under version 1 the root has these files too, but only the root has `release_agent`.
        let is_group = |folder: &PathBuf| {
            folder.join("cpu.weight").exists()
                || folder.join("cpu.shares").exists() && !folder.join("release_agent").exists()
        };
        self.chain("cpu").iter().any(is_group)
    }

    pub fn quota(&self) -> Option<Quota> {
        let chain = self.chain("cpu");
        let quotas = chain.iter().enumerate().filter_map(|(level, folder)| Some((level, quota(folder)?)));
        // Of equal quotas the outermost binds first, and it is the one that all logins share.
        let (level, (cpus, period_micros)) = quotas.rev().min_by(|(_, a), (_, b)| a.0.total_cmp(&b.0))?;
        let folder = chain[level].clone();
        let stat = slurp(folder.join("cpu.stat")).unwrap_or_default();
        // Version 2 counts in microseconds, version 1 in nanoseconds and with a controller of its own.
        let accounted = || {
            let twin = self.chain("cpuacct").into_iter().rev().nth(chain.len() - 1 - level)?;
            let same_cgroup = level + 1 == chain.len() || twin.file_name() == folder.file_name();
            let nanos = number(&twin, "cpuacct.usage")?;
            same_cgroup.then_some(nanos / 1000)
        };
        Some(Quota {
            cpus,
            used_micros: field(&stat, "usage_usec").or_else(accounted),
            throttled_micros: field(&stat, "throttled_usec")
                .or_else(|| Some(field(&stat, "throttled_time")? / 1000)),
            exhausted_micros: field(&stat, "nr_throttled").map(|periods| periods.wrapping_mul(period_micros)),
            folder,
        })
    }

    /// Every memory limit that applies, outermost first.
    pub fn memory(&self) -> Vec<(PathBuf, Memory)> {
        let limited = |folder: PathBuf| {
            let limits = ["memory.max", "memory.high", "memory.limit_in_bytes"]
                .into_iter()
                .filter_map(|file| number(&folder, file));
            let limit = limits.min().filter(|limit| (1..V1_UNLIMITED).contains(limit))?;
            let used = slurp(folder.join("memory.stat")).and_then(|stat| unreclaimable(&stat));
            Some((folder, Memory { limit, used }))
        };
        self.chain("memory").into_iter().rev().filter_map(limited).collect()
    }
}

/// A cgroup's quota in CPUs, and the length of its period in microseconds.
fn quota(folder: &Path) -> Option<(f64, u64)> {
    let (quota, period): (u64, u64) = match slurp(folder.join("cpu.max")) {
        Some(text) => {
            text.trim().split_once(' ').and_then(|(a, b)| Some((a.parse().ok()?, b.parse().ok()?)))?
        }
        None => (number(folder, "cpu.cfs_quota_us")?, number(folder, "cpu.cfs_period_us")?),
    };
    (quota > 0 && period > 0).then(|| (quota as f64 / period as f64, period))
}

/// Process memory, tmpfs and the kernel's own pages. Page cache gives way, so it never counts.
fn unreclaimable(stat: &str) -> Option<u64> {
    let (anonymous, others): (u64, &[&str]) = match field(stat, "anon") {
        Some(anonymous) => {
            (anonymous, &["shmem", "slab_unreclaimable", "kernel_stack", "pagetables", "sock"])
        }
        None => (field(stat, "total_rss")?, &["total_shmem"]),
    };
    Some(others.iter().filter_map(|name| field(stat, name)).fold(anonymous, u64::saturating_add))
}

pub fn oom_kills(folder: &Path) -> Option<u64> {
    ["memory.events", "memory.oom_control"]
        .iter()
        .find_map(|file| field(&slurp(folder.join(file))?, "oom_kill"))
}
