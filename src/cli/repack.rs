//! `repack`: giving a repository one pack and a bitmap, as the account that owns it.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::fcntl::OFlag;

use super::common::warn;
use crate::git::repository;
use crate::host::accounts::Accounts;
use crate::host::tools::run_as;
use crate::setup::Setup;
use crate::sys::process::shell_status;
use crate::sys::trust::{Place, ensure_only_root_can_change};

/// The work is left to `git gc`, which knows of forks, partial clones and another gc. Nothing may expire, since a fork can
/// borrow an object that is unreachable here, and the operator may never run gc for that very reason.
const KEEP_EVERYTHING: [&str; 4] = [
    "gc.cruftPacks=true",
    "gc.reflogExpire=never",
    "gc.reflogExpireUnreachable=never",
    "gc.worktreePruneExpire=never",
];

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
    let accounts = Accounts::read();
    let executable = std::env::current_exe()?;
    let name = accounts.name(owner);
    let mut command = if owner == nix::unistd::geteuid().as_raw() {
        // A repository's config and hooks can name programs for git to run.
        for part in ["config", "hooks", "objects", ".git/config", ".git/hooks", ".git/objects"] {
            ensure_only_root_can_change(&repo.join(part))
                .context("run this as an account that serves git")?;
        }
        Command::new(executable)
    } else {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "{} belongs to {name}; run this as that account",
            repo.display()
        );
        run_as(&name, executable)
    };
    let git_folder = repository::find(&repo, "".as_ref());
    let bitmaps = format!("repack.writeBitmaps={}", repository::can_have_bitmap(&git_folder));
    command.args(setup.places.flags()?).args(["run", "--", "git", "--git-dir"]).arg(&git_folder);
    for setting in KEEP_EVERYTHING.into_iter().chain([bitmaps.as_str()]) {
        command.args(["-c", setting]);
    }
    command.args(["gc", "--quiet", "--no-prune"]);
    // The repack is not given this terminal, from which it could read.
    let output = command.output().context("cannot start the repack")?;
    for line in String::from_utf8_lossy(&output.stderr).lines() {
        warn(line);
    }
    Ok(shell_status(output.status))
}
