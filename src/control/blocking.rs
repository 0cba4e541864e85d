//! Blocking and unblocking.

use std::time::Duration;

use anyhow::{Context, Result};

use super::cancel::block_waiters;
use crate::pool::blocks::{Block, Blocks, Target};
use crate::pool::orders::Orders;
use crate::pool::{Connection, Setup};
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
