//! The file that holds the accounts, and how often each pack has been asked for.
//!
//! A kind's or a request's place in it follows from its key, so one may push another out. That one then starts afresh.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::accounts::{Accounts, Kind};
use crate::sys::clock::unix_ms;
use crate::sys::folder::Folder;
use crate::sys::lock::flock_within;

const NAME: &str = "accounts";
const SLOTS: u64 = 2048;
const KINDS_START: u64 = size_of::<i64>() as u64;
const REQUESTS_START: u64 = KINDS_START + SLOTS * size_of::<KindSlot>() as u64;
pub const MOST_BYTES: u64 = REQUESTS_START + SLOTS * size_of::<RequestSlot>() as u64;
/// Without the lock, the worst is a booking that is lost.
const LOCK_PATIENCE: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct KindSlot {
    key: u64,
    kind: Kind,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RequestSlot {
    key: u64,
    asked_ms: u64,
    times: u32,
    /// Those of the times since the cache last had the pack, and that last time.
    unserved: u32,
}

/// The pages that concern one request.
pub struct Books<'a> {
    pub cache: &'a Folder,
    pub kind: u32,
    pub request: u32,
}

fn read<T: Pod>(file: &File, offset: u64) -> T {
    let mut value = T::zeroed();
    let _ = file.read_at(bytemuck::bytes_of_mut(&mut value), offset);
    value
}

impl Books<'_> {
    fn kind_offset(&self) -> u64 {
        KINDS_START + u64::from(self.kind) % SLOTS * size_of::<KindSlot>() as u64
    }

    fn request_offset(&self) -> u64 {
        REQUESTS_START + u64::from(self.request) % SLOTS * size_of::<RequestSlot>() as u64
    }

    fn request_in(&self, file: &File) -> RequestSlot {
        let (slot, key): (RequestSlot, u64) = (read(file, self.request_offset()), self.request.into());
        if slot.key == key { slot } else { RequestSlot { key, ..Zeroable::zeroed() } }
    }

    fn accounts_in(&self, file: &File) -> Accounts {
        let slot: KindSlot = read(file, self.kind_offset());
        Accounts {
            whole: read(file, 0),
            kind: if slot.key == u64::from(self.kind) { slot.kind } else { Kind::default() },
            repeats: self.request_in(file).unserved.saturating_sub(1),
        }
    }

    /// Returns how often the request has now come, with gaps of less than `max_age`.
    pub fn count_request(&self, max_age: Duration) -> io::Result<u32> {
        let file = self.cache.shared_file(NAME)?;
        let (last, now_ms) = (self.request_in(&file), unix_ms());
        let is_recent = Duration::from_millis(now_ms.saturating_sub(last.asked_ms)) < max_age;
        let [times, unserved] =
            [last.times, last.unserved].map(|count| if is_recent { count.saturating_add(1) } else { 1 });
        let slot = RequestSlot { asked_ms: now_ms, times, unserved, ..last };
        // On a full disk, what is stored can still be sent.
        let _ = file.write_all_at(bytemuck::bytes_of(&slot), self.request_offset());
        Ok(times)
    }

    /// The cache has the request's pack now.
    pub fn note_served(&self) {
        if let Ok(file) = self.cache.shared_file(NAME) {
            let slot = RequestSlot { unserved: 1, ..self.request_in(&file) };
            let _ = file.write_all_at(bytemuck::bytes_of(&slot), self.request_offset());
        }
    }

    pub fn read(&self) -> Accounts {
        self.cache.shared_file(NAME).map(|file| self.accounts_in(&file)).unwrap_or_default()
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Accounts) -> T) -> T {
        let Ok(file) = self.cache.shared_file(NAME) else { return change(&mut Accounts::default()) };
        let _ = flock_within(&file, LOCK_PATIENCE);
        let mut accounts = self.accounts_in(&file);
        let result = change(&mut accounts);
        let slot = KindSlot { key: self.kind.into(), kind: accounts.kind };
        let _ = file.write_all_at(bytemuck::bytes_of(&accounts.whole), 0);
        let _ = file.write_all_at(bytemuck::bytes_of(&slot), self.kind_offset());
        result
    }
}
