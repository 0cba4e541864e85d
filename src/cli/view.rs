//! What `status` and `top` have in common.

use std::collections::BTreeMap;

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::control::budgets::{BalanceView, BudgetView};
use crate::control::snapshot::{PoolView, Snapshot, Work};
use crate::policy::budget::Per;
use crate::policy::pool::Pool;
use crate::text;

/// The pools, the ones that matter most first.
pub fn pools(snapshot: &Snapshot) -> impl Iterator<Item = (&'static str, &PoolView)> {
    let order = [Pool::Hosting, Pool::PackObjects, Pool::Refs, Pool::Cache];
    order.map(Pool::name).into_iter().filter_map(|name| Some((name, snapshot.pools.get(name)?)))
}

pub fn limit(pool: &PoolView) -> String {
    if pool.limit == 0 { "none".into() } else { pool.limit.to_string() }
}

pub fn machine(snapshot: &Snapshot) -> String {
    let machine = &snapshot.machine;
    let share = |share: Option<f64>| share.map_or("?".into(), text::percent);
    let memory = text::size(machine.memory_bytes);
    format!("cpu {} of {}, memory {} of {memory}", share(machine.cpu), machine.cpus, share(machine.memory))
}

pub fn pause(snapshot: &Snapshot) -> Option<String> {
    let pause = snapshot.paused.as_ref()?;
    let end = match (pause.commands.first(), pause.remaining_seconds) {
        (Some(pid), _) => format!("until the command of process {pid} ends"),
        (None, Some(left)) => format!("for {} more", text::seconds(left)),
        (None, None) => "until `git-throttle resume`".into(),
    };
    let effect = if pause.writes_only { "writes queue" } else { "new work queues" };
    Some(format!("PAUSED for {}: {effect} {end}", text::seconds(pause.seconds)))
}

pub fn blocks(snapshot: &Snapshot) -> Vec<String> {
    const MOST: usize = 5;
    let mut lines = Vec::new();
    for block in snapshot.blocks.iter().rev().take(MOST) {
        let end = block.remaining_seconds.map_or("until `git-throttle unblock`".into(), |left| {
            format!("for {} more", text::seconds(left))
        });
        let why = if block.reason.is_empty() { String::new() } else { format!(": {}", block.reason) };
        lines.push(format!("BLOCKED: {} {} {end}{why}", <&str>::from(block.sort), block.pattern));
    }
    let more = snapshot.blocks.len().saturating_sub(MOST);
    if more > 0 {
        lines.push(format!("BLOCKED: {more} more; see `git-throttle status --json`"));
    }
    lines
}

/// A line for each of the `most` emptiest balances of each class that has a budget.
pub fn budgets(snapshot: &Snapshot, most: usize) -> Vec<String> {
    let mut lines = Vec::new();
    for BudgetView { class, per, rates, balances, .. } in &snapshot.budgets {
        for BalanceView { client, left, retry_seconds, .. } in balances.iter().take(most) {
            let describe = |(&resource, &left): (&&str, &f64)| match resource {
                "cpu" => format!("cpu {} of {}", text::seconds(left.max(0.0)), rates[resource]),
                "bytes" => format!("bytes {} of {}", text::size(left as u64), rates[resource]),
                _ => format!("{resource} {} of {}", left as u64, rates[resource]),
            };
            let owner =
                client.as_deref().unwrap_or(if *per == Per::Class { "all together" } else { "each client" });
            let end = retry_seconds
                .map(|seconds| format!("; USED UP for {}", text::seconds(seconds)))
                .unwrap_or_default();
            let left: Vec<String> = left.iter().map(describe).collect();
            lines.push(format!("budget of {class}, {owner}: left {}{end}", left.join(", ")));
        }
    }
    lines
}

