//! The default against plain git, fixed limits and Gitaly's rule, on four kinds of traffic.

use std::time::Duration;

use anyhow::Result;
use git_throttle::load::git;

use crate::report::{self, median, percentile, spread, target};
use crate::run::{Contender, Probe, Run, Server, Wave};
use crate::{Bench, plot};

const SLOW_LINK: Option<f64> = Some(10e6);
/// A contender whose first mean is this many times the best is not run again.
const OUT_OF_THE_RUNNING: f64 = 1.6;

struct Entry {
    contender: Contender,
    runs: Vec<Run>,
}

impl Entry {
    fn each(&self, figure: impl Fn(&Run) -> f64) -> Vec<f64> {
        self.runs.iter().map(figure).collect()
    }

    fn mean(&self) -> f64 {
        median(self.each(|run| run.total().mean()))
    }

    fn memory(&self) -> f64 {
        median(self.each(mebibytes))
    }

    fn wave_mean(&self, wave: usize) -> f64 {
        median(self.each(|run| run.waves[wave].mean()))
    }

    fn probe(&self, probe: usize, share: f64) -> Vec<f64> {
        self.each(|run| percentile(run.probes[probe].iter().copied(), share))
    }
}

fn mebibytes(run: &Run) -> f64 {
    run.total().peak_memory as f64 / 1048576.0
}

struct Results {
    entries: Vec<Entry>,
    /// Each probe's median time on the idle machine, through the last contender.
    idle: Vec<f64>,
}

impl Results {
    fn named(&self, name: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.contender.name == name)
    }

    fn fixed(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.contender.name.starts_with("fixed"))
    }

    fn best_fixed(&self, figure: impl Fn(&Entry) -> f64) -> f64 {
        self.fixed().map(figure).fold(f64::NAN, f64::min)
    }
}

fn field(bench: &Bench) -> Vec<Contender> {
    let fixed =
        [1.0, 1.5, 3.0, 6.0, 12.0].map(|per_cpu| Contender::fixed((per_cpu * f64::from(bench.cpus)) as u32));
    let rest = [Contender::with("aimd", "hosting.strategy = 'aimd'"), Contender::with("default", "")];
    [Contender::plain()].into_iter().chain(fixed).chain(rest).collect()
}

struct Workload<'a> {
    name: &'a str,
    title: &'a str,
    waves: &'a [Wave<'a>],
    /// Each with its column's name and the percentile to report.
    probes: &'a [(&'a str, f64, Probe<'a>)],
    /// Whether the default starts from its minimum, rather than from where idleness takes it.
    cold: bool,
}

fn compare(bench: &Bench, workload: &Workload, mut contenders: Vec<Contender>) -> Result<Results> {
    contenders.retain(|contender| bench.options.wants(&contender.name));
    let probes: Vec<Probe> = workload.probes.iter().map(|&(.., probe)| probe).collect();
    let quiet = Server::new(bench, contenders.last().unwrap_or(&Contender::plain()))?;
    let idle = quiet
        .probe(&probes, Duration::from_millis(100), |count| count == 15)
        .into_iter()
        .map(median)
        .collect();
    let mut results = Results {
        entries: contenders.into_iter().map(|contender| Entry { contender, runs: Vec::new() }).collect(),
        idle,
    };
    for repeat in 0..bench.options.repeats {
        let best = results.entries.iter().map(Entry::mean).fold(f64::NAN, f64::min);
        for entry in &mut results.entries {
            let name = &entry.contender.name;
            if repeat > 0 && entry.mean() > best * OUT_OF_THE_RUNNING && !name.starts_with("default") {
                continue;
            }
            eprintln!("{}: {name}, run {}", workload.name, repeat + 1);
            let server = Server::new(bench, &entry.contender)?;
            if !(workload.cold && name == "default") {
                server.idle_first()?;
            }
            entry.runs.push(server.run(workload.waves, &probes)?);
        }
    }
    print(workload, &results);
    let traces: Vec<_> = results
        .entries
        .iter()
        .map(|entry| (entry.contender.name.as_str(), &entry.runs[0].trace[..]))
        .collect();
    std::fs::write(
        bench.options.out.join(format!("{}.svg", workload.name)),
        plot::svg(workload.title, &traces),
    )?;
    Ok(results)
}

fn print(workload: &Workload, results: &Results) {
    let phased = workload.waves.len() > 1;
    let mut columns = vec!["", "Mean, s", "p95, s", "Peak MiB", "Refused"];
    columns.extend(phased.then_some("Mean of each phase, s"));
    columns.extend(workload.probes.iter().map(|&(name, ..)| name));
    report::table(workload.title, &columns);
    for entry in &results.entries {
        let refused: usize = entry.runs.iter().map(|run| run.total().failed).sum();
        let mut cells = vec![
            entry.contender.name.clone(),
            spread(&entry.each(|run| run.total().mean()), 1),
            spread(&entry.each(|run| run.total().percentile(0.95)), 1),
            spread(&entry.each(mebibytes), 0),
            refused.to_string(),
        ];
        let phases: Vec<String> =
            (0..workload.waves.len()).map(|wave| format!("{:.1}", entry.wave_mean(wave))).collect();
        cells.extend(phased.then(|| phases.join(", ")));
        for (index, (&(_, share, _), idle)) in workload.probes.iter().zip(&results.idle).enumerate() {
            let ratios: Vec<f64> = entry.probe(index, share).iter().map(|time| time / idle).collect();
            cells.push(spread(&ratios, 1));
        }
        report::row(cells);
    }
    let idle: Vec<String> = results.idle.iter().map(|time| format!("{:.1} ms", time * 1e3)).collect();
    println!("\nIdle: {}.\n", idle.join(", "));
}

