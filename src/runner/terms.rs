//! What a runner holds its child to.

use std::ffi::OsString;
use std::time::Duration;

use crate::config::Ceilings;

/// CPU time and anonymous memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Use {
    pub cpu: Duration,
    pub memory: u64,
}

/// What the work is held to.
#[derive(Clone, Default)]
pub struct Terms {
    /// What it may use before it must ask again; `None` if it never has to.
    pub allowance: Option<Use>,
    /// The most that it may grow without asking once it has slept; `None` if it keeps its allowance.
    pub growth_after_sleep: Option<u64>,
    pub ceilings: Ceilings,
    /// If this is false, a ceiling is only noted.
    pub is_enforcing: bool,
    /// The niceness for its size, and what the `nice` key adds.
    pub niceness: u8,
    pub added_niceness: u8,
    pub may_be_lowered: bool,
    /// Whether it is a program that may take locks, as git's own workers do not.
    pub may_lock: bool,
    /// Git's settings that fit a pack to the host, as a value for its variable.
    pub git_parameters: Option<OsString>,
}

impl Terms {
    /// For work that sleeps with this much `memory`. The scheduler gives the rest of its allowance to others meanwhile.
    pub(super) fn give_up_memory(&mut self, memory: u64) {
        if let Some((allowance, growth)) = self.allowance.as_mut().zip(self.growth_after_sleep) {
            allowance.memory = allowance.memory.min(memory + growth);
        }
    }
}
