//! The size of work, and what each kind of request has been seen to need.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::sys::clock::Moment;

/// The lowest level ends here, and each further one at four times the one before.
const FIRST_END_MICROS: u64 = 6250;
/// Work that needs more than either of these is heavy.
pub const SMALL_CPU: Duration = Duration::from_millis(SMALL_MS as u64);
pub const SMALL_MS: u32 = 100;
pub const SMALL_MEMORY: u64 = 32 << 20;

const REMEMBERED_SECONDS: u32 = 600;
const SETS: usize = 64;
const WAYS: usize = 4;

/// Work of about one size, by its CPU time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Level(pub u8);

impl Level {
    pub const LOWEST: Self = Self(0);

    pub fn of(cpu_ms: u32) -> Self {
        let steps = (u64::from(cpu_ms) * 1000 / FIRST_END_MICROS).checked_ilog(4);
        steps.map_or(Self::LOWEST, |steps| Self(steps as u8 + 1))
    }

    /// The least CPU time that is too much for it.
    pub fn end(self) -> Duration {
        Duration::from_micros(FIRST_END_MICROS << (2 * self.0))
    }

    pub fn is_heavy(self) -> bool {
        self >= Self::of(SMALL_MS)
    }
}

/// What the next request of one kind is expected to need.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Cost {
    key: u32,
    seen_at_second: u32,
    pub cpu_ms: u32,
    memory_mib: u16,
    /// Not 0 once a request has been watched to its end, so that the figures are no longer lower bounds.
    is_settled: u16,
}

impl Cost {
    /// The memory to keep free for one more request, given the operator's `estimate`. It has a margin, because
    /// peaks fall between looks.
    pub fn memory(&self, estimate: u64) -> u64 {
        let seen = self.memory_seen();
        if self.is_settled() { (seen + seen / 2).max(SMALL_MEMORY) } else { seen.max(estimate) }
    }

    pub fn memory_seen(&self) -> u64 {
        u64::from(self.memory_mib) << 20
    }

    pub fn is_settled(&self) -> bool {
        self.is_settled != 0
    }

    fn age(&self, now: Moment) -> u32 {
        second(now).abs_diff(self.seen_at_second)
    }
}

fn second(now: Moment) -> u32 {
    (now.0 / 1_000_000) as u32
}

/// By [`super::entry::Entry::cost_key`]. If there are too many kinds, the longest unseen is forgotten.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Costs([[Cost; WAYS]; SETS]);

impl Costs {
    pub fn get(&self, key: u32, now: Moment) -> Option<&Cost> {
        let is_current = |cost: &&Cost| key != 0 && cost.key == key && cost.age(now) < REMEMBERED_SECONDS;
        self.0[key as usize % SETS].iter().find(is_current)
    }

    fn change(&mut self, key: u32, now: Moment, change: impl FnOnce(&mut Cost)) {
        let known = self.get(key, now).copied();
        let mut cost = Cost { key, seen_at_second: second(now), ..known.unwrap_or(Cost::zeroed()) };
        change(&mut cost);
        // Most requests are of the lowest level, and need no remembering.
        if key == 0 || known.is_none() && Level::of(cost.cpu_ms) == Level::LOWEST {
            return;
        }
        let set = self.0[key as usize % SETS].iter_mut();
        if let Some(slot) = set.max_by_key(|other| (other.key == key, other.key == 0, other.age(now))) {
            *slot = cost;
        }
    }

    /// A request of this kind has just grown into another level, and is still running.
    pub fn note_growth(&mut self, key: u32, cpu_ms: u32, now: Moment) {
        self.change(key, now, |cost| {
            if Level::of(cpu_ms) > Level::of(cost.cpu_ms) {
                cost.cpu_ms = cpu_ms;
                cost.is_settled = 0;
            }
        });
    }

    pub fn note_memory(&mut self, key: u32, mib: u32, now: Moment) {
        self.change(key, now, |cost| {
            cost.memory_mib = cost.memory_mib.max(mib.try_into().unwrap_or(u16::MAX))
        });
    }

    /// A request of this kind has ended, with a CPU time in `range`. The latest request sets the cost, so no outlier
    /// counts for long. Its memory is known only if it was watched for most of its time.
    pub fn note_end(&mut self, key: u32, range: [u32; 2], memory_mib: Option<u32>, now: Moment) {
        self.change(key, now, |cost| {
            cost.cpu_ms = cost.cpu_ms.min(range[1]).max(range[0]);
            if let Some(mib) = memory_mib {
                cost.memory_mib = (cost.memory_mib / 2).max(mib.try_into().unwrap_or(u16::MAX));
                cost.is_settled = 1;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Moment {
        Moment(1 + seconds * 1_000_000)
    }

    #[test]
    fn each_level_is_four_times_the_one_before() {
        assert_eq!(
            [6, 7, 24, 25, 99, 100, 399, 400, 16_000].map(|ms| Level::of(ms).0),
            [0, 1, 1, 2, 2, 3, 3, 4, 6]
        );
        assert_eq!(Level::of(100).end(), Duration::from_millis(400));
    }

    #[test]
    fn an_outlier_counts_only_until_the_next_of_its_kind_has_ended() {
        let mut costs = Costs::zeroed();
        costs.note_growth(7, 9000, at(0));
        costs.note_memory(7, 400, at(0));
        assert_eq!(costs.get(7, at(0)).unwrap().memory(256 << 20), 400 << 20);
        (1..=4).for_each(|second| costs.note_end(7, [30, 30], Some(40), at(second)));
        let cost = costs.get(7, at(5)).unwrap();
        assert_eq!((cost.cpu_ms, cost.memory(256 << 20)), (30, 60 << 20));
    }

    #[test]
    fn the_longest_unseen_kind_makes_way() {
        let mut costs = Costs::zeroed();
        let keys = [1, 65, 129, 193, 1, 257];
        (0..).zip(keys).for_each(|(seconds, key)| costs.note_growth(key, 500, at(seconds)));
        assert_eq!(keys.map(|key| costs.get(key, at(9)).is_some()), [true, false, true, true, true, true]);
    }
}
