//! Ending operations: on the operator's word, or because they have stalled.

use std::panic::resume_unwind;

use anyhow::Result;

use super::connection::Connection;
use super::outcome::CANCELLED;
use super::store::files::{live_command, service_above};
use super::store::tickets::Tickets;
use crate::git::interrupt::Doomed;
use crate::history::End;
use crate::host::pinned::Pinned;
use crate::host::process::is_receive_pack;
use crate::policy::entry::{Entry, Flags};
use crate::policy::operation::{Kind, Stage};
use crate::sys::process::may_signal;
use crate::sys::signal::DeferredSignals;

/// The most operations to end at once. Each takes a thread and a few descriptors.
pub const AT_ONCE: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Ended,
    /// A push that may have begun to update refs.
    LeftToFinish,
    /// It is another account's or in another PID namespace.
    OutOfReach,
}

#[derive(Clone, Copy)]
pub enum Cause {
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
pub fn end(connection: &mut Connection, holders: &[Entry], cause: Cause) -> Result<Vec<Option<Fate>>> {
    // To be interrupted half way would leave pushes stopped.
    let _deferred = DeferredSignals::begin();
    let tickets = &connection.files.tickets;
    let held = in_threads(holders.to_vec(), |holder| hold(tickets, &holder));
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

/// If the operation is not to be ended, the error is its fate.
fn hold(tickets: &Tickets, entry: &Entry) -> Result<Doomed, Option<Fate>> {
    // Only the kernel's word on the lock proves who the holder is.
    let lock = || tickets.holder(entry.pool, entry.id).ok()?;
    let is_its_own_root = matches!(entry.stage, Stage::Connect | Stage::MakeSeed);
    let root =
        || lock()?.pid.and_then(|pid| if is_its_own_root { Some(pid) } else { service_above(entry, pid) });
    let Some(root) = Pinned::find(root).filter(|root| may_signal(root.pid)) else {
        let is_for_others = entry.stage == Stage::BuildCached && root().is_none();
        let is_alive = lock().is_some() || live_command(entry).is_some();
        let is_out_of_reach = is_alive && !is_for_others;
        return Err(is_out_of_reach.then_some(Fate::OutOfReach));
    };
    // A push that `run` has started, or that was found in a rebuilt table, is a push all the same.
    let kind = if is_receive_pack(root.pid) && entry.is(Flags::WRITES) {
        Kind::Push
    } else if entry.stage == Stage::MakeSeed {
        Kind::Command
    } else {
        entry.kind
    };
    Doomed::hold(root, kind).ok_or(Some(Fate::LeftToFinish))
}
