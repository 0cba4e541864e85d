//! The files that hold the operator's standing orders: the blocks and the pauses.
//!
//! Clients read the copy in the state folder, which every sandbox and account of the pool can reach. A second copy beside
//! the history outlasts a reboot, and logind's clean-up of shared memory.

pub mod blocks;
pub mod pauses;

use std::fs::{File, Permissions};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::fcntl::OFlag;

use crate::host::var_tmp;
use crate::setup::{SYSTEM_HISTORY, SYSTEM_STATE_DIR, Setup};
use crate::sys::folder::Folder;
use crate::sys::lock::flock_within;

const LOCK: &str = "blocks.lock";
/// `systemd-tmpfiles` spares a sticky file when it clears old ones out of `/var/tmp`.
const KEPT_MODE: u32 = 0o1660;

/// One of the files.
pub struct Order {
    pub name: &'static str,
    pub is_sound: fn(&[u8]) -> bool,
}

#[derive(Clone, Copy)]
pub struct Orders<'a> {
    pub setup: &'a Setup,
    /// `None` if the state folder has not been made.
    pub state: Option<&'a Folder>,
}

fn read(folder: &Folder, order: &Order) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    folder.file(order.name, OFlag::O_RDONLY).and_then(|mut file| file.read_to_end(&mut bytes)).ok()?;
    (order.is_sound)(&bytes).then_some(bytes)
}

fn lock(folder: &Folder, patience: Duration) -> Result<File> {
    let file =
        folder.shared_file(LOCK).with_context(|| format!("cannot write to {}", folder.path().display()))?;
    ensure!(flock_within(&file, patience)?, "another command is changing the blocks or the pauses");
    Ok(file)
}

impl Orders<'_> {
    pub fn disk(&self) -> Option<Folder> {
        Folder::open(&self.setup.history().path).ok()?
    }

    fn in_state(&self, order: &Order) -> Option<Vec<u8>> {
        read(self.state?, order)
    }

    pub fn read(&self, order: &Order) -> Option<Vec<u8>> {
        self.in_state(order).or_else(|| read(&self.disk()?, order))
    }

    /// Replaces the file by what `change` makes of it. The inner error is why the copy on disk could not be written.
    pub fn change(&self, order: &Order, change: impl FnOnce(&[u8]) -> Result<Vec<u8>>) -> Result<Result<()>> {
        let disk = self.disk();
        let _lock =
            self.state.or(disk.as_ref()).map(|folder| lock(folder, Duration::from_secs(5))).transpose()?;
        let content = change(&self.read(order).unwrap_or_default())?;
        let Some(state) = self.state else {
            return disk.map_or(Ok(()), |_| self.keep(order, &content)).map(Ok);
        };
        state.replace(order.name, &content, |_| Ok(()))?;
        Ok(self.keep(order, &content))
    }

    /// Makes the two copies agree, as after a reboot, an upgrade or a change of `history.dir`.
    pub fn reconcile(&self, order: &Order) -> Result<()> {
        let Some(state) = self.state else { return Ok(()) };
        let on_disk = || read(&self.disk()?, order);
        if self.in_state(order) == on_disk() {
            return Ok(());
        }
        let _lock = lock(state, Duration::from_millis(500))?;
        match (self.in_state(order), on_disk()) {
            (Some(content), kept) if kept.as_ref() != Some(&content) => self.keep(order, &content),
            (None, Some(kept)) => Ok(state.replace(order.name, &kept, |_| Ok(()))?),
            _ => Ok(()),
        }
    }

    fn keep(&self, order: &Order, content: &[u8]) -> Result<()> {
        let folder = self.make_disk()?;
        let prepare =
            |file: &File| file.set_permissions(Permissions::from_mode(KEPT_MODE)).and(file.sync_all());
        let kept = folder.replace(order.name, content, prepare).and_then(|()| folder.sync());
        kept.with_context(|| format!("cannot write to {}", folder.path().display()))
    }

    /// The group of a pool that several accounts share.
    fn group(&self) -> Option<u32> {
        self.state?.metadata().ok().filter(|status| status.mode() & 0o020 != 0).map(|status| status.gid())
    }

    pub fn make_disk(&self) -> Result<Folder> {
        let is_missing = self.setup.state_dir == Path::new(SYSTEM_STATE_DIR)
            && self.setup.config.general.history.dir.is_none()
            && !Path::new(SYSTEM_HISTORY).exists();
        if let Some(group) = self.group()
            && is_missing
            && nix::unistd::geteuid().is_root()
        {
            let folder = Folder::open_or_make(Path::new(SYSTEM_HISTORY))?.file(".", OFlag::O_DIRECTORY)?;
            fchown(&folder, None, Some(group))?;
            folder.set_permissions(Permissions::from_mode(0o2770))?;
        }
        Folder::open_or_make(&self.setup.history().path)
    }

    /// Fails if some of the pool's clients could not read the copy on disk.
    pub fn ensure_disk_is_seen(&self) -> Result<()> {
        let path = self.setup.history().path;
        let advice = "set history.dir to a folder outside /var/tmp that all of them can write";
        if self.group().is_some() && path.metadata()?.mode() & 0o050 != 0o050 {
            bail!("the pool's other accounts cannot read {}; {advice}", path.display());
        }
        if path.starts_with(var_tmp::PATH) && var_tmp::is_hidden_from_own_account() {
            bail!("a service of this account has PrivateTmp, and cannot see {}; {advice}", path.display());
        }
        Ok(())
    }
}
