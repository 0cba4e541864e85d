//! `report`: what happened, who used the machine, and what to do about it.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::common::{length, print_json, warn};
use super::report_list::List;
use super::view::{fit, wrap};
use super::{cache, target};
use crate::config::Mode;
use crate::history::{Coverage, Record};
use crate::orders::Orders;
use crate::orders::blocks::Blocks;
use crate::policy::class::DEFAULT;
use crate::policy::operation::CGI_SERVICE;
use crate::policy::pattern::Requester;
use crate::pool::{Connection, recording};
use crate::report::findings::{self, Finding, Present};
use crate::report::{Accounts, By, COLUMNS, Durations, FeltRow, Observed, Row, Slice, Summary, USUAL_SPAN};
use crate::setup::Setup;
use crate::sys::clock::unix_ms;
use crate::text;

const MOST_ROWS: usize = 6;
const MOST_ACCOUNTS: usize = 3;
const MOST_KINDS: usize = 5;
const MOST_FINDINGS: usize = 4;
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

#[derive(clap::Args)]
pub struct Arguments {
    /// When the period starts: a time ago such as 90m or 7d, or a date in UTC [default: 24h before its end]
    #[arg(long, value_name = "WHEN", value_parser = ago)]
    since: Option<Duration>,
    /// When it ends, in the same form [default: now]
    #[arg(long, value_name = "WHEN", value_parser = ago)]
    until: Option<Duration>,
    /// Only this client: a name, a glob, an address or a range
    #[arg(long, value_parser = target::client)]
    client: Option<String>,
    /// Only this repository: its path, the end of one, or a glob
    #[arg(long, value_parser = target::repo)]
    repo: Option<String>,
    /// What to add up by
    #[arg(long, default_value = "client")]
    by: By,
    /// Print one line for each operation, with how it ended
    #[arg(long, conflicts_with = "by")]
    list: bool,
    /// Print JSON, with every row and finding
    #[arg(long)]
    json: bool,
}

/// How long ago `text` is.
fn ago(text: &str) -> Result<Duration, String> {
    let date = ["", ":00", " 00:00:00"]
        .iter()
        .find_map(|rest| humantime::parse_rfc3339_weak(&format!("{text}{rest}")).ok());
    match date {
        Some(date) => Ok(date.elapsed().unwrap_or_default()),
        None => length(text).ok().filter(|time| !time.is_zero()).ok_or(
            "expected a time ago such as 90m or 7d, or a date in UTC such as 2026-03-01 or 2026-03-01T08:00"
                .into(),
        ),
    }
}

impl Arguments {
    fn selects(&self, record: &Record) -> bool {
        let is_repo = |pattern: &String| {
            Requester { repo: record.repo.to_string(), ..Requester::default() }.is_repo(pattern)
        };
        self.client.as_ref().is_none_or(|pattern| Requester::called(&record.client).is_client(pattern))
            && self.repo.as_ref().is_none_or(is_repo)
    }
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
    /// How long ago the period starts, and how long ago it ends.
    since_seconds: f64,
    until_seconds: f64,
    /// In Unix time: where the history begins, and where its refusals do. Each is `None` unless that is within the period.
    begins: Option<f64>,
    refusals_begin: Option<f64>,
    damaged_lines: u64,
    total: &'a Row,
    observed: Observed,
    felt: Vec<FeltRow>,
    cache: Accounts,
    findings: Vec<Finding>,
    timeline: &'a [Slice],
    rows: Vec<NamedRow<'a>>,
}

pub fn run(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let general = &setup.config.general;
    let history = setup.history();
    ensure!(
        general.history.enabled || history.path.exists(),
        "there is no history, since history.enabled is false"
    );
    // The history is worth reading even if the pool is not usable.
    let mut connection = Connection::open_existing(setup).ok().flatten();
    // With another config than the clients', their records would go to the wrong history.
    if let Some(connection) = &mut connection
        && !connection.config_differs()
    {
        let _ = recording::record_ended(connection, &Default::default());
    }
    let blocks = Blocks::read(Orders { setup, state: connection.as_ref().map(Connection::folder) });
    let cpus = setup.machine().cpus;
    let until = arguments.until.unwrap_or_default();
    let since = arguments.since.unwrap_or(until + USUAL_SPAN);
    ensure!(since > until, "the period must start before it ends: --since must be further back than --until");
    let end = unix_ms() as f64 / 1e3 - until.as_secs_f64();
    let mut summary = Summary::new(arguments.by, end, since - until, &general.cache);
    let mut list = arguments.list.then(|| List::new(arguments.json));
    let mut damaged_lines = 0;
    let mut coverage = Coverage::default();
    for folder in setup.history_folders()? {
        history.add_coverage(&folder, &mut coverage)?;
        damaged_lines += history.read(&folder, since, |record| match &mut list {
            _ if !until.is_zero() && record.time > end => {}
            Some(list) if arguments.selects(record) => list.add(record),
            Some(_) => {}
            None => summary.add(record, arguments.selects(record)),
        })?;
    }
    let timeline = summary.timeline.slices(cpus);
    let is_too_late = |time: &f64| *time > end - (since - until).as_secs_f64();
    let report = Report {
        version: 1,
        dir: history.path.to_string_lossy().into_owned(),
        by: arguments.by,
        since_seconds: since.as_secs_f64(),
        until_seconds: until.as_secs_f64(),
        begins: coverage.begins.filter(is_too_late),
        refusals_begin: coverage.refusals_begin.filter(is_too_late),
        damaged_lines,
        total: &summary.total,
        observed: summary.observed,
        felt: summary.felt.rows(cpus),
        cache: summary.saved.accounts(),
        findings: find(&summary, setup, &blocks),
        timeline: &timeline,
        rows: summary.rows.sorted().into_iter().map(|(name, row)| NamedRow { name, row }).collect(),
    };
    if damaged_lines > 0 {
        warn(format_args!("{damaged_lines} lines in {} are damaged, and were skipped", report.dir));
    }
    match list {
        Some(list) if arguments.json => Ok(list.print(out)?),
        Some(list) => print_gaps(&report, out).and_then(|()| Ok(list.print(out)?)),
        None if arguments.json => print_json(&report, out),
        None => print_text(&report, cpus, out),
    }
}

