//! `cancel`: ending work that runs or waits.

use std::io::Write;

use anyhow::{Result, ensure};

use super::target;
use crate::control::cancel::cancel;
use crate::policy::operation::OperationId;
use crate::pool::Connection;
use crate::pool::ending::Fate;
use crate::setup::Setup;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct Arguments {
    /// An operation's id, as status shows it
    #[arg(group = "target", value_parser = id)]
    id: Option<OperationId>,
    #[command(flatten)]
    target: target::Arguments,
}

fn id(text: &str) -> Result<OperationId, &'static str> {
    text.parse().map_err(|_| "expected an id from `git-throttle status`; or use --client or --repo")
}

pub fn run(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let target = arguments.target.target();
    let cancelled = match Connection::open_existing(setup)? {
        Some(mut connection) => cancel(&mut connection, |id, requester| {
            arguments.id == Some(id) || target.is_some_and(|target| target.covers(requester))
        })?,
        None => Vec::new(),
    };
    ensure!(!cancelled.is_empty(), "nothing that runs or waits matches; see `git-throttle status`");
    for work in &cancelled {
        writeln!(out, "{work}")?;
    }
    ensure!(
        cancelled.iter().all(|work| work.fate != Fate::OutOfReach),
        "some work is another account's or another container's, or has closed its ticket's descriptor; run this as \
         root, where its processes can be seen, or end the process that `git-throttle status --json` names"
    );
    Ok(())
}
