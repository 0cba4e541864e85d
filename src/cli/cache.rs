//! `cache`: what the pack caches hold and have saved, and clearing them.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde_json::json;

use super::common::print_json;
use super::target;
use super::view::fit;
use crate::cache::{Caches, Cleared, DiskUsage, Selection, Store};
use crate::control::snapshot::Observer;
use crate::git::repository;
use crate::report::USUAL_SPAN;
use crate::report::{Accounts, RepoAccount, Saved};
use crate::setup::Setup;
use crate::text::{printable, seconds, size};

const MOST_ACCOUNTS: usize = 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    action: Option<CacheCommand>,
}

#[derive(clap::Subcommand)]
enum CacheCommand {
    /// Remove every entry and seed, or those of some repositories
    Clear {
        /// A repository's path, the end of one, or a glob
        repo: Option<OsString>,
    },
}

impl Arguments {
    pub fn clears(&self) -> bool {
        self.action.is_some()
    }
}

pub fn run(arguments: &Arguments, setup: Setup, out: &mut impl Write) -> Result<()> {
    match &arguments.action {
        Some(CacheCommand::Clear { repo }) => clear(repo.as_deref(), arguments.json, &setup, out),
        None => show(arguments.json, setup, out),
    }
}

pub fn find(setup: &Setup) -> Caches {
    Caches::find(&setup.config.general.cache, setup.places.config.named().is_some())
}

pub fn describe(DiskUsage { entries, bytes, seeds, seed_bytes }: DiskUsage) -> String {
    format!("{entries} entries and {seeds} seeds, {}", size(bytes + seed_bytes))
}

/// Clears every cache that this account can reach, and counts those of other accounts as left.
pub fn clear_all(setup: &Setup, selection: &Selection) -> Cleared {
    let caches = find(setup);
    let mut cleared = caches.clear(selection);
    for path in caches.of_others(&setup.config.general.cache) {
        cleared.left.push(format!("{}, which is another account's: run this as root", path.display()));
    }
    cleared
}

fn clear(repo: Option<&OsStr>, json: bool, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let existing = repo.map(|spelling| repository::find(Path::new(""), spelling));
    let existing = existing.filter(|path| path.join("HEAD").exists());
    let pattern = repo.map(|spelling| target::repo(&spelling.to_string_lossy())).transpose();
    let pattern = pattern.map_err(|cause| anyhow!(cause))?;
    let selection = match (&existing, &pattern) {
        (Some(git_folder), _) => Selection::Repository(git_folder),
        (None, Some(pattern)) => Selection::Matching(pattern),
        (None, None) => Selection::All,
    };
    let Cleared { removed, has_matched, left } = clear_all(setup, &selection);
    if json {
        print_json(&removed, out)?;
    } else {
        writeln!(out, "removed {}", describe(removed))?;
    }
    ensure!(left.is_empty(), "packs may be left in {}", left.join("; and in "));
    if let Selection::Matching(pattern) = selection {
        ensure!(has_matched, "there is no repository at {pattern}, and the cache has none of that name");
    }
    Ok(())
}

/// What the history says of the last day.
fn accounts(setup: &Setup) -> Result<Accounts> {
    let mut saved = Saved::default();
    for folder in setup.history_folders()? {
        setup.history().read(&folder, USUAL_SPAN, |record| saved.add(record))?;
    }
    Ok(saved.accounts())
}

/// Prints nothing if the cache has neither saved nor spent.
pub fn print_accounts(accounts: &Accounts, heading: &str, most: usize, out: &mut impl Write) -> Result<()> {
    let line = |name: &str, saved: f64| {
        let sign = if saved < 0.0 { "-" } else { "" };
        format!("{} {:>8}", fit(name, 60), format!("{sign}{}", seconds(saved.abs())))
    };
    if accounts.repos.is_empty() {
        return Ok(());
    }
    writeln!(out, "\n{}", line(&format!("{heading}, NET"), accounts.saved_seconds))?;
    for RepoAccount { repo, saved_seconds } in accounts.repos.iter().take(most) {
        writeln!(out, "{}", line(repo, *saved_seconds))?;
    }
    if accounts.repos.len() > most {
        writeln!(out, "and {} more: see --json", accounts.repos.len() - most)?;
    }
    Ok(())
}

fn show(json: bool, setup: Setup, out: &mut impl Write) -> Result<()> {
    let settings = setup.config.general.cache.clone();
    let caches = find(&setup);
    let store = Store::open_existing(&settings)?;
    let path = Store::path(&settings);
    let accounts = accounts(&setup)?;
    let snapshot = Observer::new(setup, false).snapshot()?;
    if let Some(store) = store
        && !snapshot.config_differs
    {
        store.sweep()?;
    }
    let mut folders = caches.usage();
    folders.retain(|(_, usage)| usage.entries + usage.seeds > 0);
    let mut usage = DiskUsage::default();
    for &(_, of_folder) in &folders {
        usage += of_folder;
    }
    let counts = snapshot.cache;
    if json {
        let folders: Vec<_> = folders
            .iter()
            .map(|(path, usage)| json!({ "dir": path.to_string_lossy(), "usage": usage }))
            .collect();
        let mut report = json!(counts);
        let facts = json!({
            "version": 1, "enabled": settings.enabled, "dir": path.to_string_lossy(),
            "entries": usage.entries, "bytes": usage.bytes, "max_size": settings.max_size,
            "seeds": usage.seeds, "seed_bytes": usage.seed_bytes,
            "seeds_made": snapshot.seeds.made, "seeded": snapshot.seeds.used, "folders": folders,
            "accounts": accounts,
        });
        for (name, value) in facts.as_object().into_iter().flatten() {
            report[name] = value.clone();
        }
        print_json(&report, out)?;
    } else {
        writeln!(out, "cache    {}, in {}", if settings.enabled { "on" } else { "off" }, path.display())?;
        for (other, usage) in folders.iter().filter(|(other, _)| *other != path) {
            writeln!(
                out,
                "and in   {}: {}",
                printable(other.as_os_str().as_encoded_bytes()),
                describe(*usage)
            )?;
        }
        writeln!(out, "size     {} of {}", size(usage.bytes + usage.seed_bytes), size(settings.max_size))?;
        writeln!(out, "entries  {}", usage.entries)?;
        let (hits, misses, bypasses) = (counts.hits, counts.misses, counts.bypasses);
        writeln!(out, "hits     {hits} ({misses} misses, {bypasses} served without the cache)")?;
        let seeds = usage.seeds;
        let seeded = snapshot.seeds.used;
        writeln!(out, "seeds    {seeds}, {} ({seeded} packs built from one)", size(usage.seed_bytes))?;
        writeln!(out, "saved    {}", size(counts.bytes_saved))?;
        print_accounts(&accounts, "CPU SAVED IN THE LAST 24 HOURS", MOST_ACCOUNTS, out)?;
    }
    ensure!(caches.out_of_reach.is_empty(), "cannot look in {}", caches.out_of_reach.join("; or in "));
    Ok(())
}
