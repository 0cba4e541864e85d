//! Many heavy clones at once: the default against plain git, fixed limits and Gitaly's rule.

use std::time::Duration;

use anyhow::Result;

use crate::report::{self, median, spread, target};
use crate::run::{Contender, Probe, Run, Server};
use crate::{Bench, plot};

const TITLE: &str = "Heavy clones, at once after idleness";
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
        median(self.each(|run| run.clones.mean()))
    }

    fn mebibytes(&self) -> Vec<f64> {
        self.each(|run| run.clones.peak_memory as f64 / 1048576.0)
    }

    /// The neighbour's median in each run, to its `idle` time.
    fn neighbour(&self, idle: f64) -> Vec<f64> {
        self.each(|run| median(run.probes.iter().copied()) / idle)
    }
}

fn contenders(bench: &Bench) -> Vec<Contender> {
    let fixed =
        [1.0, 1.5, 3.0, 6.0, 12.0].map(|per_cpu| Contender::fixed((per_cpu * f64::from(bench.cpus)) as u32));
    let rest = [Contender::with("aimd", "hosting.strategy = 'aimd'"), Contender::with("default", "")];
    let all = [Contender::plain()].into_iter().chain(fixed).chain(rest);
    all.filter(|contender| bench.options.wants(&contender.name)).collect()
}

pub fn clones(bench: &Bench) -> Result<()> {
    let neighbour = |server: &Server| {
        let mut log = server.command(&bench.rig.git);
        log.current_dir(&bench.plain.path).args(["log", "--oneline", "-n", "5000"]);
        log.status().is_ok_and(|status| status.success())
    };
    let quiet = Server::new(bench, &Contender::plain())?;
    let idle = median(quiet.probe(&neighbour, Duration::from_millis(100), |count| count == 15));
    let entries = run_all(bench, &neighbour)?;
    print(&entries, idle);
    let traces: Vec<_> =
        entries.iter().map(|entry| (entry.contender.name.as_str(), &entry.runs[0].trace[..])).collect();
    Ok(std::fs::write(bench.options.out.join("heavy.svg"), plot::svg(TITLE, &traces))?)
}

fn run_all(bench: &Bench, neighbour: Probe) -> Result<Vec<Entry>> {
    let mut entries: Vec<Entry> =
        contenders(bench).into_iter().map(|contender| Entry { contender, runs: Vec::new() }).collect();
    for repeat in 0..bench.options.repeats {
        let best = entries.iter().map(Entry::mean).fold(f64::NAN, f64::min);
        for entry in &mut entries {
            let name = &entry.contender.name;
            if repeat > 0 && entry.mean() > best * OUT_OF_THE_RUNNING && name != "default" {
                continue;
            }
            eprintln!("heavy: {name}, run {}", repeat + 1);
            let server = Server::new(bench, &entry.contender)?;
            server.idle_first()?;
            entry.runs.push(server.run(&bench.plain, Some(neighbour))?);
        }
    }
    Ok(entries)
}

fn print(entries: &[Entry], idle: f64) {
    report::table(TITLE, &["", "Mean, s", "p95, s", "Peak MiB", "Refused", "Neighbour, times idle"]);
    for entry in entries {
        report::row([
            entry.contender.name.clone(),
            spread(&entry.each(|run| run.clones.mean()), 1),
            spread(&entry.each(|run| run.clones.percentile(0.95)), 1),
            spread(&entry.mebibytes(), 0),
            entry.runs.iter().map(|run| run.clones.failed).sum::<usize>().to_string(),
            spread(&entry.neighbour(idle), 1),
        ]);
    }
    println!("\nIdle: {:.1} ms.\n", idle * 1e3);

    let named = |name: &str| entries.iter().find(|entry| entry.contender.name == name);
    let Some(ours) = named("default") else { return };
    let fixed = entries.iter().filter(|entry| entry.contender.name.starts_with("fixed"));
    let best_fixed = fixed.map(Entry::mean).fold(f64::NAN, f64::min);
    target("mean, to the best fixed limit's", ours.mean() / best_fixed, 0.0..=1.15);
    if let Some(plain) = named("plain git") {
        target(
            "peak memory, to plain git's",
            median(ours.mebibytes()) / median(plain.mebibytes()),
            0.0..=0.1,
        );
    }
    target("neighbour, to idle", median(ours.neighbour(idle)), 0.0..=2.0);
}
