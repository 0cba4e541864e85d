//! Work that grows on full CPUs, with plenty of memory. It must wait with little of it, and no longer than plain git would take.

use super::world::{POOL, World};
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::machine::{Decision, Event};
use crate::policy::operation::{Kind, Stage};

const HUNGRY: u64 = 1;

/// Six heavy operations of the form [`HUNGRY`] run on two CPUs. They fill their level and its extra room.
fn beside_hungry_work() -> World {
    let mut world = World::new(0, "");
    for client in 1..=6 {
        let flags = if client > 3 { Flags::HOLDABLE | Flags::AHEAD } else { Flags::HOLDABLE };
        let running = Entry::new(client.into(), POOL, State::Running, world.now);
        let repo = client.try_into().ok();
        world.step(Event::Arrived(Entry { client, repo, flags, form: HUNGRY, memory_mib: 40, ..running }));
    }
    world.last_id = 6;
    world.shared.load.update(world.now, 2.0, Some(1.0), Some(16 << 30), &world.seats);
    world
}

/// Returns the seat of a new request, which has started at once.
fn start(world: &mut World, form: u64) -> usize {
    let decision = world.arrive(50, |entry| {
        (entry.kind, entry.stage, entry.flags) = (Kind::Program, Stage::Step, Flags::HOLDABLE);
        (entry.repo, entry.form) = (50.try_into().ok(), form);
    });
    assert_eq!(decision, Decision::Admit);
    world.seats.find(world.last_id).unwrap()
}

/// It takes a little more than its allowance, at 2 MiB a millisecond, and asks again.
fn grow(world: &mut World, seat: usize) -> Decision {
    let mib = world.seats[seat].allowed_mib + 1;
    world.step(Event::Outgrew { seat, cpu_ms: mib / 2, memory: u64::from(mib) << 20 });
    world.ask(seat, true)
}

#[test]
fn beside_hungry_work_of_its_form_a_request_that_grows_is_held_before_it_has_taken_its_memory() {
    let held_with_mib = |form: u64| {
        let mut world = beside_hungry_work();
        let seat = start(&mut world, form);
        while grow(&mut world, seat) == Decision::Admit {}
        world.seats[seat].memory_mib
    };
    assert_eq!([HUNGRY, HUNGRY + 1].map(held_with_mib), [5, 33]);
}

#[test]
fn work_that_has_waited_for_its_size_does_not_wait_for_it_again_when_it_needs_more_memory() {
    let mut world = beside_hungry_work();
    let seat = start(&mut world, HUNGRY + 1);
    assert_ne!(grow(&mut world, seat), Decision::Admit);
    // Seven operations want two CPUs, and it counts for 100 ms.
    world.now = world.now.after(std::time::Duration::from_millis(400));
    assert_eq!(world.ask(seat, false), Decision::Admit);
    assert_eq!(grow(&mut world, seat), Decision::Admit);
}
