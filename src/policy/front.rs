//! Which entries of a long table every transaction reads. The rest are its [`Backlog`].
//!
//! The front has the next few waiters of each sort, so it gives the same grants as the whole queue until that many have
//! left it. It is then chosen anew.

use std::collections::HashMap;

use foldhash::fast::FixedState;

use super::backlog::{Backlog, keys_of_its_crowd};
use super::buckets::Buckets;
use super::entry::{Entry, Flags, State};
use super::flood;
use super::machine::by_urgency;
use super::operation::Stage;
use super::order::{LEAST_CHARGE_MS, MOST_PASSES};
use super::pool::Pool;
use super::rules::Policy;
use super::seats::Seats;
use super::table::Table;
use crate::sys::clock::Moment;

/// Up to this many waiters of a pool, idle holders or empty seats cost little, and are all read.
pub const LONG: usize = 256;
/// How many entries of each sort stay in front.
pub const FEW: usize = 16;
/// The oldest waiters stay too, since one of them is served in every round of passes.
const OLDEST: usize = FEW / MOST_PASSES as usize + 1;

pub struct Front {
    /// The seats that are to be read, rising. A few are empty, for those who arrive.
    pub seats: Vec<u32>,
    pub backlog: Backlog,
    /// The ids of the entries in the backlog, the crowds of its waiters and the process ids of its holders.
    pub keys: Vec<u32>,
}

/// `None` if the whole table is to be read. `table` must be whole, and `watcher` is the id of the watcher's entry.
pub fn choose(table: &Table, policy: &Policy, watcher: u64, now: Moment) -> Option<Front> {
    let seats = &*table.seats;
    if seats.count() <= LONG {
        return None;
    }
    let mut behind = idle_behind(table, policy);
    for pool in Pool::all().filter(|&pool| seats.queued(pool) as usize > LONG) {
        if let Some(rules) = policy.rules(pool) {
            behind.extend(waiters_behind(table, &Buckets::new(pool, rules, table.shared, seats, now), pool));
        }
    }
    behind.retain(|&seat| seats[seat].id != watcher);
    let mut is_read = vec![true; seats.count()];
    let empty = (0..seats.count()).filter(|&seat| seats.get(seat).is_none());
    for seat in empty.skip(FEW).chain(behind.iter().copied()) {
        is_read[seat] = false;
    }
    let read: Vec<u32> = (0..).zip(is_read).filter_map(|(seat, is_read)| is_read.then_some(seat)).collect();
    if behind.is_empty() && seats.count() - read.len() <= LONG {
        return None;
    }
    let (mut backlog, keys) = add_up(table, &behind);
    backlog.made = now;
    backlog.seats = seats.count() as u32;
    backlog.last_id = seats.iter().map(|(_, entry)| entry.id).max().unwrap_or(0);
    let in_front = read.iter().filter_map(|&seat| seats.get(seat as usize));
    backlog.in_front = in_front.filter(|entry| is_a_new_waiter(entry)).count() as u32;
    Some(Front { seats: read, backlog, keys })
}

/// Whether so many waiters have left the front, or joined it, that it must be chosen anew.
pub fn is_worn(seats: &Seats) -> bool {
    let Some(backlog) = seats.backlog() else { return false };
    let waiters = || seats.iter().filter(|(_, entry)| is_a_new_waiter(entry));
    let stayed = waiters().filter(|(_, entry)| entry.id <= backlog.last_id).count();
    stayed + FEW <= backlog.in_front as usize || waiters().count() - stayed >= 4 * FEW
}

/// Held work has memory and a place under each cap, and so is always in front.
fn is_a_new_waiter(entry: &Entry) -> bool {
    entry.is_queued() && !entry.has_begun()
}

fn waiters_behind(table: &Table, buckets: &Buckets, pool: Pool) -> Vec<usize> {
    let shared = &*table.shared;
    let mut waiters: Vec<(usize, &Entry)> =
        table.seats.queue(pool).filter(|(_, entry)| is_a_new_waiter(entry)).collect();
    waiters.sort_unstable_by_key(|(_, entry)| entry.id);
    // Whatever lets one waiter of a sort go on is likely to let the others too.
    let sort_of = |entry: &Entry| {
        let obstacle = buckets.obstacle(shared, entry).map(|reason| reason as u8);
        (
            buckets.lane(entry),
            buckets.level(shared, entry),
            entry.class.priority as u8,
            entry.state as u8,
            obstacle,
        )
    };
    let sorts: Vec<_> = waiters.iter().map(|(_, entry)| sort_of(entry)).collect();
    let sized = waiters.iter().map(|&(_, entry)| (entry, buckets.size_ms(shared, entry)));
    let place_of = |id: u64| waiters.binary_search_by_key(&id, |(_, entry)| entry.id).ok();
    let by_turn: Vec<usize> = table.flows.expected_order(sized).into_iter().filter_map(place_of).collect();
    let by_age: Vec<usize> = (0..waiters.len()).collect();

    let mut stays = vec![false; waiters.len()];
    for (order, most) in [(by_turn, FEW), (by_age, OLDEST)] {
        let mut counts: HashMap<_, usize, FixedState> = HashMap::default();
        for place in order {
            let count = counts.entry(sorts[place]).or_default();
            *count += 1;
            stays[place] |= *count <= most;
        }
    }
    waiters.iter().zip(stays).filter_map(|(&(seat, _), stays)| (!stays).then_some(seat)).collect()
}

/// The connections that count for nothing but their memory, apart from those that are next to be measured.
fn idle_behind(table: &Table, policy: &Policy) -> Vec<usize> {
    let is_paused = table.shared.pause.since != Moment::NEVER;
    let counts_for_nothing = |entry: &Entry| {
        (entry.state, entry.stage, entry.demand) == (State::Running, Stage::Connect, 0)
            && entry.is_dormant()
            && !(is_paused && entry.is_push())
            && !entry.is(Flags::WOULD_WAIT)
            && (entry.payer == 0 || entry.charged_ms <= LEAST_CHARGE_MS)
    };
    let mut idle: Vec<(Moment, usize)> =
        by_urgency(table.seats, policy).filter(|&(_, seat)| counts_for_nothing(&table.seats[seat])).collect();
    if idle.len() <= LONG {
        return Vec::new();
    }
    idle.select_nth_unstable(FEW);
    idle[FEW..].iter().map(|&(_, seat)| seat).collect()
}

fn add_up(table: &Table, behind: &[usize]) -> (Backlog, Vec<u32>) {
    let (mut backlog, mut keys) = (Backlog::default(), Vec::new());
    let mut idle_by_client: HashMap<u32, u32, FixedState> = HashMap::default();
    for entry in behind.iter().map(|&seat| &table.seats[seat]) {
        keys.push(entry.id as u32);
        if entry.is_queued() {
            backlog.waiting[entry.pool] += 1;
            backlog.busy += u32::from(flood::is_busy(table.flows, entry));
            keys.extend(keys_of_its_crowd(entry));
        } else {
            backlog.idle += 1;
            backlog.memory[entry.pool] += entry.memory();
            *idle_by_client.entry(entry.client).or_default() += 1;
            keys.push(entry.pid);
        }
    }
    (backlog.idlest_client, backlog.idle_of_that_client) =
        idle_by_client.into_iter().max_by_key(|&(_, count)| count).unwrap_or_default();
    (backlog, keys)
}
