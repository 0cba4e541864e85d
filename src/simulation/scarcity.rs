//! Fixed sequences of events, each for one consequence of the rules for memory.

use super::scenarios::{behind_heavy_work, waiting_after};
use super::world::{POOL, World};
use crate::policy::buckets::WaitReason;
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::machine::{Decision, Event};
use crate::policy::operation::{Kind, Stage};
use crate::sys::clock::Moment;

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
    let archive = |client: u32| holdable(client, Moment(1));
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

#[test]
fn a_step_that_has_grown_a_little_is_not_taken_for_one_of_a_flood_and_nor_is_the_next_of_its_form() {
    let mut world = World::new(0, "");
    let step = |client: u32, form: u64, [memory_mib, allowed_mib]: [u32; 2]| Entry {
        form,
        kind: Kind::Push,
        cpu_ms: memory_mib,
        memory_mib,
        allowed_mib,
        ..holdable(client, Moment(1))
    };
    world.step(Event::Arrived(Entry { state: State::Running, ..step(1, 1, [40, 72]) }));
    for (client, memory) in (2..).zip([[32, 32], [14, 12], [12, 12], [8, 4], [7, 4], [4, 4]]) {
        world.step(Event::Arrived(step(client, 1, memory)));
    }
    world.shared.load.update(world.now, 2.0, Some(0.5), Some(100 << 20), &world.seats);
    world.last_id = 49;
    for (client, memory) in [(50, [5, 4]), (51, [0, 0])] {
        world.arrive(client, |entry| *entry = step(client, 2, memory));
    }
    assert_eq!(waiting_after(&mut world, 100), [2, 3, 4, 5, 6, 7]);
}

/// The entry of `client` outgrows its allowance, with this much CPU time and memory.
fn outgrow(world: &mut World, client: u32, cpu_ms: u32, memory_mib: u64) -> Decision {
    let seat = world.pick(|entry| entry.client == client).unwrap();
    world.step(Event::Outgrew { seat, cpu_ms, memory: memory_mib << 20 });
    world.ask(seat, true)
}

#[test]
fn a_crowd_of_unpredictable_fetches_is_held_before_each_has_taken_its_memory() {
    let mut world = behind_heavy_work(&[]);
    let fetch = |world: &mut World, client: u32, repo: u32| {
        let decision = world.arrive(client, |entry| {
            (entry.kind, entry.stage, entry.flags) = (Kind::Fetch, Stage::BuildPack, Flags::HOLDABLE);
            entry.repo = repo.try_into().ok();
        });
        assert_eq!(decision, Decision::Admit, "each starts as small");
        outgrow(world, client, 25, 5) == Decision::Admit && outgrow(world, client, 100, 27) != Decision::Admit
    };
    let held_with_all_their_memory = (1..=14).filter(|&client| fetch(&mut world, client, 7)).count();
    assert_eq!((world.seats.queued(POOL), held_with_all_their_memory), (14, 4));
    assert!(fetch(&mut world, 15, 8), "another repository's fetch is judged by itself");
}

#[test]
fn work_that_wakes_is_not_the_largest_by_an_allowance_that_has_gone_to_others() {
    // It may have been measured since it woke.
    for demand in [0, 100] {
        let mut world = World::new(0, "");
        for (client, demand, memory_mib) in [(1, demand, 1), (2, 100, 40)] {
            let running = Entry::new(client.into(), POOL, State::Running, world.now);
            let flags = Flags::HOLDABLE;
            world.step(Event::Arrived(Entry {
                client,
                demand,
                memory_mib,
                allowed_mib: 72,
                flags,
                ..running
            }));
        }
        world.shared.load.update(world.now, 2.0, Some(0.5), Some(32 << 20), &world.seats);
        assert_eq!(outgrow(&mut world, 1, 20, 14), Decision::Wait(WaitReason::Memory));
    }
}

#[test]
fn work_that_wakes_and_grows_waits_for_the_cpu_only_when_its_allowance_is_used_up() {
    let mut world = behind_heavy_work(&[]);
    let running =
        Entry { client: 1, flags: Flags::HOLDABLE, ..Entry::new(99, POOL, State::Running, world.now) };
    world.step(Event::Arrived(Entry { least_ms: 200, allowed_mib: 32, demand: 0, ..running }));
    assert_eq!(outgrow(&mut world, 1, 20, 5), Decision::Admit);
    assert_ne!(outgrow(&mut world, 1, 30, 32), Decision::Admit);
}

fn holdable(client: u32, now: Moment) -> Entry {
    Entry {
        client,
        kind: Kind::Program,
        stage: Stage::Step,
        repo: client.try_into().ok(),
        flags: Flags::HOLDABLE,
        ..Entry::new(client.into(), POOL, State::Waiting, now)
    }
}

/// The large work of client 1 runs. That of clients 2 to 6 is held for memory, and fills the share for tiny work.
fn behind_held_work() -> World {
    let mut world = World::new(0, "");
    let begun =
        |client, memory_mib| Entry { cpu_ms: 10, memory_mib, allowed_mib: 4, ..holdable(client, Moment(1)) };
    world.step(Event::Arrived(Entry { state: State::Running, allowed_mib: 72, ..begun(1, 40) }));
    (2..=6).for_each(|client| _ = world.step(Event::Arrived(begun(client, 11))));
    world.shared.load.update(world.now, 2.0, Some(0.5), Some(110 << 20), &world.seats);
    world
}

fn end(world: &mut World, client: u32) {
    let seat = world.pick(|entry| entry.client == client).unwrap();
    world.step(Event::Left(seat));
    world.shared.load.update(
        world.now,
        2.0,
        Some(0.5),
        Some((205 << 20) - world.seats.memory()),
        &world.seats,
    );
}

