//! `storm`: real clones in a scratch pool, with and without the throttle.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::config::Places;
use crate::load::{Herd, Rig, Tally, git, sample};
use crate::pool::Setup;
use crate::text::{self, quote};

const SAMPLE_COMMITS: u32 = 4000;
const MEASURE_EVERY: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Arguments {
    /// The repository to clone, which is only read [default: a generated sample]
    repo: Option<PathBuf>,
    /// How many clones to run at once
    #[arg(long, value_name = "N", default_value_t = 24, value_parser = clap::value_parser!(u32).range(1..=1000))]
    clients: u32,
}

pub fn run(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let stop = super::common::stop_flag()?;
    let rig =
        Rig::new(&std::env::current_exe()?, &super::common::real_git(setup).context("no real git found")?)?;
    let repo = match &arguments.repo {
        Some(repo) => std::path::absolute(repo)?,
        None => {
            writeln!(io::stderr(), "Making a sample repository of {SAMPLE_COMMITS} commits...")?;
            sample::make(&rig.git, &rig.path("sample.git"), SAMPLE_COMMITS)?;
            rig.path("sample.git")
        }
    };
    let readable = git(&rig.git, Path::new("/"), &["ls-remote", "--heads", &repo.to_string_lossy()]);
    ensure!(readable.is_ok(), "{} is not a git repository that this account can read", repo.display());

    let config = setup.config.path().map(std::path::absolute).transpose()?;
    let storm =
        Storm { rig: &rig, repo: &repo, config: config.as_deref(), clients: arguments.clients, stop: &stop };
    let plain = [quote(rig.git.as_os_str().as_bytes()), b" upload-pack".to_vec()].concat();
    let throttled = quote(rig.shim().as_os_str().as_bytes());
    let rows = [storm.blow("plain git", plain)?, storm.blow("throttled", throttled)?];

    let heading = format!("{} clones", arguments.clients);
    writeln!(out, "\n{heading:<12} total time  mean time  peak concurrency  peak memory  failed")?;
    for (name, tally) in rows {
        let (total, mean, memory) = (tally.percentile(1.0), tally.mean(), text::size(tally.peak_memory));
        writeln!(
            out,
            "{name:<12} {total:>8.1} s {mean:>8.1} s {:>17} {memory:>12} {:>7}",
            tally.peak_running, tally.failed
        )?;
    }
    Ok(writeln!(
        out,
        "\nConcurrency and memory are the server side's, read from /proc. The clients\nshare this machine's CPUs, so the times include their work."
    )?)
}

struct Storm<'a> {
    rig: &'a Rig,
    repo: &'a Path,
    config: Option<&'a Path>,
    clients: u32,
    stop: &'a AtomicBool,
}

impl Storm<'_> {
    fn blow(&self, name: &'static str, upload_pack: Vec<u8>) -> Result<(&'static str, Tally)> {
        let mut herd = Herd::default();
        let clones = self.rig.path("clones");
        let [.., scratch_variable] = Places::VARIABLES;
        for number in 0..self.clients {
            let mut clone = self.rig.command(&self.rig.git, self.config, "storm");
            clone.env(scratch_variable, self.rig.path(""));
            clone
                .args(["clone", "--quiet", "--bare", "--no-local", "--upload-pack"])
                .arg(OsString::from_vec(upload_pack.clone()));
            clone
                .arg(self.repo)
                .arg(clones.join(number.to_string()))
                .stdin(Stdio::null())
                .stderr(Stdio::piped());
            herd.spawn(&mut clone, |child| {
                let mut said = Vec::new();
                let _ = child.stderr.take().map(|mut stderr| stderr.read_to_end(&mut said));
                let failure = said.split(|&byte| byte == b'\n').find(|line| line.starts_with(b"fatal:"));
                failure.inspect(|line| super::common::warn(String::from_utf8_lossy(line))).is_none()
            })?;
        }
        let (started, terminal) = (Instant::now(), io::stderr().is_terminal());
        let mut shown = Duration::ZERO;
        loop {
            let (running, done) = (herd.measure(), self.clients as usize - herd.remaining());
            let finished = done == self.clients as usize;
            if terminal || finished || started.elapsed() >= shown {
                shown = started.elapsed() + Duration::from_secs(2);
                let end = if terminal && !finished { '\r' } else { '\n' };
                write!(
                    io::stderr(),
                    "{name}: {done:>3} of {} cloned, {running:>3} being served{end}",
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
        let _ = std::fs::remove_dir_all(clones);
        ensure!(!self.stop.load(Ordering::Relaxed), "interrupted");
        Ok((name, herd.finish()))
    }
}
