//! Changing the table under its lock: freeing the seats of the dead, granting tickets, and waking those concerned.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use super::accounting::{Finished, Spent};
use super::store::files::{Files, is_alive};
use super::store::header::{Header, MAX_SEATS};
use super::store::labels::Label;
use super::store::notes::Notes;
use super::store::takeover::OldTable;
use super::store::tickets::Tickets;
use super::store::wake::{self, Waker};
use crate::config::{Mode, Plan};
use crate::history::{CacheResult, End};
use crate::host::process::is_receive_pack;
use crate::policy::cost::SMALL_CPU;
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::operation::{Kind, Stage};
use crate::policy::pool::{PerPool, Pool};
use crate::policy::scheduler::Scheduler;
use crate::policy::seats::Seats;
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;

/// A waiter that has not taken up its grant in this time is stopped, and is passed over.
const GRANT_LAPSES: Duration = Duration::from_secs(1);
/// The most seats that one arrival checks for life, unless it has to wait.
const REAPED_AT_ONCE: usize = 16;
/// The most wake FIFOs that are held open, to be written once the lock is free.
const MOST_DEFERRED: usize = 16;

/// Ended entries are recorded once there are this many, or the first is this old.
const RECORDED_AT_ONCE: u64 = 12;
const RECORDED_WITHIN: Duration = Duration::from_secs(2);
/// In `active_at_ms` of an ended entry, which otherwise has how long it ran.
const UNTIMED: u32 = u32::MAX;

/// What is left to do once the lock is free.
#[derive(Default)]
pub struct Deferred {
    pub wakers: Vec<Waker>,
    pub finished: Vec<Finished>,
}

pub struct Transaction<'a> {
    pub header: &'a mut Header,
    pub seats: &'a mut Seats,
    pub tickets: &'a mut Tickets,
    pub folder: &'a Folder,
    /// `None` for an operator's command. Its config need not be the clients', so it grants nothing.
    pub plan: Option<&'a Plan>,
    pub now: Moment,
    /// The id of this process's own entry; 0 if it has none.
    pub own_id: u64,
    pub deferred: &'a mut Deferred,
    has_granted: PerPool<bool>,
    old_table: Option<OldTable>,
}

impl<'a> Transaction<'a> {
    /// On a table that is locked and has just been read.
    pub fn begin(
        files: &'a mut Files,
        plan: Option<&'a Plan>,
        deferred: &'a mut Deferred,
    ) -> io::Result<Self> {
        let mut transaction = Self {
            header: &mut files.table.header,
            seats: &mut files.table.seats,
            tickets: &mut files.tickets,
            folder: &files.folder,
            plan,
            now: Moment::now(),
            own_id: 0,
            deferred,
            has_granted: PerPool::default(),
            old_table: None,
        };
        if transaction.header.needs_repair != 0 {
            transaction.old_table = OldTable::open(transaction.folder);
            transaction.repair()?;
        }
        if let Some(plan) = plan {
            transaction.header.conform(plan);
            transaction.header.is_unenforced = (plan.mode != Mode::Enforce).into();
        }
        Ok(transaction)
    }

    /// Grants whatever has become possible, and makes sure that a queue has a watcher.
    pub fn finish(mut self) -> io::Result<()> {
        self.dispatch()?;
        let Header { ended, first_ended, .. } = *self.header;
        if self.plan.is_some()
            && (ended >= RECORDED_AT_ONCE || ended > 0 && self.now.since(first_ended) >= RECORDED_WITHIN)
        {
            self.record_ended();
        }
        // After an operator's command, the granting is left to the watcher.
        let mut has_news = self.plan.is_none();
        for pool in Pool::all() {
            let (state, queued) = (&mut self.header.pools[pool], self.seats.queued(pool));
            has_news |= queued > 0 && (self.has_granted[pool] || state.queued == 0);
            state.queued = queued.into();
        }
        if let Some(old_table) = self.old_table.take() {
            self.header.needs_repair = old_table.hand_on(self.folder, self.header).into();
        }
        match self.watchers_seat() {
            Some(seat) if !has_news || self.wake(seat)? => Ok(()),
            _ => self.appoint_watcher(),
        }
    }

