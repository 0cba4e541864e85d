//! Random events in any order, under random configs. Every event is sent and every state reached, and after each the table is checked
//! against plain counts. At the end the queue must drain.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use bytemuck::Zeroable;
use bytemuck::checked::try_cast;
use fastrand::Rng;
use proptest::collection::vec;
use proptest::prelude::{ProptestConfig, any};
use proptest::test_runner::{RngSeed, TestRunner};
use strum::EnumCount;

use crate::config::{Config, Machine};
use crate::policy::class::{Class, Priority};
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::front;
use crate::policy::limit::sample::Sample;
use crate::policy::machine::{self, Action, Decision, Event, EventKind, Measurement};
use crate::policy::operation::{Kind, Stage};
use crate::policy::order::{Flows, MOST_PASSES};
use crate::policy::pool::Pool;
use crate::policy::rules::{Policy, Rules};
use crate::policy::seats::Seats;
use crate::policy::table::{RefuseReason, Shared, Table};
use crate::sys::clock::Moment;

const POOL: Pool = Pool::Hosting;
const KINDS: u32 = 112;

struct World {
    random: Rng,
    policy: Policy,
    classes: Vec<Class>,
    shared: Shared,
    flows: Flows,
    seats: Seats,
    now: Moment,
    last_id: u64,
    sent: BTreeSet<u8>,
}

impl World {
    fn new(seed: u64, config: &str) -> Self {
        let machine = Machine { cpus: 2.0, memory: 0, search_engines: 0 };
        let plan = Config::of_properties(config.as_bytes()).plan(&machine);
        assert!(plan.faults.is_empty(), "{config}");
        let mut shared = Shared::zeroed();
        shared.pools[POOL].controller.conform(&plan.policy.rules(POOL).unwrap().strategy);
        Self {
            random: Rng::with_seed(seed),
            policy: plan.policy,
            classes: vec![Class::default()],
            shared,
            flows: Flows::zeroed(),
            seats: Seats::default(),
            now: Moment(1),
            last_id: 0,
            sent: BTreeSet::new(),
        }
    }

    fn at_random(seed: u64) -> Self {
        let mut random = Rng::with_seed(!seed);
        let strategy = ["strategy=adaptive", "adaptive.headroom=false", "strategy=fixed", "strategy=aimd"];
        let mut keys =
            vec![strategy[seed as usize % 8 / 2].to_owned(), "stall.after=1s".into(), "stall.max=2".into()];
        keys.extend([format!("timeout={}s", random.u32(5..60)), format!("queue.max={}", random.u32(1..24))]);
        for cap in ["per_client.max", "per_repo.max"] {
            if random.bool() {
                keys.push(format!("{cap}={}", random.u32(1..4)));
            }
        }
        let mut world = Self::new(
            seed,
            &keys.iter().map(|key| format!("git-throttle.hosting.{key}\n")).collect::<String>(),
        );
        for number in 1..=random.u8(..4) {
            let priority = try_cast::<u8, Priority>(random.u8(..3)).unwrap();
            world.classes.push(Class::new(&format!("class {number}"), priority, random.u16(..4), 0));
        }
        world
    }

    fn rules(&self) -> &Rules {
        self.policy.rules(POOL).unwrap()
    }

    fn count(&self, wanted: impl Fn(&Entry) -> bool) -> u32 {
        self.seats.iter().filter(|(_, entry)| wanted(entry)).count() as u32
    }

    fn pick(&mut self, wanted: impl Fn(&Entry) -> bool) -> Option<usize> {
        let found: Vec<usize> =
            self.seats.iter().filter(|(_, entry)| wanted(entry)).map(|(seat, _)| seat).collect();
        self.random.choice(found)
    }

    fn is_in_lane(&self, one: &Entry, other: &Entry) -> bool {
        self.rules().by_use.is_none() || one.is_push() == other.is_push()
    }

