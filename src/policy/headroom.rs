//! Whether the machine has room for one more operation right now.
//!
//! ```text
//! cpu:     busy + cost * (work admitted too lately to show) < cpus * (1 + target) / 2
//! memory:  available - (what busy holders have yet to grow) >= what the newcomer will take
//! ```
//!
//! The smoothed limit steers to the target; this only keeps a burst from saturating the CPU, so it
//! closes half way between the two. `cost` starts at one core. It halves while newcomers keep proving
//! light, though never to under what the present holders use on average, and is one core again as
//! soon as the CPU is busy or nobody has been let in.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::entry::Entry;
use super::seats::Seats;
use crate::sys::clock::Moment;

/// How often the load is read while it decides who gets in. `/proc/stat` counts in steps of 10 ms.
pub const LOAD_EVERY: Duration = Duration::from_millis(100);
/// CPU use averaged over longer than this is not the load of the moment.
const RECENT: Duration = Duration::from_secs(5);
/// How long an operation takes to show its CPU use.
const CPU_SHOWS: Duration = Duration::from_millis(200);
const LEAST_COST: f64 = 0.2;
/// Newcomers have proved light if CPU use stays under this share.
const LIGHT: f64 = 0.85;

/// The latest reading of the machine, which may be much newer than the last sample.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Load {
    pub at: Moment,
    cpus: f64,
    /// Share of the CPUs in use; negative if it cannot be read.
    busy: f64,
    /// `u64::MAX` if it cannot be read.
    available: u64,
    /// The cores that a newcomer is expected to use.
    cost: f64,
}

/// The part of an entry's CPU use that a reading cannot have seen.
fn unseen(entry: &Entry, read_at: Moment) -> f64 {
    if entry.since >= read_at {
        return 1.0;
    }
    (1.0 - read_at.since(entry.since).as_secs_f64() / CPU_SHOWS.as_secs_f64()).max(0.0)
}

impl Load {
    /// `cpu` is the use since the last reading, over `cpus` processors.
    pub fn update(
        &mut self,
        now: Moment,
        cpus: f64,
        cpu: Option<f64>,
        available: Option<u64>,
        seats: &Seats,
    ) {
        let recent = now.since(self.at) <= RECENT;
        let newcomers = seats.counted().any(|entry| now.since(entry.since) <= CPU_SHOWS);
        let holders = seats.counted().count() as f64;
        let light = cpu.filter(|&cpu| recent && newcomers && cpu < LIGHT);
        let cost =
            light.map_or(1.0, |cpu| (self.cost / 2.0).max(cpu * cpus / holders).clamp(LEAST_COST, 1.0));
        *self = Self {
            at: now,
            cpus,
            // After a quiet spell, assume the worst until the next reading.
            busy: cpu.map_or(-1.0, |cpu| if recent { cpu } else { 1.0 }),
            available: available.unwrap_or(u64::MAX),
            cost,
        };
    }

    /// The share of the CPUs in use, if that has been read lately.
    pub fn busy(&self, now: Moment) -> Option<f64> {
        Some(self.busy).filter(|&busy| busy >= 0.0 && now.since(self.at) <= 2 * RECENT)
    }

    /// What is left of the CPU and of the free memory, before any holder is taken into account.
    pub fn room(&self, target: f64) -> Room {
        // A signal that cannot be read holds nobody back.
        let known = self.at != Moment::NEVER;
        Room {
            cores: if known && self.busy >= 0.0 {
                ((1.0 + target) / 2.0 - self.busy) * self.cpus
            } else {
                f64::INFINITY
            },
            bytes: if known { self.available as f64 } else { f64::INFINITY },
            load: *self,
        }
    }
}

pub struct Room {
    cores: f64,
    bytes: f64,
    load: Load,
}

impl Room {
    pub fn has_cpu(&self) -> bool {
        self.cores > 0.0
    }

    pub fn has_memory(&self, bytes: u64) -> bool {
        self.bytes >= bytes as f64
    }

    /// Sets aside what the reading cannot yet show of a holder that is expected to grow to `bytes`.
    pub fn take(&mut self, holder: &Entry, bytes: u64) {
        self.cores -= unseen(holder, self.load.at) * self.load.cost;
        self.bytes -= bytes.saturating_sub(holder.memory.bytes()) as f64;
    }
}
