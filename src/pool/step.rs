//! One visit of a request to the table: join, take the ticket, give up, or go on waiting.

use std::io;
use std::time::Duration;

use super::bell::{self, Bell};
use super::label::Label;
use super::lineage::Lineage;
use super::request::{Outcome, Progress, Refusal, Request};
use super::transaction::Transaction;
use super::watch::Watcher;
use crate::policy::queue::Door;
use crate::policy::seat::{BEGUN, Seat, State};
use crate::sys::folder::Folder;

/// A full queue is searched for dead waiters at most this often, so that refusals stay quick.
const WAITERS_CHECKED_EVERY: Duration = Duration::from_millis(250);

/// What a request keeps between visits.
pub struct Visitor<'a> {
    pub request: &'a Request,
    pub lineage: Lineage,
    /// 0 until it has joined.
    pub id: u64,
    pub bell: Option<Bell>,
    pub watcher: Watcher,
    pub hung_up: bool,
    pub took_ticket: bool,
    /// How long after its arrival the client is next told how things stand.
    pub next_notice: Duration,
}

pub enum Step {
    Done(Outcome),
    Wait { seat: usize, notice: Option<Progress>, timeout: Duration },
}

impl Visitor<'_> {
    pub fn step(&mut self, table: &mut Transaction) -> io::Result<Step> {
        let pool = self.request.pool;
        table.me = self.id;
        let seat = table.seats.find(self.id);
        if std::mem::take(&mut self.took_ticket) {
            // We are here again, so it came from a table that had been replaced, and does not count.
            table.tickets.give_back(pool, self.id);
        }
        if self.hung_up {
            table.header.pools[pool as usize].departed += 1;
            return Ok(self.leave(table, seat, Outcome::Left));
        }
        let Some(door) = table.door(pool) else {
            // This keeps a ticket that the process brought along through an `exec`.
            table.standing(&self.lineage, false)?;
            return Ok(self.leave(table, seat, Outcome::Covered));
        };
        let waiting = seat.filter(|&index| !table.seats[index].holds_lock());
        let index = match waiting {
            Some(index) => index,
            None => {
                free(table, seat);
                let standing = table.standing(&self.lineage, self.request.pack_stage)?;
                // A first stage rides on any ticket; a pack stage waits only for a later pool.
                if standing.under.is_some_and(|held| held >= pool || !self.request.pack_stage) {
                    return Ok(self.leave(table, None, Outcome::Covered));
                }
                self.join(table, &door, standing.begun)?
            }
        };
        match table.seats[index].state() {
            State::Evicted => return Ok(self.refuse(table, index, true)),
            State::Dozing => table.seats.set(index, State::Waiting),
            _ => {}
        }
        self.watcher.attend(table)?;
        table.dispatch()?;

        let arriving = waiting.is_none();
        let timed_out = self.request.arrived.elapsed() >= door.rules.timeout;
        let unwatched = arriving && table.header.pools[pool as usize].queued == 0;
        if table.seats[index].queued() && (timed_out || unwatched) {
            table.check_holders(|seat| seat.pool() == pool)?;
            table.dispatch()?;
        }
        if table.seats[index].queued() && timed_out {
            return Ok(self.refuse(table, index, false));
        }
        if table.seats[index].queued() && arriving && !make_room(table, &door, index)? {
            return Ok(self.refuse(table, index, true));
        }
        if table.seats[index].state() == State::Granted {
            let outcome = self.take_ticket(table.tickets, table.header, &table.seats[index])?;
            table.seats.set(index, State::Running);
            return Ok(self.leave(table, None, outcome));
        }
        self.wait(table, &door, index)
    }

    fn join(&mut self, table: &mut Transaction, door: &Door, begun: bool) -> io::Result<usize> {
        let request = self.request;
        table.tidy()?;
        if self.id == 0 {
            self.id = table.now.0.max(table.header.last_id + 1);
            table.me = self.id;
        }
        let mut seat = Seat::new(
            self.id,
            request.pool,
            if request.exempt { State::Granted } else { State::Waiting },
            table.now,
        );
        (seat.client, seat.repo, seat.pid) = (request.client_key(), request.repo_key(), std::process::id());
        seat.flags = request.flags | if begun { BEGUN } else { 0 };
        seat.turn = door.turn_for(&table.header.pools[request.pool as usize].turns, table.seats, seat.client);
        let index = table.add(seat)?;
        Label::write(table.folder, index, self.id, request);
        Ok(index)
    }

    fn wait(&mut self, table: &mut Transaction, door: &Door, index: usize) -> io::Result<Step> {
        if self.bell.as_ref().is_none_or(Bell::is_unlinked) {
            self.bell = Some(Bell::hang(table.folder, self.id)?);
        }
        self.watcher.volunteer(table)?;
        let (seats, waited) = (&*table.seats, self.request.arrived.elapsed());
        let notice = (waited >= self.next_notice).then(|| Progress {
            place: door.place(seats, &seats[index]),
            length: seats.queued(door.pool) as u32,
            obstacle: door.obstacle(&door.occupancy(seats), &seats[index]),
            waited,
        });
        Ok(Step::Wait { seat: index, notice, timeout: door.rules.timeout })
    }

    fn refuse(&mut self, table: &mut Transaction, index: usize, queue_full: bool) -> Step {
        let pool = self.request.pool;
        let state = &mut table.header.pools[pool as usize];
        *(if queue_full { &mut state.refused_full } else { &mut state.refused_timeout }) += 1;
        let pause = table.header.pause.remaining(table.now).filter(|_| !table.seats[index].is(BEGUN));
        let queue = table.seats.iter().filter(|seat| seat.pool() == pool && seat.queued());
        let longest_wait = queue.map(|seat| table.now.since(seat.since)).max().unwrap_or_default();
        let backlog = pause
            .map_or(longest_wait, |left| if left == Duration::MAX { Duration::from_secs(60) } else { left });
        // Spread by id, so that clients refused together do not come back together.
        let retry_after = Duration::from_secs(backlog.as_secs().clamp(5, 3600) + self.id % 5);
        let refusal = Refusal {
            queue_full,
            paused: pause.is_some(),
            waited: self.request.arrived.elapsed(),
            retry_after,
        };
        self.leave(table, Some(index), Outcome::Refused(refusal))
    }

    fn leave(&mut self, table: &mut Transaction, seat: Option<usize>, outcome: Outcome) -> Step {
        free(table, seat);
        self.take_bell_down(table.folder);
        Step::Done(outcome)
    }

    pub fn take_bell_down(&mut self, folder: &Folder) {
        if self.bell.take().is_some() {
            bell::take_down(folder, self.id);
        }
    }
}

fn free(table: &mut Transaction, seat: Option<usize>) {
    if let Some(index) = seat {
        table.seats.set(index, State::Free);
    }
}

/// Whether the queue has, or can be given, room for `newcomer`.
fn make_room(table: &mut Transaction, door: &Door, newcomer: usize) -> io::Result<bool> {
    if door.overflow(table.seats, newcomer).is_none() {
        return Ok(true);
    }
    if table.now.since(table.header.waiters_checked) >= WAITERS_CHECKED_EVERY {
        table.header.waiters_checked = table.now;
        for index in 0..table.seats.len() {
            if table.seats[index].pool() == door.pool && table.seats[index].state() != State::Yielded {
                table.check(index)?;
            }
        }
        table.dispatch()?;
    }
    match door.overflow(table.seats, newcomer).filter(|_| table.seats[newcomer].queued()) {
        Some(victim) if victim == newcomer => Ok(false),
        Some(victim) => {
            table.seats.set(victim, State::Evicted);
            table.ring(victim).map(|_| true)
        }
        None => Ok(true),
    }
}
