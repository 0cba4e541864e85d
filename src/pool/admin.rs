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
use crate::policy::machine::Event;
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
        transaction.reap_all(|entry| !alive.contains(&entry.id))?;
        transaction.record_ended()
    })
}

/// Notes that the processes of the push `id` have used `cpu`. If that `is_all`, records it. Returns the niceness that
/// its work is to have.
pub fn note_cpu(connection: &mut Connection, id: u64, cpu: Duration, is_all: bool) -> Result<u8> {
    connection.transact(|transaction| {
        let label = transaction.note(id, |notes| {
            notes.cpu_micros = (cpu.as_micros() as u64).saturating_sub(notes.overhead_micros.into());
            notes.is_recorded += u8::from(is_all);
        });
        if let Some(mut label) = label.filter(|label| is_all && label.notes.is_recorded == 1) {
            transaction.step_on(id, |seat| Event::Finished { seat, cpu_ms: cpu.as_millis() as u32 })?;
            label.notes.note_end(End::Done);
            let cpu = Some(Duration::from_micros(label.notes.cpu_micros));
            let spent = Spent { cpu, duration: Some(label.notes.age()), ..Spent::default() };
            transaction.deferred.finished.push(Finished { label, spent });
        }
        let is_enforcing = transaction.plan.is_some_and(|plan| plan.policy.is_enforcing);
        Ok(transaction
            .seats
            .find(id)
            .filter(|_| is_enforcing)
            .map_or(0, |seat| transaction.seats[seat].niceness))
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