    /// Whether the pause and the operator's caps allow `more` tickets like that of `entry`.
    fn is_allowed(&self, entry: &Entry, more: u32) -> bool {
        let is_within = |cap: Option<u32>, is_alike: &dyn Fn(&Entry) -> bool| {
            let is_held = |other: &Entry| {
                (other.counts() && !other.is_dormant() || other.is_queued() && other.has_begun())
                    && self.is_in_lane(other, entry)
            };
            cap.is_none_or(|cap| self.count(|other| is_held(other) && is_alike(other)) + more <= cap)
        };
        if self.shared.pause.since != Moment::NEVER && !entry.is(Flags::CONTINUES) {
            return false;
        }
        // Held work has kept its place.
        entry.has_begun()
            || is_within(self.rules().per_client, &|other| other.client == entry.client)
                && is_within((more > 0 && entry.payer != 0).then_some(entry.ration.into()), &|other| {
                    other.payer == entry.payer
                })
                && is_within(self.rules().per_repo, &|other| other.repo == entry.repo)
                && is_within(Some(entry.class.max.into()).filter(|&max| max > 0), &|other| {
                    other.class == entry.class
                })
    }

    /// Gives the machine an event, and checks each grant that comes of it.
    fn step(&mut self, event: Event) -> Vec<Action> {
        self.sent.insert(EventKind::from(event) as u8);
        let table = Table { shared: &mut self.shared, flows: &mut self.flows, seats: &mut self.seats };
        let actions = machine::step(table, &self.policy, event, self.now);
        for action in &actions {
            let &Action::Wake(seat) = action else { continue };
            let entry = self.seats[seat];
            if entry.state == State::Granted {
                assert!(self.is_allowed(&entry, 0), "past a cap or a pause");
                let is_within = self.count(Entry::counts) <= self.shared.pools[POOL].controller.limit();
                assert!(is_within || self.rules().by_use.is_some(), "over the limit");
            } else if entry.state == State::Evicted {
                let rivals = |other: &Entry| other.is_queued() && self.is_in_lane(other, &entry);
                assert!(self.count(rivals) >= self.rules().queue_max, "refused while the queue had room");
                let is_lower = |other: &Entry| rivals(other) && other.class.priority < entry.class.priority;
                assert_eq!(self.count(is_lower), 0, "refused before a lower class");
            }
        }
        actions
    }

    fn step_on(&mut self, states: &[State], event: impl FnOnce(usize) -> Event) {
        if let Some(seat) = self.pick(|entry| states.contains(&entry.state)) {
            self.step(event(seat));
        }
    }

    fn arrive(&mut self, client: u32, change: impl FnOnce(&mut Entry)) -> Decision {
        self.last_id += 1;
        let mut entry = Entry { client, ..Entry::new(self.last_id, POOL, State::Waiting, self.now) };
        entry.class = self.classes[client as usize % self.classes.len()];
        entry.flags |= Flags::WRITES;
        change(&mut entry);
        self.step(Event::Arrived(entry));
        self.ask(self.seats.find(entry.id).unwrap(), true)
    }

    fn ask(&mut self, seat: usize, is_new: bool) -> Decision {
        let waited = self.now.since(self.seats[seat].since);
        let actions = self.step(Event::Asked { seat, waited, is_new, may_wait: true });
        let Some(&Action::Answer(decision)) = actions.last() else { panic!("no answer") };
        assert_eq!(decision == Decision::Admit, self.seats[seat].state == State::Granted);
        match decision {
            Decision::Admit => drop(self.step(Event::TookUp { seat, overhead_ms: 0 })),
            Decision::Refuse(_) => drop(self.step(Event::Left(seat))),
            Decision::Wait(_) => assert!(waited < self.rules().timeout, "waits past its time-out"),
        }
        decision
    }

    fn ask_for_one(&mut self, wanted: impl Fn(&Entry) -> bool) {
        if let Some(seat) = self.pick(wanted) {
            self.ask(seat, false);
        }
    }

