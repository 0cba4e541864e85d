//! The pauses. They add up: the server is paused while any is in force.

use std::fs::File;
use std::time::Duration;

use anyhow::Result;
use bytemuck::Zeroable;
use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};

use super::{Order, Orders};
use crate::host::process;
use crate::policy::table;
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;
use crate::sys::lock;

pub(crate) const FILE: Order =
    Order { name: "pauses", is_sound: |bytes| serde_json::from_slice::<Vec<Pause>>(bytes).is_ok() };

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    /// A digest of the boot's id, or 0 if that is unknown. A reboot ends every pause.
    pub boot: u64,
    /// As a [`Moment`]. It also tells one pause from another.
    pub since: u64,
    pub length: Option<Duration>,
    pub phase: Phase,
    #[serde(default)]
    pub holds_only_writes: bool,
    pub owner: Option<Owner>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Phase {
    Begun,
    /// It waits for a hook's background jobs, which may be reading from this server.
    AwaitingJobs,
    /// All that may write has ended, so even exempt work of that kind must now wait.
    Sealed,
    /// Sealed, but the command of another pause has been allowed to write.
    Overrun,
}

/// The `pause -- COMMAND` with which a pause ends. It has a lock on a file named for the pause.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub pid: u32,
    /// When it started, which tells it from a process that has the same id in another namespace.
    pub started: Option<u64>,
}

impl Pause {
    /// `Duration::MAX` if its end is not known, and `None` once it is over.
    pub fn remaining(&self, now: Moment) -> Option<Duration> {
        self.length.map_or(Some(Duration::MAX), |length| length.checked_sub(now.since(Moment(self.since))))
    }

    fn lock_name(&self) -> String {
        format!("pause.{}", self.since)
    }

    /// Shows that its owner lives, in each folder in which clients may look.
    pub(crate) fn lock(&self, orders: Orders) -> Result<Vec<File>> {
        let disk = orders.make_disk().ok();
        let on_disk = disk.and_then(|folder| folder.shared_file(&self.lock_name()).ok());
        let in_state = orders.state.map(|folder| folder.shared_file(&self.lock_name())).transpose()?;
        let files: Vec<File> = in_state.into_iter().chain(on_disk).collect();
        files.iter().try_for_each(lock::share)?;
        Ok(files)
    }

    fn is_in_force(&self, orders: Orders, boot: u64, now: Moment) -> bool {
        let is_locked_in = |folder: &Folder| {
            let file = folder.file(&self.lock_name(), OFlag::O_RDONLY);
            file.and_then(|file| lock::find(file, 0, 0)).is_ok_and(|lock| lock.is_some())
        };
        let has_its_owner =
            || orders.state.is_some_and(is_locked_in) || orders.disk().as_ref().is_some_and(is_locked_in);
        let is_of_this_boot = self.boot == boot || self.boot == 0 || boot == 0;
        is_of_this_boot && self.remaining(now).is_some() && (self.owner.is_none() || has_its_owner())
    }
}

/// The pauses in force.
pub struct Pauses(pub Vec<Pause>);

impl Pauses {
    fn of(orders: Orders, bytes: &[u8]) -> Self {
        let mut pauses: Vec<Pause> = serde_json::from_slice(bytes).unwrap_or_default();
        if !pauses.is_empty() {
            let (boot, now) = (orders.setup.host().boot(), Moment::now());
            pauses.retain(|pause| pause.is_in_force(orders, boot, now));
        }
        Self(pauses)
    }

    pub fn read(orders: Orders) -> Self {
        Self::of(orders, &orders.read(&FILE).unwrap_or_default())
    }

    /// The inner error is why the change would not outlast the state folder.
    pub(crate) fn change(orders: Orders, change: impl FnOnce(&mut Vec<Pause>)) -> Result<Result<()>> {
        orders.change(&FILE, |bytes| {
            let Self(mut pauses) = Self::of(orders, bytes);
            change(&mut pauses);
            let before: Vec<Pause> = serde_json::from_slice(bytes).unwrap_or_default();
            for ended in before.iter().filter(|old| pauses.iter().all(|pause| pause.since != old.since)) {
                let disk = orders.disk();
                for folder in orders.state.into_iter().chain(&disk) {
                    folder.remove(&ended.lock_name());
                }
            }
            Ok(serde_json::to_vec(&pauses)?)
        })
    }

    pub fn as_one(&self) -> table::PauseInForce {
        let Some(since) = self.0.iter().map(|pause| pause.since).min() else { return Zeroable::zeroed() };
        let end = |pause: &Pause| Some(pause.since + pause.length?.as_micros() as u64);
        let ends: Option<Vec<u64>> = self.0.iter().map(end).collect();
        let is_sealed = self.0.iter().any(|pause| matches!(pause.phase, Phase::Sealed | Phase::Overrun));
        let awaits_jobs = self.0.iter().any(|pause| pause.phase == Phase::AwaitingJobs);
        table::PauseInForce {
            since: Moment(since),
            micros: ends.and_then(|ends| ends.into_iter().max()).map_or(0, |last| (last - since).max(1)),
            is_sealed: is_sealed.into(),
            lets_reads_in: (awaits_jobs || self.hold_only_writes()).into(),
        }
    }

    pub fn hold_only_writes(&self) -> bool {
        self.0.iter().all(|pause| pause.holds_only_writes)
    }

    pub fn owners(&self) -> impl Iterator<Item = Owner> {
        self.0.iter().filter_map(|pause| pause.owner)
    }

    /// Whether this process is part of a command that a pause has been made for. If so and it `writes`, the pauses of
    /// other commands are marked as overrun.
    pub(crate) fn let_us_pass(&self, orders: Orders, writes: bool) -> bool {
        let is_ours = |owner: Owner| {
            process::ancestors().0.contains(&owner.pid) && process::started(owner.pid) == owner.started
        };
        let is_overrun =
            |pause: &Pause| pause.phase == Phase::Sealed && pause.owner.is_some_and(|owner| !is_ours(owner));
        let may_pass = self.owners().any(is_ours);
        if may_pass && writes && self.0.iter().any(is_overrun) {
            let overrun = |pauses: &mut Vec<Pause>| {
                for pause in pauses.iter_mut().filter(|pause| is_overrun(pause)) {
                    pause.phase = Phase::Overrun;
                }
            };
            return Self::change(orders, overrun).is_ok();
        }
        may_pass
    }
}
