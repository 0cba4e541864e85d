//! `forget`: erasing a person or a repository from all that git-throttle has stored.

use std::io::Write;

use anyhow::{Context, Result, ensure};

use super::{cache, target};
use crate::cache::Selection;
use crate::control::forgetting::{Forgotten, forget};
use crate::host::tools::{output_of, run_as};
use crate::orders::blocks::{Target, TargetKind};
use crate::setup::{Setup, private_pools};
use crate::text::{printable, quoted};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Arguments {
    /// A client's name, a glob such as 'ci-*', an address, or a range such as 10.20.0.0/16
    #[arg(long, value_parser = target::client)]
    client: Option<String>,
    /// A repository's path, the end of one, or a glob
    #[arg(long, value_parser = target::repo)]
    repo: Option<String>,
}

pub fn run(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    setup.ensure_has_paths()?;
    let client = arguments.client.as_deref().map(|pattern| Target { kind: TargetKind::Client, pattern });
    let repo = arguments.repo.as_deref().map(|pattern| Target { kind: TargetKind::Repo, pattern });
    let target = client.or(repo).context("give --client or --repo")?;
    let mut failures = forget_in_other_pools(target, setup, out)?;
    let Forgotten { records, log_lines, running, blocks, namesakes, failures: own_failures } =
        forget(setup, target);
    failures.extend(own_failures);
    setup.log().command("forget", if client.is_some() { "erased a client" } else { "erased a repository" });
    writeln!(out, "erased {records} records of the history and {log_lines} lines of the log")?;
    if let Some(Target { pattern, .. }) = repo {
        let cleared = cache::clear_all(setup, &Selection::Matching(pattern));
        writeln!(out, "removed from the cache: {}", cache::describe(cleared.removed))?;
        failures.extend(cleared.left);
    }
    for pattern in blocks {
        writeln!(out, "kept: the block of {pattern}, which `git-throttle unblock` lifts")?;
    }
    writeln!(out, "not erased: syslog and the journal, the log's lines about faults and your own commands,")?;
    writeln!(out, "  config files, your servers' own logs, and backups")?;
    if running > 0 {
        failures.push(format!("{running} operations that have not ended: run this again when they have"));
    }
    for (pattern, lines) in namesakes {
        let command = format!("git-throttle forget --repo {}", quoted(&pattern));
        failures.push(format!("the repository's path in {lines} other records: `{command}` erases those"));
    }
    out.flush()?;
    ensure!(failures.is_empty(), "the name may still be in {}", failures.join("; and in "));
    Ok(())
}

/// Runs `forget` as each other account that has a pool, since only an account itself may use its pool, and it may have a
/// config file of its own. Returns each place that may still have the name, and why.
fn forget_in_other_pools(target: Target, setup: &Setup, out: &mut impl Write) -> Result<Vec<String>> {
    let mut failures = Vec::new();
    let is_about_the_host = setup.places.are_the_hosts();
    for (account, pool) in private_pools() {
        if !is_about_the_host || pool == setup.state_dir {
            continue;
        }
        if !nix::unistd::geteuid().is_root() {
            failures.push(format!("{}, which is {account}'s: run this as root", pool.display()));
            continue;
        }
        let mut command = run_as(&account, std::env::current_exe()?);
        command.arg("--state-dir").arg(&pool).arg("forget").arg(format!(
            "--{}={}",
            <&str>::from(target.kind),
            target.pattern
        ));
        match output_of(&mut command) {
            Ok(said) => {
                for line in said.lines().take_while(|line| !line.starts_with("not erased")) {
                    writeln!(out, "as {account}: {}", printable(line.as_bytes()))?;
                }
            }
            Err(error) => failures.push(format!("{}: {error:#}", pool.display())),
        }
    }
    Ok(failures)
}