    /// `kind` picks the event, and `seed` its entry and its figures.
    fn happen(&mut self, kind: u32, seed: u64) {
        use State::*;
        self.random.seed(seed);
        self.now.0 += self.random.u64(..200_000);
        let mut random = self.random.fork();
        match kind {
            0..30 => {
                // One client floods, and some are never seen again.
                let client = [1, 1, 1, 2, 3, 100 + self.last_id as u32][random.usize(..6)];
                let has_a_runner = self.rules().by_use.is_some();
                self.arrive(client, |entry| {
                    entry.repo = random.u32(1..4).try_into().ok();
                    entry.cost_key = random.u32(..8);
                    entry.stage = Stage::from_repr(random.u8(..4)).unwrap();
                    let is_first = entry.stage == Stage::Connect;
                    entry.kind =
                        if is_first { Kind::from_repr(random.u8(..8)).unwrap() } else { Kind::Fetch };
                    entry.flags.set(Flags::CONTINUES, !is_first && random.bool());
                    entry.flags.set(Flags::HOLDABLE, has_a_runner && random.bool());
                    entry.flags.set(Flags::ANONYMOUS, client > 2);
                    entry.payer = client;
                });
            }
            30..54 => {
                let is_woken = |entry: &Entry| !entry.holds_lock() && !matches!(entry.state, Waiting | Ended);
                self.ask_for_one(is_woken);
            }
            54..70 => {
                self.step_on(&[Ended], Event::Left);
                self.step_on(&[Running, Stalled, Yielded], Event::Died);
            }
            70..86 => {
                let cpu_ms = 1 << random.u32(..12);
                let memory = random.u64(..40) << 20;
                let seen =
                    Measurement { cpu_ms, memory, is_runnable: random.bool(), activity: random.u32(..4) / 3 };
                let measured = |seat| Event::Measured { seat, measurement: Some(seen), may_be_ended: true };
                self.step_on(&[Running, Stalled], measured);
                self.step(Event::Reviewed);
            }
            86 => self.step_on(&[Waiting, Granted], |seat| Event::Dismissed(seat, RefuseReason::Cancelled)),
            87 => self.step_on(&[Waiting, Granted], |seat| Event::Dismissed(seat, RefuseReason::Blocked)),
            88 => self.ask_for_one(Entry::is_queued),
            89 => self.step_on(&[Waiting, Unresponsive, Granted], Event::Died),
            90 => self.step_on(&[Granted, Waiting], Event::FellSilent),
            91 => self.step_on(&[Running], Event::Yielded),
            92 => self.step_on(&[Running], |seat| Event::Finished {
                seat,
                cpu_ms: 1 << random.u32(..12),
                memory: 0,
            }),
            93 => self.shared.pause.since = if random.u32(..4) == 0 { self.now } else { Moment::NEVER },
            100..106 => {
                if let Some(seat) = self.pick(|entry| entry.state == Running && entry.is(Flags::HOLDABLE)) {
                    let (cpu_ms, memory) = (1 << random.u32(..12), random.u64(..300) << 20);
                    self.step(Event::Outgrew { seat, cpu_ms, memory });
                    self.ask(seat, true);
                }
            }
            106 => self.step_on(&[Yielded], |seat| Event::Resumed { seat, cpu_ms: random.u32(..100) }),
            107 => self.step_on(&[Waiting, Granted], Event::Overdrew),
            108 => self.step_on(&[Running], Event::Billed),
            109 => self.step_on(&[Waiting, Granted], |seat| Event::Rationed(seat, random.u16(2..5))),
            110 => self.step_on(&[Running], |seat| Event::NotReniced(seat, random.u8(..16))),
            111 => {
                if let Some(seat) = self.pick(Entry::is_queued) {
                    let class = self.seats[seat].class;
                    self.step(Event::Classified { seat, class, is_exempt: false, is_blocked: random.bool() });
                }
            }
            94..97 => _ = self.step(Event::Sampled(Sample { cpu: Some(random.f64()), ..Sample::default() })),
            _ => self.shared.load.update(
                self.now,
                2.0,
                Some(random.f64()),
                Some(random.u64(..2 << 30)),
                &self.seats,
            ),
        }
        self.step(Event::Schedule);
    }

    /// Checks that nobody waits for nothing, and writes the seats as a transaction does.
    fn commit(&mut self, stored: &mut Vec<Option<Entry>>) {
        let could_go = self.count(|entry| entry.state == State::Waiting && self.is_allowed(entry, 1)) > 0;
        let least =
            if self.rules().by_use.is_some() { 1 } else { self.shared.pools[POOL].controller.limit() };
        assert!(!could_go || self.count(Entry::counts) >= least, "a lost wake-up");
        assert!(self.count(|entry| entry.state == State::Stalled) <= self.rules().stall.max);
        assert_eq!(self.seats.queued(POOL), self.count(Entry::is_queued));
        assert_eq!(self.seats.counted().count() as u32, self.count(Entry::counts));
        self.seats.trim();
        stored.resize(self.seats.count(), None);
        for &seat in self.seats.changed().iter() {
            stored[seat] = self.seats.get(seat).copied();
        }
        assert!(
            (0..stored.len()).all(|seat| stored[seat].as_ref() == self.seats.get(seat)),
            "a change was not written"
        );
        self.seats.clear(0, None);
        for (seat, &entry) in stored.iter().enumerate() {
            self.seats.load(seat, entry);
        }
    }

