//! The pools as a state machine. Every change to an entry is made here, by [`step`].

mod granting;

use std::time::Duration;

use super::buckets::{Buckets, WaitReason};
use super::class::Class;
use super::entry::{Entry, Flags, State, WHOLE};
use super::level::{Level, SMALL_MS};
use super::limit::sample::Sample;
use super::memory::LEAST_ALLOWANCE;
use super::niceness;
use super::operation::Stage;
use super::pool::Pool;
use super::rules::{Policy, Rules};
use super::seats::Seats;
use super::table::{RefuseReason, Table};
use crate::sys::clock::Moment;

/// A waiter that has not taken up its grant in this time is stopped, and is passed over.
pub const GRANT_LAPSES: Duration = Duration::from_secs(1);
/// A measurement takes about 0.4 ms, so with this gap the idle holders together cost a few percent of one CPU.
const FOR_EACH_IDLE_HOLDER: Duration = Duration::from_millis(10);

/// What a holder and its descendants have used and done.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    pub cpu_ms: u32,
    pub memory: u64,
    /// Whether one of them is running, or waiting for a CPU.
    pub is_runnable: bool,
    /// Changes whenever one of them runs, moves a byte, or has a byte taken from it.
    pub activity: u32,
}

/// An event that names a seat is about the entry in that seat.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(
    test,
    derive(strum::EnumDiscriminants),
    strum_discriminants(name(EventKind), derive(strum::EnumCount))
)]
pub enum Event {
    /// A seat is taken by a new waiter, or by a holder that only the kernel knew of.
    Arrived(Entry),
    /// What the config and the blocks say of a waiter now.
    Classified {
        seat: usize,
        class: Class,
        is_exempt: bool,
        is_blocked: bool,
    },
    /// The budget of a waiter allows this many operations at once.
    Rationed(usize, u16),
    /// The budget of a waiter has nothing left.
    Overdrew(usize),
    /// The budget of an entry is being charged for its whole operation.
    Billed(usize),
    /// A waiter asks what is to become of it. `waited` is its operation's whole wait.
    Asked {
        seat: usize,
        waited: Duration,
        is_new: bool,
        may_wait: bool,
    },
    /// A waiter has taken its ticket's lock, having used `overhead_ms` of CPU time to get it.
    TookUp {
        seat: usize,
        overhead_ms: u32,
    },
    /// A later stage of a connection has begun.
    Yielded(usize),
    /// That stage has ended, and has answered for `cpu_ms` itself.
    Resumed {
        seat: usize,
        cpu_ms: u32,
    },
    /// A waiter has let a grant lapse, or fallen silent as the watcher.
    FellSilent(usize),
    /// The operator puts a waiter out of the queue.
    Dismissed(usize, RefuseReason),
    /// `measurement` is `None` if the holder cannot be seen. `may_be_ended` says whether the process that
    /// looked is allowed to end the holder.
    Measured {
        seat: usize,
        measurement: Option<Measurement>,
        may_be_ended: bool,
    },
    /// All the holders that were due have just been measured.
    Reviewed,
    /// The kernel has refused an [`Action::Renice`], so the holder still has this niceness.
    NotReniced(usize, u8),
    /// A runner's child has reached the end of its level or of its allowance. Its entry gives its ticket back, and waits
    /// for another.
    Outgrew {
        seat: usize,
        cpu_ms: u32,
        memory: u64,
    },
    /// A holder has done all its work, and its processes have used this much. `memory` is 0 unless a runner has seen it.
    Finished {
        seat: usize,
        cpu_ms: u32,
        memory: u64,
    },
    /// An entry's process has gone.
    Died(usize),
    /// An entry gives up its seat.
    Left(usize),
    Sampled(Sample),
    /// Grants whatever the other events have made possible.
    Schedule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Admit,
    Wait(WaitReason),
    Refuse(RefuseReason),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Wake(usize),
    /// The answer to [`Event::Asked`].
    Answer(Decision),
    /// What keeps whoever asked from being let in at once.
    HeldUp(WaitReason),
    /// What the answer would have been, if the mode were not `observe`.
    Spared(Decision),
    /// Give a holder its niceness, in place of the one that it had.
    Renice(Entry, u8),
    End(Entry),
    Resized(Pool, Sample, u32),
}

