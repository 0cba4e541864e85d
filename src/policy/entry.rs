//! An entry: one stage of one operation in one pool, from its arrival to its end.

use std::num::NonZeroU32;
use std::time::Duration;

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};

use super::class::Class;
use super::level::{Level, SMALL_MEMORY, SMALL_MS};
use super::operation::{Kind, Stage, short_key};
use super::pool::Pool;
use crate::sys::clock::Moment;

/// A whole ticket, in the hundredths in which [`Entry::demand`] counts.
pub const WHOLE: u8 = 100;
/// To ask again sooner than this would cost more than it saves.
const FIRST_ASK: Duration = Duration::from_millis(25);
/// A holder that wants less than this is idle.
const IDLE_DEMAND: u8 = 10;

/// `docs/architecture.md` has the transitions. The numbers are stored in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[cfg_attr(test, derive(strum::EnumCount))]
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
    /// A connection whose work goes on in a later stage. It still has its lock, but does not count meanwhile.
    Yielded = 6,
    /// Put out of a full queue, and yet to learn of it.
    Evicted = 7,
    /// Put out of the queue by the operator, and yet to learn of it.
    Cancelled = 8,
    Blocked = 9,
    /// Its process has gone, and its operation is yet to be recorded.
    Ended = 10,
    /// Refused for its budget, and yet to learn of it.
    OverBudget = 11,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Flags(u32);

bitflags::bitflags! {
    impl Flags: u32 {
        /// An earlier stage was admitted, so a pause does not hold this one up.
        const CONTINUES = 1;
        /// Has stalled for too long, and somebody has set about ending it.
        const TERMINATING = 2;
        /// Its work runs under a runner, which can hold it.
        const HOLDABLE = 4;
        /// Its client has no checked name.
        const ANONYMOUS = 8;
        /// Has the extra room that its level keeps for a newcomer whose turn is first.
        const AHEAD = 16;
        /// A pause has held it up.
        const PAUSED = 32;
        /// Has had to queue.
        const WAITED = 64;
        /// Runs only because the mode is `observe`.
        const WOULD_WAIT = 128;
        /// It may change a repository.
        const WRITES = 256;
        /// It is counted, but let in whatever the limit.
        const EXEMPT = 512;
        /// It occupies one of a web server's workers.
        const CGI = 1024;
        /// Its own process runs at a low priority, and so makes a poor watcher.
        const LOWERED = 2048;
    }
}

