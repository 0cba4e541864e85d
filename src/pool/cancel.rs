//! Ending operations: on the operator's word, or because they have stalled.

use std::collections::BTreeMap;
use std::panic::resume_unwind;
use std::{fmt, io};

use anyhow::Result;

use super::connection::Connection;
use super::driver::Transaction;
use super::outcome::CANCELLED;
use super::store::files::is_alive;
use super::store::labels::Label;
use super::store::tickets::Tickets;
use crate::git::interrupt::Doomed;
use crate::history::End;
use crate::host::accounts::Accounts;
use crate::host::pinned::Pinned;
use crate::host::process::{is_receive_pack, upload_pack_above};
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::machine::Event;
use crate::policy::operation::{Kind, OperationId, Stage};
use crate::policy::pattern::Requester;
use crate::policy::table::RefuseReason;
use crate::sys::process::may_signal;
use crate::sys::signal::DeferredSignals;

/// Each takes a thread and a few descriptors.
pub(super) const AT_ONCE: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Ended,
    /// A push that may have begun to update refs.
    LeftToFinish,
    /// It is another account's or in another PID namespace.
    OutOfReach,
}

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
struct Found {
    requester: Requester,
    seats: Vec<usize>,
}

fn find(
    transaction: &Transaction,
    is_wanted: impl Fn(OperationId, &Requester) -> bool,
) -> io::Result<BTreeMap<OperationId, Found>> {
    let (accounts, labels) =
        (Accounts::read(), Label::read_all(transaction.folder, transaction.seats.count()));
    let mut found: BTreeMap<OperationId, Found> = BTreeMap::new();
    for (seat, entry) in transaction.seats.iter().filter(|(seat, entry)| labels[*seat].is_of(entry)) {
        let (id, requester) = (labels[seat].operation(), labels[seat].requester(&accounts));
        if is_wanted(id, &requester)
            && !entry.is_dismissed()
            && is_alive(entry, transaction.tickets, transaction.folder)?
        {
            found.entry(id).or_insert(Found { requester, seats: Vec::new() }).seats.push(seat);
        }
    }
    Ok(found)
}

/// Has whichever of `seats` wait refuse their own clients. Returns whether any did.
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

/// Refuses the waiters that a new block covers, and returns how many operations of it go on running.
pub fn block_waiters(connection: &mut Connection, is_blocked: impl Fn(&Requester) -> bool) -> Result<usize> {
    connection.administer(|transaction| {
        let found = find(transaction, |_, requester| is_blocked(requester))?;
        found
            .values()
            .map(|found| Ok(usize::from(!dismiss(transaction, &found.seats, RefuseReason::Blocked)?)))
            .sum()
    })
}

pub fn cancel(
    connection: &mut Connection,
    is_wanted: impl Fn(OperationId, &Requester) -> bool,
) -> Result<Vec<Cancelled>> {
    let (mut cancelled, running) = connection.administer(|transaction| {
        let (mut waiting, mut running) = (Vec::new(), Vec::new());
        for (id, Found { requester, seats }) in find(transaction, &is_wanted)? {
            let Some(first) = seats.iter().map(|&seat| transaction.seats[seat]).min_by_key(|entry| entry.id)
            else {
                continue;
            };
            if dismiss(transaction, &seats, RefuseReason::Cancelled)? {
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
            cancelled.extend(fate.map(|fate| Cancelled { id: *id, requester: requester.clone(), fate }));
        }
    }
    for work in &cancelled {
        connection.setup.log().command("cancel", &work.to_string());
    }
    Ok(cancelled)
}

#[derive(Clone, Copy)]
pub(super) enum Cause {
    Cancelled,
    Stalled,
}

fn in_threads<T: Send, R: Send>(items: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    })
}

/// Ends the operation of each of `holders`, and returns their fates. `None` is for one that has ended by itself.
pub(super) fn end(connection: &mut Connection, holders: &[Entry], cause: Cause) -> Result<Vec<Option<Fate>>> {
    // To be interrupted half way would leave pushes stopped.
    let _deferred = DeferredSignals::begin();
    let tickets = &connection.files.tickets;
    let held = in_threads(holders.to_vec(), |holder| hold(tickets, &holder, cause));
    // This comes before the signals, since an operation is recorded as soon as it ends.
    connection.administer(|transaction| {
        for (holder, _) in holders.iter().zip(&held).filter(|(_, held)| held.is_ok()) {
            let pool = &mut transaction.header.shared.pools[holder.pool];
            let (count, end) = match cause {
                Cause::Cancelled => (&mut pool.interventions.cancelled, End::Cancelled),
                Cause::Stalled => (&mut pool.counters.killed, End::Stalled),
            };
            *count += 1;
            transaction.note(holder.id, |notes| notes.note_end(end));
        }
        Ok(())
    })?;
    let line = match cause {
        Cause::Cancelled => format!("git-throttle: {CANCELLED}"),
        Cause::Stalled => "git-throttle: ended by the server, since it had stalled".into(),
    };
    Ok(in_threads(held, |held| match held {
        Ok(doomed) => {
            doomed.end(&line);
            Some(Fate::Ended)
        }
        Err(fate) => fate,
    }))
}

/// The error is its fate if it is not to be ended.
fn hold(tickets: &Tickets, entry: &Entry, cause: Cause) -> Result<Doomed, Option<Fate>> {
    // Only the kernel's word on the lock proves who the holder is.
    let lock = || tickets.holder(entry.pool, entry.id).ok()?;
    // A builder works for others too, so it goes only if it has stalled itself.
    let is_a_stalled_builder = matches!((cause, entry.stage), (Cause::Stalled, Stage::BuildCached));
    let is_its_own_root = entry.stage == Stage::Connect || is_a_stalled_builder;
    let root =
        || lock()?.pid.and_then(|pid| if is_its_own_root { Some(pid) } else { upload_pack_above(pid) });
    let Some(root) = Pinned::find(root).filter(|root| may_signal(root.pid)) else {
        let is_for_others = entry.stage == Stage::BuildCached && root().is_none();
        return Err(lock().filter(|_| !is_for_others).map(|_| Fate::OutOfReach));
    };
    // A push that `run` has started, or that was found in a rebuilt table, is a push all the same.
    let kind = match entry.kind {
        _ if is_receive_pack(root.pid) && entry.is(Flags::WRITES) => Kind::Push,
        _ if is_a_stalled_builder => Kind::Command,
        kind => kind,
    };
    Doomed::hold(root, kind).ok_or(Some(Fate::LeftToFinish))
}
