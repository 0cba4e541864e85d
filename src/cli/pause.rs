//! `pause` and `resume`.

use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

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

fn length(text: &str) -> Result<Duration, String> {
    crate::config::value::time(text).map_err(|invalid| format!("{}; {}", invalid.cause, invalid.suggestion))
}

pub fn pause(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<()> {
    // A pause must hold back even the first request, so this command does make the state folder.
    let is_new = setup.state_dir.symlink_metadata().is_err();
    let is_root = nix::unistd::geteuid().is_root();
    ensure!(
        !(is_new && is_root && setup.is_private_by_default()),
        "git has not used root's pool; run this as the account that serves git or, if that is root, pass --state-dir {}",
        setup.state_dir.display()
    );
    let mut connection = Connection::open(setup)?;
    if is_new && is_root && !setup.is_private() {
        super::common::warn(format_args!(
            "made {}, which shuts out all but root; if git runs as another account, remove it and pause as that one",
            setup.state_dir.display()
        ));
    }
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
