//! Running the administrator's tools, and running a program as another account.

use std::ffi::OsStr;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::sys::process::in_own_session;

/// Where they are, whatever sudo has made of PATH.
const TOOLS: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn tool(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", TOOLS).current_dir("/").stdin(Stdio::null());
    command
}

/// `program`, with the groups and the home of `account`. It has a session of its own, since a process that shared root's
/// terminal could type into it.
pub fn run_as(account: &str, program: impl AsRef<OsStr>) -> Command {
    let mut command = tool("runuser");
    command.args(["-u", account, "--"]).arg(program);
    in_own_session(&mut command);
    command
}

/// Returns what it printed.
pub fn output_of(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {name}"))?;
    ensure!(
        output.status.success(),
        "{name} failed: {}",
        String::from_utf8_lossy(output.stderr.trim_ascii())
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