impl Decision {
    /// The decision in the words of the log.
    pub fn describe(self) -> String {
        match self {
            Self::Admit => "admit".into(),
            Self::Wait(reason) => format!("wait: {}", <&str>::from(reason)),
            Self::Refuse(reason) => format!("refuse: {}", <&str>::from(reason)),
        }
    }
}

pub fn step(table: Table, policy: &Policy, event: Event, now: Moment) -> Vec<Action> {
    let mut stepper = Stepper { table, policy, now, actions: Vec::new() };
    stepper.take(event);
    if !policy.is_enforcing {
        stepper.only_observe(event);
    }
    stepper.actions
}

/// The time from one measurement of a holder to the next; `None` if no rule needs it measured. Young holders
/// are measured soon. Those that are idle or have long been quiet are measured seldom, the more so if there are many
/// `holders`.
pub fn measure_every(entry: &Entry, rules: &Rules, holders: usize) -> Option<Duration> {
    let for_use =
        rules.by_use.map(|_| Duration::from_millis((entry.measured_at_ms / 2).clamp(20, 200).into()));
    let for_stalls = rules.stall.after.into_iter().chain(rules.stall.kill_after).map(|time| time / 4);
    let longest = Duration::from_secs(1) + Duration::from_millis(4) * holders as u32;
    let soonest = if entry.is_idle() { FOR_EACH_IDLE_HOLDER * holders as u32 } else { Duration::ZERO };
    let every = for_stalls.chain(for_use).min()?.max(entry.quiet_for() / 2).max(soonest).min(longest);
    matches!(entry.state, State::Running | State::Stalled).then_some(every)
}

/// The seat of each holder that is to be measured again, and when.
pub fn by_urgency<'a>(seats: &'a Seats, policy: &'a Policy) -> impl Iterator<Item = (Moment, usize)> {
    let count = seats.holders().count() + seats.unread().idle as usize;
    seats.holders().filter_map(move |(seat, entry)| {
        let every = measure_every(entry, policy.rules(entry.pool)?, count)?;
        Some((entry.since.after(Duration::from_millis(entry.measured_at_ms.into()) + every), seat))
    })
}

struct Stepper<'a> {
    table: Table<'a>,
    policy: &'a Policy,
    now: Moment,
    actions: Vec<Action>,
}

impl<'a> Stepper<'a> {
    fn take(&mut self, event: Event) {
        let seats = &mut *self.table.seats;
        match event {
            Event::Arrived(entry) => _ = seats.add(entry),
            Event::Classified { seat, class, is_exempt, is_blocked } => seats.update(seat, |entry| {
                entry.class = class;
                entry.flags.set(Flags::EXEMPT, is_exempt);
                if is_blocked && entry.is_queued() {
                    entry.state = State::Blocked;
                }
            }),
            Event::Billed(seat) => seats.update(seat, |entry| entry.payer = 0),
            Event::Rationed(seat, ration) => self.ration(seat, ration),
            Event::Overdrew(seat) => seats.update(seat, |entry| {
                if entry.is_queued() || entry.state == State::Granted {
                    entry.state = State::OverBudget;
                }
            }),
            Event::Asked { seat, waited, is_new, may_wait } => self.answer(seat, waited, is_new, may_wait),
            Event::TookUp { seat, overhead_ms } => seats.update(seat, |entry| {
                entry.state = State::Running;
                if entry.cpu_ms == 0 {
                    entry.overhead_ms = overhead_ms;
                }
            }),
            Event::Resumed { seat, cpu_ms } => seats.update(seat, |entry| {
                entry.overhead_ms = entry.overhead_ms.saturating_add(cpu_ms);
                if entry.state == State::Yielded {
                    entry.state = State::Running;
                }
            }),
            Event::Yielded(seat) => {
                if self.table.seats[seat].is_light() {
                    self.learn_from_connection(seat);
                }
                self.table.seats.set_state(seat, State::Yielded);
            }
            Event::FellSilent(seat) => self.tell(seat, State::Unresponsive),
            Event::Dismissed(seat, RefuseReason::Blocked) => self.tell(seat, State::Blocked),
            Event::Dismissed(seat, _) => self.tell(seat, State::Cancelled),
            Event::Measured { seat, measurement, may_be_ended } => {
                self.measure(seat, measurement, may_be_ended)
            }
            Event::Reviewed => Pool::all().for_each(|pool| self.renice(pool)),
            Event::NotReniced(seat, niceness) => seats.update(seat, |entry| {
                entry.given_niceness = niceness;
                entry.niceness = entry.niceness.max(niceness);
            }),
            Event::Outgrew { seat, cpu_ms, memory } => self.outgrow(seat, cpu_ms, memory),
            Event::Finished { seat, cpu_ms, memory } => self.finish(seat, cpu_ms, memory),
            Event::Died(seat) => self.bury(seat),
            Event::Left(seat) => seats.free(seat),
            Event::Sampled(sample) => self.resize(sample),
            Event::Schedule => Pool::all().for_each(|pool| self.schedule(pool)),
        }
    }

