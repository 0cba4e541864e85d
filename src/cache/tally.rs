//! What has been asked of the cache lately, and so what is likely to be worth storing.
//!
//! The tally is a table of counters, each found by a digest of its name. There is no lock, and a counter may push
//! another out. The worst that comes of either is a lost count.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::key::Key;
use crate::history::RecordKind;
use crate::sys::clock::unix_ms;
use crate::sys::folder::Folder;

const NAME: &str = "tally";
const SLOTS: u32 = 4096;
pub const MOST_BYTES: u64 = 2 * SLOTS as u64 * size_of::<Slot>() as u64;
/// After this many things in a row that were stored for nothing, the next must have been asked for before.
const MOST_UNPAID: u32 = 2;

#[derive(Clone, Copy)]
pub enum Counter<'a> {
    /// How often a pack has been asked for, by the digest that the history has.
    Requests(u32),
    /// The same for a kind of request, by the key of its seeds.
    RequestsOfKind(&'a Key),
    /// How many of that kind in a row no seed has helped.
    Unseeded(&'a Key),
    /// 1 if the last pack of that kind that git built from scratch was small.
    Small(&'a Key),
    /// How many packs of one kind, and how many seeds, were stored at first sight since one was asked for again.
    UnpaidPacks(RecordKind),
    UnpaidSeeds,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Slot {
    name: u32,
    count: u32,
    changed_ms: u64,
}

impl Counter<'_> {
    fn name(self) -> u32 {
        let (number, subject) = match self {
            Self::Requests(digest) => (0, digest),
            Self::RequestsOfKind(key) => (1, key.salt),
            Self::Unseeded(key) => (2, key.salt),
            Self::Small(key) => (3, key.salt),
            Self::UnpaidPacks(kind) => (4, kind as u32),
            Self::UnpaidSeeds => (5, 0),
        };
        crc32fast::hash(bytemuck::bytes_of(&[number, subject]))
    }

    /// Requests are many, and have half of the table to themselves, so that they wash out nothing else.
    fn offset(self) -> u64 {
        let half = u32::from(matches!(self, Self::Requests(_)));
        u64::from(half * SLOTS + self.name() % SLOTS) * size_of::<Slot>() as u64
    }
}

pub struct Tally(File);

impl Tally {
    pub fn open(folder: &Folder) -> io::Result<Self> {
        folder.shared_file(NAME).map(Self)
    }

    /// 0 unless it was last changed within `window`.
    pub fn get(&self, counter: Counter, window: Duration) -> u32 {
        let mut slot = Slot::zeroed();
        let _ = self.0.read_at(bytemuck::bytes_of_mut(&mut slot), counter.offset());
        let age = Duration::from_millis(unix_ms().saturating_sub(slot.changed_ms));
        if slot.name == counter.name() && age < window { slot.count } else { 0 }
    }

    pub fn set(&self, counter: Counter, count: u32) {
        let slot = Slot { name: counter.name(), count, changed_ms: unix_ms() };
        let _ = self.0.write_all_at(bytemuck::bytes_of(&slot), counter.offset());
    }

    /// Adds one, and returns the new count.
    pub fn count(&self, counter: Counter, window: Duration) -> u32 {
        let count = self.get(counter, window).saturating_add(1);
        self.set(counter, count);
        count
    }

    /// Whether to store something that has now been asked for this many `times`. At first sight that is a bet, which is
    /// made only while such bets have paid.
    pub fn is_likely_to_pay(&self, times: u32, unpaid: Counter) -> bool {
        if times == 2 {
            self.set(unpaid, 0);
        }
        times > 1 || self.count(unpaid, Duration::MAX) <= MOST_UNPAID
    }
}