fn find(summary: &Summary, setup: &Setup, blocks: &Blocks) -> Vec<Finding> {
    let classes = setup.config.classes(None);
    let is_dealt_with = |requester: Requester| {
        ["upload-pack", CGI_SERVICE].into_iter().any(|service| {
            let requester = Requester { service: service.into(), ..requester.clone() };
            blocks.against(&requester).is_some() || classes.of(&requester, 1.0).name != DEFAULT
        })
    };
    let general = &setup.config.general;
    let is_observing = general.mode == Mode::Observe;
    findings::all(
        summary,
        &Present { is_caching: general.cache.enabled, is_observing, is_dealt_with: &is_dealt_with },
    )
}

/// The row's CPU time, with `+` if it is known only in part.
fn cpu(row: &Row) -> String {
    row.cpu_seconds
        .map_or("?".into(), |seconds| text::seconds(seconds) + if row.unmeasured > 0 { "+" } else { "" })
}

fn print_text(report: &Report, cpus: f64, out: &mut impl Write) -> Result<()> {
    let total = report.total;
    let span = text::seconds(report.since_seconds - report.until_seconds);
    let end =
        (report.until_seconds > 0.0).then(|| text::minute(unix_ms() as f64 / 1e3 - report.until_seconds));
    let period = end.as_ref().map_or(format!("last {span}"), |end| format!("{span} up to {end} UTC"));
    if total.operations == 0 {
        let line = format!("No operation of the {period} is in {}.", report.dir);
        writeln!(out, "{}", wrap(&line, ""))?;
        return print_gaps(report, out);
    }
    writeln!(
        out,
        "The {period}: {} operations, {} of CPU, {} refused",
        total.operations,
        cpu(total),
        total.refused
    )?;
    print_gaps(report, out)?;
    print_timeline(report.timeline, cpus, if end.is_some() { "end" } else { "now" }, out)?;
    print_rows(report, out)?;
    print_felt(&report.felt, out)?;
    cache::print_accounts(&report.cache, "CPU THAT THE CACHE SAVED", MOST_ACCOUNTS, out)?;
    print_findings(&report.findings, out)
}

/// Says which part of the period the history does not cover.
fn print_gaps(report: &Report, out: &mut impl Write) -> Result<()> {
    if let Some(time) = report.begins {
        writeln!(
            out,
            "The history begins at {} UTC, and has nothing of the time before.",
            text::minute(time)
        )?;
    }
    if let Some(time) = report.refusals_begin {
        writeln!(
            out,
            "Refusals before {} UTC were dropped to keep within history.max_size.",
            text::minute(time)
        )?;
    }
    Ok(())
}

fn print_rows(report: &Report, out: &mut impl Write) -> Result<()> {
    let heading = match report.by {
        By::Client => "CLIENT",
        By::Repo => "REPOSITORY",
        By::Class => "CLASS",
        By::Kind => "KIND",
        By::Agent => "USER AGENT",
    };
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
    Ok(())
}

fn print_findings(findings: &[Finding], out: &mut impl Write) -> Result<()> {
    writeln!(out, "{}", if findings.is_empty() { "\nNo findings." } else { "" })?;
    for Finding { evidence, fix, command, .. } in findings.iter().take(MOST_FINDINGS) {
        writeln!(out, "* {}", wrap(evidence, "  ").trim_start())?;
        if let Some(fix) = fix {
            writeln!(out, "{}", wrap(fix, "    "))?;
        }
        // The command stays on one line, so that it can be copied.
        if let Some(command) = command {
            writeln!(out, "    {command}")?;
        }
    }
    if findings.len() > MOST_FINDINGS {
        writeln!(out, "and {} more findings: see --json", findings.len() - MOST_FINDINGS)?;
    }
    Ok(())
}

fn print_felt(rows: &[FeltRow], out: &mut impl Write) -> Result<()> {
    let cells = |durations: Option<Durations>| match durations {
        Some(Durations { operations, median_seconds, p95_seconds }) => {
            format!("{operations:>13} {:>7} {:>7}", text::seconds(median_seconds), text::seconds(p95_seconds))
        }
        None => format!("{:>13} {:>7} {:>7}", 0, "-", "-"),
    };
    if !rows.is_empty() {
        writeln!(
            out,
            "\n{:<17} QUIET: COUNT  MEDIAN     P95   BUSY: COUNT  MEDIAN     P95",
            "HOW LONG IT TOOK"
        )?;
    }
    for row in rows.iter().take(MOST_KINDS) {
        writeln!(out, "{:<17}{} {}", <&str>::from(row.kind), cells(row.quiet), cells(row.busy))?;
    }
    Ok(())
}

fn print_timeline(slices: &[Slice], cpus: f64, end: &str, out: &mut impl Write) -> Result<()> {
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
    Ok(writeln!(out, "UTC     {start:<25}{middle:<22}{end}")?)
}
