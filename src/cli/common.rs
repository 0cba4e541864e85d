//! What several commands need: exit statuses, output, and arguments.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::config::Mode;
use crate::git::executable::RealGit;
use crate::policy::pool::Pool;
use crate::pool::Connection;
use crate::setup::Setup;

pub const FAILED: u8 = 1;
/// Bad usage, a faulty config file, or bad input.
pub const FAULTY: u8 = 2;

pub fn pool_name() -> impl TypedValueParser<Value = Pool> {
    PossibleValuesParser::new([Pool::Hosting, Pool::Refs, Pool::PackObjects].map(Pool::name))
        .try_map(|name| name.parse())
}

pub fn warn(message: impl std::fmt::Display) {
    let _ =
        writeln!(io::stderr(), "git-throttle: {}", crate::text::printable(message.to_string().as_bytes()));
}

pub fn print_json(value: &impl serde::Serialize, out: &mut impl Write) -> Result<()> {
    Ok(writeln!(out, "{}", serde_json::to_string_pretty(value)?)?)
}

/// A flag that is raised when the user or the system asks us to stop, for commands that must clean up.
pub fn stop_flag() -> io::Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT] {
        signal_hook::flag::register(signal, Arc::clone(&stop))?;
    }
    Ok(stop)
}

pub fn real_git(setup: &Setup) -> Option<RealGit> {
    RealGit::trusted(RealGit::find(setup.places.git.as_deref(), setup.config.general.git.as_deref()))
}

pub fn length(text: &str) -> Result<Duration, String> {
    crate::config::value::time(text).map_err(|invalid| format!("{}; {}", invalid.cause, invalid.suggestion))
}

/// A pause or a block must hold back even the first request, so those commands do make the state folder.
pub fn open_or_make_pool(setup: &Setup) -> Result<Connection> {
    let is_new = setup.state_dir.symlink_metadata().is_err();
    let is_root = nix::unistd::geteuid().is_root();
    ensure!(
        !(is_new && is_root && setup.is_private_by_default()),
        "git has not used root's pool; run this as the account that serves git or, if that is root, pass --state-dir {}",
        setup.state_dir.display()
    );
    let connection = Connection::open(setup)?;
    if is_new && is_root && !setup.is_private() {
        warn(format_args!(
            "made {}, which shuts out all but root; if git runs as another account, remove it and run this as that one",
            setup.state_dir.display()
        ));
    }
    Ok(connection)
}

pub fn warn_unless_enforcing(setup: &Setup, what: &str) {
    let mode = setup.config.general.mode;
    if mode != Mode::Enforce {
        warn(format_args!("{what} holds nothing back while mode is \"{}\"", <&str>::from(mode)));
    }
}

pub fn ask(question: &str, out: &mut impl Write) -> Result<bool> {
    Ok(ask_for(&format!("{question} [y/N]"), out)?.starts_with(['y', 'Y']))
}

pub fn ask_for(question: &str, out: &mut impl Write) -> Result<String> {
    write!(out, "{question} ")?;
    out.flush()?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(answer.trim().into())
}
