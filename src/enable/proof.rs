//! Making a request as a server would now, and seeing whether it takes a ticket.

use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use crate::git::executable::{Program, inspect};
use crate::host::accounts::{Account, Accounts};
use crate::host::keys::Keys;
use crate::host::procfs::slurp;
use crate::host::running;
use crate::host::servers::{Server, Software, ini_value};
use crate::host::sshd::{SshdConfig, SshdSettings};
use crate::host::tools::{run_as, run_like, streams_of, tool};
use crate::pool::probe::{self, Reply};
use crate::sys::process::in_own_session;
use crate::sys::trust::ensure_only_root_can_change;

/// The repository that a request asks for. It need not exist, since a ticket is taken before git looks for it.
const NOWHERE: &str = "/nonexistent";
/// This many of gitolite's keys are tried.
const MOST_KEYS: usize = 3;

pub enum Proof {
    /// The text says what became of the request.
    Protected(&'static str),
    /// The request takes a ticket, and the mode is `observe`.
    Observed,
    /// In this variant and the next two, the text gives the reason.
    Failed(String),
    Stale(String),
    Unknown(String),
}

impl Proof {
    pub fn reached_the_pool(&self) -> bool {
        matches!(self, Self::Protected(_) | Self::Observed)
    }
}

pub fn prove(server: &Server) -> Proof {
    let accounts = Accounts::read();
    let Some(account) = accounts.named(&server.account) else {
        return Proof::Unknown(format!("there is no account {} in /etc/passwd", server.account));
    };
    if !geteuid().is_root() && (!server.software.is_login() || geteuid().as_raw() != account.uid) {
        return Proof::Unknown("only root can try it".into());
    }
    let requests = match server.software {
        Software::Ssh | Software::Gitolite => login_requests(server.software, &account),
        Software::Nginx if running::master(Software::Nginx).is_none() => {
            return Proof::Unknown("nginx is not running".into());
        }
        Software::Gitea if !is_safe_to_run(&server.program) => {
            return Proof::Unknown(format!(
                "{} is not a shim that only root can change",
                server.program.display()
            ));
        }
        _ => match running::woken_worker(server) {
            Some(pid) => service_request(server, pid, account.uid).map(|request| vec![request]),
            None => return Proof::Unknown(format!("{} is not running", worker_name(server.software))),
        },
    };
    match requests.and_then(|requests| try_requests(server, requests)) {
        Ok(proof) if proof.reached_the_pool() && running::is_stale(server) => {
            let name = if server.software == Software::Ssh { "sshd" } else { server.software.name() };
            Proof::Stale(format!("{name} has not read its config since that changed"))
        }
        Ok(proof) => proof,
        Err(error) => Proof::Failed(format!("{error:#}")),
    }
}

/// Any account can make an `app.ini` that names any program, and any account to run it as. A bare `git` is looked up on the
/// service's own PATH.
fn is_safe_to_run(program: &Path) -> bool {
    program == Path::new("git")
        || program.is_absolute()
            && program.ends_with("git")
            && ensure_only_root_can_change(program).is_ok()
            && inspect(program) == Some(Program::Shim)
}

fn worker_name(software: Software) -> &'static str {
    if software == Software::Nginx { "fcgiwrap" } else { software.name() }
}

/// The first request that comes to us decides.
fn try_requests(server: &Server, requests: Vec<Command>) -> Result<Proof> {
    for mut request in requests {
        let [_, stderr] = streams_of(&mut request)?;
        match probe::find_reply(&stderr) {
            Some(Reply::Enforced) => return Ok(Proof::Protected("taken a ticket")),
            Some(Reply::HeldBack) => return Ok(Proof::Protected("been held back by the pool")),
            Some(Reply::Observed) => return Ok(Proof::Observed),
            Some(Reply::Failed(cause)) => return Ok(Proof::Failed(cause.into())),
            None => {}
        }
    }
    let hint = match server.software {
        _ if !server.leads_to_us => format!("{} does not lead to the shims", server.file.display()),
        Software::Ssh => {
            format!("`mode` is \"off\", or a start-up file of {}'s shell sets PATH", server.account)
        }
        Software::Gitolite => "`mode` is \"off\", or a trigger sets PATH".into(),
        _ => format!("`mode` is \"off\", or {} is no shim", server.program.display()),
    };
    Ok(Proof::Failed(format!("a request took no ticket: {hint}")))
}

