//! All that the pools remember. These types are plain data, because they live in shared memory.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use strum::{EnumCount, IntoStaticStr};

use super::level::Costs;
use super::limit::backoff::Signal;
use super::limit::controller::Controller;
use super::load::Load;
use super::modest::Modest;
use super::order::Flows;
use super::pool::PerPool;
use super::seats::Seats;
use crate::sys::clock::Moment;

/// The upper ends of the wait histogram, in seconds.
pub const WAIT_BUCKETS: [f64; 11] = [0.005, 0.025, 0.1, 0.5, 1.0, 2.5, 5.0, 15.0, 30.0, 60.0, 300.0];

pub struct Table<'a> {
    pub shared: &'a mut Shared,
    pub flows: &'a mut Flows,
    pub seats: &'a mut Seats,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Shared {
    pub pause: PauseInForce,
    pub load: Load,
    /// When work that makes way was last seen to get next to no CPU.
    pub starved: Moment,
    pub pools: PerPool<PoolState>,
    /// These come last, beyond the header's checksum: any value is harmless, and fades.
    pub costs: Costs,
    pub modest: Modest,
}

/// All pauses in force, as one.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PauseInForce {
    /// [`Moment::NEVER`] if there is no pause.
    pub since: Moment,
    /// 0 if its end is not known.
    pub micros: u64,
    /// Not 0 if it holds back even exempt work that may write.
    pub is_sealed: u32,
    /// Not 0 if it holds only writes, or waits for background jobs, which may be reading.
    pub lets_reads_in: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PoolState {
    pub controller: Controller,
    /// As of the last transaction, for those who do not read the seats.
    pub queued: u64,
    pub counters: Counters,
    pub interventions: Interventions,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Counters {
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

/// What the operator's commands and budgets did, and what `mode = "observe"` kept from happening.
#[derive(Clone, Copy, Debug, Pod, Zeroable, Serialize)]
#[repr(C)]
pub struct Interventions {
    pub cancelled: u64,
    pub blocked: u64,
    pub over_budget: u64,
    pub would_wait: u64,
    pub would_refuse: u64,
}

/// The names are those of the log and the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum RefuseReason {
    QueueFull,
    Timeout,
    Cancelled,
    Blocked,
    OverBudget,
}

impl PauseInForce {
    /// What is left of a pause that is in force; `Duration::MAX` if its end is not known.
    pub fn remaining(&self, now: Moment) -> Option<Duration> {
        if self.since == Moment::NEVER {
            return None;
        }
        match self.micros {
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
            RefuseReason::OverBudget => &mut self.interventions.over_budget,
        }
    }
}

impl Counters {
    pub fn count_admission(&mut self, waited: Duration) {
        self.admitted += 1;
        self.waited_micros += waited.as_micros() as u64;
        if let Some(bucket) = WAIT_BUCKETS.iter().position(|&end| waited.as_secs_f64() <= end) {
            self.waits[bucket] += 1;
        }
    }
}
