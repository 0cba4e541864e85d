//! Finding operations by who or what they are for, and cancelling them.

use std::collections::BTreeMap;
use std::{fmt, io};

use anyhow::Result;

use crate::history::End;
use crate::host::accounts::Accounts;
use crate::host::process::upload_pack_above;
use crate::policy::entry::{Entry, State};
use crate::policy::machine::Event;
use crate::policy::operation::{OperationId, Stage};
use crate::policy::pattern::Requester;
use crate::policy::table::RefuseReason;
use crate::pool::Connection;
use crate::pool::driver::Transaction;
use crate::pool::ending::{AT_ONCE, Cause, Fate, end};
use crate::pool::store::files::is_alive;

pub struct Cancelled {
    pub id: OperationId,
    pub requester: Requester,
    pub fate: Fate,
}

impl fmt::Display for Cancelled {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let fate = match self.fate {
            Fate::Ended => "cancelled",
            Fate::LeftToFinish => "left to finish, since it may be updating refs:",
            Fate::OutOfReach => "out of reach:",
        };
        write!(out, "{fate} {}, {}", self.id, self.requester)
    }
}

/// The live entries of one operation.
struct LiveOperation {
    requester: Requester,
    seats: Vec<usize>,
}

fn find(
    transaction: &Transaction,
    is_wanted: impl Fn(OperationId, &Requester) -> bool,
) -> io::Result<BTreeMap<OperationId, LiveOperation>> {
    let accounts = Accounts::read();
    let labels = transaction.labels.read_first(transaction.seats.count());
    let mut found: BTreeMap<OperationId, LiveOperation> = BTreeMap::new();
    for (seat, entry) in transaction.seats.iter().filter(|(seat, entry)| labels[*seat].are_of(entry)) {
        let id = labels[seat].operation();
        let requester = labels[seat].requester(&accounts);
        if is_wanted(id, &requester)
            && !entry.is_dismissed()
            && is_alive(entry, transaction.tickets, transaction.folder)?
        {
            found.entry(id).or_insert(LiveOperation { requester, seats: Vec::new() }).seats.push(seat);
        }
    }
    Ok(found)
}

/// Tells the waiters among `seats` to refuse their own clients. Returns whether there was such a waiter.
fn dismiss(transaction: &mut Transaction, seats: &[usize], reason: RefuseReason) -> io::Result<bool> {
    let mut any = false;
    for &seat in seats {
        if !transaction.seats[seat].holds_lock() {
            transaction.step(Event::Dismissed(seat, reason))?;
            any |= transaction.seats.get(seat).is_some_and(|entry| entry.state != State::Ended);
        }
    }
    Ok(any)
}

/// Refuses the waiters that a new block covers, and returns how many of the operations that it covers go on running.
pub fn block_waiters(connection: &mut Connection, is_blocked: impl Fn(&Requester) -> bool) -> Result<usize> {
    connection.administer(|transaction| {
        let mut running = 0;
        for operation in find(transaction, |_, requester| is_blocked(requester))?.values() {
            if !dismiss(transaction, &operation.seats, RefuseReason::Blocked)? {
                running += 1;
            }
        }
        Ok(running)
    })
}

pub fn cancel(
    connection: &mut Connection,
    is_wanted: impl Fn(OperationId, &Requester) -> bool,
) -> Result<Vec<Cancelled>> {
    let (mut cancelled, running) = connection.administer(|transaction| {
        let (mut waiting, mut running) = (Vec::new(), Vec::new());
        for (id, LiveOperation { requester, seats }) in find(transaction, &is_wanted)? {
            let Some(first) = seats.iter().map(|&seat| transaction.seats[seat]).min_by_key(|entry| entry.id)
            else {
                continue;
            };
            let has_lost_its_client = first.stage == Stage::BuildCached
                && transaction
                    .tickets
                    .holder(first.pool, first.id)?
                    .and_then(|lock| upload_pack_above(lock.pid?))
                    .is_none();
            if dismiss(transaction, &seats, RefuseReason::Cancelled)? || has_lost_its_client {
                transaction.note(first.id, |notes| notes.note_end(End::Cancelled));
                waiting.push(Cancelled { id, requester, fate: Fate::Ended });
            } else {
                running.push((id, requester, first));
            }
        }
        Ok((waiting, running))
    })?;
    for batch in running.chunks(AT_ONCE) {
        let holders: Vec<Entry> = batch.iter().map(|&(.., holder)| holder).collect();
        for ((id, requester, _), fate) in batch.iter().zip(end(connection, &holders, Cause::Cancelled)?) {
            if let Some(fate) = fate {
                cancelled.push(Cancelled { id: *id, requester: requester.clone(), fate });
            }
        }
    }
    for work in &cancelled {
        connection.setup.log().command("cancel", &work.to_string());
    }
    Ok(cancelled)
}
