//! `storm`: real clones in a scratch pool, and a small fetch beside them, with and without the throttle.

use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::storm_cache;
use crate::load::small_job::{PATIENCE, SmallJob};
use crate::load::{Access, Herd, HerdResult, Rig, git, median, sample};
use crate::setup::Setup;
use crate::text;

const SAMPLE_COMMITS: u32 = 4000;
const MEASURE_EVERY: Duration = Duration::from_millis(50);
const BETWEEN_FETCHES: Duration = Duration::from_millis(100);
const IDLE_FETCHES: usize = 5;

#[derive(clap::Args)]
pub struct Arguments {
    /// The repository to clone, which is only read [default: a generated sample]
    repo: Option<PathBuf>,
    /// How many clones to run at once
    #[arg(long, value_name = "N", default_value_t = 24, value_parser = clap::value_parser!(u32).range(1..=1000))]
    clients: u32,
    /// Instead, fetch the last N commits at depth 1, as CI does, with and without the cache
    #[arg(long)]
    shallow: bool,
    /// Instead, run the jobs of six CI systems on each of the last N commits, with and without the cache
    #[arg(long, conflicts_with = "shallow")]
    fleet: bool,
}

pub fn run(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let stop = super::common::stop_flag()?;
    let rig =
        Rig::new(&std::env::current_exe()?, &super::common::real_git(setup).context("no real git found")?)?;
    let repo = match &arguments.repo {
        Some(repo) => std::path::absolute(repo)?,
        None if arguments.shallow => {
            writeln!(io::stderr(), "Making a sample repository...")?;
            let (source, repo) = (rig.path("source.git"), rig.path("sample.git"));
            sample::make_pushed(&rig.git, &source, &repo, sample::Style::Usual, arguments.clients)?;
            git(&rig.git, &source, &["push", "--quiet", &repo.to_string_lossy(), "main"])?;
            repo
        }
        None if arguments.fleet => {
            writeln!(io::stderr(), "Making a sample repository...")?;
            sample::make_project(&rig.git, &rig.path("sample.git"), SAMPLE_COMMITS / 4)?;
            rig.path("sample.git")
        }
        None => {
            writeln!(io::stderr(), "Making a sample repository of {SAMPLE_COMMITS} commits...")?;
            sample::make(&rig.git, &rig.path("sample.git"), SAMPLE_COMMITS)?;
            rig.path("sample.git")
        }
    };
    let readable = git(&rig.git, Path::new("/"), &["ls-remote", "--heads", &repo.to_string_lossy()]);
    ensure!(readable.is_ok(), "{} is not a git repository that this account can read", repo.display());
    if arguments.shallow {
        return storm_cache::shallow(&rig, &repo, arguments.clients, &stop, out);
    }
    if arguments.fleet {
        return storm_cache::fleet(&rig, &repo, arguments.clients, &stop, out);
    }

    let config = setup.config.path().map(std::path::absolute).transpose()?;
    SmallJob::set_up(&rig)?;
    let storm = Storm { repo: &repo, clients: arguments.clients, stop: &stop };
    let plain = Access::plain(&rig);
    let throttled = Access { is_throttled: true, config: config.as_deref(), pool: "storm", ..plain };
    let idle = median((0..IDLE_FETCHES).map(|_| SmallJob::Fetch.time(&plain)).collect::<Result<Vec<_>>>()?);
    let rows = [storm.blow("plain git", &plain)?, storm.blow("throttled", &throttled)?];

    let heading = format!("{} clones", arguments.clients);
    writeln!(out, "\n{heading:<12} total time  mean time  packs at once  peak memory  failed  small fetch")?;
    for StormRow { name, clones, small_fetch } in rows {
        let total = clones.percentile(1.0);
        let mean = clones.mean();
        let memory = text::size(clones.peak_memory);
        let counts = || clones.packs_at_once.iter().filter(|&&count| count > 0).map(|&count| count as f64);
        let packs = format!("{:.0} (most {:.0})", median(counts()).max(0.0), counts().fold(0.0, f64::max));
        writeln!(
            out,
            "{name:<12} {total:>8.1} s {mean:>8.1} s {packs:>14} {memory:>12} {:>7} {:>12}",
            clones.failed,
            milliseconds(small_fetch)
        )?;
    }
    Ok(writeln!(
        out,
        "\nThe small fetch is of one commit from another repository, again and again\n\
         during the storm. That is its median; with no storm, plain git takes {}.\n\
         Packs at once is how many the server was building, at the median. The other\n\
         clones were in the queue, or were busy with what they had been sent. The\n\
         clients share this machine's CPUs, so the times include their work.",
        milliseconds(idle)
    )?)
}

