//! The changes that have been made. Each is written down before it is made, so that `disable` can undo a run that was
//! killed half way.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::file::ConfigFile;
use super::step::Step;
use crate::sys::lock::flock_within;
use crate::sys::trust::ensure_only_root_can_change;

/// Only root can read it, since it has copies of config files.
const FILE: &str = "/etc/git-throttle/enabled.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Made {
    step: Step,
    before: Option<Vec<u8>>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Journal {
    version: u32,
    /// The shim folder that the changes lead to.
    pub shims: PathBuf,
    made: Vec<Made>,
    #[serde(skip)]
    _lock: Option<File>,
}

impl Journal {
    pub fn exists() -> bool {
        Path::new(FILE).exists()
    }

    /// Locked until it is dropped.
    pub fn open() -> Result<Self> {
        ensure!(nix::unistd::geteuid().is_root(), "this changes the server's config, so run it as root");
        let lock = File::open("/etc")?;
        ensure!(flock_within(&lock, Duration::from_secs(5))?, "another `enable` or `disable` is running");
        ensure_only_root_can_change(Path::new(FILE)).with_context(|| format!("{FILE} is not trusted"))?;
        let content = if Self::exists() { ConfigFile::open(Path::new(FILE))?.content } else { None };
        let stored = content.map(|bytes| serde_json::from_slice::<Self>(&bytes)).transpose();
        let journal = stored.with_context(|| format!("{FILE} is damaged"))?.unwrap_or_default();
        ensure!(journal.version <= VERSION, "{FILE} is of a later version of git-throttle");
        Ok(Self { version: VERSION, _lock: Some(lock), ..journal })
    }

    fn save(&self) -> Result<()> {
        if self.made.is_empty() {
            let _ = fs::remove_file(FILE);
            return Ok(());
        }
        let saved = ConfigFile::open(Path::new(FILE))?.replace(&serde_json::to_vec(self)?, 0o600, |_| Ok(()));
        saved.with_context(|| format!("cannot write {FILE}"))
    }

    /// Makes every step and then runs `check`. If either fails, or `stop` is raised, puts everything back.
    pub fn make(
        &mut self,
        steps: &[Step],
        stop: &AtomicBool,
        check: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let earlier = self.made.len();
        let make = |step: &Step| {
            ensure!(!stop.load(Ordering::Relaxed), "interrupted");
            step.make(|before| {
                self.made.push(Made { step: step.clone(), before });
                self.save()
            })
        };
        let made = steps.iter().try_for_each(make).and_then(|()| check());
        let Err(error) =
            made.and_then(|()| (!stop.load(Ordering::Relaxed)).then_some(()).context("interrupted"))
        else {
            return Ok(());
        };
        self.undo_to(earlier).with_context(|| {
            format!("{error:#}; run `git-throttle disable`, since putting things back failed too")
        })?;
        Err(error.context("nothing was changed"))
    }

    /// Undoes all but the first `kept` changes, the last first. Returns what they were.
    pub fn undo_to(&mut self, kept: usize) -> Result<Vec<Step>> {
        let mut undone = Vec::new();
        while let Some(Made { step, before }) = self.made[kept..].last() {
            step.undo(before.as_deref())?;
            undone.extend(self.made.pop().map(|made| made.step));
            self.save()?;
        }
        Ok(undone)
    }
}
