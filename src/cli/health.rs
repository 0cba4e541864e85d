//! `health`: one line for HAProxy's agent check.

use std::io::Write;

use anyhow::Result;

use crate::control::snapshot::{Observer, PoolView, Snapshot};
use crate::setup::Setup;

/// For a server whose pool cannot be read. It still serves git, so it must not be taken out.
const UNKNOWN_WEIGHT: u32 = 50;

pub fn run(setup: Setup, out: &mut impl Write) -> Result<()> {
    // The line gives only a weight, and the rest is a comment. HAProxy would take the word `ready` as an order to end a
    // drain that its own operator has set.
    let weight = match Observer::new(setup, false).snapshot() {
        Ok(snapshot)
            if snapshot.paused.as_ref().is_some_and(|pause| !pause.writes_only)
                && snapshot.mode == "enforce" =>
        {
            0
        }
        Ok(snapshot) => weight(&snapshot),
        Err(error) => {
            super::common::warn(format_args!("{error:#}"));
            UNKNOWN_WEIGHT
        }
    };
    Ok(writeln!(out, "{weight}% # {}", if weight == 0 { "drain" } else { "ready" })?)
}

/// Never 0: if every server is full, they must all go on queueing.
fn weight(snapshot: &Snapshot) -> u32 {
    let headroom =
        snapshot.pools.values().map(|pool| headroom(pool, snapshot.machine.cpu)).fold(1.0, f64::min);
    ((headroom * 100.0).round() as u32).max(1)
}

fn headroom(pool: &PoolView, cpu: Option<f64>) -> f64 {
    let free = |tickets: u32| 1.0 - pool.running as f64 / f64::from(tickets);
    match pool.strategy {
        _ if pool.queued > 0 => 0.0,
        _ if pool.limit == 0 => 1.0,
        // An adaptive limit rises on demand for as long as the CPU has room.
        "adaptive" => free(pool.max).min(1.0 - cpu.unwrap_or(0.0)),
        _ => free(pool.limit),
    }
}
