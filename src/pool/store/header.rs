//! The start of the table: all that the pools share apart from their entries.
//!
//! Any change here or to a cell needs a new [`VERSION`], and new names for the table, the labels and the wake
//! FIFOs. Two versions then keep separate tables during an upgrade, rather than repairing each other's.

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use strum::EnumCount;

use crate::config::{Machine, Plan};
use crate::history::{CacheResult, Record};
use crate::host::KernelCounters;
use crate::policy::operation::{Operation, Way};
use crate::policy::pool::Pool;
use crate::policy::table::Shared;
use crate::sys::clock::Moment;

const VERSION: u32 = 4;
const MAGIC: [u8; 8] = *b"GTHROTTL";

pub const CHECKED_BYTES: usize = std::mem::offset_of!(Header, shared.costs);
pub const POLL_COUNTERS: usize = 512;
pub const MAX_SEATS: usize = 1 << 17;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    magic: [u8; 8],
    version: u32,
    checksum: u32,
    pub seats: u32,
    /// Not 0 if entries may be missing, so that the table must be compared with the kernel's locks.
    pub needs_repair: u32,
    /// Rises with each transaction, which tells a busy table from a stuck one.
    pub commits: u64,
    /// How long transactions have held the lock in all.
    pub locked_nanos: u64,
    /// The checksum of the front's page; 0 if all seats are to be read.
    pub front: u32,
    padding: u32,
    pub last_id: u64,
    /// The id of the waiter that watches the holders; 0 if nobody waits.
    pub watcher: u64,
    pub heartbeat: Moment,
    /// The seat at which the search for dead entries goes on.
    pub reap_cursor: u64,
    pub waiters_checked: Moment,
    /// When a holder is next to be measured; [`Moment::NEVER`] if none is.
    pub next_look: Moment,
    /// How many entries have ended since any were last recorded, and when the first of them did.
    pub ended: u64,
    pub first_ended: Moment,
    /// Not 0 if the last client had a mode in which nothing is held back.
    pub is_unenforced: u32,
    /// Not 0 if a holder could not be reniced. An arrival may be of the holder's account when the watcher is not.
    pub owes_renice: u32,
    /// When the meters that have been used will have been earned back, and the process id of the last.
    pub meters_earned: Moment,
    pub last_meter: u64,
    pub boot: u64,
    pub machine: Machine,
    pub programs_counted: Moment,
    /// The kernel's counters at the last sample, and at the last reading of the load.
    pub sampled: KernelCounters,
    pub load_counters: KernelCounters,
    /// From the last sample; negative if unknown.
    pub cpu: f64,
    pub memory: f64,
    pub ways: [WaySeen; Way::COUNT],
    pub cache: CacheCounters,
    pub seeds: SeedCounters,
    pub shared: Shared,
    /// How many polls there have been, by their kind. Any value is harmless.
    pub polls: [u8; POLL_COUNTERS],
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct WaySeen {
    pub count: u64,
    pub last: Moment,
    /// Not 0 once a request has come with an address, with a checked name, with a user agent, and with no address.
    pub had_address: u8,
    pub had_name: u8,
    pub had_agent: u8,
    pub lacked_address: u8,
    /// The account that the last request ran as.
    pub uid: u32,
}

impl WaySeen {
    pub fn note(&mut self, operation: &Operation) {
        self.count += 1;
        self.last = Moment::now();
        self.uid = operation.uid;
        self.had_address |= u8::from(operation.address.is_some());
        self.had_name |= u8::from(!operation.is_anonymous);
        self.had_agent |= u8::from(!operation.agent.is_empty());
        self.lacked_address |= u8::from(operation.address.is_none());
    }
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

#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize)]
#[repr(C)]
pub struct SeedCounters {
    pub made: u64,
    /// Packs that were built from a seed.
    pub used: u64,
}

impl Header {
    pub fn fresh() -> Self {
        Self { magic: MAGIC, version: VERSION, needs_repair: 1, cpu: -1.0, memory: -1.0, ..Self::zeroed() }
    }

    fn right_checksum(&self) -> u32 {
        crc32fast::hash(&bytemuck::bytes_of(self)[std::mem::offset_of!(Self, seats)..CHECKED_BYTES])
    }

    pub fn seal(&mut self) {
        self.checksum = self.right_checksum();
    }

    pub fn is_sound(&self) -> bool {
        self.magic == MAGIC
            && self.version == VERSION
            && self.checksum == self.right_checksum()
            && self.seats as usize <= MAX_SEATS
    }

    /// Adds a record to the cache's counters. A pack counts only if it `is_done`.
    pub fn count_for_the_cache(&mut self, record: &Record, is_done: bool) {
        let (cache, bytes) = (&mut self.cache, record.bytes.unwrap_or(0));
        match record.cache {
            Some(CacheResult::Bypass) => cache.bypasses += 1,
            Some(CacheResult::Hit) if is_done => {
                cache.hits += 1;
                cache.bytes_saved += bytes;
            }
            Some(result) if is_done => {
                cache.misses += 1;
                cache.bytes_built += bytes;
                self.seeds.used += u64::from(result == CacheResult::Seeded);
            }
            _ => {}
        }
    }

    /// Brings each limit into the range that `plan` gives it.
    pub fn conform(&mut self, plan: &Plan) {
        for (pool, plan) in plan.pools() {
            self.shared.pools[pool].controller.conform(&plan.rules.strategy);
        }
    }

    /// A state folder on disk outlives a reboot, but its times and the kernel's counters do not. Returns whether there
    /// has been a reboot.
    pub fn note_boot(&mut self, boot: u64) -> bool {
        if boot == 0 {
            return false;
        }
        let has_rebooted = self.boot != 0 && self.boot != boot;
        self.boot = boot;
        if has_rebooted {
            self.sampled = Zeroable::zeroed();
            self.load_counters = Zeroable::zeroed();
            self.shared.costs = Zeroable::zeroed();
            self.shared.modest = Zeroable::zeroed();
            self.meters_earned = Zeroable::zeroed();
            for pool in Pool::all() {
                self.shared.pools[pool].controller = Zeroable::zeroed();
            }
        }
        has_rebooted
    }
}
