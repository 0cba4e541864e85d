//! One seed on disk: a pack with its index, in an object folder of its own.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use serde::{Deserialize, Serialize};

use crate::cache::in_use::InUse;
use crate::config::CacheSettings;
use crate::git::pack_file::{self, Hash};
use crate::sys::clock::file_age;
use crate::sys::fd;
use crate::sys::folder::Folder;

pub const ENDING: &str = "seed";
pub const MANIFEST: &str = "manifest.json";
/// A file with no data. Its length counts the milliseconds of CPU time that packs have spent on what the seed lacked.
pub const MISSED: &str = "missed";
pub const VERSION: u32 = 2;

pub type Index = pack_file::Index<Mmap>;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    /// The CRC-32 of each file in `pack/`.
    pub checksums: BTreeMap<String, u32>,
    pub objects: u64,
    pub cost: BuildCost,
    /// The largest pack of the object store when the seed was made. After a full repack, git's own packs may be much
    /// smaller.
    pub stored_as: Option<String>,
    pub history: Option<Reach>,
}

/// In milliseconds of CPU time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BuildCost {
    pub to_make: u64,
    /// The cost of the seed's earliest ancestor, which had no parent to copy from.
    pub from_scratch: u64,
}

/// What a seed with a whole history has: all that `tips` lead to, and nothing else.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Reach {
    pub tips: Vec<String>,
    /// How many of the main branch's newest commits the seed leaves out, and how many of its request's objects in all.
    pub margin: u32,
    pub left_out: u64,
    /// The prefix of the repository that the seed was made from.
    pub maker: String,
}

pub struct Seed {
    pub name: String,
    /// It stays this seed's, even if another takes the slot.
    pub folder: Folder,
    pub manifest: Manifest,
}

pub fn made_at(path: &Path) -> Option<SystemTime> {
    path.join(MANIFEST).symlink_metadata().ok()?.modified().ok()
}

pub fn last_used(path: &Path) -> Option<SystemTime> {
    path.metadata().ok()?.modified().ok()
}

pub fn is_fresh(path: &Path, settings: &CacheSettings) -> bool {
    made_at(path).zip(settings.seed_max_age).is_some_and(|(made, most)| file_age(made) < most)
}

/// Opens a `file` in the `pack/` of the seed called `name`. In a shared cache, another account may have chosen both names.
pub fn open_file<'a>(cache: &'a Folder, name: &str, file: &str) -> Result<(File, InUse<'a>)> {
    ensure!(name.ends_with(ENDING) && !name.contains('/'), "{name} is no seed");
    let seed = InUse::open(cache, name)?;
    Ok((open_in(&cache.folder(name).context("the seed has gone")?, file)?, seed))
}

fn open_in(seed: &Folder, file: &str) -> Result<File> {
    ensure!(!file.contains('/'), "{file} is no file of a seed");
    Ok(seed.folder("pack").context("the seed has gone")?.file(file, OFlag::O_RDONLY)?)
}

impl Seed {
    pub fn open(cache: &Folder, name: String) -> Option<Self> {
        let folder = cache.folder(&name)?;
        let manifest: Manifest = serde_json::from_slice(&folder.read(MANIFEST)).ok()?;
        (manifest.version == VERSION).then_some(Self { name, folder, manifest })
    }

    /// The name and the checksum of the seed's file with this `ending`.
    pub fn file(&self, ending: &str) -> Result<(&str, u32)> {
        let found = self.manifest.checksums.iter().find(|(name, _)| name.ends_with(ending));
        found.map(|(name, &checksum)| (name.as_str(), checksum)).context("the seed is damaged")
    }

    pub fn open_file(&self, name: &str) -> Result<File> {
        open_in(&self.folder, name)
    }

    /// The content of the file with this `ending`, if that is as it was written.
    pub fn read(&self, ending: &str) -> Result<Mmap> {
        let (name, checksum) = self.file(ending)?;
        let bytes = fd::map(&self.open_file(name)?)?;
        ensure!(crc32fast::hash(&bytes) == checksum, "the seed is damaged");
        Ok(bytes)
    }

    /// If the index is damaged, the seed is removed.
    pub fn index(&self, hash: Hash) -> Option<Index> {
        self.read(".idx").and_then(|bytes| Index::parse(bytes, hash)).inspect_err(|_| self.discard()).ok()
    }

    pub fn is_intact(&self) -> bool {
        self.manifest.checksums.keys().all(|name| self.read(name).is_ok())
    }

    /// Adds to the CPU time that has gone on what the seed lacks. Returns true, and counts from 0 again, once the total
    /// is more than the seed took to make. So doing without a new seed never costs more than the new seed would.
    pub fn count_missed(&self, cpu: Duration) -> io::Result<bool> {
        let counter = self.folder.file(MISSED, OFlag::O_WRONLY)?;
        let total_ms = counter.metadata()?.len() + cpu.as_millis() as u64;
        let is_worn = total_ms > self.manifest.cost.to_make;
        counter.set_len(if is_worn { 0 } else { total_ms })?;
        Ok(is_worn)
    }

    pub fn note_use(&self) {
        let now = TimeSpec::UTIME_NOW;
        let _ = utimensat(AT_FDCWD, self.folder.path(), &now, &now, UtimensatFlags::NoFollowSymlink);
    }

    /// Removes the seed, unless another has taken its slot.
    pub fn discard(&self) {
        let inodes = self
            .folder
            .metadata()
            .and_then(|ours| Ok((ours.ino(), self.folder.path().symlink_metadata()?.ino())));
        if inodes.is_ok_and(|(ours, present)| ours == present) {
            let _ = fs::remove_dir_all(self.folder.path());
        }
    }
}
