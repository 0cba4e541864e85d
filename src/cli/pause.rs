//! `pause` and `resume`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};

use super::common::{length, open_or_make_pool, warn_unless_enforcing};
use crate::pool::{Connection, Setup, admin};
use crate::text;

const LOOK_EVERY: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Arguments {
    /// Return only when all running work has finished
    #[arg(long)]
    wait: bool,
    /// End the pause after this long, such as 90s or 10m
    #[arg(long = "for", value_name = "DURATION", value_parser = length)]
    length: Option<Duration>,
}

pub fn pause(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    let mut connection = open_or_make_pool(setup)?;
    warn_unless_enforcing(setup, "a pause");
    admin::pause(&mut connection, arguments.length)?;
    let end = arguments
        .length
        .map_or("until `git-throttle resume`".into(), |time| format!("for {}", text::duration(time)));
    writeln!(out, "paused {} {end}", setup.state_dir.display())?;
    if arguments.wait {
        out.flush()?;
        while !admin::is_drained(&mut connection)?.context("the pause ended before the running work did")? {
            std::thread::sleep(LOOK_EVERY);
        }
        writeln!(out, "nothing is running")?;
    }
    Ok(())
}

pub fn resume(setup: &Setup, out: &mut impl Write) -> Result<()> {
    let was_paused =
        Connection::open_existing(setup)?.map(|mut connection| admin::resume(&mut connection)).transpose()?;
    let said = if was_paused == Some(true) { "resumed" } else { "there was no pause in" };
    Ok(writeln!(out, "{said} {}", setup.state_dir.display())?)
}
