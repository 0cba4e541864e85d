//! Running git for its answer.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Runs git in `folder`, and returns what it printed.
pub fn git(program: &Path, folder: &Path, arguments: &[&str]) -> Result<String> {
    let output =
        Command::new(program).current_dir(folder).args(arguments).output().context("cannot run git")?;
    ensure!(
        output.status.success(),
        "git {} failed: {}",
        arguments[0],
        output.stderr.trim_ascii().escape_ascii()
    );
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
}
