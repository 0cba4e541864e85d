//! Keeping the cache within its size and age.
//!
//! A running total of its size is kept in a file. The folder is listed only once that is too high, or now and then to
//! find what has expired, so the number of entries does not slow a miss.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::fcntl::OFlag;
use serde::Serialize;

use super::key::{is_key, repository_prefix};
use super::{flight, seed};
use crate::config::CacheSettings;
use crate::sys::clock::{file_age, modified};
use crate::sys::folder::Folder;
use crate::sys::lock::{flock_within, is_flocked};

/// The least that a file which is not empty takes on disk.
pub const BLOCK: u64 = 4096;
const TOTAL: &str = "size";
/// Its time is that of the last sweep.
const SWEPT: &str = "swept";
/// Only version 1 makes this file. It stays for as long as that version's entries may be served.
const VERSION_1_LOCK: &str = "lock";
const SWEEP_EVERY: Duration = Duration::from_secs(60);
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
/// What is made is locked a moment later.
const LOCKED_WITHIN: Duration = Duration::from_secs(1);

pub struct Bounds<'a> {
    pub(super) folder: &'a Folder,
    pub(super) settings: &'a CacheSettings,
}

/// The complete entries and the seeds, and what they take on disk.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Usage {
    pub entries: u64,
    pub bytes: u64,
    pub seeds: u64,
    pub seed_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Sort {
    Entry,
    Seed,
    /// Says something about a key.
    Mark,
    /// Of use only while it is locked.
    Part,
}

struct Item {
    name: String,
    sort: Sort,
    bytes: u64,
    /// When it was made; for a seed, when it was last used.
    modified: SystemTime,
}

pub fn on_disk(status: &libc::stat) -> u64 {
    (status.st_blocks as u64 * 512).max((status.st_size as u64).next_multiple_of(BLOCK))
}

