//! What a request for a ticket can be told.

use std::fmt;
use std::time::Duration;

use crate::policy::buckets::WaitReason;
use crate::policy::budget::{Overdraft, Resource};
use crate::policy::entry::Entry;
use crate::policy::table::RefuseReason;
use crate::text;

pub const CANCELLED: &str = "cancelled by the server's operator";

#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// With its entry, as it was granted.
    Admitted(Entry),
    /// Needs no ticket: an ancestor's covers it, or its pool has been turned off.
    Covered,
    Refused(Refusal),
    /// The client hung up while it waited.
    Left,
}

#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    pub reason: RefuseReason,
    /// The resource whose budget is used up, if that is the reason.
    pub resource: Option<Resource>,
    pub paused: bool,
    pub waited: Duration,
    /// `Duration::MAX` if there is no telling.
    pub retry_after: Duration,
}

impl From<Overdraft> for Refusal {
    fn from(Overdraft { resource, wait }: Overdraft) -> Self {
        Self {
            reason: RefuseReason::OverBudget,
            resource: Some(resource),
            paused: false,
            waited: Duration::ZERO,
            retry_after: rounded_up(wait),
        }
    }
}

/// Rounds up to a time that the client's line can say exactly. A client that waits for that long is then let in.
pub fn rounded_up(time: Duration) -> Duration {
    match time.as_secs().checked_add(1) {
        Some(seconds @ ..3600) => Duration::from_secs(seconds),
        Some(seconds) => Duration::from_secs(seconds.checked_next_multiple_of(60).unwrap_or(seconds)),
        None => Duration::MAX,
    }
}

/// The one line that the client reads.
impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let pause = if self.paused { "paused for maintenance, and " } else { "" };
        let why = match self.reason {
            RefuseReason::QueueFull => "the queue is full".to_owned(),
            RefuseReason::Timeout => format!("timed out after {} in the queue", text::duration(self.waited)),
            RefuseReason::Cancelled => return out.write_str(CANCELLED),
            RefuseReason::OverBudget => {
                let what = match self.resource {
                    Some(Resource::Clones) => "clones",
                    Some(Resource::Bytes) => "downloads",
                    Some(Resource::Cpu) | None => "server time",
                };
                return write!(
                    out,
                    "over the budget for {what}; retry in {}",
                    text::duration(self.retry_after)
                );
            }
            RefuseReason::Blocked => {
                out.write_str("blocked by the server's operator")?;
                if self.retry_after != Duration::MAX {
                    write!(out, "; retry in {}", text::duration(self.retry_after))?;
                }
                return Ok(());
            }
        };
        write!(out, "the server is busy ({pause}{why}); retry in {}", text::duration(self.retry_after))
    }
}

/// How a wait is going.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub place: u32,
    pub length: u32,
    pub waited: Duration,
    pub reason: WaitReason,
}

impl fmt::Display for Progress {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        if self.reason == WaitReason::Pack {
            return write!(
                out,
                "waiting for {}: another fetch is building what this one needs",
                text::duration(self.waited)
            );
        }
        let state = if self.reason == WaitReason::Pause { "paused for maintenance" } else { "busy" };
        let Self { place, length, waited, .. } = *self;
        write!(
            out,
            "waiting for {}: the server is {state}; place {place} of {length} in the queue",
            text::duration(waited)
        )
    }
}
