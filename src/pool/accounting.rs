//! Recording finished operations.
//!
//! Whoever sees an operation's end records it: a fetch's pack stage, a runner, the gc's supervisor, the last command that a push
//! starts, or a shim that is refused. The rest became git and ended unseen. Their entries stay in the table as `Ended`
//! for a moment, and are then recorded together, so that one shim seldom pays for another's record.

use std::borrow::Cow;
use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::budgets;
use super::connection::Connection;
use super::store::header::Header;
use super::store::labels::Label;
use crate::history::notes::Would;
use crate::history::{CacheResult, End, Record, RecordKind, Totals};
use crate::host::accounts::Accounts;
use crate::log::ledger::Topic;
use crate::policy::buckets::WaitReason;
use crate::policy::machine::Event;
use crate::setup::Setup;
use crate::sys::folder::Folder;
use crate::sys::process::{cpu_to_start, own_cpu};

/// `receive-pack`, the runners of its two steps, and the three processes that see whether a gc is due. One of those starts
/// unseen too, which counts as two ends.
const UNSEEN_ENDS_OF_A_PUSH: u32 = 8;
/// `git-http-backend` is last seen as it starts the service. What it does from then on costs about as much as this.
const UNSEEN_ENDS_OF_A_BACKEND: u32 = 4;

/// What was seen at an operation's end.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spent {
    pub duration: Option<Duration>,
    pub cpu: Option<Duration>,
    /// What our code has used in the operation's earlier processes.
    pub overhead_before: Duration,
    /// How much of this process's own CPU time is counted so far; `None` if it is no part of the operation.
    pub own_cpu_counted: Option<Duration>,
    /// How many of its processes end where nothing can measure them. Each end is taken to cost half of what our start did.
    pub unseen_ends: u32,
    /// The CPU time that the scheduler expected of an operation whose end was not seen.
    pub expected_cpu: Duration,
    pub memory: Option<u64>,
    pub bytes: Option<u64>,
    pub cache: Option<CacheResult>,
    pub saved_micros: Option<i64>,
    pub has_made_a_seed: bool,
    pub request: Option<u32>,
    pub form: Option<u32>,
    /// Whether its client will come back for the files that it has left out.
    pub is_a_partial_clone: bool,
    /// Whether the operation has another record.
    pub is_extra: bool,
}

impl Spent {
    /// Adds it to the cache's counters. A pack counts only if it `is_done`.
    pub(super) fn count_in(&self, header: &mut Header, is_done: bool) {
        let (cache, bytes) = (&mut header.cache, self.bytes.unwrap_or(0));
        header.seeds.made += u64::from(self.has_made_a_seed);
        match self.cache {
            Some(CacheResult::Bypass) => cache.bypasses += 1,
            Some(CacheResult::Hit) if is_done => {
                cache.hits += 1;
                cache.bytes_saved += bytes;
            }
            Some(result) if is_done => {
                cache.misses += 1;
                cache.bytes_built += bytes;
                header.seeds.used += u64::from(result == CacheResult::Seeded);
            }
            _ => {}
        }
    }
}

pub struct Finished {
    pub label: Label,
    pub spent: Spent,
}

fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

