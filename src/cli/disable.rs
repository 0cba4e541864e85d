//! `disable`: undoing what `enable` did.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::cache;
use crate::cache::Selection;
use crate::enable::{Journal, Step};
use crate::host::servers::{self, Sort};
use crate::host::sshd::SshdConfig;
use crate::host::{programs, var_tmp};
use crate::pool::{HISTORY_NAME, SYSTEM_HISTORY, Setup, private_pools};
use crate::shim::folder;
use crate::sys::clock::file_age;
use crate::text::printable;

#[derive(clap::Args)]
pub struct Arguments {
    /// Undo only what leads to this installation, and fail if any server still needs it
    #[arg(long)]
    for_uninstall: bool,
    /// It never asks.
    #[arg(long, short, hide = true)]
    yes: bool,
}

pub fn run(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let (shims, executable) = (folder::in_use(), std::env::current_exe()?);
    let may_undo = Journal::exists() && (!arguments.for_uninstall || nix::unistd::geteuid().is_root());
    let journal = may_undo.then(Journal::open).transpose()?;
    let journal =
        journal.filter(|journal| !arguments.for_uninstall || Some(&journal.shims) == shims.as_ref());
    let undone = journal.map(|mut journal| journal.undo_to(0)).transpose()?.unwrap_or_default();
    for step in &undone {
        writeln!(out, "{}", step.describe_undone())?;
    }
    let restored =
        |wanted: &Path| undone.iter().any(|step| matches!(step, Step::Add { file, .. } if file == wanted));
    if restored(Path::new(SshdConfig::FILE)) {
        writeln!(out, "Left to do: reload sshd: systemctl reload ssh")?;
    }
    let mut needs: Vec<String> =
        (servers::files_that_name(&shims.as_deref().into_iter().chain([&*executable]).collect::<Vec<_>>())
            .iter())
        .map(|file| format!("take git-throttle out of {}", file.display()))
        .collect();
    needs.extend(forge_is_stale().then(|| "restart Gitea or Forgejo, whose app.ini has changed".into()));
    needs.iter().try_for_each(|need| writeln!(out, "Left to do: {need}"))?;
    if undone.is_empty() && !arguments.for_uninstall {
        writeln!(out, "`enable` has changed nothing here.")?;
    }
    out.flush()?;
    ensure!(
        needs.is_empty() || !arguments.for_uninstall,
        "git would stop working without git-throttle; do what is left, and try again"
    );
    let has_turned_the_cache_off =
        setup.config.general.cache.enabled && !Setup::load(setup.places.clone()).config.general.cache.enabled;
    if arguments.for_uninstall || has_turned_the_cache_off {
        remove_packs(setup, out)?;
    }
    if arguments.for_uninstall {
        name_what_stays(setup, out)?;
    }
    Ok(())
}

/// They are repository contents, and nothing would expire them any more.
fn remove_packs(setup: &Setup, out: &mut impl Write) -> Result<()> {
    let caches = cache::find(setup);
    let cleared = caches.clear(&Selection::All);
    if cleared.removed.entries + cleared.removed.seeds > 0 {
        writeln!(out, "Removed the cached packs: {}", cache::describe(cleared.removed))?;
    }
    let others =
        caches.of_others(&setup.config.general.cache).into_iter().map(|path| path.display().to_string());
    for left in cleared.left.into_iter().chain(others) {
        writeln!(out, "Left to do: remove the cached packs in {}", printable(left.as_bytes()))?;
    }
    Ok(())
}

fn name_what_stays(setup: &Setup, out: &mut impl Write) -> Result<()> {
    let mut kept: Vec<(&str, PathBuf)> = Vec::new();
    kept.extend(setup.config.path().map(|path| ("the config", path.to_owned())));
    kept.extend(setup.config.general.log.clone().map(|path| ("the log", path)));
    let mut histories = vec![setup.history().path, SYSTEM_HISTORY.into()];
    histories.extend(glob::glob(&format!("{}/{HISTORY_NAME}*", var_tmp::PATH))?.flatten());
    histories.sort();
    histories.dedup();
    kept.extend(histories.into_iter().map(|path| ("the blocks and the history, which names clients", path)));
    kept.extend(
        cache::find(setup).folders.iter().map(|folder| ("the cache's folder", folder.path().to_owned())),
    );
    let pools = private_pools().into_iter().map(|(_, path)| path).filter(|path| *path != setup.state_dir);
    kept.extend(pools.chain([setup.state_dir.clone()]).map(|path| ("a pool", path)));
    for (what, path) in kept.iter().filter(|(_, path)| path.exists()) {
        writeln!(out, "Kept {what}: {}", printable(path.as_os_str().as_encoded_bytes()))?;
    }
    Ok(())
}

/// Whether one is running that may still have our shim for its git.
fn forge_is_stale() -> bool {
    let files = servers::find().into_iter().filter(|server| server.sort == Sort::Gitea);
    let youngest =
        files.filter_map(|server| server.file.metadata().ok()?.modified().ok()).map(file_age).min();
    // It may write the file itself as it starts.
    youngest
        .is_some_and(|edited| programs::forges().iter().any(|forge| forge.age_seconds > edited.as_secs() + 2))
}
