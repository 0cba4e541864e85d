//! `enable`: putting the shims in front of a server.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::common::{ask, ask_for, stop_flag};
use crate::enable::survey::{self, Tried};
use crate::enable::{
    CHANGES_WITHIN, Changes, Evidence, Extras, Gap, Journal, Proof, Reload, STARTS_WITHIN, prove,
};
use crate::host::accounts::Accounts;
use crate::host::other_servers::{self, OtherServer};
use crate::host::servers::{self, SNIPPET, Server, Software, WEB_ACCOUNTS};
use crate::host::sshd::SshdConfig;
use crate::setup::Setup;
use crate::shim::folder;
use crate::text::printable;

/// These need no `--account` to confirm them, since only root can give an account its name.
const USUAL_ACCOUNTS: [&str; 5] = ["git", "gitolite", "gitolite3", "gitea", "forgejo"];

/// What could not be found. In a terminal, the operator is asked for it.
#[derive(Debug)]
enum Missing {
    Account,
    AppIni,
}

impl std::fmt::Display for Missing {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(match self {
            Self::Account => "name the account with --account",
            Self::AppIni => "name the config file with --app-ini",
        })
    }
}

impl std::error::Error for Missing {}

#[derive(Clone, clap::Args)]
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
    let Some(software) = arguments.server else { return list(setup, out) };
    let is_asking = !arguments.yes && io::stdin().is_terminal();
    let mut arguments = arguments.clone();
    loop {
        match enable(software, &mut arguments, is_asking, setup, out)? {
            Some(proof) => return tell(software, proof, out),
            None if is_asking && ask("Have you done that? Enter y to go on, or n to stop here.", out)? => {}
            None => bail!("{} is not protected yet; do what is left, and run this again", software.name()),
        }
    }
}

/// Returns `None` if something is left for the operator to do.
fn enable(
    software: Software,
    arguments: &mut Arguments,
    is_asking: bool,
    setup: &Setup,
    out: &mut impl Write,
) -> Result<Option<Proof>> {
    // An earlier round may have changed the config.
    let setup = &Setup::load(setup.places.clone());
    let mut journal = Journal::open()?;
    let shims =
        folder::in_use().context("there is no shim folder; install with install.sh or the package first")?;
    let server = identify(software, arguments, is_asking, out)?;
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
    let proof = carry_out(&changes, arguments, setup, &mut journal, &stop)?;
    survey::forget(&Setup::load(setup.places.clone()));
    if !changes.steps.is_empty() {
        writeln!(out, "\nDone. `git-throttle disable {}` undoes it.", software.name())?;
    }
    for limit in &changes.kept {
        writeln!(out, "Left as it is: {limit}")?;
    }
    for task in changes.advice.iter().chain(&changes.left) {
        writeln!(out, "Left to do: {task}")?;
    }
    out.flush()?;
    Ok(proof)
}

fn tell(software: Software, proof: Proof, out: &mut impl Write) -> Result<()> {
    let name = software.name();
    match proof {
        Proof::Protected(fate) => writeln!(out, "Protected: a request by {name} has {fate}.")?,
        Proof::Observed => {
            writeln!(out, "Observing: a request by {name} has taken a ticket, and nothing is held back.")?
        }
        Proof::InPart(Gap { cause, fix }) => bail!("{name} is protected only in part: {cause}; {fix}"),
        Proof::Untried(keys) => bail!(
            "{name} is set up, but it is not known whether {keys} lead to us; clone once with such a key, and then run \
             `git-throttle doctor`"
        ),
        Proof::Failed(cause) | Proof::Stale(cause) | Proof::Unknown(cause) => {
            bail!("{name} is not protected: {cause}")
        }
    }
    Ok(())
}

/// Finds the server, and adds what the operator has been asked for to `arguments`.
fn identify(
    software: Software,
    arguments: &mut Arguments,
    is_asking: bool,
    out: &mut impl Write,
) -> Result<Server> {
    let name = software.name();
    let server = match choose(software, arguments) {
        Err(error) if is_asking && error.is::<Missing>() => {
            match error.downcast()? {
                Missing::Account => {
                    arguments.account = Some(ask_for(&format!("Which account serves git by {name}?"), out)?)
                }
                Missing::AppIni => arguments.app_ini = Some(ask_for("Where is its app.ini?", out)?.into()),
            }
            choose(software, arguments)?
        }
        chosen => chosen?,
    };
    let account = server.account.as_str();
    let is_trusted = arguments.account.is_some()
        || USUAL_ACCOUNTS.contains(&account)
        || software.is_web() && WEB_ACCOUNTS.contains(&account);
    let doubt = printable(
        format!("{account} seems to serve git by {name}, but any account could make it look so").as_bytes(),
    );
    ensure!(
        is_trusted || is_asking && ask(&format!("{doubt}. Is it right?"), out)?,
        "{doubt}; if that is right, add --account {account}"
    );
    arguments.account = Some(server.account.clone());
    Ok(server)
}

