//! Random events in any order, under random configs. Every event is sent and every state reached, and after each the table is checked
//! against plain counts. At the end the queue must drain.

use std::cell::RefCell;
use std::collections::BTreeSet;

use bytemuck::checked::try_cast;
use fastrand::Rng;
use proptest::collection::vec;
use proptest::prelude::{ProptestConfig, any};
use proptest::test_runner::{RngSeed, TestRunner};
use strum::EnumCount;

use super::world::{POOL, World};
use crate::policy::class::{Class, Priority};
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::limit::sample::Sample;
use crate::policy::machine::{Event, EventKind, Measurement};
use crate::policy::operation::{Kind, Stage};
use crate::policy::table::RefuseReason;
use crate::sys::clock::Moment;

const KINDS: u32 = 112;

impl World {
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