    /// Ends the one holder of a pool of one ticket, and returns the client who gets it.
    fn serve_next(&mut self) -> u32 {
        self.step_on(&[State::Running, State::Granted], Event::Left);
        self.step(Event::Schedule);
        self.seats.counted().next().unwrap().client
    }
}

#[test]
fn caps_pauses_and_limits_hold_under_random_events_and_the_queue_drains() {
    let (reached, sent) = (RefCell::new(BTreeSet::new()), RefCell::new(BTreeSet::new()));
    let config = ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Default::default()
    };
    let result = TestRunner::new(config).run(
        &(any::<u64>(), vec((0..KINDS, any::<u64>()), 0..1500)),
        |(seed, events)| {
            let mut world = World::at_random(seed);
            let mut stored = Vec::new();
            for (kind, seed) in events {
                world.happen(kind, seed);
                world.commit(&mut stored);
                reached.borrow_mut().extend(stored.iter().flatten().map(|entry| entry.state as u8));
            }
            world.shared.pause.since = Moment::NEVER;
            world.step(Event::Schedule);
            while let Some(seat) = world.pick(|entry| entry.state != State::Waiting) {
                world.step(Event::Left(seat));
                world.step(Event::Schedule);
            }
            assert_eq!(world.count(|_| true), 0, "the queue did not drain");
            sent.borrow_mut().extend(world.sent);
            Ok(())
        },
    );
    result.unwrap();
    assert_eq!((reached.borrow().len(), sent.borrow().len()), (State::COUNT, EventKind::COUNT));
}

/// Leaves only the front in the seats, as a transaction reads them.
fn read_only_the_front(world: &mut World) {
    let whole: Vec<Option<Entry>> =
        (0..world.seats.count()).map(|seat| world.seats.get(seat).copied()).collect();
    let table = Table { shared: &mut world.shared, flows: &mut world.flows, seats: &mut world.seats };
    let front = front::choose(&table, &world.policy, 0, world.now).unwrap();
    assert!(front.seats.len() < 6 * front::FEW);
    world.seats.clear(0, Some(front.backlog));
    for seat in front.seats {
        world.seats.load(seat as usize, whole[seat as usize]);
    }
}

#[test]
fn until_it_is_worn_the_front_of_a_long_queue_serves_whom_the_whole_queue_would() {
    let [mut whole, mut front] = [0; 2].map(|_| {
        let mut world = World::new(0, "git-throttle.hosting=1");
        for number in 0..600 {
            let (client, priority) = match number {
                0..500 => (1, Priority::Normal),
                500..550 => (2, Priority::Low),
                _ => (3 + number % 5, Priority::Normal),
            };
            world.arrive(client, |entry| entry.class.priority = priority);
        }
        world
    });
    read_only_the_front(&mut front);
    let mut served = 0;
    while !front::is_worn(&front.seats) {
        assert_eq!(front.serve_next(), whole.serve_next(), "after {served}");
        assert_eq!(front.seats.queued(POOL), whole.seats.queued(POOL));
        served += 1;
    }
    assert_eq!(served, front::FEW);
}

#[test]
fn neither_new_clients_nor_a_higher_class_starve_a_client_that_has_used_much() {
    for priority in [Priority::Normal, Priority::High] {
        let mut world = World::new(0, "git-throttle.hosting=1");
        for _ in 0..4 {
            world.arrive(1, |_| {});
        }
        let served: Vec<u32> = (2..40)
            .map(|client| {
                world.arrive(client, |entry| entry.class.priority = priority);
                world.serve_next()
            })
            .collect();
        let turns: Vec<usize> = (0..served.len()).filter(|&turn| served[turn] == 1).collect();
        let round = usize::from(MOST_PASSES) + 1;
        assert_eq!(turns, [round - 1, 2 * round - 1, 3 * round - 1], "{priority:?}");
    }
}

