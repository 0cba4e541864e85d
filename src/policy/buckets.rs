//! Whether there is room. Every cap is a bucket, and the first of a waiter's buckets that is full is its reason to wait.

use std::collections::BTreeMap;

use strum::{FromRepr, IntoStaticStr};

use super::class::Priority;
use super::entry::{Entry, Flags, WHOLE};
use super::level::{Cost, Level, SMALL_MEMORY, SMALL_MS};
use super::operation::{Kind, Stage};
use super::pool::Pool;
use super::rules::{ByUse, Rules};
use super::seats::Seats;
use super::table::Shared;
use crate::sys::clock::Moment;

/// Each transaction reads every entry, so even idle holders are capped. The cap is for each client, so that
/// only the client who has them waits.
const MOST_IDLE: u32 = 4096;

/// The names are those that `status` and `top` show. The numbers are stored in the labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, FromRepr)]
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
    /// Another process is building the pack or the seed that the waiter wants.
    Pack,
}

/// Pushes are counted apart from all else, so that neither can use up the other's share.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Pushes,
    Others,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Bucket {
    // In each of these, a holder counts for the CPU that it wants.
    All,
    Heavy,
    Lane(Lane),
    HeavyInLane(Lane),
    Level(Level),
    Ahead(Level, Priority),
    ClientInLevel(u32, Level),
    // In each of these, a holder counts as one.
    Client(Lane, u32),
    Repo(Lane, u32),
    Class(Lane, u32),
    IdleOfClient(u32),
    /// Holders that have much memory, or are about to.
    Large,
    /// The other holders that are not idle.
    Lean(Level),
}

/// How full the buckets of one pool are.
pub struct Buckets<'a> {
    pool: Pool,
    rules: &'a Rules,
    now: Moment,
    /// In hundredths of a ticket.
    used: BTreeMap<Bucket, u32>,
    /// What is left once the holders of all pools have shown their CPU use, and grown.
    spare_cpus: f64,
    spare_bytes: u64,
    has_a_push: bool,
}

impl<'a> Buckets<'a> {
    pub fn new(pool: Pool, rules: &'a Rules, shared: &Shared, seats: &Seats, now: Moment) -> Self {
        let mut buckets = Self {
            pool,
            rules,
            now,
            used: BTreeMap::new(),
            spare_cpus: rules.by_use.map_or(f64::INFINITY, |terms| shared.load.spare_cpus(terms.cpu_target)),
            spare_bytes: shared.load.available(),
            has_a_push: seats.holders().any(|(_, holder)| holder.kind == Kind::Push),
        };
        for holder in seats.counted() {
            buckets.add(shared, holder);
        }
        buckets
    }

    pub fn lane(&self, entry: &Entry) -> Lane {
        if self.rules.by_use.is_some() && entry.is_push() { Lane::Pushes } else { Lane::Others }
    }

