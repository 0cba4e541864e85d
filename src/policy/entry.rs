//! An entry: one stage of one operation in one pool, from its arrival to its end.

use std::num::NonZeroU32;

use strum::FromRepr;

use super::class::Class;
use super::operation::{Kind, Stage};
use super::pool::Pool;
use super::size::RoughSize;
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
    /// Put out of the queue by the operator, and yet to learn of it.
    Cancelled = 8,
    Blocked = 9,
    /// Its process has gone, and its operation is yet to be recorded.
    Ended = 10,
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Flags: u16 {
        /// An earlier stage was admitted, so a pause does not hold this one up.
        const CONTINUES = 1;
        /// Has stalled for too long, and somebody has set about ending it.
        const TERMINATING = 2;
        /// Known to be costly, by measurement or from memory.
        const COSTLY = 4;
        /// Runs above the limit, for as long as it does not prove costly.
        const SMALL = 8;
        /// Used next to no CPU when it was last measured.
        const IDLE = 16;
        /// Requests of its form vary so much that it gets a trial whatever is remembered of them.
        const UNPREDICTABLE = 32;
        /// It was itself measured to be costly.
        const MEASURED = 64;
        /// Runs only because the mode is `observe`.
        const WOULD_WAIT = 128;
        /// It may change a repository.
        const WRITES = 256;
        /// It is counted, but let in whatever the limit.
        const EXEMPT = 512;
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
    pub class: Class,
    /// Whether it occupies one of a web server's workers.
    pub is_cgi: bool,
    /// Waiters are served in order of priority, then of turn, then of id.
    pub turn: u64,
    pub client: u32,
    pub repo: Option<NonZeroU32>,
    /// As the process knew itself. It is a hint: only a lock proves life.
    pub pid: u32,
    /// When it arrived or, once granted, when it was granted.
    pub since: Moment,
    /// A digest of what its processes have done, and how long after `since` that last changed.
    pub activity: u32,
    pub active_at_ms: u32,
    /// Names its repository and its kind of request; 0 if nothing is to be remembered of it.
    pub cost_key: u32,
    /// Its CPU time and its memory when it was last measured.
    pub cpu_ms: u32,
    pub memory: RoughSize,
    /// What it was last lowered to, in a storm or after a measurement; 0 if it has not been.
    pub niceness: u8,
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
            class: Class::default(),
            is_cgi: false,
            turn: 0,
            client: 0,
            repo: None,
            pid: 0,
            since: now,
            activity: 0,
            active_at_ms: 0,
            cost_key: 0,
            cpu_ms: 0,
            memory: RoughSize::default(),
            niceness: 0,
        }
    }

    pub fn is(&self, flag: Flags) -> bool {
        self.flags.contains(flag)
    }

    pub fn is_queued(&self) -> bool {
        matches!(self.state, State::Waiting | State::Unresponsive)
    }

    /// Whether it neither has a ticket nor can get one.
    pub fn is_dismissed(&self) -> bool {
        matches!(self.state, State::Evicted | State::Cancelled | State::Blocked | State::Ended)
    }

    /// Its place among waiters: the least goes first.
    pub fn order(&self) -> impl Ord + use<> {
        (std::cmp::Reverse(self.class.priority), self.turn, self.id)
    }

    /// Whether it has a ticket, or a grant of one, and has not been set aside.
    pub fn counts(&self) -> bool {
        matches!(self.state, State::Granted | State::Running)
    }

    /// Whether its process holds a ticket's lock. Every other entry's process has a wake FIFO instead.
    pub fn holds_lock(&self) -> bool {
        matches!(self.state, State::Running | State::Stalled | State::Yielded)
    }

    /// Whether it takes up a share of the limit just now.
    pub fn is_busy(&self) -> bool {
        self.counts() && !self.flags.intersects(Flags::SMALL | Flags::IDLE)
    }

    /// Whether it is a mere connection that does nothing, such as a push whose hook sleeps. A pack or a command may
    /// be holding much memory even while it is idle.
    pub fn is_dormant(&self) -> bool {
        self.is(Flags::IDLE)
            && !self.is(Flags::COSTLY)
            && self.stage == Stage::Connect
            && self.kind != Kind::Command
    }

    /// Whether it can be let in above the limit: a pack for its trial, a push or an archive until it is measured.
    pub fn may_be_small(&self) -> bool {
        self.stage != Stage::Connect || matches!(self.kind, Kind::Push | Kind::Archive)
    }

    pub fn is_push(&self) -> bool {
        matches!(self.kind, Kind::Push | Kind::PushListing)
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
