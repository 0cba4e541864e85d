//! One operation's place in a pool, from its arrival to its end.

use bytemuck::{Pod, Zeroable};

use super::rules::Pool;
use crate::sys::clock::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Free,
    Waiting,
    /// Waiting, but passed over until it shows signs of life: it let a grant lapse.
    Dozing,
    /// Told to go ahead. It counts against the limit, and has yet to take its ticket.
    Granted,
    Running,
    /// Running but idle, and set aside so that it does not count against the limit.
    Stalled,
    /// Gave its ticket up on reaching the pack stage, and is still alive.
    Yielded,
    /// Put out of a full queue to make room for another client.
    Evicted,
}

/// A fetch that has some of the history already.
pub const INCREMENTAL: u8 = 1;
/// A later stage of an operation that has begun, which a pause does not hold up.
pub const BEGUN: u8 = 2;
/// Runs on a ticket lent above the limit.
pub const LENT: u8 = 4;
/// Gives its ticket up when its pack stage begins.
pub const YIELDS: u8 = 8;
/// Moves its bytes through its parent, `upload-pack`.
pub const RELAYED: u8 = 16;
/// Has been told to end, for stalling too long.
pub const DOOMED: u8 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Seat {
    /// Unique, and rising with the time of arrival.
    pub id: u64,
    /// Waiters are served in order of turn, then of id.
    pub turn: u64,
    pub client: u64,
    pub repo: u64,
    /// When it arrived or, once granted, when it was granted.
    pub since: Moment,
    /// When `motion` last changed.
    pub moved: Moment,
    /// A digest of the CPU time and the bytes of its processes.
    pub motion: u32,
    /// As the process knew itself. It is a hint: only a lock proves life.
    pub pid: u32,
    pool: u8,
    state: u8,
    pub flags: u8,
    reserved: u8,
    /// Kept by the table.
    pub check: u32,
}

impl Seat {
    pub fn new(id: u64, pool: Pool, state: State, now: Moment) -> Self {
        Self { id, since: now, moved: now, pool: pool as u8, state: state as u8, ..Self::zeroed() }
    }

    pub fn pool(&self) -> Pool {
        Pool::ALL[usize::from(self.pool) % Pool::ALL.len()]
    }

    pub fn state(&self) -> State {
        use State::*;
        [Free, Waiting, Dozing, Granted, Running, Stalled, Yielded, Evicted][usize::from(self.state) % 8]
    }

    pub fn set(&mut self, state: State) {
        self.state = state as u8;
    }

    pub fn is(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    pub fn queued(&self) -> bool {
        self.state == State::Waiting as u8 || self.state == State::Dozing as u8
    }

    /// Whether it counts against the limit.
    pub fn counts(&self) -> bool {
        self.state == State::Granted as u8 || self.state == State::Running as u8
    }

    /// Whether it holds a ticket lock. Every other seat in use has a bell instead.
    pub fn holds_lock(&self) -> bool {
        matches!(self.state(), State::Running | State::Stalled | State::Yielded)
    }
}
