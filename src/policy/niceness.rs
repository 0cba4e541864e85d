//! How far costly work is lowered.

use std::time::Duration;

use super::class::Priority;
use super::entry::{Entry, Flags};
use super::operation::{Kind, Stage};
use super::seats::Seats;
use crate::sys::clock::Moment;

/// Its weight is 40% of the normal one. At any less, a busy neighbour would slow a clone more than threefold.
pub const COSTLY: u8 = 4;
/// Its weight is 7%: for a class of low priority, and for work in a storm.
const MAKING_WAY: u8 = 12;
const MOST: u8 = 15;
/// What one step of niceness divides a weight by.
const STEP: f64 = 1.25;
/// Work is starved if it has run for less than a third of its age, not counting this much of that.
const GRACE: Duration = Duration::from_millis(300);

pub fn when_costly(entry: &Entry) -> u8 {
    if entry.class.priority == Priority::Low { MAKING_WAY } else { COSTLY }
}

/// Whether more of its priority or above wait in its pool than run there.
fn is_in_a_storm(seats: &Seats, entry: &Entry) -> bool {
    let running = seats.counted().filter(|other| other.pool == entry.pool && other.is_busy()).count();
    seats
        .queue(entry.pool)
        .filter(|(_, other)| other.class.priority >= entry.class.priority)
        .nth(running)
        .is_some()
}

fn is_starved(entry: &Entry, now: Moment) -> bool {
    now.since(entry.since) > GRACE + 3 * Duration::from_millis(entry.cpu_ms.into())
}

/// What a costly entry is to give itself when it is granted a ticket; 0 for no more than [`when_costly`].
pub fn at_grant(seats: &Seats, entry: &Entry) -> u8 {
    if entry.kind != Kind::Command && is_in_a_storm(seats, entry) { MAKING_WAY } else { 0 }
}

/// The holders whose niceness must change, each with its new one, and the most urgent first.
///
/// Work in a storm makes way until the storm eases, or it is starved. It is then raised for good.
///
/// A push or an archive that proves costly cannot be sent back to the queue, so there can be many more of them than
/// CPUs. They are then lowered until together they weigh as much as one for each CPU.
pub fn changes(seats: &Seats, cpus: f64, now: Moment) -> Vec<(Entry, u8)> {
    let crowd = seats.counted().filter(|entry| entry.is_busy() && entry.is(Flags::COSTLY)).count();
    let in_a_crowd = COSTLY.saturating_add((crowd as f64 / cpus).log(STEP) as u8).min(MOST);
    let wanted = |entry: &Entry| {
        let was_raised = (1..MAKING_WAY).contains(&entry.niceness);
        let makes_way = !was_raised && !is_starved(entry, now) && is_in_a_storm(seats, entry);
        let least = if makes_way { MAKING_WAY } else { when_costly(entry) };
        if entry.may_be_small() && entry.stage == Stage::Connect { least.max(in_a_crowd) } else { least }
    };
    // What an operator runs under a ticket keeps the priority that it was given.
    let is_lowered = |entry: &&Entry| {
        entry.niceness != 0 || entry.counts() && entry.is(Flags::MEASURED) && entry.kind != Kind::Command
    };
    let mut changes: Vec<(Entry, u8)> = (seats.holders().map(|(_, entry)| entry).filter(is_lowered))
        .map(|entry| (*entry, wanted(entry)))
        .filter(|(entry, wanted)| entry.niceness != *wanted)
        .collect();
    changes.sort_by_key(|(entry, wanted)| {
        std::cmp::Reverse((entry.niceness == 0, entry.niceness.abs_diff(*wanted)))
    });
    changes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::entry::State;
    use crate::policy::pool::Pool;

    #[test]
    fn work_in_a_storm_makes_way_until_it_is_starved_or_the_queue_is_short() {
        let pack = |id, state| Entry {
            kind: Kind::Fetch,
            stage: Stage::BuildPack,
            flags: Flags::COSTLY,
            ..Entry::new(id, Pool::Hosting, state, Moment(1))
        };
        let with = |holder: Entry, waiters: u64, priority: Priority| {
            let mut seats = Seats::default();
            seats.add(holder);
            for id in 1..=waiters {
                let mut waiter = pack(id, State::Waiting);
                waiter.class.priority = priority;
                seats.add(waiter);
            }
            seats
        };
        let holder = pack(0, State::Running);
        let first = |waiters, priority| at_grant(&with(holder, waiters, priority), &holder);
        assert_eq!(
            [first(1, Priority::Normal), first(2, Priority::Normal), first(9, Priority::Low)],
            [0, 12, 0]
        );

        let after_3_s = |niceness, cpu_ms, waiters| {
            let seats = with(Entry { niceness, cpu_ms, ..holder }, waiters, Priority::Normal);
            changes(&seats, 2.0, Moment(3_000_001)).first().map(|change| change.1)
        };
        assert_eq!(after_3_s(12, 1000, 2), None);
        assert_eq!(after_3_s(12, 800, 2), Some(4));
        assert_eq!(after_3_s(12, 1000, 1), Some(4));
        assert_eq!(after_3_s(4, 1000, 2), None);
    }

    #[test]
    fn a_crowd_of_pushes_is_lowered_further_and_a_pack_among_them_is_not() {
        let after = |pushes: u64| {
            let costly = |id| Entry {
                kind: Kind::Push,
                flags: Flags::COSTLY | Flags::MEASURED,
                ..Entry::new(id, Pool::Hosting, State::Running, Moment(1))
            };
            let mut seats = Seats::default();
            seats.add(Entry { kind: Kind::Fetch, stage: Stage::BuildPack, ..costly(0) });
            (1..=pushes).for_each(|id| _ = seats.add(Entry { niceness: 9, ..costly(id) }));
            let changes = changes(&seats, 2.0, Moment(1));
            (changes[0].1, changes[1].1)
        };
        assert_eq!([1, 7, 99].map(after), [(4, 4), (4, 10), (4, 15)]);
    }
}
