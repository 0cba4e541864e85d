//! Checks of sshd, which can fail, drop or widen a request before we see it.

use super::findings::Findings;
use crate::control::snapshot::Snapshot;
use crate::git::executable::{Program, inspect};
use crate::host::accounts::Accounts;
use crate::host::keys::Keys;
use crate::host::sshd::{ENOUGH_STARTUPS, SshdConfig, SshdSettings};

pub fn accounts(findings: &mut Findings) {
    let sshd = SshdConfig::read();
    for account in Accounts::read().iter() {
        let keys = Keys::of(&account, sshd.as_ref());
        let is_forced = sshd.as_ref().is_some_and(|sshd| sshd.forces_us_on(account.name));
        let has_gits_shell =
            account.shell.ends_with("git-shell") && inspect(account.shell) != Some(Program::Shim);
        if has_gits_shell && (is_forced || keys.lead_to_us()) {
            let text = format!(
                "{}'s shell is git's own, and that git-shell refuses `git-throttle shell`",
                account.name
            );
            findings.problem(text, "use the shim folder's git-shell instead, as in shims/git-shell.sh");
        }
        let overrides = is_forced && keys.have_other_commands()
            || (is_forced || keys.lead_to_us()) && keys.authoriser().is_some();
        if overrides {
            let text = format!(
                "`git-throttle shell` overrides the commands in {}'s keys, so it refuses every request",
                account.name
            );
            findings.problem(text, "remove the ForceCommand, and use the snippet for your hosting software");
        }
    }
}

pub fn startups(findings: &mut Findings, snapshot: &Snapshot, has_logins: bool) {
    let seen = |way: &str| snapshot.ways_in.contains_key(way);
    let surely_ssh = has_logins || ["ssh", "force-command", "gitolite"].into_iter().any(seen);
    if !surely_ssh && !seen("gitea") {
        return;
    }
    let fix = "run `git-throttle enable` for that server, or apply shims/sshd-startups.conf";
    match SshdSettings::ask("root").ok().and_then(|settings| settings.max_startups()) {
        Some(count) if count < ENOUGH_STARTUPS => {
            let text =
                format!("MaxStartups is {count}, so sshd drops clients of a storm before they can queue");
            if SshdConfig::read().is_some_and(|sshd| sshd.sets_max_startups()) {
                findings.note(
                    text,
                    "if that limit of yours can go, use the line in shims/sshd-startups.conf in its place",
                );
            } else if surely_ssh {
                findings.problem(text, fix);
            } else {
                findings.note(text, &format!("if Gitea uses this sshd, {fix}"));
            }
        }
        None if surely_ssh => {
            findings.note("sshd cannot be asked, so MaxStartups is unchecked".into(), "run doctor as root")
        }
        _ => {}
    }
}