#[test]
fn a_storm_after_a_quiet_spell_is_held_to_the_cpus_before_the_next_reading() {
    let mut world = World::new(0, "git-throttle.hosting.interval=1s");
    for second in 1..=20 {
        world.now = Moment(0).after(Duration::from_secs(second));
        world.shared.load.update(world.now, 2.0, Some(0.0), None, &world.seats);
        world.step(Event::Sampled(Sample { cpu: Some(0.0), ..Sample::default() }));
    }
    assert!(world.shared.pools[POOL].controller.limit() > 4);
    world.now = world.now.after(Duration::from_secs(60));
    for _ in 0..48 {
        world.arrive(1, |entry| entry.least_ms = 500);
    }
    assert_eq!(world.count(Entry::counts), 2);
}

#[test]
fn work_that_waits_for_memory_gets_its_turn_while_large_work_keeps_coming() {
    let mut world = World::new(0, "");
    world.shared.load.update(world.now, 2.0, Some(0.0), Some(235 << 20), &world.seats);
    world.shared.costs.note_end(7, [500; 2], Some(40), world.now);
    let clone = |world: &mut World, client| world.arrive(client, |entry| entry.cost_key = 7);
    clone(&mut world, 2);
    assert_ne!(world.arrive(1, |entry| entry.least_ms = 16_000), Decision::Admit);
    let mut passes = 0;
    while world.count(|entry| entry.client == 1 && entry.is_queued()) > 0 {
        passes += 1;
        assert!(passes < 20, "it starves");
        clone(&mut world, 2 + passes);
        let oldest = world.seats.holders().min_by_key(|(_, entry)| entry.id).unwrap().0;
        world.step(Event::Left(oldest));
        world.step(Event::Schedule);
    }
}

#[test]
fn the_table_keeps_a_niceness_that_the_kernel_will_not_take_back() {
    let mut world = World::new(0, "");
    world.arrive(1, |entry| entry.kind = Kind::Program);
    world.step(Event::NotReniced(0, 15));
    assert_eq!((world.seats[0].niceness, world.seats[0].is_owed_a_renice()), (15, false));
}

/// Two CPUs that are full of heavy work, and heavy requests of these clients for these repositories, which wait.
fn behind_heavy_work(requests: &[(u32, u32)]) -> World {
    let mut world = World::new(0, "");
    world.shared.load.update(world.now, 2.0, Some(1.0), None, &world.seats);
    for (client, repo) in (101..=105).zip(101..).chain(requests.iter().copied()) {
        world.arrive(client, |entry| {
            (entry.kind, entry.repo, entry.least_ms) = (Kind::Program, repo.try_into().ok(), 200);
        });
    }
    assert_eq!(world.seats.queued(POOL) as usize, requests.len());
    world
}

/// The clients who still wait after so long.
fn waiting_after(world: &mut World, milliseconds: u64) -> Vec<u32> {
    world.now = world.now.after(Duration::from_millis(milliseconds));
    world.step(Event::Schedule);
    world.seats.queue(POOL).map(|(_, entry)| entry.client).collect()
}

#[test]
fn a_waiter_outside_any_crowd_goes_on_when_plain_git_would_have_finished() {
    // Six operations want two CPUs, and then seven.
    let mut world = behind_heavy_work(&[(1, 1), (2, 2)]);
    assert_eq!([599, 1, 200].map(|more| waiting_after(&mut world, more)), [vec![1, 2], vec![2], vec![]]);
}

#[test]
fn a_crowd_is_owed_no_pace_and_neither_are_its_first() {
    let at_a_repository: Vec<(u32, u32)> = (1..=4).map(|client| (client, 7)).collect();
    let of_a_client: Vec<(u32, u32)> = (1..=12).map(|repo| (7, repo)).collect();
    for crowd in [at_a_repository, of_a_client] {
        let mut world = behind_heavy_work(&[&crowd[..], &[(50, 50)]].concat());
        assert_eq!(
            waiting_after(&mut world, 4000),
            crowd.iter().map(|&(client, _)| client).collect::<Vec<_>>()
        );
    }
}

