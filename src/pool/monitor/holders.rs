//! Measuring the holders: which are costly, idle or stalled. The costly get a lower priority, and those that have
//! stalled for too long are ended.

use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::config::{Mode, Plan};
use crate::host::activity::{Activity, ActivityReader};
use crate::host::priority;
use crate::log::ledger::Topic;
use crate::policy::cost::SMALL_LISTING_CPU;
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::niceness;
use crate::policy::operation::Stage;
use crate::policy::size::RoughSize;
use crate::pool::cancel::{self, Cause, Fate};
use crate::pool::connection::Connection;
use crate::pool::store::header::Header;
use crate::pool::transaction::Transaction;
use crate::sys::clock::Moment;
use crate::sys::process::{detach, may_signal};

/// One look at one holder.
struct Look {
    id: u64,
    /// `None` if it is dead or out of sight.
    activity: Option<Activity>,
    may_be_ended: bool,
}

pub fn is_due(header: &Header, plan: &Plan, now: Moment) -> bool {
    let every = plan.pools().filter_map(|(_, pool)| pool.rules.check_holders_every()).min();
    header.seats > 0 && every.is_some_and(|every| now.since(header.holders_checked) >= every)
}

pub fn check(connection: &mut Connection, budget: Duration) -> Result<()> {
    let looks = look(connection, budget)?;
    let (overdue, changes) = connection.transact(|transaction| {
        transaction.header.holders_checked = transaction.now;
        let overdue = looks.iter().filter_map(|look| review(transaction, look).transpose());
        Ok((
            overdue.collect::<io::Result<Vec<_>>>()?,
            niceness::changes(transaction.seats, transaction.header.machine.cpus, transaction.now),
        ))
    })?;
    if connection.view().0.mode != Mode::Enforce {
        return Ok(());
    }
    if !overdue.is_empty() {
        end(connection, &overdue);
    }
    renice(connection, &changes, budget)
}

fn renice(connection: &mut Connection, changes: &[(Entry, u8)], budget: Duration) -> Result<()> {
    let (least, started) = (connection.setup.config.general.nice as u8, Instant::now());
    let apply = |(entry, niceness): &&(Entry, u8)| {
        let (given, niceness) = (entry.niceness.max(least), least.max(*niceness));
        started.elapsed() < budget
            && (connection.files.root_process(entry))
                .is_none_or(|root| priority::renice_family(root, given, niceness))
    };
    let made: Vec<&(Entry, u8)> = changes.iter().take_while(apply).collect();
    if made.is_empty() {
        return Ok(());
    }
    connection.transact(|transaction| {
        for (entry, niceness) in &made {
            if let Some(seat) = transaction.seats.find(entry.id) {
                transaction.seats.update(seat, |entry| entry.niceness = *niceness);
            }
        }
        Ok(())
    })
}

fn look(connection: &mut Connection, budget: Duration) -> Result<Vec<Look>> {
    connection.files.table.peek()?;
    let (plan, files) = connection.view();
    let (now, started) = (Moment::now(), Instant::now());
    let is_worth_a_look = |entry: &&Entry| {
        matches!(entry.state, State::Running | State::Stalled)
            && now.since(entry.since) > SMALL_LISTING_CPU
            && plan.pool(entry.pool).is_some_and(|pool| pool.rules.check_holders_every().is_some())
    };
    let mut holders: Vec<&Entry> =
        files.table.seats.holders().map(|(_, entry)| entry).filter(is_worth_a_look).collect();
    let first = now.0 as usize % holders.len().max(1);
    holders.rotate_left(first);
    // Those about whom least is known come first, and the rest take turns.
    holders.sort_by_key(|entry| {
        entry.flags.intersects(Flags::IDLE | Flags::MEASURED) || entry.state == State::Stalled
    });
    let mut reader = ActivityReader::default();
    Ok((holders.into_iter().take_while(|_| started.elapsed() < budget))
        .map(|entry| {
            let root = files.root_process(entry);
            let may_be_ended = root.is_some_and(may_signal);
            Look { id: entry.id, activity: root.and_then(|root| reader.read(root)), may_be_ended }
        })
        .collect())
}

/// Records a look. Returns the entry if it must be ended.
fn review(transaction: &mut Transaction, look: &Look) -> io::Result<Option<Entry>> {
    let Some(seat) = transaction.seats.find(look.id) else { return Ok(None) };
    let (pool, now) = (transaction.seats[seat].pool, transaction.now);
    let rules = transaction.plan.and_then(|plan| plan.pool(pool)).map(|plan| &plan.rules);
    let Some((activity, rules)) = look.activity.zip(rules) else {
        return transaction.reap(seat).map(|()| None);
    };
    transaction.seats.update(seat, |entry| entry.memory = RoughSize::of(activity.measurement.memory));
    // A connection that has yielded since the look was measured together with its pack.
    if let Some(budget) = rules.by_cost.and_then(|terms| terms.budget)
        && transaction.seats[seat].state != State::Yielded
    {
        transaction
            .seats
            .update(seat, |entry| transaction.header.costs.review(entry, activity.measurement, budget, now));
    }
    if transaction.seats[seat].stage == Stage::Connect && activity.digest != transaction.seats[seat].activity
    {
        transaction.note(look.id, |notes| {
            notes.cpu_micros = notes.cpu_micros.max(u64::from(activity.measurement.cpu_ms) * 1000);
            notes.memory = notes.memory.max(activity.measurement.memory);
        });
    }
    let is_enforcing = transaction.plan.is_some_and(|plan| plan.mode == Mode::Enforce);
    let is_overdue = rules.stall.review(transaction.seats, seat, activity.digest, now);
    if !is_overdue || !is_enforcing || !look.may_be_ended {
        return Ok(None);
    }
    transaction.seats.update(seat, |entry| entry.flags |= Flags::TERMINATING);
    Ok(Some(transaction.seats[seat]))
}

/// That can take seconds, for which neither a client nor the queue can wait.
fn end(connection: &Connection, overdue: &[Entry]) {
    let setup = &connection.setup;
    let work = || {
        let (mut connection, mut fates) = (Connection::open(setup)?, Vec::new());
        for batch in overdue.chunks(cancel::AT_ONCE) {
            fates.extend(cancel::end(&mut connection, batch, Cause::Stalled)?);
        }
        for (entry, fate) in overdue.iter().zip(fates) {
            let outcome = match fate {
                Some(Fate::Ended) => "was ended",
                Some(Fate::LeftToFinish) => "is left to finish, since it may be updating refs",
                Some(Fate::OutOfReach) => "is out of reach",
                None => continue,
            };
            let message =
                format!("process {} stalled for longer than stall.kill_after, and {outcome}", entry.pid);
            setup.log().fault(Topic::Stall, &message);
        }
        anyhow::Ok(())
    };
    let _ = detach(|| _ = work());
}
