//! What several commands need: exit statuses, output, and arguments.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::git::executable::RealGit;
use crate::policy::pool::Pool;
use crate::pool::Setup;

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
    RealGit::find(setup.places.git.as_deref(), setup.config.general.git.as_deref())
}
