//! Keeping the cache within its size and age.
//!
//! A running total of its size is kept in a file. The folder is listed only once the total is too high, or now and then
//! to find what has expired, so the number of entries does not slow a miss.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::fcntl::OFlag;

use super::contents::{self, FileKind, Item};
use super::in_use::{is_in_use, retire};
use super::{flight, seed, tally};
use crate::config::CacheSettings;
use crate::sys::clock::{file_age, modified};
use crate::sys::folder::{BLOCK, Folder};
use crate::sys::lock::{flock_within, is_flocked};

const TOTAL: &str = "size";
/// This file was last changed at the last sweep.
const SWEPT: &str = "swept";
const SWEEP_EVERY: Duration = Duration::from_secs(60);
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
/// A new part is locked within this time of being created.
const LOCKED_WITHIN: Duration = Duration::from_secs(1);

pub struct Bounds<'a> {
    pub(super) folder: &'a Folder,
    pub(super) settings: &'a CacheSettings,
}

impl Bounds<'_> {
    /// What may be written before `min_free` is reached; negative if it has been passed.
    fn spare_disk(&self) -> io::Result<i128> {
        Ok(i128::from(self.folder.free_bytes()?) - i128::from(self.settings.min_free))
    }

    /// Changes the running total, and returns the new one. Without the lock, the worst is a total that is wrong until
    /// the next sweep.
    fn update_total(&self, change: impl FnOnce(u64) -> u64) -> io::Result<u64> {
        let file = self.folder.shared_file(TOTAL)?;
        let mut bytes = [0; 8];
        flock_within(&file, LOCK_PATIENCE)?;
        file.read_at(&mut bytes, 0)?;
        let total = change(u64::from_le_bytes(bytes));
        file.write_all_at(&total.to_le_bytes(), 0)?;
        Ok(total)
    }

    /// Counts `bytes` that are about to be written, and makes room for them. It fails if there is none to be had.
    pub(super) fn reserve(&self, bytes: u64) -> Result<()> {
        if bytes == 0 || self.try_count(bytes)?.is_none() {
            return Ok(());
        }
        self.sweep(bytes)?;
        self.try_count(bytes)?.map_or(Ok(()), |bound| Err(anyhow!("{bound} leaves no room")))
    }

    /// Counts `bytes` if they fit, and otherwise names the config key that is in their way.
    fn try_count(&self, bytes: u64) -> io::Result<Option<&'static str>> {
        if self.spare_disk()? < bytes.into() {
            return Ok(Some("min_free"));
        }
        let mut fits = false;
        self.update_total(|total| {
            fits = total.saturating_add(bytes) <= self.settings.max_size;
            if fits { total + bytes } else { total }
        })?;
        Ok((!fits).then_some("max_size"))
    }

    pub(super) fn sweep_if_due(&self) -> io::Result<()> {
        let is_recent =
            |status: libc::stat| file_age(modified(&status)) < SWEEP_EVERY.min(self.settings.max_age);
        if self.folder.stat(SWEPT).is_ok_and(is_recent) { Ok(()) } else { self.sweep(0) }
    }

    /// Removes what has expired or was abandoned. If the rest leaves no room for `wanted` bytes more,
    /// keeps the newest up to nine tenths of the room, so that the next sweep is far off.
    pub fn sweep(&self, wanted: u64) -> io::Result<()> {
        let lock = self.folder.shared_file(SWEPT)?;
        flock_within(&lock, LOCK_PATIENCE)?;
        // On a full disk these files cannot be written, and that is when a sweep matters most.
        let _ = lock.write_all_at(b"\n", 0);
        let before = self.update_total(|total| total).unwrap_or(0);
        let mut items = contents::list(self.folder)?;
        items.retain_mut(|item| {
            if !self.has_expired(item) {
                return true;
            }
            item.kind = FileKind::Part;
            !retire(self.folder, &item.name)
        });
        let paths: Vec<Item> = items.extract_if(.., |item| item.kind == FileKind::Path).collect();
        let prefixes: BTreeSet<String> = items.iter().map(|item| item.prefix().to_owned()).collect();
        let (paths, unused): (Vec<Item>, Vec<Item>) =
            paths.into_iter().partition(|path| prefixes.contains(path.prefix()));
        for path in &unused {
            self.folder.remove(&path.name);
        }
        let in_the_making: u64 =
            items.extract_if(.., |item| item.kind == FileKind::Part).map(|item| item.bytes).sum();
        items.sort_by_key(|item| std::cmp::Reverse(item.modified));

        let tally = self.folder.stat(tally::NAME).map_or(0, |status| status.st_blocks as u64 * 512);
        let mut unremovable =
            self.folder.metadata()?.blocks() * 512 + (2 + paths.len() as u64) * BLOCK + tally + in_the_making;
        let mut used = unremovable + items.iter().map(|item| item.bytes).sum::<u64>();
        let on_the_disk = i128::from(used) + self.spare_disk()?;
        let room = (on_the_disk.clamp(0, self.settings.max_size.into()) as u64).saturating_sub(wanted);
        if used > room {
            let in_use = items.extract_if(.., |item| is_in_use(self.folder, &item.name));
            unremovable += in_use.map(|item| item.bytes).sum::<u64>();
            used = unremovable;
            for item in &items {
                // The first item that is kept may take all of the room.
                let most = if used == unremovable { room } else { room - room / 10 };
                if used + item.bytes <= most || !retire(self.folder, &item.name) {
                    used += item.bytes;
                }
            }
        }
        self.update_total(|total| used + total.saturating_sub(before)).map(drop)
    }

    fn has_expired(&self, item: &Item) -> bool {
        let is_locked = || self.folder.file(&item.name, OFlag::O_RDONLY).is_ok_and(|file| is_flocked(&file));
        match item.kind {
            FileKind::Path => false,
            FileKind::Entry | FileKind::Mark => file_age(item.modified) >= self.settings.max_age,
            FileKind::Seed => !seed::is_fresh(&self.folder.path().join(&item.name), self.settings),
            FileKind::Part => {
                let is_flight = item.name.ends_with(flight::ENDING);
                let grace = if is_flight { SWEEP_EVERY } else { LOCKED_WITHIN };
                file_age(item.modified) >= grace && !is_locked()
            }
        }
    }
}
