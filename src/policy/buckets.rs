//! Whether there is room. Every cap is a bucket, and the first of a waiter's buckets that is full is its reason to wait.

use std::collections::HashMap;

use foldhash::fast::FixedState;
use strum::{FromRepr, IntoStaticStr};

use super::entry::{Entry, Flags, WHOLE};
use super::level::{Cost, Level, SMALL_MS};
use super::memory::{Memory, Size};
use super::operation::{Kind, Stage};
use super::pool::Pool;
use super::rules::{ByUse, Rules};
use super::seats::Seats;
use super::table::Shared;
use crate::sys::clock::Moment;

/// Even idle holders take processes and seats. The cap is for each client, so that only the client who has them waits.
const MOST_IDLE: u32 = 4096;

/// The CPU time of the least that git is asked for.
const LEAST_MS: u32 = 3;
/// A delay that a person does not notice.
const UNNOTICED_MS: u32 = 250;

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
    /// Its client's budget is nearly used up, and other work that draws on it is under way.
    Budget,
}

/// Pushes are counted apart from all else, so that neither can use up the other's share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Lane {
    Pushes,
    Others,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Bucket {
    // In each of these, a holder counts for the CPU that it wants.
    All,
    Heavy,
    HeavyInLane(Lane),
    /// Pushes that are [young](Entry::is_young).
    YoungPushes,
    /// All other work of any pool, but for the listings that lead to pushes.
    BesidePushes,
    /// Work that cannot be held, and the steps that stand in for it until they first ask again.
    Unchecked(Lane),
    Level(Level),
    Ahead(Level, u8),
    ClientInLevel(u32, Level),
    // In each of these, a holder counts as one, and so does held work.
    Client(Lane, u32),
    Repo(Lane, u32),
    Class(Lane, u32),
    Payer(u32),
    IdleOfClient(u32),
}

/// How full the buckets of one pool are.
pub struct Buckets<'a> {
    pool: Pool,
    rules: &'a Rules,
    now: Moment,
    /// In hundredths of a ticket.
    used: HashMap<Bucket, u32, FixedState>,
    /// What is left once the holders of all pools have shown their CPU use, and grown.
    spare_cpus: f64,
    /// `None` if memory holds nothing back.
    memory: Option<Memory>,
    has_a_push: bool,
    has_class_caps: bool,
}

impl<'a> Buckets<'a> {
    pub fn new(pool: Pool, rules: &'a Rules, shared: &Shared, seats: &Seats, now: Moment) -> Self {
        let mut buckets = Self {
            pool,
            rules,
            now,
            used: HashMap::with_capacity_and_hasher(4 * seats.holders().count(), FixedState::default()),
            spare_cpus: rules.by_use.map_or(f64::INFINITY, |terms| shared.load.spare_cpus(terms.cpu_target)),
            memory: rules.memory_per_ticket.map(|estimate| Memory::new(pool, estimate, shared, seats, now)),
            has_class_caps: seats.iter().any(|(_, entry)| entry.class.max > 0 || entry.class.client_max > 0),
            has_a_push: seats.holders().any(|(_, holder)| holder.kind == Kind::Push),
        };
        if let Some(backlog) = seats.backlog() {
            let idle = backlog.idle_of_that_client * u32::from(WHOLE);
            buckets.used.insert(Bucket::IdleOfClient(backlog.idlest_client), idle);
        }
        for holder in seats.counted() {
            buckets.add(shared, holder);
        }
        for held in seats.held().filter(|held| held.pool == pool) {
            buckets.count_under_caps(held);
        }
        buckets
    }

    pub fn lane(&self, entry: &Entry) -> Lane {
        if self.rules.by_use.is_some() && entry.is_push() { Lane::Pushes } else { Lane::Others }
    }

