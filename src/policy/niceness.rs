//! How far costly work is lowered.

use super::class::Priority;
use super::entry::{Entry, Flags};
use super::operation::{Kind, Stage};
use super::seats::Seats;

/// Its weight is a third of the normal one. At any less, a busy neighbour would slow a clone more than threefold.
pub const COSTLY: u8 = 5;
/// For a class of low priority, whose work is meant to make way.
const COSTLY_AND_LOW: u8 = 12;
const MOST: u8 = 15;
/// What one step of niceness divides a weight by.
const STEP: f64 = 1.25;

pub fn when_costly(entry: &Entry) -> u8 {
    if entry.class.priority == Priority::Low { COSTLY_AND_LOW } else { COSTLY }
}

/// The holders whose niceness must change, each with its new one, and the most urgent first.
///
/// A push or an archive that proves costly cannot be sent back to the queue, so there can be many more of them than
/// CPUs. They are then lowered further, until together they weigh as much as one for each CPU.
pub fn changes(seats: &Seats, cpus: f64) -> Vec<(Entry, u8)> {
    let crowd = seats.counted().filter(|entry| entry.is_busy() && entry.is(Flags::COSTLY)).count();
    let in_a_crowd = COSTLY.saturating_add((crowd as f64 / cpus).log(STEP) as u8).min(MOST);
    let wanted = |entry: &Entry| {
        when_costly(entry).max(if entry.may_be_small() && entry.stage == Stage::Connect {
            in_a_crowd
        } else {
            0
        })
    };
    // What an operator runs under a ticket keeps the priority that it was given.
    let measured = seats.counted().filter(|entry| entry.is(Flags::MEASURED) && entry.kind != Kind::Command);
    let mut changes: Vec<(Entry, u8)> = measured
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
    use crate::sys::clock::Moment;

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
            let changes = changes(&seats, 2.0);
            (changes[0].1, changes[1].1)
        };
        assert_eq!([1, 7, 99].map(after), [(5, 5), (5, 11), (5, 15)]);
    }
}
