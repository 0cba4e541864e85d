//! What a person's jobs feel, in storms that keep coming.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs;
use std::io::Write as _;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use git_throttle::host::process::{cpu_time, family};
use git_throttle::load::small_job::{PATIENCE, SmallJob};
use git_throttle::load::{Access, end_family, git, sample};
use git_throttle::sys::{fd, process};
use strum::VariantArray;

use crate::Bench;
use crate::client::{self, Repo};
use crate::host::Host;
use crate::report::{self, median, percentile, spread, target};
use crate::run::{Contender, Server};
use crate::sized;

const RUNNERS: u32 = 24;
const FETCHED_COMMITS: u32 = 48;
const PUSHED_COMMITS: u32 = 4000;
const REFS: u32 = 100_000;
const WARM_UP: Duration = Duration::from_secs(3);
/// How long the storm's work is counted, and then how long the short jobs are timed.
const SPELL: Duration = Duration::from_secs(8);
/// How often the long job is timed after that.
const LONG_JOBS: usize = 3;

#[derive(Clone, Copy, PartialEq, VariantArray, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
enum Storm {
    #[strum(serialize = "shallow fetches")]
    ShallowFetches,
    Clones,
    Pushes,
    Polls,
    #[strum(serialize = "packs of 0.3 s")]
    ShortPacks,
    #[strum(serialize = "packs of 2 s")]
    MediumPacks,
    #[strum(serialize = "packs of 15 s")]
    LongPacks,
}

/// After [`SmallJob::VARIANTS`].
const OTHER_JOBS: [&str; 3] = ["push with a hook of 0.2 s", "clone of 0.3 s", "clone of 2 s"];
const HOOKED: usize = SmallJob::VARIANTS.len();
const JOBS: usize = HOOKED + OTHER_JOBS.len();

/// What the storms and the person ask for.
struct Subjects {
    commits: Vec<String>,
    many_refs: Repo,
    /// By the size of their packs.
    for_storms: [Repo; 3],
    for_the_person: [Repo; 2],
}

#[derive(Default)]
struct Felt {
    /// For each job, its times in seconds.
    jobs: [Vec<f64>; JOBS],
    /// For each run, the storm's operations in a second.
    throughput: Vec<f64>,
    failed: u32,
}

/// One storm against one server.
struct Weather<'a> {
    bench: &'a Bench,
    storm: Storm,
    access: Access<'a>,
    subjects: &'a Subjects,
    begun: AtomicU32,
    done: AtomicU32,
    failed: AtomicU32,
    is_over: AtomicBool,
}

