//! Making a request as sshd would, and seeing it take a ticket.

use std::io::Write;
use std::process::Stdio;

use anyhow::{Context, Result};

use super::plan::Plan;
use crate::host::accounts::Accounts;
use crate::host::keys::Keys;
use crate::host::servers::Sort;
use crate::host::tools::run_as;
use crate::pool::Setup;
use crate::pool::snapshot::Observer;

/// Gitolite's first few keys are tried, for one that may read one of its own two repositories.
const MOST_KEYS: usize = 3;

/// Whether a request by the plan's way in is known to take a ticket. Where only the server itself can make one, that is
/// whether one has.
pub fn prove(plan: &Plan, setup: &Setup) -> Result<bool> {
    let ways: &[&str] = match plan.server.sort {
        Sort::Gitolite => &["gitolite"],
        Sort::Gitea => &["gitea"],
        _ => &["ssh", "force-command"],
    };
    let tickets = || {
        let seen = Observer::new(setup.clone(), false).snapshot()?.ways_in;
        anyhow::Ok(ways.iter().filter_map(|way| seen.get(way)).map(|way| way.admitted).sum::<u64>())
    };
    let accounts = Accounts::read();
    let account = accounts.named(&plan.account).context("the account has gone")?;
    let ask = |repo: &str| format!("git-upload-pack '{repo}'");
    let requests: Vec<(String, String)> = match plan.server.sort {
        Sort::Gitolite => {
            let commands = Keys::of(&account, None)
                .commands()
                .take(MOST_KEYS)
                .map(|words| words.join(" "))
                .collect::<Vec<_>>();
            commands
                .iter()
                .flat_map(|command| ["testing", "gitolite-admin"].map(|repo| (command.clone(), ask(repo))))
                .collect()
        }
        // A ticket is taken before git looks for the repository.
        Sort::Ssh if account.shell.starts_with(&plan.shims) => vec![(ask("/nonexistent"), String::new())],
        _ => return Ok(!plan.is_delayed && tickets()? > 0),
    };
    let before = tickets()?;
    for (command, original) in requests {
        let mut request = run_as(account.name, "timeout");
        request.arg("10").arg(account.shell).args(["-c", &command]);
        request
            .env("SSH_CONNECTION", "127.0.0.1 1 127.0.0.1 22")
            .envs((!original.is_empty()).then_some(("SSH_ORIGINAL_COMMAND", original)));
        let mut child = request.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let _ = child.stdin.take().map(|mut input| input.write_all(b"0000"));
        child.wait()?;
        if tickets()? > before {
            return Ok(true);
        }
    }
    Ok(false)
}
