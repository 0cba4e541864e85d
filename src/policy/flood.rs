//! Telling a flood from those beside it.

use super::entry::{Entry, State};
use super::seats::Seats;

/// A crowd is this many other clients at one repository, or this many operations of one client.
const AT_A_REPOSITORY: usize = 3;
const OF_A_CLIENT: usize = 12;
/// A client or a repository that has lately used this much CPU time may be a flood by itself.
pub const BUSY_MS: u32 = 1500;

/// Whether they have the same client or the same repository.
pub fn are_alike(one: &Entry, other: &Entry) -> bool {
    one.client == other.client || one.repo == other.repo
}

/// Whether many like `entry` want a CPU now.
pub fn is_in_a_crowd(seats: &Seats, entry: &Entry) -> bool {
    let (mut at_its_repository, mut of_its_client) = (0, 0);
    let wants_a_cpu = |other: &&Entry| other.state == State::Waiting || other.counts() && !other.is_idle();
    for other in seats.iter().map(|(_, other)| other).filter(wants_a_cpu) {
        if other.client == entry.client {
            of_its_client += 1;
        } else if other.repo == entry.repo {
            at_its_repository += 1;
        }
    }
    at_its_repository >= AT_A_REPOSITORY || of_its_client >= OF_A_CLIENT
}

/// How many operations want a CPU now.
pub fn competitors(seats: &Seats) -> usize {
    let waiting = seats.iter().filter(|(_, entry)| entry.state == State::Waiting).count();
    waiting + seats.counted().filter(|entry| !entry.is_idle()).count()
}
