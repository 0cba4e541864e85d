//! What the operator's commands do to the pools.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, Result};

use super::accounting::{Finished, Spent};
use super::blocks::{Block, Blocks, Target};
use super::cancel::block_waiters;
use super::connection::Connection;
use super::orders::Orders;
use super::setup::Setup;
use super::store::wake::{self, WakeFifo};
use crate::history::End;
use crate::policy::entry::Flags;
use crate::text;

pub struct Blocked {
    /// How many operations that it covers are running.
    pub running: usize,
    /// Whether it will outlast a reboot.
    pub is_kept: Result<()>,
}

pub fn describe_end(length: Option<Duration>) -> String {
    length.map_or("until `git-throttle unblock`".into(), |time| format!("for {}", text::duration(time)))
}

/// Replaces any block of the same `target`.
pub fn block(connection: &mut Connection, target: Target, length: Option<Duration>) -> Result<Blocked> {
    let orders = connection.orders();
    let (_, written) = Blocks::change(orders, |old| *old == target, Some(Block::new(target, length)))?;
    let is_kept = written.and_then(|()| orders.ensure_disk_is_seen());
    connection.setup.log().command("block", &format!("blocked {target} {}", describe_end(length)));
    Ok(Blocked { running: block_waiters(connection, |requester| target.covers(requester))?, is_kept })
}

/// Lifts the block of `target`, or with none every block. Returns how many there were.
pub fn unblock(setup: &Setup, target: Option<Target>) -> Result<usize> {
    let connection = Connection::open_existing(setup)?;
    let orders = Orders { setup, state: connection.as_ref().map(Connection::folder) };
    let is_lifted = |old: &Target| target.is_none_or(|target| *old == target);
    let (lifted, written) = Blocks::change(orders, is_lifted, None)?;
    if lifted > 0 {
        let what = target.map_or_else(|| format!("all {lifted}"), |target| target.to_string());
        setup.log().command("unblock", &format!("unblocked {what}"));
    }
    if Blocks::read(Orders { setup, state: None }).iter().any(|block| is_lifted(&block.target)) {
        written.context("it is lifted, but would be back after a reboot")?;
    }
    Ok(lifted)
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

/// Checks that this account can do all that a waiter must.
pub fn probe(connection: &mut Connection) -> Result<()> {
    connection.administer(|transaction| {
        let fifo = WakeFifo::create(transaction.folder, 0);
        wake::remove(transaction.folder, 0);
        fifo.map(drop)
    })
}
