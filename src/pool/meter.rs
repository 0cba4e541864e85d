//! Measuring a sample of the operations whose end nothing of ours sees, such as polls.
//!
//! The kernel forgets a process's CPU time as soon as its parent has waited for it. So a meter, which is no relation of
//! git's, reads that time ever less often until the process has gone. Only a few operations get a meter, so that
//! the rest cost nothing more.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::connection::Connection;
use super::store::header::Header;
use crate::host::process::{is_zombie, usage};
use crate::policy::entry::Entry;
use crate::policy::level::Level;
use crate::setup::Setup;
use crate::sys::clock::Moment;
use crate::sys::fd;
use crate::sys::process::{detach, pidfd};

/// Meters are earned at this rate, and this many can be saved up.
const ONE_EVERY: Duration = Duration::from_secs(10);
const MOST_SAVED: u32 = 8;
const LEAST_GAP: Duration = Duration::from_micros(300);
/// Longer work is measured by its pack stage, or by the scheduler.
const LONGEST: Duration = Duration::from_secs(10);

/// Whether `entry` is to have a meter.
pub fn take_turn(header: &mut Header, entry: &Entry, now: Moment) -> bool {
    let owed = header.meters_earned.left(now);
    // The first request after a gap is often a client's cheapest, so chance has a say once meters are scarce.
    let usual = if entry.id.is_multiple_of(2) { MOST_SAVED - 1 } else { MOST_SAVED - 2 };
    // Cheap requests must leave some for the kinds that cost most.
    let is_dear = header
        .shared
        .costs
        .get(entry.cost_key, now)
        .is_some_and(|cost| Level::of(cost.cpu_ms) > Level::LOWEST);
    let most_owed = ONE_EVERY * if is_dear { usual + MOST_SAVED } else { usual };
    // In a container with no init, nobody waits for an orphan, so every meter would stay behind as a zombie.
    if owed > most_owed || header.last_meter != 0 && is_zombie(header.last_meter as u32) {
        return false;
    }
    header.meters_earned = now.after(owed + ONE_EVERY);
    true
}

/// Starts a meter for this process, which has the entry `id` and is about to become git.
pub fn start(setup: &Setup, id: u64) {
    let pid = std::process::id();
    let _ = detach(|| _ = measure(setup, id, pid));
}

fn measure(setup: &Setup, id: u64, pid: u32) -> Result<()> {
    let process = pidfd(pid);
    let started = Instant::now();
    let mut cpu_seconds = 0.0_f64;
    let mut has_ended = process.is_err();
    while let Ok(process) = &process
        && !has_ended
        && started.elapsed() < LONGEST
    {
        has_ended = fd::readable(process.as_fd(), (started.elapsed() / 16).max(LEAST_GAP));
        cpu_seconds = cpu_seconds.max(usage(pid).map_or(0.0, |usage| usage.cpu_seconds));
    }
    let Some(mut connection) = Connection::open_if_there(setup)? else { return Ok(()) };
    connection.administer(|transaction| {
        transaction.header.last_meter = std::process::id().into();
        transaction.note(id, |notes| {
            let cpu_micros = ((cpu_seconds * 1e6) as u64).saturating_sub(notes.overhead_micros.into());
            notes.cpu_micros = notes.cpu_micros.max(cpu_micros);
            if has_ended && cpu_micros > 0 {
                notes.metered_micros = started.elapsed().as_micros() as u32;
            }
        });
        Ok(())
    })
}
