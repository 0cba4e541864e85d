//! Running git for its answer.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::sys::fd;

/// From git 3.0 on, git does not take a bare repository from the current folder unless it is told to.
pub const ALLOW_BARE: [&str; 2] = ["-c", "safe.bareRepository=all"];

/// Runs git in `folder`, and returns what it printed.
pub fn git(program: &Path, folder: &Path, arguments: &[&str]) -> Result<String> {
    git_with_input(program, folder, arguments, "")
}

pub fn git_with_input(program: &Path, folder: &Path, arguments: &[&str], input: &str) -> Result<String> {
    let mut command = Command::new(program);
    command.current_dir(folder).args(ALLOW_BARE).args(arguments).stdin(fd::file_with(input.as_bytes())?);
    let output = command.output().context("cannot run git")?;
    ensure!(
        output.status.success(),
        "git {} failed: {}",
        arguments[0],
        output.stderr.trim_ascii().escape_ascii()
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
}
