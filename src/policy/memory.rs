//! Whether there is memory for more work.
//!
//! Work is given an allowance, which is kept free for it. Work that can be held starts on little, and asks for more as it
//! grows. Held work keeps its memory, so the largest operation must be able to finish: room is kept for
//! it, and it can always go on.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::entry::{Entry, Flags, State};
use super::level::{Cost, Level, SMALL_MEMORY};
use super::modest::Modest;
use super::operation::Stage;
use super::order::MOST_PASSES;
use super::pool::Pool;
use super::seats::Seats;
use super::table::Shared;
use crate::sys::clock::Moment;

const FOR_A_CONNECTION: u64 = 4 << 20;
pub const LEAST_ALLOWANCE: u64 = 4 << 20;
/// What work that starts on the least allowance can have by its runner's first look.
const BY_THE_FIRST_LOOK: u64 = 3 * LEAST_ALLOWANCE;
/// Work up to this size has a share of its own.
const TINY: u64 = 16 << 20;
/// Of many requests of one form, this many can tell what the rest need.
const FEW: u32 = 3;
/// More than a few that have come within this time, and have yet to run, are a burst.
const BURST_MS: u32 = 400;
/// Only a newer request can have come alone, or the last few of a burst would pass for that.
const ALONE_MS: u32 = 250;

pub struct Memory {
    pool: Pool,
    now: Moment,
    is_in_a_burst: bool,
    modest: Modest,
    /// `adaptive.memory.per_ticket`.
    estimate: u64,
    /// What would be available if none of our work ran.
    total: u64,
    available: u64,
    /// What is left once the holders of all pools have taken their allowances.
    spare: u64,
    /// The size and the id of the largest work that is running or held.
    largest: Option<(u64, Reverse<u64>)>,
    /// Whether young work runs that has outgrown the tiny size.
    has_growing_work: bool,
    /// What idle holders have, and will free in the end.
    asleep: u64,
    has_a_slow_push: bool,
    /// What slow pushes have been allowed, and have yet to take.
    for_slow_pushes: u64,
    /// What tiny work that can be held has or may take.
    tiny_bytes: u64,
    /// The forms of request of which one has more than tiny work has.
    hungry_forms: BTreeSet<u64>,
    /// How many requests of each form have much memory.
    large_forms: BTreeMap<u64, u32>,
    /// The part of `tiny_bytes` that has been left unused by work that has run for a while.
    unused_by_the_steady: u64,
    /// How many other requests of each form have a share of `tiny_bytes`, and how many of each kind.
    tiny_forms: BTreeMap<u64, u32>,
    tiny_kinds: BTreeMap<u32, u32>,
    /// The work under [`SMALL_MEMORY`] that runs and cannot be held: its level, its size, and whether it is in the extra room.
    lean_work: BTreeSet<(Level, Size, bool)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Size {
    Tiny,
    Lean,
    Large,
}

impl Size {
    pub fn of(bytes: u64) -> Self {
        if bytes <= TINY {
            Self::Tiny
        } else if bytes <= SMALL_MEMORY {
            Self::Lean
        } else {
            Self::Large
        }
    }
}

/// Whether it has much memory, or has been allowed much.
pub fn is_large(entry: &Entry) -> bool {
    entry.memory_claimed() > SMALL_MEMORY
}

impl Memory {
    pub fn new(pool: Pool, estimate: u64, shared: &Shared, seats: &Seats, now: Moment) -> Self {
        let available = shared.load.available(seats);
        let is_new = |(_, entry): &(usize, &Entry)| {
            entry.is(Flags::HOLDABLE) && entry.cpu_ms == 0 && entry.age_ms(now) < BURST_MS
        };
        let held = || seats.held().filter(|entry| entry.pool == pool && entry.state == State::Waiting);
        let mut memory = Self {
            pool,
            now,
            modest: shared.modest,
            is_in_a_burst: seats.iter().filter(is_new).count() as u32 > FEW + 1,
            estimate,
            total: available.saturating_add(seats.memory()),
            spare: available,
            available,
            tiny_bytes: 0,
            unused_by_the_steady: 0,
            large_forms: BTreeMap::new(),
            tiny_forms: BTreeMap::new(),
            tiny_kinds: BTreeMap::new(),
            largest: held().map(|entry| (entry.memory_claimed(), Reverse(entry.id))).max(),
            hungry_forms: BTreeSet::new(),
            asleep: seats.unread().memory[pool],
            has_growing_work: false,
            has_a_slow_push: false,
            for_slow_pushes: 0,
            lean_work: BTreeSet::new(),
        };
        for entry in held().filter(|entry| (1..=TINY).contains(&entry.allowed_memory())) {
            memory.add_tiny(entry, entry.memory());
        }
        held().for_each(|entry| memory.add_to_its_form(entry));
        memory
    }

