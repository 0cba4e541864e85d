//! The record of an operation, which is one line of the history. The process that sees the end fills it in.

use std::borrow::Cow;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{FromRepr, IntoStaticStr};

/// What an operation turned out to be. The numbers are stored in the labels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[derive(Serialize, Deserialize, FromRepr, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[repr(u8)]
pub enum RecordKind {
    /// Also a fetch that needed no pack.
    #[default]
    Listing,
    Clone,
    ShallowClone,
    /// Also one whose request was never seen.
    Fetch,
    LazyFetch,
    Push,
    Archive,
    Gc,
    Command,
    /// A page of a forge, or of a CGI program.
    Page,
}

/// The numbers are stored in the labels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, FromRepr)]
#[serde(rename_all = "snake_case")]
#[repr(u8)]
pub enum End {
    /// The shim became git, and nobody saw how git ended.
    #[default]
    Unknown,
    Done,
    Failed,
    Left,
    QueueFull,
    Timeout,
    Blocked,
    Cancelled,
    Ceiling,
    Stalled,
    OverBudget,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheResult {
    Hit,
    Miss,
    Seeded,
    Bypass,
}

/// To the microsecond, so that a line stays short.
pub fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

fn is_false(truth: &bool) -> bool {
    !truth
}

/// What is not known is `None`, and is left out of the line. Times are in seconds, and texts are safe to show.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record<'a> {
    /// This field comes first, so that it marks the start of a record.
    pub version: u32,
    #[serde(borrow)]
    pub id: Cow<'a, str>,
    /// When the operation arrived, in Unix time.
    pub time: f64,
    #[serde(borrow)]
    pub client: Cow<'a, str>,
    #[serde(borrow)]
    pub class: Cow<'a, str>,
    #[serde(borrow)]
    pub repo: Cow<'a, str>,
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub agent: Option<Cow<'a, str>>,
    pub kind: RecordKind,
    pub end: End,
    pub wait: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<f64>,
    /// What git-throttle and `git-http-backend` used around the operation. It is no part of `cpu`, and no budget is charged for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overhead: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// Whether `cpu` was measured before the operation ended.
    #[serde(default, skip_serializing_if = "is_false")]
    pub at_least: bool,
    /// Whether this record only adds to the costs of an operation that has another record.
    #[serde(default, skip_serializing_if = "is_false")]
    pub extra: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache: Option<CacheResult>,
    /// The CPU time that the cache saved, net of what it spent. It is negative for a loss.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub saved: Option<f64>,
    /// The same for identical requests for a pack.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<u32>,
    /// The same for requests that could start from one seed. There is none for a request that no seed can help.
    /// For a listing, it is the same for those of one repository and protocol.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub form: Option<u32>,
    /// A digest of the user agent, and of the address that a proxy says the request came from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<u32>,
    /// What the operation was first held up by, or would have been, and the share of the CPUs that was then in use.
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub waited_for: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<f64>,
    /// Under `mode = "observe"`: `wait`, `refuse` or `end`.
    #[serde(borrow, skip_serializing_if = "Option::is_none")]
    pub would: Option<Cow<'a, str>>,
}

impl Record<'_> {
    pub const VERSION: u32 = 1;

    pub fn was_refused(&self) -> bool {
        self.was_refused_for_load() || self.was_barred()
    }

    pub fn was_barred(&self) -> bool {
        matches!(self.end, End::Blocked | End::OverBudget)
    }

    pub fn was_refused_for_load(&self) -> bool {
        matches!(self.end, End::QueueFull | End::Timeout)
    }
}
