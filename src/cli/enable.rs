//! `enable`: putting the shims in front of a server.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::common::stop_flag;
use crate::enable::{Extras, Journal, Plan, prove};
use crate::host::accounts::Accounts;
use crate::host::programs;
use crate::host::servers::{self, Server, Sort};
use crate::host::sshd::SshdConfig;
use crate::pool::Setup;
use crate::shim::folder;
use crate::text::printable;

const USUAL_SHIMS: &str = "/usr/local/libexec/git-throttle";
/// Only root can give an account its name.
const USUAL_ACCOUNTS: [&str; 5] = ["git", "gitolite", "gitolite3", "gitea", "forgejo"];
/// Enough for the default maximum and a queue, and never fewer than the snippets have.
const WORKERS_PER_CPU: f64 = 24.0;
const LEAST_WORKERS: usize = 100;

#[derive(clap::Args)]
pub struct Arguments {
    /// The server; with none, it lists those that it finds
    server: Option<Sort>,
    /// The account that serves git [default: the one that is found, or git]
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
    /// Gitea's or Forgejo's config file, if it is not found
    #[arg(long, value_name = "FILE")]
    app_ini: Option<PathBuf>,
    /// Also turn the pack cache on
    #[arg(long)]
    cache: bool,
    /// Only observe for now, and hold nothing back
    #[arg(long)]
    observe: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

pub fn run(arguments: &Arguments, setup: Setup, out: &mut impl Write) -> Result<()> {
    let shims = folder::in_use();
    let sort = match arguments.server {
        None => return list(shims.as_deref(), &setup, out),
        Some(sort @ (Sort::Nginx | Sort::Apache)) => {
            return print_snippet(sort, shims.as_deref(), &setup, out);
        }
        Some(sort) => sort,
    };
    let mut journal = Journal::open()?;
    let shims = shims.context("there is no shim folder; install with install.sh or the package first")?;
    let server = choose(sort, arguments)?;
    let account = server.account.as_deref().unwrap_or_default();
    ensure!(
        arguments.account.is_some() || USUAL_ACCOUNTS.contains(&account),
        "{} has {account} serve git, but any account could make it look so; if that is right, add --account {account}",
        server.file.display()
    );
    let is_asking = !arguments.yes && io::stdin().is_terminal();
    let mut offer = |given: bool, question: &str| {
        anyhow::Ok(given || is_asking && !server.leads_to_us && ask(question, out)?)
    };
    let extras = Extras {
        cache: offer(arguments.cache, "Cache packs on disk, which spares CI most of its CPU time?")?,
        observe: offer(arguments.observe, "Only observe for a first week, and hold nothing back?")?,
    };
    let plan = Plan::new(server, &shims, extras, &setup)?;
    if plan.steps.is_empty() {
        writeln!(out, "There is nothing to change.")?;
    } else {
        plan.steps.iter().try_for_each(|step| writeln!(out, "{}", step.describe()))?;
        ensure!(arguments.yes || is_asking, "nothing was changed; add --yes to make these changes");
        ensure!(arguments.yes || ask("Make these changes?", out)?, "nothing was changed");
        out.flush()?;
        journal.shims = shims;
        journal.make(&plan.steps, &*stop_flag()?, || plan.check())?;
        writeln!(out, "\nDone. `git-throttle disable` undoes it.")?;
    }
    conclude(&plan, &Setup::load(setup.places), out)
}

fn ask(question: &str, out: &mut impl Write) -> Result<bool> {
    write!(out, "{question} [y/N] ")?;
    out.flush()?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(answer.trim_start().starts_with(['y', 'Y']))
}

fn choose(sort: Sort, arguments: &Arguments) -> Result<Server> {
    let is_wanted = |server: &Server| {
        server.sort == sort && (arguments.account.is_none() || server.account == arguments.account)
    };
    let mut found: Vec<Server> = servers::find().into_iter().filter(is_wanted).collect();
    match (sort, &arguments.app_ini) {
        (Sort::Gitea, Some(file)) => {
            let server = servers::gitea(&std::path::absolute(file)?)
                .with_context(|| format!("cannot read {}", file.display()))?;
            Ok(Server { account: arguments.account.clone().or(server.account), ..server })
        }
        _ if found.len() == 1 => Ok(found.remove(0)),
        _ if found.len() > 1 => {
            bail!("there are several; see `git-throttle enable`, and name one with --account or --app-ini")
        }
        (Sort::Ssh, _) => {
            let (accounts, name) = (Accounts::read(), arguments.account.as_deref().unwrap_or("git"));
            let account = accounts.named(name).with_context(|| {
                format!("there is no account {name} in /etc/passwd; name one with --account")
            })?;
            Ok(servers::ssh(&account, &SshdConfig::read().context("cannot read sshd's config")?))
        }
        (Sort::Gitea, _) => bail!("no app.ini was found; name it with --app-ini"),
        _ => bail!("no such account has a .gitolite.rc"),
    }
}

fn conclude(plan: &Plan, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let way: &str = plan.server.sort.into();
    let is_proved = prove(plan, setup)?;
    if is_proved {
        writeln!(out, "Protected: a request by {way} has taken a ticket.")?;
    }
    let confirm = (!is_proved)
        .then(|| format!("clone once, and run this again or: git-throttle doctor --expect {way}"));
    plan.left.iter().chain(&confirm).try_for_each(|task| writeln!(out, "Left to do: {task}"))?;
    if !plan.steps.is_empty() && !setup.config.general.cache.enabled {
        writeln!(
            out,
            "To cache packs too, run this with --cache. To hold nothing back at first, with --observe."
        )?;
    }
    Ok(())
}

fn list(shims: Option<&Path>, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let servers = servers::find();
    for Server { sort, account, file, leads_to_us } in &servers {
        let (name, account): (&str, _) = (sort.into(), account.as_deref().unwrap_or("-"));
        let state = if *leads_to_us { "protected" } else { "NOT protected" };
        writeln!(
            out,
            "{}",
            printable(format!("{name:<9} {account:<10} {state:<14} {}", file.display()).as_bytes())
        )?;
    }
    match () {
        () if !nix::unistd::geteuid().is_root() => writeln!(out, "Only root can see them all.")?,
        () if servers.is_empty() => writeln!(
            out,
            "No git server was found. For an account that serves SSH: git-throttle enable ssh --account NAME"
        )?,
        () => {}
    }
    for sort in [Sort::Ssh, Sort::Gitolite, Sort::Gitea, Sort::Nginx, Sort::Apache] {
        match sort {
            _ if servers.iter().all(|server| server.sort != sort || server.leads_to_us) => {}
            Sort::Nginx | Sort::Apache => print_snippet(sort, shims, setup, out)?,
            _ => writeln!(out, "To protect it: git-throttle enable {}", <&str>::from(sort))?,
        }
    }
    Ok(())
}

/// Web servers' configs are too varied to edit.
fn print_snippet(sort: Sort, shims: Option<&Path>, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let running = programs::cgi_workers().into_values().filter(|_| sort == Sort::Nginx);
    let workers = running
        .chain([LEAST_WORKERS, (setup.machine().cpus * WORKERS_PER_CPU) as usize])
        .max()
        .unwrap_or_default();
    let snippets: &[&str] = match sort {
        Sort::Nginx => {
            &[include_str!("../../shims/nginx.conf"), include_str!("../../shims/fcgiwrap.default")]
        }
        _ => &[include_str!("../../shims/apache.conf")],
    };
    for snippet in snippets.iter().chain([&include_str!("../../shims/http.toml")]) {
        let text = snippet.replace(&LEAST_WORKERS.to_string(), &workers.to_string());
        write!(
            out,
            "\n{}",
            text.replace(USUAL_SHIMS, &shims.unwrap_or(Path::new(USUAL_SHIMS)).to_string_lossy())
        )?;
    }
    Ok(())
}