impl Weather<'_> {
    /// Starts the next thing that runner `number` does.
    fn start(&self, number: u32) -> Result<Child> {
        let (rig, commits) = (&self.bench.rig, &self.subjects.commits);
        let own = format!("runner-{number}");
        let _ = fs::remove_dir_all(rig.path(&own));
        if matches!(self.storm, Storm::ShallowFetches | Storm::Pushes) {
            git(&rig.git, &rig.path(""), &["init", "-q", "--bare", "--template=", &own])?;
        }
        let commit = &commits[self.begun.fetch_add(1, Ordering::Relaxed) as usize % commits.len()];
        let line = match self.storm {
            Storm::ShallowFetches => {
                format!("-C {own} -c remote.origin.url=../loose.git fetch --depth=1 origin {commit}")
            }
            Storm::Clones => format!("--bare loose.git {own}"),
            Storm::Pushes => format!("-C pusher.git -c remote.origin.url=../{own} push origin main"),
            // A git client spends longer on reading so many refs than the server does on listing them.
            Storm::Polls => return self.ask(number, &self.subjects.many_refs, "0000"),
            Storm::ShortPacks | Storm::MediumPacks | Storm::LongPacks => {
                let repo = &self.subjects.for_storms[self.storm as usize - Storm::ShortPacks as usize];
                return self.ask(number, repo, &repo.clone_request());
            }
        };
        let mut client =
            if self.storm == Storm::Clones { self.access.git_clone(number) } else { self.access.git(number) };
        Ok(client.args(line.split(' ')).stderr(Stdio::null()).spawn()?)
    }

    /// Sends a ready request, and throws the answer away.
    fn ask(&self, number: u32, repo: &Repo, request: &str) -> Result<Child> {
        let mut server = client::serve(&self.access, number, repo).stdout(Stdio::null()).spawn()?;
        server.stdin.as_mut().context("no input")?.write_all(request.as_bytes())?;
        Ok(server)
    }

    fn runner(&self, number: u32) -> Result<()> {
        let is_over = || self.is_over.load(Ordering::Relaxed);
        while !is_over() {
            let mut client = self.start(number)?;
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

    /// Operations in a second, between two moments at which one ended: they tend to end in waves. Long packs end too
    /// seldom for that, so it is the CPU time that the packs gain in a second, to the 15 s of one.
    fn throughput(&self) -> f64 {
        let at_next_end = || {
            let (before, started) = (self.done.load(Ordering::Relaxed), Instant::now());
            while self.done.load(Ordering::Relaxed) == before && started.elapsed() < 5 * SPELL {
                std::thread::sleep(Duration::from_millis(10));
            }
            (self.done.load(Ordering::Relaxed), Instant::now())
        };
        std::thread::sleep(WARM_UP);
        if self.storm == Storm::LongPacks {
            let (before, started) = (cpu_of_packs(), Instant::now());
            // One that ends meanwhile keeps its last reading.
            let mut after = before.clone();
            while started.elapsed() < SPELL {
                std::thread::sleep(Duration::from_millis(100));
                after.extend(cpu_of_packs());
            }
            let gain = after.values().sum::<f64>() - before.values().sum::<f64>();
            return gain / started.elapsed().as_secs_f64() / 15.0;
        }
        let (first, started) = at_next_end();
        std::thread::sleep(SPELL);
        let (last, ended) = at_next_end();
        f64::from(last - first) / (ended - started).as_secs_f64()
    }

    /// With no `person`, only the storm's work is counted.
    fn blow(&self, person: Option<&Access>, felt: &mut Felt) -> Result<()> {
        std::thread::scope(|scope| {
            let runners: Vec<_> =
                (1..=RUNNERS).map(|number| scope.spawn(move || self.runner(number))).collect();
            felt.throughput.push(self.throughput());
            let timed =
                person.map_or(Ok(()), |person| time_jobs(person, self.subjects, SPELL, LONG_JOBS, felt));
            self.is_over.store(true, Ordering::Relaxed);
            felt.failed += self.failed.load(Ordering::Relaxed);
            runners.into_iter().try_for_each(|runner| runner.join().expect("a runner panicked")).and(timed)
        })
    }
}

/// The CPU seconds of each `pack-objects` below this process.
fn cpu_of_packs() -> BTreeMap<u32, f64> {
    let is_a_pack = |pid: &u32| {
        fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| line.split(|&byte| byte == 0).nth(1) == Some(b"pack-objects"))
    };
    let packs = family(std::process::id()).unwrap_or_default().into_iter().filter(is_a_pack);
    packs.filter_map(|pid| Some((pid, cpu_time(pid)?.as_secs_f64()))).collect()
}

fn time_push_with_a_hook(access: &Access) -> Result<f64> {
    let hook = access.rig.path("pushed.git/hooks/pre-receive");
    fs::set_permissions(&hook, PermissionsExt::from_mode(0o755))?;
    let seconds = SmallJob::Push.time(access);
    fs::set_permissions(&hook, PermissionsExt::from_mode(0o644))?;
    seconds
}

/// Times the short jobs in turn for `spell`, and each at least once. Then it times the long one.
fn time_jobs(
    access: &Access,
    subjects: &Subjects,
    spell: Duration,
    long_jobs: usize,
    felt: &mut Felt,
) -> Result<()> {
    let (started, [short, long]) = (Instant::now(), &subjects.for_the_person);
    while started.elapsed() < spell {
        for (job, times) in SmallJob::VARIANTS.iter().zip(&mut felt.jobs) {
            std::thread::sleep(Duration::from_millis(20));
            times.push(job.time(access)?);
        }
        felt.jobs[HOOKED].push(time_push_with_a_hook(access)?);
        felt.jobs[HOOKED + 1].push(sized::time_clone(access, short)?);
    }
    for _ in 0..long_jobs {
        felt.jobs[HOOKED + 2].push(sized::time_clone(access, long)?);
    }
    Ok(())
}

fn set_up(bench: &Bench) -> Result<Subjects> {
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
    fs::write(rig.path("pushed.git/hooks/pre-receive"), "#!/bin/sh\nsleep 0.2\n")?;
    let [a, b, c, d, e] =
        sized::make_all(bench, [("a", 0.3), ("b", 2.0), ("c", 15.0), ("d", 0.3), ("e", 2.0)])?;
    let commits = run("-C loose.git rev-list HEAD")?.lines().map(String::from).collect();
    let many_refs = Repo::at(rig, rig.path("many-refs.git"))?;
    Ok(Subjects { commits, many_refs, for_storms: [a, b, c], for_the_person: [d, e] })
}

