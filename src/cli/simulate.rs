//! `simulate`: samples in, limits out, through the controller that the shims use.

use std::io::{self, BufRead, Read, Write};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytemuck::Zeroable;
use serde_json::{Map, Value, json};

use super::common::{FAULTY, pool_name, warn};
use crate::policy::limit::controller::Controller;
use crate::policy::limit::sample::Sample;
use crate::policy::pool::Pool;
use crate::policy::rules::reported;
use crate::setup::Setup;

const LONGEST_LINE: u64 = 1 << 20;
const SHARES: [&str; 6] = ["cpu", "memory", "throttled", "cpu_pressure", "memory_pressure", "io_pressure"];
const COUNTS: [&str; 3] = ["running", "queued", "oom_kills"];
/// What the log adds to a sample.
const LOG_FIELDS: [&str; 4] = ["event", "time", "pool", "limit"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The pool whose settings to use
    #[arg(long, value_name = "NAME", default_value = "hosting", value_parser = pool_name())]
    pool: Pool,
}

pub fn run(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<u8> {
    let (plan, _) = setup.config.explain(&setup.machine());
    for fault in &plan.faults {
        warn(fault.at(setup.config.path()));
    }
    let Some(plan) = plan.pool(arguments.pool) else {
        warn("the pack-objects pool is off: the config file has no [pack_objects_limiting]");
        return Ok(FAULTY);
    };
    let mut controller = Controller::zeroed();
    let mut input = io::stdin().lock();
    let mut status = 0;
    for number in 1.. {
        let mut line = Vec::new();
        if (&mut input).take(LONGEST_LINE).read_until(b'\n', &mut line)? == 0 {
            break;
        }
        let parsed = if line.len() as u64 == LONGEST_LINE && !line.ends_with(b"\n") {
            input.skip_until(b'\n')?;
            Err(anyhow!("longer than 1 MiB"))
        } else {
            sample(&line, arguments.pool)
        };
        match parsed {
            Ok(Some(sample)) => controller.observe(&plan.rules, &sample),
            Ok(None) => continue,
            Err(error) => {
                warn(format_args!("skipped line {number}: {error:#}"));
                status = FAULTY;
                continue;
            }
        };
        let limit = reported(controller.limit());
        let reason = controller.reason().unwrap_or_else(|| plan.starting_reason().to_owned());
        writeln!(out, "{}", json!({ "limit": limit, "reason": reason }))?;
        // A model of a machine may wait for this answer before it gives the next sample.
        out.flush()?;
    }
    Ok(status)
}

/// `None` for a blank line, and for a log line that is not a sample of `pool`.
fn sample(line: &[u8], pool: Pool) -> Result<Option<Sample>> {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    if line.is_empty() {
        return Ok(None);
    }
    let fields: Map<String, Value> = serde_json::from_slice(line).context("expected one JSON object")?;
    let differs = |name: &str, wanted: &str| fields.get(name).is_some_and(|value| value != wanted);
    if differs("event", "sample") || differs("pool", pool.name()) {
        return Ok(None);
    }
    for (name, value) in
        fields.iter().filter(|(name, value)| !value.is_null() && !LOG_FIELDS.contains(&name.as_str()))
    {
        let within = |most: f64| value.as_f64().is_some_and(|number| (0.0..=most).contains(&number));
        match name.as_str() {
            "seconds" => ensure!(within(1e9), "`seconds` must be a number from 0 to 1e9"),
            name if SHARES.contains(&name) => ensure!(within(1.0), "`{name}` must be a share from 0 to 1"),
            name if COUNTS.contains(&name) => {
                ensure!(value.is_u64() && within(1e9), "`{name}` must be a whole number")
            }
            _ => bail!(
                "unknown field `{name}`; a sample has seconds, {}, {}",
                SHARES.join(", "),
                COUNTS.join(", ")
            ),
        }
    }
    Ok(Some(serde_json::from_value(fields.into())?))
}
