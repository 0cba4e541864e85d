//! The running total of what the cache takes on disk. A sweep sets it right, while others go on changing the folder.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use super::books;
use crate::sys::folder::{BLOCK, Folder};
use crate::sys::lock::flock_within;

const TOTAL: &str = "size";
/// This file is locked during a sweep, and was last changed at the last one.
pub const SWEPT: &str = "swept";
/// Those two files, and the accounts at their largest.
pub const OWN_FILES: u64 = 2 * BLOCK + books::MOST_BYTES.next_multiple_of(BLOCK);
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

/// Opens and locks `name`. Without the lock, the worst is a total that is wrong until the next sweep.
pub fn locked(cache: &Folder, name: &str) -> io::Result<File> {
    let file = cache.shared_file(name)?;
    flock_within(&file, LOCK_PATIENCE)?;
    Ok(file)
}

/// Changes the total, and returns the new one.
pub fn update(cache: &Folder, change: impl FnOnce(u64) -> u64) -> io::Result<u64> {
    let file = locked(cache, TOTAL)?;
    // Until the file has been written, the total is that of an empty folder.
    let mut bytes = (BLOCK + OWN_FILES).to_le_bytes();
    file.read_at(&mut bytes, 0)?;
    let total = change(u64::from_le_bytes(bytes));
    file.write_all_at(&total.to_le_bytes(), 0)?;
    Ok(total)
}

/// A sweep that is under way may find an item under neither of its names, so the item is then counted again.
pub fn rename(cache: &Folder, from: &str, to: &str) -> io::Result<()> {
    let mut renamed = None;
    let _ = update(cache, |total| {
        let is_renamed = renamed.insert(cache.rename(from, to)).is_ok();
        let is_sweeping = cache.is_flocked(SWEPT);
        if is_renamed && is_sweeping { total.saturating_add(cache.size_of_tree(to)) } else { total }
    });
    renamed.unwrap_or_else(|| cache.rename(from, to))
}
