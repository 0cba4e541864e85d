//! `enable`: putting the shims in front of a server.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::common::{ask, stop_flag};
use crate::enable::{CHANGES_WITHIN, Changes, Extras, Journal, Proof, Reload, STARTS_WITHIN, prove};
use crate::host::accounts::Accounts;
use crate::host::servers::{self, Server, Software, WEB_ACCOUNTS};
use crate::host::sshd::SshdConfig;
use crate::setup::Setup;
use crate::shim::folder;
use crate::text::printable;

/// These need no `--account` to confirm them, since only root can give an account its name.
const USUAL_ACCOUNTS: [&str; 5] = ["git", "gitolite", "gitolite3", "gitea", "forgejo"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The server; with none, it lists those that it finds
    server: Option<Software>,
    /// The account that serves git [default: the one that is found, or git]
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
    /// Gitea's or Forgejo's config file, if it is not found
    #[arg(long, value_name = "FILE")]
    app_ini: Option<PathBuf>,
    /// Turn the pack cache on, even if an earlier run was told not to
    #[arg(long)]
    cache: bool,
    /// Leave the pack cache off, so that no repository's contents are kept outside it
    #[arg(long, conflicts_with = "cache")]
    no_cache: bool,
    /// Only observe for now, and hold nothing back
    #[arg(long)]
    observe: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

pub fn run(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let Some(software) = arguments.server else { return list(out) };
    let mut journal = Journal::open()?;
    let shims =
        folder::in_use().context("there is no shim folder; install with install.sh or the package first")?;
    let server = choose(software, arguments)?;
    let account = server.account.as_str();
    ensure!(
        arguments.account.is_some()
            || USUAL_ACCOUNTS.contains(&account)
            || software.is_web() && WEB_ACCOUNTS.contains(&account),
        "{account} seems to serve git by {}, but any account could make it look so; if that is right, add --account {account}",
        software.name()
    );
    let is_asking = !arguments.yes && io::stdin().is_terminal();
    // A later run does not go back on what the operator has decided.
    let is_first = journal.made.is_empty();
    let extras = Extras {
        cache: arguments.cache || is_first && !arguments.no_cache && !setup.config.general.cache.is_decided,
        observe: arguments.observe
            || is_asking && is_first && ask("Only observe for a first week, and hold nothing back?", out)?,
    };
    let changes = Changes::new(server, &shims, extras, setup)?;
    let stop = if changes.steps.is_empty() && changes.reloads.is_empty() {
        writeln!(out, "There is nothing to change.")?;
        Default::default()
    } else {
        for (step, _) in &changes.steps {
            writeln!(out, "{}", step.describe())?;
        }
        for reload in &changes.reloads {
            writeln!(out, "{}", reload.describe())?;
        }
        for notice in &changes.notices {
            writeln!(out, "{notice}")?;
        }
        ensure!(arguments.yes || is_asking, "nothing was changed; add --yes to make these changes");
        ensure!(arguments.yes || ask("Make these changes?", out)?, "nothing was changed");
        out.flush()?;
        stop_flag()?
    };
    journal.shims = shims;
    let proof = carry_out(&changes, arguments, &mut journal, &stop)?;
    if !changes.steps.is_empty() {
        writeln!(out, "\nDone. `git-throttle disable {}` undoes it.", software.name())?;
    }
    for limit in &changes.kept {
        writeln!(out, "Left as it is: {limit}")?;
    }
    for task in changes.advice.iter().chain(&changes.left) {
        writeln!(out, "Left to do: {task}")?;
    }
    match proof {
        Some(Proof::Protected(fate)) => {
            writeln!(out, "Protected: a request by {} has {fate}.", software.name())?
        }
        Some(_) => writeln!(
            out,
            "Observing: a request by {} has taken a ticket, and nothing is held back.",
            software.name()
        )?,
        None => {
            out.flush()?;
            bail!("{} is not protected yet; do what is left, and run this again", software.name())
        }
    }
    Ok(())
}

/// Makes the changes, and returns the proof that they work; `None` if that must wait for the operator. If they do not
/// work, it puts everything back.
fn carry_out(
    changes: &Changes,
    arguments: &Arguments,
    journal: &mut Journal,
    stop: &AtomicBool,
) -> Result<Option<Proof>> {
    let mut has_reloaded = false;
    let mut proof = None;
    let made = journal.make(&changes.server, &changes.steps, stop, || {
        changes.check()?;
        has_reloaded = true;
        changes.reloads.iter().try_for_each(Reload::run)?;
        if changes.left.is_empty() {
            proof = Some(await_proof(changes, arguments, stop)?);
        }
        Ok(())
    });
    if made.is_err() && has_reloaded && !changes.steps.is_empty() {
        for reload in &changes.reloads {
            reload
                .run()
                .with_context(|| format!("the changes were taken back, but you must {}", reload.task))?;
        }
    }
    made.map(|()| proof)
}

fn await_proof(changes: &Changes, arguments: &Arguments, stop: &AtomicBool) -> Result<Proof> {
    let started = Instant::now();
    let software = changes.server.software;
    loop {
        // The server is looked up again, since its files have changed. A forge is read from its known file, since a
        // search may find it only while it runs.
        let server = match software {
            Software::Gitea => {
                Server { account: changes.server.account.clone(), ..servers::gitea(&changes.server.file)? }
            }
            _ => choose(software, arguments)?,
        };
        let (cause, patience) = match prove(&server) {
            Proof::Failed(cause) => (cause, CHANGES_WITHIN),
            Proof::Stale(cause) | Proof::Unknown(cause) => (cause, STARTS_WITHIN),
            proof => return Ok(proof),
        };
        let may_change =
            !changes.reloads.is_empty() && started.elapsed() < patience && !stop.load(Ordering::Relaxed);
        ensure!(may_change, "{} is not protected: {}", software.name(), printable(cause.as_bytes()));
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn choose(software: Software, arguments: &Arguments) -> Result<Server> {
    let named =
        |server: Server| Server { account: arguments.account.clone().unwrap_or(server.account), ..server };
    let mut found: Vec<Server> =
        servers::find().into_iter().filter(|server| server.software == software).collect();
    if software.is_web() {
        let first = found.into_iter().min_by_key(|server| server.leads_to_us);
        return Ok(named(
            first.unwrap_or_else(|| servers::web(software, "its config".into(), PathBuf::new())),
        ));
    }
    found.retain(|server| arguments.account.as_ref().is_none_or(|account| *account == server.account));
    match (software, &arguments.app_ini) {
        (Software::Gitea, Some(file)) => {
            let server = servers::gitea(&std::path::absolute(file)?);
            server.map(named).with_context(|| format!("cannot read {}", file.display()))
        }
        _ if found.len() == 1 => Ok(found.remove(0)),
        _ if found.len() > 1 => {
            bail!("there are several; see `git-throttle enable`, and name one with --account or --app-ini")
        }
        (Software::Ssh, _) => {
            let accounts = Accounts::read();
            let name = arguments.account.as_deref().unwrap_or("git");
            let account = accounts.named(name).with_context(|| {
                format!("there is no account {name} in /etc/passwd; name one with --account")
            })?;
            Ok(servers::ssh(&account, &SshdConfig::read().context("cannot read sshd's config")?))
        }
        (Software::Gitea, _) => bail!("no app.ini was found; name it with --app-ini"),
        _ => bail!("no such account has a .gitolite.rc"),
    }
}

fn list(out: &mut impl Write) -> Result<()> {
    let servers = servers::find();
    for server in &servers {
        let state = match prove(server) {
            Proof::Protected(_) => "protected",
            Proof::Observed => "observing",
            Proof::Unknown(_) if server.leads_to_us => "not tried",
            _ => "NOT protected",
        };
        let row = format!(
            "{:<9} {:<10} {state:<14} {}",
            server.software.name(),
            server.account,
            server.file.display()
        );
        writeln!(out, "{}", printable(row.as_bytes()))?;
    }
    if !nix::unistd::geteuid().is_root() {
        writeln!(out, "Only root can see and try them all.")?;
    } else if servers.is_empty() {
        writeln!(
            out,
            "No git server was found. For an account that serves SSH: git-throttle enable ssh --account NAME"
        )?;
    }
    Ok(())
}
