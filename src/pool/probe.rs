//! A request that `enable` or `doctor` has made, to see whether it reaches the pool. It never waits, and says on stderr
//! what became of it. It also tries what only a busy server needs, since a host may forbid just that.

use anyhow::{Context, Result};

use super::outcome::Outcome;
use super::store::wake;
use crate::log::say;
use crate::sys::folder::Folder;

pub const VARIABLE: &str = "GIT_THROTTLE_PROBE";
const MARK: &str = "probe: ";
const CACHE_MARK: &str = "probe of the cache: ";
const ENFORCED: &str = "enforced";
const HELD_BACK: &str = "held back";
const OBSERVED: &str = "observed";

pub enum Reply<'a> {
    Enforced,
    /// By a pause, a block or a full pool.
    HeldBack,
    Observed,
    Failed(&'a str),
}

pub fn is_one() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// Fails if the holder `id` could not have waited.
pub(super) fn try_queueing(state: &Folder, id: u64) -> Result<()> {
    wake::rehearse(state, id)
        .with_context(|| format!("no request can queue, for want of a FIFO in {}", state.path().display()))
}

pub fn report_cache_fault(error: &anyhow::Error) {
    say(format_args!("{CACHE_MARK}{error:#}"));
}

pub fn find_cache_fault(stderr: &str) -> Option<&str> {
    Some(stderr.lines().find_map(|line| line.split_once(CACHE_MARK))?.1)
}

pub(super) fn reply(outcome: &Result<Outcome>, is_enforcing: bool) {
    match outcome {
        Ok(Outcome::Covered) => say(format_args!("{MARK}it needs no ticket")),
        Ok(Outcome::Refused(_) | Outcome::Left) => say(format_args!("{MARK}{HELD_BACK}")),
        Ok(Outcome::Admitted(_)) => {
            say(format_args!("{MARK}{}", if is_enforcing { ENFORCED } else { OBSERVED }))
        }
        Err(error) => say(format_args!("{MARK}the pool is unusable: {error:#}")),
    }
}

/// `None` if the request did not come to us at all.
pub fn find_reply(stderr: &str) -> Option<Reply<'_>> {
    Some(match stderr.lines().find_map(|line| line.split_once(MARK))?.1 {
        ENFORCED => Reply::Enforced,
        HELD_BACK => Reply::HeldBack,
        OBSERVED => Reply::Observed,
        cause => Reply::Failed(cause),
    })
}
