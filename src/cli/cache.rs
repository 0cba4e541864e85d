//! `cache`: what the pack caches hold and have saved, and clearing them.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use serde_json::json;

use super::common::print_json;
use super::target;
use crate::cache::{Caches, Cleared, DiskUsage, Selection, Store};
use crate::control::snapshot::Observer;
use crate::git::repository;
use crate::setup::Setup;
use crate::text::{printable, size};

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

fn show(json: bool, setup: Setup, out: &mut impl Write) -> Result<()> {
    let settings = setup.config.general.cache.clone();
    let caches = find(&setup);
    let store = Store::open_existing(&settings)?;
    let path = Store::path(&settings);
    let snapshot = Observer::new(setup, false).snapshot()?;
    if let Some(store) = store
        && !snapshot.config_differs
    {
        store.bounds().sweep(0)?;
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
    }
    ensure!(caches.out_of_reach.is_empty(), "cannot look in {}", caches.out_of_reach.join("; or in "));
    Ok(())
}
