//! Keeping the cache within its size and age.
//!
//! A running total of its size is kept in a file. The folder is listed only once the total is too high, or now and then
//! to find what has expired, so the number of entries does not slow a miss.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use anyhow::{Result, bail};

use super::accounts::Evicts;
use super::contents::{self, FileKind, Item};
use super::flight;
use super::frames::MOST_FRAME;
use super::in_use::{is_in_use, retire_by};
use super::seed::folder as seed;
use super::total::{self, OWN_FILES, SWEPT};
use crate::config::CacheSettings;
use crate::sys::clock::{file_age, modified};
use crate::sys::folder::{BLOCK, Folder};

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// A new part is locked within this time of being created.
const LOCKED_WITHIN: Duration = Duration::from_secs(1);

/// `max_size` leaves no room.
#[derive(Debug)]
pub struct Full;

impl std::fmt::Display for Full {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("max_size leaves no room")
    }
}

pub struct Bounds<'a> {
    pub(super) folder: &'a Folder,
    pub(super) settings: &'a CacheSettings,
}

impl Bounds<'_> {
    /// What may be written before `min_free` is reached; negative if it has been passed.
    fn spare_disk(&self) -> io::Result<i128> {
        Ok(i128::from(self.folder.free_bytes()?) - i128::from(self.settings.min_free))
    }

    /// Counts `bytes` that are about to be written, and makes room for them. It fails if there is none to be had.
    pub(super) fn reserve(&self, bytes: u64, evicts: Evicts) -> Result<()> {
        let counted = self.try_count(bytes);
        if counted.is_ok() || evicts == Evicts::Nothing {
            return counted;
        }
        self.sweep(bytes, evicts)?;
        self.try_count(bytes)
    }

    fn try_count(&self, bytes: u64) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        if self.spare_disk()? < bytes.into() {
            bail!("min_free leaves no room");
        }
        let mut fits = false;
        total::update(self.folder, |total| {
            fits = total.saturating_add(bytes) <= self.settings.max_size;
            if fits { total + bytes } else { total }
        })?;
        if fits { Ok(()) } else { bail!(Full) }
    }

    /// Whether a sweep is due. If so, it is the caller's to make.
    pub(super) fn take_turn_to_sweep(&self) -> bool {
        let is_recent =
            |status: libc::stat| file_age(modified(&status)) < SWEEP_EVERY.min(self.settings.max_age);
        !self.folder.stat(SWEPT).is_ok_and(is_recent)
            && self.folder.shared_file(SWEPT).and_then(|file| file.set_len(1)).is_ok()
    }

    fn goes_under(&self, item: &Item) -> Evicts {
        match item.kind {
            FileKind::Seed if seed::has_paid(&self.folder.path().join(&item.name)) => Evicts::Anything,
            FileKind::Seed => Evicts::UntriedSeeds,
            _ => Evicts::Packs,
        }
    }

    /// Removes what has expired or was abandoned. If the rest leaves no room for `wanted` bytes more, and enough of it may
    /// go, keeps the best up to nine tenths of the room, so that the next sweep is far off.
    pub(super) fn sweep(&self, wanted: u64, evicts: Evicts) -> io::Result<()> {
        let lock = total::locked(self.folder, SWEPT)?;
        // On a full disk these files cannot be written, and that is when a sweep matters most.
        let _ = lock.write_all_at(b"\n", 0);
        let before = total::update(self.folder, |total| total).unwrap_or(0);
        let mut items = contents::list(self.folder)?;
        items.retain_mut(|item| {
            if !self.has_expired(item) {
                return true;
            }
            item.kind = FileKind::Part;
            !self.retire(item)
        });
        let paths: Vec<Item> = items.extract_if(.., |item| item.kind == FileKind::Path).collect();
        let prefixes: BTreeSet<String> = items.iter().map(|item| item.prefix().to_owned()).collect();
        let (paths, unused): (Vec<Item>, Vec<Item>) =
            paths.into_iter().partition(|path| prefixes.contains(path.prefix()));
        for path in &unused {
            self.folder.remove(&path.name);
        }
        let in_the_making: u64 = items
            .extract_if(.., |item| item.kind == FileKind::Part)
            .map(|item| item.bytes + self.unwritten(&item))
            .sum();

        let mut unremovable =
            self.folder.metadata()?.blocks() * 512 + OWN_FILES + paths.len() as u64 * BLOCK + in_the_making;
        let mut used = unremovable + items.iter().map(|item| item.bytes).sum::<u64>();
        let on_the_disk = i128::from(used) + self.spare_disk()?;
        let room = (on_the_disk.clamp(0, self.settings.max_size.into()) as u64).saturating_sub(wanted);
        if used > room {
            let stays =
                |item: &mut Item| self.goes_under(item) > evicts || is_in_use(self.folder, &item.name);
            unremovable += items.extract_if(.., stays).map(|item| item.bytes).sum::<u64>();
        }
        if used > room && (unremovable <= room || wanted == 0) {
            items.sort_by_cached_key(|item| Reverse((self.goes_under(item), item.modified)));
            used = unremovable;
            for item in &items {
                // The first item that is kept may take all of the room.
                let most = if used == unremovable { room } else { room - room / 10 };
                if used + item.bytes <= most || !self.retire(item) {
                    used += item.bytes;
                }
            }
        }
        total::update(self.folder, |total| used + total.saturating_sub(before)).map(drop)
    }

    /// The sweep keeps its own count of what it renames.
    fn retire(&self, item: &Item) -> bool {
        retire_by(self.folder, &item.name, Folder::rename)
    }

    /// A builder may have counted a frame that it has yet to write.
    fn unwritten(&self, part: &Item) -> u64 {
        let is_growing = !part.name.ends_with(flight::ENDING) && self.folder.is_flocked(&part.name);
        if is_growing { (MOST_FRAME as u64).next_multiple_of(BLOCK) } else { 0 }
    }

    fn has_expired(&self, item: &Item) -> bool {
        match item.kind {
            FileKind::Path => false,
            FileKind::Entry => file_age(item.modified) >= self.settings.max_age,
            FileKind::Outdated => true,
            FileKind::Seed => !seed::is_fresh(&self.folder.path().join(&item.name), self.settings),
            FileKind::Part => {
                let is_flight = item.name.ends_with(flight::ENDING);
                let grace = if is_flight { SWEEP_EVERY } else { LOCKED_WITHIN };
                file_age(item.modified) >= grace && !self.folder.is_flocked(&item.name)
            }
        }
    }
}
