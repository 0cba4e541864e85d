//! The start of the table: all that the pools share apart from their entries.
//!
//! Any change here or to a record needs a new [`VERSION`], and new names for the table, the labels and the wake
//! FIFOs. Two versions then keep separate tables during an upgrade, rather than repairing each other's.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use strum::EnumCount;

use crate::config::{Machine, Plan};
use crate::host::Counters;
use crate::policy::cost::Costs;
use crate::policy::headroom::Load;
use crate::policy::limit::backoff::Signal;
use crate::policy::limit::controller::Controller;
use crate::policy::operation::Way;
use crate::policy::pool::{PerPool, Pool};
use crate::policy::rules::Rules;
use crate::policy::scheduler::{RefuseReason, Scheduler, Turns};
use crate::sys::clock::Moment;

const VERSION: u32 = 3;
const MAGIC: [u8; 8] = *b"GTHROTTL";

pub const MAX_SEATS: usize = 1 << 17;
/// The upper ends of the wait histogram, in seconds.
pub const WAIT_BUCKETS: [f64; 11] = [0.005, 0.025, 0.1, 0.5, 1.0, 2.5, 5.0, 15.0, 30.0, 60.0, 300.0];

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
    pub last_id: u64,
    /// The id of the waiter that watches the holders; 0 if nobody waits.
    pub watcher: u64,
    pub heartbeat: Moment,
    /// The seat at which the search for dead entries goes on.
    pub reap_cursor: u64,
    pub waiters_checked: Moment,
    pub holders_checked: Moment,
    /// How many entries have ended since any were last recorded, and when the first of them did.
    pub ended: u64,
    pub first_ended: Moment,
    pub pause: Pause,
    /// Not 0 if the last client had a mode in which nothing is held back.
    pub is_unenforced: u64,
    pub boot: u64,
    pub machine: Machine,
    pub programs_counted: Moment,
    /// The kernel's counters at the last sample, and at the last reading of the load.
    pub sampled: Counters,
    pub load_counters: Counters,
    pub load: Load,
    /// From the last sample; negative if unknown.
    pub cpu: f64,
    pub memory: f64,
    pub pools: PerPool<PoolState>,
    pub ways: [WaySeen; Way::COUNT],
    pub cache: CacheCounters,
    pub seeds: SeedCounters,
    pub costs: Costs,
}

/// All pauses in force, as one. It is a copy: `pool/pauses.rs` has the pauses themselves.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Pause {
    /// [`Moment::NEVER`] if there is no pause.
    pub since: Moment,
    /// 0 if its end is not known.
    pub micros: u64,
    /// Not 0 if it holds back even exempt work that may write.
    pub is_sealed: u32,
    /// Not 0 if it waits for background jobs, and so lets reads in.
    pub awaits_jobs: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PoolState {
    pub controller: Controller,
    pub turns: Turns,
    /// As of the last transaction, for those who read only the header.
    pub queued: u64,
    pub counters: PoolCounters,
    pub interventions: Interventions,
}

/// What the operator's commands did, and what `mode = "observe"` kept from happening.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize)]
#[repr(C)]
pub struct Interventions {
    pub cancelled: u64,
    pub blocked: u64,
    pub would_wait: u64,
    pub would_refuse: u64,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PoolCounters {
    pub admitted: u64,
    pub refused_full: u64,
    pub refused_timeout: u64,
    pub departed: u64,
    pub killed: u64,
    /// One count for each of [`WAIT_BUCKETS`], not cumulative.
    pub waits: [u64; WAIT_BUCKETS.len()],
    pub waited_micros: u64,
    pub backoffs: [u64; Signal::COUNT],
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

#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize)]
#[repr(C)]
pub struct SeedCounters {
    pub made: u64,
    /// Packs that were built from one.
    pub used: u64,
}

impl Header {
    pub fn fresh() -> Self {
        Self { magic: MAGIC, version: VERSION, needs_repair: 1, cpu: -1.0, memory: -1.0, ..Self::zeroed() }
    }

    fn right_checksum(&self) -> u32 {
        crc32fast::hash(&bytemuck::bytes_of(self)[std::mem::offset_of!(Self, seats)..])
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

    pub fn scheduler<'a>(&self, pool: Pool, rules: &'a Rules, now: Moment) -> Scheduler<'a> {
        let limit = self.pools[pool].controller.limit();
        Scheduler {
            pool,
            rules,
            limit,
            paused: self.pause.remaining(now).is_some(),
            is_sealed: self.pause.is_sealed != 0,
            awaits_jobs: self.pause.awaits_jobs != 0,
            load: self.load,
            costs: self.costs,
            now,
        }
    }

    /// Brings each limit into the range that `plan` gives it.
    pub fn conform(&mut self, plan: &Plan) {
        for (pool, plan) in plan.pools() {
            self.pools[pool].controller.conform(&plan.rules.strategy);
        }
    }

    /// A state folder on disk outlives a reboot, but its times and the kernel's counters do not.
    pub fn note_boot(&mut self, boot: u64) {
        if boot != 0 && ![0, boot].contains(&std::mem::replace(&mut self.boot, boot)) {
            (self.sampled, self.load_counters, self.costs) = Zeroable::zeroed();
            Pool::all().for_each(|pool| self.pools[pool].controller = Zeroable::zeroed());
        }
    }
}

impl CacheCounters {
    /// Counts a pack that was sent whole, and whether it `was_built` for that very request.
    pub fn count_pack(&mut self, was_built: bool, bytes: u64) {
        let (lookups, total) = if was_built {
            (&mut self.misses, &mut self.bytes_built)
        } else {
            (&mut self.hits, &mut self.bytes_saved)
        };
        (*lookups, *total) = (*lookups + 1, *total + bytes);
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
    pub fn refused(&mut self, reason: RefuseReason) -> &mut u64 {
        match reason {
            RefuseReason::QueueFull => &mut self.counters.refused_full,
            RefuseReason::Timeout => &mut self.counters.refused_timeout,
            RefuseReason::Cancelled => &mut self.interventions.cancelled,
            RefuseReason::Blocked => &mut self.interventions.blocked,
        }
    }
}

impl PoolCounters {
    pub fn count_admission(&mut self, waited: Duration) {
        self.admitted += 1;
        self.waited_micros += waited.as_micros() as u64;
        if let Some(bucket) = WAIT_BUCKETS.iter().position(|&end| waited.as_secs_f64() <= end) {
            self.waits[bucket] += 1;
        }
    }
}
