//! Erasing a client from all that is stored.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::fcntl::OFlag;

use crate::history::balances::Balances;
use crate::history::{self, erase_lines};
use crate::host::accounts::Accounts;
use crate::host::var_tmp;
use crate::orders::Orders;
use crate::orders::blocks::{Blocks, TargetKind};
use crate::policy::pattern::Requester;
use crate::pool::store::labels::Label;
use crate::pool::{Connection, accounting};
use crate::setup::{HISTORY_NAME, SYSTEM_HISTORY, Setup};
use crate::sys::folder::Folder;
use crate::sys::trust::Place;

#[derive(Default)]
pub struct Forgotten {
    pub records: u64,
    pub log_lines: u64,
    /// How many of the client's operations run or wait. Each will leave a record.
    pub running: usize,
    /// The patterns of the blocks that name the client.
    pub blocks: Vec<String>,
    /// Each place that may still have the client's name, and why.
    pub failures: Vec<String>,
}

pub fn forget(setup: &Setup, pattern: &str) -> Forgotten {
    let is_theirs = |client: &str| Requester::called(client).is_client(pattern);
    let mut forgotten = Forgotten::default();
    match forget_state(setup, &is_theirs) {
        Ok(running) => forgotten.running = running,
        Err(error) => forgotten.failures.push(format!("{}: {error:#}", setup.state_dir.display())),
    }
    for folder in histories(setup, &mut forgotten.failures) {
        for erased in history::erase(&folder, &is_theirs) {
            match erased {
                Ok(records) => forgotten.records += records,
                Err(error) => forgotten.failures.push(format!("{error:#}")),
            }
        }
    }
    if let Some(current_log) = &setup.config.general.log {
        for log in with_rotated(current_log) {
            match forget_log(&log, &is_theirs) {
                Ok(lines) => forgotten.log_lines += lines,
                Err(error) => forgotten.failures.push(format!("{}: {error:#}", log.display())),
            }
        }
    }
    let state = Folder::open(&setup.state_dir).ok().flatten();
    let blocks = Blocks::read(Orders { setup, state: state.as_ref() });
    for target in blocks.iter().map(|block| block.target) {
        if target.kind == TargetKind::Client && (target.pattern == pattern || is_theirs(target.pattern)) {
            forgotten.blocks.push(target.pattern.to_owned());
        }
    }
    forgotten
}

/// Erases the client from the state folder. Returns how many of the client's operations still run or wait.
fn forget_state(setup: &Setup, is_theirs: &dyn Fn(&str) -> bool) -> Result<usize> {
    let Some(mut connection) = Connection::open_if_there(setup)? else { return Ok(0) };
    // What has ended goes into the history first, and is erased there.
    if !connection.config_differs() {
        accounting::record_ended(&mut connection, &Default::default())?;
    }
    Balances::erase(connection.folder(), is_theirs)?;
    let accounts = Accounts::read();
    connection.administer(|transaction| {
        transaction.reap_all(|_| true)?;
        let mut running = 0;
        for (seat, label) in Label::read_file(transaction.folder).into_iter().enumerate() {
            let client = label.requester(&accounts).client;
            if label.is_unnamed() || !is_theirs(&client) {
                continue;
            }
            let is_live = seat < transaction.seats.count()
                && transaction
                    .seats
                    .get(seat)
                    .is_some_and(|entry| label.is_of(entry) && !entry.is_dismissed());
            if is_live {
                running += 1;
            } else {
                Label::erase(transaction.folder, seat)?;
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

fn forget_log(log: &Path, is_theirs: &dyn Fn(&str) -> bool) -> Result<u64> {
    let is_compressed =
        log.extension().is_some_and(|ending| ["gz", "xz", "zst", "bz2"].iter().any(|known| ending == *known));
    ensure!(!is_compressed, "it is compressed");
    ensure!(log.metadata()?.is_file(), "it is no file");
    let file = Place::behind(log)?.open(OFlag::O_RDWR, 0).context("cannot open it")?;
    Ok(erase_lines(&file, is_theirs)?)
}
