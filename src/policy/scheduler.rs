//! Who gets in. There is one order, by priority and then by turn, and each waiter in it is granted a ticket as soon as there is room for it.
//!
//! Turns are fair queueing's virtual time, in milliseconds of expected CPU. An arrival's turn comes one cost after its
//! client's last, and behind one request of each other client on its repository for each that its own has waiting.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use strum::{EnumCount, IntoStaticStr};

use super::class::Priority;
use super::cost::{Cost, Costs, SMALL_CPU, SMALL_MEMORY};
use super::entry::{Entry, Flags, State};
use super::headroom::Load;
use super::niceness;
use super::operation::Kind;
use super::pool::Pool;
use super::rules::{ByCost, Rules};
use super::seats::Seats;
use super::usage::{Counts, Usage};
use crate::sys::clock::Moment;

/// The most idle holders that a pool lets in above its maximum. Each takes about as much as a waiter does.
const MOST_SPARE: u32 = 1024;
/// A priority that has been passed over for this many tickets in a row gets the next.
pub const MOST_PASSES: u32 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Admit,
    Wait(WaitReason),
    Refuse(RefuseReason),
}

impl Decision {
    /// As the log has it.
    pub fn describe(self) -> String {
        match self {
            Self::Admit => "admit".into(),
            Self::Wait(reason) => format!("wait: {}", <&str>::from(reason)),
            Self::Refuse(reason) => format!("refuse: {}", <&str>::from(reason)),
        }
    }
}

/// The names are those that `status` and `top` show. The numbers are stored in the labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, strum::FromRepr)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
pub enum WaitReason {
    Pause = 1,
    #[strum(serialize = "per_client.max")]
    ClientCap,
    #[strum(serialize = "per_repo.max")]
    RepoCap,
    #[strum(serialize = "class.max")]
    ClassCap,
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
    Cancelled,
    Blocked,
}

/// What a pool's queue remembers beyond its entries.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Turns {
    /// For each priority: the turn of its last waiter to be given a share of the limit, and how often since then a
    /// higher one has gone first.
    serving: [u64; Priority::COUNT],
    passes: [u32; Priority::COUNT + 1],
}

/// The rules of one pool, and all that they are applied to.
pub struct Scheduler<'a> {
    pub pool: Pool,
    pub rules: &'a Rules,
    pub limit: u32,
    pub paused: bool,
    pub is_sealed: bool,
    pub awaits_jobs: bool,
    pub load: Load,
    pub costs: Costs,
    pub now: Moment,
}

/// The ways in which a ticket can be granted.
#[derive(Clone, Copy, PartialEq)]
enum Grant {
    WithinLimit,
    /// Above the limit, so that one lane, one client or a lower priority never has every ticket.
    Reserved,
    Small,
}

