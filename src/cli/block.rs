//! `block` and `unblock`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::common::{length, open_or_make_pool, warn, warn_unless_enforcing};
use super::target;
use crate::control::blocking::{self, Blocked};
use crate::setup::Setup;
use crate::text::printable;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct BlockArguments {
    #[command(flatten)]
    target: target::Arguments,
    /// Lift the block after this long, such as 90s or 2h
    #[arg(long = "for", value_name = "DURATION", value_parser = length)]
    length: Option<Duration>,
    /// Why, for status and the log; the client is not told
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    reason: String,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct UnblockArguments {
    #[command(flatten)]
    target: target::Arguments,
    /// Lift every block
    #[arg(long, group = "target")]
    all: bool,
}

pub fn block(arguments: &BlockArguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let target = arguments.target.target().context("name a client, a repository, a user agent or a class")?;
    let mut connection = open_or_make_pool(setup)?;
    let reason = printable(arguments.reason.as_bytes());
    let Blocked { running, is_kept } = blocking::block(&mut connection, target, arguments.length, &reason)?;
    writeln!(out, "blocked {target} {}", blocking::describe_end(arguments.length))?;
    if running > 0 {
        writeln!(out, "{running} of its operations are still running; `git-throttle cancel` ends them")?;
    }
    if let Some(doubt) = blocking::doubt(&connection, target) {
        warn(doubt);
    }
    warn_unless_enforcing(setup, "a block");
    is_kept.context("the block holds for now, but a reboot would end it")
}

pub fn unblock(arguments: &UnblockArguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let target = arguments.target.target();
    let lifted = blocking::unblock(setup, target)?;
    ensure!(lifted > 0 || arguments.all, "there is no such block; `git-throttle status` lists them");
    let what = target.map_or_else(|| format!("all {lifted}"), |target| target.to_string());
    Ok(writeln!(out, "unblocked {what}")?)
}