/// The three workloads that have a `git log` for a neighbour.
fn with_neighbour(bench: &Bench, name: &str, title: &str, waves: &[Wave], cold: bool) -> Result<Results> {
    let log = |server: &Server| {
        let mut log = server.command(&bench.rig.git);
        log.current_dir(&bench.plain.path)
            .args(["log", "--oneline", "-n", "5000"])
            .status()
            .is_ok_and(|status| status.success())
    };
    compare(
        bench,
        &Workload { name, title, waves, probes: &[("Neighbour, times idle", 0.5, &log)], cold },
        field(bench),
    )
}

fn heavy_wave(bench: &Bench) -> Wave<'_> {
    Wave { repo: &bench.plain, bytes_per_second: None }
}

fn slow_wave(bench: &Bench) -> Wave<'_> {
    Wave { repo: &bench.bitmaps, bytes_per_second: SLOW_LINK }
}

pub fn heavy(bench: &Bench) -> Result<()> {
    let results =
        with_neighbour(bench, "heavy", "Heavy clones, at once after idleness", &[heavy_wave(bench)], false)?;
    let Some(ours) = results.named("default") else { return Ok(()) };
    target("mean, to the best fixed limit's", ours.mean() / results.best_fixed(Entry::mean), 0.0..=1.15);
    if let Some(plain) = results.named("plain git") {
        target("peak memory, to plain git's", ours.memory() / plain.memory(), 0.0..=0.1);
    }
    target("neighbour, to idle", median(ours.probe(0, 0.5)) / results.idle[0], 0.0..=2.0);
    Ok(())
}

pub fn slow(bench: &Bench) -> Result<()> {
    let results = with_neighbour(bench, "slow", "Slow readers, with bitmaps", &[slow_wave(bench)], true)?;
    if let Some(ours) = results.named("default") {
        target("mean, to the best fixed limit's", ours.mean() / results.best_fixed(Entry::mean), 0.0..=1.25);
        if let Some(plain) = results.named("plain git") {
            target("mean, to plain git's", ours.mean() / plain.mean(), 0.0..=1.25);
        }
    }
    Ok(())
}

pub fn phases(bench: &Bench) -> Result<()> {
    let waves = [slow_wave(bench), heavy_wave(bench), slow_wave(bench)];
    let results = with_neighbour(bench, "phases", "Slow readers, heavy clones, slow readers", &waves, false)?;
    let Some(ours) = results.named("default") else { return Ok(()) };
    let unbeaten =
        results.fixed().filter(|fixed| fixed.mean() <= ours.mean() && fixed.memory() <= ours.memory());
    target("fixed limits as good on both mean and memory", unbeaten.count() as f64, 0.0..=0.0);
    for (wave, bound) in [1.25, 1.15, 1.25].into_iter().enumerate() {
        let ratio = ours.wave_mean(wave) / results.best_fixed(|fixed| fixed.wave_mean(wave));
        target(&format!("phase {}, to the best fixed limit for that phase", wave + 1), ratio, 0.0..=bound);
    }
    Ok(())
}

pub fn mixed(bench: &Bench) -> Result<()> {
    let (repo, mirror) = (&bench.plain, bench.rig.path("mirror.git"));
    git(&bench.rig.git, &repo.path, &["clone", "-q", "--mirror", ".", &mirror.to_string_lossy()])?;
    let real_client = |server: &Server, verb: &str| {
        let mut git = server.command(&bench.rig.git);
        git.current_dir(&mirror)
            .args(["-c", "maintenance.auto=false", verb, "--upload-pack"])
            .arg(server.upload_pack());
        git.arg("origin").status().is_ok_and(|status| status.success())
    };
    let probes: [(&str, f64, Probe); 3] = [
        ("Small fetch, p95, times idle", 0.95, &|server| server.fetch(repo, &repo.small_request())),
        ("`ls-remote`, median", 0.5, &|server| real_client(server, "ls-remote")),
        ("Up-to-date fetch, median", 0.5, &|server| real_client(server, "fetch")),
    ];
    let workload = Workload {
        name: "mixed",
        title: "Clones mixed with small fetches",
        waves: &[heavy_wave(bench)],
        probes: &probes,
        cold: false,
    };
    let contenders = vec![
        Contender::plain(),
        Contender::with("connection", "fetch_ticket = 'connection'"),
        Contender::with("default", ""),
    ];
    let results = compare(bench, &workload, contenders)?;
    let Some(ours) = results.named("default") else { return Ok(()) };
    for (index, ((name, share, _), bound)) in probes.into_iter().zip([5.0, 3.0, 3.0]).enumerate() {
        target(name, median(ours.probe(index, share)) / results.idle[index], 0.0..=bound);
    }
    target("clones that did not finish", ours.each(|run| run.total().failed as f64).iter().sum(), 0.0..=0.0);
    Ok(())
}
