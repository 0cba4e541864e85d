//! The pools that all processes share: a table in shared memory, kernel locks for tickets, and a
//! FIFO to wake each waiter. `docs/architecture.md` gives the protocol.

mod admission;
mod bell;
mod claim;
mod exclusion;
mod label;
mod layout;
mod lineage;
mod pause;
mod repair;
mod request;
mod sampler;
mod setup;
pub mod snapshot;
mod step;
mod survey;
mod table;
mod tickets;
mod transaction;
mod watch;

use anyhow::{Context, Result};

pub use layout::{CacheCounters, WAIT_BUCKETS};
pub use lineage::Standing;
pub use request::{Outcome, Presence, Progress, Refusal, Request, Ticket, Unattended, Way};
pub use sampler::machine_now;
pub use setup::Setup;

use crate::config::{Machine, Plan};
use crate::log::ledger::Topic;
use crate::policy::rules::Pool;
use crate::policy::seat::Seat;
use crate::sys::folder::Folder;
use layout::Header;
use table::Table;
use tickets::Tickets;
use transaction::is_alive;

/// One process's connection to the pools.
pub struct Pools {
    setup: Setup,
    folder: Folder,
    table: Table,
    tickets: Tickets,
    planned: Planned,
}

/// The plan, and the machine that it was worked out for.
#[derive(Default)]
struct Planned(Option<(Machine, Plan)>);

impl Planned {
    /// Brings the plan up to date with the machine that `header` describes.
    fn follow(&mut self, setup: &Setup, header: &mut Header) -> &Plan {
        if header.machine.cpus <= 0.0 {
            // Fresh state, and the first sample is not in yet.
            header.machine = self.0.as_ref().map_or_else(|| machine_now(setup), |(machine, _)| *machine);
        }
        self.0.take_if(|(machine, _)| bytemuck::bytes_of(machine) != bytemuck::bytes_of(&header.machine));
        &self.0.get_or_insert_with(|| (header.machine, setup.config.plan(&header.machine))).1
    }
}

impl Pools {
    /// Opens the state folder, making it if need be.
    pub fn open(setup: &Setup) -> Result<Self> {
        Self::within(Folder::open_or_make(&setup.state_dir)?, setup)
    }

    /// Opens the state folder if it exists. An operator's command must not make it: made by root, it
    /// would shut out the account that serves git.
    pub fn open_existing(setup: &Setup) -> Result<Option<Self>> {
        setup.ensure_reaches_git()?;
        Folder::open(&setup.state_dir)?.map(|folder| Self::within(folder, setup)).transpose()
    }

    fn within(folder: Folder, setup: &Setup) -> Result<Self> {
        let unusable = || format!("cannot use {}", setup.state_dir.display());
        let table = Table::open(&folder).with_context(unusable)?;
        let tickets = Tickets::open(&folder).with_context(unusable)?;
        Ok(Self { setup: setup.clone(), folder, table, tickets, planned: Planned::default() })
    }

    fn replan(&mut self) -> &Plan {
        self.planned.follow(&self.setup, &mut self.table.header)
    }

    /// Takes in an edit of the config file. Returns whether there was one.
    fn refresh_config(&mut self) -> bool {
        let edited = self.setup.refresh();
        if edited {
            self.planned = Planned::default();
        }
        edited
    }

    fn log_config_faults(&mut self) {
        if let Some(fault) = self.replan().faults.first().cloned() {
            let message =
                format!("{} (`git-throttle config` lists every fault)", fault.at(self.setup.config.path()));
            self.setup.log().fault(Topic::Config, &message);
        }
    }

    /// Checks that this account can do all that a waiter must.
    pub fn probe(&mut self) -> Result<()> {
        self.administer(|table| {
            let probe = bell::Bell::hang(table.folder, 0);
            bell::take_down(table.folder, 0);
            probe.map(drop)
        })
    }

    /// Whether a client has all the tickets that `per_client.max` allows it. Takes no lock.
    pub fn is_at_cap(&mut self, pool: Pool, client: u64) -> bool {
        let Some(cap) = self.replan().pool(pool).and_then(|plan| plan.rules.per_client) else { return false };
        let is_theirs = |seat: &&Seat| {
            (seat.pool(), seat.client) == (pool, client)
                && is_alive(seat, &self.tickets, &self.folder).unwrap_or(false)
        };
        self.table.peek().is_ok() && self.table.seats.counted().filter(is_theirs).count() >= cap as usize
    }

    /// Adds to the cache's counters. They are statistics: a failure is not worth reporting.
    pub fn count_cache(&mut self, add: impl Fn(&mut CacheCounters)) {
        let _ = self.transact(|table| {
            add(&mut table.header.cache);
            Ok(())
        });
    }
}