/// Makes the changes, and returns the proof that they work; `None` if that must wait for the operator. If they do not
/// work, it puts everything back.
fn carry_out(
    changes: &Changes,
    arguments: &Arguments,
    setup: &Setup,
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
            proof = Some(await_proof(changes, arguments, setup, stop)?);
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

fn await_proof(changes: &Changes, arguments: &Arguments, setup: &Setup, stop: &AtomicBool) -> Result<Proof> {
    let started = Instant::now();
    let software = changes.server.software;
    // The shared pool may only just have been made.
    let evidence = Evidence::gather(&Setup::load(setup.places.clone()));
    loop {
        // The server is looked up again, since its files have changed. A forge is read from its known file, since a
        // search may find it only while it runs.
        let server = match software {
            Software::Gitea => {
                Server { account: changes.server.account.clone(), ..servers::gitea(&changes.server.file)? }
            }
            _ => choose(software, arguments)?,
        };
        let (cause, patience) = match prove(&server, &evidence) {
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
    if software.is_web() {
        let found = servers::find().into_iter().filter(|server| server.software == software);
        return found
            .min_by_key(|server| server.leads_to_us)
            .map_or_else(|| without_git(software), Ok)
            .map(named);
    }
    let mut found: Vec<Server> =
        survey::servers().into_iter().filter(|server| server.software == software).collect();
    found.retain(|server| arguments.account.as_ref().is_none_or(|account| *account == server.account));
    match (software, &arguments.app_ini) {
        (Software::Gitea, Some(file)) => {
            let server = servers::gitea(&std::path::absolute(file)?);
            server.map(named).with_context(|| format!("cannot read {}", file.display()))
        }
        _ if found.len() == 1 => Ok(found.remove(0)),
        _ if found.len() > 1 => {
            let missing = if software == Software::Gitea { Missing::AppIni } else { Missing::Account };
            Err(missing).context("there are several, which `git-throttle enable` lists")
        }
        (Software::Ssh, _) => {
            let accounts = Accounts::read();
            let name = arguments.account.as_deref().unwrap_or("git");
            let account = accounts.named(name).ok_or(Missing::Account);
            let account = account.with_context(|| format!("there is no account {name} in /etc/passwd"))?;
            Ok(servers::ssh(&account, &SshdConfig::read().context("cannot read sshd's config")?))
        }
        (Software::Gitea, _) => Err(Missing::AppIni).context("no app.ini was found"),
        _ => bail!("no such account has a .gitolite.rc"),
    }
}

/// A web server that does not run `git-http-backend` yet. If it serves git by another program, our snippet is not for it.
fn without_git(software: Software) -> Result<Server> {
    let wants_the_snippet = servers::includer(software, Path::new(&format!("{SNIPPET}.conf"))).is_some();
    let other = other_servers::find().into_iter().find(|other| other.front == Some(software));
    if let Some(OtherServer { name, place, fix, .. }) = other.filter(|_| !wants_the_snippet) {
        bail!("{} serves git by {name} (see {place}), which `enable` cannot set up; {fix}", software.name());
    }
    Ok(servers::web(software, "its config".into(), PathBuf::new()))
}

fn list(setup: &Setup, out: &mut impl Write) -> Result<()> {
    let tried = survey::try_all(setup, &Evidence::gather(setup));
    for Tried { server, proof } in &tried {
        let state = match proof {
            Proof::Protected(_) => "protected",
            Proof::Observed => "observing",
            Proof::InPart(_) => "only in part",
            Proof::Untried(_) => "not known",
            Proof::Unknown(_) if server.leads_to_us => "not known",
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
    let others = other_servers::find();
    for OtherServer { name, place, fix, .. } in &others {
        writeln!(out, "{}", printable(format!("{name} is NOT protected (see {place}); {fix}").as_bytes()))?;
    }
    if !nix::unistd::geteuid().is_root() {
        writeln!(out, "Only root can see and try them all.")?;
    } else if tried.is_empty() && others.is_empty() {
        writeln!(
            out,
            "No git server was found. For an account that serves SSH: git-throttle enable ssh --account NAME"
        )?;
    }
    Ok(())
}
