//! The cache folder, and finding and adding entries in it. `docs/cache.md` lists its files.
//!
//! Removing a file never disturbs those who have it open.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};
use fs2::FileExt;
use nix::fcntl::OFlag;

use super::bounds::Bounds;
use super::contents::{self, Usage};
use super::key::Key;
use crate::config::CacheSettings;
use crate::git::repository;
use crate::host::var_tmp;
use crate::sys::clock::file_age;
use crate::sys::folder::{BLOCK, Folder, on_disk};

/// In `/var/tmp`, with an account's number after it.
pub(super) const DEFAULT_NAME: &str = "git-throttle-cache-";

pub struct Store<'a> {
    pub(super) folder: Folder,
    pub(super) settings: &'a CacheSettings,
}

/// An entry in the making. It is locked for as long as its builder lives.
pub struct Part {
    pub name: String,
    pub file: File,
}

/// A name for something that is being made for `key`, which no other process has.
pub(super) fn part_name(key: &Key) -> String {
    key.file(&format!("{:x}-{:x}.part", std::process::id(), crate::sys::clock::Moment::now().0))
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

    pub fn usage(&self) -> io::Result<Usage> {
        Ok(Usage::of(&contents::list(&self.folder)?))
    }

    pub(super) fn unwritable(&self) -> String {
        format!("cannot write to {}", self.folder.path().display())
    }

    fn is_fresh(&self, modified: SystemTime) -> bool {
        file_age(modified) < self.settings.max_age
    }

    fn open_fresh(&self, name: &str) -> Option<(File, SystemTime)> {
        let file = self.folder.file(name, OFlag::O_RDONLY).ok()?;
        let modified = file.metadata().ok()?.modified().ok()?;
        self.is_fresh(modified).then_some((file, modified))
    }

    /// The complete entry for `key`.
    pub(super) fn find(&self, key: &Key) -> Option<File> {
        let (file, built) = self.open_fresh(&key.file("pack"))?;
        // Git copies stored objects without checking them, so a pack from a damaged repository can look whole. Any
        // repair changes the repository's packs.
        (repository::packs_changed() <= built).then_some(file)
    }

    /// Makes sure that an entry which has let a reader down is not served again.
    pub(super) fn discard(&self, key: &Key, entry: &File) {
        self.folder.remove_if_same(&key.file("pack"), entry);
    }

    /// Whether its pack has lately found no room.
    pub(super) fn is_too_large(&self, key: &Key) -> bool {
        self.open_fresh(&key.file("big")).is_some()
    }

    pub(super) fn note_too_large(&self, key: &Key) {
        let _ = self.folder.replace(&key.file("big"), &[], |_| Ok(()));
    }

    /// Counts a request, and returns whether there have been no more than `min_occurrences`.
    pub(super) fn is_too_rare(&self, key: &Key) -> io::Result<bool> {
        if self.settings.min_occurrences == 0 {
            return Ok(false);
        }
        let flags = OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_CREAT;
        let mut marks = self.folder.file(&key.file("seen"), flags)?;
        if !self.is_fresh(marks.metadata()?.modified()?) {
            marks.set_len(0)?;
        }
        let seen = marks.metadata()?.len();
        if seen >= self.settings.min_occurrences.into() {
            return Ok(false);
        }
        marks.write_all(b".")?;
        self.bounds().add(if seen == 0 { BLOCK } else { 0 }).map(|()| true)
    }

    pub(super) fn begin(&self, key: &Key) -> Result<Part> {
        let name = part_name(key);
        let flags = OFlag::O_RDWR | OFlag::O_APPEND | OFlag::O_CREAT | OFlag::O_EXCL;
        let file = self.folder.file(&name, flags).with_context(|| self.unwritable())?;
        file.lock_exclusive()?;
        Ok(Part { name, file })
    }

    /// Returns what the entry takes on disk, which is 0 if it was cleared while it was built. There is no fsync: an
    /// entry that a crash has torn fails its checksums.
    pub(super) fn publish(&self, key: &Key, part: &Part) -> u64 {
        let name = key.file("pack");
        let status = self.folder.rename(&part.name, &name).and_then(|()| self.folder.stat(&name));
        status.as_ref().map_or(0, on_disk)
    }
}
