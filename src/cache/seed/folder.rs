//! One seed on disk: a pack with its index or its ids, in an object folder of its own.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use memmap2::Mmap;
use nix::fcntl::{AT_FDCWD, OFlag};
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use serde::{Deserialize, Serialize};

use crate::cache::in_use::InUse;
use crate::cache::sealed;
use crate::config::CacheSettings;
use crate::git::pack_file::{self, Hash, Id};
use crate::git::pack_stamp::PackStamp;
use crate::git::repository;
use crate::sys::clock::file_age;
use crate::sys::fd;
use crate::sys::folder::Folder;

pub const ENDING: &str = "seed";
pub const MANIFEST: &str = "manifest";
pub const JOINS: &str = "joins";
/// In `pack/`, in place of an index: the sorted ids of a history's objects.
pub const IDS: &str = "ids";

pub type Index = pack_file::Index<Mmap>;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// The CRC-32 of each file in `pack/`.
    pub checksums: BTreeMap<String, u32>,
    pub objects: u64,
    pub bytes: u64,
    /// What plain git needs for this pack, and what it would take to replace the seed.
    price: Duration,
    pub to_make: Duration,
    /// The largest pack of the object store when the seed was made. After a full repack, git's own packs may be much
    /// smaller.
    pub stored_as: Option<String>,
    pub history: Option<Reach>,
}

/// What a seed with a whole history has: all that these objects lead to, and nothing else.
#[derive(Serialize, Deserialize)]
pub struct Reach {
    pub commits: Vec<Id>,
    /// Tags of what the others lead to.
    pub tags: Vec<Id>,
    /// Files and trees, and tags of them.
    pub named_files: Vec<Id>,
    /// The prefix of the repository that the seed was made from.
    pub maker: String,
    /// Git has not checked what it copied from these.
    pub packs: PackStamp,
}

impl Manifest {
    pub fn new(objects: u64, bytes: u64, price: Duration) -> Self {
        let (checksums, stored_as) = (BTreeMap::new(), repository::largest_pack());
        Self { checksums, objects, bytes, price, to_make: Duration::ZERO, stored_as, history: None }
    }

    /// What plain git would need for a similar pack of `bytes`, on the low side.
    pub fn price_of(&self, bytes: u64) -> Duration {
        self.price.mul_f64(bytes.min(self.bytes) as f64 / self.bytes.max(1) as f64)
    }
}

/// How a seed has been used. There is no lock, so a join may go uncounted.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Joins {
    count: u64,
    cpu_micros: u64,
    last_micros: u64,
}

impl Joins {
    /// Joins grow dearer as a branch moves on. The mean cost of a pack, with the seed's own spread over them, is least
    /// if the seed is replaced as soon as a join costs more than that mean.
    fn call_for_a_new_seed(&self, to_make: Duration) -> bool {
        self.last_micros.saturating_mul(self.count)
            > (to_make.as_micros() as u64).saturating_add(self.cpu_micros)
    }
}

/// The ids in [`IDS`].
pub struct Ids(Mmap, Hash);

impl Ids {
    pub fn has(&self, id: &[u8]) -> bool {
        match self.1 {
            Hash::Sha1 => self.0.as_chunks::<20>().0.binary_search_by(|other| other[..].cmp(id)).is_ok(),
            Hash::Sha256 => self.0.as_chunks::<32>().0.binary_search_by(|other| other[..].cmp(id)).is_ok(),
        }
    }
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

/// Whether the seed has ever made a pack for less than plain git's price.
pub fn has_paid(path: &Path) -> bool {
    path.join(JOINS).symlink_metadata().is_ok_and(|status| status.len() > 0)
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
        let manifest = sealed::decode(&folder.read(MANIFEST))?;
        Some(Self { name, folder, manifest })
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

    /// The same for a history's ids.
    pub fn ids(&self, hash: Hash) -> Option<Ids> {
        self.read(IDS).map(|bytes| Ids(bytes, hash)).inspect_err(|_| self.discard()).ok()
    }

    pub fn is_intact(&self) -> bool {
        self.manifest.checksums.keys().all(|name| self.read(name).is_ok())
    }

    fn joins(&self) -> Joins {
        bytemuck::try_pod_read_unaligned(&self.folder.read(JOINS)).unwrap_or_default()
    }

    pub fn is_worn(&self) -> bool {
        self.joins().call_for_a_new_seed(self.manifest.to_make)
    }

    pub fn note_join(&self, cpu: Duration, price: Duration) {
        let (Joins { count, cpu_micros, .. }, last_micros) = (self.joins(), cpu.as_micros() as u64);
        let joins =
            Joins { count: count + 1, cpu_micros: cpu_micros.saturating_add(last_micros), last_micros };
        if (cpu < price || count > 0)
            && let Ok(file) = self.folder.file(JOINS, OFlag::O_WRONLY)
        {
            let _ = file.write_all_at(bytemuck::bytes_of(&joins), 0);
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    /// After how many joins a seed that took 500 ms is worn, if each costs `growth` more than the last.
    fn lifetime(growth_micros: u64) -> Option<u64> {
        let mut joins = Joins::default();
        (1..1000).find(|&count| {
            let last_micros = 20_000 + count * growth_micros;
            joins = Joins { count, cpu_micros: joins.cpu_micros + last_micros, last_micros };
            joins.call_for_a_new_seed(Duration::from_millis(500))
        })
    }

    #[test]
    fn a_seed_is_worn_the_sooner_the_faster_its_joins_grow_dearer() {
        assert_eq!([0, 100, 10_000].map(lifetime), [None, Some(101), Some(11)]);
    }
}
