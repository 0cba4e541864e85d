//! The comparison with plain git on many draws: a line for each, and then the worst for each promise.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::comparison::draw::Draw;
use crate::comparison::promises::{self, Promise, Verdict};
use crate::comparison::{Rig, Setting, print};
use crate::host::Host;
use crate::report;

const PATIENCE: Duration = Duration::from_secs(25);
/// These rest on which jobs happen to overlap, or on the machine's speed of the moment. So plain git now and then breaks
/// them against itself.
const NOISY: [Promise; 3] = [Promise::Bystander, Promise::Cpu, Promise::Memory];

#[derive(clap::Args)]
#[command(next_help_heading = "For `compare`")]
pub struct Comparing {
    /// How many fresh draws to run
    #[arg(long, default_value_t = 12)]
    draws: usize,
    /// Run these draws instead, such as `7,1234`
    #[arg(long, value_delimiter = ',')]
    seeds: Vec<u64>,
    /// About how many CPU seconds each draw costs plain git
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..))]
    work: u32,
    /// Another git-throttle than this checkout's
    #[arg(long)]
    pub binary: Option<PathBuf>,
    /// Turn the cache off, to tell its faults from the scheduler's
    #[arg(long)]
    no_cache: bool,
    /// Compare plain git with itself, to see the noise
    #[arg(long, conflicts_with_all = ["binary", "no_cache"])]
    noise: bool,
    /// Print every draw in full, also one that keeps its promises
    #[arg(long)]
    verbose: bool,
}

impl Comparing {
    /// The options that a draw must be repeated with.
    fn as_given(&self, host: Host) -> String {
        let mut words = format!(" --host {}", <&str>::from(host));
        words.extend(self.binary.iter().map(|binary| format!(" --binary {}", binary.display())));
        words.extend(self.no_cache.then_some(" --no-cache"));
        words.extend(self.noise.then_some(" --noise"));
        words
    }
}

/// Lets the thread that samples memory run ahead of a flood. Only root can.
pub fn raise_priority() {
    let _ = rustix::process::setpriority_process(None, -15);
}

pub fn all(options: &Comparing, host: Host, binary: &Path) -> Result<()> {
    let mut rig = Rig::new(Setting {
        binary: (!options.noise).then(|| binary.into()),
        has_cache: !options.no_cache,
        has_sessions: host != Host::OneGroup,
        patience: PATIENCE,
    })?;
    let fresh = || (0..options.draws).map(|_| fastrand::u64(..1_000_000)).collect();
    let seeds: Vec<u64> = if options.seeds.is_empty() { fresh() } else { options.seeds.clone() };
    println!(
        "Each figure is a ratio to its bound, so that 1 just keeps the promise. `objects` and `failed` are counts.\n"
    );

    let mut results: BTreeMap<Promise, Vec<(u64, Verdict)>> = BTreeMap::new();
    let mut broken_draws = 0;
    for &seed in &seeds {
        let (draw, started) = (Draw::new(seed, options.work.into()), Instant::now());
        let comparison = rig.compare(&draw)?;
        let mut verdicts = promises::judge(&draw, &comparison);
        // Plain git does not look at what is available.
        verdicts.retain(|verdict| !(options.noise && verdict.promise == Promise::MemoryAvailable));
        let doubts = confirm(&mut rig, &draw, &mut verdicts)?;
        println!("{}", line(seed, started.elapsed(), &verdicts)?);
        for doubt in doubts {
            println!("    Broken once, but not again, {}: {}.", doubt.promise, doubt.evidence);
        }
        let shown: Vec<&Verdict> =
            verdicts.iter().filter(|verdict| options.verbose || !verdict.is_kept()).collect();
        if !shown.is_empty() {
            println!("{}", print::report(&draw, &comparison, &shown, &options.as_given(host)));
        }
        broken_draws += usize::from(!verdicts.iter().all(Verdict::is_kept));
        for verdict in verdicts {
            results.entry(verdict.promise).or_default().push((seed, verdict));
        }
    }
    print_worst(&results);
    ensure!(broken_draws == 0, "{broken_draws} of {} draws broke a promise", seeds.len());
    Ok(())
}

/// Runs the draw again if it has broken a noisy promise, and takes the new verdict if that promise is then kept. Returns
/// the verdicts that were overturned.
fn confirm(rig: &mut Rig, draw: &Draw, verdicts: &mut [Verdict]) -> Result<Vec<Verdict>> {
    let is_in_doubt = |verdict: &Verdict| NOISY.contains(&verdict.promise) && !verdict.is_kept();
    let mut overturned = Vec::new();
    if !verdicts.iter().any(is_in_doubt) {
        return Ok(overturned);
    }
    for second in promises::judge(draw, &rig.compare(draw)?).into_iter().filter(Verdict::is_kept) {
        if let Some(first) =
            verdicts.iter_mut().find(|first| first.promise == second.promise && is_in_doubt(first))
        {
            overturned.push(std::mem::replace(first, second));
        }
    }
    Ok(overturned)
}

fn line(seed: u64, time: Duration, verdicts: &[Verdict]) -> Result<String> {
    let word = if verdicts.iter().all(Verdict::is_kept) { "kept  " } else { "BROKEN" };
    let mut line = format!("{seed:>6} {word} {:>2} s ", time.as_secs());
    for verdict in verdicts {
        write!(line, " {} {}", verdict.promise, ratio(verdict))?;
    }
    Ok(line)
}

fn ratio(verdict: &Verdict) -> String {
    let decimals = if verdict.bound == 0.0 { 0 } else { 2 };
    format!("{:.decimals$}", verdict.ratio())
}

fn print_worst(results: &BTreeMap<Promise, Vec<(u64, Verdict)>>) {
    report::table("The worst draw for each promise", &["Promise", "Broken in", "Worst", "Seed", "Figures"]);
    for (promise, verdicts) in results {
        let broken = verdicts.iter().filter(|(_, verdict)| !verdict.is_kept()).count();
        if let Some((seed, worst)) =
            verdicts.iter().max_by(|one, other| one.1.ratio().total_cmp(&other.1.ratio()))
        {
            let share = format!("{broken} of {}", verdicts.len());
            report::row([promise.to_string(), share, ratio(worst), seed.to_string(), worst.evidence.clone()]);
        }
    }
}
