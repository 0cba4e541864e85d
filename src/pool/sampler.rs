//! Reading the machine and resizing the pools, by whichever process gets the lease.
//!
//! Nobody waits: a process that does not get the lease goes on with the limits as they are.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt as _;
use std::time::Duration;

use anyhow::Result;
use bytemuck::Zeroable;
use fs2::FileExt;
use nix::fcntl::OFlag;

use super::layout::Header;
use super::transaction::Transaction;
use super::watch::is_watched;
use super::{Pools, Setup};
use crate::config::{Machine, Plan};
use crate::host::{Reading, census};
use crate::policy::headroom::GLANCE;
use crate::policy::rules::Pool;
use crate::policy::sample::Sample;
use crate::policy::seat::LENT;
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;

const LEASE: &str = "sampler";
/// A lease is held for about a millisecond. One this old belongs to a stopped process.
const LEASE_LAPSES: Duration = Duration::from_secs(1);
const CENSUS_EVERY: Duration = Duration::from_secs(60);

/// Who would take a reading.
#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    /// It asks for a ticket. `entering` is a pool that it is about to share with others.
    Client { entering: Option<Pool> },
    /// An operator's command, whose config, affinity and cgroup need not be those of git.
    Onlooker,
}

/// The machine as it is, read without the table.
pub fn machine_now(setup: &Setup) -> Machine {
    machine(&setup.host().read(), census::search_engines())
}

fn machine(reading: &Reading, search_engines: u64) -> Machine {
    Machine { cpus: reading.cpus, memory: reading.memory_total.unwrap_or(0), search_engines }
}

/// Takes the lease, which lasts until the file is closed: by drop, `exec` or death. The file keeps the time, and
/// the identity of the config file by which the pools are resized.
fn lease(folder: &Folder, now: Moment, config: u64) -> io::Result<Option<File>> {
    for _ in 0..2 {
        let file = folder.shared_file(LEASE)?;
        let mut taken = Moment::NEVER;
        if FileExt::try_lock_exclusive(&file).is_ok() {
            file.write_all_at(bytemuck::bytes_of(&[now.0, config]), 0)?;
            return Ok(Some(file));
        }
        file.read_at(bytemuck::bytes_of_mut(&mut taken), 0)?;
        if now.since(taken) < LEASE_LAPSES {
            break;
        }
        // If its holder was only slow, two take a reading, and the table accepts the first.
        folder.remove(LEASE);
    }
    Ok(None)
}

fn sample_is_due(header: &Header, plan: &Plan, now: Moment) -> bool {
    plan.pools().any(|(pool, plan)| {
        let state = &header.pools[pool as usize];
        now.since(header.sampled.at) >= state.controller.next_sample(&plan.rules, state.queued > 0)
    })
}

fn glance_is_due(header: &Header, plan: &Plan, now: Moment, entering: Option<Pool>) -> bool {
    // A little early, or a watcher that wakes once a glance would miss every other one.
    now.since(header.glance.at) >= GLANCE * 9 / 10
        && plan.pools().any(|(pool, plan)| {
            plan.rules.memory_per_ticket.is_some()
                && (entering == Some(pool) || header.pools[pool as usize].queued > 0)
        })
}

impl Pools {
    /// Takes whatever readings are due.
    pub(super) fn tend(&mut self, caller: Caller) -> Result<()> {
        let has_clients_config = caller != Caller::Onlooker || self.has_clients_config() == Some(true);
        self.table.read_header()?;
        let header = &mut self.table.header;
        let plan = self.planned.follow(&self.setup, header);
        let now = Moment::now();
        let entering = match caller {
            Caller::Client { entering } => entering,
            Caller::Onlooker if !has_clients_config || is_watched(header, &self.folder, now) => return Ok(()),
            Caller::Onlooker => None,
        };
        let reading_is_due = sample_is_due(header, plan, now) || glance_is_due(header, plan, now, entering);
        let survey_every = plan.pools().filter_map(|(_, pool)| pool.rules.stall.survey_every()).min();
        let survey_is_due =
            header.seats > 0 && survey_every.is_some_and(|every| now.since(header.surveyed) >= every);
        if !reading_is_due && !survey_is_due {
            return Ok(());
        }
        let Ok(Some(_lease)) = lease(&self.folder, now, self.setup.config.identity()) else { return Ok(()) };
        if reading_is_due && !(caller == Caller::Onlooker && self.sees_another_machine()) {
            self.read_machine(now)?;
        }
        if survey_is_due { self.survey() } else { Ok(()) }
    }

