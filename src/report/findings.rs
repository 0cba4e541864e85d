//! What the operator could do about what the history shows. A finding whose fix can be seen to be in place is left out.

use std::fs;
use std::path::Path;

use serde::Serialize;

use super::groups::{Few, Habits, OTHERS};
use super::robots::MOST_ADDRESSES;
use super::savings::Savings;
use super::summary::{LATEST, Summary};
use crate::git::repository;
use crate::policy::class::DEFAULT;
use crate::policy::level::SMALL_CPU;
use crate::policy::pattern::{Requester, address_of};
use crate::text::{self, quoted};

/// Less CPU time than this is not worth a finding.
const LEAST_SECONDS: f64 = 1.0;
/// A client stands out with at least this many operations, and this many times the median of the others.
const LEAST_OPERATIONS: u64 = 20;
const OUTLIER: u64 = 10;
/// More than this, in loose objects or in packs, is what git's own gc would repack.
const MOST_LOOSE: usize = 6700;
const MOST_PACKS: usize = 50;
const MOST_OF_A_TOPIC: usize = 3;
/// People have these user agents too.
const GIT_CLIENTS: [&str; 4] = ["git/", "JGit/", "go-git/", "git-lfs/"];
const LONGEST_AGENT: usize = 200;
/// From this many clones of this size on, a filter would be worth having.
const LEAST_CLONES: u64 = 3;
const LARGE_CLONE: u64 = 32 << 20;

#[derive(Serialize)]
pub struct Finding {
    /// A stable name.
    pub topic: &'static str,
    pub evidence: String,
    pub fix: Option<String>,
    /// For a shell.
    pub command: Option<String>,
}

/// How things stand now.
pub struct Present<'a> {
    pub is_caching: bool,
    pub is_observing: bool,
    /// Whether such a request is blocked, or is in a class.
    pub is_dealt_with: &'a dyn Fn(Requester) -> bool,
}

pub fn all(summary: &Summary, present: &Present) -> Vec<Finding> {
    let habits: Vec<(String, &Habits)> =
        summary.habits.sorted().into_iter().filter(|(name, _)| name != OTHERS).collect();
    let crowds = crowded_addresses(&habits);
    let is_open = |name: &str, habits: &Habits| {
        &*habits.class == DEFAULT
            && !(present.is_dealt_with)(Requester::called(name))
            && crowds.iter().all(|(crowd, _)| *crowd != name)
    };
    let polls = outlier(&habits, "polled", |habits| habits.polls, &is_open);
    let clones = outlier(&habits, "cloned", |habits| habits.clones, &is_open);
    let mut findings = Vec::new();
    if present.is_observing {
        findings.extend(observed(summary));
    }
    findings.extend(robots(summary, present));
    findings.extend(too_small(summary));
    findings.extend(repacks(summary));
    findings.extend(cache(summary, present));
    findings.extend(unfiltered(summary));
    findings.extend(polls);
    findings.extend(clones);
    for (name, finding) in crowds {
        if !has_gone(summary, &habits, name) {
            findings.push(finding);
        }
    }
    findings
}

/// Whether many operations have come since the last of `client`, as happens once the clients behind a shared address are
/// told apart.
fn has_gone(summary: &Summary, clients: &[(String, &Habits)], client: &str) -> bool {
    let last_seen =
        clients.iter().find(|(name, _)| name == client).map_or(0.0, |(_, habits)| habits.last_seen);
    summary.latest.len() == LATEST && summary.latest.iter().all(|&time| time > last_seen)
}

fn robots(summary: &Summary, present: &Present) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (agent, spread) in summary.robots.all() {
        let request_of = |client: &str| Requester {
            agent: agent.clone().unwrap_or_default(),
            ..Requester::called(client)
        };
        if spread.some_clients.iter().all(|client| (present.is_dealt_with)(request_of(client))) {
            continue;
        }
        let more = if spread.addresses() == MOST_ADDRESSES { " or more" } else { "" };
        let place = spread.range.map(|range| format!(" in {range}")).unwrap_or_default();
        let who =
            agent.as_ref().map(|agent| format!(", all with the user agent {agent}")).unwrap_or_default();
        let pattern = match (&agent, spread.range) {
            (Some(agent), _) if !GIT_CLIENTS.iter().any(|client| agent.starts_with(client)) => {
                format!("--agent={}", quoted(&pattern_for(agent)))
            }
            (_, Some(range)) => format!("--client={range}"),
            (_, None) => continue,
        };
        findings.push(Finding {
            topic: "robot",
            evidence: format!(
                "{} clones and pages came from {}{more} addresses{place}{who}.",
                spread.requests,
                spread.addresses()
            ),
            fix: Some("Give it a [[class]] with a budget for the whole class, or block it:".into()),
            command: Some(format!("git-throttle block {pattern} --for 1d --reason crawler")),
        });
    }
    findings.truncate(MOST_OF_A_TOPIC);
    findings
}