    fn add_to_its_form(&mut self, entry: &Entry) {
        if entry.memory() > TINY && entry.is(Flags::HOLDABLE) && (entry.is_queued() || !entry.is_idle()) {
            self.hungry_forms.insert(entry.form);
        }
        if entry.memory() > SMALL_MEMORY && !entry.is_idle() {
            *self.large_forms.entry(entry.form).or_default() += 1;
        }
    }

    fn are_many_large(&self, form: u64) -> bool {
        self.large_forms.get(&form) >= Some(&FEW)
    }

    /// Whether it has begun to grow as many of its form have. If it waited only once it had their memory, more work would have
    /// that much at one time than with plain git.
    pub fn is_turning_large(&self, entry: &Entry) -> bool {
        entry.is_queued()
            && entry.is_young()
            && entry.memory() >= LEAST_ALLOWANCE
            && self.are_many_large(entry.form)
    }

    fn add_tiny(&mut self, entry: &Entry, bytes: u64) {
        self.tiny_bytes += bytes;
        if !entry.is_young() && entry.memory() <= LEAST_ALLOWANCE {
            self.unused_by_the_steady += bytes - entry.memory();
        } else {
            *self.tiny_forms.entry(entry.form).or_default() += 1;
            *self.tiny_kinds.entry(entry.cost_key).or_default() += 1;
        }
    }

    fn may_be_hungry(&self, form: u64) -> bool {
        self.hungry_forms.contains(&form)
            || self.tiny_forms.get(&form) >= Some(&FEW) && !self.modest.has(form, self.now)
    }

    pub fn add(&mut self, holder: &Entry, level: Level, cost: Option<&Cost>) {
        let is_holdable = holder.is(Flags::HOLDABLE);
        let may_overshoot = holder.is_young() && !holder.is_idle() && !self.modest.has(holder.form, self.now);
        let allowed = match is_holdable {
            true if may_overshoot => holder.allowed_memory().max(BY_THE_FIRST_LOOK),
            true => holder.allowed_memory(),
            false => self.need(holder, level, cost),
        };
        let grows = holder.has_its_allowance();
        if grows {
            self.spare = self.spare.saturating_sub(allowed.saturating_sub(holder.memory()));
        }
        if holder.pool != self.pool {
            return;
        }
        self.add_to_its_form(holder);
        let size = allowed.max(holder.memory());
        if is_holdable && size <= TINY && grows {
            self.add_tiny(holder, size);
        }
        if holder.is_idle() && !(grows && size > SMALL_MEMORY) {
            self.has_a_slow_push |= grows;
            self.for_slow_pushes += if grows { size - holder.memory() } else { 0 };
            self.asleep += if grows { size } else { holder.memory() };
        } else if is_holdable || size > SMALL_MEMORY {
            self.largest = self.largest.max(Some((size, Reverse(holder.id))));
            self.has_growing_work |= holder.is_young() && size > TINY;
        } else {
            self.lean_work.insert((level, Size::of(allowed), holder.is(Flags::AHEAD)));
        }
    }

    /// Whether there is so much that no small work waits for it.
    pub fn is_plenty(&self) -> bool {
        self.spare > self.total / 2 + self.estimate
    }

    /// The size of the largest work that is running or held.
    pub fn largest(&self) -> Size {
        Size::of(self.largest.map_or(0, |(size, _)| size))
    }

    /// Whether nothing is large yet, but something may be in a moment. Only one can count on what is kept for the largest.
    pub fn is_undecided(&self) -> bool {
        self.has_growing_work && self.largest() < Size::Large
    }

    /// The memory that `entry` needs in all, to go on for now.
    pub fn need(&self, entry: &Entry, level: Level, cost: Option<&Cost>) -> u64 {
        if !entry.is(Flags::HOLDABLE) {
            return match cost {
                _ if level == Level::LOWEST && entry.leaves_its_work_to_others() => FOR_A_CONNECTION,
                _ if !level.is_heavy() => SMALL_MEMORY,
                Some(cost) => cost.memory(self.estimate),
                None => self.estimate,
            };
        }
        let known = cost.map_or(0, Cost::memory_seen).max(entry.memory());
        // Each of many that start together can be far past its allowance by the first look.
        let is_risky = self.may_be_hungry(entry.form) && !cost.is_some_and(Cost::is_settled);
        let least = if is_risky { BY_THE_FIRST_LOOK } else { LEAST_ALLOWANCE };
        let more = (known / 4).max(entry.memory().clamp(least, SMALL_MEMORY));
        if known < self.estimate { (known + more).min(self.estimate) } else { known + more }
    }

