//! `doctor`: whether this server is really protected.

mod findings;
mod installation;
mod operation;
mod servers;
mod ssh;
mod state;

use std::io::Write;

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use serde_json::json;
use strum::VariantNames;

use super::common::{FAILED, print_json};
use super::view::wrap;
use crate::control::snapshot::Observer;
use crate::host::accounts::Accounts;
use crate::host::running;
use crate::host::servers::Software;
use crate::policy::operation::Way;
use crate::setup::Setup;
use findings::{Findings, Severity};

#[derive(clap::Args)]
pub struct Arguments {
    /// Also check as this account, besides those that are found serving git (needs root)
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    account: Vec<String>,
    /// Fail unless this way in takes tickets
    #[arg(long, value_name = "WAY", value_delimiter = ',', value_parser = PossibleValuesParser::new(Way::VARIANTS))]
    expect: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<u8> {
    let mut findings = Findings::default();
    let git = super::common::real_git(setup);
    installation::git(findings.about("git"), git.as_ref());
    installation::linking(findings.about("binary"));
    installation::path(findings.about("path"), git.as_ref());
    installation::config(findings.about("config"), setup);
    state::folder(findings.about("state"), setup);
    operation::signals(findings.about("signals"), setup);
    let snapshot = Observer::new(setup.clone(), false).snapshot();
    // The servers here do not use a pool that only this command was told of.
    let mut tried = Vec::new();
    if setup.places.state_dir.is_none() {
        tried = servers::try_all(findings.about("servers"), setup);
        servers::unthrottled_processes(findings.about("servers"));
        servers::priorities(findings.about("priority"), &tried);
    }
    let found = || tried.iter().map(|tried| &tried.server);
    // Root is left out: this run is already root's check, and a second run as root would start a third.
    let known = Accounts::read();
    let is_ordinary = |name: &str| known.named(name).is_some_and(|account| account.uid != 0);
    let serving = found().filter(|server| {
        server.leads_to_us && is_ordinary(&server.account) && nix::unistd::geteuid().is_root()
    });
    let mut accounts: Vec<(&str, Option<u32>)> =
        serving.map(|server| (server.account.as_str(), running::worker(server))).collect();
    accounts.extend(arguments.account.iter().map(|account| (account.as_str(), None)));
    accounts.sort_unstable();
    accounts.dedup();
    for (account, service) in accounts {
        state::as_account(findings.about("account"), setup, account, service);
    }
    operation::nginx(findings.about("nginx"));
    ssh::accounts(findings.about("sshd"));
    if let Ok(snapshot) = snapshot {
        servers::ways_in(findings.about("ways in"), &snapshot, &tried, &arguments.expect);
        operation::pool(findings.about("pool"), &snapshot);
        let has_logins = found().any(|server| server.software.is_login() && server.leads_to_us);
        ssh::startups(findings.about("sshd"), &snapshot, has_logins);
        let has_nginx = found().any(|server| server.software == Software::Nginx && server.leads_to_us);
        operation::cgi_workers(findings.about("workers"), &snapshot, setup, has_nginx);
    }

    let problems = findings.all.iter().filter(|diagnosis| diagnosis.level == Severity::Problem).count();
    if arguments.json {
        let state_dir = setup.state_dir.to_string_lossy();
        let config = setup.config.path().map(|path| path.to_string_lossy());
        let report = json!({ "version": 1, "ok": problems == 0, "state_dir": state_dir, "config": config, "findings": findings.all });
        print_json(&report, out)?;
    } else {
        print_text(&findings, problems, out)?;
    }
    Ok(if problems == 0 { 0 } else { FAILED })
}

fn print_text(findings: &Findings, problems: usize, out: &mut impl Write) -> Result<()> {
    const INDENT: &str = "                  ";
    for diagnosis in &findings.all {
        let severity = match diagnosis.level {
            Severity::Ok => "ok",
            Severity::Note => "note",
            Severity::Problem => "PROBLEM",
        };
        writeln!(out, "{severity:<8} {:<8} {}", diagnosis.topic, wrap(&diagnosis.text, INDENT).trim_start())?;
        if let Some(fix) = &diagnosis.fix {
            writeln!(out, "{}", wrap(&format!("fix: {fix}"), INDENT))?;
        }
    }
    Ok(match problems {
        0 if findings.has_unknowns => {
            writeln!(
                out,
                "\nNo problem was found, but not every way in is known to be throttled: see the notes."
            )
        }
        0 => writeln!(out, "\nAll is well. Only the ways in listed above are known to be throttled."),
        1 => writeln!(out, "\n1 problem."),
        count => writeln!(out, "\n{count} problems."),
    }?)
}
