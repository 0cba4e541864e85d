//! What a developer's small jobs feel, in storms that keep coming.

use std::fmt::Write;
use std::fs;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use git_throttle::load::small_job::{PATIENCE, SmallJob};
use git_throttle::load::{Access, end_family, git, sample};
use git_throttle::sys::{fd, process};
use strum::VariantArray;

use crate::Bench;
use crate::report::{self, median, percentile, spread, target};
use crate::run::{Contender, Server};

const RUNNERS: u32 = 24;
const FETCHED_COMMITS: u32 = 48;
const PUSHED_COMMITS: u32 = 4000;
const REFS: u32 = 100_000;
const WARM_UP: Duration = Duration::from_secs(4);
/// How long the storm's work is counted, and then how long the small jobs are timed.
const SPELL: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, PartialEq, VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
enum Storm {
    #[strum(serialize = "shallow fetches")]
    ShallowFetches,
    Clones,
    Pushes,
    Polls,
}

#[derive(Default)]
struct Felt {
    /// For each small job, its times in seconds.
    jobs: [Vec<f64>; SmallJob::VARIANTS.len()],
    /// For each run, the storm's operations in a second.
    throughput: Vec<f64>,
    failed: u32,
}

/// One storm against one server.
struct Weather<'a> {
    bench: &'a Bench,
    storm: Storm,
    access: Access<'a>,
    commits: &'a [String],
    begun: AtomicU32,
    done: AtomicU32,
    failed: AtomicU32,
    is_over: AtomicBool,
}

impl Weather<'_> {
    /// The next thing that runner `number` does.
    fn operation(&self, number: u32) -> Result<Command> {
        let rig = &self.bench.rig;
        let own = format!("runner-{number}");
        let _ = fs::remove_dir_all(rig.path(&own));
        if matches!(self.storm, Storm::ShallowFetches | Storm::Pushes) {
            git(&rig.git, &rig.path(""), &["init", "-q", "--bare", "--template=", &own])?;
        }
        let commit = &self.commits[self.begun.fetch_add(1, Ordering::Relaxed) as usize % self.commits.len()];
        let line = match self.storm {
            Storm::ShallowFetches => {
                format!("-C {own} -c remote.origin.url=../loose.git fetch --depth=1 origin {commit}")
            }
            Storm::Clones => format!("--bare loose.git {own}"),
            Storm::Pushes => format!("-C pusher.git -c remote.origin.url=../{own} push origin main"),
            Storm::Polls => {
                "-c protocol.version=0 -c remote.origin.url=many-refs.git ls-remote origin main".into()
            }
        };
        let mut client =
            if self.storm == Storm::Clones { self.access.git_clone(number) } else { self.access.git(number) };
        client.args(line.split(' ')).stderr(Stdio::null());
        Ok(client)
    }

    fn runner(&self, number: u32) -> Result<()> {
        let is_over = || self.is_over.load(Ordering::Relaxed);
        while !is_over() {
            let mut client = self.operation(number)?.spawn()?;
            let ended = process::pidfd(client.id())?;
            while !fd::readable(ended.as_fd(), Duration::from_millis(200)) {
                if is_over() {
                    end_family(client.id());
                }
            }
            let count = if client.wait()?.success() { &self.done } else { &self.failed };
            count.fetch_add(u32::from(!is_over()), Ordering::Relaxed);
        }
        Ok(())
    }

    /// Operations in a second, between two moments at which one ended: they tend to end in waves.
    fn throughput(&self) -> f64 {
        let at_next_end = || {
            let (before, started) = (self.done.load(Ordering::Relaxed), Instant::now());
            while self.done.load(Ordering::Relaxed) == before && started.elapsed() < 5 * SPELL {
                std::thread::sleep(Duration::from_millis(10));
            }
            (self.done.load(Ordering::Relaxed), Instant::now())
        };
        std::thread::sleep(WARM_UP);
        let (first, started) = at_next_end();
        std::thread::sleep(SPELL);
        let (last, ended) = at_next_end();
        f64::from(last - first) / (ended - started).as_secs_f64()
    }

    fn blow(&self, developer: &Access, felt: &mut Felt) -> Result<()> {
        std::thread::scope(|scope| {
            let runners: Vec<_> =
                (1..=RUNNERS).map(|number| scope.spawn(move || self.runner(number))).collect();
            felt.throughput.push(self.throughput());
            let timed = time_jobs(developer, SPELL, felt);
            self.is_over.store(true, Ordering::Relaxed);
            felt.failed += self.failed.load(Ordering::Relaxed);
            runners.into_iter().try_for_each(|runner| runner.join().expect("a runner panicked")).and(timed)
        })
    }
}

/// Times the jobs in turn for `spell`, and each at least once.
fn time_jobs(access: &Access, spell: Duration, felt: &mut Felt) -> Result<()> {
    let started = Instant::now();
    while started.elapsed() < spell {
        for (job, times) in SmallJob::VARIANTS.iter().zip(&mut felt.jobs) {
            std::thread::sleep(Duration::from_millis(20));
            times.push(job.time(access)?);
        }
    }
    Ok(())
}