#[test]
fn busy_clients_are_a_crowd_though_each_has_a_repository_of_its_own() {
    let mut world = behind_heavy_work(&[]);
    for client in [1, 2, 3, 4, 50] {
        let mut earlier = Entry { client, ..Entry::new(0, POOL, State::Ended, world.now) };
        world.flows.charge(&mut earlier, if client == 50 { 0 } else { 2000 }, world.now);
        world.arrive(client, |entry| {
            (entry.kind, entry.repo, entry.least_ms) = (Kind::Program, client.try_into().ok(), 200);
        });
    }
    assert_eq!(waiting_after(&mut world, 4000), [1, 2, 3, 4]);
}

#[test]
fn with_little_memory_a_step_of_another_form_passes_those_of_a_flood() {
    let mut world = World::new(0, "");
    world.shared.load.update(world.now, 2.0, Some(0.0), Some(185 << 20), &world.seats);
    let step = |world: &mut World, client: u32, form: u64| {
        world.arrive(client, |entry| {
            (entry.kind, entry.stage, entry.form) = (Kind::Program, Stage::Step, form);
            (entry.repo, entry.flags) = (client.try_into().ok(), Flags::HOLDABLE);
        });
    };
    // This client has used the most, so it is no newcomer whose turn is first.
    world.flows.charge(
        &mut Entry { client: 50, ..Entry::new(0, POOL, State::Ended, world.now) },
        100,
        world.now,
    );
    (1..=24).for_each(|client| step(&mut world, client, 1));
    let flood = waiting_after(&mut world, 100);
    step(&mut world, 50, 2);
    assert!(!flood.is_empty());
    assert_eq!(waiting_after(&mut world, 100), flood);
}

#[test]
fn with_little_memory_small_work_does_not_wait_for_what_long_work_has_left_unused() {
    let mut world = World::new(0, "");
    world.shared.load.update(world.now, 2.0, Some(0.0), Some(100 << 20), &world.seats);
    let archive = |client: u32| Entry {
        client,
        kind: Kind::Program,
        stage: Stage::Step,
        repo: client.try_into().ok(),
        flags: Flags::HOLDABLE,
        ..Entry::new(client.into(), POOL, State::Waiting, Moment(1))
    };
    for client in 1..=9 {
        let long =
            Entry { state: State::Running, cpu_ms: 200, memory_mib: 1, allowed_mib: 8, ..archive(client) };
        world.step(Event::Arrived(long));
    }
    world.last_id = 49;
    world.arrive(50, |entry| *entry = archive(50));
    assert!(waiting_after(&mut world, 100).is_empty());
}

#[test]
fn the_step_of_a_small_archive_does_not_queue_again_behind_other_connections() {
    let mut world = World::new(0, "");
    world.shared.load.update(world.now, 2.0, Some(1.0), None, &world.seats);
    let archive = |world: &mut World, client: u32, stage: Stage| {
        world.arrive(client, |entry| {
            (entry.kind, entry.stage, entry.repo) = (Kind::Program, stage, 7.try_into().ok())
        })
    };
    assert_eq!(archive(&mut world, 1, Stage::Connect), Decision::Admit);
    (2..=20).for_each(|client| _ = archive(&mut world, client, Stage::Connect));
    let waiting = waiting_after(&mut world, 0);
    world.step(Event::Yielded(0));
    assert_eq!(archive(&mut world, 1, Stage::Step), Decision::Admit);
    assert_eq!(waiting_after(&mut world, 0), waiting);
}

#[test]
fn with_little_memory_a_burst_of_newcomers_of_one_kind_gets_only_the_share_for_tiny_work() {
    let mut world = World::new(0, "");
    world.shared.load.update(world.now, 2.0, Some(0.0), Some(209 << 20), &world.seats);
    for client in 1..=40 {
        world.arrive(client, |entry| {
            (entry.kind, entry.repo, entry.cost_key) = (Kind::Program, 7.try_into().ok(), 7);
            // They have been seen to want little CPU, so their level has room for more.
            (entry.flags, entry.demand) = (Flags::HOLDABLE, 20);
        });
        // Each that has run for a moment makes the next the first in turn.
        let mut earlier = Entry { client, ..Entry::new(0, POOL, State::Ended, world.now) };
        world.flows.charge(&mut earlier, 10, world.now);
    }
    let allowed: u32 = world.seats.counted().map(|entry| entry.allowed_mib).sum();
    assert!(allowed <= 209 / 4, "{allowed} MiB");
}
