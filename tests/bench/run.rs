//! One run: a contender, a fresh pool, a wave of clones, and a probe beside them.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use git_throttle::config::Places;
use git_throttle::control::snapshot::Observer;
use git_throttle::load::{Access, Herd, HerdResult};
use git_throttle::setup::Setup;
use git_throttle::sys::process::in_own_session;

use crate::Bench;
use crate::client::{self, Repo};

const LONGEST_WAVE: Duration = Duration::from_secs(1200);

#[derive(Clone)]
pub struct Contender {
    pub name: String,
    /// `None` is plain git.
    pub config: Option<String>,
}

impl Contender {
    pub fn plain() -> Self {
        Self { name: "plain git".into(), config: None }
    }

    pub fn fixed(limit: u32) -> Self {
        Self::with(
            &format!("fixed {limit}"),
            &format!("hosting.strategy = 'fixed'\nhosting.fixed.limit = {limit}"),
        )
    }

    pub fn with(name: &str, config: &str) -> Self {
        Self { name: name.into(), config: Some(config.into()) }
    }
}

/// A contender, set up.
pub struct Server<'a> {
    bench: &'a Bench,
    config: Option<PathBuf>,
    pool: String,
}

/// Something small that is timed again and again during a run.
pub type Probe<'a> = &'a (dyn Fn(&Server) -> bool + Sync);

#[derive(Clone, Copy)]
pub struct Point {
    pub seconds: f64,
    pub limit: Option<u32>,
    pub running: usize,
    pub queued: usize,
    pub cpu: f64,
}

pub struct Run {
    pub clones: HerdResult,
    /// The probe's times in seconds.
    pub probes: Vec<f64>,
    pub trace: Vec<Point>,
}

impl<'a> Server<'a> {
    pub fn new(bench: &'a Bench, contender: &Contender) -> Result<Self> {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let pool = format!("pool-{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let config = contender.config.as_ref().map(|text| {
            let path = bench.rig.path(&format!("{pool}.toml"));
            fs::write(&path, text).map(|()| path)
        });
        // A file that has only just been written is read twice.
        std::thread::sleep(Duration::from_millis(50));
        Ok(Self { bench, config: config.transpose()?, pool })
    }

    pub fn setup(&self) -> Setup {
        let config = self.config.clone().unwrap_or("/dev/null".into());
        let places = Places::new(Some(config), Some(self.bench.rig.state_dir(&self.pool)));
        Setup::load(Places { scratch: Some(self.bench.rig.files(&self.pool)), ..places })
    }

    /// Lets the limit climb as it does on an idle server, by a spell with a short interval.
    pub fn idle_first(&self) -> Result<()> {
        let Some(path) = &self.config else { return Ok(()) };
        let text = fs::read_to_string(path)?;
        fs::write(path, format!("hosting.interval = \"50ms\"\n{text}"))?;
        ensure!(self.throttle().args(["run", "--", "true"]).status()?.success(), "no ticket");
        let (mut observer, started) = (Observer::new(self.setup(), false), Instant::now());
        while observer.snapshot()?.pools.get("hosting").is_some_and(|pool| pool.limit < pool.max) {
            ensure!(started.elapsed() < Duration::from_secs(120), "the machine is not idle");
            std::thread::sleep(Duration::from_millis(50));
        }
        fs::write(path, text)?;
        std::thread::sleep(Duration::from_millis(50));
        Ok(())
    }

    pub fn access(&self) -> Access<'_> {
        let (is_throttled, config) = (self.config.is_some(), self.config.as_deref());
        Access { is_throttled, config, pool: &self.pool, ..Access::plain(&self.bench.rig) }
    }

    pub fn upload_pack(&self) -> PathBuf {
        let rig = &self.bench.rig;
        if self.config.is_some() { rig.shim() } else { rig.git.with_file_name("git-upload-pack") }
    }

    pub fn command(&self, program: impl Into<PathBuf>) -> Command {
        let mut command = self.bench.rig.command(&program.into(), self.config.as_deref(), &self.pool);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        command
    }

    pub fn throttle(&self) -> Command {
        self.command(&self.bench.binary)
    }

    pub fn serve(&self, repo: &Repo) -> Command {
        let mut command = self.command(self.upload_pack());
        command.arg(&repo.path).stdin(Stdio::piped()).stdout(Stdio::piped());
        in_own_session(&mut command);
        command
    }

    pub fn fetch(&self, repo: &Repo, request: &str) -> bool {
        self.serve(repo).spawn().is_ok_and(|mut child| {
            client::fetch(&mut child, request) & child.wait().is_ok_and(|status| status.success())
        })
    }

    /// Times `probe` until `done`. A probe that fails counts as endless.
    pub fn probe(&self, probe: Probe, pause: Duration, done: impl Fn(usize) -> bool) -> Vec<f64> {
        let mut times = Vec::new();
        while !done(times.len()) {
            std::thread::sleep(pause);
            let started = Instant::now();
            times.push(if probe(self) { started.elapsed().as_secs_f64() } else { f64::INFINITY });
        }
        times
    }

    /// All clients clone `repo` at once.
    pub fn run(&self, repo: &Repo, probe: Option<Probe>) -> Result<Run> {
        let over = AtomicBool::new(false);
        let time = |probe| self.probe(probe, Duration::from_millis(300), |_| over.load(Ordering::Relaxed));
        std::thread::scope(|scope| {
            let prober = scope.spawn(|| probe.map(time).unwrap_or_default());
            let mut trace = Vec::new();
            let clones = self.wave(repo, &mut trace);
            over.store(true, Ordering::Relaxed);
            Ok(Run { clones: clones?, probes: prober.join().expect("the prober panicked"), trace })
        })
    }

    fn wave(&self, repo: &Repo, trace: &mut Vec<Point>) -> Result<HerdResult> {
        let clients = self.bench.options.clients;
        let (mut herd, started, setup) = (Herd::default(), Instant::now(), self.setup());
        for _ in 0..clients {
            let request = repo.clone_request();
            herd.spawn(&mut self.serve(repo), move |child| client::fetch(child, &request))?;
        }
        let mut observer = Observer::new(setup.clone(), false);
        let mut earlier = setup.host().read().counters;
        while herd.remaining() > 0 {
            std::thread::sleep(Duration::from_millis(200) * (1 + clients as u32 / 200));
            let (running, reading) = (herd.measure(), setup.host().read());
            let snapshot = self.config.as_ref().map(|_| observer.snapshot()).transpose()?;
            let pool = snapshot.as_ref().map(|snapshot| &snapshot.pools["hosting"]);
            trace.push(Point {
                seconds: started.elapsed().as_secs_f64(),
                limit: pool.map(|pool| pool.limit),
                running: pool.map_or(running, |pool| pool.running),
                queued: pool.map_or(0, |pool| pool.queued),
                cpu: reading.since(&earlier).cpu.unwrap_or(0.0),
            });
            earlier = reading.counters;
            if started.elapsed() > LONGEST_WAVE {
                herd.stop();
            }
        }
        Ok(herd.finish())
    }
}
