//! `report`: what happened, who used the machine, and what to do about it.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::common::{length, print_json, warn};
use super::view::{fit, wrap};
use crate::policy::class::DEFAULT;
use crate::policy::pattern::Requester;
use crate::pool::blocks::Blocks;
use crate::pool::orders::Orders;
use crate::pool::{Connection, Setup, accounting};
use crate::report::findings::{self, Finding, Present};
use crate::report::{By, COLUMNS, Observed, Row, Slice, Summary};
use crate::sys::clock::unix_ms;
use crate::text;

const MOST_ROWS: usize = 6;
const MOST_FINDINGS: usize = 4;
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

#[derive(clap::Args)]
pub struct Arguments {
    /// How far back to look, such as 90m or 7d
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = span)]
    since: Duration,
    /// What to add up by
    #[arg(long, default_value = "client")]
    by: By,
    /// Print JSON, with every row and finding
    #[arg(long)]
    json: bool,
}

fn span(text: &str) -> Result<Duration, String> {
    Some(length(text)?)
        .filter(|span| !span.is_zero())
        .ok_or("expected more than no time; write it as 90m or 7d".into())
}

#[derive(Serialize)]
struct NamedRow<'a> {
    name: String,
    #[serde(flatten)]
    row: &'a Row,
}

#[derive(Serialize)]
struct Report<'a> {
    version: u32,
    dir: String,
    by: By,
    since_seconds: f64,
    damaged_lines: u64,
    total: &'a Row,
    observed: Observed,
    findings: Vec<Finding>,
    timeline: &'a [Slice],
    rows: Vec<NamedRow<'a>>,
}

pub fn run(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let (general, history) = (&setup.config.general, setup.history());
    ensure!(
        general.history.enabled || history.path.exists(),
        "there is no history, since history.enabled is false"
    );
    // The history is worth reading even if the pool is not usable.
    let mut connection = Connection::open_existing(setup).ok().flatten();
    // With another config than the clients', their records would go to the wrong history.
    if let Some(connection) = connection.as_mut().filter(|connection| !connection.config_differs()) {
        let _ = accounting::record_ended(connection, &Default::default());
    }
    let blocks = Blocks::read(Orders { setup, state: connection.as_ref().map(Connection::folder) });
    let cpus = setup.machine().cpus;
    let mut summary = Summary::new(arguments.by, unix_ms() as f64 / 1e3, arguments.since, &general.cache);
    let mut damaged_lines = 0;
    for folder in setup.history_folders()? {
        damaged_lines += history.read(&folder, arguments.since, |record| summary.add(record))?;
    }
    let timeline = summary.timeline.slices(cpus);
    let report = Report {
        version: 1,
        dir: history.path.to_string_lossy().into_owned(),
        by: arguments.by,
        since_seconds: arguments.since.as_secs_f64(),
        damaged_lines,
        total: &summary.total,
        observed: summary.observed,
        findings: find(&summary, setup, &blocks),
        timeline: &timeline,
        rows: summary.rows.sorted().into_iter().map(|(name, row)| NamedRow { name, row }).collect(),
    };
    if damaged_lines > 0 {
        warn(format_args!("{damaged_lines} lines in {} are damaged, and were skipped", report.dir));
    }
    if arguments.json { print_json(&report, out) } else { print_text(&report, cpus, out) }
}

fn find(summary: &Summary, setup: &Setup, blocks: &Blocks) -> Vec<Finding> {
    let classes = setup.config.classes(None);
    let is_dealt_with = |client: &str| {
        let address = client.trim_end_matches("/64").parse().ok();
        let requester = Requester {
            client: client.into(),
            address,
            service: "upload-pack".into(),
            ..Requester::default()
        };
        blocks.against(&requester).is_some() || classes.of(&requester, 1.0).name != DEFAULT
    };
    findings::all(
        summary,
        &Present { is_caching: setup.config.general.cache.enabled, is_dealt_with: &is_dealt_with },
    )
}

