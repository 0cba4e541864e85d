//! Erasing a client or a repository from all that is stored.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::fcntl::OFlag;

use crate::history::balances::Balances;
use crate::history::{self, erase_lines, texts_in};
use crate::host::accounts::Accounts;
use crate::host::var_tmp;
use crate::orders::Orders;
use crate::orders::blocks::{Blocks, Target, TargetKind};
use crate::policy::pattern::Requester;
use crate::pool::{Connection, recording};
use crate::setup::{HISTORY_NAME, SYSTEM_HISTORY, Setup};
use crate::sys::folder::Folder;
use crate::sys::trust::Place;

#[derive(Default)]
pub struct Forgotten {
    pub records: u64,
    pub log_lines: u64,
    /// How many of the target's operations run or wait. Each will leave a record.
    pub running: usize,
    /// The patterns of the blocks that name the target.
    pub blocks: Vec<String>,
    /// For a client: patterns for the repositories that have its name in their paths, and how many lines name each.
    pub namesakes: BTreeMap<String, u64>,
    /// Each place that may still have the target's name, and why.
    pub failures: Vec<String>,
}

fn is_named(target: Target, name: &str) -> bool {
    match target.kind {
        TargetKind::Repo => target.covers(&Requester { repo: name.into(), ..Requester::default() }),
        _ => target.covers(&Requester::called(name)),
    }
}

fn repos_in(line: &[u8]) -> Vec<String> {
    [texts_in(line, "repo"), texts_in(line, "repository")].concat()
}

/// A pattern for `repo` and its neighbours, if a part of its path is a name of the `client`. Gitea writes those in lower
/// case.
fn namesake(client: Target, repo: &str) -> Option<String> {
    let pattern = client.pattern.to_lowercase();
    let is_theirs = |folder: &&Path| {
        let name = folder.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let name = name.trim_start_matches('~').trim_end_matches(".git").trim_end_matches(".wiki");
        !name.is_empty() && Requester::called(name).is_client(&pattern)
    };
    let folder = Path::new(repo).ancestors().find(is_theirs)?.to_str()?;
    Some(glob::Pattern::escape(folder) + if folder == repo { "" } else { "/*" })
}

pub fn forget(setup: &Setup, target: Target) -> Forgotten {
    let mut forgotten = Forgotten::default();
    match forget_state(setup, target) {
        Ok(running) => forgotten.running = running,
        Err(error) => forgotten.failures.push(format!("{}: {error:#}", setup.state_dir.display())),
    }
    let mut must_go = |line: &[u8]| {
        if target.kind == TargetKind::Repo {
            return repos_in(line).iter().any(|repo| is_named(target, repo));
        }
        let is_theirs = texts_in(line, "client").iter().any(|client| is_named(target, client));
        if !is_theirs && let Some(pattern) = repos_in(line).iter().find_map(|repo| namesake(target, repo)) {
            *forgotten.namesakes.entry(pattern).or_default() += 1;
        }
        is_theirs
    };
    for folder in histories(setup, &mut forgotten.failures) {
        for erased in history::erase(&folder, &mut must_go) {
            match erased {
                Ok(records) => forgotten.records += records,
                Err(error) => forgotten.failures.push(format!("{error:#}")),
            }
        }
    }
    for log in setup.config.general.log.iter().flat_map(|current| with_rotated(current)) {
        match forget_log(&log, &mut must_go) {
            Ok(lines) => forgotten.log_lines += lines,
            Err(error) => forgotten.failures.push(format!("{}: {error:#}", log.display())),
        }
    }
    let state = Folder::open(&setup.state_dir).ok().flatten();
    let blocks = Blocks::read(Orders { setup, state: state.as_ref() });
    for blocked in blocks.iter().map(|block| block.target).filter(|blocked| blocked.kind == target.kind) {
        if blocked == target || is_named(target, blocked.pattern) {
            forgotten.blocks.push(blocked.pattern.to_owned());
        }
    }
    forgotten
}

/// Erases the target from the state folder. Returns how many of its operations still run or wait.
fn forget_state(setup: &Setup, target: Target) -> Result<usize> {
    let Some(mut connection) = Connection::open_if_there(setup)? else { return Ok(0) };
    // What has ended goes into the history first, and is erased there.
    if !connection.config_differs() {
        recording::record_ended(&mut connection, &Default::default())?;
    }
    let is_a_client = target.kind == TargetKind::Client;
    if is_a_client {
        Balances::erase(connection.folder(), |client| is_named(target, client))?;
    }
    let accounts = Accounts::read();
    connection.administer(|transaction| {
        transaction.reap_all(|_| true)?;
        let mut running = 0;
        for (seat, notes) in transaction.labels.read_all().into_iter().enumerate() {
            let Requester { client, repo, .. } = notes.requester(&accounts);
            let is_theirs = if is_a_client {
                !notes.is_unnamed() && is_named(target, &client)
            } else {
                is_named(target, &repo)
            };
            if !is_theirs {
                continue;
            }
            let is_live = seat < transaction.seats.count()
                && transaction
                    .seats
                    .get(seat)
                    .is_some_and(|entry| notes.are_of(entry) && !entry.is_dismissed());
            if is_live {
                running += 1;
                continue;
            }
            transaction.labels.erase(seat)?;
            if is_a_client {
                transaction.flows.forget(&client);
            }
        }
        Ok(running)
    })
}

/// This pool's history folder. If no pool or config file was named, also every other that this account can reach.
fn histories(setup: &Setup, failures: &mut Vec<String>) -> Vec<Folder> {
    let is_about_the_host = setup.places.are_the_hosts();
    let mut folders =
        if is_about_the_host { var_tmp::all_accounts_folders(HISTORY_NAME) } else { Vec::new() };
    let mut paths = vec![setup.history().path];
    if is_about_the_host && nix::unistd::geteuid().is_root() {
        paths.push(SYSTEM_HISTORY.into());
    }
    for path in &paths {
        match Folder::open(path) {
            Ok(found) => folders.extend(found),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    folders
}

/// The log, and the older ones that logrotate has left beside it.
fn with_rotated(log: &Path) -> Vec<PathBuf> {
    let pattern = glob::Pattern::escape(&log.to_string_lossy()) + "[.-][0-9]*";
    let rotated = glob::glob(&pattern).into_iter().flatten().flatten();
    let mut logs = Vec::new();
    if log.exists() {
        logs.push(log.to_owned());
    }
    logs.extend(rotated);
    logs
}

fn forget_log(log: &Path, must_go: &mut dyn FnMut(&[u8]) -> bool) -> Result<u64> {
    let is_compressed =
        log.extension().is_some_and(|ending| ["gz", "xz", "zst", "bz2"].iter().any(|known| ending == *known));
    ensure!(!is_compressed, "it is compressed");
    ensure!(log.metadata()?.is_file(), "it is no file");
    let file = Place::behind(log)?.open(OFlag::O_RDWR, 0).context("cannot open it")?;
    Ok(erase_lines(&file, must_go)?)
}
