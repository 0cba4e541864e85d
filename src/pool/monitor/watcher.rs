//! The watcher: the one waiter that hears holders end, and looks after the queue.
//!
//! Nobody announces a release, since a holder is git by then. The watcher keeps a pidfd for each holder
//! of a pool in which somebody waits, and leaves a heartbeat so that it can be replaced.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};

use crate::policy::entry::{Entry, Flags, State};
use crate::policy::machine::Event;
use crate::pool::driver::Transaction;
use crate::pool::store::header::Header;
use crate::pool::store::wake::Waker;
use crate::sys::clock::Moment;
use crate::sys::fd::{self, PollFd};
use crate::sys::folder::Folder;
use crate::sys::process;

/// A watcher whose heartbeat is older than this has been stopped.
const SILENT: Duration = Duration::from_secs(1);
/// How often the locks of all holders are checked, in case one has closed its descriptor.
const SWEEP_EVERY: Duration = Duration::from_millis(500);
/// How often a holder that has no pidfd is checked.
const POLL_EVERY: Duration = Duration::from_millis(20);
/// Descriptors that are left free for everything else.
const SPARE_DESCRIPTORS: u64 = 64;

struct Holder {
    /// `None` on old kernels, under seccomp, and across PID namespaces.
    pidfd: Option<OwnedFd>,
    /// Whether the kernel has confirmed that `pidfd` is the process that has the lock.
    confirmed: bool,
    ended: bool,
}

impl Holder {
    const WITHOUT_PIDFD: Self = Self { pidfd: None, confirmed: true, ended: false };

    fn follow(transaction: &Transaction, entry: &Entry) -> io::Result<Self> {
        if !entry.holds_lock() {
            // Until it has its lock, the pid that it gave is the best guess.
            return Ok(Self { pidfd: process::pidfd(entry.pid).ok(), confirmed: false, ended: false });
        }
        let holder =
            || io::Result::Ok(transaction.tickets.holder(entry.pool, entry.id)?.and_then(|lock| lock.pid));
        let pidfd = holder()?.and_then(|pid| process::pidfd(pid).ok());
        // If the lock is still there, its holder had not ended, so the pid had not been reused.
        Ok(Self { pidfd: if holder()?.is_some() { pidfd } else { None }, ..Self::WITHOUT_PIDFD })
    }
}

#[derive(Default)]
pub struct Watcher {
    /// By the id of each one's entry.
    holders: BTreeMap<u64, Holder>,
    swept: Option<Instant>,
    next_tick: Option<Instant>,
}

/// Whether a watcher is alive and at work.
pub fn is_watched(header: &Header, folder: &Folder, now: Moment) -> bool {
    header.watcher != 0
        && now.since(header.heartbeat) < SILENT
        && matches!(Waker::open(folder, header.watcher), Ok(Some(_)))
}

impl Watcher {
    /// Makes or keeps this process the watcher, unless another is at work. `known` is what it knew at its last visit.
    pub fn take_duty(known: Option<Self>, transaction: &mut Transaction) -> io::Result<Option<Self>> {
        if transaction.header.watcher != transaction.own_id
            && let Some(seat) = transaction.watchers_seat()
        {
            let is_lowered = |seat: usize| transaction.seats[seat].is(Flags::LOWERED);
            let is_better =
                is_lowered(seat) && !transaction.seats.find(transaction.own_id).is_some_and(is_lowered);
            if !is_watched(transaction.header, transaction.folder, transaction.now) {
                // A silent watcher is neither granted a ticket nor appointed again until it next visits.
                transaction.step(Event::FellSilent(seat))?;
            } else if !is_better {
                return Ok(None);
            }
        }
        transaction.header.watcher = transaction.own_id;
        transaction.header.heartbeat = transaction.now;
        let mut watcher = known.unwrap_or_default();
        watcher.follow_holders(transaction)?;
        Ok(Some(watcher))
    }

    /// Gets a pidfd for each holder that somebody is waiting behind.
    fn follow_holders(&mut self, transaction: &Transaction) -> io::Result<()> {
        let room =
            getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft.saturating_sub(SPARE_DESCRIPTORS));
        let mut known = std::mem::take(&mut self.holders);
        for entry in transaction
            .seats
            .counted()
            .filter(|entry| transaction.seats.queued(entry.pool) > 0 && !entry.is_dormant())
        {
            let holder = match known.remove(&entry.id) {
                // The entry lives on after the followed process has ended, so the pidfd was somebody else's.
                Some(holder) if holder.ended => Holder::WITHOUT_PIDFD,
                Some(holder) if holder.confirmed || !entry.holds_lock() => holder,
                _ if self.holders.len() as u64 >= room => Holder::WITHOUT_PIDFD,
                _ => Holder::follow(transaction, entry)?,
            };
            self.holders.insert(entry.id, holder);
        }
        Ok(())
    }

    /// Frees the seats of holders that have ended.
    pub fn reap_ended(&mut self, transaction: &mut Transaction) -> io::Result<()> {
        let sweeps = self.swept.is_none_or(|time| time.elapsed() >= SWEEP_EVERY);
        if sweeps {
            self.swept = Some(Instant::now());
            transaction.reap_some(|_| true)?;
        }
        let may_have_ended = |entry: &Entry| {
            self.holders.get(&entry.id).is_some_and(|holder| holder.ended || holder.pidfd.is_none())
        };
        transaction.reap_all(|entry| {
            entry.counts()
                && (sweeps && !entry.is_dormant() || entry.state == State::Granted || may_have_ended(entry))
        })
    }

    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        self.holders.values().filter_map(|holder| holder.pidfd.as_ref()).map(fd::for_input)
    }

    /// Takes in the events on [`Watcher::poll_fds`].
    pub fn note_events(&mut self, events: &[bool]) {
        for (holder, &ended) in self.holders.values_mut().filter(|holder| holder.pidfd.is_some()).zip(events)
        {
            holder.ended = ended;
        }
    }

    /// When the table must be visited although nothing has happened: once a `period`, or sooner for a holder
    /// that has no pidfd or is to be measured.
    pub fn next_tick(&mut self, period: Duration, next_look: Moment) -> Instant {
        let now = Instant::now();
        let next_tick = self.next_tick.filter(|&time| time > now).unwrap_or(now + period);
        self.next_tick = Some(next_tick);
        let next_tick = match next_look {
            Moment::NEVER => next_tick,
            due => next_tick.min(now + due.left(Moment::now()).max(POLL_EVERY)),
        };
        let lacks_pidfd = self.holders.values().any(|holder| holder.pidfd.is_none());
        if lacks_pidfd { next_tick.min(now + POLL_EVERY) } else { next_tick }
    }
}
