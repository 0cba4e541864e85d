//! Each pool's rules on this machine, after every fallback.

use bytemuck::{Pod, Zeroable};

use super::document::Fault;
use super::general::Mode;
use crate::host::Reading;
use crate::policy::operation::Charging;
use crate::policy::pool::{PerPool, Pool};
use crate::policy::rules::{Policy, Rules, Strategy};

/// The facts about a machine that limits are worked out from.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Machine {
    pub cpus: f64,
    /// In bytes; 0 if unknown.
    pub memory: u64,
    /// How many Elasticsearch and OpenSearch processes run here.
    pub search_engines: u64,
}

impl Machine {
    pub fn of(reading: &Reading, search_engines: u64) -> Self {
        Self { cpus: reading.cpus, memory: reading.memory_total.unwrap_or(0), search_engines }
    }
}

/// Why a pool has the strategy that it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    Default,
    Explicit,
    BareKey,
    InvalidAdaptive,
    InvalidAimd,
    SmallMemory,
    MaxConcurrency,
    InvalidRange,
}

impl Basis {
    /// A stable name, and a sentence.
    pub fn describe(self) -> (&'static str, &'static str) {
        match self {
            Self::Default => ("default", "the default strategy"),
            Self::Explicit => ("explicit", "the strategy is set explicitly"),
            Self::BareKey => ("bare_key", "the deprecated bare key sets a fixed limit"),
            Self::InvalidAdaptive => ("invalid_adaptive", "the adaptive configuration is invalid"),
            Self::InvalidAimd => ("invalid_aimd", "the aimd configuration is invalid"),
            Self::SmallMemory => ("small_memory", "memory is too small for the whole adaptive range"),
            Self::MaxConcurrency => ("max_concurrency", "max_concurrency sets the limit"),
            Self::InvalidRange => {
                ("invalid_range", "the adaptive range is invalid, so max_concurrency applies")
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct PoolPlan {
    pub rules: Rules,
    pub basis: Basis,
    /// The most tickets that memory allows, where that is under the configured maximum.
    pub memory_ceiling: Option<u32>,
}

impl PoolPlan {
    /// The reason for the limit while no round has ended.
    pub fn starting_reason(&self) -> &'static str {
        match self.rules.strategy {
            Strategy::Fixed(_) => self.basis.describe().1,
            Strategy::Adaptive(_) => "starting at the minimum",
            Strategy::Aimd(_) => "starting at the initial limit",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub(super) pools: PerPool<Option<PoolPlan>>,
    pub policy: Policy,
    pub charging: Charging,
    pub mode: Mode,
    /// What `cpu` stands for.
    pub cpus: f64,
    pub faults: Vec<Fault>,
}

impl Plan {
    /// `None` if the pool is off.
    pub fn pool(&self, pool: Pool) -> Option<&PoolPlan> {
        self.pools[pool].as_ref()
    }

    pub fn pools(&self) -> impl Iterator<Item = (Pool, &PoolPlan)> {
        Pool::all().filter_map(|pool| Some((pool, self.pool(pool)?)))
    }
}
