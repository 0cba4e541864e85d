//! The cache folder, and finding and adding entries in it. `docs/architecture.md` lists its files.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::Result;
use bytemuck::Zeroable;
use nix::fcntl::OFlag;

use super::bounds::Bounds;
use super::contents::{self, DiskUsage};
use super::in_use::InUse;
use super::key::Key;
use crate::config::CacheSettings;
use crate::git::repository::PackStamp;
use crate::host::var_tmp;
use crate::sys::clock::file_age;
use crate::sys::folder::Folder;

/// In `/var/tmp`, with an account's number after it.
pub(super) const DEFAULT_NAME: &str = "git-throttle-cache-";

pub struct Store<'a> {
    pub(super) folder: Folder,
    pub(super) settings: &'a CacheSettings,
}

impl<'a> Store<'a> {
    /// Where this account's entries go.
    pub fn path(settings: &CacheSettings) -> PathBuf {
        let uid = nix::unistd::geteuid();
        match &settings.dir {
            Some(dir) if settings.shared => dir.clone(),
            Some(dir) => dir.join(uid.to_string()),
            None => format!("{}/{DEFAULT_NAME}{uid}", var_tmp::PATH).into(),
        }
    }

    fn within(folder: Folder, settings: &'a CacheSettings) -> Result<Self> {
        Ok(Self { folder: if settings.shared { folder } else { folder.private()? }, settings })
    }

    pub fn open(settings: &'a CacheSettings) -> Result<Self> {
        Self::within(Folder::open_or_make(&Self::path(settings))?, settings)
    }

    pub fn open_existing(settings: &'a CacheSettings) -> Result<Option<Self>> {
        Folder::open(&Self::path(settings))?.map(|folder| Self::within(folder, settings)).transpose()
    }

    pub fn bounds(&self) -> Bounds<'_> {
        Bounds { folder: &self.folder, settings: self.settings }
    }

    pub fn usage(&self) -> io::Result<DiskUsage> {
        Ok(DiskUsage::of(&contents::list(&self.folder)?))
    }

    pub(super) fn unwritable(&self) -> String {
        format!("cannot write to {}", self.folder.path().display())
    }

    fn is_fresh(&self, file: &File) -> bool {
        let modified = file.metadata().and_then(|status| status.modified());
        modified.is_ok_and(|modified| file_age(modified) < self.settings.max_age)
    }

    /// The complete entry for `key`.
    pub(super) fn find(&self, key: &Key) -> Option<InUse<'_>> {
        let entry =
            InUse::open(&self.folder, &key.file("pack")).ok().filter(|entry| self.is_fresh(&entry.file))?;
        let mut packs = PackStamp::zeroed();
        let offset = entry.file.metadata().ok()?.len().checked_sub(size_of::<PackStamp>() as u64)?;
        entry.file.read_exact_at(bytemuck::bytes_of_mut(&mut packs), offset).ok()?;
        // Git copies stored objects without checking them, so a pack from a damaged repository can look whole. A repair
        // removes or rewrites the pack that was damaged.
        packs.holds().then_some(entry)
    }

    /// Makes sure that an entry which has let a reader down is not served again.
    pub(super) fn discard(&self, key: &Key, entry: &File) {
        self.folder.remove_if_same(&key.file("pack"), entry);
    }

    /// Whether the pack or the seed for `key` has lately found no room.
    pub(super) fn is_too_large(&self, key: &Key) -> bool {
        self.folder.file(&key.file("big"), OFlag::O_RDONLY).is_ok_and(|mark| self.is_fresh(&mark))
    }

    pub(super) fn note_too_large(&self, key: &Key) {
        let _ = self.folder.replace(&key.file("big"), &[], |_| Ok(()));
    }
}
