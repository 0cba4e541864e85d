//! The pools at one moment. `status`, `top`, `metrics`, `health` and `doctor` all render this.
//!
//! Taking it needs no ticket. While nobody waits, the taker also records a sample if one is due.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use super::label::Label;
use super::layout::{CacheCounters, Header, PoolState};
use super::request::{Refusal, Way};
use super::sampler::Caller;
use super::transaction::is_alive;
use super::{Pools, Setup, machine_now};
use crate::config::{Plan, PoolPlan};
use crate::host::accounts::Accounts;
use crate::host::process;
use crate::log::ledger::Ledger;
use crate::policy::backoff::Signal;
use crate::policy::queue::Obstacle;
use crate::policy::rules::{Pool, reported};
use crate::policy::seat::{LENT, Seat, State};
use crate::policy::seating::Seating;
use crate::sys::clock::Moment;

#[derive(Clone, Debug, Serialize)]
pub struct Snapshot {
    pub version: u32,
    pub state_dir: String,
    pub config_faults: usize,
    /// Whether the clients last read another config file than this process, whose settings are shown.
    pub config_differs: bool,
    pub paused: Option<Paused>,
    pub machine: MachineView,
    pub pools: BTreeMap<&'static str, PoolView>,
    pub ways_in: BTreeMap<&'static str, WayView>,
    pub cache: CacheCounters,
    /// How often `on_error` let work run without a ticket.
    pub unthrottled: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Paused {
    pub seconds: f64,
    /// `None` if it lasts until `resume`.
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
    /// The one in force after any fallback, and why it is.
    pub strategy: &'static str,
    pub basis: &'static str,
    /// With the tickets that are lent just now; 0 is no limit.
    pub limit: u32,
    pub min: u32,
    pub max: u32,
    pub memory_ceiling: Option<u32>,
    pub reason: String,
    pub running: usize,
    pub lent: usize,
    pub stalled: usize,
    pub queued: usize,
    pub queue_max: u32,
    pub admitted: u64,
    pub refused: u64,
    pub refused_by_reason: BTreeMap<&'static str, u64>,
    pub departed: u64,
    pub killed: u64,
    pub backoffs: BTreeMap<&'static str, u64>,
    /// Admissions that waited at most each of [`super::WAIT_BUCKETS`].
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
    pub pid: u32,
    pub service: String,
    pub client: String,
    pub repo: String,
    pub state: &'static str,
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
    pools: Option<Pools>,
    /// Whether to add up each holder's CPU and memory.
    with_usage: bool,
}

impl Observer {
    pub fn new(setup: Setup, with_usage: bool) -> Self {
        Self { setup, pools: None, with_usage }
    }

