//! Who gets in: clients in turn, and each client's requests in order.
//!
//! An arrival's turn is one after the later of the turn now being served and its client's last waiting turn. With
//! one request for each client, that is first come, first served.

use std::collections::BTreeMap;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use strum::IntoStaticStr;

use super::entry::{Entry, Flags, State};
use super::headroom::{Load, Room};
use super::pool::Pool;
use super::rules::Rules;
use super::seats::Seats;
use crate::sys::clock::Moment;

/// How many incremental fetches may pass the first full clone. It is one fewer for each [`AGEING`]
/// that the clone has waited, down to one.
const PASSES: u64 = 8;
const AGEING: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Admit,
    Wait(WaitReason),
    Refuse(RefuseReason),
}

/// The names are those that `status` and `top` show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum WaitReason {
    Pause,
    #[strum(serialize = "per_client.max")]
    ClientCap,
    #[strum(serialize = "per_repo.max")]
    RepoCap,
    Limit,
    Memory,
    Cpu,
    /// Nothing is in its way but those ahead of it.
    Turn,
}

/// The names are those of the log and the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum RefuseReason {
    QueueFull,
    Timeout,
}

/// What a pool's queue remembers beyond its entries.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Turns {
    serving: u64,
    /// Incremental fetches that have passed a full clone since one was last let in.
    passes: u64,
}

/// The rules of one pool, and all that they are applied to.
pub struct Scheduler<'a> {
    pub pool: Pool,
    pub rules: &'a Rules,
    pub limit: u32,
    pub paused: bool,
    pub load: Load,
    pub now: Moment,
}

/// What the holders of a pool take up.
pub struct Usage {
    running: u32,
    lent: u32,
    by_client: BTreeMap<u32, u32>,
    by_repo: BTreeMap<u32, u32>,
    room: Room,
}

impl Usage {
    fn add(&mut self, rules: &Rules, entry: &Entry) {
        *(if entry.is(Flags::LENT) { &mut self.lent } else { &mut self.running }) += 1;
        if rules.per_client.is_some() {
            *self.by_client.entry(entry.client).or_default() += 1;
        }
        if let Some(repo) = entry.repo.filter(|_| rules.per_repo.is_some()) {
            *self.by_repo.entry(repo).or_default() += 1;
        }
    }
}

fn order(entry: &Entry) -> (u64, u64) {
    (entry.turn, entry.id)
}

