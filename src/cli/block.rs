//! `block` and `unblock`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::common::{length, open_or_make_pool, warn_unless_enforcing};
use super::target;
use crate::control::blocking::{self, Blocked};
use crate::pool::Setup;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct Block {
    #[command(flatten)]
    target: target::Arguments,
    /// Lift the block after this long, such as 90s or 2h
    #[arg(long = "for", value_name = "DURATION", value_parser = length)]
    length: Option<Duration>,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct Unblock {
    #[command(flatten)]
    target: target::Arguments,
    /// Lift every block
    #[arg(long, group = "target")]
    all: bool,
}

pub fn block(arguments: &Block, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let target = arguments.target.target().context("name a client or a repository")?;
    let Blocked { running, is_kept } =
        blocking::block(&mut open_or_make_pool(setup)?, target, arguments.length)?;
    writeln!(out, "blocked {target} {}", blocking::describe_end(arguments.length))?;
    if running > 0 {
        writeln!(out, "{running} of its operations are still running; `git-throttle cancel` ends them")?;
    }
    warn_unless_enforcing(setup, "a block");
    is_kept.context("the block holds for now, but a reboot would end it")
}

pub fn unblock(arguments: &Unblock, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let target = arguments.target.target();
    let lifted = blocking::unblock(setup, target)?;
    ensure!(lifted > 0 || arguments.all, "there is no such block; `git-throttle status` lists them");
    Ok(writeln!(
        out,
        "unblocked {}",
        target.map_or_else(|| format!("all {lifted}"), |target| target.to_string())
    )?)
}
