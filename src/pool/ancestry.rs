//! Nested work: a process whose live ancestor holds a ticket rides on that ticket.

use std::io;
use std::os::unix::process::parent_id;

use super::driver::Transaction;
use super::store::files::live_command;
use super::store::tickets::Tickets;
use crate::host::process;
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::machine::Event;
use crate::policy::operation::Stage;
use crate::policy::pool::Pool;

/// Who this process descends from. It is gathered before the table is locked, since `/proc` can be slow.
#[derive(Default)]
pub struct Ancestry {
    /// This process first. Empty if nobody holds a ticket.
    pids: Vec<u32>,
    /// Whether the line of ancestors could be followed to its top.
    is_complete: bool,
    inherited: Vec<u32>,
}

/// The tickets of a process and its ancestors.
#[derive(Clone, Copy, Debug, Default)]
pub struct AncestorsTickets {
    pub highest: Option<Pool>,
    /// Whether one of them was admitted, even if it has since yielded its ticket.
    pub was_admitted: bool,
    /// Whether this is a step of an operation that is exempt.
    pub is_exempt: bool,
    /// The niceness of the operation whose step this is.
    pub niceness: u8,
}

impl Ancestry {
    pub fn trace(tickets: &Tickets) -> io::Result<Self> {
        if !tickets.any_held()? {
            return Ok(Self::default());
        }
        let (pids, is_complete) = process::ancestors();
        Ok(Self { pids, is_complete, inherited: tickets.inherited() })
    }

    /// For a step, whose parent is the service that has the ticket. Each further ancestor would cost a read of `/proc`.
    pub fn of_a_step(tickets: &Tickets) -> Self {
        Self {
            pids: vec![std::process::id(), parent_id()],
            is_complete: false,
            inherited: tickets.inherited(),
        }
    }

    pub fn saw_any_holder(&self) -> bool {
        !self.pids.is_empty()
    }

    /// Whether this process or an ancestor holds a ticket.
    pub fn has_a_holder(&self, tickets: &Tickets) -> io::Result<bool> {
        Ok(tickets.all()?.iter().any(|(.., pid)| pid.is_some_and(|pid| self.pids.contains(&pid))))
    }

    /// What is held on entering `stage`. The first entry of our own operation may make way for it.
    pub fn enter(&self, transaction: &mut Transaction, stage: Stage) -> io::Result<AncestorsTickets> {
        if transaction.seats.unread().idle > 0 {
            transaction.read_backlog_for(self.pids.iter().chain(&self.inherited).copied())?;
        }
        let mut held = AncestorsTickets::default();
        let mut yielding = Vec::new();
        for (seat, entry) in transaction.seats.holders().filter(|(_, entry)| entry.holds_lock()) {
            if !self.is_above(entry, transaction.tickets)? {
                continue;
            }
            held.was_admitted = true;
            if entry.yields_to(stage) {
                if stage == Stage::Step {
                    (held.is_exempt, held.niceness) = (entry.is(Flags::EXEMPT), entry.niceness);
                }
                yielding.push(seat);
            } else if entry.state != State::Yielded {
                held.highest = held.highest.max(Some(entry.pool));
            }
        }
        for seat in yielding {
            transaction.step(Event::Yielded(seat))?;
        }
        Ok(held)
    }

    /// Whether `holder` is this process, or one of its ancestors.
    fn is_above(&self, holder: &Entry, tickets: &Tickets) -> io::Result<bool> {
        let is_inherited = self.inherited.contains(&(holder.id as u32));
        // If no lock was held, the only holders are commands that have closed their descriptors.
        let may_be_above =
            if self.saw_any_holder() { self.pids.contains(&holder.pid) } else { holder.birth.is_some() };
        if !is_inherited && !may_be_above {
            return Ok(false);
        }
        // The entry's pid may have been reused, so only the kernel's word counts.
        let Some(lock) = tickets.holder(holder.pool, holder.id)? else {
            return Ok(live_command(holder).is_some_and(|pid| process::ancestors().0.contains(&pid)));
        };
        if lock.pid == Some(std::process::id()) {
            // This process brought the ticket along through an `exec`, and must keep it through the next.
            tickets.keep()?;
        }
        // Where `/proc` or a PID namespace hides our ancestors, having the holder's descriptor shows descent instead.
        Ok(match lock.pid {
            Some(pid) => self.pids.contains(&pid) || is_inherited && !self.is_complete,
            None => is_inherited,
        })
    }
}
