//! One change to the host, which can be shown, made and undone. Undoing one that was never made does no harm.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};

use super::confinement;
use super::file::EditableFile;
use crate::host::accounts::Accounts;
use crate::host::servers::ini_value;
use crate::host::sshd::{SshdConfig, SshdSettings};
use crate::host::tools::{output_of, tool};
use crate::host::{selinux, systemd};
use crate::sys::folder::Folder;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// Adds `lines` to a file, which is made if it is missing.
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
    /// A folder that root owns and that is open to `group`. With `is_kept`, undoing the step keeps its content, for
    /// root alone.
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
    /// A module of SELinux's policy, whose `rules` are in CIL.
    Module {
        name: String,
        rules: String,
    },
    /// Gives a folder our SELinux type, with all that is in it.
    Label {
        path: PathBuf,
    },
}

fn with_lines(before: &[u8], lines: &str, is_at_top: bool) -> Vec<u8> {
    let gap: &[u8] = if before.is_empty() || before.ends_with(b"\n") { b"" } else { b"\n" };
    if is_at_top { [lines.as_bytes(), before].concat() } else { [before, gap, lines.as_bytes()].concat() }
}

fn squeezed(line: &[u8]) -> Vec<u8> {
    line.iter().filter(|byte| !byte.is_ascii_whitespace()).copied().collect()
}

fn split_lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').collect()
}

/// Whether `line` begins a section of an ini file, or a `Match` block of sshd's.
fn opens_section(line: &[u8]) -> bool {
    line.starts_with(b"[") || line.trim_ascii_start().to_ascii_lowercase().starts_with(b"match ")
}

fn is_blank_or_comment(line: &[u8]) -> bool {
    matches!(line.trim_ascii().first(), None | Some(b'#' | b';'))
}

/// Takes our `lines` out of the `content` of a file that has been edited since we added them. `before` is the file as it
/// was without them.
///
/// Where they are still together they all go, but for one that opens a section in which somebody's own lines now stand.
/// Otherwise only the lines that name git-throttle go.
fn without_lines(content: &[u8], lines: &str, before: &[u8]) -> Vec<u8> {
    let all = split_lines(content);
    let ours = split_lines(lines.as_bytes());
    // A program that merges our section with an earlier one of its name drops the setting that ours overrides.
    let was_merged = ours.iter().find(|line| line.starts_with(b"[")).is_some_and(|opener| {
        let count = |lines: &[&[u8]]| lines.iter().filter(|line| squeezed(line) == squeezed(opener)).count();
        count(&all) <= count(&split_lines(before))
    });
    if !was_merged && let Some(start) = all.windows(ours.len()).position(|window| window == ours) {
        let rest = &all[start + ours.len()..];
        let is_relied_on =
            rest.iter().find(|line| !is_blank_or_comment(line)).is_some_and(|line| !opens_section(line));
        let openers: Vec<&[u8]> =
            ours.into_iter().filter(|line| is_relied_on && opens_section(line)).collect();
        return [&all[..start], &openers, rest].concat().concat();
    }
    let replacement = |line: &str| if was_merged { displaced_by(line, lines, before) } else { String::new() };
    let naming_us = lines.lines().filter(|line| line.contains("git-throttle"));
    let replacements: HashMap<Vec<u8>, String> =
        naming_us.map(|line| (squeezed(line.as_bytes()), replacement(line))).collect();
    let restored = all.iter().map(|&line| replacements.get(&squeezed(line)).map_or(line, String::as_bytes));
    restored.collect::<Vec<_>>().concat()
}

/// The setting in the ini file `before` that `line`, one of our `lines`, has overridden; empty if there is none. Gitea
/// drops an overridden setting when it rewrites its file.
fn displaced_by(line: &str, lines: &str, before: &[u8]) -> String {
    let section = lines.lines().find_map(|line| line.strip_prefix('[')?.strip_suffix(']'));
    let (Some(section), Some((key, _))) = (section, line.split_once(" = ")) else { return String::new() };
    let before = String::from_utf8_lossy(before);
    ini_value(&before, section, key).map(|value| format!("{key} = {value}\n")).unwrap_or_default()
}

fn as_added(lines: &str) -> String {
    lines.lines().map(|line| format!("\n    + {line}")).collect()
}

impl Step {
    /// Whether this step adds to the file `path`, or to one in that folder.
    pub fn is_under(&self, path: &str) -> bool {
        matches!(self, Self::Add { file, .. } if file.starts_with(path))
    }

