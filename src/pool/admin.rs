//! What the operator's commands do to the pools.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use bytemuck::Zeroable;

use super::accounting::{Finished, Spent};
use super::blocks::{Block, Blocks, Target};
use super::cancel::block_waiters;
use super::connection::Connection;
use super::store::header::Pause;
use super::store::wake::{self, WakeFifo};
use crate::history::End;
use crate::policy::entry::Flags;

/// Without a `length`, the pause lasts until [`resume`].
pub fn pause(connection: &mut Connection, length: Option<Duration>) -> Result<()> {
    let boot = connection.setup.host().read().boot;
    connection.administer(|transaction| {
        // Or else the first sample after a reboot would end the pause.
        transaction.header.note_boot(boot);
        let micros = length.map_or(0, |length| length.as_micros().clamp(1, u64::MAX.into()) as u64);
        transaction.header.pause = Pause { since: transaction.now, micros };
        Ok(())
    })
}

/// Returns whether there was a pause.
pub fn resume(connection: &mut Connection) -> Result<bool> {
    connection.administer(|transaction| {
        Ok(std::mem::replace(&mut transaction.header.pause, Pause::zeroed())
            .remaining(transaction.now)
            .is_some())
    })
}

/// Replaces any block of the same `target`. Returns how many operations that it covers are running.
pub fn block(connection: &mut Connection, target: Target, length: Option<Duration>) -> Result<usize> {
    Blocks::change(&connection.files.folder, |old| *old == target, Some(Block::new(target, length)))?;
    block_waiters(connection, |requester| target.covers(requester))
}

/// Lifts the block of `target`, or with none every block. Returns how many there were.
pub fn unblock(connection: &Connection, target: Option<Target>) -> Result<usize> {
    Blocks::change(&connection.files.folder, |old| target.is_none_or(|target| *old == target), None)
}

/// Whether all work that was admitted has ended; `None` if the pause has ended instead.
pub fn is_drained(connection: &mut Connection) -> Result<Option<bool>> {
    connection.administer(|transaction| {
        transaction.reap_holders(|_| true)?;
        let is_drained = !transaction.tickets.any_held()? && transaction.seats.counted().next().is_none();
        Ok(transaction.header.pause.remaining(transaction.now).map(|_| is_drained))
    })
}

/// Records every operation that has ended unseen. The entries that were just seen `alive` are not checked again,
/// which keeps the lock short.
pub fn record_ended(connection: &mut Connection, alive: &HashSet<u64>) -> Result<()> {
    connection.administer(|transaction| {
        let others = transaction.seats.iter().filter(|(_, entry)| !alive.contains(&entry.id));
        let seats: Vec<usize> = others.map(|(seat, _)| seat).collect();
        seats.into_iter().try_for_each(|seat| transaction.reap(seat))?;
        transaction.record_ended();
        Ok(())
    })
}

/// Notes that the holder of the entry `id` has used `cpu`. If that `is_all`, records its operation. Returns whether it is
/// known to be costly.
pub fn note_cpu(connection: &mut Connection, id: u64, cpu: Duration, is_all: bool) -> Result<bool> {
    connection.transact(|transaction| {
        let label = transaction.note(id, |notes| {
            (notes.cpu_micros, notes.is_recorded) =
                (cpu.as_micros() as u64, notes.is_recorded + u8::from(is_all));
        });
        if let Some((mut label, seat)) =
            label.zip(transaction.seats.find(id)).filter(|(label, _)| is_all && label.notes.is_recorded == 1)
        {
            label.notes.note_end(End::Done);
            let spent = Spent { cpu: Some(cpu), duration: Some(label.notes.age()), ..Spent::default() };
            transaction.record(transaction.seats[seat].cost_key, Finished { label, spent });
        }
        Ok(transaction.seats.find(id).is_some_and(|seat| transaction.seats[seat].is(Flags::COSTLY)))
    })
}

pub fn blocks(connection: &Connection) -> Blocks {
    Blocks::read(&connection.files.folder)
}

/// Checks that this account can do all that a waiter must.
pub fn probe(connection: &mut Connection) -> Result<()> {
    connection.administer(|transaction| {
        let fifo = WakeFifo::create(transaction.folder, 0);
        wake::remove(transaction.folder, 0);
        fifo.map(drop)
    })
}
