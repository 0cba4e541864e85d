//! Starting a request as a server would now. We have no client's key or password.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use crate::host::accounts::Account;
use crate::host::keys::{Keys, only_serves_git};
use crate::host::procfs::slurp;
use crate::host::running;
use crate::host::servers::{Server, Software, ini_value};
use crate::host::sshd::{SshdConfig, SshdSettings};
use crate::host::tools::{run_as, run_like, streams_of, tool};
use crate::pool::probe;
use crate::sys::process::in_own_session;
use crate::sys::trust::ensure_only_root_can_change;

/// This many of gitolite's keys are tried.
const MOST_KEYS: usize = 3;

pub struct Request {
    pub command: Command,
    /// The key's own command by which it goes, unless that is ours or gitolite's.
    pub key_command: Option<String>,
}

impl From<Command> for Request {
    fn from(command: Command) -> Self {
        Self { command, key_command: None }
    }
}

/// Why `server` cannot be tried now, if it cannot.
pub fn hindrance(server: &Server, account: &Account) -> Option<String> {
    if !geteuid().is_root() && (!server.software.is_login() || geteuid().as_raw() != account.uid) {
        return Some("only root can try it".into());
    }
    match server.software {
        Software::Ssh | Software::Gitolite => None,
        Software::Nginx if running::master(Software::Nginx).is_none() => Some("nginx is not running".into()),
        Software::Gitea if !is_safe_to_run(&server.program) => {
            Some(format!("{} is not a git that only root can change", server.program.display()))
        }
        _ if running::woken_worker(server).is_some() => None,
        Software::Nginx => Some("fcgiwrap is not running".into()),
        software => Some(format!("{} is not running", software.name())),
    }
}

/// Any account can make an `app.ini` that names any program, and any account to run it as. A bare `git` is looked up on the
/// service's own PATH.
fn is_safe_to_run(program: &Path) -> bool {
    program == Path::new("git")
        || program.is_absolute() && program.ends_with("git") && ensure_only_root_can_change(program).is_ok()
}

/// A request for the refs of `repo` by each way into `server`, which must have no [`hindrance`]. Each is a probe, so one
/// that reaches us never waits.
pub fn all(server: &Server, account: &Account, repo: &Path) -> Result<Vec<Request>> {
    if server.software.is_login() {
        return login_requests(server.software, account, &repo.to_string_lossy());
    }
    let pid = running::worker(server).context("it has stopped")?;
    let mut request = run_like(pid, account.uid, &server.program)?;
    if server.software == Software::Gitea {
        request
            .args(["upload-pack", "--stateless-rpc", "--advertise-refs"])
            .arg(repo)
            .env("GITEA_REPO_NAME", "probe");
    } else {
        request.envs([("REQUEST_METHOD", "GET"), ("GIT_HTTP_EXPORT_ALL", "1")]).env("GIT_PROJECT_ROOT", repo);
        if repo.exists() {
            request.envs([("PATH_INFO", "/info/refs"), ("QUERY_STRING", "service=git-upload-pack")]);
        } else {
            // Only dumb HTTP takes its ticket before the repository is looked for.
            request.env("PATH_INFO", "/HEAD");
        }
    }
    request.env(probe::VARIABLE, "1");
    Ok(vec![request.into()])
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
fn login_requests(software: Software, account: &Account, repo: &str) -> Result<Vec<Request>> {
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
    let login = |key_command: Option<String>, repo: &str| {
        let asked = format!("git-upload-pack '{repo}'");
        let bound = forced.clone().or(key_command);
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
        let mut commands: BTreeSet<Option<String>> = keys.iter().map(|key| key.command).collect();
        // In place of a key that cannot be tried, a plain one shows at least that the login leads to us.
        if commands.is_empty() || forced.is_some() || keys_not_tried(account).is_some() {
            commands.insert(None);
        }
        commands.retain(|command| {
            command.as_deref().is_none_or(|command| forced.is_none() && only_serves_git(command))
        });
        // The commands of ours differ only in the client's name.
        let is_ours = |command: &Option<String>| {
            command.as_ref().is_some_and(|command| command.contains("git-throttle"))
        };
        let (ours, others): (Vec<_>, Vec<_>) = commands.into_iter().partition(is_ours);
        let ours = ours.into_iter().take(1).map(|command| login(command, repo).into());
        let others = others
            .into_iter()
            .map(|key_command| Request { command: login(key_command.clone(), repo), key_command });
        return Ok(ours.chain(others).collect());
    }
    let commands = gitolite_commands(account, &keys)?;
    let joined = commands.iter().map(|words| shlex::try_join(words.iter().map(String::as_str)).ok());
    Ok(joined
        .flat_map(|command| ["gitolite-admin", "testing"].map(|repo| login(command.clone(), repo).into()))
        .collect())
}

/// The keys of an SSH account by which no request is made, in words. A key's command may do anything, so only one that is
/// known to do nothing but serve git is run.
pub fn keys_not_tried(account: &Account) -> Option<String> {
    let sshd = SshdConfig::read();
    if sshd
        .as_ref()
        .and_then(|sshd| sshd.value_for(account.name, "forcecommand"))
        .is_some_and(|command| command != "none")
    {
        return None;
    }
    let keys = Keys::of(account, sshd.as_ref());
    let unknown = keys.iter().filter_map(|key| key.command).find(|command| !only_serves_git(command));
    let from_a_program = || keys.come_from_a_program.then(|| "the keys that sshd gets from a program".into());
    unknown.map(|command| format!("the keys with the command `{command}`")).or_else(from_a_program)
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