    pub fn snapshot(&mut self) -> Result<Snapshot> {
        if self.pools.as_ref().is_none_or(|pools| pools.table.is_unlinked()) {
            self.pools = Pools::open_existing(&self.setup)?;
        }
        let now = Moment::now();
        let Some(pools) = &mut self.pools else {
            self.setup.refresh();
            let mut header = Header::fresh();
            header.machine = machine_now(&self.setup);
            let plan = self.setup.config.plan(&header.machine);
            return Ok(assemble(&self.setup.state_dir, header, &plan, Vec::new(), now));
        };
        pools.refresh_config();
        pools.tend(Caller::Onlooker)?;
        pools.table.peek()?;
        let plan = pools.replan().clone();
        let work = pools.living(now, self.with_usage)?;
        let config_differs = pools.has_clients_config() == Some(false);
        Ok(Snapshot {
            config_differs,
            ..assemble(&self.setup.state_dir, *pools.table.header, &plan, work, now)
        })
    }
}

impl Pools {
    fn living(&self, now: Moment, with_usage: bool) -> Result<Vec<(Seat, Work)>> {
        let seats = &self.table.seats;
        let accounts = Accounts::read();
        let mut living = Vec::new();
        for (seat, label) in seats.iter().zip(Label::read_all(&self.folder, seats.len())) {
            let state = match seat.state() {
                State::Free | State::Yielded | State::Evicted => continue,
                State::Waiting | State::Dozing => "waiting",
                State::Granted | State::Running => "running",
                State::Stalled => "stalled",
            };
            // One that was woken since we read the table has swapped its bell for a lock.
            if !is_alive(seat, &self.tickets, &self.folder)?
                && self.tickets.holder(seat.pool(), seat.id)?.is_none()
            {
                continue;
            }
            let [service, client, repo] = label.texts(seat.id, &accounts);
            let usage = if with_usage && seat.holds_lock() {
                self.root_of(seat).and_then(process::usage)
            } else {
                None
            };
            let (cpu_seconds, memory_bytes) =
                usage.map(|usage| (usage.cpu_seconds, usage.memory_bytes)).unzip();
            let seconds = now.since(seat.since).as_secs_f64();
            let work = Work {
                pid: seat.pid,
                service,
                client,
                repo,
                state,
                seconds,
                waiting_for: None,
                cpu_seconds,
                memory_bytes,
            };
            living.push((*seat, work));
        }
        Ok(living)
    }
}

fn assemble(
    state_dir: &Path,
    mut header: Header,
    plan: &Plan,
    mut work: Vec<(Seat, Work)>,
    now: Moment,
) -> Snapshot {
    work.sort_by_key(|(seat, _)| (if seat.queued() { seat.turn } else { 0 }, seat.id));
    let mut pools = BTreeMap::new();
    for (pool, plan) in plan.pools() {
        header.pools[pool as usize].controller.conform(&plan.rules.strategy);
        let own = work.extract_if(.., |(seat, _)| seat.pool() == pool).unzip();
        pools.insert(pool.name(), pool_view(&header, pool, plan, own, now));
    }
    let ways = Way::NAMES.into_iter().zip(header.ways).filter(|(_, seen)| seen.count > 0);
    // Only a taker who sees another machine than the clients did can be left with an old sample.
    let interval = plan.pools().map(|(_, pool)| pool.rules.interval).min().unwrap_or_default();
    let is_current = now.since(header.sampled.at) <= interval.saturating_mul(2).max(Duration::from_secs(2));
    let known = |share: f64| (share >= 0.0 && is_current).then_some(share);
    Snapshot {
        version: 1,
        state_dir: state_dir.to_string_lossy().into_owned(),
        config_faults: plan.faults.len(),
        config_differs: false,
        paused: header.pause.remaining(now).map(|left| Paused {
            seconds: now.since(header.pause.since).as_secs_f64(),
            remaining_seconds: (left != Duration::MAX).then_some(left.as_secs_f64()),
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
        unthrottled: Ledger::of(state_dir).let_through(),
    }
}

fn pool_view(
    header: &Header,
    pool: Pool,
    plan: &PoolPlan,
    (seats, work): (Vec<Seat>, Vec<Work>),
    now: Moment,
) -> PoolView {
    let state: &PoolState = &header.pools[pool as usize];
    let door = header.door(pool, &plan.rules, now);
    let seats = Seating::new(seats, |_, _| true);
    let occupancy = door.occupancy(&seats);
    let (mut holders, mut waiters) = (Vec::new(), Vec::new());
    for (seat, work) in seats.iter().zip(work) {
        if seat.queued() {
            let waiting_for = Some(door.obstacle(&occupancy, seat).map_or("turn", Obstacle::name));
            waiters.push(Work { waiting_for, ..work });
        } else {
            holders.push(work);
        }
    }
    let running = seats.counted().count();
    let lent = seats.counted().filter(|seat| seat.is(LENT)).count();
    let (min, max) = plan.rules.strategy.range();
    let waits = state.waits.iter().scan(0, |sum, count| {
        *sum += count;
        Some(*sum)
    });
    PoolView {
        strategy: plan.rules.strategy.name(),
        basis: plan.basis.describe().0,
        limit: reported(door.limit.saturating_add(lent as u32).min(max)),
        min: reported(min),
        max: reported(max),
        memory_ceiling: plan.memory_ceiling,
        reason: state.controller.reason().unwrap_or_else(|| plan.starting_reason().to_owned()),
        running,
        lent,
        stalled: holders.len() - running,
        queued: waiters.len(),
        queue_max: plan.rules.queue_max,
        admitted: state.admitted,
        refused: state.refused_full + state.refused_timeout,
        refused_by_reason: [
            (Refusal::QUEUE_FULL, state.refused_full),
            (Refusal::TIMEOUT, state.refused_timeout),
        ]
        .into(),
        departed: state.departed,
        killed: state.killed,
        backoffs: Signal::NAMES.into_iter().zip(state.backoffs).collect(),
        wait_histogram: waits.collect(),
        wait_seconds: state.waited_micros as f64 / 1e6,
        holders,
        waiters,
    }
}