    /// The programs that make and undo it.
    pub fn tools(&self) -> &'static [&'static str] {
        match self {
            Self::Add { .. } | Self::Folder { .. } | Self::Label { .. } => &[],
            Self::Module { .. } => &["semodule"],
            Self::Group { .. } => &["groupadd", "groupdel"],
            Self::Member { .. } => &["gpasswd"],
            Self::Shell { .. } => &["usermod"],
        }
    }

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
                format!("{place} {}:{}", file.display(), as_added(lines))
            }
            Self::Group { name } => format!("Make the group {name}"),
            Self::Member { account, group } => format!("Add {account} to the group {group}"),
            Self::Folder { path, group, .. } => {
                format!("Make {}, for root and the group {group}", path.display())
            }
            Self::Shell { account, from, to } => {
                format!("Change the shell of {account} from {} to {}", from.display(), to.display())
            }
            Self::Module { name, rules } => format!("Install the SELinux module {name}:{}", as_added(rules)),
            Self::Label { path } => format!("Label {} as {}", path.display(), confinement::LABEL),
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
            Self::Module { name, .. } => format!("Removed the SELinux module {name}"),
            Self::Label { path } => format!("Took our label off {}", path.display()),
        }
    }

    /// Makes the change. First it gives `note` what is needed to undo the change, which is the content of its file.
    pub fn make(&self, note: impl FnOnce(Option<Vec<u8>>) -> Result<()>) -> Result<()> {
        let Self::Add { file: path, lines, is_at_top } = self else {
            note(None)?;
            return self.change_the_system();
        };
        let file = EditableFile::open(path)?;
        note(file.content.clone())?;
        let check = |fresh: &Path| {
            if path == SshdConfig::file_to_edit() {
                SshdSettings::ask_of(fresh, "root")?;
            }
            Ok(())
        };
        let content = with_lines(file.content.as_deref().unwrap_or_default(), lines, *is_at_top);
        file.replace(&content, 0o644, check).with_context(|| format!("cannot change {}", path.display()))
    }

    fn change_the_system(&self) -> Result<()> {
        match self {
            Self::Add { .. } => Ok(()),
            Self::Group { name } => output_of(tool("groupadd").args(["--system", name])).map(drop),
            Self::Member { account, group } => {
                output_of(tool("gpasswd").args(["-a", account, group])).map(drop)
            }
            Self::Folder { path, group, .. } => open_to_group(path, group),
            Self::Shell { account, to, .. } => {
                output_of(tool("usermod").arg("--shell").arg(to).arg(account)).map(drop)
            }
            Self::Module { name, rules } => confinement::install(name, rules),
            Self::Label { path } => label(path, confinement::LABEL),
        }
    }

    /// Returns what the step's file held until now, if it has one.
    pub fn undo(&self, before: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
        let Self::Add { file: path, lines, is_at_top } = self else {
            return self.restore_the_system().map(|()| None);
        };
        if path.symlink_metadata().is_err() {
            return Ok(None);
        }
        let file = EditableFile::open(path)?;
        let Some(now) = file.content.as_deref() else { return Ok(None) };
        let is_untouched = now == with_lines(before.unwrap_or_default(), lines, *is_at_top);
        let restored = if is_untouched {
            before.unwrap_or_default().to_vec()
        } else {
            without_lines(now, lines, before.unwrap_or_default())
        };
        if before.is_none() && restored.is_empty() {
            file.remove()?;
            if self.is_under(systemd::FOLDER)
                && let Some(drop_ins) = path.parent()
            {
                // This fails, as it should, if the unit has other drop-ins.
                let _ = fs::remove_dir(drop_ins);
            }
        } else if restored != now && before != Some(now) {
            file.replace(&restored, 0o644, |_| Ok(()))?;
        }
        Ok(file.content)
    }

    /// Takes back an [`Step::undo`] that has returned `content`.
    pub fn redo(&self, content: Option<&[u8]>) -> Result<()> {
        match (self, content) {
            (Self::Add { file, .. }, Some(content)) => {
                EditableFile::open(file)?.replace(content, 0o644, |_| Ok(()))
            }
            _ => self.change_the_system(),
        }
    }

    fn restore_the_system(&self) -> Result<()> {
        match self {
            Self::Group { name } if group_members(name).is_some() => {
                output_of(tool("groupdel").arg(name)).map(drop)
            }
            Self::Member { account, group }
                if group_members(group).is_some_and(|members| members.contains(account)) =>
            {
                output_of(tool("gpasswd").args(["-d", account, group])).map(drop)
            }
            Self::Folder { path, is_kept, .. } if path.is_dir() => match fs::remove_dir(path) {
                Err(_) if *is_kept => reserve_for_root(path).map(drop),
                Err(_) => Ok(fs::remove_dir_all(path)?),
                Ok(()) => Ok(()),
            },
            Self::Shell { account, from, to }
                if Accounts::read().iter().any(|found| found.name == account && found.shell == to) =>
            {
                output_of(tool("usermod").arg("--shell").arg(from).arg(account)).map(drop)
            }
            Self::Module { name, .. } => confinement::remove(name),
            Self::Label { path } => label(path, &selinux::of_file(path.parent().unwrap_or(path))?),
            _ => Ok(()),
        }
    }
}

