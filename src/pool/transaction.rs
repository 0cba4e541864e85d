//! Changing the table under its lock: finding the dead, granting tickets, and waking those concerned.

use std::io;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::Pools;
use super::bell::{self, Rope};
use super::layout::{Header, MAX_SEATS};
use super::table::Table;
use super::tickets::Tickets;
use crate::config::Plan;
use crate::policy::queue::Door;
use crate::policy::rules::Pool;
use crate::policy::seat::{Seat, State};
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;

/// A waiter that has not taken up its grant in this time is stopped, and is passed over.
const GRANT_LAPSES: Duration = Duration::from_secs(1);
/// The most seats that one arrival checks for life, unless it finds its way barred.
const TIDY: usize = 16;
/// The most bells that are held open, to be rung once the lock is free.
const MOST_ROPES: usize = 16;
const MOST_RESTARTS: u32 = 8;

pub struct Transaction<'a> {
    pub header: &'a mut Header,
    pub seats: &'a mut Vec<Seat>,
    pub tickets: &'a mut Tickets,
    pub folder: &'a Folder,
    pub plan: &'a Plan,
    pub now: Moment,
    /// The seat of this process; 0 if it has none.
    pub me: u64,
    ropes: Vec<Rope>,
    /// The pools in which a ticket was granted.
    granted: [bool; 4],
}

/// Frees the table even if the work panics.
struct Locked<'a>(&'a mut Pools);

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.0.table.unlock();
    }
}

impl Pools {
    /// Runs `work` on the table, then grants whatever that has made possible. If the table was replaced
    /// meanwhile, `work` runs again on the new one.
    pub(super) fn transact<T>(
        &mut self,
        mut work: impl FnMut(&mut Transaction) -> io::Result<T>,
    ) -> Result<T> {
        for _ in 0..MOST_RESTARTS {
            let done = self.attempt(&mut work);
            // Whoever replaces a table looks for tickets afterwards, and we look at the table after
            // taking ours: one of the two must notice the other.
            if !self.table.is_unlinked() {
                let done = done.with_context(|| format!("cannot use {}", self.folder.path().display()))?;
                if let Some(result) = done {
                    return Ok(result);
                }
            }
            self.reconnect()?;
        }
        bail!("the table in {} keeps being replaced", self.folder.path().display())
    }

    pub(super) fn reconnect(&mut self) -> Result<()> {
        self.folder = Folder::open_or_make(&self.setup.state_dir)?;
        self.table = Table::open(&self.folder)?;
        Ok(self.tickets.reopen(&self.folder)?)
    }

    fn attempt<T>(
        &mut self,
        work: &mut impl FnMut(&mut Transaction) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        if !self.table.lock()? {
            return self.table.replace(&self.folder).map(|()| None);
        }
        let locked = Locked(self);
        locked.0.table.read()?;
        locked.0.replan();
        let Pools { table, tickets, folder, planned: Some((_, plan)), .. } = &mut *locked.0 else {
            return Ok(None);
        };
        let (header, seats) = (&mut *table.header, &mut table.seats);
        let now = Moment::now();
        let mut transaction = Transaction {
            header,
            seats,
            tickets,
            folder,
            plan,
            now,
            me: 0,
            ropes: Vec::new(),
            granted: [false; 4],
        };
        transaction.begin()?;
        let result = work(&mut transaction)?;
        let ropes = transaction.finish()?;
        table.write()?;
        drop(locked);
        ropes.into_iter().for_each(Rope::pull);
        Ok(Some(result))
    }
}

impl<'a> Transaction<'a> {
    fn begin(&mut self) -> io::Result<()> {
        for (pool, plan) in self.plan.pools() {
            self.header.pools[pool as usize].controller.conform(&plan.rules.strategy);
        }
        if self.header.suspect != 0 { self.repair() } else { Ok(()) }
    }

    fn finish(mut self) -> io::Result<Vec<Rope>> {
        self.dispatch()?;
        let queued = self.queue_lengths();
        let mut news = false;
        for ((state, queued), granted) in self.header.pools.iter_mut().zip(queued).zip(self.granted) {
            news |= queued > 0 && (granted || state.queued == 0);
            state.queued = queued;
        }
        self.keep_watched(news)?;
        Ok(self.ropes)
    }

