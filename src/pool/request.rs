//! What a stage of an operation asks a pool for.

use std::time::{Duration, Instant};

use super::budgets::Purpose;
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::operation::{Charging, Operation, Stage};
use crate::policy::pool::Pool;
use crate::sys::clock::Moment;
use crate::text::fingerprint;

/// One stage's request for its next ticket.
pub struct Request<'a> {
    pub operation: &'a Operation,
    pub stage: Stage,
    pub charging: Charging,
    /// Whether this process stays on as the runner of the work, and whether it may hold that work.
    pub has_runner: bool,
    pub may_hold: bool,
    /// If false, the waiter leaves unless it gets a ticket at once.
    pub may_wait: bool,
    /// Whether its client is in mid-pack, so that it is only counted, and neither waits nor is refused.
    pub is_under_way: bool,
    /// Whether there is a history for the operation to go into.
    pub is_recorded: bool,
    /// What it is for, as far as its budget cares.
    pub purpose: Purpose,
    /// The CPU time that it is known to need.
    pub least_ms: u32,
    /// For a last stage: the operation's first entry, and what the operation has turned out to be.
    pub continues: Option<(u64, u8)>,
    pub arrived: Instant,
    /// How long its operation had waited before. The time-out is for the whole wait.
    pub waited_before: Duration,
}

impl Request<'_> {
    pub fn waited(&self) -> Duration {
        self.waited_before + self.arrived.elapsed()
    }

    /// Its entry in `pool`, as far as the request alone settles that.
    pub fn entry(&self, id: u64, pool: Pool, now: Moment) -> Entry {
        let Self { operation, stage, may_hold, least_ms, .. } = *self;
        let mut flags = Flags::empty();
        flags.set(Flags::HOLDABLE, may_hold && pool == Pool::Hosting);
        flags.set(Flags::ANONYMOUS, operation.is_anonymous);
        flags.set(Flags::WRITES, operation.writes);
        flags.set(Flags::CGI, operation.is_cgi);
        Entry {
            kind: operation.kind,
            stage,
            flags,
            least_ms,
            form: fingerprint(&[&[operation.kind as u8], &operation.form[..]].concat()),
            client: operation.client_key(),
            repo: operation.repo_key(),
            pid: std::process::id(),
            cost_key: if pool == Pool::Cache || !operation.is_predictable { 0 } else { operation.cost_key() },
            ..Entry::new(id, pool, State::Waiting, now)
        }
    }
}