impl Bounds<'_> {
    /// What may be written before `min_free` is reached; negative if it has been passed.
    pub(super) fn spare_disk(&self) -> io::Result<i128> {
        Ok(i128::from(self.folder.free_bytes()?) - i128::from(self.settings.min_free))
    }

    pub(super) fn may_have_version_1_entries(&self) -> bool {
        self.folder.stat(VERSION_1_LOCK).is_ok()
    }

    /// Changes the running total, and returns the new one. Without the lock, the worst is a total that is wrong until
    /// the next sweep.
    fn update_total(&self, change: impl FnOnce(u64) -> u64) -> io::Result<u64> {
        let (file, mut bytes) = (self.folder.shared_file(TOTAL)?, [0; 8]);
        flock_within(&file, LOCK_PATIENCE)?;
        file.read_at(&mut bytes, 0)?;
        let total = change(u64::from_le_bytes(bytes));
        file.write_all_at(&total.to_le_bytes(), 0).map(|()| total)
    }

    /// Counts `bytes` that have been added, and sweeps if that is due.
    pub(super) fn add(&self, bytes: u64) -> io::Result<()> {
        let total = self.update_total(|total| total.saturating_add(bytes))?;
        let is_recent =
            |status: libc::stat| file_age(modified(&status)) < SWEEP_EVERY.min(self.settings.max_age);
        if total <= self.settings.max_size && self.folder.stat(SWEPT).is_ok_and(is_recent) {
            return Ok(());
        }
        self.sweep(0)
    }

    /// Removes what has expired or was abandoned. If the rest is too much, or the disk cannot spare `wanted` bytes,
    /// keeps the newest up to nine tenths of the room, so that the next sweep is far off.
    pub(super) fn sweep(&self, wanted: u64) -> io::Result<()> {
        let lock = self.folder.shared_file(SWEPT)?;
        flock_within(&lock, LOCK_PATIENCE)?;
        self.expire_version_1(&lock)?;
        // On a full disk these files cannot be written, and that is when a sweep matters most.
        let _ = lock.write_all_at(b"\n", 0);
        let before = self.update_total(|total| total).unwrap_or(0);
        let mut items = self.items()?;
        items
            .extract_if(.., |item| self.has_expired(item))
            .for_each(|item| self.folder.remove_tree(&item.name));
        items.retain(|item| item.sort != Sort::Part);
        items.sort_by_key(|item| std::cmp::Reverse(item.modified));

        let own = self.folder.metadata()?.blocks() * 512 + 2 * BLOCK;
        let mut used = own + items.iter().map(|item| item.bytes).sum::<u64>();
        let on_the_disk = i128::from(used) + self.spare_disk()? - i128::from(wanted);
        let room = on_the_disk.clamp(0, self.settings.max_size.into()) as u64;
        if used > room {
            used = own;
            for item in &items {
                if used + item.bytes <= if used == own { room } else { room - room / 10 } {
                    used += item.bytes;
                } else {
                    self.folder.remove_tree(&item.name);
                }
            }
        }
        self.update_total(|total| used + total.saturating_sub(before)).map(drop)
    }

    /// Version 1's entries are all older than the first sweep.
    fn expire_version_1(&self, swept: &File) -> io::Result<()> {
        let Ok(lock) = self.folder.file(VERSION_1_LOCK, OFlag::O_WRONLY) else { return Ok(()) };
        if swept.metadata()?.len() == 0 {
            let _ = lock.write_all_at(b"\n", 0);
        } else if file_age(lock.metadata()?.modified()?) >= self.settings.max_age {
            self.folder.remove(VERSION_1_LOCK);
        }
        Ok(())
    }

    fn has_expired(&self, item: &Item) -> bool {
        let is_locked = || self.folder.file(&item.name, OFlag::O_RDONLY).is_ok_and(|file| is_flocked(&file));
        match item.sort {
            Sort::Entry | Sort::Mark => file_age(item.modified) >= self.settings.max_age,
            Sort::Seed => !seed::is_fresh(&self.folder.path().join(&item.name), self.settings),
            Sort::Part => {
                let is_flight = item.name.ends_with(flight::ENDING);
                file_age(item.modified) >= if is_flight { SWEEP_EVERY } else { LOCKED_WITHIN } && !is_locked()
            }
        }
    }

    fn items(&self) -> io::Result<Vec<Item>> {
        let item = |name: String| {
            // The folder may be the operator's, with other files in it.
            let sort = match name.rsplit('.').next().filter(|_| name.split('.').next().is_some_and(is_key))? {
                "pack" => Sort::Entry,
                seed::ENDING => Sort::Seed,
                "seen" | "big" => Sort::Mark,
                "part" | "sock" | flight::ENDING => Sort::Part,
                _ => return None,
            };
            let status = self.folder.stat(&name).ok()?;
            let inside = if sort == Sort::Seed { seed::on_disk(&self.folder.path().join(&name)) } else { 0 };
            Some(Item { name, sort, bytes: on_disk(&status) + inside, modified: modified(&status) })
        };
        Ok(self.folder.names()?.into_iter().filter_map(item).collect())
    }

    /// With `expire`, what is past the bounds is removed first.
    pub fn usage(&self, expire: bool) -> io::Result<Usage> {
        if expire {
            self.sweep(0)?;
        }
        Ok(total(&self.items()?))
    }

    /// Removes everything, or what belongs to one git folder. Packs in the making are served but not kept.
    pub fn clear(&self, git_folder: Option<&Path>) -> io::Result<Usage> {
        let prefix = git_folder.map(repository_prefix).unwrap_or_default();
        let mut items = self.items()?;
        items.retain(|item| item.name.starts_with(&prefix));
        items.iter().for_each(|item| self.folder.remove_tree(&item.name));
        Ok(total(&items))
    }
}

fn total(items: &[Item]) -> Usage {
    let count = |sort: Sort| {
        let items = items.iter().filter(|item| item.sort == sort);
        items.fold((0, 0), |(count, bytes), item| (count + 1, bytes + item.bytes))
    };
    let ((entries, bytes), (seeds, seed_bytes)) = (count(Sort::Entry), count(Sort::Seed));
    Usage { entries, bytes, seeds, seed_bytes }
}
