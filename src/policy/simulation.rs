//! A seeded simulation of one pool under random traffic. It reaches every state and stage, checks the scheduler's
//! promises against plain counts after each step, and at the end demands that the queue drains.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytemuck::Zeroable;

use super::class::{Class, Priority};
use super::cost::{Costs, Measurement, SMALL_CPU};
use super::entry::{Entry, Flags, State};
use super::headroom::Load;
use super::limit::adaptive::Settings;
use super::operation::{Kind, Stage};
use super::pool::Pool;
use super::rules::{ByCost, Rules, Stall, Strategy};
use super::scheduler::{Decision, MOST_PASSES, Scheduler, Turns};
use super::seats::Seats;
use crate::sys::clock::Moment;

const MIN: u32 = 2;
const MAX: u32 = 6;
const BY_COST: ByCost = ByCost {
    budget: Some(SMALL_CPU),
    costly_max: None,
    small_max: 3,
    small_max_of_a_kind: 2,
    max_is_memory: false,
};
const COSTLY_MS: u32 = 400;
/// No waiter sees the queue turn over more often than this.
const MOST_ROUNDS: u32 = 8;

struct World {
    random: fastrand::Rng,
    rules: Rules,
    classes: Vec<Class>,
    /// For each priority, how many tickets have gone to higher ones since its last: in all, and while it could have had them.
    passes: [[u32; 2]; 3],
    limit: u32,
    paused: bool,
    load: Load,
    /// Whether the last reading left CPU and memory for anything.
    is_roomy: bool,
    costs: Costs,
    turns: Turns,
    seats: Seats,
    now: Moment,
    arrivals: u64,
    /// For each waiter, how many later arrivals may still go ahead of it while it could have gone itself.
    may_be_passed: BTreeMap<u64, u32>,
    /// Each state and stage that has been reached, by number.
    reached: BTreeSet<(u8, u8)>,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let adaptive = Strategy::Adaptive(Settings { min: MIN, max: MAX, target: 0.75, headroom: true });
        let by_cost = random.bool().then_some(BY_COST);
        let rules = Rules {
            by_cost,
            strategy: if by_cost.is_some() { adaptive } else { Strategy::Fixed(MAX) },
            timeout: Duration::from_secs(random.u64(5..60)),
            queue_max: random.u32(1..24),
            per_client: random.bool().then(|| random.u32(1..4)),
            per_repo: random.bool().then(|| random.u32(1..4)),
            memory_per_ticket: by_cost.map(|_| 256 << 20),
            stall: Stall { after: Some(Duration::from_secs(1)), kill_after: None, max: 2 },
            ..Rules::fixed(1)
        };
        let (load, costs, turns) = Zeroable::zeroed();
        let class = |number| Class {
            number,
            priority: Priority::from_repr(random.u8(..3)).unwrap(),
            max: random.u16(..4),
        };
        let classes = (1..=seed as u8 % 4).map(class).chain([Class::default()]).collect();
        Self {
            classes,
            passes: Default::default(),
            random,
            rules,
            limit: if by_cost.is_some() { MIN } else { MAX },
            paused: false,
            load,
            is_roomy: true,
            costs,
            turns,
            seats: Seats::default(),
            now: Moment(1),
            arrivals: 0,
            may_be_passed: BTreeMap::new(),
            reached: BTreeSet::new(),
        }
    }

    fn scheduler<'a>(&self, rules: &'a Rules) -> Scheduler<'a> {
        Scheduler {
            pool: Pool::Hosting,
            rules,
            limit: self.limit,
            paused: self.paused,
            is_sealed: false,
            awaits_jobs: false,
            load: self.load,
            costs: self.costs,
            now: self.now,
        }
    }

    fn count(&self, wanted: impl Fn(&Entry) -> bool) -> u32 {
        self.seats.iter().filter(|(_, entry)| wanted(entry)).count() as u32
    }

    fn pick(&mut self, states: &[State]) -> Option<usize> {
        let found: Vec<usize> = self
            .seats
            .iter()
            .filter(|(_, entry)| states.contains(&entry.state))
            .map(|(seat, _)| seat)
            .collect();
        self.random.choice(found)
    }

    /// Moves a random entry that is in one of the states `from` to the state `to`, or out of the table.
    fn change(&mut self, from: &[State], to: Option<State>) -> bool {
        let Some(seat) = self.pick(from) else { return false };
        self.seats.replace(seat, to.map(|state| Entry { state, ..self.seats[seat] }));
        true
    }

    fn arrive(&mut self) {
        self.arrivals += 1;
        let (id, rules) = (self.arrivals, self.rules.clone());
        let mut entry = Entry::new(id, Pool::Hosting, State::Waiting, self.now);
        // One client floods, and some are never seen again.
        entry.client = [1, 1, 1, 2, 3, 100 + id as u32][self.random.usize(..6)];
        entry.repo = self.random.u32(1..4).try_into().ok();
        entry.class = self.classes[entry.client as usize % self.classes.len()];
        entry.stage = Stage::from_repr(self.random.u8(..4)).unwrap();
        entry.kind = if entry.stage == Stage::Connect {
            Kind::from_repr(self.random.u8(..8)).unwrap()
        } else {
            Kind::Fetch
        };
        entry.flags.set(Flags::CONTINUES, entry.stage != Stage::Connect && self.random.bool());
        entry.flags.set(Flags::UNPREDICTABLE, entry.stage != Stage::Connect && self.random.bool());
        entry.flags |= Flags::WRITES;
        entry.cost_key = entry.repo.unwrap().get() * 8 + entry.kind as u32;
        // A later arrival goes first only if this one queues behind its own client or repository, or is costly.
        let shares = |other: &Entry| other.client == entry.client || other.repo == entry.repo;
        let is_free_of_debt =
            self.count(|other| other.is_queued() && self.same_lane(other, &entry) && shares(other)) == 0;
        let allowance =
            if is_free_of_debt && !self.is_costly(&entry) { 0 } else { rules.queue_max * MOST_ROUNDS };
        self.may_be_passed.insert(id, allowance);
        // Grants that lapse come back to the queue, however long it is.
        let queued = |world: &Self| world.count(|other| other.is_queued() && world.same_lane(other, &entry));
        let longest = queued(self).max(rules.queue_max);
        let seat = self.scheduler(&rules).enqueue(&self.turns, &mut self.seats, entry);
        self.grant();
        if let Some(victim) = self.scheduler(&rules).overflow(&self.seats, seat) {
            assert!(
                queued(self) > rules.queue_max && self.same_lane(&self.seats[victim], &entry),
                "refused for another lane"
            );
            let lowest = self.seats[victim].class.priority;
            let is_lower = |other: &Entry| {
                other.is_queued() && self.same_lane(other, &entry) && other.class.priority < lowest
            };
            assert_eq!(self.count(is_lower), 0, "shed before a lower class");
            assert!(
                self.classes.len() > 1 || victim != seat || !is_free_of_debt || !self.has_a_crowd(&entry),
                "refused for another's flood"
            );
            self.seats.set_state(victim, State::Evicted);
        }
        assert!(queued(self) <= longest);
    }

    fn same_lane(&self, one: &Entry, other: &Entry) -> bool {
        self.rules.by_cost.is_none() || one.is_push() == other.is_push()
    }

    /// Whether two waiters in the lane of `entry` have the same client or repository.
    fn has_a_crowd(&self, entry: &Entry) -> bool {
        let queue = || {
            self.seats
                .queue(Pool::Hosting)
                .map(|(_, other)| other)
                .filter(|other| self.same_lane(other, entry))
        };
        queue().any(|a| queue().any(|b| a.id != b.id && (a.client == b.client || a.repo == b.repo)))
    }

    fn is_costly(&self, entry: &Entry) -> bool {
        entry.is(Flags::COSTLY)
            || !entry.is(Flags::UNPREDICTABLE) && self.costs.get(entry.cost_key, self.now).is_some()
    }

    fn measure(&mut self) {
        let Some(seat) = self.pick(&[State::Running]) else { return };
        let cpu_ms = self.seats[seat].cpu_ms.max(if self.random.u32(..4) == 0 { COSTLY_MS } else { 0 });
        let measurement = Measurement { cpu_ms, memory: 0, is_runnable: self.random.bool() };
        self.seats.update(seat, |entry| self.costs.review(entry, measurement, SMALL_CPU, self.now));
    }

    /// Whether the pause and the caps allow `more` tickets for the client and the repository of `entry`.
    fn is_allowed(&self, entry: &Entry, more: u32) -> bool {
        let within = |cap: Option<u32>, alike: &dyn Fn(&Entry) -> bool| {
            let held = self.count(|other| {
                other.counts() && !other.is_dormant() && self.same_lane(other, entry) && alike(other)
            });
            cap.is_none_or(|cap| held + more <= cap)
        };
        (!self.paused || entry.is(Flags::CONTINUES))
            && within(self.rules.per_client, &|other| other.client == entry.client)
            && within(self.rules.per_repo, &|other| other.repo == entry.repo)
            && within(Some(entry.class.max.into()).filter(|&max| max > 0), &|other| {
                other.class == entry.class
            })
    }

    /// Where every ticket counts alike, a higher priority goes first, and a lower one gets its share and no more.
    fn check_priorities(&mut self, granted: &[Entry]) {
        let could_go = |world: &Self, level: usize| {
            let is_ready = |entry: &Entry| entry.state == State::Waiting && world.is_allowed(entry, 1);
            world.count(|entry| entry.class.priority as usize == level && is_ready(entry)) > 0
        };
        for level in granted.iter().map(|entry| entry.class.priority as usize) {
            let is_owed = std::mem::take(&mut self.passes[level])[0] >= MOST_PASSES;
            assert!(
                is_owed || !(level + 1..3).any(|higher| could_go(self, higher)),
                "a lower class went first"
            );
            for lower in 0..level {
                self.passes[lower] =
                    [self.passes[lower][0] + 1, self.passes[lower][1] + u32::from(could_go(self, lower))];
                assert!(self.passes[lower][1] <= MOST_PASSES + 1, "a lower class starved");
            }
        }
    }

    fn grant(&mut self) {
        let rules = self.rules.clone();
        let is_regular = |entry: &Entry| entry.counts() && !entry.is(Flags::SMALL) && !entry.is_dormant();
        let is_small = |entry: &Entry| entry.counts() && entry.is(Flags::SMALL) && !entry.is(Flags::IDLE);
        let busy_before = self.count(Entry::is_busy);
        let seats = self.scheduler(&rules).grant(&mut self.turns, &mut self.seats);
        let granted: Vec<Entry> = seats.into_iter().map(|seat| self.seats[seat]).collect();
        let (regular, busy) = (self.count(is_regular), self.count(Entry::is_busy));
        // Each lane has one ticket in reserve, and there is one for a second client and one for each higher priority.
        let reserve = if rules.by_cost.is_some() { 2 + 2 * u32::from(self.classes.len() > 1) } else { 0 };
        if rules.by_cost.is_none() {
            self.check_priorities(&granted);
        }
        assert!(busy <= busy_before.max(self.limit) + reserve, "over the limit");
        for entry in &granted {
            assert!(self.is_allowed(entry, 0), "past a cap or a pause");
            assert!(
                !entry.is(Flags::SMALL) || entry.may_be_small() && !self.is_costly(entry),
                "costly work did not queue"
            );
            let small = self.count(|other| is_small(other) && self.same_lane(other, entry));
            assert!(!entry.is(Flags::SMALL) || small <= BY_COST.small_max, "too much small work");
        }
        let could_go = |entry: &Entry| entry.state == State::Waiting && self.is_allowed(entry, 1);
        for waiter in self.seats.iter().map(|(_, entry)| *entry).filter(could_go).collect::<Vec<_>>() {
            let in_lane = |wanted: &dyn Fn(&Entry) -> bool| {
                self.count(|other| wanted(other) && self.same_lane(other, &waiter))
            };
            let is_short = rules.by_cost.is_some() && !self.is_roomy && regular > 0;
            assert!(busy >= self.limit || regular >= MAX || is_short, "a lost wake-up");
            if rules.by_cost.is_some() {
                assert!(in_lane(&is_regular) > 0, "a lane was shut out");
                let is_bounded = in_lane(&is_small) > 0 || in_lane(&is_regular) >= MAX + BY_COST.small_max;
                assert!(!waiter.may_be_small() || self.is_costly(&waiter) || is_bounded, "small work waits");
            }
            // Only a grant that this waiter could have had counts as passing it.
            let passes = |entry: &&Entry| {
                entry.id > waiter.id
                    && entry.class.priority == waiter.class.priority
                    && !entry.is(Flags::SMALL)
                    && self.same_lane(entry, &waiter)
            };
            let passing = if self.is_roomy && busy <= self.limit && regular <= MAX {
                granted.iter().filter(passes).count()
            } else {
                0
            };
            let allowance = self.may_be_passed.get_mut(&waiter.id).unwrap();
            *allowance = allowance.checked_sub(passing as u32).expect("starved");
        }
    }

    /// A waiter visits the table, and acts on the scheduler's decision.
    fn visit(&mut self, seat: usize) {
        let (rules, entry) = (self.rules.clone(), self.seats[seat]);
        let scheduler = self.scheduler(&rules);
        let state = match scheduler.decide(&self.seats, &entry, self.now.since(entry.since)) {
            Decision::Admit => Some(State::Running),
            Decision::Wait(_) => Some(State::Waiting),
            Decision::Refuse(_) => None,
        };
        assert_eq!(state == Some(State::Running), entry.state == State::Granted);
        self.seats.replace(seat, state.map(|state| Entry { state, ..entry }));
    }

    /// Does what a transaction does with the seats, and compares their tally with a plain count.
    fn commit(&mut self, stored: &mut Vec<Option<Entry>>) {
        self.seats.trim();
        stored.resize(self.seats.count(), None);
        self.seats.changed().iter().for_each(|&seat| stored[seat] = self.seats.get(seat).copied());
        assert!(
            (0..stored.len()).all(|seat| stored[seat].as_ref() == self.seats.get(seat)),
            "a change was not written"
        );
        assert_eq!(self.seats.queued(Pool::Hosting), self.count(Entry::is_queued));
        assert_eq!(self.seats.counted().count() as u32, self.count(Entry::counts));
        assert!(self.count(|entry| entry.state == State::Stalled) <= self.rules.stall.max);
        self.reached.extend(stored.iter().flatten().map(|entry| (entry.state as u8, entry.stage as u8)));
        self.seats.clear(0);
        stored.iter().for_each(|&entry| self.seats.load(entry));
    }

    fn step(&mut self) {
        use State::*;
        self.now.0 += self.random.u64(..200_000);
        match self.random.u32(..100) {
            0..30 => self.arrive(),
            30..58 => {
                _ = self
                    .pick(&[Granted, Evicted, Cancelled, Blocked, Unresponsive])
                    .map(|seat| self.visit(seat))
            }
            58..74 => {
                self.change(&[Ended], None);
                self.change(&[Running, Stalled, Yielded], Some(Ended));
            }
            74..80 if self.rules.by_cost.is_some() => self.measure(),
            80 => {
                let dismissed = if self.random.bool() { Cancelled } else { Blocked };
                self.change(&[Waiting, Granted], Some(dismissed));
            }
            81 => _ = self.pick(&[Waiting]).map(|seat| self.visit(seat)),
            82 => _ = self.change(&[Waiting, Unresponsive, Granted], None),
            83 => _ = self.change(&[Granted], Some(Unresponsive)),
            84 => _ = self.change(&[Running], Some(Yielded)),
            85..91 => {
                let (seat, activity) = (self.pick(&[Running, Stalled]), self.random.u32(..4) / 3);
                seat.map(|seat| self.rules.stall.review(&mut self.seats, seat, activity, self.now));
            }
            91..94 if self.rules.by_cost.is_some() => self.limit = self.random.u32(MIN..=MAX),
            94 => self.paused = !self.paused && self.random.bool(),
            _ => {
                self.is_roomy = self.random.bool();
                let (cpu, memory) = if self.is_roomy {
                    (0.0, 1 << 40)
                } else {
                    (self.random.f64(), self.random.u64(..900 << 20))
                };
                // Twice, since the first reading after a quiet spell assumes the worst.
                (0..2).for_each(|_| {
                    self.load.update(
                        self.now,
                        if self.is_roomy { 64.0 } else { 4.0 },
                        Some(cpu),
                        Some(memory),
                        &self.seats,
                    )
                });
            }
        }
        self.grant();
    }
}