    /// Whether this process reads the same config file as the last client to take the lease, if one has.
    pub(super) fn has_clients_config(&self) -> Option<bool> {
        let mut stamp = [0_u64; 2];
        self.folder
            .file(LEASE, OFlag::O_RDONLY)
            .ok()?
            .read_exact_at(bytemuck::bytes_of_mut(&mut stamp), 0)
            .ok()?;
        Some(stamp[1] == self.setup.config.identity())
    }

    /// Whether this process has other CPUs or memory than whoever took the last reading. With a cgroup named,
    /// all look at the same one, and a difference is a real change.
    fn sees_another_machine(&self) -> bool {
        self.setup.config.general.cgroup.is_none() && {
            let (reading, header) = (self.setup.host().read(), &self.table.header);
            let seen = machine(&reading, 0);
            reading.boot == header.boot
                && (seen.cpus, seen.memory) != (header.machine.cpus, header.machine.memory)
        }
    }

    fn read_machine(&mut self, now: Moment) -> Result<()> {
        let header = &self.table.header;
        // A fresh header's machine has only just been counted.
        let search_engines = (now.since(header.census) >= CENSUS_EVERY).then(|| {
            if header.commits == 0 { header.machine.search_engines } else { census::search_engines() }
        });
        let reading = self.setup.host().read();
        for (pool, sample, limit) in self.transact(|table| table.take_in(&reading, search_engines))? {
            self.setup.log().record("sample", || {
                let mut line = serde_json::json!(sample);
                (line["pool"], line["limit"]) = (pool.name().into(), limit.into());
                line
            });
        }
        Ok(())
    }
}

impl Transaction<'_> {
    /// Returns the sample that each pool was given, and the limit that came of it.
    fn take_in(
        &mut self,
        reading: &Reading,
        search_engines: Option<u64>,
    ) -> io::Result<Vec<(Pool, Sample, u32)>> {
        let at = reading.counters.at;
        if self.now.since(at) > LEASE_LAPSES
            || at < self.header.glanced.at && self.header.glanced.at <= self.now
        {
            return Ok(Vec::new());
        }
        self.note_boot(reading.boot);
        for (pool, plan) in self.plan.pools() {
            self.header.pools[pool as usize].controller.conform(&plan.rules.strategy);
        }
        let header = &mut *self.header;
        if search_engines.is_some() {
            header.census = at;
        }
        header.machine = machine(reading, search_engines.unwrap_or(header.machine.search_engines));
        if at.since(header.glanced.at) >= GLANCE / 2 {
            let cpu = reading.since(&header.glanced).cpu;
            header.glance.update(at, reading.cpus, cpu, reading.memory_available, self.seats);
            header.glanced = reading.counters;
        }
        if !sample_is_due(header, self.plan, at) {
            return Ok(Vec::new());
        }
        let earlier = std::mem::replace(&mut header.sampled, reading.counters);
        let sample = reading.since(&earlier);
        (header.cpu, header.memory) = (sample.cpu.unwrap_or(-1.0), sample.memory.unwrap_or(-1.0));
        if earlier.at == Moment::NEVER || earlier.at >= at {
            return Ok(Vec::new());
        }
        self.check_holders(|_| true)?;
        self.dispatch()?;
        Ok(self.resize(sample))
    }

    fn resize(&mut self, machine: Sample) -> Vec<(Pool, Sample, u32)> {
        let mut samples = Vec::new();
        for (pool, plan) in self.plan.pools() {
            let running = self.seats.counted().filter(|seat| seat.pool() == pool && !seat.is(LENT)).count();
            let (running, queued) = (Some(running as u32), Some(self.seats.queued(pool) as u32));
            let sample = Sample { running, queued, ..machine };
            let state = &mut self.header.pools[pool as usize];
            for event in state.controller.observe(&plan.rules, &sample) {
                state.backoffs[event.signal as usize] += 1;
            }
            samples.push((pool, sample, state.controller.limit()));
        }
        samples
    }

    /// A state folder on disk outlives a reboot, but its times and the kernel's counters do not.
    pub fn note_boot(&mut self, boot: u64) {
        let header = &mut *self.header;
        if boot != 0
            && std::mem::replace(&mut header.boot, boot) != boot
            && header.sampled.at != Moment::NEVER
        {
            (header.sampled, header.glanced, header.pause) = Zeroable::zeroed();
            header.pools.iter_mut().for_each(|pool| pool.controller = Zeroable::zeroed());
        }
    }
}
