//! Who gets a ticket next, at what priority, and what an asker is told.

use std::time::Duration;

use strum::EnumCount;

use super::{Action, Decision, Stepper};
use crate::policy::buckets::{Buckets, WaitReason};
use crate::policy::class::Priority;
use crate::policy::entry::{Entry, Flags, State, WHOLE};
use crate::policy::level::{Level, SMALL_MEMORY};
use crate::policy::memory::{Memory, Size};
use crate::policy::operation::{Kind, Stage};
use crate::policy::order::{LEAST_CHARGE_MS, MOST_PASSES, Turn};
use crate::policy::pool::Pool;
use crate::policy::table::RefuseReason;
use crate::policy::{flood, memory, niceness, overflow};

fn may_be_owed_a_pace(entry: &Entry) -> bool {
    entry.class.priority > Priority::Low && !matches!(entry.kind, Kind::Command | Kind::Gc)
}

impl Stepper<'_> {
    fn turn(&self, buckets: &Buckets, entry: &Entry) -> Turn {
        let turn = self.table.flows.turn(entry, buckets.size_ms(self.table.shared, entry));
        if buckets.is_urgent(self.table.shared, entry) { turn.when_urgent() } else { turn }
    }

    /// The other waiters that lack nothing but room, and whose level is within `spread` of the level of `entry`.
    fn rivals<'s>(
        &'s self,
        buckets: &'s Buckets,
        entry: &'s Entry,
        spread: u8,
    ) -> impl Iterator<Item = &'s Entry> {
        let shared = &*self.table.shared;
        let level = buckets.level(shared, entry);
        let is_rival = move |other: &&Entry| {
            other.id != entry.id
                && buckets.level(shared, other).0.abs_diff(level.0) <= spread
                && matches!(
                    buckets.obstacle(shared, other),
                    None | Some(WaitReason::Limit | WaitReason::Cpu | WaitReason::Memory)
                )
        };
        self.table.seats.queue(entry.pool).map(|(_, other)| other).filter(is_rival)
    }

    pub(super) fn schedule(&mut self, pool: Pool) {
        if self.table.seats.queued(pool) == 0 {
            return;
        }
        let Some(mut buckets) = self.buckets(pool) else { return };
        while let Some(seat) = self.next(pool, &buckets) {
            self.grant(&mut buckets, seat);
        }
    }

    /// The waiter with room whose turn is first. One that lacks only memory keeps its place against other large work that
    /// has yet to take its memory. Smaller work that is held for memory fills the share for tiny work, so it goes on
    /// before more large work starts.
    fn next(&mut self, pool: Pool, buckets: &Buckets) -> Option<usize> {
        let (shared, seats) = (&*self.table.shared, &*self.table.seats);
        let (mut ready, mut short_of_memory) = (Vec::new(), Vec::new());
        let mut is_work_held = false;
        for (seat, entry) in seats.queue(pool).filter(|(_, entry)| entry.state == State::Waiting) {
            match buckets.obstacle(shared, entry) {
                None => ready.push((self.turn(buckets, entry), seat)),
                Some(WaitReason::Memory) if buckets.is_large(shared, entry) => {
                    short_of_memory.push((self.turn(buckets, entry), seat))
                }
                Some(WaitReason::Memory) => is_work_held |= entry.cpu_ms > 0,
                Some(_) => {}
            }
        }
        if let Some(&(first, _)) = short_of_memory.iter().min() {
            let may_pass = |entry: &Entry| {
                entry.is(Flags::EXEMPT) || !buckets.is_large(shared, entry) || memory::is_large(entry)
            };
            ready.retain(|&(turn, seat)| turn < first || may_pass(&seats[seat]));
            // Otherwise a flood could keep it undecided for good.
            if buckets.scarce_memory().is_some_and(Memory::is_undecided) {
                let is_lean =
                    |entry: &Entry| !entry.is(Flags::EXEMPT) && buckets.need(shared, entry) == Size::Lean;
                ready.retain(|&(_, seat)| !(seats[seat].is(Flags::HOLDABLE) && is_lean(&seats[seat])));
            }
        }
        let is_owed = |entry: &Entry| {
            entry.is(Flags::EXEMPT) || entry.passes >= MOST_PASSES || buckets.is_urgent(shared, entry)
        };
        let stands_back = |entry: &Entry| {
            is_work_held && entry.cpu_ms == 0 && buckets.is_large(shared, entry) && !is_owed(entry)
        };
        let &(_, chosen) = ready.iter().filter(|&&(_, seat)| !stands_back(&seats[seat])).min()?;
        if buckets.is_large(shared, &seats[chosen]) {
            ready.extend(short_of_memory);
        }
        self.count_passes(&ready, chosen);
        Some(chosen)
    }

    /// Counts a pass for the oldest `ready` waiter of each priority up to that of `chosen`, so that none starves.
    fn count_passes(&mut self, ready: &[(Turn, usize)], chosen: usize) {
        let seats = &*self.table.seats;
        let mut oldest: [Option<usize>; Priority::COUNT] = Default::default();
        for &(_, seat) in ready {
            let priority = seats[seat].class.priority;
            let slot = &mut oldest[priority as usize];
            if priority <= seats[chosen].class.priority
                && slot.is_none_or(|older| seats[seat].id < seats[older].id)
            {
                *slot = Some(seat);
            }
        }
        for passed in oldest.into_iter().flatten().filter(|&seat| seat != chosen) {
            self.table.seats.update(passed, |entry| entry.passes = entry.passes.saturating_add(1));
        }
    }

    /// Counts a pass for the oldest waiter that lacks a little memory, if `chosen` is younger and takes room that it could have
    /// used. Older work that is held for much memory goes first, or all of a flood would be let in one by one.
    fn count_a_pass_for_memory(&mut self, buckets: &Buckets, chosen: &Entry) {
        let Some(memory) = buckets.scarce_memory() else { return };
        let shared = &*self.table.shared;
        let is_in_line = |(_, other): &(usize, &Entry)| {
            other.id < chosen.id
                && other.state == State::Waiting
                && (other.cpu_ms > 0 || !buckets.is_large(shared, other))
                && buckets.obstacle(shared, other) == Some(WaitReason::Memory)
        };
        let line = self.table.seats.queue(chosen.pool).filter(is_in_line);
        let Some((seat, oldest)) = line.min_by_key(|(_, other)| other.id) else { return };
        let need = buckets.need(shared, oldest);
        if need < Size::Large && (need <= buckets.need(shared, chosen) || memory.largest() < need) {
            self.table.seats.update(seat, |entry| entry.passes = entry.passes.saturating_add(1));
        }
    }

    fn grant(&mut self, buckets: &mut Buckets, seat: usize) {
        let waiter = self.table.seats[seat];
        self.count_a_pass_for_memory(buckets, &waiter);
        let shared = &*self.table.shared;
        let size_ms = buckets.size_ms(shared, &waiter);
        // Exempt work is let in whatever it needs.
        let allowance = buckets.allowance(shared, &waiter).unwrap_or(waiter.memory() * 2 + SMALL_MEMORY);
        let mut entry = Entry {
            state: State::Granted,
            since: self.now,
            passes: 0,
            demand: if waiter.is_idle() { WHOLE } else { waiter.demand },
            allowed_mib: allowance.div_ceil(1 << 20).try_into().unwrap_or(u32::MAX),
            least_ms: if waiter.is(Flags::HOLDABLE) { size_ms } else { waiter.least_ms },
            ..waiter
        };
        entry.niceness = self.niceness(buckets, &entry).max(entry.niceness);
        buckets.admit(shared, &entry);
        self.table.flows.charge(&mut entry, size_ms.max(LEAST_CHARGE_MS), self.now);
        self.table.seats.replace(seat, Some(entry));
        self.actions.push(Action::Wake(seat));
    }

    pub(super) fn niceness(&self, buckets: &Buckets, entry: &Entry) -> u8 {
        if self.policy.rules(entry.pool).is_none_or(|rules| rules.by_use.is_none()) {
            return 0;
        }
        let level = buckets.level(self.table.shared, entry);
        // A tiny connection is never lowered, since all that it goes on to do would be too.
        let is_tiny = level == Level::LOWEST;
        let is_one_of_many = || {
            flood::is_busy(self.table.flows, entry)
                || flood::is_in_a_crowd(self.table.seats, self.table.flows, entry)
        };
        let fills_its_level =
            || !is_tiny && buckets.is_crowded(level) && entry.class.priority < Priority::High;
        let keeps_others_waiting = || {
            let with_level = |waiter| (waiter, buckets.level(self.table.shared, waiter));
            self.rivals(buckets, entry, (!is_tiny).into())
                .any(|waiter| niceness::is_part_of((entry, level), with_level(waiter)))
        };
        let is_in_a_flood = (!is_tiny || entry.is(Flags::HOLDABLE))
            && self.now.since(self.table.shared.starved) > niceness::STARVED_FOR
            && !entry.is(Flags::AHEAD)
            && is_one_of_many()
            && (fills_its_level() || keeps_others_waiting());
        niceness::of(entry, level, is_in_a_flood, || {
            may_be_owed_a_pace(entry) && !flood::is_in_a_crowd(self.table.seats, self.table.flows, entry)
        })
    }

    /// Each level has extra room for a newcomer whose turn is first. So
    /// two long clones keep nobody else waiting, and a person does not wait for a flood.
    fn with_extra_room(&self, buckets: &Buckets, entry: &Entry) -> Option<Entry> {
        let shared = &*self.table.shared;
        let ahead = Entry { flags: entry.flags | Flags::AHEAD, ..*entry };
        let is_first = || {
            // A waiter that is overdue is owed the next regular ticket, but has no claim to the extra room.
            let turn = |entry: &Entry| self.turn(buckets, entry).regardless_of_age();
            self.rivals(buckets, entry, 0).all(|rival| turn(entry) < turn(rival))
        };
        let would_starve = |other: &Entry| {
            other.passes >= MOST_PASSES && buckets.obstacle(shared, other) == Some(WaitReason::Memory)
        };
        let takes_what_is_owed = || {
            buckets.is_large(shared, entry)
                && self.table.seats.queue(entry.pool).any(|(_, other)| would_starve(other))
        };
        (buckets.is_newcomer(shared, entry)
            && buckets.obstacle(shared, &ahead).is_none()
            && is_first()
            && !takes_what_is_owed())
        .then_some(ahead)
    }

    /// Nobody outside a crowd is to wait for longer than plain git would take. Those who came first are of a crowd too.
    fn set_the_pace(&mut self, seat: usize) {
        let (entry, seats) = (self.table.seats[seat], &mut *self.table.seats);
        let Some(terms) = self.policy.rules(entry.pool).and_then(|rules| rules.by_use) else { return };
        let is_in_a_crowd = flood::is_in_a_crowd(seats, self.table.flows, &entry);
        let is_owed = !is_in_a_crowd && may_be_owed_a_pace(&entry);
        let slowdown =
            if is_owed { flood::competitors(seats).div_ceil(terms.level_room.max(1) as usize) } else { 0 };
        seats.update(seat, |entry| entry.slowdown = slowdown.try_into().unwrap_or(u16::MAX));
        if is_in_a_crowd {
            let early = seats.queue(entry.pool).filter(|(_, other)| {
                other.slowdown > 0
                    && (flood::are_alike(&entry, other) || flood::is_busy(self.table.flows, other))
                    && flood::is_in_a_crowd(seats, self.table.flows, other)
            });
            for seat in early.map(|(seat, _)| seat).collect::<Vec<_>>() {
                seats.update(seat, |entry| entry.slowdown = 0);
            }
        }
    }

    /// The room that a connection has just given up is for its step, or each small push and archive would queue twice.
    fn take_over_the_room(&mut self, seat: usize) {
        let entry = self.table.seats[seat];
        if entry.stage == Stage::Step
            && entry.state == State::Waiting
            && let Some(mut buckets) = self.buckets(entry.pool)
            && buckets.level(self.table.shared, &entry) == Level::LOWEST
            && buckets.obstacle(self.table.shared, &entry).is_none()
        {
            self.grant(&mut buckets, seat);
        }
    }

    pub(super) fn answer(&mut self, seat: usize, waited: Duration, is_new: bool, may_wait: bool) {
        let pool = self.table.seats[seat].pool;
        if self.table.seats[seat].state == State::Unresponsive {
            self.table.seats.set_state(seat, State::Waiting);
        }
        if is_new {
            self.set_the_pace(seat);
            self.take_over_the_room(seat);
        }
        self.schedule(pool);
        let mut reason = WaitReason::Turn;
        let mut has_timed_out = false;
        if self.table.seats[seat].is_queued()
            && let Some((rules, mut buckets)) = self.policy.rules(pool).zip(self.buckets(pool))
        {
            let entry = self.table.seats[seat];
            reason = buckets.obstacle(self.table.shared, &entry).unwrap_or(reason);
            if reason == WaitReason::Pause {
                self.table.seats.update(seat, |entry| entry.flags |= Flags::PAUSED);
            }
            has_timed_out = waited >= self.policy.timeout(pool, self.table.seats[seat].is(Flags::PAUSED));
            if is_new && let Some(ahead) = self.with_extra_room(&buckets, &entry) {
                self.table.seats.replace(seat, Some(ahead));
                self.grant(&mut buckets, seat);
            } else if is_new && may_wait && !has_timed_out {
                self.table.seats.update(seat, |entry| entry.flags |= Flags::WAITED);
                if let Some(victim) = overflow::victim(self.table.seats, rules, &buckets, &entry) {
                    self.tell(victim, State::Evicted);
                }
            }
        }
        let decision = match self.table.seats[seat].state {
            State::Evicted => Decision::Refuse(RefuseReason::QueueFull),
            State::Cancelled => Decision::Refuse(RefuseReason::Cancelled),
            State::Blocked => Decision::Refuse(RefuseReason::Blocked),
            State::OverBudget => Decision::Refuse(RefuseReason::OverBudget),
            State::Waiting if has_timed_out && may_wait => Decision::Refuse(RefuseReason::Timeout),
            State::Waiting => Decision::Wait(reason),
            _ => Decision::Admit,
        };
        if decision != Decision::Admit {
            self.actions.push(Action::HeldUp(reason));
        }
        self.actions.push(Action::Answer(decision));
    }
}
