//! A seeded simulation of one pool under random traffic. It reaches every state and stage, checks the scheduler's
//! promises against plain counts after each step, and at the end demands that the queue drains.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytemuck::Zeroable;

use super::entry::{Entry, Flags, State};
use super::headroom::Load;
use super::limit::adaptive::Settings;
use super::operation::{Kind, Stage};
use super::pool::Pool;
use super::rules::{Rules, Stall, Strategy};
use super::scheduler::{Decision, Scheduler, Turns};
use super::seats::Seats;
use crate::sys::clock::Moment;

const MIN: u32 = 2;
const MAX: u32 = 6;

struct World {
    random: fastrand::Rng,
    rules: Rules,
    limit: u32,
    paused: bool,
    load: Load,
    /// Whether the last reading left CPU and memory for anything.
    is_roomy: bool,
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
        let rules = Rules {
            strategy: if random.bool() { adaptive } else { Strategy::Fixed(MAX) },
            timeout: Duration::from_secs(random.u64(5..60)),
            queue_max: random.u32(1..24),
            per_client: random.bool().then(|| random.u32(1..4)),
            per_repo: random.bool().then(|| random.u32(1..4)),
            memory_per_ticket: random.bool().then_some(100),
            stall: Stall { after: Some(Duration::from_secs(1)), kill_after: None, max: 2 },
            ..Rules::fixed(1)
        };
        let (load, turns) = Zeroable::zeroed();
        Self {
            random,
            rules,
            limit: MIN,
            paused: false,
            load,
            is_roomy: true,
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
            load: self.load,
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
        entry.repo = Some(self.random.u32(1..4));
        entry.stage = Stage::from_repr(self.random.u8(..4)).unwrap();
        entry.kind = if entry.stage == Stage::Connect {
            Kind::from_repr(self.random.u8(..7)).unwrap()
        } else {
            Kind::Fetch
        };
        entry.flags.set(Flags::CONTINUES, entry.stage != Stage::Connect && self.random.bool());
        entry.flags.set(Flags::INCREMENTAL, entry.stage != Stage::Connect && self.random.bool());
        // Each turn that its client has queued for lets at most one queue's worth of others go first.
        let own = self.seats.queue(Pool::Hosting).filter(|(_, other)| other.client == entry.client);
        let turns_ahead = own.map(|(_, other)| self.may_be_passed[&other.id] + rules.queue_max).max();
        self.may_be_passed.insert(id, turns_ahead.unwrap_or(0));
        // Grants that lapse come back to the queue, however long it is.
        let longest = self.count(Entry::is_queued).max(rules.queue_max);
        let seat = self.scheduler(&rules).enqueue(&self.turns, &mut self.seats, entry);
        self.grant();
        if let Some(victim) = self.scheduler(&rules).overflow(&self.seats, seat) {
            let waiters = |client: u32| self.count(|other| other.is_queued() && other.client == client);
            assert!(
                waiters(self.seats[victim].client) >= waiters(entry.client),
                "the wrong client was refused"
            );
            self.seats.set_state(victim, State::Evicted);
        }
        assert!(self.count(Entry::is_queued) <= longest);
    }

    /// Whether the pause and the caps allow `more` tickets for the client and the repository of `entry`.
    fn is_allowed(&self, entry: &Entry, more: u32) -> bool {
        let within = |cap: Option<u32>, alike: &dyn Fn(&Entry) -> bool| {
            cap.is_none_or(|cap| self.count(|other| other.counts() && alike(other)) + more <= cap)
        };
        (!self.paused || entry.is(Flags::CONTINUES))
            && within(self.rules.per_client, &|other| other.client == entry.client)
            && within(self.rules.per_repo, &|other| other.repo == entry.repo)
    }

    fn grant(&mut self) {
        let rules = self.rules.clone();
        let seats = self.scheduler(&rules).grant(&mut self.turns, &mut self.seats);
        let granted: Vec<Entry> = seats.into_iter().map(|seat| self.seats[seat]).collect();
        let (all, ordinary) =
            (self.count(Entry::counts), self.count(|entry| entry.counts() && !entry.is(Flags::LENT)));
        for entry in &granted {
            assert!(self.is_allowed(entry, 0), "past a cap or a pause");
            assert!(all <= MAX && (entry.is(Flags::LENT) || ordinary <= self.limit), "over the limit");
        }
        let could_go = |entry: &Entry| entry.state == State::Waiting && self.is_allowed(entry, 1);
        let left: Vec<Entry> = self.seats.iter().map(|(_, entry)| *entry).filter(could_go).collect();
        for waiter in left {
            let is_memory_short = rules.memory_per_ticket.is_some() && !self.is_roomy && all > 0;
            let is_cpu_short = rules.strategy.with_headroom().is_some() && !self.is_roomy && ordinary >= MIN;
            assert!(
                ordinary >= self.limit || all >= MAX || is_memory_short || is_cpu_short,
                "a lost wake-up"
            );
            let passing =
                granted.iter().filter(|entry| entry.id > waiter.id && !entry.is(Flags::INCREMENTAL));
            let allowance = self.may_be_passed.get_mut(&waiter.id).unwrap();
            *allowance = allowance.checked_sub(passing.count() as u32).expect("starved");
        }
    }

    /// A waiter visits the table, and acts on the scheduler's decision.
    fn visit(&mut self, seat: usize) {
        let (rules, entry) = (self.rules.clone(), self.seats[seat]);
        let scheduler = self.scheduler(&rules);
        let state = match scheduler.decide(&scheduler.usage(&self.seats), &entry, self.now.since(entry.since))
        {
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
            30..58 => _ = self.pick(&[Granted, Evicted, Unresponsive]).map(|seat| self.visit(seat)),
            58..80 => _ = self.change(&[Running, Stalled, Yielded], None),
            80..82 => _ = self.pick(&[Waiting]).map(|seat| self.visit(seat)),
            82 => _ = self.change(&[Waiting, Unresponsive, Granted], None),
            83 => _ = self.change(&[Granted], Some(Unresponsive)),
            84 => _ = self.change(&[Running], Some(Yielded)),
            85..91 => {
                let (seat, activity) = (self.pick(&[Running, Stalled]), self.random.u32(..4) / 3);
                seat.map(|seat| self.rules.stall.review(&mut self.seats, seat, activity, self.now));
            }
            91..94 => self.limit = self.random.u32(MIN..=MAX),
            94 => self.paused = !self.paused && self.random.bool(),
            _ => {
                self.is_roomy = self.random.bool();
                let (cpu, memory) =
                    if self.is_roomy { (0.0, 1 << 40) } else { (self.random.f64(), self.random.u64(..900)) };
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
    for seed in 0..60 {
        let (mut world, mut stored) = (World::new(seed), Vec::new());
        for _ in 0..2000 {
            world.step();
            world.commit(&mut stored);
        }
        world.paused = false;
        world.grant();
        while let Some(seat) = world.pick(&[State::Unresponsive, State::Evicted]) {
            world.visit(seat);
            world.grant();
        }
        while world.change(&[State::Granted, State::Running, State::Stalled, State::Yielded], None) {
            world.grant();
        }
        assert_eq!(world.count(|_| true), 0, "seed {seed}: the queue did not drain");
        reached.append(&mut world.reached);
    }
    let (states, stages) = ((1..).map_while(State::from_repr), (0..).map_while(Stage::from_repr));
    assert_eq!(reached.len(), states.count() * stages.count());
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