/// The history keeps only the end of a long user agent.
fn pattern_for(agent: &str) -> String {
    match agent.char_indices().rev().nth(LONGEST_AGENT) {
        Some((cut, _)) => format!("*{}", glob::Pattern::escape(&agent[cut..])),
        None => glob::Pattern::escape(agent),
    }
}

/// A client that asks for a filter gets everything from a server that allows none, and the server is not told.
fn unfiltered(summary: &Summary) -> Option<Finding> {
    let mut clones = summary.clones.sorted().into_iter();
    let (repo, clones) = clones
        .find(|(_, clones)| clones.count >= LEAST_CLONES && clones.bytes / clones.count >= LARGE_CLONE)?;
    (!repository::may_allow_filters(Path::new(&repo))).then(|| Finding {
        topic: "no_filter",
        evidence: format!(
            "{} clones of {repo} got {} each. A client that asked for --filter=blob:none got all of that too.",
            clones.count,
            text::size(clones.bytes / clones.count)
        ),
        fix: Some("Let clients leave out what they do not need:".into()),
        command: Some("git config --system uploadpack.allowFilter true".into()),
    })
}

fn observed(summary: &Summary) -> Option<Finding> {
    let (client, habits) = summary.spared.sorted().into_iter().next()?;
    let counts = summary.observed;
    let evidence = format!(
        "Enforcing would have made {} operations wait, refused {} and ended {}. {client} had most: {}.",
        counts.would_wait, counts.would_refuse, counts.would_end, habits.operations
    );
    Some(Finding {
        topic: "observed",
        evidence,
        command: Some("git-throttle mode enforce".into()),
        fix: None,
    })
}

fn too_small(summary: &Summary) -> Option<Finding> {
    let short =
        summary.hours.iter().map(|(number, hour)| (number, hour, hour.short_of_cpu + hour.short_of_memory));
    let hours: Vec<_> =
        short.filter(|&(_, hour, short)| short >= 10 && short * 10 >= hour.operations).collect();
    let &(number, worst, short) = hours.iter().max_by_key(|&&(.., short)| short)?;
    let want = if worst.short_of_memory > worst.short_of_cpu { "memory" } else { "CPUs" };
    let evidence = format!(
        "The machine was too small in {} of these hours. In the one from {} UTC, {short} of {} operations were held up for want of {want}.",
        hours.len(),
        text::minute(*number as f64 * 3600.0),
        worst.operations
    );
    Some(Finding {
        topic: "too_small",
        evidence,
        command: None,
        fix: Some(format!("If nothing else here helps, add {want} or a second server.")),
    })
}

/// What keeps git from sending the repository at `path` as it is stored.
fn neglect(path: &Path) -> Option<&'static str> {
    let count = |folder: &str, ending: &str| {
        let names = fs::read_dir(path.join("objects").join(folder)).into_iter().flatten().flatten();
        names.filter(|entry| entry.file_name().as_encoded_bytes().ends_with(ending.as_bytes())).count()
    };
    if !repository::can_have_bitmap(path) {
        return None;
    }
    if count("pack", ".bitmap") == 0 {
        return Some("no bitmap");
    }
    // Git too estimates the number of loose objects from this one folder of the 256.
    if count("17", "") * 256 > MOST_LOOSE {
        return Some("many loose objects");
    }
    (count("pack", ".pack") > MOST_PACKS).then_some("many packs")
}