    /// Observe mode: whoever would wait or be refused is let in and counted, and stands for the queue.
    fn only_observe(&mut self, event: Event) {
        self.actions.retain(|action| !matches!(action, Action::Renice(..) | Action::End(_)));
        let Event::Asked { seat, .. } = event else { return };
        let Some(Action::Answer(decision)) = self.actions.pop() else { return };
        let entry = self.table.seats[seat];
        self.table.seats.update(seat, |entry| entry.niceness = 0);
        if matches!(decision, Decision::Admit | Decision::Refuse(RefuseReason::Cancelled)) {
            return self.actions.push(Action::Answer(decision));
        }
        let would_be_queued = |other: &&Entry| other.pool == entry.pool && other.is(Flags::WOULD_WAIT);
        let queued = self.table.seats.counted().filter(would_be_queued).count();
        let is_full = self.policy.rules(entry.pool).is_some_and(|rules| queued >= rules.queue_max as usize);
        let counters = &mut self.table.shared.pools[entry.pool].interventions;
        let would = match decision {
            Decision::Wait(_) if is_full => Decision::Refuse(RefuseReason::QueueFull),
            _ => decision,
        };
        match would {
            Decision::Wait(_) => counters.would_wait += 1,
            _ => counters.would_refuse += 1,
        }
        self.table.seats.update(seat, |entry| {
            entry.flags |= Flags::WOULD_WAIT;
            // It stands for a waiter from here on, so it is not to ask again.
            entry.flags -= Flags::HOLDABLE;
            entry.state = State::Granted;
            entry.since = self.now;
        });
        self.actions.extend([Action::Spared(would), Action::Answer(Decision::Admit)]);
    }

    fn tell(&mut self, seat: usize, state: State) {
        self.table.seats.set_state(seat, state);
        self.actions.push(Action::Wake(seat));
    }

