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
use crate::setup::Setup;
use crate::sys::clock::Moment;
use crate::sys::fd;
use crate::sys::process::{detach, own_cpu, pidfd};
use crate::sys::scheduling::set_time_slice;

/// Meters are earned at this rate, and this many can be saved up.
const ONE_EVERY: Duration = Duration::from_secs(1);
const MOST_SAVED: u32 = 128;
/// Of the polls of one kind, one in this many gets a meter, and so do these early ones. The first is often a client's
/// cheapest, or finds nothing in memory.
const ONE_IN: u8 = 16;
const EARLY: [u8; 2] = [2, 5];
/// With so short a slice, the meter gets a CPU as soon as it wakes.
const SLICE: Duration = Duration::from_micros(100);
/// Each look slows the poll down.
const LEAST_GAP: Duration = Duration::from_millis(1);
/// Longer work is measured by its pack stage, or by the scheduler.
const LONGEST: Duration = Duration::from_secs(10);

/// Who measures an operation that is to have a meter.
#[derive(Clone, Copy, PartialEq)]
pub enum Meter {
    Detached,
    /// The shim stays on as the parent. This is for work that is done by a child of git's, whose time another process can
    /// read only in whole clock ticks.
    Itself,
}

/// Whether `entry` is to have a meter.
pub fn take_turn(header: &mut Header, entry: &Entry, now: Moment) -> bool {
    let count = &mut header.polls[entry.cost_key as usize % POLL_COUNTERS];
    let number = std::mem::replace(count, count.wrapping_add(1));
    let owed = header.meters_earned.left(now);
    let is_chosen = number.is_multiple_of(ONE_IN) || EARLY.contains(&number);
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
    let own_micros = own_cpu().as_micros() as u32;
    let _ = connection
        .transact(|transaction| Ok(transaction.note(id, |notes| notes.overhead_micros = own_micros)));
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
    // A short slice would run out under the table's lock.
    set_time_slice(std::process::id(), Duration::ZERO);
    let own_micros = own_cpu().as_micros() as u32;
    connection.transact(|transaction| {
        transaction.header.last_meter = std::process::id().into();
        transaction.note(id, |notes| {
            let cpu_micros = (cpu.as_micros() as u64).saturating_sub(notes.overhead_micros.into());
            notes.cpu_micros = notes.cpu_micros.max(cpu_micros);
            notes.overhead_micros = notes.overhead_micros.saturating_add(own_micros);
            if was_seen_to_end && cpu_micros > 0 {
                notes.metered_micros = ran.as_micros() as u32;
            }
        });
        Ok(())
    })
}