    /// The memory that `entry` may have if it goes on now; `None` if it must wait.
    pub fn allowance(&self, entry: &Entry, level: Level, cost: Option<&Cost>, is_due: bool) -> Option<u64> {
        let (need, held) = (self.need(entry, level, cost), entry.memory());
        let (is_lean, is_holdable) = (need <= SMALL_MEMORY, entry.is(Flags::HOLDABLE));
        let is_favoured = entry.is(Flags::AHEAD) || is_due;
        // A newcomer is judged by its kind, if it has one. Of any other work, only its form is known.
        let is_one_of_few = entry.cost_key != 0 && self.tiny_kinds.get(&entry.cost_key) < Some(&FEW);
        let is_ahead =
            entry.is(Flags::AHEAD) && is_one_of_few || is_favoured && !self.may_be_hungry(entry.form);
        if held < entry.allowed_memory() && !is_large(entry) && is_lean {
            return Some(entry.allowed_memory());
        }
        let more = need.saturating_sub(held);
        let largest_size = self.largest.map_or(0, |(size, _)| size);
        let for_the_largest = self.estimate.min(self.total / 3 * 2).saturating_sub(largest_size.max(need));
        let for_tiny_work = (3 * SMALL_MEMORY).min(self.total / 6);
        let kept_free = match is_holdable {
            false => 0,
            true if is_ahead && is_lean => for_the_largest / 4 * 3,
            true => for_the_largest + for_tiny_work,
        };
        // Slow pushes do not all grow at once, so for work that is due their allowances may overlap what is kept free.
        let kept_free =
            if is_due && is_lean { kept_free.saturating_sub(self.for_slow_pushes) } else { kept_free };
        if self.spare >= more + kept_free {
            // With plenty of memory, small work need not ask again, unless it is likely to turn large.
            return Some(match self.is_plenty() {
                true if is_holdable && held == 0 && cost.is_none() && self.are_many_large(entry.form) => {
                    LEAST_ALLOWANCE
                }
                true => need.max(SMALL_MEMORY),
                false => need,
            });
        }
        if is_lean && !is_holdable {
            return (!self.lean_work.contains(&(level, Size::of(need), entry.is(Flags::AHEAD))))
                .then_some(need);
        }
        // To keep its place would hold up all small work, so it takes from what is kept free.
        if is_lean && entry.passes >= MOST_PASSES && more <= self.spare {
            return Some(need);
        }
        // Tiny work has its share whatever has been promised to the rest, and a newcomer or due work can go beyond that.
        let quarters = match (is_ahead, is_favoured) {
            (true, _) => 8,
            (false, true) => 6,
            (false, false) => 3,
        };
        // Hungry work can have twice what it counts for by the time that it is held.
        let at_most = self.available / if self.hungry_forms.contains(&entry.form) { 2 } else { 1 };
        let share = (for_tiny_work / 4 * quarters).min(at_most);
        let taken = self.tiny_bytes - if is_favoured { self.unused_by_the_steady } else { 0 };
        // A burst uses all that up, and is held with it. So two more fit that are no part of it: they come one at a time,
        // and few of their form grow.
        let is_alone = match entry.cpu_ms {
            0 => is_due && !self.is_in_a_burst && entry.age_ms(self.now) < ALONE_MS,
            _ => is_due && !self.may_be_hungry(entry.form),
        };
        let fits_alone =
            is_alone && more <= self.spare && taken + more <= 2 * (for_tiny_work + BY_THE_FIRST_LOOK);
        if need <= TINY && (taken + more <= share || fits_alone) {
            return Some(need);
        }
        let is_the_largest = match self.largest {
            Some((size, Reverse(id))) => {
                id == entry.id || size <= SMALL_MEMORY && !is_lean && !self.is_undecided()
            }
            // Slow pushes must not take this way in one after another, and then all grow at once.
            None => !(self.has_a_slow_push && entry.stage == Stage::Step),
        };
        if !is_the_largest {
            None
        } else if self.asleep <= SMALL_MEMORY {
            Some(need)
        } else {
            // Those that sleep will free memory in the end, so it takes only what there is.
            let least = if cost.is_some_and(Cost::is_settled) { more } else { more.min(SMALL_MEMORY) };
            (self.spare >= least).then_some(need.min(held + self.spare))
        }
    }
}
