//! Floods that never end, on hosts with little memory. One more operation comes, and must get through.

use std::collections::BTreeMap;
use std::time::Duration;

use super::world::{POOL, World};
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::machine::Event;
use crate::policy::operation::{Kind, Stage};
use crate::policy::order::MOST_PASSES;

const AT_ONCE: u32 = 24;
const VICTIM: u32 = 1;
/// By then the flood is in full swing.
const COMES_AFTER: u32 = 48;
/// How many of the flood may come later and yet end first: a round of passes for each that came earlier.
const MOST_AHEAD: usize = (MOST_PASSES as usize + 1) * AT_ONCE as usize;

/// A request, which grows to `peak_mib`.
#[derive(Clone, Copy, Debug)]
struct Job {
    peak_mib: u32,
    is_known: bool,
    sort: Sort,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sort {
    OfOneForm,
    OfManyForms,
    /// All are at one repository, so that they can only be newcomers, and never due.
    InACrowd,
    Connection,
    NotHoldable,
}

struct Host {
    world: World,
    memory: u64,
    peaks: BTreeMap<u32, u32>,
}

impl Host {
    fn read_the_load(&mut self) {
        let world = &mut self.world;
        world.now = world.now.after(Duration::from_millis(2));
        let available = self.memory.saturating_sub(world.seats.memory());
        world.shared.load.update(world.now, 2.0, Some(0.0), Some(available), &world.seats);
    }

    fn arrive(&mut self, client: u32, job: Job) {
        let world = &mut self.world;
        let cost_key = if job.is_known { job.peak_mib } else { 0 };
        world.shared.costs.note_end(cost_key, [50; 2], Some(job.peak_mib), world.now);
        self.peaks.insert(client, job.peak_mib);
        world.arrive(client, |entry| {
            (entry.kind, entry.stage, entry.flags) = (Kind::Program, Stage::Step, Flags::HOLDABLE);
            (entry.repo, entry.cost_key, entry.form) =
                (client.try_into().ok(), cost_key, job.peak_mib.into());
            // Each wants little CPU, so that memory is what they wait for.
            entry.demand = 10;
            match job.sort {
                Sort::OfOneForm => {}
                Sort::OfManyForms => entry.form = client.into(),
                Sort::InACrowd => entry.repo = u32::MAX.try_into().ok(),
                Sort::Connection => (entry.stage, entry.flags) = (Stage::Connect, Flags::empty()),
                Sort::NotHoldable => (entry.kind, entry.flags) = (Kind::Command, Flags::empty()),
            }
        });
    }

    /// The longest runner uses up its allowance or ends. Returns its client if it has ended.
    fn work(&mut self) -> Option<u32> {
        let world = &mut self.world;
        while let Some(seat) = world.pick(|entry| entry.state == State::Granted) {
            world.ask(seat, false);
        }
        let (seat, &entry) = world.seats.holders().min_by_key(|(_, entry)| (entry.since, entry.id)).unwrap();
        let peak_mib = self.peaks[&entry.client];
        if entry.is(Flags::HOLDABLE) && peak_mib > entry.allowed_mib {
            world.step(Event::Outgrew { seat, cpu_ms: entry.cpu_ms + 1, memory: entry.allowed_memory() });
            world.ask(seat, true);
            return None;
        }
        world.step(Event::Finished { seat, cpu_ms: entry.cpu_ms + 1, memory: u64::from(peak_mib) << 20 });
        world.step(Event::Left(seat));
        Some(entry.client)
    }
}

/// Whether `victim` ends before too many of those who came after it.
fn gets_through(memory_mib: u64, flood: Job, victim: Job) -> Result<(), &'static str> {
    let mut host = Host { world: World::new(0, ""), memory: memory_mib << 20, peaks: BTreeMap::new() };
    // Its client has used the most, so its turn is always last.
    let mut earlier = Entry { client: VICTIM, ..Entry::new(0, POOL, State::Ended, host.world.now) };
    host.world.flows.charge(&mut earlier, 1000, host.world.now);
    let (mut client, mut ahead) = (VICTIM, 0);
    while ahead <= MOST_AHEAD {
        host.read_the_load();
        host.world.step(Event::Schedule);
        while host.world.count(|_| true) < AT_ONCE {
            client += 1;
            host.arrive(client, flood);
            if client == COMES_AFTER {
                host.arrive(VICTIM, victim);
            }
        }
        if host.world.seats.memory() > host.memory {
            return Err("out of memory");
        }
        match host.work() {
            Some(VICTIM) => return Ok(()),
            Some(other) => ahead += usize::from(other > COMES_AFTER),
            None => {}
        }
    }
    Err("starves")
}

#[test]
fn no_endless_flood_starves_other_work_of_memory() {
    let sizes = [(1, false), (14, false), (20, true), (28, false), (60, false), (60, true)];
    let holdable = [Sort::OfOneForm, Sort::OfManyForms, Sort::InACrowd]
        .into_iter()
        .flat_map(|sort| sizes.map(|(peak_mib, is_known)| Job { peak_mib, is_known, sort }));
    let others = [Sort::Connection, Sort::NotHoldable].map(|sort| Job { peak_mib: 1, is_known: false, sort });
    let jobs: Vec<Job> = holdable.chain(others).collect();
    let mut failures = Vec::new();
    for memory_mib in [130, 250] {
        for (&flood, &victim) in jobs.iter().flat_map(|flood| jobs.iter().map(move |victim| (flood, victim)))
        {
            if let Err(harm) = gets_through(memory_mib, flood, victim) {
                failures.push(format!("{harm} in {memory_mib} MiB: {victim:?} beside {flood:?}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
