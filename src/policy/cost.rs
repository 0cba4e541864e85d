//! What work costs: measuring a holder, and remembering the kinds of request that proved costly.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::entry::{Entry, Flags};
use crate::sys::clock::Moment;

/// Work that needs more than any of these is costly. Only a pack's trial counts the bytes.
pub const SMALL_CPU: Duration = Duration::from_millis(100);
pub const SMALL_MEMORY: u64 = 32 << 20;
pub const SMALL_OUTPUT: usize = 2 << 20;
/// The same for a listing, or a fetch before its pack. These are many, and so must be cheaper.
pub const SMALL_LISTING_CPU: Duration = Duration::from_millis(20);

pub const MEASURE_EVERY: Duration = Duration::from_millis(200);
/// A holder is idle if none of its processes wants to run, and it has used no more than this since the last look.
const IDLE_CPU_MS: u32 = 20;
/// A kind of request is costly until none has been seen to be for this long.
const REMEMBERED_SECONDS: u32 = 60;
const SETS: usize = 16;
const WAYS: usize = 4;

/// What a holder and its descendants have used.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    pub cpu_ms: u32,
    pub memory: u64,
    /// Whether one of them is running, or waiting for a CPU or a disk.
    pub is_runnable: bool,
}

/// The most that requests of one kind have been seen to use.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Cost {
    key: u32,
    seen_at_second: u32,
    pub cpu_ms: u32,
    memory_mib: u16,
    /// Not 0 once one of them has ended, so that `memory_mib` is no longer a lower bound.
    is_settled: u16,
}

impl Cost {
    /// What to keep free for one more, given the operator's `estimate`. Peaks fall between looks, so it has a margin.
    pub fn memory(&self, estimate: u64) -> u64 {
        let seen = u64::from(self.memory_mib) << 20;
        if self.is_settled == 0 { seen.max(estimate) } else { (seen + seen / 2).max(SMALL_MEMORY) }
    }

    fn age(&self, now: Moment) -> u32 {
        second(now).abs_diff(self.seen_at_second)
    }
}

fn second(now: Moment) -> u32 {
    (now.0 / 1_000_000) as u32
}

/// The costly kinds of request, by [`Entry::cost_key`]. If there are too many, the longest unseen is forgotten.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Costs([[Cost; WAYS]; SETS]);

impl Costs {
    pub fn get(&self, key: u32, now: Moment) -> Option<&Cost> {
        self.0[key as usize % SETS]
            .iter()
            .find(|cost| key != 0 && cost.key == key && cost.age(now) < REMEMBERED_SECONDS)
    }

    pub fn remember(&mut self, key: u32, cpu_ms: u32, memory: u64, now: Moment) {
        let known = self.get(key, now).copied().unwrap_or(Cost { key, ..Cost::zeroed() });
        let set = self.0[key as usize % SETS].iter_mut();
        let Some(slot) = set.max_by_key(|cost| (cost.key == key, cost.key == 0, cost.age(now))) else {
            return;
        };
        let memory_mib = known.memory_mib.max((memory >> 20).try_into().unwrap_or(u16::MAX));
        *slot = Cost { seen_at_second: second(now), cpu_ms: known.cpu_ms.max(cpu_ms), memory_mib, ..known };
    }

    /// Notes that a holder which was measured to be costly has ended.
    pub fn settle(&mut self, key: u32) {
        self.0[key as usize % SETS]
            .iter_mut()
            .filter(|cost| cost.key == key)
            .for_each(|cost| cost.is_settled = 1);
    }

    /// Takes in a `measurement` of a holder, for which `budget` is the CPU time of small work.
    pub fn review(&mut self, entry: &mut Entry, measurement: Measurement, budget: Duration, now: Moment) {
        let gained_ms = measurement.cpu_ms.saturating_sub(entry.cpu_ms);
        let is_idle =
            !measurement.is_runnable && gained_ms <= IDLE_CPU_MS && now.since(entry.since) >= MEASURE_EVERY;
        entry.cpu_ms = measurement.cpu_ms;
        entry.flags.set(Flags::IDLE, is_idle);
        if u128::from(measurement.cpu_ms) > budget.as_millis() || measurement.memory > SMALL_MEMORY {
            entry.flags = (entry.flags | Flags::COSTLY | Flags::MEASURED) - Flags::SMALL;
            // One that has long been asleep says nothing of what arrives now.
            if gained_ms > 0 {
                self.remember(entry.cost_key, measurement.cpu_ms, measurement.memory, now);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::entry::State;
    use crate::policy::pool::Pool;

    fn at(seconds: u64) -> Moment {
        Moment(1 + seconds * 1_000_000)
    }

    #[test]
    fn a_holder_that_passes_the_budget_makes_its_kind_costly_for_a_minute() {
        let mut costs = Costs::zeroed();
        let mut entry =
            Entry { cost_key: 7, flags: Flags::SMALL, ..Entry::new(1, Pool::Hosting, State::Running, at(0)) };
        let mut look = |seconds: u64, cpu_ms: u32, is_runnable: bool| {
            costs.review(&mut entry, Measurement { cpu_ms, memory: 0, is_runnable }, SMALL_CPU, at(seconds));
            (entry.flags, costs.get(7, at(seconds)).is_some())
        };
        let costly = Flags::COSTLY | Flags::MEASURED;
        assert_eq!(look(1, 10, true), (Flags::SMALL, false));
        assert_eq!(look(2, 20, false), (Flags::SMALL | Flags::IDLE, false));
        assert_eq!(look(3, 500, false), (costly, true));
        assert_eq!(look(62, 500, false), (costly | Flags::IDLE, true));
        assert_eq!(look(63, 500, false), (costly | Flags::IDLE, false));
    }

    #[test]
    fn memory_goes_by_the_estimate_until_one_has_been_seen_to_its_end() {
        let mut costs = Costs::zeroed();
        costs.remember(7, 0, 40 << 20, at(0));
        assert_eq!(costs.get(7, at(0)).unwrap().memory(256 << 20), 256 << 20);
        costs.settle(7);
        assert_eq!(costs.get(7, at(0)).unwrap().memory(256 << 20), 60 << 20);
    }

    #[test]
    fn the_longest_unseen_kind_makes_way() {
        let mut costs = Costs::zeroed();
        let keys = [1, 17, 33, 49, 1, 65];
        (0..).zip(keys).for_each(|(seconds, key)| costs.remember(key, 0, 0, at(seconds)));
        assert_eq!(keys.map(|key| costs.get(key, at(9)).is_some()), [true, false, true, true, true, true]);
    }
}