/// Returns the commits that the shallow fetches ask for.
fn set_up(bench: &Bench) -> Result<Vec<String>> {
    let rig = &bench.rig;
    let run = |line: &str| git(&rig.git, &rig.path(""), &line.split(' ').collect::<Vec<_>>());
    SmallJob::set_up(rig)?;
    sample::make_loose(&rig.git, &rig.path("loose.git"), FETCHED_COMMITS)?;
    sample::make(&rig.git, &rig.path("pusher.git"), PUSHED_COMMITS)?;
    run("-C pusher.git repack -q -a -d -b")?;
    run("clone -q --bare small.git many-refs.git")?;
    let (tip, mut refs) =
        (run("-C small.git rev-parse HEAD")?, fs::read_to_string(rig.path("many-refs.git/packed-refs"))?);
    (0..REFS).try_for_each(|number| writeln!(refs, "{tip} refs/pull/{number:06}/head"))?;
    fs::write(rig.path("many-refs.git/packed-refs"), refs)?;
    Ok(run("-C loose.git rev-list HEAD")?.lines().map(String::from).collect())
}

pub fn all(bench: &Bench) -> Result<()> {
    let commits = set_up(bench)?;
    let fixed = [bench.cpus, bench.cpus * 3 / 2].map(Contender::fixed);
    let mut contenders: Vec<Contender> =
        [Contender::plain()].into_iter().chain(fixed).chain([Contender::with("default", "")]).collect();
    contenders.retain(|contender| bench.options.wants(&contender.name));
    let names: Vec<&str> = SmallJob::VARIANTS.iter().map(Into::into).collect();

    let mut idle: Vec<Felt> = contenders.iter().map(|_| Felt::default()).collect();
    for _ in 0..4 {
        for (contender, felt) in contenders.iter().zip(&mut idle) {
            time_jobs(&Server::new(bench, contender)?.access(), SPELL / 8, felt)?;
        }
    }
    let idle: Vec<_> = idle.into_iter().map(|felt| felt.jobs.map(median)).collect();
    report::table("Small jobs on an idle server: median, ms", &[&[""], &names[..]].concat());
    for (contender, times) in contenders.iter().zip(&idle) {
        report::row(
            [contender.name.clone()].into_iter().chain(times.map(|time| format!("{:.1}", time * 1e3))),
        );
    }

    for &storm in Storm::VARIANTS {
        let title: &str = storm.into();
        if !bench.options.storms.is_empty() && !bench.options.storms.iter().any(|name| name == title) {
            continue;
        }
        let mut felt: Vec<Felt> = contenders.iter().map(|_| Felt::default()).collect();
        for repeat in 1..=bench.options.repeats {
            let runs = contenders.iter().zip(&mut felt);
            // The others' small jobs are so slow that one run says it all.
            for (contender, felt) in runs.filter(|(contender, _)| repeat == 1 || contender.name == "default")
            {
                eprintln!("{title}: {}, run {repeat}", contender.name);
                let server = Server::new(bench, contender)?;
                // The server's side gets a session apart from its client's, as it does under sshd.
                let access = Access { wrapper: "exec setsid --wait", ..server.access() };
                let (begun, done, failed, is_over) = Default::default();
                Weather { bench, storm, access, commits: &commits, begun, done, failed, is_over }
                    .blow(&server.access(), felt)?;
            }
        }
        let columns = [&[""], &names[..], &["Storm, operations/s", "Failed"]].concat();
        report::table(&format!("Small jobs in a storm of {title}: median; p95, times idle"), &columns);
        print(&contenders, &idle, &felt);
    }
    Ok(())
}

fn print(contenders: &[Contender], idle: &[[f64; SmallJob::VARIANTS.len()]], felt: &[Felt]) {
    let ratios = |index: usize, share: f64| {
        let jobs = felt[index].jobs.iter().zip(idle[index]);
        jobs.map(move |(times, idle)| (percentile(times.iter().copied(), share) / idle, idle))
    };
    let shown = |(ratio, idle): (f64, f64)| match ratio {
        f64::INFINITY => format!("over {:.0}", PATIENCE.as_secs_f64() / idle),
        _ => format!("{ratio:.1}"),
    };
    for (index, contender) in contenders.iter().enumerate() {
        let jobs = ratios(index, 0.5).zip(ratios(index, 0.95));
        let cells = jobs.map(|(median, p95)| format!("{}; {}", shown(median), shown(p95)));
        let storm = [spread(&felt[index].throughput, 2), felt[index].failed.to_string()];
        report::row([contender.name.clone()].into_iter().chain(cells).chain(storm));
    }
    println!();
    let Some(ours) = contenders.iter().position(|contender| contender.name == "default") else { return };
    let worst = |share: f64| ratios(ours, share).map(|(ratio, _)| ratio).fold(0.0, f64::max);
    let throughput = |index: usize| median(felt[index].throughput.clone());
    let fixed = (0..contenders.len()).filter(|&index| contenders[index].name.starts_with("fixed"));
    println!("- times of each job, for the default: {}", felt[ours].jobs[0].len());
    target("the worst job's median", worst(0.5), 0.0..=2.0);
    target("the worst job's p95", worst(0.95), 0.0..=5.0);
    let best = fixed.map(throughput).fold(f64::NAN, f64::max);
    target("throughput, to the best fixed limit's", throughput(ours) / best, 0.9..=f64::INFINITY);
}