/// `None` while the mode is `enforce`.
pub fn mode(snapshot: &Snapshot) -> Option<String> {
    let sum = |count: fn(&PoolView) -> u64| snapshot.pools.values().map(count).sum::<u64>();
    let wait = sum(|pool| pool.interventions.would_wait);
    let refuse = sum(|pool| pool.interventions.would_refuse);
    match snapshot.mode {
        "observe" => {
            Some(format!("OBSERVING only: {wait} would have waited, and {refuse} would have been refused"))
        }
        "off" => Some("OFF: git runs unthrottled while mode is \"off\"".into()),
        _ => None,
    }
}

/// What an operator must not overlook.
pub fn alarms(snapshot: &Snapshot) -> Vec<String> {
    let mut alarms = Vec::new();
    alarms.extend(mode(snapshot));
    alarms.extend(pause(snapshot));
    alarms.extend(blocks(snapshot));
    if snapshot.config_differs {
        alarms.push("Clients read another config file, so their limits may differ from these".to_owned());
    }
    if snapshot.config_faults > 0 {
        alarms.push("The config file has faults: see `git-throttle config`".to_owned());
    }
    if snapshot.unthrottled > 0 {
        alarms.push(format!(
            "{} operations have run unthrottled after a fault: see `git-throttle doctor`",
            snapshot.unthrottled
        ));
    }
    alarms
}

/// The work of one client on one repository, or the like.
#[derive(Default)]
pub struct Group<'a> {
    pub client: &'a str,
    pub repo: &'a str,
    pub class: &'a str,
    pub ids: Vec<&'a str>,
    pub running: usize,
    pub stalled: usize,
    pub waiting: usize,
    pub oldest_seconds: f64,
    pub cpu_seconds: f64,
    pub memory_bytes: u64,
    /// What the first of its waiters waits for.
    pub waiting_for: Option<&'static str>,
}

/// Work by client, repository and class, the busiest first.
pub fn groups<'a>(work: impl Iterator<Item = &'a Work>) -> Vec<Group<'a>> {
    let mut groups: BTreeMap<(&str, &str, &str), Group> = BTreeMap::new();
    for work in work {
        let (client, repo, class) = (work.client.as_str(), work.repo.as_str(), work.class.as_str());
        let group = groups.entry((client, repo, class)).or_insert_with(|| Group {
            client,
            repo,
            class,
            ..Group::default()
        });
        group.ids.push(&work.id);
        match work.state {
            "waiting" => group.waiting += 1,
            "stalled" => group.stalled += 1,
            _ => group.running += 1,
        }
        group.oldest_seconds = group.oldest_seconds.max(work.seconds);
        group.cpu_seconds += work.cpu_seconds.unwrap_or(0.0);
        group.memory_bytes += work.memory_bytes.unwrap_or(0);
        group.waiting_for =
            group.waiting_for.or(work.waiting_for).or(work.would_wait.then_some("(would wait)"));
    }
    let mut groups: Vec<Group> = groups.into_values().collect();
    groups.sort_by_key(|group| {
        std::cmp::Reverse((group.running + group.stalled + group.waiting, group.memory_bytes))
    });
    groups
}

/// `text` in exactly `columns` columns. If it is too long, its start gives way.
pub fn fit(text: &str, columns: usize) -> String {
    let mut kept = text.to_owned();
    if text.width() > columns {
        let mut used = 1;
        let tail: Vec<char> = (text.chars().rev())
            .take_while(|character| {
                used += character.width().unwrap_or(0);
                used <= columns
            })
            .collect();
        kept = ['…'].into_iter().chain(tail.into_iter().rev()).collect();
    }
    let padding = " ".repeat(columns.saturating_sub(kept.width()));
    kept + &padding
}

pub fn colour_is_wanted() -> bool {
    std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// Breaks `text` at spaces into lines of at most 80 columns, each after `indent`.
pub fn wrap(text: &str, indent: &str) -> String {
    let options = textwrap::Options::new(80).initial_indent(indent).subsequent_indent(indent);
    textwrap::fill(text, options.break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation))
}