fn label(path: &Path, context: &str) -> Result<()> {
    let Some(folder) = Folder::open(path)? else { return Ok(()) };
    let labelled = folder.set_attribute_throughout(selinux::ATTRIBUTE, context.as_bytes());
    labelled.with_context(|| format!("cannot label {}", path.display()))
}

/// Makes `path` root's alone, and returns it with its own descriptor.
fn reserve_for_root(path: &Path) -> Result<(Folder, fs::File)> {
    let folder = Folder::open_or_make(path)?;
    let handle = folder.file(".", OFlag::O_DIRECTORY)?;
    fchown(&handle, Some(0), Some(0))?;
    handle.set_permissions(Permissions::from_mode(0o700))?;
    Ok((folder, handle))
}

/// Files that an earlier group has left in the folder are given to `group` too. The folder is root's alone meanwhile, so
/// that nobody can swap them.
fn open_to_group(path: &Path, group: &str) -> Result<()> {
    let line = output_of(tool("getent").args(["group", group]))?;
    let gid: u32 =
        line.split(':').nth(2).and_then(|gid| gid.parse().ok()).context("the group has no number")?;
    let (folder, handle) = reserve_for_root(path)?;
    for file in folder.names()?.iter().filter_map(|name| folder.file(name, OFlag::O_RDONLY).ok()) {
        if file.metadata().is_ok_and(|status| status.is_file() && status.nlink() == 1) {
            fchown(&file, None, Some(gid))?;
        }
    }
    fchown(&handle, None, Some(gid))?;
    Ok(handle.set_permissions(Permissions::from_mode(0o2770))?)
}

/// `None` if there is no such group.
pub fn group_members(name: &str) -> Option<Vec<String>> {
    let line = output_of(tool("getent").args(["group", name])).ok()?;
    Some(line.trim_end().rsplit(':').next()?.split(',').map(str::to_owned).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_lines_leave_a_file_that_has_been_edited() {
        let ours = "# git-throttle\nMatch User git\n  SetEnv PATH=/git-throttle\n";
        let left = |text: String| String::from_utf8(without_lines(text.as_bytes(), ours, b"")).unwrap();
        assert_eq!(left(format!("Port 1\n{ours}# note\nMatch User b\n")), "Port 1\n# note\nMatch User b\n");
        assert_eq!(left(format!("{ours}  PermitTTY no\n")), "Match User git\n  PermitTTY no\n");
        assert_eq!(
            left("Match User git\nSetEnv  PATH = /git-throttle\nA b\n".into()),
            "Match User git\nA b\n"
        );
    }

    #[test]
    fn where_others_rely_on_our_section_only_its_first_line_stays_and_our_other_changes_are_left_alone() {
        let left =
            |text: &str, ours: &str| String::from_utf8(without_lines(text.as_bytes(), ours, b"")).unwrap();
        let cache = "# git-throttle\n[cache]\nenabled = true\ndir = '/git-throttle'\n";
        assert_eq!(left(&format!("{cache}max_size = 1\n"), cache), "[cache]\nmax_size = 1\n");
        let (top, block) = ("# git-throttle\nMaxStartups 500\n", "# git-throttle\nMatch User git\n");
        assert_eq!(left(&format!("{top}{block}  A b\n"), block), format!("{top}Match User git\n  A b\n"));
    }

    #[test]
    fn a_setting_that_ours_has_displaced_comes_back_after_gitea_has_rewritten_its_file() {
        let (before, ours) =
            ("[git]\nPATH = /opt/git\n", "; git-throttle\n[git]\nPATH = /git-throttle/git\n");
        let left =
            |text: &str| String::from_utf8(without_lines(text.as_bytes(), ours, before.as_bytes())).unwrap();
        assert_eq!(
            left("; git-throttle\n[git]\nPATH = /git-throttle/git\n[a]\n"),
            "[git]\nPATH = /opt/git\n[a]\n"
        );
        assert_eq!(left("[git]\nPATH   = /git-throttle/git\nB = 1\n"), "[git]\nPATH = /opt/git\nB = 1\n");
        assert_eq!(left(&format!("[git]\nPATH = /new/git\n{ours}")), "[git]\nPATH = /new/git\n");
        assert_eq!(left(&format!("{before}{ours}[a]\n")), "[git]\nPATH = /opt/git\n[a]\n");
    }
}