pub fn all(bench: &Bench) -> Result<()> {
    let subjects = &set_up(bench)?;
    let fixed = [bench.cpus, bench.cpus * 3 / 2].map(Contender::fixed);
    let mut contenders: Vec<Contender> =
        [Contender::plain()].into_iter().chain(fixed).chain([Contender::with("default", "")]).collect();
    contenders.retain(|contender| bench.options.wants(&contender.name));
    // Under a fixed limit, a person waits behind the whole storm.
    let is_timed = |contender: &Contender| !contender.name.starts_with("fixed");
    let names: Vec<&str> = SmallJob::VARIANTS.iter().map(Into::into).chain(OTHER_JOBS).collect();

    for &storm in Storm::VARIANTS {
        let title: &str = storm.into();
        if !bench.options.storms.is_empty() && !bench.options.storms.iter().any(|name| name == title) {
            continue;
        }
        let [mut felt, mut idle]: [Vec<Felt>; 2] =
            [(); 2].map(|()| contenders.iter().map(|_| Felt::default()).collect());
        for repeat in 1..=bench.options.repeats {
            let runs = contenders.iter().zip(felt.iter_mut().zip(&mut idle));
            // The others' jobs are so slow that one run says it all.
            for (contender, (felt, idle)) in
                runs.filter(|(contender, _)| repeat == 1 || contender.name == "default")
            {
                eprintln!("{title}: {}, run {repeat}", contender.name);
                // The machine's speed drifts, so each run has idle times of its own.
                if is_timed(contender) {
                    time_jobs(&Server::new(bench, contender)?.access(), subjects, SPELL / 2, 1, idle)?;
                }
                let server = Server::new(bench, contender)?;
                // The server's side gets a session apart from its client's, as it does under sshd.
                let access = Access { wrapper: "exec setsid --wait", ..server.access() };
                let (begun, done, failed, is_over) = Default::default();
                Weather { bench, storm, access, subjects, begun, done, failed, is_over }
                    .blow(is_timed(contender).then(|| server.access()).as_ref(), felt)?;
            }
        }
        let idle: Vec<_> = idle.into_iter().map(|felt| felt.jobs.map(median)).collect();
        report::table("A person's jobs on the idle server: median, ms", &[&[""], &names[..]].concat());
        for (contender, times) in contenders.iter().zip(&idle).filter(|(contender, _)| is_timed(contender)) {
            report::row(
                [contender.name.clone()].into_iter().chain(times.map(|time| format!("{:.1}", time * 1e3))),
            );
        }
        let columns = [&[""], &names[..], &["Storm, operations/s", "Failed"]].concat();
        report::table(&format!("A person's jobs in a storm of {title}: median; p95, times idle"), &columns);
        print(bench.options.host, &contenders, &idle, &felt);
    }
    Ok(())
}

fn print(host: Host, contenders: &[Contender], idle: &[[f64; JOBS]], felt: &[Felt]) {
    let ratios = |index: usize, share: f64| {
        let jobs = felt[index].jobs.iter().zip(idle[index]);
        jobs.map(move |(times, idle)| (percentile(times.iter().copied(), share) / idle, idle))
    };
    let shown = |(ratio, idle): (f64, f64)| match ratio {
        f64::INFINITY => format!("over {:.0}", PATIENCE.as_secs_f64() / idle),
        _ if ratio.is_nan() => "-".into(),
        _ => format!("{ratio:.1}"),
    };
    for (index, contender) in contenders.iter().enumerate() {
        let jobs = ratios(index, 0.5).zip(ratios(index, 0.95));
        let cells = jobs.map(|(median, p95)| format!("{}; {}", shown(median), shown(p95)));
        let storm = [spread(&felt[index].throughput, 3), felt[index].failed.to_string()];
        report::row([contender.name.clone()].into_iter().chain(cells).chain(storm));
    }
    println!();
    let Some(ours) = contenders.iter().position(|contender| contender.name == "default") else { return };
    let medians: Vec<f64> = ratios(ours, 0.5).map(|(ratio, _)| ratio).collect();
    let worst = |medians: &[f64]| medians.iter().copied().fold(0.0, f64::max);
    let throughput = |index: usize| median(felt[index].throughput.clone());
    let fixed = (0..contenders.len()).filter(|&index| contenders[index].name.starts_with("fixed"));
    let [for_small, for_others] = if host == Host::GroupPerConnection { [3.0, 4.0] } else { [1.5, 3.0] };
    println!("- times of each short job, for the default: {}", felt[ours].jobs[0].len());
    target(
        "small jobs and the push with a hook: the worst median",
        worst(&medians[..=HOOKED]),
        0.0..=for_small,
    );
    target("the larger clones: the worse median", worst(&medians[HOOKED + 1..]), 0.0..=for_others);
    let best = fixed.map(throughput).fold(f64::NAN, f64::max);
    target("throughput, to the best fixed limit's", throughput(ours) / best, 0.9..=f64::INFINITY);
}
