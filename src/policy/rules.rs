//! What the operator has asked of one pool.

use std::time::Duration;

use super::cost::MEASURE_EVERY;
use super::limit::{adaptive, aimd};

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

/// The terms of admission by cost. Under them pushes also have a lane of their own, and idle holders make way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ByCost {
    /// The CPU time of small work; `None` in a pool whose work is never costly.
    pub budget: Option<Duration>,
    /// The most costly holders that may be busy at once, in a pool whose limit is meant for light work.
    pub costly_max: Option<u32>,
    /// The most small holders that may be busy above the limit: in each lane, and of one kind of request.
    pub small_max: u32,
    pub small_max_of_a_kind: u32,
    /// Whether memory has set the maximum, which then holds even against a client who has every ticket.
    pub max_is_memory: bool,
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
    pub by_cost: Option<ByCost>,
}

impl Rules {
    pub const INTERVAL: Duration = Duration::from_secs(5);
    pub const TIMEOUT: Duration = Duration::from_secs(300);
    pub const QUEUE_MAX: u32 = 1024;

    /// How often holders are looked at; `None` if nothing depends on it.
    pub fn check_holders_every(&self) -> Option<Duration> {
        let for_stalls = self
            .stall
            .after
            .into_iter()
            .chain(self.stall.kill_after)
            .map(|time| (time / 4).min(Duration::from_secs(1)));
        for_stalls.chain(self.by_cost.map(|_| MEASURE_EVERY)).min()
    }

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
            by_cost: None,
        }
    }
}
