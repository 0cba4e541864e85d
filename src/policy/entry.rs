//! An entry: one stage of one operation in one pool, from its arrival to its end.

use strum::FromRepr;

use super::operation::{Kind, Stage};
use super::pool::Pool;
use crate::sys::clock::Moment;

/// `docs/architecture.md` has the transitions. The numbers are stored in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub enum State {
    Waiting = 1,
    /// Waiting, but passed over until it next visits the table: it let a grant lapse, or fell silent as the watcher.
    Unresponsive = 2,
    /// Told to go ahead. It counts against the limit, and has yet to take its ticket.
    Granted = 3,
    Running = 4,
    /// Running but idle, and set aside so that it does not count against the limit.
    Stalled = 5,
    /// A connection whose pack stage has begun. It still has its lock, but no longer counts.
    Yielded = 6,
    /// Put out of a full queue, and yet to learn of it.
    Evicted = 7,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Flags: u8 {
        /// An earlier stage was admitted, so a pause does not hold this one up.
        const CONTINUES = 1;
        /// Has been sent SIGTERM for stalling too long.
        const TERMINATING = 2;
        /// A fetch that has some of the history already.
        const INCREMENTAL = 4;
        /// Runs on a ticket lent above the limit.
        const LENT = 8;
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    /// Unique, and rising with the time of arrival. It names the entry's ticket and its wake FIFO.
    pub id: u64,
    pub pool: Pool,
    pub kind: Kind,
    pub stage: Stage,
    pub state: State,
    pub flags: Flags,
    /// Waiters are served in order of turn, then of id.
    pub turn: u64,
    pub client: u32,
    pub repo: Option<u32>,
    /// As the process knew itself. It is a hint: only a lock proves life.
    pub pid: u32,
    /// When it arrived or, once granted, when it was granted.
    pub since: Moment,
    /// A digest of what its processes have done, and how long after `since` that last changed.
    pub activity: u32,
    pub active_at_ms: u32,
}

impl Entry {
    /// An entry of which nothing is known but its ticket.
    pub fn new(id: u64, pool: Pool, state: State, now: Moment) -> Self {
        Self {
            id,
            pool,
            kind: Kind::Command,
            stage: Stage::Connect,
            state,
            flags: Flags::empty(),
            turn: 0,
            client: 0,
            repo: None,
            pid: 0,
            since: now,
            activity: 0,
            active_at_ms: 0,
        }
    }

    pub fn is(&self, flag: Flags) -> bool {
        self.flags.contains(flag)
    }

    pub fn is_queued(&self) -> bool {
        matches!(self.state, State::Waiting | State::Unresponsive)
    }

    /// Whether it counts against the limit.
    pub fn counts(&self) -> bool {
        matches!(self.state, State::Granted | State::Running)
    }

    /// Whether its process holds a ticket's lock. Every other entry's process has a wake FIFO instead.
    pub fn holds_lock(&self) -> bool {
        matches!(self.state, State::Running | State::Stalled | State::Yielded)
    }

    /// Whether it is a fetch on a light ticket, which it gives up when its pack stage begins.
    pub fn yields(&self) -> bool {
        (self.kind, self.pool) == (Kind::Fetch, Pool::Refs)
    }

    /// Whether its output reaches the client through its parent, `upload-pack`.
    pub fn is_relayed(&self) -> bool {
        matches!(self.stage, Stage::BuildPack | Stage::SendCached)
    }
}
