//! What a caller asks of the pools, and what it can be told.

use std::fmt;
use std::time::{Duration, Instant};

use crate::host::accounts::Accounts;
use crate::log::say;
use crate::policy::queue::Obstacle;
use crate::policy::rules::Pool;
use crate::sys::fd::Watch;
use crate::text::{self, fingerprint, printable};

/// How a request reached us, so that `doctor` can say which ways in are throttled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Local,
    Ssh,
    ForceCommand,
    Http,
    Daemon,
    Gitolite,
    Gitea,
    SoftServe,
    Hook,
    Run,
}

impl Way {
    pub const NAMES: [&str; 10] =
        ["local", "ssh", "force-command", "http", "daemon", "gitolite", "gitea", "soft-serve", "hook", "run"];
}

#[derive(Clone, Debug)]
pub struct Request {
    pub pool: Pool,
    pub service: &'static str,
    /// Empty if the client is known only as the Unix user `uid`.
    pub client: Vec<u8>,
    pub uid: u32,
    /// Empty if there is none.
    pub repo: Vec<u8>,
    pub way: Way,
    /// Whether git has begun to build a pack, rather than to serve a request.
    pub pack_stage: bool,
    /// Whether it outlives its ancestors, and so cannot ride on their tickets.
    pub detached: bool,
    /// Whether it is counted, but let in whatever the limit and even during a pause.
    pub exempt: bool,
    /// From [`crate::policy::seat`].
    pub flags: u8,
    /// The time-out runs from here.
    pub arrived: Instant,
}

impl Request {
    pub fn client_key(&self) -> u64 {
        if self.client.is_empty() { u64::from(self.uid) } else { fingerprint(&self.client) }
    }

    pub(super) fn repo_key(&self) -> u64 {
        if self.repo.is_empty() { 0 } else { fingerprint(&self.repo) }
    }

    pub fn client_name(&self) -> String {
        if self.client.is_empty() { Accounts::read().name(self.uid) } else { printable(&self.client) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    pub(super) pool: Pool,
    pub(super) id: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    Admitted(Ticket),
    /// Needs no ticket: an ancestor's covers it, or its pool has been turned off.
    Covered,
    Refused(Refusal),
    /// The client hung up while it waited.
    Left,
}

#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    /// Otherwise it timed out.
    pub queue_full: bool,
    pub paused: bool,
    pub waited: Duration,
    pub retry_after: Duration,
}

impl Refusal {
    pub(super) const QUEUE_FULL: &str = "queue_full";
    pub(super) const TIMEOUT: &str = "timeout";

    pub fn reason(&self) -> &'static str {
        if self.queue_full { Self::QUEUE_FULL } else { Self::TIMEOUT }
    }
}

/// The one line that the client reads.
impl fmt::Display for Refusal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let pause = if self.paused { "paused for maintenance, and " } else { "" };
        let why = if self.queue_full {
            "the queue is full".to_owned()
        } else {
            format!("timed out after {} in the queue", text::duration(self.waited))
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
    pub obstacle: Option<Obstacle>,
}

impl fmt::Display for Progress {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let state = if self.obstacle == Some(Obstacle::Paused) { "paused for maintenance" } else { "busy" };
        let Self { place, length, waited, .. } = *self;
        write!(
            out,
            "waiting for {}: the server is {state}; place {place} of {length} in the queue",
            text::duration(waited)
        )
    }
}

/// Whoever a waiter waits for.
pub trait Presence {
    /// The descriptors on which their leaving would show.
    fn watches(&self) -> Vec<Watch>;
    /// Called when one of [`Presence::watches`] has fired.
    fn has_left(&mut self, watches: &[Watch]) -> bool;
    fn tell(&mut self, progress: &Progress);
    /// Sends a keepalive if one is due, and returns the time until the next.
    fn keep_alive(&mut self) -> Duration {
        Duration::MAX
    }
}

/// A command with no client behind it; whoever started it reads stderr.
pub struct Unattended;

impl Presence for Unattended {
    fn watches(&self) -> Vec<Watch> {
        Vec::new()
    }

    fn has_left(&mut self, _: &[Watch]) -> bool {
        false
    }

    fn tell(&mut self, progress: &Progress) {
        say(progress);
    }
}
