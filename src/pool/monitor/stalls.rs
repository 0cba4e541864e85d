//! Checking which holders have stalled, and ending those that have for too long.

use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;

use crate::config::Plan;
use crate::host::activity::ActivityReader;
use crate::host::process;
use crate::log::ledger::Topic;
use crate::policy::entry::{Entry, Flags, State};
use crate::pool::connection::Connection;
use crate::pool::store::header::Header;
use crate::sys::clock::Moment;
use crate::sys::process::send;

/// A client waits while its shim checks. Holders that do not fit in this time are checked the next.
const BUDGET: Duration = Duration::from_millis(10);

pub fn is_due(header: &Header, plan: &Plan, now: Moment) -> bool {
    let every = plan.pools().filter_map(|(_, pool)| pool.rules.stall.check_every()).min();
    header.seats > 0 && every.is_some_and(|every| now.since(header.stalls_checked) >= every)
}

pub fn check(connection: &mut Connection) -> Result<()> {
    let activities = read_activities(connection)?;
    let to_end = connection.transact(|transaction| {
        transaction.header.stalls_checked = transaction.now;
        let mut to_end = Vec::new();
        for &(id, activity) in &activities {
            let Some(seat) = transaction.seats.find(id) else { continue };
            let entry = transaction.seats[seat];
            let Some((activity, scheduler)) = activity.zip(transaction.scheduler(entry.pool)) else {
                transaction.reap(seat)?;
                continue;
            };
            if scheduler.rules.stall.review(transaction.seats, seat, activity, transaction.now) {
                to_end.push(entry);
                transaction.header.pools[entry.pool].counters.killed +=
                    u64::from(!entry.is(Flags::TERMINATING));
                transaction.seats.update(seat, |entry| entry.flags |= Flags::TERMINATING);
            }
        }
        Ok(to_end)
    })?;
    to_end.iter().for_each(|entry| end(connection, entry));
    Ok(())
}

/// Each holder's id and activity; `None` if it is dead or out of sight.
fn read_activities(connection: &mut Connection) -> Result<Vec<(u64, Option<u32>)>> {
    connection.files.table.peek()?;
    let (plan, files) = connection.view();
    let (now, started) = (Moment::now(), Instant::now());
    let is_old_enough = |entry: &Entry| {
        let every = plan.pool(entry.pool).and_then(|pool| pool.rules.stall.check_every());
        every.is_some_and(|every| now.since(entry.since) >= every)
    };
    let mut holders: Vec<&Entry> = (files.table.seats.holders().map(|(_, entry)| entry))
        .filter(|entry| matches!(entry.state, State::Running | State::Stalled) && is_old_enough(entry))
        .collect();
    let first = now.0 as usize % holders.len().max(1);
    holders.rotate_left(first);
    let mut reader = ActivityReader::default();
    Ok((holders.into_iter().take_while(|_| started.elapsed() < BUDGET))
        .map(|entry| (entry.id, files.root_process(entry).and_then(|root| reader.digest(root))))
        .collect())
}

/// SIGTERM to its children first: a `receive-pack` that sees its child fail removes the half push,
/// and one that is killed does not. If it is still there at the next check, SIGKILL to all.
fn end(connection: &Connection, entry: &Entry) {
    let Some(root) = connection.files.root_process(entry) else { return };
    let family = process::family(root).unwrap_or_default();
    let (signal, spared) = if entry.is(Flags::TERMINATING) {
        (Signal::SIGKILL, 0)
    } else {
        (Signal::SIGTERM, usize::from(family.len() > 1))
    };
    let was_sent = family.iter().skip(spared).filter(|&&pid| send(pid, signal)).count() > 0;
    let outcome = if was_sent { "was sent" } else { "is another account's, and could not be sent" };
    let message = format!("process {root} stalled for longer than stall.kill_after, and {outcome} {signal}");
    connection.setup.log().fault(Topic::Stall, &message);
}