    pub fn queue_lengths(&self) -> [u64; 4] {
        let mut queued = [0; 4];
        self.seats.iter().filter(|seat| seat.queued()).for_each(|seat| queued[seat.pool() as usize] += 1);
        queued
    }

    pub fn find(&self, id: u64) -> Option<usize> {
        self.seats.iter().position(|seat| seat.id == id && seat.state() != State::Free)
    }

    pub fn add(&mut self, seat: Seat) -> io::Result<usize> {
        self.header.last_id = self.header.last_id.max(seat.id);
        if let Some(index) = self.seats.iter().position(|seat| seat.state() == State::Free) {
            self.seats[index] = seat;
            return Ok(index);
        }
        if self.seats.len() == MAX_SEATS {
            return Err(io::Error::other("the table is full"));
        }
        self.seats.push(seat);
        Ok(self.seats.len() - 1)
    }

    /// `None` if the pool is off.
    pub fn door(&self, pool: Pool) -> Option<Door<'a>> {
        Some(self.header.door(pool, &self.plan.pool(pool)?.rules, self.now))
    }

    /// Grants every ticket that can be granted, and wakes only those who get one.
    pub fn dispatch(&mut self) -> io::Result<()> {
        let queued = self.queue_lengths();
        for pool in Pool::ALL.into_iter().filter(|&pool| queued[pool as usize] > 0) {
            let Some(door) = self.door(pool) else { continue };
            let mut again = true;
            while std::mem::take(&mut again) {
                for index in door.admit(&mut self.header.pools[pool as usize].turns, self.seats) {
                    self.granted[pool as usize] = true;
                    again |= !self.ring(index)?;
                }
            }
        }
        Ok(())
    }

    /// Wakes a waiter. If it is dead, frees its seat and returns false.
    pub fn ring(&mut self, index: usize) -> io::Result<bool> {
        if self.seats[index].id == self.me {
            return Ok(true);
        }
        match Rope::find(self.folder, self.seats[index].id)? {
            Some(rope) if self.ropes.len() < MOST_ROPES => self.ropes.push(rope),
            Some(rope) => rope.pull(),
            None => self.bury(index),
        }
        Ok(self.seats[index].state() != State::Free)
    }

    fn bury(&mut self, index: usize) {
        let seat = &mut self.seats[index];
        if !seat.holds_lock() {
            bell::take_down(self.folder, seat.id);
            self.header.pools[seat.pool() as usize].departed += u64::from(seat.state() != State::Evicted);
        }
        seat.set(State::Free);
    }

    /// Asks the kernel whether a seat's process lives, and frees the seat if not.
    pub fn check(&mut self, index: usize) -> io::Result<()> {
        let seat = self.seats[index];
        if seat.state() == State::Free || seat.id == self.me {
            return Ok(());
        }
        if !is_alive(&seat, self.tickets, self.folder)? {
            self.bury(index);
        } else if seat.state() == State::Granted && self.now.since(seat.since) > GRANT_LAPSES {
            self.seats[index].set(State::Dozing);
            self.ring(index)?;
        }
        Ok(())
    }

    pub fn check_all(&mut self, wanted: impl Fn(&Seat) -> bool) -> io::Result<()> {
        for index in 0..self.seats.len() {
            if wanted(&self.seats[index]) {
                self.check(index)?;
            }
        }
        Ok(())
    }

    /// Checks a few seats in rotation. Nobody frees a seat when its work ends, so this bounds the table.
    pub fn tidy(&mut self) -> io::Result<()> {
        for _ in 0..self.seats.len().min(TIDY) {
            self.header.tidy_cursor = (self.header.tidy_cursor + 1) % self.seats.len() as u64;
            self.check(self.header.tidy_cursor as usize)?;
        }
        Ok(())
    }
}

pub fn is_alive(seat: &Seat, tickets: &Tickets, folder: &Folder) -> io::Result<bool> {
    if seat.holds_lock() {
        return Ok(tickets.holder(seat.pool(), seat.id)?.is_some());
    }
    Ok(Rope::find(folder, seat.id)?.is_some())
}
