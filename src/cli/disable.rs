//! `disable`: undoing what `enable` did.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::cache;
use super::common::ask;
use crate::cache::Selection;
use crate::enable::{Journal, Made, Reload, Step};
use crate::host::accounts::Accounts;
use crate::host::servers::{self, SNIPPET, Server, Software};
use crate::host::sshd::SshdConfig;
use crate::host::systemd::{self, Unit};
use crate::host::{running, var_tmp};
use crate::setup::{HISTORY_NAME, SYSTEM_HISTORY, Setup, private_pools};
use crate::shim::folder;
use crate::text::printable;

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
    let is_wanted = |software: Software| arguments.server.is_none_or(|server| server == software);
    let mut included = journal.as_ref().map(included_snippets).unwrap_or_default();
    included.retain(|&(software, _)| is_wanted(software));
    let may_go =
        |software: Software| is_wanted(software) && included.iter().all(|&(other, _)| other != software);
    let undone = match &mut journal {
        Some(journal) => undo(journal, may_go, arguments.server.is_none())?,
        None => Vec::new(),
    };
    for made in &undone {
        writeln!(out, "{}", made.step.describe_undone())?;
    }
    let mut needs: Vec<String> = included.iter().map(|(_, task)| task.clone()).collect();
    if arguments.server.is_none() && included.is_empty() {
        let ours: Vec<&Path> = shims.as_deref().into_iter().chain([&*executable]).collect();
        for file in servers::files_that_name(&ours) {
            needs.push(format!("take git-throttle out of {}", file.display()));
        }
    }
    for reload in reloads(&undone, is_wanted, arguments.for_uninstall) {
        let question = format!("{}?", reload.describe());
        let is_asking = io::stdin().is_terminal() && !arguments.for_uninstall;
        if reload.command.is_some()
            && (!reload.is_a_restart || arguments.yes || is_asking && ask(&question, out)?)
        {
            reload.run()?;
            writeln!(out, "Done: {}", reload.task)?;
        } else {
            needs.push(reload.task);
        }
    }
    for need in &needs {
        writeln!(out, "Left to do: {need}")?;
    }
    if undone.is_empty() && included.is_empty() && !arguments.for_uninstall {
        writeln!(out, "`enable` has changed nothing here.")?;
    }
    out.flush()?;
    ensure!(
        needs.is_empty() || !arguments.for_uninstall,
        "git would stop working without git-throttle; do what is left, and try again"
    );
    ensure!(included.is_empty(), "a web server still needs our snippet; do what is left, and run this again");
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

/// The web servers that would fail without a snippet of ours, each with what the operator must do first.
fn included_snippets(journal: &Journal) -> Vec<(Software, String)> {
    let included = |made: &Made| {
        let (Step::Add { file, .. }, Some(software)) = (&made.step, made.server) else { return None };
        let is_a_snippet = software.is_web() && file.file_name()?.to_str()?.starts_with(SNIPPET);
        let includer = servers::includer(software, file)?;
        if !is_a_snippet {
            return None;
        }
        let task = format!("take the line that includes {} out of {}", file.display(), includer.display());
        Some((software, task))
    };
    journal.made.iter().filter_map(included).collect()
}

/// Undoes the servers that `may_go`, and then what none of the rest needs. With `is_for_all`, a server that the operator
/// has set up by hand needs nothing.
fn undo(journal: &mut Journal, may_go: impl Fn(Software) -> bool, is_for_all: bool) -> Result<Vec<Made>> {
    let mut undone = journal.undo(|made| made.server.is_some_and(&may_go))?;
    let mut serving = servers::find();
    serving.retain(|server| server.leads_to_us);
    let has_others =
        journal.made.iter().any(|made| made.server.is_some()) || !is_for_all && !serving.is_empty();
    let accounts = Accounts::read();
    let is_for = |step: &Step, server: &Server| match step {
        Step::Member { account, .. } => *account == server.account,
        Step::Add { file, .. } => accounts
            .named(&server.account)
            .is_some_and(|account| *file == Unit::of_logins(account.uid).drop_in()),
        _ => false,
    };
    let is_unused = |made: &Made| {
        let is_an_accounts = matches!(made.step, Step::Member { .. }) || made.step.is_under(systemd::FOLDER);
        is_an_accounts && !serving.iter().any(|server| is_for(&made.step, server))
    };
    undone.extend(journal.undo(|made| made.server.is_none() && (!has_others || is_unused(made)))?);
    Ok(undone)
}

fn reloads(undone: &[Made], is_wanted: impl Fn(Software) -> bool, is_for_uninstall: bool) -> Vec<Reload> {
    let has_changed = |path: &str| undone.iter().any(|made| made.step.is_under(path));
    let mut reloads = Vec::new();
    if has_changed(systemd::FOLDER) && systemd::is_running() {
        reloads.push(Reload::of_systemd());
    }
    if has_changed(SshdConfig::FILE) {
        reloads.extend(Reload::of_config(Software::Ssh));
    }
    for software in [Software::Nginx, Software::Apache] {
        if undone.iter().any(|made| made.server == Some(software)) {
            reloads.extend(Reload::of_config(software));
        }
    }
    if !is_for_uninstall && undone.iter().any(|made| made.server == Some(Software::Nginx)) {
        // Until it is restarted, fcgiwrap keeps its workers and its groups, which does no harm to git.
        reloads.extend(Reload::of_service(&servers::web(Software::Nginx, PathBuf::new(), PathBuf::new())));
    }
    // A forge that is running may still have our shim for its git.
    for forge in servers::find()
        .iter()
        .filter(|server| server.software == Software::Gitea && is_wanted(Software::Gitea))
    {
        if running::is_stale(forge) {
            reloads.extend(Reload::of_service(forge));
        }
    }
    reloads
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
