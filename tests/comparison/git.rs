//! Plain git, with none of this machine's config, for preparing and checking.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub fn command(repository: &Path, line: &str) -> Command {
    let mut git = Command::new("git");
    git.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    git.env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_DIR", repository);
    git.args(["-c", "core.fsync=none"]).args(line.split(' '));
    git
}

pub fn output(git: &mut Command) -> Result<Vec<u8>> {
    let output = git.output().context("cannot run git")?;
    ensure!(output.status.success(), "{git:?} failed: {}", output.stderr.trim_ascii().escape_ascii());
    Ok(output.stdout)
}

/// The lines that git prints.
pub fn run(repository: &Path, line: &str) -> Result<Vec<String>> {
    lines(&mut command(repository, line))
}

pub fn run_with_input(repository: &Path, line: &str, input: File) -> Result<Vec<String>> {
    lines(command(repository, line).stdin(input))
}

fn lines(git: &mut Command) -> Result<Vec<String>> {
    Ok(String::from_utf8(output(git)?)?.lines().map(String::from).collect())
}
