//! Checks of the state folder, as this account and as others see it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, absolute};

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::findings::{Diagnosis, Findings, Severity};
use super::installation::can_write;
use crate::host::accounts::Accounts;
use crate::host::tools::{run_as, run_like, streams_of};
use crate::pool::Connection;
use crate::setup::Setup;

const SHARE: &str = "give all accounts one pool with `install.sh --shared GROUP`, and add each to GROUP";

pub fn folder(findings: &mut Findings, setup: &Setup) {
    let path = &setup.state_dir;
    if setup.ensure_reaches_git().is_err() {
        for (account, other) in setup.other_pools() {
            let text = format!("{} is {account}'s pool, which root's commands do not reach", other.display());
            findings.problem(text, &format!("sudo -u {account} git-throttle doctor; or {SHARE}"));
        }
        return;
    }
    let fix = "remove what is there, or set state_dir; for a shared folder, add this account to its group";
    let checked = Connection::open_existing(setup)
        .and_then(|found| found.map(|mut connection| connection.check()).transpose());
    match checked {
        Err(error) => findings.problem(format!("the pool is unusable: {error:#}"), fix),
        Ok(None) if !can_write(&absolute(path).unwrap_or_default()) => {
            findings.problem(format!("{} is missing, and this account cannot make it", path.display()), fix);
        }
        Ok(None) => findings.ok(format!("{} will be made by the first request", path.display())),
        Ok(Some(())) if path.metadata().is_ok_and(|status| status.mode() & 0o2020 == 0o020) => {
            let text = format!("{} is shared with a group, but its files will not be", path.display());
            findings.problem(text, &format!("chmod g+s {}", path.display()));
        }
        Ok(Some(())) => findings.ok(format!("{} is usable", path.display())),
    }
    if setup.is_private() && logout_clears_shared_memory() {
        let text = format!(
            "unless RemoveIPC=no, logind deletes {} at this account's last logout, which resets the counters and budgets",
            path.display()
        );
        findings
            .note(text, "run `loginctl enable-linger` for this account, or use `install.sh --shared GROUP`");
    }
    for (account, other) in setup.other_pools() {
        findings.note(format!("{account} has had a pool of its own in {}", other.display()), SHARE);
    }
}

/// systemd-logind spares system accounts, and those that linger.
fn logout_clears_shared_memory() -> bool {
    const FIRST_ORDINARY_UID: u32 = 1000;
    let uid = nix::unistd::geteuid().as_raw();
    uid >= FIRST_ORDINARY_UID
        && Path::new("/run/systemd/seats").exists()
        && !Path::new("/var/lib/systemd/linger").join(Accounts::read().name(uid)).exists()
}

#[derive(Deserialize)]
struct AccountsReport {
    state_dir: String,
    config: Option<String>,
    findings: Vec<Diagnosis>,
}

/// Runs `doctor` as `account`, with only the places that we were given. With a `service` of that account, `doctor` gets the
/// groups and the sandbox of that process.
fn ask(setup: &Setup, account: &str, service: Option<u32>) -> Result<AccountsReport> {
    ensure!(nix::unistd::geteuid().is_root(), "only root can act as another account");
    let uid = Accounts::read().named(account).map(|account| account.uid);
    let mut command = match service.zip(uid) {
        Some((pid, uid)) => run_like(pid, uid, std::env::current_exe()?)?,
        None => run_as(account, std::env::current_exe()?),
    };
    let [stdout, stderr] = streams_of(command.args(setup.places.flags()?).args(["doctor", "--json"]))?;
    ensure!(!stdout.is_empty(), "{}", stderr.trim());
    Ok(serde_json::from_str(&stdout)?)
}

pub fn as_account(findings: &mut Findings, setup: &Setup, account: &str, service: Option<u32>) {
    let report = match ask(setup, account, service) {
        Ok(report) => report,
        Err(error) => {
            let fix = format!("run `sudo -u {account} git-throttle doctor`");
            return findings.problem(format!("cannot check as {account}: {error:#}"), &fix);
        }
    };
    let before = findings.all.len();
    for diagnosis in report.findings {
        if diagnosis.level == Severity::Problem
            && ["git", "config", "state", "signals"].contains(&diagnosis.topic.as_str())
        {
            findings.add(
                Severity::Problem,
                format!("as {account}: {}", diagnosis.text),
                diagnosis.fix.as_deref(),
            );
        }
    }
    let ours = |path: &Path| absolute(path).unwrap_or_default().to_string_lossy().into_owned();
    if report.state_dir != ours(&setup.state_dir) {
        findings.problem(format!("{account} uses another pool, in {}", report.state_dir), SHARE);
    }
    if report.config != setup.config.path().map(ours) {
        let text = format!(
            "{account} reads another config file: {}, in place of {}",
            report.config.as_deref().unwrap_or("none"),
            setup.config.path().map_or("none".into(), ours)
        );
        findings.problem(text, "keep one file, /etc/git-throttle/config.toml, readable by all");
    }
    if findings.all.len() == before {
        let who = service.map_or(account.into(), |pid| format!("the service of {account} (pid {pid})"));
        findings.ok(format!("{who} uses the same pool and config"));
    }
}
