//! A scratch folder with shims in it, removed when dropped.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::config::Places;
use crate::git::executable::RealGit;
use crate::shim::folder;

pub struct Rig {
    scratch: TempDir,
    /// On a memory file system, as a real pool is.
    states: TempDir,
    pub git: PathBuf,
}

impl Rig {
    /// `executable` is the git-throttle to try out.
    pub fn new(executable: &Path, git: &RealGit) -> Result<Self> {
        let mut named = tempfile::Builder::new();
        named.prefix("git-throttle.storm.");
        let scratch = named.tempdir().context("cannot make a scratch folder")?;
        let states = named.tempdir_in("/dev/shm").or_else(|_| named.tempdir())?;
        folder::install(&scratch.path().join("shims"), executable, None)?;
        Ok(Self { scratch, states, git: git.path.clone() })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn shim(&self) -> PathBuf {
        self.path("shims/git-upload-pack")
    }

    pub fn state_dir(&self, pool: &str) -> PathBuf {
        self.states.path().join(pool)
    }

    /// Where the pool called `pool` keeps its files on disk.
    pub fn files(&self, pool: &str) -> PathBuf {
        let folder = self.path(&format!("{pool}.files"));
        let _ = std::fs::create_dir(&folder);
        folder
    }

    /// A command whose shims use `config` and the scratch pool called `pool`.
    pub fn command(&self, program: &Path, config: Option<&Path>, pool: &str) -> Command {
        let [config_variable, state_variable, git_variable, scratch_variable] = Places::VARIABLES;
        let mut command = Command::new(program);
        command.env(config_variable, config.unwrap_or(Path::new("/dev/null")));
        command.env(state_variable, self.state_dir(pool)).env(git_variable, &self.git);
        // Cargo's library path would slow every dynamic program down, and so flatter our share.
        command.env_remove("LD_LIBRARY_PATH");
        // No server has this, with which each error that we expect and handle would cost milliseconds.
        command.env_remove("RUST_BACKTRACE");
        command.env(scratch_variable, self.files(pool));
        command
    }
}
