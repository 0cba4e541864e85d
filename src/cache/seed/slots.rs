//! The seeds that one kind of request has, and whether seeds pay for that kind.

use std::cmp::Reverse;
use std::time::Duration;

use super::folder::{self, ENDING, Seed, is_fresh};
use crate::cache::key::Key;
use crate::cache::store::Store;
use crate::cache::tally::{Counter, Tally};
use crate::git::repository;

/// A pack that costs git less than this gains too little from a seed.
pub const LEAST_SEEDED_CPU: Duration = Duration::from_millis(40);
/// Branches that differ much each need a seed of their own.
pub const SLOTS: usize = 4;
/// After this many requests in a row that no seed has helped, only some try: in the end, one in `TRIED_EVERY`.
const MOST_MISSES: u32 = 4;
const TRIED_EVERY: u32 = 32;

/// The seeds of one object store and kind of request.
#[derive(Clone, Copy)]
pub struct Seeds<'a> {
    pub store: &'a Store<'a>,
    pub tally: &'a Tally,
    pub key: &'a Key,
    pub max_age: Duration,
}

impl Seeds<'_> {
    pub(super) fn name(&self, slot: usize) -> String {
        self.key.file(&format!("{slot}.{ENDING}"))
    }

    /// The seeds that may be used, the newest first.
    pub(super) fn all(&self) -> Vec<Seed> {
        let open = |slot| Seed::open(&self.store.folder, self.name(slot));
        let mut seeds: Vec<Seed> = (0..SLOTS).filter_map(open).collect();
        if seeds.is_empty() {
            return seeds;
        }
        let stored_as = repository::largest_pack();
        seeds.retain(|seed| {
            is_fresh(seed.folder.path(), self.store.settings) && seed.manifest.stored_as == stored_as
        });
        seeds.sort_by_cached_key(|seed| Reverse(folder::made_at(seed.folder.path())));
        seeds
    }

    pub fn exist(&self) -> bool {
        (0..SLOTS).any(|slot| is_fresh(&self.store.folder.path().join(self.name(slot)), self.store.settings))
    }

    /// Counts a request, and returns whether it should look for a seed or make one.
    pub fn are_of_use(&self) -> bool {
        let times = self.tally.count(Counter::RequestsOfKind(self.key), self.max_age);
        // While seeds do not help, they are tried ever more seldom.
        let misses = self.tally.get(Counter::Unseeded(self.key), self.max_age);
        if misses > MOST_MISSES && !misses.is_power_of_two() && !misses.is_multiple_of(TRIED_EVERY) {
            self.note_help(false);
            return false;
        }
        if self.exist() {
            return true;
        }
        !self.is_of_a_small_kind()
            && !self.store.is_too_large(self.key)
            && self.tally.is_likely_to_pay(times, Counter::UnpaidSeeds)
    }

    pub fn note_help(&self, has_helped: bool) {
        if has_helped {
            self.tally.set(Counter::Unseeded(self.key), 0);
        } else {
            self.tally.count(Counter::Unseeded(self.key), self.max_age);
        }
    }

    pub(super) fn is_of_a_small_kind(&self) -> bool {
        self.tally.get(Counter::Small(self.key), self.max_age) > 0
    }

    /// Notes what it has cost git to build a pack of this kind from scratch.
    pub fn note_cost(&self, cpu: Duration) {
        self.tally.set(Counter::Small(self.key), (cpu < LEAST_SEEDED_CPU).into());
    }
}
