//! Checks of sshd, which can fail, drop or widen a request before we see it.

use super::findings::Findings;
use crate::git::executable::{Program, inspect};
use crate::host::accounts::Accounts;
use crate::host::keys::Keys;
use crate::host::servers;
use crate::host::sshd::{ENOUGH_STARTUPS, SshdConfig};
use crate::pool::snapshot::Snapshot;

/// Those that nobody has pointed at the shims.
pub fn unprotected(findings: &mut Findings) {
    for server in servers::find().into_iter().filter(|server| !server.leads_to_us) {
        let name: &str = server.sort.into();
        findings.note(
            format!("{name} may serve git past the shims: see {}", server.file.display()),
            &format!("git-throttle enable {name}"),
        );
    }
}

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

pub fn startups(findings: &mut Findings, snapshot: &Snapshot) {
    let seen = |way: &str| snapshot.ways_in.contains_key(way);
    let surely_ssh = ["ssh", "force-command", "gitolite"].into_iter().any(seen);
    let fix = "apply shims/sshd-startups.conf, and remove any earlier MaxStartups line";
    match SshdConfig::read().map(|sshd| sshd.max_startups()) {
        Some(count) if count < ENOUGH_STARTUPS => {
            let text =
                format!("MaxStartups is {count}, so sshd drops clients of a storm before they can queue");
            if surely_ssh {
                findings.problem(text, fix);
            } else if seen("gitea") {
                findings.note(text, &format!("if Gitea uses this sshd, {fix}"));
            }
        }
        None if surely_ssh => {
            findings.note("sshd's config cannot be read, so MaxStartups is unchecked".into(), fix)
        }
        _ => {}
    }
}
