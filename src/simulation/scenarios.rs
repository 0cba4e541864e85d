//! Fixed sequences of events, each for one consequence of the rules.

use std::time::Duration;

use super::world::{POOL, World};
use crate::policy::class::Priority;
use crate::policy::entry::{Entry, State};
use crate::policy::front;
use crate::policy::limit::sample::Sample;
use crate::policy::machine::{Decision, Event};
use crate::policy::operation::{Kind, Stage};
use crate::policy::order::MOST_PASSES;
use crate::policy::table::Table;
use crate::sys::clock::Moment;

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
pub fn behind_heavy_work(requests: &[(u32, u32)]) -> World {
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
pub fn waiting_after(world: &mut World, milliseconds: u64) -> Vec<u32> {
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
fn heavy_work_is_lowered_only_in_a_crowd() {
    let mut world = World::new(0, "");
    for (client, repo) in [(1, 7), (2, 7), (3, 7), (4, 7), (50, 50)] {
        world.arrive(client, |entry| {
            (entry.kind, entry.repo, entry.least_ms) = (Kind::Program, repo.try_into().ok(), 200);
        });
    }
    assert_eq!(world.seats.counted().map(|entry| entry.niceness).collect::<Vec<_>>(), [0, 0, 0, 3, 0]);
    // A newcomer can be granted its ticket before it has asked.
    let early = Entry {
        client: 60,
        repo: 60.try_into().ok(),
        kind: Kind::Program,
        least_ms: 2000,
        ..Entry::new(60, POOL, State::Waiting, world.now)
    };
    world.step(Event::Arrived(early));
    world.step(Event::Schedule);
    assert_eq!((world.seats[5].state, world.seats[5].niceness), (State::Granted, 0));
}

#[test]
fn pushes_of_ever_new_clients_and_repositories_start_a_few_at_a_time_and_in_order() {
    let mut world = World::new(0, "");
    world.shared.load.update(world.now, 2.0, Some(1.0), None, &world.seats);
    // This client has used the most, which does not cost it its place.
    let mut earlier = Entry { client: 12, ..Entry::new(0, POOL, State::Ended, world.now) };
    world.flows.charge(&mut earlier, 500, world.now);
    for client in 1..=15 {
        world.arrive(client, |entry| (entry.kind, entry.repo) = (Kind::Push, client.try_into().ok()));
    }
    assert_eq!(waiting_after(&mut world, 900), [11, 12, 13, 14, 15]);
    (2..10).for_each(|seat| _ = world.step(Event::Left(seat)));
    assert_eq!(waiting_after(&mut world, 0), [13, 14, 15]);
    let archive = |entry: &mut Entry| (entry.kind, entry.repo) = (Kind::Program, 50.try_into().ok());
    assert_eq!(world.arrive(50, archive), Decision::Admit);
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
