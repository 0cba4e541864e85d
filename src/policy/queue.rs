//! Who gets in: clients in turn, each client's requests in order.
//!
//! An arrival's turn is one after the later of the turn now being served and its client's last
//! waiting turn. With one request a client, that is first come, first served.

use std::collections::BTreeMap;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::headroom::{Glance, Room};
use super::rules::{Pool, Rules};
use super::seat::{BEGUN, INCREMENTAL, LENT, Seat, State};
use super::seating::Seating;
use crate::sys::clock::Moment;

/// How many incremental fetches may pass the first full clone. It is one fewer for each [`AGEING`]
/// that the clone has waited, down to one.
const PASSES: u64 = 8;
const AGEING: Duration = Duration::from_secs(10);

/// What stands between a waiter and a ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Paused,
    ClientCap,
    RepoCap,
    Limit,
    Memory,
    Cpu,
}

impl Obstacle {
    pub fn name(self) -> &'static str {
        ["pause", "per_client.max", "per_repo.max", "limit", "memory", "cpu"][self as usize]
    }
}

/// What a pool's queue remembers beyond its seats.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Turns {
    serving: u64,
    /// Incremental fetches that have passed a full clone since one was last let in.
    passes: u64,
}

/// Everything that admission to one pool depends on, apart from the seats.
pub struct Door<'a> {
    pub pool: Pool,
    pub rules: &'a Rules,
    pub limit: u32,
    pub paused: bool,
    pub glance: Glance,
    pub now: Moment,
}

/// The holders of a pool, counted.
pub struct Occupancy {
    running: u32,
    lent: u32,
    by_client: BTreeMap<u64, u32>,
    by_repo: BTreeMap<u64, u32>,
    room: Room,
}

impl Occupancy {
    fn add(&mut self, rules: &Rules, seat: &Seat) {
        *(if seat.is(LENT) { &mut self.lent } else { &mut self.running }) += 1;
        if rules.per_client.is_some() {
            *self.by_client.entry(seat.client).or_default() += 1;
        }
        if rules.per_repo.is_some() && seat.repo != 0 {
            *self.by_repo.entry(seat.repo).or_default() += 1;
        }
    }
}

fn order(seat: &Seat) -> (u64, u64) {
    (seat.turn, seat.id)
}

