//! The cache folder, and finding and adding entries in it. `docs/architecture.md` lists its files.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::fcntl::OFlag;

use super::accounts::Evicts;
use super::bounds::Bounds;
use super::contents::{self, DiskUsage, PATH_FILE};
use super::entry::Entry;
use super::flight::Flight;
use super::key::{Key, repository_prefix};
use crate::config::CacheSettings;
use crate::git::repository;
use crate::host::var_tmp;
use crate::sys::clock::file_age;
use crate::sys::folder::{BLOCK, Folder};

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

    pub(super) fn bounds(&self) -> Bounds<'_> {
        Bounds { folder: &self.folder, settings: self.settings }
    }

    pub fn usage(&self) -> io::Result<DiskUsage> {
        Ok(DiskUsage::of(&contents::list(&self.folder)?))
    }

    pub(super) fn unwritable(&self) -> String {
        format!("cannot write to {}", self.folder.path().display())
    }

    /// The entry for `key`, unless it has expired.
    pub(super) fn find(&self, key: &Key) -> Option<Entry<'_>> {
        let entry = Entry::open(&self.folder, &key.file("pack")).ok()?;
        let modified = entry.own.file.metadata().ok()?.modified().ok()?;
        (file_age(modified) < self.settings.max_age).then_some(entry)
    }

    /// Makes sure that an entry which has let a reader down is not served again.
    pub(super) fn discard(&self, key: &Key, entry: &Entry) {
        self.folder.remove_if_same(&key.file("pack"), &entry.own.file);
    }

    /// Notes that what is stored under the prefix of `owner` may have objects of the repository at `git_folder`.
    pub(super) fn note_path(&self, owner: &Path, git_folder: &Path) -> Result<()> {
        let second = if owner == git_folder { String::new() } else { repository_prefix(git_folder) };
        let name = repository_prefix(owner) + &second + PATH_FILE;
        if self.folder.stat(&name).is_err() {
            self.bounds().reserve(BLOCK, Evicts::Packs)?;
            self.folder.replace(&name, git_folder.as_os_str().as_encoded_bytes(), |_| Ok(()))?;
        }
        Ok(())
    }

    /// Notes that the seeds of the current repository's object store may have objects of `fork`, which is that repository.
    pub(super) fn note_paths_of_seeds(&self, fork: &Path) -> Result<()> {
        if let Some(object_store) = repository::object_store() {
            self.note_path(&object_store, &object_store)?;
            self.note_path(&object_store, fork)?;
        }
        Ok(())
    }

    /// Fails unless a pack could be stored here, and others could wait for it.
    pub fn rehearse(&self) -> Result<()> {
        let stem = format!("probe-{}", std::process::id());
        let part = format!("{stem}.part");
        let stored = self.folder.file(&part, OFlag::O_RDWR | OFlag::O_CREAT);
        self.folder.remove(&part);
        stored.with_context(|| self.unwritable())?;
        Flight::elect(&self.folder, &stem, "")
            .map(drop)
            .with_context(|| format!("cannot make a FIFO in {}", self.folder.path().display()))
    }

    /// Removes what has expired, and what is too much for the bounds.
    pub fn sweep(&self) -> io::Result<()> {
        self.bounds().sweep(0, Evicts::Anything)
    }
}