impl Scheduler<'_> {
    pub fn usage(&self, seats: &Seats) -> Usage {
        let holders = || seats.counted().filter(|entry| entry.pool == self.pool);
        let target = self.rules.strategy.with_headroom().map_or(f64::INFINITY, |settings| settings.target);
        let mut usage = Usage {
            running: 0,
            lent: 0,
            by_client: BTreeMap::new(),
            by_repo: BTreeMap::new(),
            room: self.load.room(target, self.rules.memory_per_ticket.unwrap_or(0), holders()),
        };
        holders().for_each(|entry| usage.add(self.rules, entry));
        usage
    }

    /// What becomes of an entry that has waited this long, once [`Scheduler::grant`] has run.
    pub fn decide(&self, usage: &Usage, entry: &Entry, waited: Duration) -> Decision {
        match entry.state {
            State::Evicted => Decision::Refuse(RefuseReason::QueueFull),
            _ if !entry.is_queued() => Decision::Admit,
            _ if waited >= self.rules.timeout => Decision::Refuse(RefuseReason::Timeout),
            _ => Decision::Wait(self.wait_reason(usage, entry)),
        }
    }

    /// [`WaitReason::Turn`] if the entry could be granted a ticket now.
    pub fn wait_reason(&self, usage: &Usage, entry: &Entry) -> WaitReason {
        let at_cap =
            |cap: Option<u32>, held: Option<&u32>| cap.zip(held).is_some_and(|(cap, &held)| held >= cap);
        if self.paused && !entry.is(Flags::CONTINUES) {
            WaitReason::Pause
        } else if at_cap(self.rules.per_client, usage.by_client.get(&entry.client)) {
            WaitReason::ClientCap
        } else if at_cap(self.rules.per_repo, entry.repo.and_then(|repo| usage.by_repo.get(&repo))) {
            WaitReason::RepoCap
        } else {
            self.shortage(usage, entry.is(Flags::INCREMENTAL)).unwrap_or(WaitReason::Turn)
        }
    }

    /// What the pool lacks for one more ticket. Work that `may_borrow` takes milliseconds, so it can go above the
    /// limit rather than sit out a clone: as much at once as the minimum, and never past the maximum.
    fn shortage(&self, usage: &Usage, may_borrow: bool) -> Option<WaitReason> {
        let (min, max) = self.rules.strategy.range();
        let has_headroom = self.rules.strategy.with_headroom().is_some();
        let borrows = may_borrow && has_headroom && usage.lent < min;
        let holders = usage.running + usage.lent;
        if holders >= max || usage.running >= self.limit && !borrows {
            Some(WaitReason::Limit)
        // One operation can always run, or two dead connections could close a server that is short of memory.
        } else if self.rules.memory_per_ticket.is_some() && holders > 0 && !usage.room.has_memory() {
            Some(WaitReason::Memory)
        } else if has_headroom && usage.running >= min && !usage.room.has_cpu() && !borrows {
            Some(WaitReason::Cpu)
        } else {
            None
        }
    }

    /// Gives `entry` its turn, and a seat in the queue.
    pub fn enqueue(&self, turns: &Turns, seats: &mut Seats, entry: Entry) -> usize {
        let own = seats.queue(self.pool).filter(|(_, other)| other.client == entry.client);
        let turn = own.map(|(_, other)| other.turn).fold(turns.serving, u64::max) + 1;
        seats.add(Entry { turn, ..entry })
    }

    /// Grants every ticket that can be granted now, and returns the seats that got one.
    pub fn grant(&self, turns: &mut Turns, seats: &mut Seats) -> Vec<usize> {
        let mut usage = self.usage(seats);
        let mut granted = Vec::new();
        while let Some(seat) = self.next(turns, seats, &usage) {
            let is_lent = self.shortage(&usage, false).is_some();
            seats.update(seat, |entry| {
                (entry.state, entry.since) = (State::Granted, self.now);
                entry.flags.set(Flags::LENT, is_lent);
            });
            usage.add(self.rules, &seats[seat]);
            usage.room.take();
            granted.push(seat);
        }
        granted
    }

    /// The first of the waiters that could be granted a ticket now.
    fn next(&self, turns: &mut Turns, seats: &Seats, usage: &Usage) -> Option<usize> {
        if self.shortage(usage, true).is_some() {
            return None;
        }
        let ready = || {
            let waiting = seats.queue(self.pool).filter(|(_, entry)| entry.state == State::Waiting);
            waiting.filter(|(_, entry)| self.wait_reason(usage, entry) == WaitReason::Turn)
        };
        let (seat, first) = ready().min_by_key(|(_, entry)| order(entry))?;
        if !first.is(Flags::INCREMENTAL) {
            let allowed =
                PASSES.saturating_sub(self.now.since(first.since).as_secs() / AGEING.as_secs()).max(1);
            let passing = ready()
                .filter(|(_, entry)| entry.is(Flags::INCREMENTAL))
                .min_by_key(|(_, entry)| order(entry));
            if let Some((seat, _)) = passing.filter(|_| turns.passes < allowed) {
                turns.passes += 1;
                return Some(seat);
            }
            turns.passes = 0;
        }
        if self.shortage(usage, false).is_none() {
            turns.serving = turns.serving.max(first.turn);
        }
        Some(seat)
    }

    /// If `newcomer` has made the queue too long, the seat that must go: the youngest of the client
    /// with most waiters, so that one client's flood gets only that client refused.
    pub fn overflow(&self, seats: &Seats, newcomer: usize) -> Option<usize> {
        if seats.queued(self.pool) <= self.rules.queue_max || !seats[newcomer].is_queued() {
            return None;
        }
        let mut clients: BTreeMap<u32, (u32, usize)> = BTreeMap::new();
        for (seat, entry) in seats.queue(self.pool) {
            let (count, youngest) = clients.entry(entry.client).or_insert((0, seat));
            *count += 1;
            if entry.id > seats[*youngest].id {
                *youngest = seat;
            }
        }
        let own = clients.get(&seats[newcomer].client).map_or(0, |&(count, _)| count);
        let flooder = clients.into_values().filter(|&(count, _)| count > own).max();
        Some(flooder.map_or(newcomer, |(_, youngest)| youngest))
    }

    /// A waiter's place in its queue, from 1.
    pub fn place(&self, seats: &Seats, waiter: &Entry) -> u32 {
        seats.queue(self.pool).filter(|(_, entry)| order(entry) <= order(waiter)).count() as u32
    }
}
