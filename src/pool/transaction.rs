//! Changing the table under its lock: finding the dead, granting tickets, and waking those concerned.

use std::io;
use std::time::Duration;

use anyhow::Result;

use super::Pools;
use super::bell::{self, Rope};
use super::layout::{Header, MAX_SEATS};
use super::table::Table;
use super::tickets::Tickets;
use crate::config::Plan;
use crate::policy::queue::Door;
use crate::policy::rules::Pool;
use crate::policy::seat::{Seat, State};
use crate::policy::seating::Seating;
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;

/// A waiter that has not taken up its grant in this time is stopped, and is passed over.
const GRANT_LAPSES: Duration = Duration::from_secs(1);
/// The most seats that one arrival checks for life, unless it finds its way barred.
const TIDY: usize = 16;
/// The most bells that are held open, to be rung once the lock is free.
const MOST_ROPES: usize = 16;

pub struct Transaction<'a> {
    pub header: &'a mut Header,
    pub seats: &'a mut Seating,
    pub tickets: &'a mut Tickets,
    pub folder: &'a Folder,
    pub plan: &'a Plan,
    pub now: Moment,
    /// The seat of this process; 0 if it has none.
    pub me: u64,
    ropes: &'a mut Vec<Rope>,
    /// The pools in which a ticket was granted.
    granted: [bool; Pool::ALL.len()],
}

impl Pools {
    /// Runs `work` on the whole table, then grants whatever that has made possible.
    pub(super) fn transact<T>(&mut self, work: impl FnMut(&mut Transaction) -> io::Result<T>) -> Result<T> {
        self.run_transaction(true, work)
    }

    /// For an operator's command, whose config need not be the clients'. It leaves all granting to the watcher.
    pub(super) fn administer<T>(&mut self, work: impl FnMut(&mut Transaction) -> io::Result<T>) -> Result<T> {
        self.run_transaction(false, work)
    }

    fn run_transaction<T>(
        &mut self,
        decides: bool,
        mut work: impl FnMut(&mut Transaction) -> io::Result<T>,
    ) -> Result<T> {
        let mut ropes = Vec::new();
        let result = self.exclusively(|pools| {
            let mut transaction = Transaction::begin(pools, &mut ropes, decides)?;
            let result = work(&mut transaction)?;
            if decides { transaction.finish() } else { transaction.keep_watched(true) }?;
            pools.table.write().map(|()| result)
        });
        ropes.into_iter().for_each(Rope::pull);
        result
    }
}

impl<'a> Transaction<'a> {
    fn begin(pools: &'a mut Pools, ropes: &'a mut Vec<Rope>, decides: bool) -> io::Result<Self> {
        pools.table.read()?;
        let Pools { setup, table: Table { header, seats, .. }, tickets, folder, planned } = pools;
        let plan = planned.follow(setup, header);
        for (pool, plan) in plan.pools().filter(|_| decides) {
            header.pools[pool as usize].controller.conform(&plan.rules.strategy);
        }
        let now = Moment::now();
        let mut table =
            Self { header, seats, tickets, folder, plan, now, me: 0, ropes, granted: Default::default() };
        if table.header.suspect != 0 {
            table.repair()?;
        }
        Ok(table)
    }

    fn finish(mut self) -> io::Result<()> {
        self.dispatch()?;
        let mut news = false;
        for pool in Pool::ALL {
            let (state, queued) = (&mut self.header.pools[pool as usize], self.seats.queued(pool));
            news |= queued > 0 && (self.granted[pool as usize] || state.queued == 0);
            state.queued = queued;
        }
        self.keep_watched(news)
    }

    pub fn add(&mut self, seat: Seat) -> io::Result<usize> {
        self.header.last_id = self.header.last_id.max(seat.id);
        // An error ends the transaction with nothing written.
        Some(self.seats.add(seat))
            .filter(|&index| index < MAX_SEATS)
            .ok_or_else(|| io::Error::other("the table is full"))
    }

    /// `None` if the pool is off.
    pub fn door(&self, pool: Pool) -> Option<Door<'a>> {
        Some(self.header.door(pool, &self.plan.pool(pool)?.rules, self.now))
    }

    /// Grants every ticket that can be granted, and wakes only those who get one.
    pub fn dispatch(&mut self) -> io::Result<()> {
        for pool in Pool::ALL {
            let Some(door) = self.door(pool) else { continue };
            let mut again = self.seats.queued(pool) > 0;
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
        let seat = &self.seats[index];
        if !seat.holds_lock() {
            bell::take_down(self.folder, seat.id);
            self.header.pools[seat.pool() as usize].departed += u64::from(seat.state() != State::Evicted);
        }
        self.seats.set(index, State::Free);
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
            self.seats.set(index, State::Dozing);
            self.ring(index)?;
        }
        Ok(())
    }

    /// Checks those of the holders that count against a limit and are `wanted`.
    pub fn check_holders(&mut self, wanted: impl Fn(&Seat) -> bool) -> io::Result<()> {
        let holders = self.seats.holders().filter(|(_, seat)| seat.counts() && wanted(seat));
        let indices: Vec<usize> = holders.map(|(index, _)| index).collect();
        indices.into_iter().try_for_each(|index| self.check(index))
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
