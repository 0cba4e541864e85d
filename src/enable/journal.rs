//! The changes that have been made. Each is written down before it is made, so that `disable` can undo a run that was
//! killed half way.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::file::EditableFile;
use super::step::Step;
use crate::host::servers::{Server, Software};
use crate::sys::lock::flock_within;
use crate::sys::trust::ensure_only_root_can_change;

/// Only root can read the journal, since it has copies of config files.
const FILE: &str = "/etc/git-throttle/enabled.json";
const VERSION: u32 = 2;

#[derive(Serialize, Deserialize)]
pub struct Made {
    pub step: Step,
    /// The server that the step is for; `None` if other servers may need it too.
    pub server: Option<Software>,
    /// The earlier content of the file that the step adds to; `None` if there was no such file.
    before: Option<Vec<u8>>,
}

pub struct Undone {
    pub made: Made,
    /// Its place in the journal.
    index: usize,
    /// Its file as it was until then, with the operator's own edits.
    content: Option<Vec<u8>>,
}

/// Version 1 did not say which server a step was for.
fn server_in_version_1(step: &Step) -> Option<Software> {
    match step {
        Step::Shell { .. } => Some(Software::Ssh),
        Step::Add { lines, .. } if lines.contains("\nMatch User ") || step.is_under("/etc/shells") => {
            Some(Software::Ssh)
        }
        Step::Add { file, .. } if file.ends_with(".gitolite.rc") => Some(Software::Gitolite),
        Step::Add { file, lines, .. } if lines.contains("\n[git]\n") || file.ends_with("gitea.toml") => {
            Some(Software::Gitea)
        }
        _ => None,
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Journal {
    version: u32,
    /// The shim folder that the changes lead to.
    pub shims: PathBuf,
    pub made: Vec<Made>,
    /// Each server that `enable` was run for, as it was first found. It stays here until it has stopped using the shims.
    #[serde(default)]
    pub servers: Vec<Server>,
    #[serde(skip)]
    _lock: Option<File>,
}

impl Journal {
    pub fn exists() -> bool {
        Path::new(FILE).exists()
    }

    /// The servers that `enable` has been run for. It takes no lock, and finds none for an account other than root.
    pub fn servers_on_record() -> Vec<Server> {
        let trusted = ensure_only_root_can_change(Path::new(FILE)).and_then(|()| fs::read(FILE));
        serde_json::from_slice::<Self>(&trusted.unwrap_or_default()).unwrap_or_default().servers
    }

    /// The journal stays locked until it is dropped.
    pub fn open() -> Result<Self> {
        ensure!(nix::unistd::geteuid().is_root(), "this changes the server's config, so run it as root");
        let lock = File::open("/etc")?;
        ensure!(flock_within(&lock, Duration::from_secs(5))?, "another `enable` or `disable` is running");
        ensure_only_root_can_change(Path::new(FILE)).with_context(|| format!("{FILE} is not trusted"))?;
        let content = if Self::exists() { EditableFile::open(Path::new(FILE))?.content } else { None };
        let stored = content.map(|bytes| serde_json::from_slice::<Self>(&bytes)).transpose();
        let mut journal = stored.with_context(|| format!("{FILE} is damaged"))?.unwrap_or_default();
        ensure!(journal.version <= VERSION, "{FILE} is of a later version of git-throttle");
        if journal.version == 1 {
            for made in &mut journal.made {
                made.server = server_in_version_1(&made.step);
            }
        }
        Ok(Self { version: VERSION, _lock: Some(lock), ..journal })
    }

    pub fn save(&self) -> Result<()> {
        if self.made.is_empty() && self.servers.is_empty() {
            let _ = fs::remove_file(FILE);
            return Ok(());
        }
        let saved =
            EditableFile::open(Path::new(FILE))?.replace(&serde_json::to_vec(self)?, 0o600, |_| Ok(()));
        saved.with_context(|| format!("cannot write {FILE}"))
    }

    /// Makes every step for `server` and then runs `check`. If either fails, or `stop` is raised, puts everything back.
    pub fn make(
        &mut self,
        server: &Server,
        steps: &[(Step, Option<Software>)],
        stop: &AtomicBool,
        check: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let earlier = self.made.len();
        let known = self.servers.len();
        if !self.servers.iter().any(|other| other.is_same_as(server)) {
            self.servers.push(server.clone());
        }
        let make_all = || {
            self.save()?;
            for (step, server) in steps {
                ensure!(!stop.load(Ordering::Relaxed), "interrupted");
                step.make(|before| {
                    self.made.push(Made { step: step.clone(), server: *server, before });
                    self.save()
                })?;
            }
            check()?;
            ensure!(!stop.load(Ordering::Relaxed), "interrupted");
            Ok(())
        };
        let Err(error) = make_all() else { return Ok(()) };
        self.servers.truncate(known);
        self.undo_from(earlier, |_| true, &mut Vec::new()).and_then(|()| self.save()).with_context(|| {
            format!("{error:#}; run `git-throttle disable`, since putting things back failed too")
        })?;
        Err(error.context("nothing was changed"))
    }

    /// Undoes the changes that are `wanted`, the last first, and adds each to `undone`.
    pub fn undo(&mut self, wanted: impl Fn(&Made) -> bool, undone: &mut Vec<Undone>) -> Result<()> {
        self.undo_from(0, wanted, undone)
    }

    fn undo_from(
        &mut self,
        first: usize,
        wanted: impl Fn(&Made) -> bool,
        undone: &mut Vec<Undone>,
    ) -> Result<()> {
        for index in (first..self.made.len()).rev() {
            let made = &self.made[index];
            if wanted(made) {
                let content = made.step.undo(made.before.as_deref())?;
                undone.push(Undone { made: self.made.remove(index), index, content });
                self.save()?;
            }
        }
        Ok(())
    }

    /// Makes the changes again that have just been `undone`.
    pub fn redo(&mut self, undone: Vec<Undone>) -> Result<()> {
        for Undone { made, index, content } in undone.into_iter().rev() {
            let step = made.step.clone();
            self.made.insert(index, made);
            self.save()?;
            step.redo(content.as_deref())?;
        }
        Ok(())
    }
}
