//! Starting a request as a server would now. We have no client's key or password.

use std::ffi::OsStr;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use crate::host::accounts::Account;
use crate::host::keys::Keys;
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
pub fn all(server: &Server, account: &Account, repo: &Path) -> Result<Vec<Command>> {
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
    Ok(vec![request])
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
fn login_requests(software: Software, account: &Account, repo: &str) -> Result<Vec<Command>> {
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
        let ours = keys.our_command().map(|words| login(Some(&words), repo));
        return Ok(ours.into_iter().chain([login(None, repo)]).collect());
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