#[test]
fn the_scheduler_keeps_its_promises_under_random_traffic() {
    let mut reached = BTreeSet::new();
    for seed in 0..40 {
        let (mut world, mut stored) = (World::new(seed), Vec::new());
        for _ in 0..2000 {
            world.step();
            world.commit(&mut stored);
        }
        world.paused = false;
        world.grant();
        while let Some(seat) =
            world.pick(&[State::Unresponsive, State::Evicted, State::Cancelled, State::Blocked])
        {
            world.visit(seat);
            world.grant();
        }
        while world
            .change(&[State::Granted, State::Running, State::Stalled, State::Yielded, State::Ended], None)
        {
            world.grant();
        }
        assert_eq!(world.count(|_| true), 0, "seed {seed}: the queue did not drain");
        reached.append(&mut world.reached);
    }
    let (states, stages) = ((1..).map_while(State::from_repr), (0..).map_while(Stage::from_repr));
    assert_eq!(reached.len(), states.count() * stages.count());
}

#[test]
fn a_stream_of_new_clients_does_not_starve_one_with_a_backlog() {
    let (mut world, rules) = (World::new(0), Rules::fixed(1));
    world.limit = 1;
    let scheduler = world.scheduler(&rules);
    for (id, client) in (1..).zip([1, 1, 1, 1].into_iter().chain(2..12)) {
        let entry = Entry { client, ..Entry::new(id, Pool::Hosting, State::Waiting, world.now) };
        scheduler.enqueue(&world.turns, &mut world.seats, entry);
        if client != 1 {
            scheduler
                .grant(&mut world.turns, &mut world.seats)
                .into_iter()
                .for_each(|seat| world.seats.free(seat));
        }
    }
    assert_eq!(world.count(|entry| entry.client == 1), 0, "starved");
}

#[test]
fn a_storm_after_a_quiet_spell_is_held_to_the_cpus_before_the_next_reading() {
    let mut world = World::new(0);
    let strategy = Strategy::Adaptive(Settings { min: 1, max: 48, target: 0.75, headroom: true });
    let rules = Rules { strategy, ..Rules::fixed(1) };
    for now in [Moment(1), Moment(100_000)] {
        world.load.update(now, 4.0, Some(0.0), None, &world.seats);
    }
    (world.limit, world.now) = (48, Moment(90_000_000));
    for id in 1..=48 {
        world.seats.add(Entry::new(id, Pool::Hosting, State::Waiting, world.now));
        world.scheduler(&rules).grant(&mut world.turns, &mut world.seats);
    }
    assert_eq!(world.count(Entry::counts), 4);
}
