//! Measuring a sample of the operations whose end nothing of ours sees, such as polls.
//!
//! The kernel forgets a process's CPU time as soon as its parent has waited for it. So a meter, which is no relation of
//! git's, reads that time ever less often until the process has gone. Only a few operations get a meter, so that
//! the rest cost nothing more.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::connection::Connection;
use super::store::header::{Header, POLL_COUNTERS};
use crate::host::process::{cpu_time, is_zombie};
use crate::policy::entry::Entry;
use crate::policy::level::Level;
use crate::setup::Setup;
use crate::sys::clock::Moment;
use crate::sys::fd;
use crate::sys::process::{detach, own_cpu, pidfd};
use crate::sys::scheduling::set_time_slice;

/// Meters are earned at this rate, and this many can be saved up.
const ONE_EVERY: Duration = Duration::from_secs(1);
const MOST_SAVED: u32 = 128;
/// Of 256 polls of one kind, these get a meter. The first is often a client's cheapest, or finds nothing in memory.
const METERED: [u8; 6] = [0, 2, 5, 15, 46, 121];
/// Polls that are dear vary more, and a meter adds little to them. So one in this many gets one too.
const ONE_OF_THE_DEAR: u8 = 16;
/// With so short a slice, the meter gets a CPU as soon as it wakes.
const SLICE: Duration = Duration::from_micros(100);
/// Each look slows the poll down.
const LEAST_GAP: Duration = Duration::from_millis(1);
/// Longer work is measured by its pack stage, or by the scheduler.
const LONGEST: Duration = Duration::from_secs(10);

/// Whether `entry` is to have a meter.
pub fn take_turn(header: &mut Header, entry: &Entry, now: Moment) -> bool {
    let count = &mut header.polls[entry.cost_key as usize % POLL_COUNTERS];
    let number = std::mem::replace(count, count.wrapping_add(1));
    let owed = header.meters_earned.left(now);
    let cost = header.shared.costs.get(entry.cost_key, now);
    let is_dear = cost.is_some_and(|cost| Level::of(cost.cpu_ms) > Level::LOWEST);
    let is_chosen = METERED.contains(&number) || is_dear && number.is_multiple_of(ONE_OF_THE_DEAR);
    if !is_chosen || owed > ONE_EVERY * MOST_SAVED {
        return false;
    }
    // In a container with no init, nobody waits for an orphan, so every meter would stay behind as a zombie.
    if header.last_meter != 0 && is_zombie(header.last_meter as u32) {
        return false;
    }
    header.meters_earned = now.after(owed + ONE_EVERY);
    true
}

/// Starts a meter for this process, which has the entry `id` and is about to become git.
pub fn start(connection: &mut Connection, id: u64) {
    let (setup, pid) = (&connection.setup, std::process::id());
    let _ = detach(|| _ = measure(setup, id, pid));
    // The polls that have no meter are taken to cost what this one does, and so must not pay for its fork.
    let _ = connection.transact(|transaction| {
        Ok(transaction.note(id, |notes| notes.overhead_micros = own_cpu().as_micros() as u32))
    });
}

fn measure(setup: &Setup, id: u64, pid: u32) -> Result<()> {
    set_time_slice(std::process::id(), SLICE);
    let (process, started) = (pidfd(pid)?, Instant::now());
    let (mut cpu, mut read_at, mut has_ended) = (Duration::ZERO, started, false);
    while !has_ended && started.elapsed() < LONGEST {
        has_ended = fd::readable(process.as_fd(), (started.elapsed() / 8).max(LEAST_GAP));
        if let Some(now) = cpu_time(pid) {
            (cpu, read_at) = (cpu.max(now), Instant::now());
        }
    }
    let (ran, was_seen_to_end) = (started.elapsed(), has_ended && read_at.elapsed() <= cpu / 4);
    let Some(mut connection) = Connection::open_if_there(setup)? else { return Ok(()) };
    connection.administer(|transaction| {
        transaction.header.last_meter = std::process::id().into();
        transaction.note(id, |notes| {
            let cpu_micros = (cpu.as_micros() as u64).saturating_sub(notes.overhead_micros.into());
            notes.cpu_micros = notes.cpu_micros.max(cpu_micros);
            notes.overhead_micros = notes.overhead_micros.saturating_add(own_cpu().as_micros() as u32);
            if was_seen_to_end && cpu_micros > 0 {
                notes.metered_micros = ran.as_micros() as u32;
            }
        });
        Ok(())
    })
}