    /// `None` if the pool is off.
    pub fn scheduler(&self, pool: Pool) -> Option<Scheduler<'a>> {
        Some(self.header.scheduler(pool, &self.plan?.pool(pool)?.rules, self.now))
    }

    /// Fails if the table cannot take another entry, which ends the transaction with nothing written.
    pub fn reserve(&mut self, id: u64) -> io::Result<()> {
        self.header.last_id = self.header.last_id.max(id);
        if self.seats.count() < MAX_SEATS { Ok(()) } else { Err(io::Error::other("the table is full")) }
    }

    /// Grants every ticket that can be granted, and wakes only those who get one.
    pub fn dispatch(&mut self) -> io::Result<()> {
        for pool in Pool::all() {
            // A grant that went to a dead waiter is free to be granted again.
            let mut again = self.seats.queued(pool) > 0;
            while std::mem::take(&mut again)
                && let Some(scheduler) = self.scheduler(pool)
            {
                for seat in scheduler.grant(&mut self.header.pools[pool].turns, self.seats) {
                    self.has_granted[pool] = true;
                    again |= !self.wake(seat)?;
                }
            }
        }
        Ok(())
    }

    /// Wakes a waiter. If it is dead, frees its seat and returns false.
    pub fn wake(&mut self, seat: usize) -> io::Result<bool> {
        if self.seats[seat].id != self.own_id {
            match Waker::open(self.folder, self.seats[seat].id)? {
                Some(waker) if self.deferred.wakers.len() < MOST_DEFERRED => self.deferred.wakers.push(waker),
                Some(waker) => waker.wake(),
                None => self.remove_dead(seat),
            }
        }
        Ok(self.seats.get(seat).is_some_and(|entry| entry.state != State::Ended))
    }

    fn remove_dead(&mut self, seat: usize) {
        let entry = self.seats[seat];
        if entry.is(Flags::MEASURED) {
            self.header.costs.settle(entry.cost_key);
        }
        if !entry.holds_lock() {
            wake::remove(self.folder, entry.id);
            self.header.pools[entry.pool].counters.departed += u64::from(!entry.is_dismissed());
        }
        if entry.stage != Stage::Connect {
            return self.seats.free(seat);
        }
        // While anybody waits, the watcher hears a holder end at once.
        let is_timed = entry.state == State::Running && self.header.pools[entry.pool].queued > 0;
        let active_at_ms = if is_timed { self.now.since(entry.since).as_millis() as u32 } else { UNTIMED };
        if !entry.holds_lock() || entry.state == State::Yielded {
            Label::update(self.folder, seat, &entry, |notes| notes.note_end(End::Left));
        }
        self.seats.replace(seat, Some(Entry { state: State::Ended, active_at_ms, ..entry }));
        self.header.ended += 1;
        if self.header.ended == 1 {
            self.header.first_ended = self.now;
        }
    }

    /// Frees the seats of ended entries, and has a record made for each whose operation has none.
    pub fn record_ended(&mut self) {
        let ended = self.seats.iter().filter(|(_, entry)| entry.state == State::Ended);
        for (seat, entry) in ended.map(|(seat, entry)| (seat, *entry)).collect::<Vec<_>>() {
            self.seats.free(seat);
            if let Some(label) =
                Label::read(self.folder, seat, &entry).filter(|label| label.notes.is_recorded == 0)
            {
                let ran =
                    (entry.active_at_ms != UNTIMED).then(|| Duration::from_millis(entry.active_at_ms.into()));
                let duration = ran.map(|ran| ran + Duration::from_micros(label.notes.waited_micros));
                self.deferred
                    .finished
                    .push(Finished { label, spent: Spent { duration, ..Spent::default() } });
            }
        }
        self.header.ended = 0;
    }

    /// Changes the notes in the label of the entry `id`, and returns that label.
    pub fn note(&self, id: u64, change: impl FnOnce(&mut Notes)) -> Option<Label> {
        let seat = self.seats.find(id)?;
        Label::update(self.folder, seat, &self.seats[seat], change)
    }

    /// Has the scheduler remember a finished operation of the kind `cost_key`, if it was costly, and has it recorded.
    pub fn record(&mut self, cost_key: u32, finished: Finished) {
        if let Some(cpu) = finished
            .spent
            .cpu
            .filter(|&cpu| cpu > SMALL_CPU && finished.spent.cache != Some(CacheResult::Hit))
        {
            self.header.costs.remember(cost_key, cpu.as_millis() as u32, 0, self.now);
        }
        self.deferred.finished.push(finished);
    }

    /// Frees a seat if its process has ended, and takes back a grant that has lapsed.
    pub fn reap(&mut self, seat: usize) -> io::Result<()> {
        let Some(&entry) =
            self.seats.get(seat).filter(|entry| entry.id != self.own_id && entry.state != State::Ended)
        else {
            return Ok(());
        };
        if !is_alive(&entry, self.tickets, self.folder)? {
            self.remove_dead(seat);
        } else if entry.state == State::Granted && self.now.since(entry.since) > GRANT_LAPSES {
            self.seats.set_state(seat, State::Unresponsive);
            self.wake(seat)?;
        }
        Ok(())
    }

    /// Reaps those of the holders that count against a limit and are `wanted`.
    pub fn reap_holders(&mut self, wanted: impl Fn(&Entry) -> bool) -> io::Result<()> {
        let holders = self.seats.holders().filter(|(_, entry)| entry.counts() && wanted(entry));
        let seats: Vec<usize> = holders.map(|(seat, _)| seat).collect();
        seats.into_iter().try_for_each(|seat| self.reap(seat))
    }

    /// Reaps a few seats in rotation. Nobody frees a seat when its work ends, so this bounds the table.
    pub fn reap_some(&mut self) -> io::Result<()> {
        for _ in 0..self.seats.count().min(REAPED_AT_ONCE) {
            self.header.reap_cursor = (self.header.reap_cursor + 1) % self.seats.count() as u64;
            self.reap(self.header.reap_cursor as usize)?;
        }
        Ok(())
    }

    /// `None` if there is no watcher, or it has left the queue.
    pub fn watchers_seat(&self) -> Option<usize> {
        self.seats.find(self.header.watcher).filter(|&seat| self.seats[seat].is_queued())
    }

    /// Appoints the youngest waiter: it stays longest, so the watch changes hands least.
    fn appoint_watcher(&mut self) -> io::Result<()> {
        self.header.watcher = 0;
        let youngest = |seats: &Seats| {
            let waiters = seats.iter().filter(|(_, entry)| entry.is_queued());
            waiters.max_by_key(|(_, entry)| (entry.state == State::Waiting, entry.id)).map(|(seat, _)| seat)
        };
        while let Some(seat) = youngest(self.seats) {
            if self.wake(seat)? {
                (self.header.watcher, self.header.heartbeat) = (self.seats[seat].id, self.now);
                break;
            }
        }
        Ok(())
    }

    /// Rebuilds the entries from what the kernel knows, after damage, a replacement or an upgrade.
    fn repair(&mut self) -> io::Result<()> {
        let known: BTreeSet<(u64, bool)> = self
            .seats
            .iter()
            .filter(|(_, entry)| entry.state != State::Ended)
            .map(|(_, entry)| (entry.id, entry.holds_lock()))
            .collect();
        let unknown = self.tickets.all()?.into_iter().filter(|&(_, id, _)| !known.contains(&(id, true)));
        let mut holders: Vec<Entry> = unknown
            .map(|(pool, id, pid)| Entry {
                pid: pid.unwrap_or(0),
                flags: Flags::WRITES,
                kind: if pid.is_some_and(is_receive_pack) { Kind::Push } else { Kind::Command },
                ..Entry::new(id, pool, State::Running, self.now)
            })
            .collect();
        if let Some(old_table) = &self.old_table {
            old_table.describe(&mut holders);
        }
        for entry in holders {
            self.seats.find(entry.id).inspect(|&stale| self.seats.free(stale));
            self.reserve(entry.id)?;
            self.seats.add(entry);
        }
        // A waiter that finds its entry gone makes a new one, under its old id but with a new turn.
        for id in wake::ids(self.folder)? {
            self.header.last_id = self.header.last_id.max(id);
            match Waker::open(self.folder, id)? {
                Some(waker) if !known.contains(&(id, false)) => waker.wake(),
                Some(_) => {}
                None => wake::remove(self.folder, id),
            }
        }
        self.header.needs_repair = 0;
        Ok(())
    }
}