    /// `None` if the pool is off.
    fn buckets(&self, pool: Pool) -> Option<Buckets<'a>> {
        Some(Buckets::new(pool, self.policy.rules(pool)?, self.table.shared, self.table.seats, self.now))
    }

    /// Takes in what a holder's processes have used, and charges for it.
    fn note_use(&mut self, entry: &mut Entry, cpu_ms: u32, memory: u64) {
        let (before, costs) = (*entry, &mut self.table.shared.costs);
        entry.cpu_ms = entry.cpu_ms.max(cpu_ms.saturating_sub(entry.overhead_ms));
        entry.memory_mib = entry.memory_mib.max((memory >> 20) as u32);
        self.table.flows.charge(entry, entry.cpu_ms, self.now);
        if Level::of(entry.seen_size_ms()) > Level::of(before.seen_size_ms()) {
            costs.note_growth(entry.cost_key, entry.seen_size_ms(), self.now);
        }
        if entry.memory_mib > before.memory_mib {
            costs.note_memory(entry.cost_key, entry.memory_mib, self.now);
            if entry.memory() >= LEAST_ALLOWANCE {
                self.table.shared.modest.note_growth(entry.form);
            }
        }
    }

    /// A grant that was made under a larger ration is taken back.
    fn ration(&mut self, seat: usize, ration: u16) {
        self.table.seats.update(seat, |entry| entry.ration = ration);
        let entry = self.table.seats[seat];
        if entry.state == State::Granted
            && !entry.has_begun()
            && !entry.is(Flags::EXEMPT)
            && self.buckets(entry.pool).is_some_and(|buckets| buckets.is_over_its_ration(&entry))
        {
            self.table.seats.set_state(seat, State::Waiting);
        }
    }

    fn measure(&mut self, seat: usize, measurement: Option<Measurement>, may_be_ended: bool) {
        let mut entry = self.table.seats[seat];
        let Some(rules) = self.policy.rules(entry.pool) else { return };
        let age_ms = entry.age_ms(self.now);
        let elapsed_ms = age_ms.wrapping_sub(entry.measured_at_ms).max(1);
        entry.measured_at_ms = age_ms;
        // A connection that has yielded since the look was measured together with its pack, so its figures are void.
        let (Some(seen), State::Running | State::Stalled) = (measurement, entry.state) else {
            return self.table.seats.replace(seat, Some(entry));
        };
        if entry.activity != seen.activity {
            entry.activity = seen.activity;
            entry.active_at_ms = age_ms;
            entry.flags.remove(Flags::TERMINATING);
        }
        if rules.by_use.is_some() {
            let before_ms = entry.cpu_ms;
            self.note_use(&mut entry, seen.cpu_ms, seen.memory);
            let used = u64::from(entry.cpu_ms - before_ms) * u64::from(WHOLE) / u64::from(elapsed_ms);
            entry.demand = if seen.is_runnable { WHOLE } else { used.min(WHOLE.into()) as u8 };
            let has_precedence = |other: &Entry| !other.is_idle() && other.niceness < entry.niceness;
            if seen.is_runnable
                && niceness::is_starved(&entry)
                && !self.table.seats.counted().any(has_precedence)
            {
                self.table.shared.starved = self.now;
            }
        }
        self.review_stall(&mut entry, rules, may_be_ended);
        self.table.seats.replace(seat, Some(entry));
    }

    fn renice(&mut self, pool: Pool) {
        let was_measured = |(seat, entry): (usize, &Entry)| {
            let is_fresh = entry.state == State::Running && entry.measured_at_ms == entry.age_ms(self.now);
            (entry.pool == pool && (is_fresh && !entry.is_idle() || entry.is_owed_a_renice())).then_some(seat)
        };
        let seats: Vec<usize> = self.table.seats.holders().filter_map(was_measured).collect();
        if seats.is_empty() {
            return;
        }
        let Some(buckets) = self.buckets(pool) else { return };
        for seat in seats {
            let entry = self.table.seats[seat];
            let niceness = self.niceness(&buckets, &entry);
            if niceness != entry.niceness || niceness != entry.given_niceness {
                let reniced = Entry { niceness, given_niceness: niceness, ..entry };
                self.table.seats.replace(seat, Some(reniced));
                // Work lowers itself as it starts, so it may have a niceness that no review has given it.
                let before = if niceness < entry.niceness { entry.niceness } else { entry.given_niceness };
                self.actions.push(Action::Renice(reniced, before));
            }
        }
    }

    fn review_stall(&mut self, entry: &mut Entry, rules: &Rules, may_be_ended: bool) {
        let is_past = |time: Option<Duration>| time.is_some_and(|time| entry.quiet_for() >= time);
        let is_stalled = is_past(rules.stall.after);
        let is_overdue = is_past(rules.stall.kill_after);
        let is_set_aside =
            |(_, other): &(usize, &Entry)| other.pool == entry.pool && other.state == State::Stalled;
        if !is_stalled {
            entry.state = State::Running;
        } else if self.table.seats.holders().filter(is_set_aside).count() < rules.stall.max as usize {
            entry.state = State::Stalled;
        }
        if is_overdue && may_be_ended && !entry.is(Flags::TERMINATING) {
            entry.flags |= Flags::TERMINATING;
            self.actions.push(Action::End(*entry));
        }
    }

    fn outgrow(&mut self, seat: usize, cpu_ms: u32, memory: u64) {
        let mut entry = self.table.seats[seat];
        let with_overhead_ms = cpu_ms.max(1).saturating_add(entry.overhead_ms);
        // Work that has slept asks early, and for memory alone.
        let terms = Entry { cpu_ms: 0, memory_mib: 0, ..entry }.allowance();
        let is_early = terms.is_some_and(|(cpu, most)| u128::from(cpu_ms) < cpu.as_millis() && memory < most);
        let is_grown = !Entry { cpu_ms, ..entry }.is_young();
        // Or each of a crowd would be held only at the end of the same level, with all the memory that it has by then.
        if entry.cost_key == 0 && entry.slowdown == 0 && is_grown {
            entry.cost_key = entry.key_of_the_grown();
        }
        self.note_use(&mut entry, with_overhead_ms, memory);
        if is_early || !entry.has_its_allowance() {
            entry.allowed_mib = entry.allowed_mib.min(entry.memory_mib);
        }
        let held = Entry {
            state: State::Waiting,
            since: self.now,
            flags: (entry.flags | Flags::CONTINUES) - Flags::AHEAD,
            demand: if is_early { 0 } else { WHOLE },
            active_at_ms: 0,
            measured_at_ms: 0,
            ..entry
        };
        self.table.seats.replace(seat, Some(held));
    }

    fn finish(&mut self, seat: usize, cpu_ms: u32, memory: u64) {
        let mut entry = self.table.seats[seat];
        let seen_ms = entry.cpu_ms;
        self.note_use(&mut entry, cpu_ms, memory);
        let was_watched = memory > 0 || seen_ms.saturating_mul(2) >= entry.cpu_ms || entry.cpu_ms < SMALL_MS;
        let memory_mib = was_watched.then_some(entry.memory_mib);
        self.table.shared.costs.note_end(entry.cost_key, [entry.cpu_ms; 2], memory_mib, self.now);
        if entry.is(Flags::HOLDABLE) && entry.memory() < LEAST_ALLOWANCE {
            self.table.shared.modest.note_end(entry.form, self.now);
        }
        // Nothing more is to be learnt from it.
        entry.cost_key = 0;
        self.table.seats.replace(seat, Some(entry));
    }

    /// Nothing of ours sees the end of most connections, so their cost is known only as a range. A connection
    /// needed at least the CPU time that was measured, and at most all the time for which it ran.
    fn learn_from_connection(&mut self, seat: usize) {
        let entry = self.table.seats[seat];
        if entry.stage == Stage::Connect && matches!(entry.state, State::Running | State::Stalled) {
            let age_ms = entry.age_ms(self.now);
            let was_watched = entry.measured_at_ms.saturating_mul(2) >= age_ms;
            let unseen_ms = age_ms.wrapping_sub(entry.measured_at_ms);
            let most_ms = if was_watched { entry.cpu_ms.saturating_add(unseen_ms) } else { age_ms };
            let memory_mib = was_watched.then_some(entry.memory_mib);
            self.table.shared.costs.note_end(entry.cost_key, [entry.cpu_ms, most_ms], memory_mib, self.now);
        }
    }

    /// An operation's first entry stays, as `Ended`, until it has been recorded.
    fn bury(&mut self, seat: usize) {
        self.learn_from_connection(seat);
        let entry = self.table.seats[seat];
        let pool = &mut self.table.shared.pools[entry.pool];
        if !entry.holds_lock() && !entry.is_dismissed() && entry.stage != Stage::Follow {
            pool.counters.departed += 1;
        }
        // While anybody waits, the watcher hears a holder end at once.
        let is_timed = entry.state == State::Running && pool.queued > 0 && !entry.is_dormant();
        let ended =
            Entry { state: State::Ended, ended: if is_timed { self.now } else { Moment::NEVER }, ..entry };
        self.table.seats.replace(seat, (entry.stage == Stage::Connect).then_some(ended));
    }

    fn resize(&mut self, of_machine: Sample) {
        for pool in Pool::all() {
            let Some((rules, buckets)) = self.policy.rules(pool).zip(self.buckets(pool)) else { continue };
            let sample = Sample {
                running: Some(buckets.in_use()),
                queued: Some(self.table.seats.queued(pool)),
                ..of_machine
            };
            let state = &mut self.table.shared.pools[pool];
            for backoff in state.controller.observe(rules, &sample) {
                state.counters.backoffs[backoff.signal as usize] += 1;
            }
            self.actions.push(Action::Resized(pool, sample, state.controller.limit()));
        }
    }
}
