//! The pools at one moment. `status`, `top`, `metrics`, `health` and `doctor` all render this.
//!
//! Taking it needs no ticket. While nobody waits, the command may also record a sample if one is due.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use bytemuck::Zeroable;
use serde::Serialize;
use strum::VariantNames;

use super::budgets::{self, BudgetView};
use crate::config::{Plan, PoolPlan};
use crate::history::Totals;
use crate::host::accounts::Accounts;
use crate::host::process;
use crate::log::ledger::Ledger;
use crate::orders::Orders;
use crate::orders::blocks::{Block, Blocks, TargetKind};
use crate::orders::pauses::Pauses;
use crate::policy::buckets::{Buckets, WaitReason};
use crate::policy::class;
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::limit::backoff::Signal;
use crate::policy::operation::Way;
use crate::policy::order::Flows;
use crate::policy::pattern::Requester;
use crate::policy::pool::Pool;
use crate::policy::rules::reported;
use crate::policy::seats::Seats;
use crate::policy::table::{Interventions, RefuseReason};
use crate::pool::monitor::sampler::{self, Caller};
use crate::pool::store::files::{Files, is_alive};
use crate::pool::store::header::{CacheCounters, Header, SeedCounters};
use crate::pool::{Connection, recording};
use crate::setup::Setup;
use crate::sys::clock::Moment;
use crate::text::printable;

