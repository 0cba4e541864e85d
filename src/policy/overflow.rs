//! Who is refused when a queue is full.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::buckets::{Buckets, Lane};
use super::entry::{Entry, Flags};
use super::operation::{Kind, Stage};
use super::rules::Rules;
use super::seats::Seats;

/// The seat that must go, if `arrival` has made its lane's queue too long.
///
/// A forge's walk goes before any other waiter, since it then runs with no ticket. Next goes the lowest priority, and
/// within that a waiter of the largest crowds. A waiter's crowd is those who share its client, those who share its
/// repository and, if it has no checked name, all who have none. Of these, a newcomer goes before held work.
pub fn victim(seats: &Seats, rules: &Rules, buckets: &Buckets, arrival: &Entry) -> Option<usize> {
    let lane = buckets.lane(arrival);
    let is_alike = |entry: &Entry| {
        entry.pool == arrival.pool
            && buckets.lane(entry) == lane
            && (entry.stage == Stage::Follow) == (arrival.stage == Stage::Follow)
    };
    let waiters = || seats.queue(arrival.pool).filter(|(_, entry)| is_alike(entry));
    let is_full =
        seats.queued(arrival.pool) > rules.queue_max && waiters().count() > rules.queue_max as usize;
    // Fetches may occupy three quarters of a web server's workers, and pushes an eighth. The rest are for small work.
    let eighths = if lane == Lane::Pushes { 1 } else { 6 };
    let occupies_a_worker = |entry: &Entry| is_alike(entry) && entry.is(Flags::CGI) && !entry.is_dismissed();
    let occupied = || seats.iter().filter(|(_, entry)| occupies_a_worker(entry)).count() as u32;
    let is_short_of_workers = arrival.is(Flags::CGI)
        && rules.http_workers.is_some_and(|workers| occupied() > workers / 8 * eighths);
    if !is_full && !is_short_of_workers {
        return None;
    }
    let candidates = || waiters().filter(|(_, entry)| is_full || entry.is(Flags::CGI));
    let (mut by_client, mut by_repo) = (BTreeMap::new(), BTreeMap::new());
    for (_, entry) in candidates() {
        *by_client.entry(entry.client).or_insert(0) += 1;
        *by_repo.entry(entry.repo).or_insert(0) += 1;
    }
    let anonymous = candidates().filter(|(_, entry)| entry.is(Flags::ANONYMOUS)).count();
    let crowd = |entry: &Entry| {
        by_client[&entry.client]
            + if entry.repo.is_some() { by_repo[&entry.repo] } else { 1 }
            + if entry.is(Flags::ANONYMOUS) { anonymous } else { 0 }
    };
    let rank = |entry: &Entry| (entry.kind == Kind::Walk, Reverse(entry.class.priority));
    let (_, largest) = candidates().map(|(_, entry)| (rank(entry), crowd(entry))).max()?;
    candidates()
        .max_by_key(|(_, entry)| {
            let is_in_the_flood = crowd(entry) * 4 > largest * 3;
            (rank(entry), is_in_the_flood, !entry.has_begun(), crowd(entry), entry.id)
        })
        .map(|(seat, _)| seat)
}
