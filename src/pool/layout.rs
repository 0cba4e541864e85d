//! The table's file format: a header, then one seat after another.
//!
//! Any change here needs a new [`TABLE`] name and [`VERSION`]. Two versions then keep separate tables
//! during an upgrade, rather than repairing each other's.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use serde::Serialize;

use super::request::Way;
use crate::config::Machine;
use crate::host::Counters;
use crate::policy::backoff::Signal;
use crate::policy::controller::Controller;
use crate::policy::headroom::Glance;
use crate::policy::queue::{Door, Turns};
use crate::policy::rules::{Pool, Rules};
use crate::policy::seat::Seat;
use crate::sys::clock::Moment;

pub const TABLE: &str = "table.v1";
pub const LABELS: &str = "labels.v1";
const VERSION: u32 = 1;
const MAGIC: [u8; 8] = *b"GTHROTTL";

pub const SEATS_START: usize = 3072;
pub const MAX_SEATS: usize = 1 << 17;
/// The upper ends of the wait histogram, in seconds.
pub const WAIT_BUCKETS: [f64; 11] = [0.005, 0.025, 0.1, 0.5, 1.0, 2.5, 5.0, 15.0, 30.0, 60.0, 300.0];

// The kernel writes within one page whole or not at all, even for a process that is being killed.
// So the header lies in the first page, and no seat crosses a page.
const _: () = assert!(size_of::<Header>() <= SEATS_START && SEATS_START < 4096);
const _: () = assert!(size_of::<Seat>() == 64 && SEATS_START.is_multiple_of(64));
const _: () = assert!(std::mem::offset_of!(Seat, check) == 60);

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    magic: [u8; 8],
    version: u32,
    check: u32,
    pub seats: u32,
    /// Not 0 if seats may be missing, so that the table must be compared with the kernel's locks.
    pub suspect: u32,
    /// Rises with each transaction, which tells a busy table from a stuck one.
    pub commits: u64,
    pub last_id: u64,
    /// The seat of the waiter that watches the holders; 0 if nobody waits.
    pub watcher: u64,
    pub heartbeat: Moment,
    /// Where the next search for dead seats starts.
    pub tidy_cursor: u64,
    pub waiters_checked: Moment,
    pub surveyed: Moment,
    pub pause: Pause,
    pub boot: u64,
    pub machine: Machine,
    pub census: Moment,
    pub sampled: Counters,
    pub glanced: Counters,
    pub glance: Glance,
    /// From the last sample; negative if unknown.
    pub cpu: f64,
    pub memory: f64,
    pub pools: [PoolState; Pool::ALL.len()],
    pub ways: [WaySeen; Way::NAMES.len()],
    pub cache: CacheCounters,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Pause {
    /// [`Moment::NEVER`] if there is no pause.
    pub since: Moment,
    /// 0 lasts until `resume`.
    pub micros: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PoolState {
    pub controller: Controller,
    pub turns: Turns,
    /// As of the last transaction, for those who read only the header.
    pub queued: u64,
    pub admitted: u64,
    pub refused_full: u64,
    pub refused_timeout: u64,
    pub departed: u64,
    pub killed: u64,
    /// One count for each of [`WAIT_BUCKETS`], not cumulative.
    pub waits: [u64; WAIT_BUCKETS.len()],
    pub waited_micros: u64,
    pub backoffs: [u64; Signal::NAMES.len()],
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct WaySeen {
    pub count: u64,
    pub last: Moment,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize)]
#[repr(C)]
pub struct CacheCounters {
    pub hits: u64,
    pub misses: u64,
    /// Requests that were served without the cache.
    pub bypasses: u64,
    /// Sent from packs that another request built.
    pub bytes_saved: u64,
    pub bytes_built: u64,
}

/// A sum of products that do not depend on each other, since a long queue is summed in every
/// transaction. It is never 0, so that a stretch of zeros does not pass for data.
fn checksum(words: &[u64]) -> u32 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let weight = |index: usize| GOLDEN.rotate_left(index as u32 * 7).wrapping_mul(index as u64 + 1) | 1;
    let products = words.iter().enumerate().map(|(index, word)| word.wrapping_mul(weight(index)));
    (products.fold(GOLDEN, u64::wrapping_add) >> 32) as u32 | 1
}

#[inline]
fn seat_checksum(seat: &Seat) -> u32 {
    let mut words: [u64; 8] = bytemuck::cast(*seat);
    // The checksum itself is the last four bytes.
    words[7] &= u64::from_ne_bytes([0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0]);
    checksum(&words)
}

pub fn sealed(seat: &Seat) -> Seat {
    let mut sealed = *seat;
    sealed.check = seat_checksum(seat);
    sealed
}

#[inline]
pub fn is_sealed(seat: &Seat) -> bool {
    seat.check == seat_checksum(seat)
}

impl Header {
    pub fn fresh() -> Self {
        Self { magic: MAGIC, version: VERSION, suspect: 1, cpu: -1.0, memory: -1.0, ..Self::zeroed() }
    }

    fn checksum(&self) -> u32 {
        // The first two words are the magic, the version and the checksum itself.
        checksum(&bytemuck::cast_slice(bytemuck::bytes_of(self))[2..])
    }

    pub fn door<'a>(&self, pool: Pool, rules: &'a Rules, now: Moment) -> Door<'a> {
        let limit = self.pools[pool as usize].controller.limit();
        Door { pool, rules, limit, paused: self.pause.remaining(now).is_some(), glance: self.glance, now }
    }

    pub fn seal(&mut self) {
        self.check = self.checksum();
    }

    pub fn is_sound(&self) -> bool {
        self.magic == MAGIC
            && self.version == VERSION
            && self.check == self.checksum()
            && self.seats as usize <= MAX_SEATS
    }
}

impl Pause {
    /// What is left of a pause that is in force; `Duration::MAX` if it has no end.
    pub fn remaining(&self, now: Moment) -> Option<Duration> {
        match self.micros {
            _ if self.since == Moment::NEVER => None,
            0 => Some(Duration::MAX),
            micros => Duration::from_micros(micros).checked_sub(now.since(self.since)),
        }
    }
}

impl PoolState {
    pub fn count_admission(&mut self, waited: Duration) {
        self.admitted += 1;
        self.waited_micros += waited.as_micros() as u64;
        if let Some(bucket) = WAIT_BUCKETS.iter().position(|&end| waited.as_secs_f64() <= end) {
            self.waits[bucket] += 1;
        }
    }
}
