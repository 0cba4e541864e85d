//! `status`: the snapshot in 80 columns, or as JSON.

use std::io::{self, IsTerminal, Write};

use anstyle::{AnsiColor, Style};
use anyhow::Result;

use super::common::print_json;
use super::view::{self, fit, wrap};
use crate::control::snapshot::{Observer, PoolView};
use crate::setup::Setup;
use crate::text;

const MOST_ROWS: usize = 12;
const MOST_BALANCES: usize = 3;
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
    for line in view::budgets(&snapshot, MOST_BALANCES) {
        writeln!(out, "{}", wrap(&line, ""))?;
    }
    let names = Names { has_classes: snapshot.classes.len() > 1 };
    for (name, pool) in view::pools(&snapshot) {
        let range =
            if pool.min == pool.max { String::new() } else { format!(", {} to {}", pool.min, pool.max) };
        writeln!(out, "\n{}: limit {} ({}{range})", paint(BOLD, name), view::limit(pool), pool.strategy)?;
        writeln!(out, "{}", wrap(&pool.reason, "  "))?;
        writeln!(out, "{}", wrap(&counts(pool), "  "))?;
        print_holders(pool, &names, out)?;
        print_waiters(pool, &names, out)?;
    }
    Ok(())
}

fn counts(pool: &PoolView) -> String {
    let stalled = if pool.stalled > 0 { format!("{} stalled, ", pool.stalled) } else { String::new() };
    let PoolView { running, queued, admitted, refused, .. } = pool;
    let mut counts =
        format!("{running} running, {stalled}{queued} queued; {admitted} admitted, {refused} refused");
    let would_wait = pool.holders.iter().filter(|work| work.would_wait).count();
    if would_wait > 0 {
        counts += &format!("; {would_wait} would be waiting, and are marked spared");
    }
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

/// The columns that end each row.
struct Names {
    has_classes: bool,
}

impl Names {
    fn cells(&self, class: &str, client: &str, repo: &str, columns: usize) -> String {
        let class = if self.has_classes { fit(class, 7) + " " } else { String::new() };
        let repo = fit(repo, columns - 16 - if self.has_classes { 8 } else { 0 });
        format!("{class}{} {}", fit(client, 15), repo.trim_end())
    }

    fn heading(&self) -> String {
        self.cells("CLASS", "CLIENT", "REPOSITORY", 34)
    }
}

fn print_holders(pool: &PoolView, names: &Names, out: &mut impl Write) -> io::Result<()> {
    if pool.holders.is_empty() {
        return Ok(());
    }
    writeln!(out, "  {:<12} {:<7} {:>6} {:<14} {}", "ID", "STATE", "AGE", "SERVICE", names.heading())?;
    for work in pool.holders.iter().take(MOST_ROWS) {
        let state = if work.would_wait {
            "spared"
        } else if work.state == "running" {
            work.cost.unwrap_or(work.state)
        } else {
            work.state
        };
        let age = text::seconds(work.seconds);
        let service = fit(&work.service, 14);
        writeln!(
            out,
            "  {:<12} {state:<7} {age:>6} {service} {}",
            work.id,
            names.cells(&work.class, &work.client, &work.repo, 35)
        )?;
    }
    print_rest(pool.holders.len(), out)
}

fn print_waiters(pool: &PoolView, names: &Names, out: &mut impl Write) -> io::Result<()> {
    if pool.waiters.is_empty() {
        return Ok(());
    }
    writeln!(
        out,
        "  {:<12} {:>7} {:>6} {:<14} {}",
        "FIRST ID",
        "WAITERS",
        "AGE",
        "WAITING FOR",
        names.heading()
    )?;
    let groups = view::groups(pool.waiters.iter());
    for group in groups.iter().take(MOST_ROWS) {
        let age = text::seconds(group.oldest_seconds);
        let cause = group.waiting_for.unwrap_or_default();
        let names = names.cells(group.class, group.client, group.repo, 35);
        writeln!(out, "  {:<12} {:>7} {age:>6} {cause:<14} {names}", group.ids[0], group.waiting)?;
    }
    print_rest(groups.len(), out)
}

fn print_rest(rows: usize, out: &mut impl Write) -> io::Result<()> {
    match rows.saturating_sub(MOST_ROWS) {
        0 => Ok(()),
        more => writeln!(out, "  and {more} more: see `git-throttle top` or `status --json`"),
    }
}
