//! The changes for a server that is reached through sshd.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::changes::{Changes, add, add_at_top};
use super::request::login_path;
use super::step::Step;
use crate::git::executable::EXEC_PATH;
use crate::host::accounts::Account;
use crate::host::keys::Keys;
use crate::host::procfs::slurp;
use crate::host::servers::config_text;
use crate::host::sshd::{ENOUGH_STARTUPS, SshdConfig, SshdSettings};
use crate::host::systemd::{self, Unit};

const STARTUPS: &str = "MaxStartups 500:30:1000";

/// Lets a storm of logins reach the queue, and lets priorities count between them. A limit that the operator has set stays.
pub fn prepare_sshd(changes: &mut Changes, account: &Account) -> Result<()> {
    let is_enough = |settings: SshdSettings| settings.max_startups() >= Some(ENOUGH_STARTUPS);
    let has_enough = is_enough(SshdSettings::ask(account.name)?);
    if !has_enough && SshdConfig::read().is_some_and(|sshd| sshd.sets_max_startups()) {
        changes.kept.push(format!(
            "your MaxStartups. With it sshd drops clients of a storm before they can queue, so consider `{STARTUPS}`"
        ));
    } else if !has_enough {
        // Up to OpenSSH 10.0 the last value wins, and after that the first.
        let mut draft = tempfile::NamedTempFile::new()?;
        write!(draft, "{STARTUPS}\n{}", config_text(SshdConfig::main_file())?)?;
        if is_enough(SshdSettings::ask_of(draft.path(), account.name)?) {
            changes.share(add_at_top(SshdConfig::file_to_edit(), '#', STARTUPS));
        } else {
            changes.share(add(SshdConfig::file_to_edit(), '#', &format!("Match all\n{STARTUPS}")));
        }
    }
    if systemd::keeps_logins_apart(account.uid) {
        match systemd::cpu_limit_on_logins(account.uid) {
            Some(limit) => changes
                .kept
                .push(format!("the {limit}. Beside it, CPU priorities do not work between logins")),
            None => {
                changes.share(add(
                    Unit::of_logins(account.uid).drop_in(),
                    '#',
                    "[Slice]\nDisableControllers=cpu",
                ));
                let restart = systemd::restart_for_one_cgroup(account.uid);
                changes
                    .advice
                    .extend(restart.map(|task| format!("for CPU priorities to work between logins, {task}")));
            }
        }
    }
    Ok(())
}

/// No ForceCommand is ever set, since that would override each key's own command.
pub fn ssh(changes: &mut Changes, account: &Account, keys: &Keys) -> Result<()> {
    let name = account.name;
    // Our `shell` on one key does nothing for the others.
    let is_led = SshdConfig::read().is_some_and(|sshd| sshd.leads_to_us(name))
        || account.shell.to_string_lossy().contains("git-throttle")
        || keys.all_lead_to_us();
    if !is_led {
        lead_logins(changes, account, keys)?;
    }
    // With this sshd says which key a client has used.
    if SshdSettings::ask(name)?.values("ExposeAuthInfo") != ["yes"] {
        changes.push(add(
            SshdConfig::file_to_edit(),
            '#',
            &format!("Match User {name}\n    ExposeAuthInfo yes"),
        ));
    }
    Ok(())
}

fn lead_logins(changes: &mut Changes, account: &Account, keys: &Keys) -> Result<()> {
    let name = account.name;
    if let Some(authoriser) = keys.authoriser() {
        bail!("{name}'s keys are authorised by {0}; run `git-throttle enable {0}`", <&str>::from(authoriser));
    }
    ensure!(
        !account.shell.ends_with("nologin") && !account.shell.ends_with("false"),
        "{name} cannot log in, so it serves no git over SSH"
    );
    if account.shell.ends_with("git-shell") {
        let to = changes.shims.join("git-shell");
        if slurp("/etc/shells")
            .is_some_and(|shells| shells.lines().any(|shell| Path::new(shell) == account.shell))
        {
            changes.push(add("/etc/shells", '#', &to.to_string_lossy()));
        }
        changes.push(Step::Shell { account: name.into(), from: account.shell.into(), to });
        return Ok(());
    }
    // Our SetEnv takes the place of any that applies now.
    let (paths, others): (Vec<String>, Vec<String>) = SshdSettings::ask(name)?
        .values("SetEnv")
        .into_iter()
        .partition(|setting| setting.starts_with("PATH="));
    let path = paths.first().map_or_else(login_path, |setting| setting["PATH=".len()..].into());
    let shims = changes.shims.display();
    let mut settings = [vec![format!("PATH={shims}:{path}")], others].concat();
    // A key's command may run git's own `git-shell`, which puts this folder first on PATH.
    if !settings.iter().any(|setting| setting.starts_with(&format!("{EXEC_PATH}="))) {
        settings.push(format!("{EXEC_PATH}={shims}"));
    }
    let quoted: Vec<String> = settings
        .iter()
        .map(|setting| format!("\"{}\"", setting.replace('\\', "\\\\").replace('"', "\\\"")))
        .collect();
    changes.push(add(
        SshdConfig::file_to_edit(),
        '#',
        &format!("Match User {name}\n    SetEnv {}", quoted.join(" ")),
    ));
    Ok(())
}

/// Fails if the steps have set a PATH for the account, and sshd applies another.
pub fn check_path(changes: &Changes) -> Result<()> {
    let name = &changes.server.account;
    let wanted = format!("PATH={}:", changes.shims.display());
    let sets_path = |step: &Step| matches!(step, Step::Add { lines, .. } if lines.contains(&wanted));
    let has_set_path = changes.steps.iter().any(|(step, _)| sets_path(step));
    ensure!(
        !has_set_path
            || SshdSettings::ask(name)?.values("SetEnv").iter().any(|setting| setting.starts_with(&wanted)),
        "an earlier Match block sets {name}'s environment; put {} first in its PATH",
        changes.shims.display()
    );
    Ok(())
}

/// Our line goes at the end of the rc file, so that it comes after any PATH of the operator's own.
pub fn gitolite(changes: &mut Changes) {
    if !changes.server.leads_to_us {
        let line = format!("$ENV{{PATH}} = \"{}:$ENV{{PATH}}\";", changes.shims.display());
        changes.push(add(&changes.server.file, '#', &line));
    }
}