impl Scheduler<'_> {
    fn lane(&self, entry: &Entry) -> usize {
        usize::from(self.rules.by_cost.is_some() && entry.is_push())
    }

    fn remembered(&self, entry: &Entry) -> Option<&Cost> {
        self.rules.by_cost?.budget?;
        self.costs
            .get(entry.cost_key, self.now)
            .filter(|_| entry.is(Flags::COSTLY) || !entry.is(Flags::UNPREDICTABLE))
    }

    fn is_costly(&self, entry: &Entry) -> bool {
        entry.is(Flags::COSTLY) || self.remembered(entry).is_some()
    }

    fn expected_memory(&self, entry: &Entry) -> u64 {
        let estimate = self.rules.memory_per_ticket.unwrap_or(0);
        match self.remembered(entry) {
            _ if entry.is(Flags::SMALL) => SMALL_MEMORY,
            cost => cost.map_or(estimate, |cost| cost.memory(estimate)),
        }
    }

    pub fn usage(&self, seats: &Seats) -> Usage {
        let target = self.rules.strategy.with_headroom().map_or(f64::INFINITY, |settings| settings.target);
        let mut usage = Usage::new(self.load.room(target));
        for holder in seats.counted().filter(|entry| entry.pool == self.pool) {
            usage.add(holder, self.lane(holder), self.expected_memory(holder));
        }
        usage.has_a_push = seats.holders().any(|(_, holder)| holder.kind == Kind::Push);
        usage
    }

    /// What becomes of an entry that has waited this long, once [`Scheduler::grant`] has run.
    pub fn decide(&self, seats: &Seats, entry: &Entry, waited: Duration) -> Decision {
        match entry.state {
            State::Evicted => Decision::Refuse(RefuseReason::QueueFull),
            State::Cancelled => Decision::Refuse(RefuseReason::Cancelled),
            State::Blocked => Decision::Refuse(RefuseReason::Blocked),
            _ if !entry.is_queued() => Decision::Admit,
            _ if waited >= self.rules.timeout => Decision::Refuse(RefuseReason::Timeout),
            _ => Decision::Wait(self.wait_reason(&self.usage(seats), entry)),
        }
    }

    pub fn wait_reason(&self, usage: &Usage, entry: &Entry) -> WaitReason {
        self.room_for(usage, entry).err().unwrap_or(WaitReason::Turn)
    }

    /// How `entry` could be granted a ticket now, or why it cannot be.
    fn room_for(&self, usage: &Usage, entry: &Entry) -> Result<Grant, WaitReason> {
        let lane = &usage.lanes[self.lane(entry)];
        if self.paused && !self.passes_a_pause(usage, entry) {
            return Err(WaitReason::Pause);
        }
        if entry.is(Flags::EXEMPT) {
            return Ok(Grant::Reserved);
        }
        if self.rules.per_client.is_some_and(|cap| lane.by_client.of(entry.client) >= cap) {
            return Err(WaitReason::ClientCap);
        }
        if self.rules.per_repo.zip(entry.repo).is_some_and(|(cap, repo)| lane.by_repo.of(repo) >= cap) {
            return Err(WaitReason::RepoCap);
        }
        let is_capped = entry.class.max > 0 && self.pool.rank() >= Pool::Hosting.rank();
        if is_capped && lane.by_class.of(entry.class.number) >= entry.class.max.into() {
            return Err(WaitReason::ClassCap);
        }
        let Some(terms) = &self.rules.by_cost else {
            return self.shortage(usage, entry).map_or(Ok(Grant::WithinLimit), Err);
        };
        let most_spare = self.rules.stall.max.saturating_add(self.rules.strategy.range().1);
        if usage.spare >= MOST_SPARE || usage.spare_by_client.of(entry.client) >= most_spare {
            return Err(WaitReason::Limit);
        }
        match self.shortage(usage, entry) {
            None => Ok(Grant::WithinLimit),
            Some(_) if self.fits_as_small(terms, usage, entry) => Ok(Grant::Small),
            Some(_) if self.fits_in_reserve(terms, usage, entry) => Ok(Grant::Reserved),
            Some(reason) => Err(reason),
        }
    }

    /// A push's hook may read from this server over a new connection, which nothing tells from a stranger's.
    fn passes_a_pause(&self, usage: &Usage, entry: &Entry) -> bool {
        entry.is(Flags::CONTINUES)
            || if entry.is(Flags::WRITES) {
                entry.is(Flags::EXEMPT) && !self.is_sealed
            } else {
                entry.is(Flags::EXEMPT) || usage.has_a_push || self.awaits_jobs
            }
    }

    /// What the pool lacks to take `entry` within its limit.
    fn shortage(&self, usage: &Usage, entry: &Entry) -> Option<WaitReason> {
        let (min, max) = self.rules.strategy.range();
        let costly_max = self.rules.by_cost.and_then(|terms| terms.costly_max);
        if usage.busy >= self.limit
            || usage.regular() >= max
            || costly_max.is_some_and(|most| usage.costly >= most && self.is_costly(entry))
        {
            Some(WaitReason::Limit)
        // One operation can always run, or two dead connections could close a server that is short of memory.
        } else if usage.regular() > 0 && !self.has_memory(usage, self.expected_memory(entry)) {
            Some(WaitReason::Memory)
        } else if self.rules.strategy.with_headroom().is_some() && usage.busy >= min && !usage.room.has_cpu()
        {
            Some(WaitReason::Cpu)
        } else {
            None
        }
    }

    fn has_memory(&self, usage: &Usage, bytes: u64) -> bool {
        self.rules.memory_per_ticket.is_none() || usage.room.has_memory(bytes)
    }

    fn fits_as_small(&self, terms: &ByCost, usage: &Usage, entry: &Entry) -> bool {
        let lane = &usage.lanes[self.lane(entry)];
        // A push that proves costly cannot be sent back to the queue, so those must not pile up without end.
        let most_in_lane = self.rules.strategy.range().1.saturating_add(terms.small_max);
        entry.may_be_small()
            && lane.small < terms.small_max
            && lane.small + lane.regular < most_in_lane
            && usage.small_by_kind.of(entry.cost_key) < terms.small_max_of_a_kind
            && (lane.small == 0 || self.has_memory(usage, SMALL_MEMORY))
            && !self.is_costly(entry)
    }

    fn fits_in_reserve(&self, terms: &ByCost, usage: &Usage, entry: &Entry) -> bool {
        let regular = usage.regular();
        let is_shut_out =
            regular >= 2 && usage.regular_by_client.sole_key().is_some_and(|client| client != entry.client);
        usage.lanes[self.lane(entry)].regular == 0
            || (is_shut_out || entry.class.priority > usage.highest)
                && !(terms.max_is_memory && regular >= self.rules.strategy.range().1)
                && self.has_memory(usage, self.expected_memory(entry))
    }

    fn same_lane<'s>(
        &'s self,
        seats: &'s Seats,
        entry: &Entry,
    ) -> impl Iterator<Item = (usize, &'s Entry)> + use<'s> {
        let (has_lanes, is_push) = (self.rules.by_cost.is_some(), entry.is_push());
        seats.queue(self.pool).filter(move |(_, other)| !has_lanes || other.is_push() == is_push)
    }

    /// Gives `entry` its turn, and a seat in the queue.
    pub fn enqueue(&self, turns: &Turns, seats: &mut Seats, entry: Entry) -> usize {
        let cost = self
            .remembered(&entry)
            .map_or(0, |cost| u64::from(cost.cpu_ms))
            .max(SMALL_CPU.as_millis() as u64);
        let serving = turns.serving[entry.class.priority as usize];
        let peers = || {
            self.same_lane(seats, &entry).filter(|(_, other)| other.class.priority == entry.class.priority)
        };
        let own = || peers().filter(|(_, other)| other.client == entry.client);
        let by_client = own().map(|(_, other)| other.turn).fold(serving, u64::max) + cost;
        let by_repo = entry.repo.map_or(0, |repo| {
            let (rounds, mut counts) = (own().count() as u32 + 1, Counts::default());
            let on_repo = peers().filter(|(_, other)| other.repo == Some(repo));
            let ahead = on_repo.filter(|(_, other)| counts.add(other.client) <= rounds).count() as u64;
            serving + ahead * cost + 1
        });
        seats.add(Entry { turn: by_client.max(by_repo), ..entry })
    }

    /// Grants every ticket that can be granted now, and returns the seats that got one.
    pub fn grant(&self, turns: &mut Turns, seats: &mut Seats) -> Vec<usize> {
        let mut usage = self.usage(seats);
        let mut granted = Vec::new();
        while let Some((seat, grant)) = self.next(turns, seats, &usage) {
            let is_costly = self.is_costly(&seats[seat]);
            seats.update(seat, |entry| {
                (entry.state, entry.since) = (State::Granted, self.now);
                entry.flags.set(Flags::SMALL, grant == Grant::Small);
                entry.flags.set(Flags::COSTLY, is_costly);
            });
            let entry = &seats[seat];
            usage.add(entry, self.lane(entry), self.expected_memory(entry));
            granted.push(seat);
        }
        for &seat in &granted {
            if self.rules.by_cost.is_some() && seats[seat].is(Flags::COSTLY) {
                let niceness = niceness::at_grant(seats, &seats[seat]);
                seats.update(seat, |entry| entry.niceness = niceness);
            }
        }
        granted
    }

    /// Picks the first waiter for whom there is room, unless a lower priority is owed its share.
    fn next(&self, turns: &mut Turns, seats: &Seats, usage: &Usage) -> Option<(usize, Grant)> {
        let mut firsts: [Option<(usize, Grant)>; Priority::COUNT] = Default::default();
        for (seat, entry) in seats.queue(self.pool).filter(|(_, entry)| entry.state == State::Waiting) {
            let first = &mut firsts[entry.class.priority as usize];
            if first.is_none_or(|(first, _)| (entry.turn, entry.id) < (seats[first].turn, seats[first].id))
                && let Ok(grant) = self.room_for(usage, entry)
            {
                *first = Some((seat, grant));
            }
        }
        let mut ready = (0..Priority::COUNT).filter(|&level| firsts[level].is_some());
        let level = ready.clone().rfind(|&level| turns.passes[level] >= MOST_PASSES).or(ready.next_back())?;
        let (seat, grant) = firsts[level]?;
        if grant == Grant::WithinLimit {
            (turns.serving[level], turns.passes[level]) = (turns.serving[level].max(seats[seat].turn), 0);
            (0..level).filter(|&lower| firsts[lower].is_some()).for_each(|lower| turns.passes[lower] += 1);
        }
        Some((seat, grant))
    }

    /// If `newcomer` has made its lane's queue too long, the seat that must go: of the lowest priority, the youngest of
    /// those whose client and repository have most waiters between them. So a flood gets only the flooder refused.
    pub fn overflow(&self, seats: &Seats, newcomer: usize) -> Option<usize> {
        let arrival = Some(&seats[newcomer]).filter(|entry| entry.is_queued())?;
        let (lane, most) = (|| self.same_lane(seats, arrival), self.rules.queue_max);
        let is_full = seats.queued(self.pool) > most && lane().count() > most as usize;
        if !is_full && !self.is_short_of_workers(seats, arrival) {
            return None;
        }
        let queue = || lane().filter(|(_, entry)| is_full || entry.is_cgi);
        let (mut by_client, mut by_repo) = (Counts::default(), Counts::default());
        for (_, entry) in queue() {
            by_client.add(entry.client);
            entry.repo.map(|repo| by_repo.add(repo));
        }
        let crowd =
            |entry: &Entry| by_client.of(entry.client) + entry.repo.map_or(1, |repo| by_repo.of(repo));
        queue()
            .max_by_key(|(_, entry)| (std::cmp::Reverse(entry.class.priority), crowd(entry), entry.id))
            .map(|(seat, _)| seat)
    }

    /// Fetches may occupy three quarters of a web server's workers, and pushes an eighth. The rest are for small work.
    fn is_short_of_workers(&self, seats: &Seats, arrival: &Entry) -> bool {
        let Some(workers) = self.rules.http_workers.filter(|_| arrival.is_cgi) else { return false };
        let is_alike = |entry: &Entry| {
            entry.is_cgi
                && entry.pool == self.pool
                && !entry.is_dismissed()
                && self.lane(entry) == self.lane(arrival)
        };
        seats.iter().filter(|(_, entry)| is_alike(entry)).count() as u32
            > workers / 8 * [6, 1][self.lane(arrival)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::operation::Stage;
    use crate::policy::size::RoughSize;

    fn place(seats: &Seats, seat: usize) -> usize {
        seats.queue(Pool::Hosting).filter(|(_, entry)| entry.order() <= seats[seat].order()).count()
    }

    const BY_COST: ByCost = ByCost {
        budget: Some(SMALL_CPU),
        costly_max: None,
        small_max: 0,
        small_max_of_a_kind: 0,
        max_is_memory: true,
    };

    fn scheduler(rules: &Rules) -> Scheduler<'_> {
        let (load, costs) = Zeroable::zeroed();
        Scheduler {
            pool: Pool::Hosting,
            rules,
            limit: rules.strategy.range().1,
            paused: false,
            is_sealed: false,
            awaits_jobs: false,
            load,
            costs,
            now: Moment(1),
        }
    }

    /// A queue of requests, each from a client for a repository, whose number is also its cost's key.
    fn queue(scheduler: &Scheduler, requests: impl IntoIterator<Item = (u32, u32)>) -> Seats {
        let mut seats = Seats::default();
        for (id, (client, repo)) in (1..).zip(requests) {
            let entry = Entry::new(id, Pool::Hosting, State::Waiting, scheduler.now);
            let entry = Entry {
                client,
                repo: repo.try_into().ok(),
                cost_key: repo,
                stage: Stage::BuildPack,
                ..entry
            };
            scheduler.enqueue(&Turns::zeroed(), &mut seats, entry);
        }
        seats
    }

    #[test]
    fn a_newcomer_passes_a_flood_of_one_client_or_on_one_repository() {
        let rules = Rules::fixed(1);
        let scheduler = scheduler(&rules);
        let floods: [fn(u32) -> (u32, u32); 3] = [|n| (n, 1), |n| (1, n), |_| (1, 1)];
        for (flood, newcomer) in floods.into_iter().zip([(99, 99), (99, 99), (99, 1)]) {
            let seats = queue(&scheduler, (1..=72).map(flood).chain([newcomer]));
            assert_eq!(place(&seats, 72), 2);
        }
    }

    #[test]
    fn clients_get_equal_shares_of_cpu_and_not_of_requests() {
        let rules = Rules { by_cost: Some(BY_COST), ..Rules::fixed(1) };
        let mut scheduler = scheduler(&rules);
        scheduler.costs.remember(1, 2000, 0, scheduler.now);
        scheduler.costs.remember(2, 200, 0, scheduler.now);
        let seats = queue(&scheduler, [(1, 1); 3].into_iter().chain([(2, 2); 40]));
        assert_eq!([0, 1, 2].map(|seat| place(&seats, seat)), [10, 21, 32]);
    }

    #[test]
    fn memory_admits_as_many_as_fit_by_what_their_kind_really_takes() {
        let rules = Rules { by_cost: Some(BY_COST), memory_per_ticket: Some(256 << 20), ..Rules::fixed(20) };
        let granted = |seen_mib: Option<u64>| {
            let mut scheduler = scheduler(&rules);
            scheduler.load.update(scheduler.now, 2.0, None, Some(600 << 20), &Seats::default());
            if let Some(mib) = seen_mib {
                scheduler.costs.remember(1, 2000, mib << 20, scheduler.now);
                scheduler.costs.settle(1);
            }
            scheduler.grant(&mut Turns::zeroed(), &mut queue(&scheduler, [(1, 1); 20])).len()
        };
        assert_eq!([None, Some(40), Some(900)].map(granted), [2, 10, 1]);
    }

    #[test]
    fn memory_is_kept_for_what_a_holder_has_yet_to_grow_however_long_that_takes() {
        let rules = Rules { by_cost: Some(BY_COST), memory_per_ticket: Some(256 << 20), ..Rules::fixed(20) };
        let granted = |used_mib: u64| {
            let mut scheduler = scheduler(&rules);
            let mut seats = queue(&scheduler, [(1, 1); 20]);
            seats.update(0, |entry| {
                (entry.state, entry.memory) = (State::Running, RoughSize::of(used_mib << 20))
            });
            scheduler.now = Moment(600_000_000);
            scheduler.load.update(scheduler.now, 2.0, None, Some(400 << 20), &seats);
            scheduler.grant(&mut Turns::zeroed(), &mut seats).len()
        };
        assert_eq!([10, 200, 900].map(granted), [0, 1, 1]);
    }
}
