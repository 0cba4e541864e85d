//! Ending operations on the operator's word.

use std::collections::BTreeMap;
use std::io;

use anyhow::Result;

use super::connection::Connection;
use super::outcome::CANCELLED;
use super::store::files::is_alive;
use super::store::labels::Label;
use super::store::tickets::Tickets;
use super::transaction::Transaction;
use crate::git::interrupt;
use crate::history::End;
use crate::host::accounts::Accounts;
use crate::host::pinned::Pinned;
use crate::host::process::upload_pack_above;
use crate::policy::entry::{Entry, State};
use crate::policy::operation::{Kind, OperationId, Stage};
use crate::policy::pattern::Requester;

/// Each takes a thread and a few descriptors.
const AT_ONCE: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Ended,
    /// A push that may have begun to update refs.
    LeftToFinish,
    /// It is another account's or in another PID namespace, or the kernel has no pidfd.
    OutOfReach,
}

pub struct Cancelled {
    pub id: OperationId,
    pub requester: Requester,
    pub fate: Fate,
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
fn dismiss(transaction: &mut Transaction, seats: &[usize], state: State) -> io::Result<bool> {
    let mut any = false;
    for &seat in seats {
        if !transaction.seats[seat].holds_lock() {
            transaction.seats.set_state(seat, state);
            any |= transaction.wake(seat)?;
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
            .map(|found| Ok(usize::from(!dismiss(transaction, &found.seats, State::Blocked)?)))
            .sum()
    })
}

pub fn cancel(
    connection: &mut Connection,
    is_wanted: impl Fn(OperationId, &Requester) -> bool,
) -> Result<Vec<Cancelled>> {
    let found = connection.administer(|transaction| {
        let found = find(transaction, &is_wanted)?.into_iter().map(|(id, Found { requester, seats })| {
            let first = seats.iter().map(|&seat| transaction.seats[seat]).min_by_key(|entry| entry.id);
            let was_waiting = dismiss(transaction, &seats, State::Cancelled)?;
            first.inspect(|first| _ = transaction.note(first.id, |notes| notes.note_end(End::Cancelled)));
            Ok((id, requester, first.filter(|_| !was_waiting)))
        });
        found.collect::<io::Result<Vec<_>>>()
    })?;
    let (tickets, mut cancelled, mut ended, mut spared) =
        (&connection.files.tickets, Vec::new(), Vec::new(), Vec::new());
    for batch in found.chunks(AT_ONCE) {
        let fates: Vec<Option<Fate>> = std::thread::scope(|scope| {
            let ends = batch.iter().map(|(.., holder)| {
                scope.spawn(move || holder.map_or(Some(Fate::Ended), |holder| end(tickets, &holder)))
            });
            ends.collect::<Vec<_>>()
                .into_iter()
                .map(|end| end.join().unwrap_or(Some(Fate::OutOfReach)))
                .collect()
        });
        for ((id, requester, holder), fate) in batch.iter().zip(fates) {
            ended.extend(holder.filter(|_| fate == Some(Fate::Ended)));
            spared.extend(holder.filter(|_| fate != Some(Fate::Ended)));
            cancelled.extend(fate.map(|fate| Cancelled { id: *id, requester: requester.clone(), fate }));
        }
    }
    connection.administer(|transaction| {
        ended.iter().for_each(|holder| transaction.header.pools[holder.pool].interventions.cancelled += 1);
        spared
            .iter()
            .for_each(|holder| _ = transaction.note(holder.id, |notes| notes.end = End::Unknown as u8));
        Ok(())
    })?;
    Ok(cancelled)
}

/// `None` if its client's part has ended by itself.
fn end(tickets: &Tickets, entry: &Entry) -> Option<Fate> {
    // Only the kernel's word on the lock proves who the holder is.
    let lock = || tickets.holder(entry.pool, entry.id).ok()?;
    let root = || {
        lock()?
            .pid
            .and_then(|pid| if entry.stage == Stage::Connect { Some(pid) } else { upload_pack_above(pid) })
    };
    let Some(root) = Pinned::find(root).filter(Pinned::may_be_signalled) else {
        let is_for_others = entry.stage == Stage::BuildCached && root().is_none();
        return lock().filter(|_| !is_for_others).map(|_| Fate::OutOfReach);
    };
    let line = format!("git-throttle: {CANCELLED}");
    match entry.kind {
        Kind::Push if !interrupt::push(&root, &line) => return Some(Fate::LeftToFinish),
        Kind::Push => {}
        Kind::Archive | Kind::Gc | Kind::Command => interrupt::command_family(&root, &line),
        Kind::Listing | Kind::PushListing | Kind::Fetch | Kind::WholeFetch => interrupt::fetch(&root, &line),
    }
    Some(Fate::Ended)
}
