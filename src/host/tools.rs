//! Running the administrator's tools, and running a program as another account.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Gid, Pid, Uid};

use super::inspect;
use crate::sys::fd;
use crate::sys::process::{in_own_session, in_place_of, pidfd};

/// How long a program that another account has chosen may run.
const PATIENCE: Duration = Duration::from_secs(30);
const MOST_OUTPUT: u64 = 1 << 20;

/// Where the tools are, whatever sudo has made of PATH.
const TOOLS: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn tool(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", TOOLS).current_dir("/").stdin(Stdio::null());
    command
}

/// Fails if one of the `programs` is not where the tools are.
pub fn ensure_installed<'a>(programs: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let is_missing = |name: &&str| !TOOLS.split(':').any(|folder| Path::new(folder).join(name).exists());
    let missing: BTreeSet<&str> = programs.into_iter().filter(is_missing).collect();
    ensure!(
        missing.is_empty(),
        "nothing was changed, since this needs {}; {}",
        Vec::from_iter(missing.clone()).join(", "),
        if missing.contains("semodule") {
            "install policycoreutils"
        } else {
            "on Alpine, run `apk add shadow runuser`"
        }
    );
    Ok(())
}

/// `program`, with the groups and the home of `account`. It has a session of its own, since a process that shared root's
/// terminal could type into it.
pub fn run_as(account: &str, program: impl AsRef<OsStr>) -> Command {
    let mut command = tool("runuser");
    command.args(["-u", account, "--"]).arg(program);
    in_own_session(&mut command);
    command
}

/// For root: `program` as the process `pid` of the account `uid` would start it, with its groups, its environment and
/// the mounts of its sandbox.
pub fn run_like(pid: u32, uid: u32, program: impl AsRef<OsStr>) -> Result<Command> {
    let process = inspect::process(pid).with_context(|| format!("process {pid} has ended"))?;
    let (mounts, status) = (process.open_relative("ns/mnt")?, process.status()?);
    ensure!(status.ruid == uid, "process {pid} has ended");
    let groups = status.groups.iter().map(|&group| Gid::from_raw(group)).collect();
    let mut command = Command::new(program);
    command.env_clear().env("PATH", TOOLS).stdin(Stdio::null());
    command.envs(process.environ().unwrap_or_default());
    in_own_session(&mut command);
    in_place_of(&mut command, mounts, Uid::from_raw(uid), Gid::from_raw(status.rgid), groups);
    Ok(command)
}

/// What a command in a session of its own has written to stdout and to stderr. It is ended if it takes too long.
pub fn streams_of(command: &mut Command) -> Result<[String; 2]> {
    let [stdout, stderr] = [tempfile::tempfile()?, tempfile::tempfile()?];
    let name = command.get_program().display().to_string();
    let spawned = command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).spawn();
    let mut child = spawned.with_context(|| format!("cannot run {name}"))?;
    if pidfd(child.id()).is_ok_and(|ended| !fd::readable(ended.as_fd(), PATIENCE)) {
        killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL)?;
    }
    child.wait()?;
    let text = |mut file: File| {
        let mut bytes = Vec::new();
        file.rewind()?;
        file.take(MOST_OUTPUT).read_to_end(&mut bytes)?;
        anyhow::Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    Ok([text(stdout)?, text(stderr)?])
}

/// Runs `command`, and returns what it printed to stdout.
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
