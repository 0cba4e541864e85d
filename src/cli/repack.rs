//! `repack`: giving a repository one pack and a bitmap, as the account that owns it.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::common::warn;
use crate::host::accounts::Accounts;
use crate::host::tools::run_as;
use crate::pool::Setup;
use crate::sys::process::shell_status;
use crate::sys::trust::{Place, ensure_only_root_can_change};
use nix::fcntl::OFlag;

#[derive(clap::Args)]
pub struct Arguments {
    /// The repository's path
    repo: PathBuf,
}

pub fn run(arguments: &Arguments, setup: &Setup) -> Result<u8> {
    // Root follows no link of another account's, which could lead it to a third one's repository.
    let repo = std::path::absolute(&arguments.repo)?;
    let folder = Place::behind(&repo).and_then(|place| place.open(OFlag::O_DIRECTORY, 0));
    let owner = folder.with_context(|| format!("cannot open {}", repo.display()))?.metadata()?.uid();
    let (accounts, this) = (Accounts::read(), std::env::current_exe()?);
    let name = accounts.name(owner);
    let mut command = if owner == nix::unistd::geteuid().as_raw() {
        // A repository's config and hooks can name programs for git to run.
        for part in ["config", "hooks", "objects", ".git/config", ".git/hooks", ".git/objects"] {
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
    // It is not given this terminal, from which it could read.
    let output = command.output().context("cannot start the repack")?;
    String::from_utf8_lossy(&output.stderr).lines().for_each(warn);
    Ok(shell_status(output.status))
}
