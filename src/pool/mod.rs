//! The pools that all processes share: a table in shared memory, kernel locks for tickets, and a
//! FIFO to wake each waiter. `docs/architecture.md` gives the protocol.

mod admission;
mod bell;
mod claim;
mod label;
mod layout;
mod lineage;
mod pause;
mod repair;
mod request;
mod sampler;
pub mod snapshot;
mod step;
mod survey;
mod table;
mod tickets;
mod transaction;
mod watch;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use layout::{CacheCounters, WAIT_BUCKETS};
pub use lineage::Standing;
pub use request::{Outcome, Presence, Progress, Refusal, Request, Ticket, Unattended, Way};
pub use sampler::machine_now;

use crate::config::{Config, Machine, Places, Plan};
use crate::host::Host;
use crate::log::Log;
use crate::log::ledger::Topic;
use crate::sys::folder::Folder;
use layout::Header;
use table::Table;
use tickets::Tickets;

/// Made by `install.sh --shared`, for all accounts that serve git.
const SYSTEM_STATE_DIR: &str = "/run/git-throttle";
/// With a uid after it, one account's own folder. It is not under XDG_RUNTIME_DIR, which sshd and a
/// web server would not agree on.
const PRIVATE_STATE_DIR: &str = "/dev/shm/git-throttle-";

/// The configuration, and the state folder that goes with it.
#[derive(Clone, Debug)]
pub struct Setup {
    pub places: Places,
    pub config: Config,
    pub state_dir: PathBuf,
}

impl Setup {
    pub fn load(places: Places) -> Self {
        let config = Config::load(places.config.clone());
        let state_dir = places.state_dir.clone().or_else(|| config.general.state_dir.clone());
        Self { state_dir: state_dir.unwrap_or_else(default_state_dir), places, config }
    }

    pub fn log(&self) -> Log<'_> {
        Log { file: self.config.general.log.as_deref(), state_dir: &self.state_dir }
    }

    /// The private pools of other accounts, unless the state folder was named on purpose.
    pub fn other_pools(&self) -> Vec<PathBuf> {
        let is_private = |folder: &Path| {
            let uid = folder.to_str().and_then(|name| name.strip_prefix(PRIVATE_STATE_DIR));
            uid.is_some_and(|uid| uid.parse::<u32>().is_ok())
        };
        let unnamed = self.places.state_dir.is_none() && self.config.general.state_dir.is_none();
        let neighbours = Path::new(PRIVATE_STATE_DIR)
            .parent()
            .filter(|_| unnamed)
            .and_then(|parent| parent.read_dir().ok());
        let paths = neighbours.into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(|path| is_private(path) && *path != self.state_dir).collect()
    }

    pub fn host(&self) -> Host<'_> {
        Host { proc: self.config.general.proc.as_deref(), cgroup: self.config.general.cgroup.as_deref() }
    }
}

fn default_state_dir() -> PathBuf {
    if Path::new(SYSTEM_STATE_DIR).symlink_metadata().is_ok() {
        return SYSTEM_STATE_DIR.into();
    }
    format!("{PRIVATE_STATE_DIR}{}", nix::unistd::geteuid()).into()
}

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

    /// Takes in an edit of the config file.
    fn refresh_config(&mut self) {
        if self.setup.config.refresh() {
            self.planned = Planned::default();
        }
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
        self.transact(|table| {
            let probe = bell::Bell::hang(table.folder, 0);
            bell::take_down(table.folder, 0);
            probe.map(drop)
        })
    }

    /// Adds to the cache's counters. They are statistics: a failure is not worth reporting.
    pub fn count_cache(&mut self, add: impl Fn(&mut CacheCounters)) {
        let _ = self.transact(|table| {
            add(&mut table.header.cache);
            Ok(())
        });
    }
}
