//! Telling a flood from those beside it.

use super::entry::{Entry, State};
use super::order::Flows;
use super::pool::Pool;
use super::seats::Seats;

/// A crowd is more than a few clients that are at one repository, or are all busy. Of one client, it is many operations, or
/// more than a few if that client is busy.
const FEW: usize = 3;
const MANY: usize = 12;
/// A client or a repository that has lately used this much CPU time may be a flood by itself.
const BUSY_MS: u32 = 1500;

/// Whether they have the same client or the same repository.
pub fn are_alike(one: &Entry, other: &Entry) -> bool {
    one.client == other.client || one.repo == other.repo
}

pub fn is_busy(flows: &Flows, entry: &Entry) -> bool {
    flows.most_used_ms(entry) >= BUSY_MS
}

/// Whether many like `entry` want a CPU now.
pub fn is_in_a_crowd(seats: &Seats, flows: &Flows, entry: &Entry) -> bool {
    let is_busy_itself = is_busy(flows, entry);
    let (mut of_others, mut of_its_client) =
        (if is_busy_itself { seats.unread().busy as usize } else { 0 }, 0);
    let wants_a_cpu = |other: &&Entry| other.state == State::Waiting || other.counts() && !other.is_idle();
    for other in seats.iter().map(|(_, other)| other).filter(wants_a_cpu) {
        if other.client == entry.client {
            of_its_client += 1;
        } else if other.repo == entry.repo || is_busy_itself && is_busy(flows, other) {
            of_others += 1;
        }
    }
    of_others >= FEW || of_its_client >= MANY || of_its_client > FEW && is_busy_itself
}

/// How many operations want a CPU now.
pub fn competitors(seats: &Seats) -> usize {
    let waiting = seats.iter().filter(|(_, entry)| entry.state == State::Waiting).count();
    let unread: u32 = Pool::all().map(|pool| seats.unread().waiting[pool]).sum();
    waiting + unread as usize + seats.counted().filter(|entry| !entry.is_idle()).count()
}