fn repacks(summary: &Summary) -> Vec<Finding> {
    let heavy = summary.clones.sorted().into_iter().filter(|(_, clones)| {
        clones.cpu_seconds >= LEAST_SECONDS.max(SMALL_CPU.as_secs_f64() * clones.count as f64)
    });
    let findings = heavy.filter_map(|(repo, clones)| {
        let neglect = neglect(Path::new(&repo))?;
        let cpu = text::seconds(clones.cpu_seconds);
        let evidence = format!("{} clones of {repo} took {cpu} of CPU. It has {neglect}.", clones.count);
        Some(Finding {
            topic: "repack",
            evidence,
            fix: None,
            command: Some(format!("git-throttle repack {}", quoted(&repo))),
        })
    });
    findings.take(MOST_OF_A_TOPIC).collect()
}

fn cache(summary: &Summary, present: &Present) -> Option<Finding> {
    let Savings { would_save, lookups, cpu_of_lookups, .. } = summary.savings;
    let saved = summary.saved.accounts().saved_seconds;
    let total = summary.total.cpu_seconds?;
    if !present.is_caching && would_save >= LEAST_SECONDS.max(total / 10.0) {
        let time = text::seconds(would_save);
        let share = text::percent(would_save / total);
        let evidence = format!("The cache would have saved about {time} of CPU, {share} of all.");
        return Some(Finding {
            topic: "cache_would_save",
            evidence,
            command: None,
            fix: Some("Set enabled = true under [pack_objects_cache].".into()),
        });
    }
    if present.is_caching
        && lookups >= LEAST_OPERATIONS
        && cpu_of_lookups >= LEAST_SECONDS
        && saved < cpu_of_lookups / 20.0
    {
        let time = text::seconds(cpu_of_lookups);
        return Some(Finding {
            topic: "cache_not_paying",
            evidence: format!("The cache is not paying: of the {time} of CPU that {lookups} packs took, it saved next to nothing."),
            command: None,
            fix: Some("It stores little while that lasts. To stop it, set enabled = false under [pack_objects_cache].".into()),
        });
    }
    let evidence = format!("The cache saved {} of CPU, net of all that it spent.", text::seconds(saved));
    (present.is_caching && saved >= LEAST_SECONDS).then_some(Finding {
        topic: "cache_saved",
        evidence,
        command: None,
        fix: None,
    })
}

fn outlier(
    clients: &[(String, &Habits)],
    verb: &str,
    count: fn(&Habits) -> u64,
    is_open: &dyn Fn(&str, &Habits) -> bool,
) -> Option<Finding> {
    let mut ranked: Vec<&(String, &Habits)> = clients.iter().collect();
    ranked.sort_by_key(|(_, habits)| std::cmp::Reverse(count(habits)));
    let usual = count(ranked.get(ranked.len().div_ceil(2))?.1);
    let mut leaders =
        ranked.into_iter().take_while(|(_, habits)| count(habits) >= LEAST_OPERATIONS.max(OUTLIER * usual));
    let (name, habits) = leaders.find(|(name, habits)| is_open(name, habits))?;
    let pattern = quoted(&glob::Pattern::escape(name));
    Some(Finding {
        topic: "outlier",
        evidence: format!("{name} {verb} {} times, and the median client {usual}.", count(habits)),
        fix: Some("Give it a [[class]] of low priority, or block it:".into()),
        command: Some(format!("git-throttle block --client={pattern}")),
    })
}

/// An address through which many programs come, or nearly all the work on many repositories.
fn crowded_addresses<'a>(clients: &'a [(String, &Habits)]) -> Vec<(&'a str, Finding)> {
    let total: u64 = clients.iter().map(|(_, habits)| habits.operations).sum();
    let mut findings = Vec::new();
    for (name, habits) in clients {
        if address_of(name).is_none() || habits.operations < LEAST_OPERATIONS {
            continue;
        }
        let share = habits.operations as f64 / total as f64;
        let sign = if habits.vias.is_full() {
            "user agents or forwarded addresses"
        } else if share >= 0.9 && habits.repos.is_full() {
            "repositories"
        } else {
            continue;
        };
        let evidence = format!(
            "{name} looks like many clients: {} of all operations, with {} or more {sign}.",
            text::percent(share),
            Few::MOST
        );
        let fix = "Have them log in, or have the proxy pass their address on and name that variable in client_from.";
        let finding = Finding { topic: "shared_address", evidence, command: None, fix: Some(fix.into()) };
        findings.push((name.as_str(), finding));
        if findings.len() == MOST_OF_A_TOPIC {
            break;
        }
    }
    findings
}
