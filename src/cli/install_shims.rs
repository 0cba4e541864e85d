//! `install-shims`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::git::executable::RealGit;
use crate::setup::Setup;
use crate::shim::folder;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder to make
    dir: PathBuf,
    /// Where the links lead, if not to this executable; for packaging
    #[arg(long, value_name = "PATH")]
    target: Option<PathBuf>,
    /// Remove the shims from DIR, and nothing else
    #[arg(long, conflicts_with = "target")]
    remove: bool,
}

pub fn run(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    if arguments.remove {
        return folder::remove(&arguments.dir);
    }
    let target = arguments
        .target
        .as_ref()
        .map_or_else(std::env::current_exe, |target| {
            // A relative link would lead from DIR, not from here.
            let is_from_here = target.exists() && !arguments.dir.join(target).exists();
            if is_from_here { std::path::absolute(target) } else { Ok(target.clone()) }
        })
        .context("cannot find this executable")?;
    let git = RealGit::trusted(RealGit::on_path()).or_else(|| super::common::real_git(setup));
    let count = folder::install(&arguments.dir, &target, git.as_ref())?;
    Ok(writeln!(out, "{count} shims are in {}", arguments.dir.display())?)
}
