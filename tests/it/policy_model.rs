//! Seeded simulations of the real admission policy and the real controller.

use std::collections::BTreeMap;
use std::time::Duration;

use bytemuck::Zeroable;
use git_throttle::policy::adaptive::Settings;
use git_throttle::policy::controller::Controller;
use git_throttle::policy::headroom::Glance;
use git_throttle::policy::queue::{Door, Turns};
use git_throttle::policy::rules::{Pool, Rules, Strategy};
use git_throttle::policy::sample::Sample;
use git_throttle::policy::seat::{INCREMENTAL, LENT, Seat, State};
use git_throttle::policy::seating::Seating;
use git_throttle::sys::clock::Moment;

struct Model {
    random: fastrand::Rng,
    rules: Rules,
    limit: u32,
    paused: bool,
    glance: Glance,
    turns: Turns,
    seats: Seating,
    stored: Vec<Seat>,
    now: Moment,
    /// Arrived, admitted, refused, departed.
    counts: [u64; 4],
    /// For each waiter, how many were let in on ordinary tickets while it could have been.
    passed_by: BTreeMap<u64, u32>,
}

impl Model {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let adaptive = Strategy::Adaptive(Settings { min: 2, max: 6, target: 0.75, headroom: true });
        let rules = Rules {
            strategy: if random.bool() { adaptive } else { Strategy::Fixed(6) },
            queue_max: random.u32(1..24),
            per_client: random.bool().then(|| random.u32(1..4)),
            per_repo: random.bool().then(|| random.u32(1..4)),
            memory_per_ticket: random.bool().then_some(100),
            ..Rules::fixed(1)
        };
        let (glance, turns) = Zeroable::zeroed();
        Self {
            random,
            rules,
            limit: 2,
            paused: false,
            glance,
            turns,
            seats: Seating::default(),
            stored: Vec::new(),
            now: Moment(1),
            counts: [0; 4],
            passed_by: BTreeMap::new(),
        }
    }

    fn door<'a>(&self, rules: &'a Rules) -> Door<'a> {
        Door {
            pool: Pool::Hosting,
            rules,
            limit: self.limit,
            paused: self.paused,
            glance: self.glance,
            now: self.now,
        }
    }

    fn remove_one(&mut self, wanted: fn(&Seat) -> bool) -> bool {
        let found = self
            .random
            .choice((0..self.seats.len()).filter(|&index| wanted(&self.seats[index])).collect::<Vec<_>>());
        found.map(|index| self.seats.set(index, State::Free)).is_some()
    }

    fn arrive(&mut self) {
        let rules = self.rules.clone();
        self.counts[0] += 1;
        let mut seat = Seat::new(self.counts[0], Pool::Hosting, State::Waiting, self.now);
        // One client floods; some are never seen again.
        seat.client = [1, 1, 1, 2, 3, 100 + seat.id][self.random.usize(..6)];
        (seat.repo, seat.flags) = (self.random.u64(1..4), if self.random.bool() { INCREMENTAL } else { 0 });
        seat.turn = self.door(&rules).turn_for(&self.turns, &self.seats, seat.client);
        let newcomer = self.seats.add(seat);
        self.dispatch();
        if let Some(victim) = self.door(&rules).overflow(&self.seats, newcomer) {
            assert!(self.seats[victim].queued());
            self.seats.set(victim, State::Free);
            self.counts[2] += 1;
        }
        assert!(self.seats.iter().filter(|seat| seat.queued()).count() <= rules.queue_max as usize);
    }

    fn held(&self, wanted: impl Fn(&Seat) -> bool) -> u32 {
        self.seats.iter().filter(|seat| seat.counts() && wanted(seat)).count() as u32
    }

    fn within_caps(&self, seat: &Seat, more: u32) -> bool {
        self.rules.per_client.is_none_or(|cap| self.held(|other| other.client == seat.client) + more <= cap)
            && self.rules.per_repo.is_none_or(|cap| self.held(|other| other.repo == seat.repo) + more <= cap)
    }

    fn dispatch(&mut self) {
        let rules = self.rules.clone();
        let door = self.door(&rules);
        let granted: Vec<Seat> =
            door.admit(&mut self.turns, &mut self.seats).into_iter().map(|index| self.seats[index]).collect();
        self.counts[1] += granted.len() as u64;
        let ordinary = self.held(|seat| !seat.is(LENT));
        for seat in &granted {
            assert!(!self.paused && self.within_caps(seat, 0) && self.held(|_| true) <= 6);
            assert!(seat.is(LENT) || ordinary <= self.limit, "over the limit");
            let alike = |other: &Seat| {
                (other.client, other.repo, other.is(INCREMENTAL))
                    == (seat.client, seat.repo, seat.is(INCREMENTAL))
            };
            assert!(
                !self.seats.iter().any(|other| other.queued() && alike(other) && other.id < seat.id),
                "out of order"
            );
        }
        let eligible: Vec<u64> = self
            .seats
            .iter()
            .filter(|seat| seat.queued() && self.within_caps(seat, 1))
            .map(|seat| seat.id)
            .collect();
        for id in eligible.into_iter().filter(|_| !self.paused) {
            // With no gate, any free ticket must be used; with one, at least the first.
            let gated = rules.memory_per_ticket.is_some() || rules.strategy.with_headroom().is_some();
            assert!(if gated { self.held(|_| true) > 0 } else { ordinary >= self.limit }, "a lost wake-up");
            let passed = self.passed_by.entry(id).or_default();
            *passed += granted.iter().filter(|seat| !seat.is(LENT)).count() as u32;
            assert!(*passed <= 9 * 4 * rules.queue_max, "starved");
        }
    }

    /// Does what a transaction does with the seats, and compares their tally with a plain count.
    fn commit(&mut self) {
        self.seats.trim();
        self.stored.resize(self.seats.len(), Seat::zeroed());
        self.seats.changed().iter().for_each(|&index| self.stored[index] = self.seats[index]);
        assert_eq!(self.stored, *self.seats, "a change was not written");
        let queued = self.seats.iter().filter(|seat| seat.queued()).count();
        assert_eq!(self.seats.queued(Pool::Hosting), queued as u64);
        assert_eq!(self.seats.counted().count() as u32, self.held(|_| true));
        self.seats = Seating::new(self.stored.clone(), |_, _| true);
    }

    fn step(&mut self) {
        self.now.0 += self.random.u64(..200_000);
        match self.random.u32(..100) {
            0..50 => self.arrive(),
            50..85 => _ = self.remove_one(Seat::counts),
            85 => self.counts[3] += u64::from(self.remove_one(Seat::queued)),
            86..90 => self.limit = self.random.u32(2..=6),
            90 => self.paused = !self.paused && self.random.bool(),
            _ => self.glance.update(
                self.now,
                4.0,
                Some(self.random.f64()),
                Some(self.random.u64(..900)),
                &self.seats,
            ),
        }
        self.dispatch();
        self.commit();
    }
}

