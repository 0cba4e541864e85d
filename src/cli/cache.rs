//! `cache`: what the pack cache holds and has saved, and clearing it.

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::common::print_json;
use crate::cache::{Store, Usage};
use crate::pool::Setup;
use crate::pool::snapshot::Observer;
use crate::text::size;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Remove every entry and seed, or one repository's
    Clear {
        /// The repository's path
        repo: Option<OsString>,
    },
}

pub fn run(arguments: &Arguments, setup: Setup, out: &mut impl Write) -> Result<()> {
    let settings = setup.config.general.cache.clone();
    let (store, path) = (Store::open_existing(&settings)?, Store::path(&settings));
    if let Some(Action::Clear { repo }) = &arguments.action {
        let here = std::env::current_dir()?;
        let repo = repo.as_ref().map(|spelling| {
            // Git expands `~` only at the start of a path.
            let start = if spelling.as_encoded_bytes().starts_with(b"~") { Path::new("") } else { &here };
            crate::git::repository::find(start, spelling)
        });
        let removed =
            store.map(|store| store.bounds().clear(repo.as_deref())).transpose()?.unwrap_or_default();
        if arguments.json {
            return print_json(&removed, out);
        }
        let Usage { entries, bytes, seeds, seed_bytes } = removed;
        return Ok(writeln!(
            out,
            "removed {entries} entries and {seeds} seeds, {}",
            size(bytes + seed_bytes)
        )?);
    }
    let snapshot = Observer::new(setup, false).snapshot()?;
    let (counts, may_expire) = (snapshot.cache, !snapshot.config_differs);
    let usage = store.map(|store| store.bounds().usage(may_expire)).transpose()?.unwrap_or_default();
    if arguments.json {
        let mut report = json!(counts);
        let facts = json!({
            "version": 1, "enabled": settings.enabled, "dir": path.to_string_lossy(),
            "entries": usage.entries, "bytes": usage.bytes, "max_size": settings.max_size,
            "seeds": usage.seeds, "seed_bytes": usage.seed_bytes,
            "seeds_made": snapshot.seeds.made, "seeded": snapshot.seeds.used,
        });
        facts.as_object().into_iter().flatten().for_each(|(name, value)| report[name] = value.clone());
        return print_json(&report, out);
    }
    writeln!(out, "cache    {}, in {}", if settings.enabled { "on" } else { "off" }, path.display())?;
    writeln!(out, "size     {} of {}", size(usage.bytes + usage.seed_bytes), size(settings.max_size))?;
    writeln!(out, "entries  {}", usage.entries)?;
    writeln!(
        out,
        "hits     {} ({} misses, {} served without the cache)",
        counts.hits, counts.misses, counts.bypasses
    )?;
    writeln!(
        out,
        "seeds    {}, {} ({} packs built from one)",
        usage.seeds,
        size(usage.seed_bytes),
        snapshot.seeds.used
    )?;
    Ok(writeln!(out, "saved    {}", size(counts.bytes_saved))?)
}
