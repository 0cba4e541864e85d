//! One pool and its state machine, with every grant checked against plain counts.

use std::collections::BTreeSet;

use bytemuck::Zeroable;
use fastrand::Rng;

use crate::config::{Config, Machine};
use crate::policy::class::Class;
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::machine::{self, Action, Decision, Event, EventKind};
use crate::policy::order::Flows;
use crate::policy::pool::Pool;
use crate::policy::rules::{Policy, Rules};
use crate::policy::seats::Seats;
use crate::policy::table::{Shared, Table};
use crate::sys::clock::Moment;

pub const POOL: Pool = Pool::Hosting;

pub struct World {
    pub random: Rng,
    pub policy: Policy,
    pub classes: Vec<Class>,
    pub shared: Shared,
    pub flows: Flows,
    pub seats: Seats,
    pub now: Moment,
    pub last_id: u64,
    pub sent: BTreeSet<u8>,
}

impl World {
    pub fn new(seed: u64, config: &str) -> Self {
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

    pub fn rules(&self) -> &Rules {
        self.policy.rules(POOL).unwrap()
    }

    pub fn count(&self, wanted: impl Fn(&Entry) -> bool) -> u32 {
        self.seats.iter().filter(|(_, entry)| wanted(entry)).count() as u32
    }

    pub fn pick(&mut self, wanted: impl Fn(&Entry) -> bool) -> Option<usize> {
        let found: Vec<usize> =
            self.seats.iter().filter(|(_, entry)| wanted(entry)).map(|(seat, _)| seat).collect();
        self.random.choice(found)
    }

    pub fn is_in_lane(&self, one: &Entry, other: &Entry) -> bool {
        self.rules().by_use.is_none() || one.is_push() == other.is_push()
    }

    /// Whether the pause and the operator's caps allow `more` tickets like that of `entry`.
    pub fn is_allowed(&self, entry: &Entry, more: u32) -> bool {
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
    pub fn step(&mut self, event: Event) -> Vec<Action> {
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

    pub fn step_on(&mut self, states: &[State], event: impl FnOnce(usize) -> Event) {
        if let Some(seat) = self.pick(|entry| states.contains(&entry.state)) {
            self.step(event(seat));
        }
    }

    pub fn arrive(&mut self, client: u32, change: impl FnOnce(&mut Entry)) -> Decision {
        self.last_id += 1;
        let mut entry = Entry { client, ..Entry::new(self.last_id, POOL, State::Waiting, self.now) };
        entry.class = self.classes[client as usize % self.classes.len()];
        entry.flags |= Flags::WRITES;
        change(&mut entry);
        self.step(Event::Arrived(entry));
        self.ask(self.seats.find(entry.id).unwrap(), true)
    }

    pub fn ask(&mut self, seat: usize, is_new: bool) -> Decision {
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

    /// Ends the one holder of a pool of one ticket, and returns the client who gets it.
    pub fn serve_next(&mut self) -> u32 {
        self.step_on(&[State::Running, State::Granted], Event::Left);
        self.step(Event::Schedule);
        self.seats.counted().next().unwrap().client
    }
}