    pub fn cost<'s>(&self, shared: &'s Shared, entry: &Entry) -> Option<&'s Cost> {
        let is_judged = !entry.is(Flags::UNPREDICTABLE) || entry.own_size_ms() >= SMALL_MS;
        if is_judged { shared.costs.get(entry.cost_key, self.now) } else { None }
    }

    /// The CPU time that it is expected to need. Where every ticket counts alike, so does every size.
    pub fn size_ms(&self, shared: &Shared, entry: &Entry) -> u32 {
        if self.rules.by_use.is_none() {
            return if self.pool >= Pool::Hosting { SMALL_MS } else { 0 };
        }
        self.cost(shared, entry).map_or(0, |cost| cost.cpu_ms).max(entry.own_size_ms())
    }

    pub fn level(&self, shared: &Shared, entry: &Entry) -> Level {
        Level::of(self.size_ms(shared, entry))
    }

    fn expected_memory(&self, shared: &Shared, entry: &Entry, level: Level) -> u64 {
        match self.rules.memory_per_ticket {
            None => 0,
            Some(_) if !level.is_heavy() || entry.is(Flags::LEAN) => SMALL_MEMORY,
            Some(estimate) => self.cost(shared, entry).map_or(estimate, |cost| cost.memory(estimate)),
        }
    }

    /// Whether it is expected to need much memory.
    pub fn is_large(&self, shared: &Shared, entry: &Entry) -> bool {
        self.expected_memory(shared, entry, self.level(shared, entry)) > SMALL_MEMORY
    }

    pub fn add(&mut self, shared: &Shared, holder: &Entry) {
        let level = self.level(shared, holder);
        let is_idle = holder.is_idle();
        let expected = if is_idle { 0 } else { self.expected_memory(shared, holder, level) };
        self.spare_bytes = self.spare_bytes.saturating_sub(expected.saturating_sub(holder.memory()));
        if !is_idle {
            self.spare_cpus -= shared.load.unseen(holder) * f64::from(holder.demand) / f64::from(WHOLE);
        }
        if holder.pool != self.pool {
            return;
        }
        let lane = self.lane(holder);
        let demand = u32::from(holder.demand);
        let one = u32::from(WHOLE);
        let is_heavy = level.is_heavy();
        let is_large = expected.max(holder.memory()) > SMALL_MEMORY;
        let is_capped = !holder.is_dormant();
        let shares = [
            (Bucket::All, demand, true),
            (Bucket::Heavy, demand, is_heavy),
            (Bucket::Lane(lane), demand, true),
            (Bucket::HeavyInLane(lane), demand, is_heavy),
            (Bucket::Level(level), demand, !holder.is(Flags::AHEAD)),
            (Bucket::Ahead(level, holder.class.priority), demand, holder.is(Flags::AHEAD)),
            (Bucket::ClientInLevel(holder.client, level), demand, true),
            (Bucket::Client(lane, holder.client), one, is_capped),
            (Bucket::Repo(lane, holder.repo.map_or(0, u32::from)), one, is_capped),
            (Bucket::Class(lane, holder.class.key), one, is_capped),
            (Bucket::IdleOfClient(holder.client), one, is_idle),
            (Bucket::Large, one, is_large),
            (Bucket::Lean(level), one, !is_large && !is_idle),
        ];
        for (bucket, share, applies) in shares {
            if applies && share > 0 {
                *self.used.entry(bucket).or_default() += share;
            }
        }
    }

    /// To the nearest ticket.
    fn count(&self, bucket: Bucket) -> u32 {
        self.used.get(&bucket).map_or(0, |&used| (used + u32::from(WHOLE) / 2) / u32::from(WHOLE))
    }

    fn is_full(&self, bucket: Bucket, room: Option<u32>) -> bool {
        room.is_some_and(|room| self.count(bucket) >= room)
    }

    /// The tickets that count against the limit.
    pub fn in_use(&self) -> u32 {
        self.count(if self.rules.by_use.is_some() { Bucket::Heavy } else { Bucket::All })
    }

    /// Whether its holders want as many CPUs as one level may have, or would leave no memory if all proved large.
    pub fn is_contended(&self) -> bool {
        let busy = u64::from(self.count(Bucket::All));
        self.is_full(Bucket::All, self.rules.by_use.map(|terms| terms.level_room))
            || busy > 0
                && self.rules.memory_per_ticket.is_some_and(|each| self.spare_bytes / (busy + 1) < each)
    }

    /// Whether the CPUs are full, and `level` has over twice its room. Work that was let in asleep can wake up all at once.
    pub fn is_crowded(&self, level: Level) -> bool {
        let is_past = |terms: ByUse| self.count(Bucket::Level(level)) > terms.level_room.saturating_mul(2);
        self.spare_cpus <= 0.0 && self.rules.by_use.is_some_and(is_past)
    }

    /// Whether the client of `entry` has nothing running at its level, in a pool that has extra room for newcomers.
    pub fn is_newcomer(&self, shared: &Shared, entry: &Entry) -> bool {
        self.rules.by_use.is_some()
            && self.count(Bucket::ClientInLevel(entry.client, self.level(shared, entry))) == 0
    }

    /// `None` if `entry` can be granted a ticket now.
    pub fn obstacle(&self, shared: &Shared, entry: &Entry) -> Option<WaitReason> {
        if entry.stage == Stage::Follow {
            return Some(WaitReason::Pack);
        }
        if shared.pause.remaining(self.now).is_some() && !self.passes_a_pause(shared, entry) {
            return Some(WaitReason::Pause);
        }
        if entry.is(Flags::EXEMPT) {
            return None;
        }
        let lane = self.lane(entry);
        let limit = shared.pools[self.pool].controller.limit();
        let is_heavy_pool = self.pool >= Pool::Hosting;
        let class_cap = |max: u16| (max > 0 && is_heavy_pool).then_some(u32::from(max));
        let caps = [
            (WaitReason::ClientCap, Bucket::Client(lane, entry.client), self.rules.per_client),
            (
                WaitReason::RepoCap,
                Bucket::Repo(lane, entry.repo.map_or(0, u32::from)),
                entry.repo.and(self.rules.per_repo),
            ),
            (WaitReason::ClientCap, Bucket::Client(lane, entry.client), class_cap(entry.class.client_max)),
            (WaitReason::ClassCap, Bucket::Class(lane, entry.class.key), class_cap(entry.class.max)),
            match self.rules.by_use {
                Some(_) => (WaitReason::Limit, Bucket::IdleOfClient(entry.client), Some(MOST_IDLE)),
                None => (WaitReason::Limit, Bucket::All, Some(limit)),
            },
        ];
        if let Some((reason, ..)) = caps.into_iter().find(|&(_, bucket, room)| self.is_full(bucket, room)) {
            return Some(reason);
        }
        let level = self.level(shared, entry);
        let for_cpu = self.rules.by_use.and_then(|terms| self.lack_of_cpu(&terms, limit, entry, level));
        for_cpu.or_else(|| self.lack_of_memory(shared, entry))
    }

    /// A push's hook may read from this server over a new connection, which looks like any stranger's. So reads
    /// pass while a push runs.
    fn passes_a_pause(&self, shared: &Shared, entry: &Entry) -> bool {
        if entry.is(Flags::CONTINUES) {
            true
        } else if entry.is(Flags::WRITES) {
            entry.is(Flags::EXEMPT) && shared.pause.is_sealed == 0
        } else {
            entry.is(Flags::EXEMPT) || self.has_a_push || shared.pause.lets_reads_in != 0
        }
    }

    fn lack_of_cpu(&self, terms: &ByUse, limit: u32, entry: &Entry, level: Level) -> Option<WaitReason> {
        let lane = self.lane(entry);
        let is_ahead = entry.is(Flags::AHEAD);
        let lowest_room = terms.lowest_room.unwrap_or(limit);
        let own_bucket =
            if is_ahead { Bucket::Ahead(level, entry.class.priority) } else { Bucket::Level(level) };
        let reserve = if is_ahead { entry.class.priority as u32 } else { 0 };
        if level.is_heavy() && self.count(Bucket::HeavyInLane(lane)) == 0 {
            return None;
        }
        let is_over_the_maximum = if level.is_heavy() {
            self.count(Bucket::Heavy) >= terms.heavy_room.saturating_add(reserve)
        } else {
            // A push that proves heavy cannot be sent back to the queue, so small work must not pile up without end.
            !is_ahead && self.count(Bucket::Lane(lane)) >= terms.heavy_room.saturating_add(lowest_room)
        };
        let room = if level == Level::LOWEST { lowest_room } else { terms.level_room.min(limit) };
        if is_over_the_maximum {
            Some(WaitReason::Limit)
        } else if self.count(own_bucket) < room {
            None
        } else if self.count(Bucket::All) >= limit {
            Some(WaitReason::Limit)
        } else {
            (self.spare_cpus <= 0.0).then_some(WaitReason::Cpu)
        }
    }

    /// One large operation can always run, and a lean one of each level. Otherwise a server that is short of memory would
    /// serve nobody.
    pub fn lack_of_memory(&self, shared: &Shared, entry: &Entry) -> Option<WaitReason> {
        let level = self.level(shared, entry);
        let expected = self.expected_memory(shared, entry, level);
        let alike = self.count(if expected > SMALL_MEMORY { Bucket::Large } else { Bucket::Lean(level) });
        (alike > 0 && self.spare_bytes < expected.saturating_sub(entry.memory()))
            .then_some(WaitReason::Memory)
    }
}