    pub fn cost<'s>(&self, shared: &'s Shared, entry: &Entry) -> Option<&'s Cost> {
        shared.costs.get(entry.cost_key, self.now)
    }

    /// The CPU time that it is expected to need. Where every ticket counts alike, so does every size.
    pub fn size_ms(&self, shared: &Shared, entry: &Entry) -> u32 {
        if self.rules.by_use.is_none() {
            return if self.pool >= Pool::Hosting { SMALL_MS } else { 0 };
        }
        let is_turning_large = self.memory.as_ref().is_some_and(|memory| memory.is_turning_large(entry));
        let least_ms = if is_turning_large { SMALL_MS } else { 0 };
        self.cost(shared, entry).map_or(0, |cost| cost.cpu_ms).max(entry.own_size_ms()).max(least_ms)
    }

    pub fn level(&self, shared: &Shared, entry: &Entry) -> Level {
        Level::of(self.size_ms(shared, entry))
    }

    /// How much memory it is expected to need.
    pub fn need(&self, shared: &Shared, entry: &Entry) -> Size {
        let need = |memory: &Memory| memory.need(entry, self.level(shared, entry), self.cost(shared, entry));
        Size::of(self.memory.as_ref().map_or(0, need))
    }

    pub fn is_large(&self, shared: &Shared, entry: &Entry) -> bool {
        self.need(shared, entry) == Size::Large
    }

    /// `None` unless small work may have to wait for it.
    pub fn scarce_memory(&self) -> Option<&Memory> {
        self.memory.as_ref().filter(|memory| !memory.is_plenty())
    }

    /// The memory that it may have if it goes on now; `None` if it must wait for memory.
    pub fn allowance(&self, shared: &Shared, entry: &Entry) -> Option<u64> {
        let Some(memory) = &self.memory else { return Some(u64::MAX) };
        memory.allowance(
            entry,
            self.level(shared, entry),
            self.cost(shared, entry),
            self.is_due(shared, entry),
        )
    }

    /// Counts a waiter that has just been granted a ticket.
    pub fn admit(&mut self, shared: &Shared, entry: &Entry) {
        self.count_use(shared, entry);
        if !entry.has_begun() {
            self.count_under_caps(entry);
        }
    }

    fn add(&mut self, shared: &Shared, holder: &Entry) {
        self.count_use(shared, holder);
        if holder.pool == self.pool && !holder.is_dormant() {
            self.count_under_caps(holder);
        }
    }

    fn count_under_caps(&mut self, entry: &Entry) {
        let lane = self.lane(entry);
        let repo = entry.repo.map_or(0, u32::from);
        let caps = [
            (Bucket::Client(lane, entry.client), self.rules.per_client.is_some() || self.has_class_caps),
            (Bucket::Repo(lane, repo), self.rules.per_repo.is_some()),
            (Bucket::Class(lane, entry.class.key), self.has_class_caps),
            (Bucket::Payer(entry.payer), entry.payer != 0),
        ];
        for (bucket, _) in caps.into_iter().filter(|&(_, is_capped)| is_capped) {
            *self.used.entry(bucket).or_default() += u32::from(WHOLE);
        }
    }

    fn count_use(&mut self, shared: &Shared, holder: &Entry) {
        let (level, cost) = (self.level(shared, holder), self.cost(shared, holder));
        if let Some(memory) = &mut self.memory {
            memory.add(holder, level, cost);
        }
        if !holder.is_idle() {
            self.spare_cpus -= shared.load.unseen(holder) * f64::from(holder.demand) / f64::from(WHOLE);
        }
        if holder.kind != Kind::PushListing {
            let is_young = holder.kind == Kind::Push && holder.is_young();
            let bucket = if is_young { Bucket::YoungPushes } else { Bucket::BesidePushes };
            *self.used.entry(bucket).or_default() += u32::from(holder.demand);
        }
        if holder.pool != self.pool {
            return;
        }
        let lane = self.lane(holder);
        let demand = u32::from(holder.demand);
        let (is_ahead, is_holdable) = (holder.is(Flags::AHEAD), holder.is(Flags::HOLDABLE));
        let shares = [
            (Bucket::All, demand, true),
            (Bucket::Heavy, demand, level.is_heavy()),
            (Bucket::HeavyInLane(lane), demand, level.is_heavy()),
            (
                Bucket::Unchecked(lane),
                demand,
                !is_holdable || holder.stage == Stage::Step && level == Level::LOWEST,
            ),
            (Bucket::Level(level), demand, !is_ahead),
            (Bucket::Ahead(level, holder.class.priority as u8), demand, is_ahead),
            (Bucket::ClientInLevel(holder.client, level), demand, true),
            (Bucket::IdleOfClient(holder.client), u32::from(WHOLE), holder.is_idle()),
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

    /// Whether `entry` is small work that runs beside enough heavy work to fill the CPUs.
    pub fn is_lent(&self, shared: &Shared, entry: &Entry) -> bool {
        self.pool == Pool::Hosting
            && !self.level(shared, entry).is_heavy()
            && self.is_full(Bucket::Heavy, self.rules.by_use.map(|terms| terms.level_room))
    }

    /// Whether the payer of `entry`, which has been granted a ticket, now has more than its ration.
    pub fn is_over_its_ration(&self, entry: &Entry) -> bool {
        self.count(Bucket::Payer(entry.payer)) > entry.ration.into()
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

    /// Whether it has waited for as long as plain git would have needed for what is known of its work. Held work has had its
    /// wait for the size at which it was last let in.
    fn is_due(&self, shared: &Shared, entry: &Entry) -> bool {
        let granted_ms = if entry.cpu_ms > 0 { entry.least_ms } else { 0 };
        let plain_ms =
            || self.size_ms(shared, entry).saturating_sub(granted_ms).saturating_mul(entry.slowdown.into());
        entry.slowdown > 0 && entry.is_queued() && entry.age_ms(self.now) >= plain_ms()
    }

    /// Whether it is a new push, beside `many` young ones. Even the smallest push needs about as much as those have left, so
    /// they can start in order of arrival, and other work need not share the CPUs with them all.
    fn is_behind(&self, many: u32, entry: &Entry) -> bool {
        (entry.kind, entry.stage) == (Kind::Push, Stage::Connect) && self.count(Bucket::YoungPushes) >= many
    }

    /// Whether it is due, and can still be served about as soon as by plain git.
    pub fn is_urgent(&self, shared: &Shared, entry: &Entry) -> bool {
        let plain_ms = || self.size_ms(shared, entry).max(LEAST_MS).saturating_mul(entry.slowdown.into());
        self.is_due(shared, entry)
            && (entry.age_ms(self.now).saturating_sub(UNNOTICED_MS) / 2 < plain_ms()
                || self.rules.by_use.is_some_and(|terms| self.is_behind(terms.level_room, entry)))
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
            (
                WaitReason::Budget,
                Bucket::Payer(entry.payer),
                (entry.payer != 0).then_some(entry.ration.into()),
            ),
            match self.rules.by_use {
                Some(_) => (WaitReason::Limit, Bucket::IdleOfClient(entry.client), Some(MOST_IDLE)),
                None => (WaitReason::Limit, Bucket::All, Some(limit)),
            },
        ];
        // Held work has kept its place under each cap.
        if !entry.has_begun()
            && let Some((reason, ..)) = caps.into_iter().find(|&(_, bucket, room)| self.is_full(bucket, room))
        {
            return Some(reason);
        }
        let level = self.level(shared, entry);
        let for_cpu = self
            .rules
            .by_use
            .and_then(|terms| self.lack_of_cpu(&terms, limit, entry, level, self.is_due(shared, entry)));
        for_cpu.or_else(|| self.allowance(shared, entry).is_none().then_some(WaitReason::Memory))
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

    fn lack_of_cpu(
        &self,
        terms: &ByUse,
        limit: u32,
        entry: &Entry,
        level: Level,
        is_due: bool,
    ) -> Option<WaitReason> {
        // Young pushes can always have two thirds of the CPUs.
        let room_for_pushes = few(terms).max(2 * self.count(Bucket::BesidePushes));
        if entry.is_idle() || level.is_heavy() && self.count(Bucket::HeavyInLane(self.lane(entry))) == 0 {
            None
        } else if self.is_at_the_maximum(terms, limit, entry, level) {
            Some(WaitReason::Limit)
        } else if is_due && !self.is_behind(room_for_pushes, entry)
            || self.level_has_room(terms, limit, entry, level)
        {
            None
        } else if self.count(Bucket::All) >= limit {
            Some(WaitReason::Limit)
        } else {
            (self.spare_cpus <= 0.0).then_some(WaitReason::Cpu)
        }
    }

    fn is_at_the_maximum(&self, terms: &ByUse, limit: u32, entry: &Entry, level: Level) -> bool {
        let is_ahead = entry.is(Flags::AHEAD);
        if level.is_heavy() {
            let reserve = if is_ahead { entry.class.priority as u32 } else { 0 };
            return self.count(Bucket::Heavy) >= terms.heavy_room.saturating_add(reserve);
        }
        // What cannot be held runs on however heavy it proves, so it must not pile up without end.
        let most = terms.heavy_room.saturating_add(terms.unchecked_room.unwrap_or(limit));
        !is_ahead && !entry.is(Flags::HOLDABLE) && self.count(Bucket::Unchecked(self.lane(entry))) >= most
    }

    fn level_has_room(&self, terms: &ByUse, limit: u32, entry: &Entry, level: Level) -> bool {
        let room = if level > Level::LOWEST {
            terms.level_room.min(limit)
        } else if self.pool == Pool::Hosting {
            few(terms)
        } else {
            few(terms).min(limit)
        };
        if entry.is(Flags::AHEAD) {
            self.count(Bucket::Ahead(level, entry.class.priority as u8)) < room.saturating_add(room / 2)
        } else {
            self.count(Bucket::Level(level)) < room
        }
    }
}

/// Of many that are alike, so many can tell the size of the rest.
fn few(terms: &ByUse) -> u32 {
    terms.level_room.saturating_mul(2).max(4)
}
