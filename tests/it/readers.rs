//! The load readers, on text in the kernel's formats.

use git_throttle::host::{Host, Reading};
use git_throttle::policy::limit::sample::Sample;
use tempfile::TempDir;

use crate::support::*;

const GIB: u64 = 1 << 30;
const V2: &str = "30 24 0:26 / ROOT/cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";
const V1: &str = "31 30 0:27 / ROOT/cpu rw shared:5 - cgroup cgroup rw,cpu,cpuacct\n\
    32 30 0:28 / ROOT/cpuset rw - cgroup cgroup rw,cpuset\n33 30 0:29 / ROOT/memory rw - cgroup cgroup rw,memory\n";

struct Kernel {
    root: TempDir,
    named: Option<std::path::PathBuf>,
}

impl Kernel {
    fn new(files: &[(&str, &str)]) -> Self {
        let kernel = Self { root: TempDir::new().unwrap(), named: None };
        kernel.set(&[
            ("stat", "cpu  100 0 100 800 0 0 0 0 0 0\n"),
            ("meminfo", "MemTotal: 16777216 kB\nMemFree: 1 kB\nMemAvailable: 12582912 kB\n"),
        ]);
        kernel.set(files);
        kernel
    }

    fn set(&self, files: &[(&str, &str)]) {
        for (name, text) in files {
            write(self.root.path().join(name), text.replace("ROOT", self.root.path().to_str().unwrap()));
        }
    }

    fn read(&self) -> Reading {
        Host { proc: Some(self.root.path()), cgroup: self.named.as_deref() }.read()
    }

    /// The sample of ten seconds in which `files` changed.
    fn after(&self, files: &[(&str, &str)]) -> Sample {
        let before = self.read();
        self.set(files);
        let mut after = self.read();
        after.counters.at.0 = before.counters.at.0 + 10_000_000;
        after.since(&before.counters)
    }
}

fn psi(total: u64) -> String {
    format!(
        "some avg10=1.00 avg60=0.50 avg300=0.10 total={total}\nfull avg10=0.00 avg60=0.00 avg300=0.00 total=7\n"
    )
}

#[test]
fn a_host_with_no_cgroup() {
    let kernel = Kernel::new(&[("pressure/io", &psi(1_000_000)), ("vmstat", "oom_kill 3\n")]);
    // Waiting for I/O is idle; stolen time is not.
    let sample = kernel.after(&[
        ("stat", "cpu  130 0 100 840 20 0 0 10 9 0\n"),
        ("pressure/io", &psi(4_000_000)),
        ("vmstat", "oom_kill 5\n"),
    ]);
    let expected = Sample {
        seconds: Some(10.0),
        cpu: Some(0.4),
        memory: Some(0.25),
        io_pressure: Some(0.3),
        oom_kills: Some(2),
        ..Sample::default()
    };
    assert_eq!(sample, expected);
}

#[test]
fn missing_empty_malformed_and_backward_counters_are_unknown() {
    for text in ["", "cpu  x y\nMemTotal: lots\nsome total=\n", "cpu  1 0 1 1 0 0 0 0\n"] {
        let kernel =
            Kernel::new(&[("pressure/cpu", &psi(9)), ("self/mountinfo", V2), ("self/cgroup", "0::/\n")]);
        let files =
            ["stat", "meminfo", "pressure/cpu", "cg/cpu.max", "cg/memory.max"].map(|name| (name, text));
        assert_eq!(kernel.after(&files), Sample { seconds: Some(10.0), ..Sample::default() });
    }
    let nothing = Host { proc: Some("/nowhere".as_ref()), cgroup: None }.read();
    assert!(nothing.memory_total.is_none() && nothing.cpus >= 1.0);
}

#[test]
fn version_2_takes_the_tightest_ancestor_and_never_counts_page_cache() {
    let kernel = Kernel::new(&[
        ("self/mountinfo", V2),
        ("self/cgroup", "0::/a/b\n"),
        ("cg/a/cpu.max", "50000 100000\n"),
        ("cg/a/b/cpu.max", "80000 100000\n"),
        ("cg/a/cpu.stat", "usage_usec 0\nthrottled_usec 0\n"),
        ("cg/a/cpu.pressure", &psi(0)),
        ("cg/a/memory.max", "2147483648\n"),
        ("cg/a/b/memory.max", "max\n"),
        ("cg/a/memory.stat", "anon 805306368\nfile 1342177280\nanon_thp 5\nshmem 268435456\n"),
        ("cg/a/memory.events", "oom 9\noom_kill 0\n"),
    ]);
    let reading = kernel.read();
    assert_eq!(
        (reading.cpus, reading.memory_total, reading.memory_available),
        (0.5, Some(2 * GIB), Some(GIB))
    );
    let sample = kernel.after(&[
        ("cg/a/cpu.stat", "usage_usec 4000000\nthrottled_usec 6000000\n"),
        ("cg/a/cpu.pressure", &psi(2_000_000)),
        ("cg/a/memory.events", "oom 9\noom_kill 1\n"),
    ]);
    assert_eq!(
        [sample.cpu, sample.throttled, sample.memory, sample.cpu_pressure],
        [0.8, 0.6, 0.5, 0.2].map(Some)
    );
    assert_eq!(sample.oom_kills, Some(1));
}

