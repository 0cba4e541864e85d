//! The latest reading of the machine, which may be much newer than the last sample.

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

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Load {
    pub at: Moment,
    cpus: f64,
    /// Share of the CPUs in use; negative if it cannot be read.
    busy: f64,
    /// `u64::MAX` if it cannot be read.
    available: u64,
    /// The memory that our entries were known to hold at the time.
    ours: u64,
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
        // After a quiet spell, assume the worst until the next reading.
        let is_recent = now.since(self.at) <= RECENT;
        let busy = cpu.map_or(-1.0, |cpu| if is_recent { cpu } else { 1.0 });
        *self = Self { at: now, cpus, busy, available: available.unwrap_or(u64::MAX), ours: seats.memory() };
    }

    /// The share of the CPUs in use, if that has been read lately.
    pub fn busy(&self, now: Moment) -> Option<f64> {
        Some(self.busy).filter(|&busy| busy >= 0.0 && now.since(self.at) <= 2 * RECENT)
    }

    /// The CPUs that are left under half way from `target` to full. A signal that cannot be read holds nobody back.
    pub fn spare_cpus(&self, target: f64) -> f64 {
        let is_known = self.at != Moment::NEVER && self.busy >= 0.0;
        if is_known { ((1.0 + target) / 2.0 - self.busy) * self.cpus } else { f64::INFINITY }
    }

    /// The memory that is available, less what our entries have taken since the reading.
    pub fn available(&self, seats: &Seats) -> u64 {
        let available = if self.at == Moment::NEVER { u64::MAX } else { self.available };
        available.saturating_sub(seats.memory().saturating_sub(self.ours))
    }

    /// The memory that would be available if none of our work ran.
    pub fn for_all_work(&self, seats: &Seats) -> u64 {
        self.available(seats).saturating_add(seats.memory())
    }

    /// The share of a holder's CPU use that this reading cannot have seen.
    pub fn unseen(&self, holder: &Entry) -> f64 {
        let age = if holder.since >= self.at { Duration::ZERO } else { self.at.since(holder.since) };
        (1.0 - age.as_secs_f64() / CPU_SHOWS.as_secs_f64()).max(0.0)
    }
}
