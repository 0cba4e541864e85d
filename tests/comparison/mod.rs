//! The comparison: a seed draws a workload, which runs on real processes with plain git and then with git-throttle.
//! The benchmark and the tests share it, and `docs/testing.md` describes it.
//!
//! It measures every child of this process, so it needs a process to itself.

pub mod account;
mod author;
mod client;
pub mod draw;
mod git;
mod job;
mod packs;
pub mod print;
pub mod promises;
mod reply;
mod repositories;
mod request;
mod run;
mod server;
mod shape;
mod templates;
mod watch;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use tempfile::TempDir;

use draw::Draw;
use packs::Packs;
use run::Run;
use server::Server;
use templates::Templates;

const SCRATCH_PREFIX: &str = "git-throttle.comparison.";
/// Only a hang takes so long, however busy the machine is.
const PATIENCE_WITH_PLAIN_GIT: Duration = Duration::from_secs(600);

pub struct Setting {
    /// The git-throttle to try. With none, plain git is compared with itself, which shows the noise.
    pub binary: Option<PathBuf>,
    pub has_cache: bool,
    /// Whether each connection gets a process session of its own, as under sshd.
    pub has_sessions: bool,
    /// The second run is given up after this long, or after three times the first run's time if that is longer.
    pub patience: Duration,
}

pub struct Comparison {
    plain: Run,
    ours: Run,
    /// The CPU seconds of the dearest seed that the cache could make for this draw; 0 with no cache.
    seed_cpu: f64,
    /// The requests that were not served what plain git served, in words.
    differences: Vec<String>,
}

pub struct Rig {
    setting: Setting,
    templates: Templates,
    scratch: TempDir,
}

impl Rig {
    pub fn new(setting: Setting) -> Result<Self> {
        let scratch = TempDir::with_prefix(SCRATCH_PREFIX)?;
        Ok(Self { setting, templates: Templates::new(scratch.path().join("templates")), scratch })
    }

    pub fn compare(&mut self, draw: &Draw) -> Result<Comparison> {
        self.templates.build(draw)?;
        let packs = Packs::new(self.scratch.path())?;
        let run = |binary, patience| {
            let server = Server::new(self.scratch.path(), binary, &self.setting, draw)?;
            run::run(draw, &self.templates, &server, &packs, patience)
        };
        let plain = run(None, PATIENCE_WITH_PLAIN_GIT)?;
        let ours = run(self.setting.binary.as_deref(), (3 * plain.time()).max(self.setting.patience))?;
        let differences = packs.differences(draw, &self.templates, &plain.replies, &ours.replies)?;

        let fetches = draw.requests.iter().filter(|request| request.job.is_fetch());
        let seeds = fetches.map(|request| self.templates.of(&draw.repositories[request.repository]).seed_cpu);
        let may_seed = self.setting.binary.is_some() && self.setting.has_cache;
        let seed_cpu = if may_seed { seeds.fold(0.0, f64::max) } else { 0.0 };
        Ok(Comparison { plain, ours, seed_cpu, differences })
    }
}
