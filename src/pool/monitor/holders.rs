//! Measuring the holders, and carrying out what the state machine decides: a new niceness, or the end of a holder that
//! has stalled for too long.

use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::watcher::is_watched;
use crate::host::activity::ActivityReader;
use crate::host::priority;
use crate::log::ledger::Topic;
use crate::policy::entry::Entry;
use crate::policy::machine::{Action, Event, Measurement, by_urgency};
use crate::policy::operation::Stage;
use crate::pool::connection::Connection;
use crate::pool::driver::Transaction;
use crate::pool::ending::{self, Cause, Fate};
use crate::pool::store::files::live_command;
use crate::pool::store::header::Header;
use crate::sys::clock::Moment;
use crate::sys::process::{detach, may_signal};

/// Holders that are due this soon are measured along with the rest.
const SLACK: Duration = Duration::from_millis(5);

/// How long checking the holders may take. Those that do not fit are checked another time.
pub const TIME_LIMIT: Duration = Duration::from_millis(10);

/// One look at one holder.
struct Look {
    id: u64,
    /// `None` if the holder is dead or out of sight.
    measurement: Option<Measurement>,
    may_be_ended: bool,
}

pub fn is_due(header: &Header, now: Moment) -> bool {
    header.next_look != Moment::NEVER && header.next_look.is_reached(now)
}

/// Spends about `for_sleepers` on holders that turn out to be asleep. Those that want a CPU compete with the caller, who
/// gains by having them lowered.
pub fn check(connection: &mut Connection, for_sleepers: Duration) -> Result<()> {
    let looks = look(connection, for_sleepers)?;
    let actions = connection.transact(|transaction| {
        let mut actions = Vec::new();
        for look in &looks {
            actions.extend(report(transaction, look)?);
        }
        if transaction.watchers_seat().is_some()
            && !is_watched(transaction.header, transaction.folder, transaction.now)
        {
            // A flood whose waiters have all gone is over.
            transaction.read_backlog()?;
            transaction.reap_all(Entry::is_queued)?;
        }
        actions.extend(transaction.step(Event::Reviewed)?);
        Ok(actions)
    })?;
    let least = connection.setup.config.general.nice as u8;
    let mut overdue = Vec::new();
    let mut refused = Vec::new();
    for action in actions {
        match action {
            Action::End(entry) => overdue.push(entry),
            Action::Renice(entry, before) => {
                let renice = |root| {
                    may_signal(root)
                        && priority::renice_family(root, before.max(least), entry.niceness.max(least))
                };
                if !connection.files.root_process(&entry).is_none_or(renice) {
                    refused.push((entry.id, before));
                }
            }
            _ => {}
        }
    }
    if !overdue.is_empty() {
        end(connection, &overdue);
    }
    if refused.is_empty() {
        return Ok(());
    }
    connection.transact(|transaction| {
        for &(id, before) in &refused {
            transaction.step_on(id, |seat| Event::NotReniced(seat, before))?;
        }
        Ok(())
    })
}

fn look(connection: &mut Connection, mut for_sleepers: Duration) -> Result<Vec<Look>> {
    connection.files.table.peek_at_front()?;
    let (plan, files) = connection.view();
    let soon = Moment::now().after(SLACK);
    let (started, seats) = (Instant::now(), &files.table.seats);
    let mut due: Vec<_> = by_urgency(seats, &plan.policy)
        .filter(|(due, _)| due.is_reached(soon))
        .map(|(due, seat)| (due, &seats[seat]))
        .collect();
    // Those that count for most come first.
    due.sort_by_key(|&(due, entry)| (entry.is_idle(), due));
    let mut reader = ActivityReader::default();
    let mut looks = Vec::new();
    for (_, entry) in due {
        let begun = started.elapsed();
        if begun >= TIME_LIMIT || for_sleepers.is_zero() {
            break;
        }
        let root = files.root_process(entry);
        let measurement = root.or_else(|| live_command(entry)).and_then(|root| reader.read(root));
        if measurement.is_none_or(|seen| !seen.is_runnable) {
            for_sleepers = for_sleepers.saturating_sub(started.elapsed() - begun);
        }
        looks.push(Look { id: entry.id, measurement, may_be_ended: root.is_some_and(may_signal) });
    }
    Ok(looks)
}

fn report(
    transaction: &mut Transaction,
    &Look { id, measurement, may_be_ended }: &Look,
) -> io::Result<Vec<Action>> {
    let Some(seat) = transaction.find(id) else { return Ok(Vec::new()) };
    let entry = transaction.seats[seat];
    match measurement {
        None => transaction.reap(seat)?,
        Some(seen) if entry.stage == Stage::Connect && seen.activity != entry.activity => {
            transaction.note(id, |notes| {
                notes.note_cpu(Duration::from_millis(seen.cpu_ms.into()));
                notes.memory = notes.memory.max(seen.memory);
            });
        }
        Some(_) => {}
    }
    transaction.step_on(id, |seat| Event::Measured { seat, measurement, may_be_ended })
}

/// Ending can take seconds, for which neither a client nor the queue can wait. So a detached process does it.
fn end(connection: &Connection, overdue: &[Entry]) {
    let setup = &connection.setup;
    let work = || {
        let mut connection = Connection::open(setup)?;
        let mut fates = Vec::new();
        for batch in overdue.chunks(ending::AT_ONCE) {
            fates.extend(ending::end(&mut connection, batch, Cause::Stalled)?);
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
    let _ = detach(|| _ = work()).map(|child| nix::sys::wait::waitpid(child, None));
}