#[derive(Clone, Debug, Serialize)]
pub struct Snapshot {
    pub version: u32,
    pub state_dir: String,
    pub config_faults: usize,
    /// Whether the clients last read another config file than this process, whose settings are shown.
    pub config_differs: bool,
    pub mode: &'static str,
    pub paused: Option<Paused>,
    pub blocks: Vec<BlockView>,
    pub budgets: Vec<BudgetView>,
    /// The names of the classes, the default one last.
    pub classes: Vec<String>,
    pub machine: MachineView,
    pub pools: BTreeMap<&'static str, PoolView>,
    pub ways_in: BTreeMap<&'static str, WayView>,
    pub cache: CacheCounters,
    pub seeds: SeedCounters,
    pub totals: Totals,
    /// How often `on_error` let work run without a ticket.
    pub unthrottled: u64,
    /// How long the table's lock has been held in all.
    pub locked_seconds: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Paused {
    pub seconds: f64,
    /// `None` if it lasts until `resume`, or until a command ends.
    pub remaining_seconds: Option<f64>,
    /// The process id of each `pause -- COMMAND`.
    pub commands: Vec<u32>,
    /// Whether clones and fetches go on.
    pub writes_only: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct BlockView {
    pub sort: TargetKind,
    pub pattern: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// `None` if it lasts until `unblock`.
    pub remaining_seconds: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct MachineView {
    pub cpus: f64,
    pub memory_bytes: u64,
    /// Shares, from the last sample unless that is old.
    pub cpu: Option<f64>,
    pub memory: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct WayView {
    pub admitted: u64,
    pub seconds_ago: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct PoolView {
    /// The strategy in force after any fallback, and the reason for it.
    pub strategy: &'static str,
    pub basis: &'static str,
    /// It includes as many of the `lent` tickets as fit under the maximum; 0 is no limit.
    pub limit: u32,
    pub min: u32,
    pub max: u32,
    pub memory_ceiling: Option<u32>,
    pub reason: String,
    pub running: usize,
    /// Of the running, those that are small work above the limit, and those that use next to no CPU.
    pub lent: usize,
    pub idle: usize,
    pub stalled: usize,
    pub queued: usize,
    pub queue_max: u32,
    pub admitted: u64,
    pub refused: u64,
    pub refused_by_reason: BTreeMap<&'static str, u64>,
    pub departed: u64,
    pub killed: u64,
    #[serde(flatten)]
    pub interventions: Interventions,
    pub backoffs: BTreeMap<&'static str, u64>,
    /// Admissions that waited at most each of [`crate::policy::table::WAIT_BUCKETS`].
    pub wait_histogram: Vec<u64>,
    pub wait_seconds: f64,
    /// Oldest first.
    pub holders: Vec<Work>,
    /// In the order of their turns.
    pub waiters: Vec<Work>,
}

/// One operation. Its texts are safe to show.
#[derive(Clone, Debug, Serialize)]
pub struct Work {
    /// The same in every stage of the operation, and in the log.
    pub id: String,
    pub pid: u32,
    pub service: String,
    pub client: String,
    pub repo: String,
    pub class: String,
    pub state: &'static str,
    /// Whether it runs only because the mode is `observe`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub would_wait: bool,
    /// `idle`, `small` or `heavy`, if admission is by use and size, and that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<&'static str>,
    pub seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting_for: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
}

/// Takes snapshots, over one connection to the pools.
pub struct Observer {
    setup: Setup,
    connection: Option<Connection>,
    /// Whether to add up each holder's CPU and memory.
    with_usage: bool,
    /// Whether to record what has ended unseen, so that the totals have it. That is done only if this process reads the
    /// same config file as the clients.
    pub records_ended: bool,
}

impl Observer {
    pub fn new(setup: Setup, with_usage: bool) -> Self {
        Self { setup, connection: None, with_usage, records_ended: false }
    }

    pub fn snapshot(&mut self) -> Result<Snapshot> {
        if self.connection.as_ref().is_none_or(|connection| connection.files.table.is_unlinked()) {
            self.connection = Connection::open_existing(&self.setup)?;
        }
        let now = Moment::now();
        let Some(connection) = &mut self.connection else {
            self.setup.refresh();
            let mut header = Header::fresh();
            header.machine = self.setup.machine();
            let plan = self.setup.config.plan(&header.machine);
            return Ok(assemble(
                Orders { setup: &self.setup, state: None },
                header,
                &Flows::zeroed(),
                &plan,
                Vec::new(),
                now,
            ));
        };
        connection.refresh_config();
        sampler::run_due_checks(connection, Caller::Operator)?;
        connection.files.table.peek()?;
        if connection.files.table.header.needs_repair != 0 {
            // A command that may only read shows the table as it is.
            let _ = connection.administer(|_| Ok(()));
        }
        let config_differs = connection.config_differs();
        let work = live_work(&connection.files, now, self.with_usage)?;
        let alive = || work.iter().map(|(entry, _)| entry.id).collect();
        if self.records_ended && !config_differs && recording::record_ended(connection, &alive()).is_err() {
            connection.files.table.peek()?;
        }
        self.setup.refresh();
        let (plan, files) = connection.view();
        Ok(Snapshot {
            config_differs,
            totals: Totals::read(&files.folder),
            ..assemble(
                Orders { setup: &self.setup, state: Some(&files.folder) },
                *files.table.header,
                &files.table.flows,
                plan,
                work,
                now,
            )
        })
    }
}

fn live_work(files: &Files, now: Moment, with_usage: bool) -> Result<Vec<(Entry, Work)>> {
    let accounts = Accounts::read();
    let labels = files.labels.read_first(files.table.seats.count());
    let mut live = Vec::new();
    for (seat, entry) in files.table.seats.iter() {
        let state = match entry.state {
            State::Yielded
            | State::Evicted
            | State::Cancelled
            | State::Blocked
            | State::OverBudget
            | State::Ended => continue,
            State::Waiting | State::Unresponsive => "waiting",
            State::Granted | State::Running => "running",
            State::Stalled => "stalled",
        };
        // A waiter that was admitted since we read the table has a lock in place of its wake FIFO.
        if !is_alive(entry, &files.tickets, &files.folder)?
            && files.tickets.holder(entry.pool, entry.id)?.is_none()
        {
            continue;
        }
        let [id, service, client, repo, class] = if labels[seat].are_of(entry) {
            let Requester { client, repo, service, .. } = labels[seat].requester(&accounts);
            let service = entry.stage.shown_service(&service).to_owned();
            [labels[seat].operation().to_string(), service, client, repo, labels[seat].class()]
        } else {
            ["unknown", "unknown", "unknown", "", class::DEFAULT].map(str::to_owned)
        };
        let usage = if with_usage && entry.holds_lock() {
            files.root_process(entry).and_then(process::usage)
        } else {
            None
        };
        let (cpu_seconds, memory_bytes) = usage.map(|usage| (usage.cpu_seconds, usage.memory_bytes)).unzip();
        live.push((
            *entry,
            Work {
                id,
                pid: entry.pid,
                service,
                client,
                repo,
                class,
                state,
                would_wait: entry.is(Flags::WOULD_WAIT),
                cost: None,
                seconds: now.since(entry.since).as_secs_f64(),
                waiting_for: None,
                cpu_seconds,
                memory_bytes,
            },
        ));
    }
    Ok(live)
}

fn assemble(
    orders: Orders,
    mut header: Header,
    flows: &Flows,
    plan: &Plan,
    work: Vec<(Entry, Work)>,
    now: Moment,
) -> Snapshot {
    let state_dir = &orders.setup.state_dir;
    let classes = orders.setup.config.classes(None);
    let pauses = Pauses::read(orders);
    header.shared.pause = pauses.as_one();
    header.conform(plan);
    let mut seats = Seats::default();
    for &(entry, _) in &work {
        seats.load(seats.count(), Some(entry));
    }
    let view = |(pool, plan): (Pool, &PoolPlan)| {
        let buckets = Buckets::new(pool, &plan.rules, &header.shared, &seats, now);
        let mut own: Vec<&(Entry, Work)> = work.iter().filter(|(entry, _)| entry.pool == pool).collect();
        let sized = seats.queue(pool).map(|(_, entry)| (entry, buckets.size_ms(&header.shared, entry)));
        let places: BTreeMap<u64, usize> = flows.expected_order(sized).into_iter().zip(0..).collect();
        own.sort_by_cached_key(|(entry, _)| (places.get(&entry.id).copied(), entry.id));
        (pool.name(), pool_view(&header, pool, plan, &buckets, &own))
    };
    let pools = plan.pools().map(view).collect();
    let ways = Way::VARIANTS.iter().copied().zip(header.ways).filter(|(_, seen)| seen.count > 0);
    // Only a command that sees another machine than the clients did can be left with an old sample.
    let interval = plan.pools().map(|(_, pool)| pool.rules.interval).min().unwrap_or_default();
    let is_current = now.since(header.sampled.at) <= interval.saturating_mul(2).max(Duration::from_secs(2));
    let known = |share: f64| (share >= 0.0 && is_current).then_some(share);
    Snapshot {
        version: 1,
        state_dir: state_dir.to_string_lossy().into_owned(),
        config_faults: plan.faults.len() + classes.faults.len(),
        mode: plan.mode.into(),
        blocks: Blocks::read(orders).iter().map(block_view).collect(),
        budgets: budgets::views(&classes, orders.state, now),
        classes: classes
            .rules
            .into_iter()
            .map(|rule| rule.name)
            .filter(|name| name != class::DEFAULT)
            .chain([class::DEFAULT.into()])
            .collect(),
        config_differs: false,
        paused: header.shared.pause.remaining(now).map(|left| Paused {
            seconds: now.since(header.shared.pause.since).as_secs_f64(),
            remaining_seconds: (left != Duration::MAX).then_some(left.as_secs_f64()),
            commands: pauses.owners().map(|owner| owner.pid).collect(),
            writes_only: pauses.hold_only_writes(),
        }),
        machine: MachineView {
            cpus: header.machine.cpus,
            memory_bytes: header.machine.memory,
            cpu: known(header.cpu),
            memory: known(header.memory),
        },
        pools,
        ways_in: ways
            .map(|(name, seen)| {
                (name, WayView { admitted: seen.count, seconds_ago: now.since(seen.last).as_secs_f64() })
            })
            .collect(),
        cache: header.cache,
        seeds: header.seeds,
        totals: Totals::default(),
        unthrottled: Ledger::of(state_dir).let_through(),
        locked_seconds: header.locked_nanos as f64 / 1e9,
    }
}

fn block_view(block: Block) -> BlockView {
    let left = block.remaining();
    BlockView {
        sort: block.target.kind,
        pattern: printable(block.target.pattern.as_bytes()),
        reason: printable(block.reason.as_bytes()),
        remaining_seconds: (left != Duration::MAX).then_some(left.as_secs_f64()),
    }
}

fn pool_view(
    header: &Header,
    pool: Pool,
    plan: &PoolPlan,
    buckets: &Buckets,
    work: &[&(Entry, Work)],
) -> PoolView {
    let shared = &header.shared;
    let mut pool_state = shared.pools[pool];
    let counters = pool_state.counters;
    let is_lent = |entry: &Entry| buckets.is_lent(shared, entry);
    let (mut holders, mut waiters) = (Vec::new(), Vec::new());
    for (entry, work) in work {
        let cost = if plan.rules.by_use.is_none() {
            None
        } else if entry.is_idle() {
            Some("idle")
        } else if buckets.level(shared, entry).is_heavy() {
            Some("heavy")
        } else {
            is_lent(entry).then_some("small")
        };
        if entry.is_queued() {
            let reason = buckets.obstacle(shared, entry).unwrap_or(WaitReason::Turn);
            waiters.push(Work { cost, waiting_for: Some(reason.into()), ..work.clone() });
        } else {
            holders.push(Work { cost, ..work.clone() });
        }
    }
    let counted = || work.iter().map(|(entry, _)| entry).filter(|entry| entry.counts());
    let running = counted().count();
    let lent = counted().filter(|entry| is_lent(entry)).count();
    let idle = counted().filter(|entry| entry.is_idle()).count();
    let refusals =
        [RefuseReason::QueueFull, RefuseReason::Timeout, RefuseReason::Blocked, RefuseReason::OverBudget]
            .map(|reason| (reason.into(), *pool_state.refused(reason)));
    let (min, max) = plan.rules.strategy.range();
    let waits = counters.waits.iter().scan(0, |sum, count| {
        *sum += count;
        Some(*sum)
    });
    PoolView {
        strategy: plan.rules.strategy.name(),
        basis: plan.basis.describe().0,
        limit: reported(pool_state.controller.limit().saturating_add(lent as u32).min(max)),
        min: reported(min),
        max: reported(max),
        memory_ceiling: plan.memory_ceiling,
        reason: header.shared.pools[pool]
            .controller
            .reason()
            .unwrap_or_else(|| plan.starting_reason().to_owned()),
        running,
        lent,
        idle,
        stalled: holders.len() - running,
        queued: waiters.len(),
        queue_max: plan.rules.queue_max,
        admitted: counters.admitted,
        refused: refusals.iter().map(|(_, count)| count).sum(),
        refused_by_reason: refusals.into(),
        departed: counters.departed,
        killed: counters.killed,
        interventions: pool_state.interventions,
        backoffs: Signal::VARIANTS.iter().copied().zip(counters.backoffs).collect(),
        wait_histogram: waits.collect(),
        wait_seconds: counters.waited_micros as f64 / 1e6,
        holders,
        waiters,
    }
}
