//! `status`: the snapshot in 80 columns, or as JSON.

use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use anyhow::Result;

use super::common::print_json;
use super::view::{self, fit, wrap};
use crate::pool::Setup;
use crate::pool::snapshot::{Observer, PoolView};
use crate::text;

const MOST_ROWS: usize = 12;
const BOLD: Style = Style::new().bold();
const ALARM: Style = AnsiColor::Red.on_default().bold();

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON, with every holder and waiter
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, setup: Setup, out: &mut impl Write) -> Result<()> {
    let snapshot = Observer::new(setup, true).snapshot()?;
    if arguments.json {
        return print_json(&snapshot, out);
    }
    let colour = io::stdout().is_terminal() && view::colour_is_wanted();
    let paint =
        |style: Style, text: &str| if colour { format!("{style}{text}{style:#}") } else { text.to_owned() };
    for alarm in view::alarms(&snapshot) {
        writeln!(out, "{}", paint(ALARM, &wrap(&alarm, "")))?;
    }
    writeln!(out, "{}", view::machine(&snapshot))?;
    writeln!(out, "state in {}", fit(&text::printable(snapshot.state_dir.as_bytes()), 70).trim_end())?;
    for (name, pool) in view::pools(&snapshot) {
        let range =
            if pool.min == pool.max { String::new() } else { format!(", {} to {}", pool.min, pool.max) };
        writeln!(out, "\n{}: limit {} ({}{range})", paint(BOLD, name), view::limit(pool), pool.strategy)?;
        writeln!(out, "{}", wrap(&pool.reason, "  "))?;
        writeln!(out, "{}", wrap(&counts(pool), "  "))?;
        print_holders(pool, out)?;
        print_waiters(pool, out)?;
    }
    Ok(())
}

fn counts(pool: &PoolView) -> String {
    let stalled = if pool.stalled > 0 { format!("{} stalled, ", pool.stalled) } else { String::new() };
    let PoolView { running, queued, admitted, refused, .. } = pool;
    let mut counts =
        format!("{running} running, {stalled}{queued} queued; {admitted} admitted, {refused} refused");
    let backoffs = pool
        .backoffs
        .iter()
        .filter(|&(_, &count)| count > 0)
        .map(|(signal, count)| format!("{signal} {count}"));
    let backoffs: Vec<String> = backoffs.collect();
    if !backoffs.is_empty() {
        counts += &format!("; backoffs: {}", backoffs.join(", "));
    }
    counts
}

fn print_holders(pool: &PoolView, out: &mut impl Write) -> io::Result<()> {
    if pool.holders.is_empty() {
        return Ok(());
    }
    writeln!(
        out,
        "  {:>7} {:<7} {:>6} {:<14} {:<15} REPOSITORY",
        "PID", "STATE", "AGE", "SERVICE", "CLIENT"
    )?;
    for work in pool.holders.iter().take(MOST_ROWS) {
        let (age, client, repo) = (text::seconds(work.seconds), fit(&work.client, 15), fit(&work.repo, 23));
        writeln!(
            out,
            "  {:>7} {:<7} {age:>6} {:<14} {client} {}",
            work.pid,
            work.cost.filter(|_| work.state == "running").unwrap_or(work.state),
            work.service,
            repo.trim_end()
        )?;
    }
    print_rest(pool.holders.len(), out)
}

fn print_waiters(pool: &PoolView, out: &mut impl Write) -> io::Result<()> {
    if pool.waiters.is_empty() {
        return Ok(());
    }
    writeln!(out, "  {:>7} {:>14} {:<14} {:<15} REPOSITORY", "WAITERS", "LONGEST", "WAITING FOR", "CLIENT")?;
    let groups = view::groups(pool.waiters.iter());
    for group in groups.iter().take(MOST_ROWS) {
        let (age, client, repo) =
            (text::seconds(group.oldest_seconds), fit(group.client, 15), fit(group.repo, 23));
        let cause = group.waiting_for.unwrap_or_default();
        writeln!(out, "  {:>7} {age:>14} {cause:<14} {client} {}", group.waiting, repo.trim_end())?;
    }
    print_rest(groups.len(), out)
}

fn print_rest(rows: usize, out: &mut impl Write) -> io::Result<()> {
    match rows.saturating_sub(MOST_ROWS) {
        0 => Ok(()),
        more => writeln!(out, "  and {more} more: see `git-throttle top` or `status --json`"),
    }
}
