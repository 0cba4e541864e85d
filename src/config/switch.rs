//! The mode that `git-throttle mode` has set. It is one word in a file, and wins over every config file.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::general::Mode;
use crate::sys::folder::Folder;

/// Root's switch is here, where every account reads it whatever its config and whatever has become of its pool.
pub const HOSTS_FOLDER: &str = "/etc/git-throttle";
const NAME: &str = "mode";
/// `systemd-tmpfiles` spares a sticky file when it clears old ones out of `/var/tmp`.
const PERMISSIONS: u32 = 0o1644;

#[derive(Clone, Debug, PartialEq)]
pub struct Switch {
    pub mode: Mode,
    pub file: PathBuf,
}

impl Switch {
    /// `None` if `folder` has none, or if a stranger could have prepared that folder.
    pub fn read(folder: &Path) -> Option<Self> {
        let file = folder.join(NAME);
        // Every request looks, and most often there is no such file.
        file.symlink_metadata().ok()?;
        let word = Folder::open(folder).ok()??.read(NAME);
        Some(Self { mode: str::from_utf8(&word).ok()?.trim().parse().ok()?, file })
    }

    pub fn write(folder: &Folder, mode: Mode) -> Result<()> {
        let line = format!("{}\n", <&str>::from(mode));
        let written = folder.replace(NAME, line.as_bytes(), |file| {
            file.set_permissions(Permissions::from_mode(PERMISSIONS))?;
            file.sync_all()
        });
        written
            .and_then(|()| folder.sync())
            .with_context(|| format!("cannot write to {}", folder.path().display()))
    }

    pub fn remove(folder: &Path) {
        if let Ok(Some(folder)) = Folder::open(folder) {
            folder.remove(NAME);
        }
    }
}