fn milliseconds(seconds: f64) -> String {
    if seconds.is_finite() {
        format!("{:.0} ms", seconds * 1e3)
    } else {
        format!("over {} s", PATIENCE.as_secs())
    }
}

struct Storm<'a> {
    repo: &'a Path,
    clients: u32,
    stop: &'a AtomicBool,
}

struct StormRow {
    name: &'static str,
    clones: HerdResult,
    small_fetch: f64,
}

impl Storm<'_> {
    fn blow(&self, name: &'static str, access: &Access) -> Result<StormRow> {
        let folder = access.rig.path("clones");
        let is_over = AtomicBool::new(false);
        let herd = self.start_clones(access, &folder)?;
        let (clones, small_fetches) = std::thread::scope(|scope| {
            let developer = scope.spawn(|| {
                let mut times = Vec::new();
                while times.is_empty() || !is_over.load(Ordering::Relaxed) {
                    times.push(SmallJob::Fetch.time(access)?);
                    std::thread::sleep(BETWEEN_FETCHES);
                }
                anyhow::Ok(times)
            });
            let clones = self.watch(name, herd);
            is_over.store(true, Ordering::Relaxed);
            (clones, developer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let _ = std::fs::remove_dir_all(folder);
        ensure!(!self.stop.load(Ordering::Relaxed), "interrupted");
        Ok(StormRow { name, clones: clones?, small_fetch: median(small_fetches?) })
    }

    fn start_clones(&self, access: &Access, folder: &Path) -> Result<Herd> {
        let mut herd = Herd::default();
        for number in 1..=self.clients {
            let mut clone = access.git_clone(number);
            clone.arg("--bare").arg(self.repo);
            herd.spawn(clone.arg(folder.join(number.to_string())).stderr(Stdio::piped()), |child| {
                let mut said = Vec::new();
                if let Some(mut stderr) = child.stderr.take() {
                    let _ = stderr.read_to_end(&mut said);
                }
                let failure = said.split(|&byte| byte == b'\n').find(|line| line.starts_with(b"fatal:"));
                if let Some(line) = failure {
                    super::common::warn(String::from_utf8_lossy(line));
                }
                failure.is_none()
            })?;
        }
        Ok(herd)
    }

    /// Shows progress until every clone has ended.
    fn watch(&self, name: &str, mut herd: Herd) -> Result<HerdResult> {
        let started = Instant::now();
        let terminal = io::stderr().is_terminal();
        let mut next_line_at = Duration::ZERO;
        loop {
            let building = herd.measure();
            let done = self.clients as usize - herd.remaining();
            let finished = done == self.clients as usize;
            if terminal || finished || started.elapsed() >= next_line_at {
                next_line_at = started.elapsed() + Duration::from_secs(2);
                let end = if terminal && !finished { '\r' } else { '\n' };
                write!(
                    io::stderr(),
                    "{name}: {done:>3} of {} cloned, {building:>3} packs being built{end}",
                    self.clients
                )?;
            }
            if finished {
                break;
            }
            if self.stop.load(Ordering::Relaxed) {
                herd.stop();
            }
            std::thread::sleep(MEASURE_EVERY);
        }
        Ok(herd.finish())
    }
}
