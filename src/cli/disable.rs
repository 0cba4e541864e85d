//! `disable`: undoing what `enable` did.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::common::{ask, stop_flag};
use super::{cache, metrics};
use crate::cache::Selection;
use crate::config::{Switch, switch};
use crate::enable::{Journal, Reload, WayBack, survey};
use crate::host::servers::{self, Software};
use crate::host::{running, var_tmp};
use crate::setup::{HISTORY_NAME, SYSTEM_HISTORY, Setup, private_pools};
use crate::shim::folder;
use crate::text::printable;

const WOULD_BREAK: &str = "git would stop working without git-throttle; do what is left, and try again";
/// How long uninstalling waits for the fetches that still need our binary.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Arguments {
    /// The server [default: all]
    #[arg(conflicts_with = "for_uninstall")]
    server: Option<Software>,
    /// Undo only what leads to this installation, and fail if any server still needs it
    #[arg(long)]
    for_uninstall: bool,
    /// Restart services without asking
    #[arg(long, short)]
    yes: bool,
}

pub fn run(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let shims = folder::in_use();
    let executable = std::env::current_exe()?;
    let may_undo = Journal::exists() && (!arguments.for_uninstall || nix::unistd::geteuid().is_root());
    let journal = may_undo.then(Journal::open).transpose()?;
    let mut journal =
        journal.filter(|journal| !arguments.for_uninstall || Some(&journal.shims) == shims.as_ref());
    let is_enabled_here = journal.is_some();
    let way_back = journal.as_mut().map(|journal| WayBack::new(journal, arguments.server));
    let ours: Vec<&Path> = shims.as_deref().into_iter().chain([&*executable]).collect();
    let mut left = way_back.as_ref().map(|way_back| way_back.obstacles.clone()).unwrap_or_default();
    if arguments.for_uninstall {
        if left.is_empty() {
            left = set_up_by_hand(&ours, way_back.as_ref());
        }
        say_left(&left, out)?;
        ensure!(left.is_empty(), WOULD_BREAK);
    }
    let mut has_done_any = false;
    if let Some(way_back) = way_back {
        ask_before_restarts(&way_back, arguments, out)?;
        let outcome = way_back.take(&*stop_flag()?, || {
            let files = if arguments.for_uninstall { servers::files_that_name(&ours) } else { Vec::new() };
            ensure!(files.is_empty(), "{} also names git-throttle in a line of your own", files[0].display());
            Ok(())
        })?;
        for step in &outcome.undone {
            writeln!(out, "{}", step.describe_undone())?;
        }
        for task in &outcome.reloaded {
            writeln!(out, "Done: {task}")?;
        }
        for software in &outcome.served {
            writeln!(out, "Tried: git has served a request by {}.", software.name())?;
        }
        has_done_any = !outcome.undone.is_empty() || !outcome.served.is_empty();
        left.extend(outcome.left);
        survey::forget(setup);
    }
    if !has_done_any && left.is_empty() && !arguments.for_uninstall {
        writeln!(out, "`enable` has changed nothing here.")?;
    }
    say_left(&left, out)?;
    ensure!(left.is_empty(), "a server still uses git-throttle; do what is left, and run this again");
    if !arguments.for_uninstall && arguments.server.is_none() {
        for file in servers::files_that_name(&ours) {
            writeln!(
                out,
                "Left as it is: {}, in which you have named git-throttle yourself",
                printable_path(&file)
            )?;
        }
    }
    let has_turned_the_cache_off =
        setup.config.general.cache.enabled && !Setup::load(setup.places.clone()).config.general.cache.enabled;
    if arguments.for_uninstall {
        await_fetches(&executable, out)?;
    }
    if arguments.for_uninstall || has_turned_the_cache_off {
        remove_packs(setup, out)?;
    }
    // Whoever enables a server again must not find it switched off.
    if is_enabled_here && !Journal::exists() {
        Switch::remove(switch::HOSTS_FOLDER.as_ref());
    }
    if arguments.for_uninstall {
        for file in metrics::remove_files() {
            writeln!(out, "Removed the metrics in {}", printable_path(&file))?;
        }
        name_what_stays(setup, out)?;
    }
    Ok(())
}

fn printable_path(path: &Path) -> String {
    printable(path.as_os_str().as_encoded_bytes())
}

fn say_left(tasks: &[String], out: &mut impl Write) -> io::Result<()> {
    for task in tasks {
        writeln!(out, "Left to do: {}", printable(task.as_bytes()))?;
    }
    out.flush()
}

/// What the operator must do before one of `ours` can go, where it was not `enable` that led a server to it.
fn set_up_by_hand(ours: &[&Path], way_back: Option<&WayBack>) -> Vec<String> {
    let mut files = servers::files_that_name(ours);
    files.retain(|file| !way_back.is_some_and(|way_back| way_back.restores(file)));
    let mut tasks: Vec<String> =
        files.iter().map(|file| format!("take git-throttle out of {}", file.display())).collect();
    // Our lines may have left its files, and not the server that runs.
    for server in
        servers::find().iter().filter(|server| !way_back.is_some_and(|way_back| way_back.covers(server)))
    {
        let reload = match server.software {
            Software::Gitolite => None,
            Software::Gitea => running::is_stale(server).then(|| Reload::of_service(server)).flatten(),
            software => running::master_is_stale(software).then(|| Reload::of_config(software)).flatten(),
        };
        tasks.extend(
            reload.map(|reload| format!("{}, which has not read its config since that changed", reload.task)),
        );
    }
    tasks.dedup();
    tasks
}

fn ask_before_restarts(way_back: &WayBack, arguments: &Arguments, out: &mut impl Write) -> Result<()> {
    if arguments.yes || arguments.for_uninstall || !io::stdin().is_terminal() {
        return Ok(());
    }
    for restart in
        way_back.service_reloads().iter().filter(|reload| reload.is_a_restart && reload.command.is_some())
    {
        let question = format!("This must {}, which ends its running requests. Go on?", restart.task);
        ensure!(ask(&question, out)?, "nothing was changed");
    }
    Ok(())
}

/// A fetch that began through a shim calls this executable again for its pack.
fn await_fetches(executable: &Path, out: &mut impl Write) -> Result<()> {
    let started = Instant::now();
    let mut fetches = running::fetches_that_need(executable);
    if !fetches.is_empty() {
        writeln!(out, "Waiting for {} fetches that began through git-throttle.", fetches.len())?;
        out.flush()?;
    }
    while let Some(first) = fetches.first() {
        ensure!(
            started.elapsed() < PATIENCE,
            "{} fetches would fail without git-throttle, such as process {first}; try again when they have ended",
            fetches.len()
        );
        std::thread::sleep(Duration::from_millis(100));
        fetches = running::fetches_that_need(executable);
    }
    Ok(())
}

/// Cached packs are repository contents, and nothing would expire them any more.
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
    kept.extend(setup.config.switch().map(|switch| ("the mode", switch.file.clone())));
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
        writeln!(out, "Kept {what}: {}", printable_path(path))?;
    }
    Ok(())
}
