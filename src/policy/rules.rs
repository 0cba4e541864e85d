//! What the operator has asked of one pool.

use std::time::Duration;

use super::limit::{adaptive, aimd};
use super::pool::{PerPool, Pool};

pub const UNLIMITED: u32 = u32::MAX;

/// A limit as it is reported: 0 stands for none, as it does in Gitaly's configuration.
pub fn reported(limit: u32) -> u32 {
    if limit == UNLIMITED { 0 } else { limit }
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Strategy {
    Fixed(u32),
    Adaptive(adaptive::Settings),
    Aimd(aimd::Settings),
}

impl Strategy {
    pub fn name(&self) -> &'static str {
        self.into()
    }

    /// The least and the most that the limit can be.
    pub fn range(&self) -> (u32, u32) {
        match *self {
            Self::Fixed(limit) => (limit, limit),
            Self::Adaptive(settings) => (settings.min, settings.max),
            Self::Aimd(settings) => (settings.min, settings.max),
        }
    }

    /// The adaptive settings, if tickets above the minimum depend on the load of the moment.
    pub fn with_headroom(&self) -> Option<&adaptive::Settings> {
        match self {
            Self::Adaptive(settings) if settings.headroom => Some(settings),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stall {
    pub after: Option<Duration>,
    pub kill_after: Option<Duration>,
    /// The most holders that may be set aside at once.
    pub max: u32,
}

/// The terms on which work is admitted by its use and its size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ByUse {
    /// The CPUs that each level may want, however busy the machine is.
    pub level_room: u32,
    /// The room for small work that cannot be held, beyond `heavy_room`; `None` is the pool's limit.
    pub unchecked_room: Option<u32>,
    /// The most that all heavy work may want.
    pub heavy_room: u32,
    /// The share of the CPUs that the machine is steered to.
    pub cpu_target: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub strategy: Strategy,
    pub interval: Duration,
    /// `Duration::MAX` waits for ever.
    pub timeout: Duration,
    pub queue_max: u32,
    /// The web server's workers, in a pool whose waiters could occupy them all.
    pub http_workers: Option<u32>,
    pub per_client: Option<u32>,
    pub per_repo: Option<u32>,
    /// The bytes that must be free for one more ticket, unless its cost is known; `None` if memory does not hold work back.
    pub memory_per_ticket: Option<u64>,
    pub stall: Stall,
    /// `None` if every ticket counts alike, as in Bitbucket and Gitaly.
    pub by_use: Option<ByUse>,
}

impl Rules {
    pub const INTERVAL: Duration = Duration::from_secs(5);
    pub const TIMEOUT: Duration = Duration::from_secs(300);
    pub const QUEUE_MAX: u32 = 1024;

    /// A limit and a queue, and nothing else.
    pub fn fixed(limit: u32) -> Self {
        Self {
            strategy: Strategy::Fixed(limit),
            interval: Self::INTERVAL,
            timeout: Self::TIMEOUT,
            queue_max: Self::QUEUE_MAX,
            http_workers: None,
            per_client: None,
            per_repo: None,
            memory_per_ticket: None,
            stall: Stall::default(),
            by_use: None,
        }
    }
}

/// The rules of every pool that is on.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub pools: PerPool<Option<Rules>>,
    /// If false, every decision is made and counted, and none is acted on.
    pub is_enforcing: bool,
}

impl Policy {
    pub fn rules(&self, pool: Pool) -> Option<&Rules> {
        self.pools[pool].as_ref()
    }

    /// How long a waiter in `pool` may wait in all. A pause lasts as long for every pool, so whoever has met one gets at
    /// least the time-out of `hosting`.
    pub fn timeout(&self, pool: Pool, has_met_a_pause: bool) -> Duration {
        let of = |pool: Pool| self.rules(pool).map_or(Duration::ZERO, |rules| rules.timeout);
        if has_met_a_pause { of(pool).max(of(Pool::Hosting)) } else { of(pool) }
    }
}
