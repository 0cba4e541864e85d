//! The watcher: the one waiter that hears holders end, and looks after the queue.
//!
//! Nobody announces a release, since a holder is git by then. The watcher keeps a pidfd for each holder
//! of a pool in which somebody waits, and leaves a heartbeat so that it can be replaced.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};

use super::bell::Rope;
use super::layout::Header;
use super::transaction::Transaction;
use crate::policy::seat::{Seat, State};
use crate::sys::clock::Moment;
use crate::sys::fd::Watch;
use crate::sys::folder::Folder;
use crate::sys::process;

/// A watcher whose heartbeat is older than this has been stopped.
const SILENT: Duration = Duration::from_secs(1);
/// How often the locks of all holders are checked, in case one has closed its descriptor.
const SWEEP_EVERY: Duration = Duration::from_millis(500);
/// How often a holder that has no pidfd is checked.
const BLIND_TICK: Duration = Duration::from_millis(20);
/// Descriptors that are left free for everything else.
const SPARE_DESCRIPTORS: u64 = 64;

struct Holder {
    /// `None` on old kernels, under seccomp, and across PID namespaces.
    pidfd: Option<OwnedFd>,
    /// Whether the kernel has confirmed that `pidfd` is the process that has the lock.
    confirmed: bool,
    ended: bool,
}

#[derive(Default)]
pub struct Watcher {
    pub on_duty: bool,
    holders: BTreeMap<u64, Holder>,
    swept: Option<Instant>,
    next_tick: Option<Instant>,
}

/// Whether a watcher is alive and at work.
pub fn is_watched(header: &Header, folder: &Folder, now: Moment) -> bool {
    header.watcher != 0
        && now.since(header.heartbeat) < SILENT
        && matches!(Rope::find(folder, header.watcher), Ok(Some(_)))
}

impl Watcher {
    /// If this process is the watcher, frees the seats of holders that have ended.
    pub fn attend(&mut self, table: &mut Transaction) -> io::Result<()> {
        if table.header.watcher != table.me {
            return Ok(());
        }
        let sweep = self.swept.is_none_or(|time| time.elapsed() >= SWEEP_EVERY);
        if sweep {
            self.swept = Some(Instant::now());
            table.tidy()?;
        }
        let unsure = |seat: &Seat| {
            self.holders.get(&seat.id).is_some_and(|holder| holder.ended || holder.pidfd.is_none())
        };
        table.check_holders(|seat| sweep || seat.state() == State::Granted || unsure(seat))
    }

    /// Takes the watch if nobody keeps it. Whoever then has it learns of every holder that matters.
    pub fn volunteer(&mut self, table: &mut Transaction) -> io::Result<()> {
        self.on_duty = table.header.watcher == table.me
            || table.waiting_watcher().is_none()
            || !is_watched(table.header, table.folder, table.now);
        if !self.on_duty {
            self.holders.clear();
            return Ok(());
        }
        if table.header.watcher != table.me {
            table.depose_watcher()?;
        }
        (table.header.watcher, table.header.heartbeat) = (table.me, table.now);
        let room =
            getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft.saturating_sub(SPARE_DESCRIPTORS));
        let mut known = std::mem::take(&mut self.holders);
        for seat in table.seats.counted().filter(|seat| table.seats.queued(seat.pool()) > 0) {
            let holder = match known.remove(&seat.id) {
                // It is still seated after its process ended, so the pidfd was somebody else's.
                Some(holder) if holder.ended => Holder { pidfd: None, confirmed: true, ended: false },
                Some(holder) if holder.confirmed || !seat.holds_lock() => holder,
                _ if self.holders.len() as u64 >= room => {
                    Holder { pidfd: None, confirmed: true, ended: false }
                }
                _ => follow(table, seat)?,
            };
            self.holders.insert(seat.id, holder);
        }
        Ok(())
    }

    pub fn watches(&self) -> impl Iterator<Item = Watch> {
        self.holders.values().filter_map(|holder| Some(Watch::new(holder.pidfd.as_ref()?, libc::POLLIN)))
    }

    /// Takes in what became of [`Watcher::watches`].
    pub fn note(&mut self, watches: &[Watch]) {
        for (holder, watch) in self.holders.values_mut().filter(|holder| holder.pidfd.is_some()).zip(watches)
        {
            holder.ended = watch.fired();
        }
    }

    /// When the table must be visited although nothing has happened: once a `tick`, or sooner for a holder
    /// that has no pidfd.
    pub fn next_round(&mut self, tick: Duration) -> Instant {
        let now = Instant::now();
        let next_tick =
            *self.next_tick.insert(self.next_tick.filter(|&time| time > now).unwrap_or(now + tick));
        let blind = self.holders.values().any(|holder| holder.pidfd.is_none());
        if blind { next_tick.min(now + BLIND_TICK) } else { next_tick }
    }
}

fn follow(table: &Transaction, seat: &Seat) -> io::Result<Holder> {
    if !seat.holds_lock() {
        // Until it has its lock, the pid that it gave is the best guess.
        return Ok(Holder { pidfd: process::pidfd(seat.pid).ok(), confirmed: false, ended: false });
    }
    let holder = || io::Result::Ok(table.tickets.holder(seat.pool(), seat.id)?.and_then(|held| held.pid));
    let pidfd = holder()?.and_then(|pid| process::pidfd(pid).ok());
    // If the lock is still there, its holder had not ended, so the pid had not been reused.
    let pidfd = if holder()?.is_some() { pidfd } else { None };
    Ok(Holder { pidfd, confirmed: true, ended: false })
}

impl Transaction<'_> {
    /// The watcher's seat, unless it has left the queue.
    fn waiting_watcher(&self) -> Option<usize> {
        self.seats.find(self.header.watcher).filter(|&index| self.seats[index].queued())
    }

    /// A watcher that has fallen silent is neither granted a ticket nor appointed again until it stirs.
    fn depose_watcher(&mut self) -> io::Result<()> {
        let Some(index) = self.waiting_watcher() else { return Ok(()) };
        self.seats.set(index, State::Dozing);
        self.check(index)
    }

    /// Makes sure that a queue has a watcher, and wakes it if there is `news` of whom to watch.
    pub fn keep_watched(&mut self, news: bool) -> io::Result<()> {
        if let Some(index) = self.waiting_watcher()
            && (!news || self.ring(index)?)
        {
            return Ok(());
        }
        self.header.watcher = 0;
        // The youngest waiter stays longest, so the watch changes hands least.
        let youngest = |seats: &[Seat]| {
            (0..seats.len())
                .filter(|&index| seats[index].queued())
                .max_by_key(|&index| (seats[index].state() == State::Waiting, seats[index].id))
        };
        while let Some(index) = youngest(self.seats) {
            if self.ring(index)? {
                (self.header.watcher, self.header.heartbeat) = (self.seats[index].id, self.now);
                break;
            }
        }
        Ok(())
    }
}