/// The table stores it as it is, so it has no padding.
#[derive(Clone, Copy, Debug, PartialEq, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Entry {
    /// Unique, and rising with the time of arrival. It names the entry's ticket and its wake FIFO.
    pub id: u64,
    /// When it arrived or, once granted, when it was granted.
    pub since: Moment,
    /// When its process ended; [`Moment::NEVER`] unless that was seen at once.
    pub ended: Moment,
    /// The same for requests of one form, whatever their repository.
    pub form: u64,
    pub pool: Pool,
    pub kind: Kind,
    pub stage: Stage,
    pub state: State,
    pub flags: Flags,
    pub client: u32,
    pub repo: Option<NonZeroU32>,
    /// The process id in the process's own namespace. Without a lock or a `birth`, it is only a hint.
    pub pid: u32,
    /// A digest of what its processes have done, and how long after `since` the digest last changed.
    pub activity: u32,
    pub active_at_ms: u32,
    /// Names its repository and its kind of request; 0 if nothing is to be remembered of it.
    pub cost_key: u32,
    /// The CPU time that its processes had used when it was admitted. That was our work, and is not charged.
    pub overhead_ms: u32,
    /// The CPU time that it was expected to need when it was last granted a ticket.
    pub least_ms: u32,
    /// Its CPU time when it was last measured, how long after `since` that was, and its most memory.
    pub cpu_ms: u32,
    pub measured_at_ms: u32,
    pub memory_mib: u32,
    /// The memory that is kept free for it. Work that can be held asks again before it takes more.
    pub allowed_mib: u32,
    /// What its flows have been charged for it.
    pub charged_ms: u32,
    /// Names the balance that is yet to be charged for it; 0 if there is none.
    pub payer: u32,
    pub class: Class,
    /// The share of one CPU that it wants now. It is [`WHOLE`] until it has been measured, and 0 for a waiter that asks
    /// only for memory.
    pub demand: u8,
    /// The niceness at which its work is to run.
    pub niceness: u8,
    /// The niceness that a review last gave to its processes.
    pub given_niceness: u8,
    /// How many tickets have gone to others while it was the oldest that could have had them.
    pub passes: u8,
    /// How many operations its payer may have under way in one pool.
    pub ration: u16,
    /// How many operations wanted each CPU when it last asked, which is how much slower plain git would have run it. It is
    /// 0 if the entry is owed no such pace, as in a crowd.
    pub slowdown: u16,
    /// Tells its process from any other with that `pid`. Only a command has one, since it may close its ticket's
    /// descriptor.
    pub birth: Option<NonZeroU32>,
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
            client: 0,
            repo: None,
            pid: 0,
            since: now,
            ended: Moment::NEVER,
            activity: 0,
            active_at_ms: 0,
            cost_key: 0,
            overhead_ms: 0,
            least_ms: 0,
            cpu_ms: 0,
            measured_at_ms: 0,
            memory_mib: 0,
            allowed_mib: 0,
            charged_ms: 0,
            payer: 0,
            ration: u16::MAX,
            given_niceness: 0,
            demand: WHOLE,
            niceness: 0,
            passes: 0,
            slowdown: 0,
            form: 0,
            birth: None,
        }
    }

    pub fn is(&self, flag: Flags) -> bool {
        self.flags.contains(flag)
    }

    pub fn is_queued(&self) -> bool {
        matches!(self.state, State::Waiting | State::Unresponsive)
    }

    /// Whether it is the rest of work that has been let in before. If such an entry waits, it is *held*.
    pub fn has_begun(&self) -> bool {
        self.cpu_ms > 0 || self.stage == Stage::Step
    }

    /// Whether it neither has a ticket nor can get one.
    pub fn is_dismissed(&self) -> bool {
        matches!(
            self.state,
            State::Evicted | State::Cancelled | State::Blocked | State::OverBudget | State::Ended
        )
    }

    /// Whether it has a ticket, or a grant of one, and has not been set aside.
    pub fn counts(&self) -> bool {
        matches!(self.state, State::Granted | State::Running)
    }

    /// Whether its process holds a ticket's lock. Every other entry's process has a wake FIFO instead.
    pub fn holds_lock(&self) -> bool {
        matches!(self.state, State::Running | State::Stalled | State::Yielded)
    }

    pub fn is_idle(&self) -> bool {
        self.demand < IDLE_DEMAND
    }

    /// Whether it is a mere connection that does nothing, such as a push whose hook sleeps. No cap counts it.
    pub fn is_dormant(&self) -> bool {
        self.is_idle() && matches!(self.stage, Stage::Connect | Stage::Step) && self.kind != Kind::Command
    }

    /// Whether it has yet to use the CPU time after which work first asks again.
    pub fn is_young(&self) -> bool {
        u128::from(self.cpu_ms) < FIRST_ASK.as_millis()
    }

    /// Whether it goes on growing at its client's pace, so that its allowance is kept free though it is idle.
    pub fn grows_while_idle(&self) -> bool {
        self.stage == Stage::Step && self.is_push()
    }

    /// Whether the rest of its allowance is kept free for it.
    pub fn has_its_allowance(&self) -> bool {
        !self.is_idle() || self.grows_while_idle()
    }

    /// A cost key for those unpredictable requests of its form and repository that are no longer young.
    pub fn key_of_the_grown(&self) -> u32 {
        let repo = self.repo.map_or(0, u32::from);
        short_key(&[&self.form.to_le_bytes()[..], &repo.to_le_bytes(), &[self.stage as u8]].concat())
    }

    pub fn memory(&self) -> u64 {
        u64::from(self.memory_mib) << 20
    }

    /// What it has, or has been allowed.
    pub fn memory_claimed(&self) -> u64 {
        self.allowed_memory().max(self.memory())
    }

    pub fn allowed_memory(&self) -> u64 {
        u64::from(self.allowed_mib) << 20
    }

    /// The CPU time and the memory at which it must ask again; `None` if it cannot be held.
    pub fn allowance(&self) -> Option<(Duration, u64)> {
        let cpu = Level::of(self.own_size_ms()).end().max(FIRST_ASK);
        self.is(Flags::HOLDABLE).then_some((cpu, self.allowed_memory()))
    }

    /// The CPU time that it has been seen to need. Much memory makes it heavy too.
    pub fn seen_size_ms(&self) -> u32 {
        self.cpu_ms.max(if self.memory() > SMALL_MEMORY { SMALL_MS } else { 0 })
    }

    pub fn own_size_ms(&self) -> u32 {
        self.seen_size_ms().max(self.least_ms)
    }

    /// The age wraps after 49 days, but the wrapping difference of two ages stays right.
    pub fn age_ms(&self, now: Moment) -> u32 {
        now.since(self.since).as_millis() as u32
    }

    /// How long it has gone without running or moving a byte, as far as has been seen.
    pub fn quiet_for(&self) -> Duration {
        Duration::from_millis(self.measured_at_ms.wrapping_sub(self.active_at_ms).into())
    }

    /// Whether the kernel has refused to lower it, so that another process should try.
    pub fn is_owed_a_renice(&self) -> bool {
        self.state == State::Running && self.measured_at_ms > 0 && self.given_niceness < self.niceness
    }

    pub fn is_push(&self) -> bool {
        matches!(self.kind, Kind::Push | Kind::PushListing)
    }

    /// Whether it is a fetch on a light ticket.
    pub fn is_light(&self) -> bool {
        (self.kind, self.pool) == (Kind::Fetch, Pool::Refs)
    }

    /// Whether it is a connection whose heavy work, if it has any, asks for itself.
    pub fn leaves_its_work_to_others(&self) -> bool {
        matches!(self.stage, Stage::Connect | Stage::SendCached)
            && matches!(
                self.kind,
                Kind::Listing | Kind::PushListing | Kind::Fetch | Kind::Push | Kind::Program
            )
    }

    /// Whether it makes way for a `later` stage below it.
    pub fn yields_to(&self, later: Stage) -> bool {
        match later {
            Stage::Connect => false,
            Stage::Step => self.stage == Stage::Connect && matches!(self.kind, Kind::Push | Kind::Program),
            _ => self.is_light(),
        }
    }
}