#[test]
fn version_1_and_hybrid_count_in_nanoseconds() {
    for mounts in [V1.to_owned(), format!("{V2}{V1}")] {
        let kernel = Kernel::new(&[
            ("self/mountinfo", &mounts),
            ("self/cgroup", "5:cpuset:/x\n4:memory:/m\n3:cpu,cpuacct:/c\n0::/\n"),
            ("cpu/cpu.cfs_quota_us", "-1\n"),
            ("cpu/c/cpu.cfs_quota_us", "25000\n"),
            ("cpu/c/cpu.cfs_period_us", "50000\n"),
            ("cpu/c/cpu.stat", "throttled_time 0\n"),
            ("cpu/c/cpuacct.usage", "0\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/m/memory.limit_in_bytes", "1073741824\n"),
            ("memory/m/memory.stat", "rss 1\ntotal_cache 268435456\ntotal_rss 805306368\ntotal_rss_huge 0\n"),
        ]);
        assert_eq!((kernel.read().cpus, kernel.read().memory_total), (0.5, Some(GIB)));
        let sample = kernel.after(&[
            ("cpu/c/cpu.stat", "throttled_time 6000000000\n"),
            ("cpu/c/cpuacct.usage", "4000000000\n"),
        ]);
        assert_eq!([sample.cpu, sample.throttled, sample.memory], [0.8, 0.6, 0.75].map(Some));
    }
}

#[test]
fn a_container_that_sees_only_its_own_cgroup_is_sized_by_its_quota() {
    let mount = V2.replace(" / ", " /docker/abc ");
    let kernel = Kernel::new(&[
        ("self/mountinfo", &mount),
        ("self/cgroup", "0::/docker/abc\n"),
        ("cg/cpu.max", "50000 100000\n"),
    ]);
    let sandbox = Sandbox::new(&format!("proc = {:?}", kernel.root.path()));
    assert_eq!((sandbox.count("hosting", "min"), sandbox.count("hosting", "max")), (1, 6));
}

#[test]
fn counters_of_two_logins_are_never_subtracted_and_a_named_cgroup_is_always_the_same() {
    let mut kernel = Kernel::new(&[("self/mountinfo", V2), ("self/cgroup", "0::/one\n")]);
    for (login, throttled) in [("one", "throttled_usec 0\n"), ("two", "throttled_usec 9000000\n")] {
        kernel.set(&[
            (&format!("cg/{login}/cpu.max"), "50000 100000\n"),
            (&format!("cg/{login}/cpu.stat"), throttled),
        ]);
    }
    assert_eq!(kernel.after(&[("self/cgroup", "0::/two\n")]).throttled, None);
    for (named, total) in [("/one".into(), 1_000_000), (kernel.root.path().join("cg/one"), 2_000_000)] {
        kernel.named = Some(named);
        let changes =
            [("self/cgroup", "0::/three\n"), ("cg/one/cpu.stat", &format!("throttled_usec {total}\n"))];
        assert_eq!(kernel.after(&changes).throttled, Some(0.1));
    }
}

#[test]
fn zfs_gives_its_cache_back_down_to_its_minimum() {
    let arc = |size: u64| {
        format!(
            "13 1 0x01 1 1\nname type data\nc_min                           4    {GIB}\nsize                            4    {size}\nsize_x 4 1\n"
        )
    };
    let kernel = Kernel::new(&[("meminfo", "MemTotal: 33554432 kB\nMemAvailable: 1048576 kB\n")]);
    for (size, available) in [(28 * GIB, 28 * GIB), (GIB / 2, GIB), (99 * GIB, 32 * GIB)] {
        kernel.set(&[("spl/kstat/zfs/arcstats", &arc(size))]);
        assert_eq!(kernel.read().memory_available, Some(available));
    }
}

#[test]
fn throttled_time_goes_by_the_clock_however_many_cpus_were_throttled() {
    // A quota of 4 CPUs that runs out in some of the sample's 100 periods, while that many CPUs are busy.
    for (periods, busy_cpus, share) in [(2, 64, 0.01875), (100, 64, 0.9375), (100, 8, 0.5), (100, 5, 0.2)] {
        let kernel = Kernel::new(&[
            ("self/mountinfo", V2),
            ("self/cgroup", "0::/\n"),
            ("cg/cpu.max", "400000 100000\n"),
            ("cg/cpu.stat", "nr_throttled 0\nthrottled_usec 0\n"),
        ]);
        let stat =
            format!("nr_throttled {periods}\nthrottled_usec {}\n", periods * (busy_cpus - 4) * 100_000);
        assert_eq!(kernel.after(&[("cg/cpu.stat", &stat)]).throttled, Some(share));
    }
}