fn service_request(server: &Server, pid: u32, uid: u32) -> Result<Command> {
    let mut request = run_like(pid, uid, &server.program)?;
    if server.software == Software::Gitea {
        request
            .args(["upload-pack", "--stateless-rpc", "--advertise-refs", NOWHERE])
            .env("GITEA_REPO_NAME", "probe");
    } else {
        request.envs([("REQUEST_METHOD", "GET"), ("GIT_PROJECT_ROOT", NOWHERE), ("PATH_INFO", "/HEAD")]);
    }
    request.env(probe::VARIABLE, "1");
    Ok(request)
}

/// The PATH of a login for which sshd sets none.
pub fn login_path() -> String {
    let system = slurp("/etc/environment").unwrap_or_default();
    ini_value(&system, "", "PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin").into()
}

/// `program` as `account`, which is this process's own unless that is root.
fn as_account(account: &Account, program: impl AsRef<OsStr>) -> Command {
    if geteuid().is_root() {
        return run_as(account.name, program);
    }
    let mut command = tool(program);
    command.env("HOME", account.home).env("USER", account.name);
    in_own_session(&mut command);
    command
}

/// The requests as sshd would start them: through the account's shell, which reads its start-up files.
fn login_requests(software: Software, account: &Account) -> Result<Vec<Command>> {
    let sshd = SshdConfig::read();
    let (environment, forced) = if geteuid().is_root() {
        let settings = SshdSettings::ask(account.name)?;
        (settings.values("SetEnv"), settings.values("ForceCommand").pop())
    } else {
        let value = |keyword: &str| sshd.as_ref()?.value_for(account.name, keyword);
        (value("setenv").and_then(shlex::split).unwrap_or_default(), value("forcecommand").map(String::from))
    };
    let forced = forced.filter(|command| command != "none");
    let keys = Keys::of(account, sshd.as_ref());
    let login = |key_command: Option<&Vec<String>>, repo: &str| {
        let asked = format!("git-upload-pack '{repo}'");
        let bound = forced.clone().or_else(|| shlex::try_join(key_command?.iter().map(String::as_str)).ok());
        let mut request = as_account(account, "env");
        request.args([format!("PATH={}", login_path()), format!("{}=1", probe::VARIABLE)]);
        request
            .args(["SSH_CLIENT=127.0.0.1 1 22", "SSH_CONNECTION=127.0.0.1 1 127.0.0.1 22"])
            .args(&environment);
        if bound.is_some() {
            request.arg(format!("SSH_ORIGINAL_COMMAND={asked}"));
        }
        request.arg(account.shell).arg("-c").arg(bound.unwrap_or(asked));
        request
    };
    if software == Software::Ssh {
        return Ok(vec![login(keys.our_command().as_ref(), NOWHERE)]);
    }
    let commands = gitolite_commands(account, &keys)?;
    Ok(commands
        .iter()
        .flat_map(|words| ["gitolite-admin", "testing"].map(|repo| login(Some(words), repo)))
        .collect())
}

/// The commands of a few keys, those of gitolite's administrators first.
fn gitolite_commands(account: &Account, keys: &Keys) -> Result<Vec<Vec<String>>> {
    let is_gitolites = |words: &Vec<String>| words.len() > 1 && words[0].ends_with("gitolite-shell");
    let mut commands: Vec<Vec<String>> = keys.commands().filter(is_gitolites).collect();
    ensure!(!commands.is_empty(), "{} has no key of gitolite's", account.name);
    let mut users = tempfile::tempfile()?;
    for words in &commands {
        writeln!(users, "{}", words[1])?;
    }
    users.rewind()?;
    let folder = Path::new(&commands[0][0]).parent().context("gitolite-shell is in no folder")?;
    let mut ask = as_account(account, "sh");
    ask.args(["-c", r#"PATH=$PATH:$0 gitolite access gitolite-admin % R any"#]).arg(folder).stdin(users);
    let [answers, _] = streams_of(&mut ask)?;
    let allowed = answers.lines().filter(|line| !line.contains("DENIED"));
    let administrators: Vec<&str> = allowed.filter_map(|line| line.split('\t').nth(1)).collect();
    commands.sort_by_key(|words| !administrators.contains(&words[1].as_str()));
    commands.truncate(MOST_KEYS);
    Ok(commands)
}