impl Finished {
    fn record(&self, accounts: &Accounts) -> Record<'static> {
        let Self { label: Label { notes, .. }, spent } = self;
        let requester = self.label.requester(accounts);
        // A pack stage that comes too late for the operation's record adds an extra record with all that it has used.
        let seen = |figure: u64| Some(figure).filter(|&figure| figure > 0 && notes.has_pack_stage == 0);
        let seen_cpu = seen(notes.cpu_micros).map(Duration::from_micros);
        let since = spent.own_cpu_counted.map_or(Duration::ZERO, |counted| own_cpu().saturating_sub(counted));
        let noted = u64::from(notes.overhead_micros) + u64::from(notes.backend_micros);
        let ends = spent.unseen_ends + if notes.backend_micros > 0 { UNSEEN_ENDS_OF_A_BACKEND } else { 0 };
        let overhead =
            spent.overhead_before + Duration::from_micros(noted) + since + cpu_to_start() / 2 * ends;
        Record {
            version: Record::VERSION,
            id: self.label.operation().to_string().into(),
            time: notes.arrived_ms as f64 / 1e3,
            client: requester.client.into(),
            class: self.label.class().into(),
            repo: requester.repo.into(),
            agent: Some(requester.agent.into()).filter(|agent: &Cow<str>| !agent.is_empty()),
            kind: RecordKind::from_repr(notes.kind).unwrap_or_default(),
            end: End::from_repr(notes.end).unwrap_or_default(),
            wait: seconds(Duration::from_micros(notes.waited_micros)),
            duration: spent.duration.map(seconds),
            cpu: spent.cpu.or(seen_cpu).map(seconds),
            overhead: Some(seconds(overhead)).filter(|&overhead| overhead > 0.0),
            memory: spent.memory.or(seen(notes.memory)),
            bytes: spent.bytes,
            at_least: spent.cpu.is_none() && seen_cpu.is_some() && notes.metered_micros == 0,
            extra: spent.is_extra,
            cache: spent.cache,
            saved: spent.saved_micros.map(|micros| micros as f64 / 1e6),
            request: spent.request,
            form: spent.form,
            via: Some(notes.via).filter(|&via| via != 0),
            waited_for: WaitReason::from_repr(notes.waited_for).map(|reason| <&str>::from(reason).into()),
            load: notes.load.checked_sub(1).map(|percent| f64::from(percent) / 100.0),
            would: Would::from_repr(notes.would).map(|would| <&str>::from(would).into()),
        }
    }
}

/// Gives each record to the totals in `state`, to the log and to the history. No failure here is a client's business.
pub fn publish(setup: &Setup, state: &Folder, finished: &[Finished]) {
    if finished.is_empty() {
        return;
    }
    let accounts = Accounts::read_if(finished.iter().any(|one| one.label.is_unnamed()));
    let records: Vec<Record> = finished.iter().map(|one| one.record(&accounts)).collect();
    let _ = Totals::add(state, &records);
    if let Err(error) = budgets::settle(setup, state, finished, &records) {
        setup.log().fault(Topic::Pool, &format!("a budget was not charged: {error}"));
    }
    for record in &records {
        setup.log().record("operation", || json!({ "record": record }));
    }
    if setup.config.general.history.enabled
        && let Err(error) = setup.history().append(&records)
    {
        setup.log().fault(Topic::Log, &format!("no history is kept: {error:#}"));
    }
}

/// Records every operation that has ended unseen. The entries that were just seen `alive` are not checked again,
/// which keeps the lock short.
pub fn record_ended(connection: &mut Connection, alive: &HashSet<u64>) -> Result<()> {
    connection.administer(|transaction| {
        transaction.reap_all(|entry| !alive.contains(&entry.id))?;
        transaction.record_ended()
    })
}

/// Records the push `id`, given the `cpu_times` of its `receive-pack`.
pub fn record_push(connection: &mut Connection, id: u64, cpu: [Duration; 2]) -> Result<()> {
    connection.transact(|transaction| {
        let label = transaction.note(id, |notes| {
            notes.note_cpu_of_push(cpu);
            notes.is_recorded += 1;
        });
        if let Some(mut label) = label.filter(|label| label.notes.is_recorded == 1) {
            transaction.step_on(id, |seat| Event::Finished {
                seat,
                cpu_ms: cpu[1].as_millis() as u32,
                memory: 0,
            })?;
            transaction.step_on(id, Event::Billed)?;
            label.notes.note_end(End::Done);
            let cpu = Some(Duration::from_micros(label.notes.cpu_micros));
            let spent = Spent {
                cpu,
                duration: Some(label.notes.age()),
                own_cpu_counted: Some(Duration::ZERO),
                unseen_ends: UNSEEN_ENDS_OF_A_PUSH,
                ..Spent::default()
            };
            transaction.deferred.finished.push(Finished { label, spent });
        }
        Ok(())
    })
}