impl Door<'_> {
    fn queue<'s>(&self, seats: &'s [Seat]) -> impl Iterator<Item = (usize, &'s Seat)> + use<'s> {
        let pool = self.pool;
        seats.iter().enumerate().filter(move |(_, seat)| seat.queued() && seat.pool() == pool)
    }

    pub fn occupancy(&self, seats: &Seating) -> Occupancy {
        let holders = || seats.counted().filter(|seat| seat.pool() == self.pool);
        let target = self.rules.strategy.with_headroom().map_or(f64::INFINITY, |settings| settings.target);
        let mut occupancy = Occupancy {
            running: 0,
            lent: 0,
            by_client: BTreeMap::new(),
            by_repo: BTreeMap::new(),
            room: self.glance.room(target, self.rules.memory_per_ticket.unwrap_or(0), holders()),
        };
        holders().for_each(|seat| occupancy.add(self.rules, seat));
        occupancy
    }

    /// What holds this waiter alone, and so blocks nobody else.
    fn own_obstacle(&self, now: &Occupancy, seat: &Seat) -> Option<Obstacle> {
        let at_cap = |cap: Option<u32>, held: &BTreeMap<u64, u32>, key: u64| {
            cap.is_some_and(|cap| held.get(&key).is_some_and(|&count| count >= cap))
        };
        if self.paused && !seat.is(BEGUN) {
            Some(Obstacle::Paused)
        } else if at_cap(self.rules.per_client, &now.by_client, seat.client) {
            Some(Obstacle::ClientCap)
        } else if at_cap(self.rules.per_repo, &now.by_repo, seat.repo) {
            Some(Obstacle::RepoCap)
        } else {
            None
        }
    }

    /// One operation can always run, also beside stalled holders: dead connections must not close a server
    /// that is short of memory. For any more, their memory counts, since it is not available.
    fn has_memory(&self, now: &Occupancy) -> bool {
        let is_first = now.running + now.lent == 0;
        self.rules.memory_per_ticket.is_none() || is_first || now.room.has_memory()
    }

    /// What holds every waiter.
    fn common_obstacle(&self, now: &Occupancy) -> Option<Obstacle> {
        let (min, max) = self.rules.strategy.range();
        if now.running >= self.limit || now.running + now.lent >= max {
            Some(Obstacle::Limit)
        } else if !self.has_memory(now) {
            Some(Obstacle::Memory)
        } else if self.rules.strategy.with_headroom().is_some() && now.running >= min && !now.room.has_cpu() {
            Some(Obstacle::Cpu)
        } else {
            None
        }
    }

    /// An incremental fetch takes milliseconds, so it may borrow a ticket rather than sit out a clone:
    /// as many at once as the minimum, and never past the maximum.
    fn may_lend(&self, now: &Occupancy) -> bool {
        self.rules.strategy.with_headroom().is_some_and(|settings| {
            now.lent < settings.min && now.running + now.lent < settings.max && self.has_memory(now)
        })
    }

    /// Why a waiter is not running; `None` if only those ahead of it are in the way.
    pub fn obstacle(&self, now: &Occupancy, seat: &Seat) -> Option<Obstacle> {
        self.own_obstacle(now, seat).or_else(|| self.common_obstacle(now))
    }

    /// The turn of a new arrival from `client`.
    pub fn turn_for(&self, turns: &Turns, seats: &[Seat], client: u64) -> u64 {
        let own = self.queue(seats).filter(|(_, seat)| seat.client == client);
        own.map(|(_, seat)| seat.turn).fold(turns.serving, u64::max) + 1
    }

    /// Grants every ticket that can be granted now, and returns the seats that got one.
    pub fn admit(&self, turns: &mut Turns, seats: &mut Seating) -> Vec<usize> {
        let mut now = self.occupancy(seats);
        let mut granted = Vec::new();
        while let Some((index, lent)) = self.next(turns, seats, &now) {
            seats.update(index, |seat| {
                seat.set(State::Granted);
                seat.flags = if lent { seat.flags | LENT } else { seat.flags & !LENT };
                (seat.since, seat.moved) = (self.now, self.now);
            });
            now.add(self.rules, &seats[index]);
            now.room.take();
            granted.push(index);
        }
        granted
    }

    fn next(&self, turns: &mut Turns, seats: &[Seat], now: &Occupancy) -> Option<(usize, bool)> {
        let lending = self.common_obstacle(now).is_some();
        if lending && !self.may_lend(now) {
            return None;
        }
        let [full, small] = self.first_of_each_kind(seats, now);
        if lending {
            return small.map(|(index, _)| (index, true));
        }
        let (index, seat) = match (small, full) {
            (Some(small), Some((_, full))) if order(small.1) < order(full) => small,
            (Some(small), Some((_, full))) if turns.passes < self.passes_allowed(full) => {
                turns.passes += 1;
                return Some((small.0, false));
            }
            (_, Some(full)) => {
                turns.passes = 0;
                full
            }
            (small, None) => small?,
        };
        turns.serving = turns.serving.max(seat.turn);
        Some((index, false))
    }

    /// The first full clone and the first incremental fetch that nothing of their own holds back.
    fn first_of_each_kind<'s>(&self, seats: &'s [Seat], now: &Occupancy) -> [Option<(usize, &'s Seat)>; 2] {
        let mut firsts: [Option<(usize, &Seat)>; 2] = [None; 2];
        for (index, seat) in self.queue(seats) {
            let first = &mut firsts[usize::from(seat.is(INCREMENTAL))];
            if first.is_none_or(|(_, first)| order(seat) < order(first))
                && seat.state() == State::Waiting
                && self.own_obstacle(now, seat).is_none()
            {
                *first = Some((index, seat));
            }
        }
        firsts
    }

    fn passes_allowed(&self, full: &Seat) -> u64 {
        PASSES.saturating_sub(self.now.since(full.since).as_secs() / AGEING.as_secs()).max(1)
    }

    /// If `newcomer` has made the queue too long, the seat that must go: the youngest of the client
    /// with most waiters, so that one client's flood gets only that client refused.
    pub fn overflow(&self, seats: &Seating, newcomer: usize) -> Option<usize> {
        if seats.queued(self.pool) <= u64::from(self.rules.queue_max) {
            return None;
        }
        let mut clients: BTreeMap<u64, (u32, usize)> = BTreeMap::new();
        for (index, seat) in self.queue(seats) {
            let (count, youngest) = clients.entry(seat.client).or_insert((0, index));
            *count += 1;
            if seat.id > seats[*youngest].id {
                *youngest = index;
            }
        }
        let own = clients.get(&seats[newcomer].client).map_or(0, |&(count, _)| count);
        let flooder = clients.into_values().filter(|&(count, _)| count > own).max();
        Some(flooder.map_or(newcomer, |(_, youngest)| youngest))
    }

    /// A waiter's place in its queue, from 1.
    pub fn place(&self, seats: &[Seat], waiter: &Seat) -> u32 {
        self.queue(seats).filter(|(_, seat)| order(seat) <= order(waiter)).count() as u32
    }
}