/// With `+` if it is known only in part.
fn cpu(row: &Row) -> String {
    row.cpu_seconds
        .map_or("?".into(), |seconds| text::seconds(seconds) + if row.unmeasured > 0 { "+" } else { "" })
}

fn print_text(report: &Report, cpus: f64, out: &mut impl Write) -> Result<()> {
    let (total, span) = (report.total, text::seconds(report.since_seconds));
    if total.operations == 0 {
        return Ok(writeln!(
            out,
            "{}",
            wrap(&format!("No operation of the last {span} is in {}.", report.dir), "")
        )?);
    }
    writeln!(
        out,
        "The last {span}: {} operations, {} of CPU, {} refused\n",
        total.operations,
        cpu(total),
        total.refused
    )?;
    print_timeline(report.timeline, cpus, out)?;
    let heading = ["CLIENT", "REPOSITORY", "CLASS", "KIND"][report.by as usize];
    let line = |name: &str, [count, cpu, memory, sent, mean, most, refused]: [String; 7]| {
        format!(
            "{} {count:>7} {cpu:>7} {memory:>8} {sent:>8} {mean:>6} {most:>7} {refused:>7}",
            fit(name, 23)
        )
    };
    writeln!(
        out,
        "\n{}",
        line(heading, ["COUNT", "CPU", "MEMORY", "SENT", "WAIT", "LONGEST", "REFUSED"].map(str::to_owned))
    )?;
    for NamedRow { name, row } in report.rows.iter().take(MOST_ROWS) {
        let [memory, sent] =
            [row.peak_memory_bytes, row.bytes].map(|bytes| bytes.map_or("?".into(), text::size));
        let [mean, most] =
            [row.wait_seconds / row.operations as f64, row.longest_wait_seconds].map(text::seconds);
        let cells = [row.operations.to_string(), cpu(row), memory, sent, mean, most, row.refused.to_string()];
        writeln!(out, "{}", line(if name.is_empty() { "(none)" } else { name }, cells))?;
    }
    if report.rows.len() > MOST_ROWS {
        writeln!(out, "and {} more: see --json", report.rows.len() - MOST_ROWS)?;
    }
    writeln!(out, "{}", if report.findings.is_empty() { "\nNo findings." } else { "" })?;
    for Finding { evidence, fix, command, .. } in report.findings.iter().take(MOST_FINDINGS) {
        writeln!(out, "* {}", wrap(evidence, "  ").trim_start())?;
        fix.iter().try_for_each(|fix| writeln!(out, "{}", wrap(fix, "    ")))?;
        // It stays on one line, so that it can be copied.
        command.iter().try_for_each(|command| writeln!(out, "    {command}"))?;
    }
    if report.findings.len() > MOST_FINDINGS {
        writeln!(out, "and {} more findings: see --json", report.findings.len() - MOST_FINDINGS)?;
    }
    Ok(())
}

fn print_timeline(slices: &[Slice], cpus: f64, out: &mut impl Write) -> Result<()> {
    let mut chart = |name: &str, full: f64, figure: fn(&Slice) -> f64, label: &dyn Fn(f64) -> String| {
        let peak = slices.iter().map(figure).fold(0.0, f64::max);
        let bar = |slice: &Slice| BARS[((figure(slice) / peak.max(full) * 8.0).ceil() as usize).min(8)];
        writeln!(out, "{name:<8}│{}│ peak {}", slices.iter().map(bar).collect::<String>(), label(peak))
    };
    chart("load", cpus, |slice| slice.peak_cpus, &|peak| format!("{peak:.1} of {cpus} CPUs"))?;
    chart("queue", 1.0, |slice| slice.peak_queue, &|peak| format!("{peak:.0} waiting"))?;
    let column = text::seconds(slices[1].time - slices[0].time);
    chart("refused", 1.0, |slice| slice.refused as f64, &|peak| format!("{peak} in {column}"))?;
    let [start, middle] = [0, COLUMNS / 2].map(|column| text::minute(slices[column].time));
    Ok(writeln!(out, "UTC     {start:<25}{middle:<22}now")?)
}