#[test]
fn work_that_is_held_for_memory_goes_on_before_large_work_starts() {
    let mut world = behind_held_work();
    world.shared.costs.note_end(7, [100; 2], Some(40), world.now);
    world.step(Event::Arrived(Entry { cost_key: 7, ..holdable(20, world.now) }));
    for client in 2..=6 {
        world.flows.charge(&mut holdable(client, world.now), 500, world.now);
    }
    end(&mut world, 1);
    assert_eq!(waiting_after(&mut world, 0), [3, 4, 5, 6, 20]);
}

#[test]
fn behind_held_work_a_request_that_comes_alone_starts_and_a_burst_does_not() {
    let mut world = behind_held_work();
    let arrive = |world: &mut World, client: u32| {
        world.step(Event::Arrived(Entry { slowdown: 10, ..holdable(client, world.now) }));
    };
    (20..30).for_each(|client| arrive(&mut world, client));
    let burst = waiting_after(&mut world, 1000);
    assert_eq!(burst.len(), 15);
    arrive(&mut world, 50);
    assert_eq!(waiting_after(&mut world, 0), burst);
}

#[test]
fn behind_held_work_a_request_that_has_come_alone_can_also_grow_a_little() {
    let mut world = behind_held_work();
    world.shared.load.update(world.now, 2.0, Some(0.5), Some(60 << 20), &world.seats);
    world.last_id = 49;
    assert_eq!(
        world.arrive(50, |entry| *entry = Entry { form: 2, ..holdable(50, Moment(1)) }),
        Decision::Admit
    );
    outgrow(&mut world, 50, 10, 4);
    assert_eq!(waiting_after(&mut world, 100), [2, 3, 4, 5, 6]);
}

/// How many of 40 requests start at once in 200 MiB.
fn started_of_a_burst(world: &mut World, form: impl Fn(u32) -> u64) -> usize {
    world.shared.load.update(world.now, 2.0, Some(0.0), Some(200 << 20), &world.seats);
    for client in 1..=40 {
        world.step(Event::Arrived(Entry { slowdown: 10, form: form(client), ..holdable(client, world.now) }));
    }
    40 - waiting_after(world, 0).len()
}

#[test]
fn a_burst_of_many_forms_leaves_room_for_what_each_takes_before_its_first_look() {
    let started = started_of_a_burst(&mut World::new(0, ""), u64::from);
    assert!((3..=200 / 2 / 12 + 1).contains(&started), "{started}");
}

#[test]
fn more_of_a_form_start_at_once_while_the_last_few_have_all_stayed_tiny() {
    let started_after = |mibs: &[u64], milliseconds: u64| {
        let mut world = World::new(0, "");
        for mib in mibs {
            world.step(Event::Arrived(Entry { state: State::Running, form: 7, ..holdable(99, world.now) }));
            world.step(Event::Finished { seat: 0, cpu_ms: 5, memory: mib << 20 });
            world.step(Event::Left(0));
        }
        waiting_after(&mut world, milliseconds);
        started_of_a_burst(&mut world, |_| 7)
    };
    let of_the_unknown = started_after(&[], 0);
    assert!(started_after(&[1, 1, 1], 0) >= 2 * of_the_unknown);
    assert_eq!([started_after(&[1, 1, 1, 9, 1], 0), started_after(&[1, 1, 1], 5000)], [of_the_unknown; 2]);
}

/// Work of form 0 has begun, with this much memory and allowance.
fn beside_large_work(begun: &[(State, u32, u32)], total_mib: u64) -> World {
    let mut world = World::new(0, "");
    for (client, &(state, memory_mib, allowed_mib)) in (1..).zip(begun) {
        let entry = Entry { state, cpu_ms: 10, memory_mib, allowed_mib, ..holdable(client, world.now) };
        world.step(Event::Arrived(Entry { slowdown: 1, ..entry }));
    }
    world.shared.load.update(
        world.now,
        2.0,
        Some(0.5),
        Some((total_mib << 20) - world.seats.memory()),
        &world.seats,
    );
    world
}

#[test]
fn a_burst_of_a_hungry_form_still_fits_if_each_takes_21_mib_before_its_first_look() {
    let mut world = beside_large_work(&[(State::Running, 42, 72), (State::Waiting, 40, 32)], 144);
    (20..30).for_each(|client| {
        _ = world.step(Event::Arrived(Entry { slowdown: 10, ..holdable(client, world.now) }))
    });
    let started = 11 - waiting_after(&mut world, 0).len();
    assert!(started > 0 && 42 + 40 + started * 21 <= 144, "{started}");
}

#[test]
fn held_work_does_not_pass_for_tiny_while_one_of_its_form_runs_with_much_memory() {
    let mut world =
        beside_large_work(&[(State::Running, 39, 72), (State::Waiting, 16, 12), (State::Waiting, 8, 4)], 123);
    assert_eq!(waiting_after(&mut world, 100), [2, 3]);
}

#[test]
fn large_work_does_not_start_beyond_the_memory_beside_work_that_may_be_turning_large() {
    let mut world =
        beside_large_work(&[(State::Running, 16, 32), (State::Running, 7, 14), (State::Running, 6, 12)], 100);
    world.shared.costs.note_end(7, [100; 2], Some(40), world.now);
    world.step(Event::Arrived(Entry { cost_key: 7, ..holdable(20, world.now) }));
    assert_eq!(waiting_after(&mut world, 0), [20]);
    assert_eq!(outgrow(&mut world, 1, 25, 16), Decision::Admit);
    assert!(waiting_after(&mut world, 0).is_empty());
}
