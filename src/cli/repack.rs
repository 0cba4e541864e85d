//! `repack`: giving a repository one pack and a bitmap, as the account that owns it.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::common::exit_status;
use crate::git::repository;
use crate::host::accounts::Accounts;
use crate::host::tools::run_as;
use crate::pool::Setup;
use crate::sys::trust::ensure_only_root_can_change;

#[derive(clap::Args)]
pub struct Arguments {
    /// The repository's path
    repo: PathBuf,
}

pub fn run(arguments: &Arguments, setup: &Setup) -> Result<u8> {
    let repo = repository::find(&std::env::current_dir()?, arguments.repo.as_os_str());
    let status = repo.metadata().ok().filter(|_| repo.join("HEAD").exists());
    let owner =
        status.with_context(|| format!("there is no repository at {}", arguments.repo.display()))?.uid();
    let (accounts, this) = (Accounts::read(), std::env::current_exe()?);
    let name = accounts.name(owner);
    let mut command = if owner == nix::unistd::geteuid().as_raw() {
        // A repository's config and hooks can name programs for git to run.
        for part in ["config", "hooks", "objects"] {
            ensure_only_root_can_change(&repo.join(part))
                .context("run this as an account that serves git")?;
        }
        Command::new(this)
    } else {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "{} belongs to {name}; run this as that account",
            repo.display()
        );
        run_as(&name, this)
    };
    command.args(setup.places.flags()?).args(["run", "--", "git", "-C"]).arg(&repo).args(["repack", "-adb"]);
    Ok(exit_status(command.status().context("cannot start the repack")?))
}
