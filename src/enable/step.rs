//! One change to the host, which can be shown, made and undone. Undoing one that was never made does no harm.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::host::accounts::Accounts;
use crate::host::sshd::SshdConfig;
use crate::sys::folder::make_public;

/// Where the administrator's tools are, whatever sudo has made of PATH.
const TOOLS: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// Adds `lines` to a file, or makes it of them.
    Add {
        file: PathBuf,
        lines: String,
        is_at_top: bool,
    },
    Group {
        name: String,
    },
    Member {
        account: String,
        group: String,
    },
    /// Owned by root and open to `group`. With `is_kept`, undoing only closes it.
    Folder {
        path: PathBuf,
        group: String,
        is_kept: bool,
    },
    Shell {
        account: String,
        from: PathBuf,
        to: PathBuf,
    },
}

pub fn tool(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", TOOLS).current_dir("/").stdin(Stdio::null());
    command
}

/// Returns what it printed.
pub fn run(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {name}"))?;
    ensure!(
        output.status.success(),
        "{name} failed: {}",
        String::from_utf8_lossy(output.stderr.trim_ascii())
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// A file's content; `None` if it is missing. Root does not follow a link that another account could have made.
pub fn read(file: &Path) -> Result<Option<Vec<u8>>> {
    let mut bytes = Vec::new();
    let opened = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(file);
    match opened.and_then(|mut file| file.read_to_end(&mut bytes)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(_) if file.is_symlink() => {
            anyhow::bail!("{} is a symlink; edit its target by hand", file.display())
        }
        read => read.map(|_| Some(bytes)).with_context(|| format!("cannot read {}", file.display())),
    }
}

/// Replaces a file in one step, with its owner and mode. sshd must accept its config first.
fn replace(file: &Path, content: &[u8], is_checked: bool) -> Result<()> {
    let folder = file.parent().context("no folder")?;
    make_public(folder)?;
    let mut fresh = tempfile::NamedTempFile::new_in(folder)?;
    fresh.write_all(content)?;
    let old = file.symlink_metadata().ok();
    fchown(&fresh, old.as_ref().map(MetadataExt::uid), old.as_ref().map(MetadataExt::gid))?;
    fresh.as_file().set_permissions(Permissions::from_mode(old.map_or(0o644, |old| old.mode() & 0o777)))?;
    fresh.as_file().sync_all()?;
    if is_checked && file == Path::new(SshdConfig::FILE) {
        run(tool("sshd").args(["-t", "-f"]).arg(fresh.path()))?;
    }
    fresh.persist(file)?;
    Ok(())
}

fn with_lines(before: &[u8], lines: &str, is_at_top: bool) -> Vec<u8> {
    let gap: &[u8] = if before.is_empty() || before.ends_with(b"\n") { b"" } else { b"\n" };
    if is_at_top { [lines.as_bytes(), before].concat() } else { [before, gap, lines.as_bytes()].concat() }
}

/// Takes `lines` out of a file that has been edited since. If they are no longer together, only those that name us go:
/// the others may now be what somebody's own lines stand under.
fn without_lines(content: &[u8], lines: &str) -> Vec<u8> {
    let (all, ours): (Vec<&[u8]>, Vec<&[u8]>) = (
        content.split_inclusive(|&byte| byte == b'\n').collect(),
        lines.as_bytes().split_inclusive(|&byte| byte == b'\n').collect(),
    );
    let opens_section = |line: &[u8]| {
        line.starts_with(b"[") || line.trim_ascii_start().to_ascii_lowercase().starts_with(b"match ")
    };
    let is_blank = |line: &&&[u8]| matches!(line.trim_ascii().first(), None | Some(b'#' | b';'));
    if let Some(start) = all.windows(ours.len()).position(|window| window == ours) {
        let rest = &all[start + ours.len()..];
        let is_relied_on = ours.iter().any(|line| opens_section(line))
            && rest.iter().find(|line| !is_blank(line)).is_some_and(|line| !opens_section(line));
        if !is_relied_on {
            return [&all[..start], rest].concat().concat();
        }
    }
    let squeezed =
        |line: &[u8]| line.iter().filter(|byte| !byte.is_ascii_whitespace()).copied().collect::<Vec<u8>>();
    let names_us = |line: &&&[u8]| String::from_utf8_lossy(line).contains("git-throttle");
    let ours: Vec<Vec<u8>> = ours.iter().filter(names_us).map(|line| squeezed(line)).collect();
    all.into_iter().filter(|line| !ours.contains(&squeezed(line))).collect::<Vec<_>>().concat()
}

impl Step {
    pub fn describe(&self) -> String {
        match self {
            Self::Add { file, lines, is_at_top } => {
                let place = if !file.exists() {
                    "Make"
                } else if *is_at_top {
                    "At the top of"
                } else {
                    "At the end of"
                };
                format!(
                    "{place} {}:{}",
                    file.display(),
                    lines.lines().map(|line| format!("\n    + {line}")).collect::<String>()
                )
            }
            Self::Group { name } => format!("Make the group {name}"),
            Self::Member { account, group } => format!("Add {account} to the group {group}"),
            Self::Folder { path, group, .. } => {
                format!("Make {}, for root and the group {group}", path.display())
            }
            Self::Shell { account, from, to } => {
                format!("Change the shell of {account} from {} to {}", from.display(), to.display())
            }
        }
    }

    pub fn describe_undone(&self) -> String {
        match self {
            Self::Add { file, .. } => format!("Took our lines out of {}", file.display()),
            Self::Group { name } => format!("Removed the group {name}"),
            Self::Member { account, group } => format!("Took {account} out of the group {group}"),
            Self::Folder { path, .. } => format!(
                "{} {}",
                if path.exists() { "Kept, for root alone:" } else { "Removed" },
                path.display()
            ),
            Self::Shell { account, from, .. } => {
                format!("Changed the shell of {account} back to {}", from.display())
            }
        }
    }

    /// What must be kept to undo it: its file's content, if there is one.
    pub fn before(&self) -> Result<Option<Vec<u8>>> {
        if let Self::Add { file, .. } = self { read(file) } else { Ok(None) }
    }

    pub fn make(&self, before: Option<&[u8]>) -> Result<()> {
        match self {
            Self::Add { file, lines, is_at_top } => {
                replace(file, &with_lines(before.unwrap_or_default(), lines, *is_at_top), true)
                    .with_context(|| format!("cannot change {}", file.display()))
            }
            Self::Group { name } => run(tool("groupadd").args(["--system", name])).map(drop),
            Self::Member { account, group } => run(tool("gpasswd").args(["-a", account, group])).map(drop),
            Self::Folder { path, group, .. } => {
                run(tool("install").args(["-d", "-m2770", "-oroot", "-g", group]).arg(path)).map(drop)
            }
            Self::Shell { account, to, .. } => {
                run(tool("usermod").arg("--shell").arg(to).arg(account)).map(drop)
            }
        }
    }

    pub fn undo(&self, before: Option<&[u8]>) -> Result<()> {
        match self {
            Self::Add { file, lines, is_at_top } => {
                let Some(now) = read(file)? else { return Ok(()) };
                let is_untouched = now == with_lines(before.unwrap_or_default(), lines, *is_at_top);
                let restored = if is_untouched {
                    before.unwrap_or_default().to_vec()
                } else {
                    without_lines(&now, lines)
                };
                match () {
                    () if before.is_none() && restored.is_empty() => Ok(fs::remove_file(file)?),
                    () if restored == now || before == Some(&now) => Ok(()),
                    () => replace(file, &restored, false),
                }
            }
            Self::Group { name } if group_members(name).is_some() => {
                run(tool("groupdel").arg(name)).map(drop)
            }
            Self::Member { account, group }
                if group_members(group).is_some_and(|members| members.contains(account)) =>
            {
                run(tool("gpasswd").args(["-d", account, group])).map(drop)
            }
            Self::Folder { path, is_kept, .. } if path.is_dir() => match fs::remove_dir(path) {
                Err(_) if *is_kept => run(tool("chown").args(["-hR", "root:0"]).arg(path)).map(drop),
                Err(_) => Ok(fs::remove_dir_all(path)?),
                Ok(()) => Ok(()),
            },
            Self::Shell { account, from, to }
                if Accounts::read().iter().any(|found| (found.name, found.shell) == (account, to)) =>
            {
                run(tool("usermod").arg("--shell").arg(from).arg(account)).map(drop)
            }
            _ => Ok(()),
        }
    }
}

/// `None` if there is no such group.
pub fn group_members(name: &str) -> Option<Vec<String>> {
    let line = run(tool("getent").args(["group", name])).ok()?;
    Some(line.trim_end().rsplit(':').next()?.split(',').map(str::to_owned).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_lines_leave_a_file_that_has_been_edited() {
        let ours = "# git-throttle\nMatch User git\n  SetEnv PATH=/git-throttle\n";
        let left = |text: String| String::from_utf8(without_lines(text.as_bytes(), ours)).unwrap();
        assert_eq!(left(format!("Port 1\n{ours}# note\nMatch User b\n")), "Port 1\n# note\nMatch User b\n");
        assert_eq!(left(format!("{ours}  PermitTTY no\n")), "Match User git\n  PermitTTY no\n");
        assert_eq!(
            left("Match User git\nSetEnv  PATH = /git-throttle\nA b\n".into()),
            "Match User git\nA b\n"
        );
    }
}