#[test]
fn admission_keeps_its_promises_under_random_traffic() {
    for seed in 0..100 {
        let mut model = Model::new(seed);
        (0..2000).for_each(|_| model.step());
        model.paused = false;
        model.dispatch();
        while model.remove_one(Seat::counts) {
            model.dispatch();
        }
        model.seats.trim();
        let [arrived, admitted, refused, departed] = model.counts;
        assert!(model.seats.is_empty() && admitted > 100, "seed {seed}");
        assert_eq!(arrived, admitted + refused + departed, "seed {seed}");
    }
}

#[test]
fn a_storm_after_a_quiet_spell_is_held_to_the_cpus_before_the_next_glance() {
    let mut model = Model::new(0);
    let strategy = Strategy::Adaptive(Settings { min: 1, max: 48, target: 0.75, headroom: true });
    let rules = Rules { strategy, ..Rules::fixed(1) };
    for now in [Moment(1), Moment(100_000)] {
        model.glance.update(now, 4.0, Some(0.0), None, &model.seats);
    }
    (model.limit, model.now) = (48, Moment(90_000_000));
    for id in 1..=48 {
        model.seats.add(Seat::new(id, Pool::Hosting, State::Waiting, model.now));
        model.door(&rules).admit(&mut model.turns, &mut model.seats);
    }
    assert_eq!(model.held(|_| true), 4);
}

/// The limit every half second for `seconds`, on a machine with endless demand in which each ticket
/// uses `cores` and other work uses the share `background`.
fn closed_loop(
    controller: &mut Controller,
    cpus: u32,
    cores: f64,
    background: f64,
    random: &mut fastrand::Rng,
) -> Vec<u32> {
    let strategy = Strategy::Adaptive(Settings { min: cpus, max: 12 * cpus, target: 0.75, headroom: true });
    let rules = Rules { strategy, interval: Duration::from_secs(5), ..Rules::fixed(1) };
    controller.conform(&strategy);
    let mut running = controller.limit();
    let look = |_| {
        // A rise takes effect at once, and a cut only as work ends.
        running = controller.limit().max(running - running.div_ceil(20));
        let cpu = (background + f64::from(running) * cores / f64::from(cpus) + (random.f64() - 0.5) * 0.08)
            .clamp(0.0, 1.0);
        controller.observe(
            &rules,
            &Sample {
                seconds: Some(0.5),
                cpu: Some(cpu),
                running: Some(running),
                queued: Some(50),
                ..Sample::default()
            },
        );
        controller.limit()
    };
    (0..1200).map(look).collect()
}

#[test]
fn the_limit_settles_without_oscillation_on_4_16_and_128_cpus() {
    for (seed, cpus) in (0..5).flat_map(|seed| [4, 16, 128].map(|cpus| (seed, cpus))) {
        let (mut controller, mut random) = (Controller::zeroed(), fastrand::Rng::with_seed(seed));
        // Each spell starts from where the one before left the limit.
        for (cores, background) in
            [(0.2, 0.0), (1.0, 0.0), (0.02, 0.1), (0.1, 0.3), (0.45, 0.0), (0.1, 0.9), (0.58, 0.0)]
        {
            let limits = closed_loop(&mut controller, cpus, cores, background, &mut random);
            let context = format!(
                "seed {seed}, {cpus} cpus, {cores} cores a ticket: {:?}",
                limits.iter().step_by(10).collect::<Vec<_>>()
            );
            let mut directions: Vec<bool> =
                limits.windows(2).filter(|pair| pair[0] != pair[1]).map(|pair| pair[0] < pair[1]).collect();
            directions.dedup();
            assert!(directions.len() <= 3, "it keeps turning; {context}");
            let (settled, ticket) = (&limits[240..], cores / f64::from(cpus));
            let (low, high) = (*settled.iter().min().unwrap(), *settled.iter().max().unwrap());
            assert!(high - low <= (high / 10).max(1), "it has not settled after two minutes; {context}");
            let cpu = background + f64::from(limits[1199]) * ticket;
            let pinned = if cpu > 0.75 { cpus } else { 12 * cpus };
            assert!(
                (cpu - 0.75).abs() <= 0.07_f64.max(ticket) || limits[1199] == pinned,
                "cpu is {cpu}; {context}"
            );
        }
    }
}
