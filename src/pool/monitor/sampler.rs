//! Reading the machine and resizing the pools, by whichever process gets the lease.
//!
//! Nobody waits: a process that does not get the lease goes on with the limits as they are.

use std::io;
use std::time::Duration;

use anyhow::Result;

use super::watcher::is_watched;
use super::{holders, lease};
use crate::config::{Machine, Plan};
use crate::history::balances::Balances;
use crate::host::{Reading, programs};
use crate::policy::load::LOAD_EVERY;
use crate::policy::machine::{Action, Event};
use crate::policy::pool::Pool;
use crate::pool::connection::Connection;
use crate::pool::driver::Transaction;
use crate::pool::store::header::Header;
use crate::pool::store::takeover;
use crate::sys::clock::Moment;

const PROGRAMS_COUNTED_EVERY: Duration = Duration::from_secs(60);
const ARRIVALS_TIME_LIMIT: Duration = Duration::from_micros(500);

#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    /// A new request, whose client waits meanwhile. `entering` is a pool that it is about to share with others.
    Arrival {
        entering: Option<Pool>,
    },
    Watcher,
    /// An operator's command. It stands in only if it has the clients' config, and no watcher is at work.
    Operator,
}

fn sample_is_due(header: &Header, plan: &Plan, now: Moment) -> bool {
    plan.pools().any(|(pool, plan)| {
        let state = &header.shared.pools[pool];
        now.since(header.sampled.at) >= state.controller.next_sample(&plan.rules, state.queued > 0)
    })
}

fn load_is_due(header: &Header, plan: &Plan, now: Moment, caller: Caller) -> bool {
    // A little early, or a watcher that wakes at this very interval would miss every other reading.
    now.since(header.shared.load.at) >= LOAD_EVERY * 9 / 10
        && plan.pools().any(|(pool, plan)| {
            plan.rules.memory_per_ticket.is_some()
                && (caller == Caller::Arrival { entering: Some(pool) }
                    || header.shared.pools[pool].queued > 0)
        })
}

/// Reads the machine and checks the holders, if either is due.
pub fn run_due_checks(connection: &mut Connection, caller: Caller) -> Result<()> {
    connection.files.table.read_header()?;
    let now = Moment::now();
    let (plan, files) = connection.view();
    let header = &files.table.header;
    let reading_is_due = sample_is_due(header, plan, now) || load_is_due(header, plan, now, caller);
    let holders_are_due =
        holders::is_due(header, now) || header.owes_renice != 0 && matches!(caller, Caller::Arrival { .. });
    if !reading_is_due && !holders_are_due {
        return Ok(());
    }
    let (files, config) = (&connection.files, &connection.setup.config);
    if caller == Caller::Operator
        && (lease::was_taken_with(&files.folder, config) != Some(true)
            || is_watched(&files.table.header, &files.folder, now))
    {
        return Ok(());
    }
    let Ok(Some(_lease)) = lease::take(&files.folder, now, config) else { return Ok(()) };
    if reading_is_due {
        read_machine(connection, caller, now)?;
    }
    if holders_are_due {
        let is_an_arrival = matches!(caller, Caller::Arrival { .. });
        holders::check(connection, if is_an_arrival { ARRIVALS_TIME_LIMIT } else { holders::TIME_LIMIT })?;
    }
    Ok(())
}

fn read_machine(connection: &mut Connection, caller: Caller, now: Moment) -> Result<()> {
    let (setup, header) = (&connection.setup, &connection.files.table.header);
    // A new header's machine has only just been counted.
    let search_engines = (now.since(header.programs_counted) >= PROGRAMS_COUNTED_EVERY).then(|| {
        if header.commits == 0 { header.machine.search_engines } else { programs::search_engines() }
    });
    if search_engines.is_some() {
        connection.restore_orders();
    }
    let reading = setup.host().read();
    let seen = Machine::of(&reading, 0);
    // An operator's command may be confined to other CPUs or memory than git. With a cgroup named, all processes
    // look at the same cgroup, and a difference is a real change.
    let sees_another_machine = setup.config.general.cgroup.is_none()
        && reading.boot == header.boot
        && (seen.cpus, seen.memory) != (header.machine.cpus, header.machine.memory);
    if caller == Caller::Operator && sees_another_machine {
        return Ok(());
    }
    for action in connection.transact(|transaction| store_reading(transaction, &reading, search_engines))? {
        let Action::Resized(pool, sample, limit) = action else { continue };
        connection.setup.log().record("sample", || {
            let mut line = serde_json::json!(sample);
            line["pool"] = pool.name().into();
            line["limit"] = limit.into();
            line
        });
    }
    Ok(())
}

/// Stores a reading. If a sample is due, returns the sample that each pool was given, and the pool's new limit.
fn store_reading(
    transaction: &mut Transaction,
    reading: &Reading,
    search_engines: Option<u64>,
) -> io::Result<Vec<Action>> {
    let header = &mut *transaction.header;
    let now = transaction.now;
    let at = reading.counters.at;
    let is_outdated =
        now.since(at) > lease::LAPSES || at < header.load_counters.at && header.load_counters.at <= now;
    if is_outdated {
        return Ok(Vec::new());
    }
    let Some(plan) = transaction.plan else { return Ok(Vec::new()) };
    if header.note_boot(reading.boot) {
        Balances::discard(transaction.folder);
    }
    header.conform(plan);
    if search_engines.is_some() {
        header.programs_counted = at;
        // A process of the last release may have made its table anew.
        header.needs_repair |= u32::from(takeover::is_due(transaction.folder));
    }
    header.machine = Machine::of(reading, search_engines.unwrap_or(header.machine.search_engines));
    if at.since(header.load_counters.at) >= LOAD_EVERY / 2 {
        let cpu = reading.since(&header.load_counters).cpu;
        header.shared.load.update(at, reading.cpus, cpu, reading.memory_available, transaction.seats);
        header.load_counters = reading.counters;
    }
    if !sample_is_due(header, plan, at) {
        return Ok(Vec::new());
    }
    let earlier = std::mem::replace(&mut header.sampled, reading.counters);
    let sample = reading.since(&earlier);
    header.cpu = sample.cpu.unwrap_or(-1.0);
    header.memory = sample.memory.unwrap_or(-1.0);
    if earlier.at == Moment::NEVER || earlier.at >= at {
        return Ok(Vec::new());
    }
    transaction.reap_all(|entry| entry.counts() && !entry.is_dormant())?;
    transaction.schedule()?;
    transaction.step(Event::Sampled(sample))
}
