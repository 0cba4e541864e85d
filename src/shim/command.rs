//! Commands that take a ticket though they are no service: those of `run`, and of `throttle_commands`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::exit::{BUSY, become_or_fail};
use super::identity;
use crate::config::{Config, Places};
use crate::git::invocation::skip_global_options;
use crate::git::repository;
use crate::log::say;
use crate::policy::operation::{Kind, Operation, Stage, Way};
use crate::policy::pool::Pool;
use crate::pool::{Admission, NoPeer, Setup, Verdict};
use crate::sys::process::Launch;

/// Runs any command under a ticket of `pool`. Returns only with an exit status.
pub fn run(command: Vec<OsString>, pool: Pool, places: Places) -> u8 {
    let launch = Launch::of(command);
    let Some(setup) = Setup::for_shim(places) else { return become_or_fail(&launch) };
    let operation = identity::operation(&setup, Kind::Command, "run", Way::Run, None, PathBuf::new());
    under_ticket(&launch, &setup, Operation { named_pool: Some(pool), ..operation })
}

/// Runs the git command `name`, under a ticket if the config lists it.
pub fn run_git(launch: &Launch, name: &[u8], places: Places) -> u8 {
    let name = str::from_utf8(name)
        .ok()
        .filter(|name| Config::mentions(&places.config, &["throttle_commands", name]));
    let setup = name.and_then(|_| Setup::for_shim(places));
    let listed = name
        .zip(setup.as_ref())
        .filter(|(name, setup)| setup.config.general.throttle_commands.iter().any(|listed| listed == name));
    let Some((name, setup)) = listed else { return become_or_fail(launch) };
    let mut operation =
        identity::operation(setup, Kind::Archive, name, Way::Run, None, repository_of(&launch.argv));
    operation.form = name.into();
    under_ticket(launch, setup, operation)
}

fn repository_of(argv: &[OsString]) -> PathBuf {
    let (end, directory) = skip_global_options(argv);
    let mut options = argv.iter().take(end).map(|word| word.as_bytes());
    let mut named = std::env::var_os("GIT_DIR").unwrap_or_default();
    while let Some(option) = options.next() {
        let folder = if option == b"--git-dir" { options.next() } else { option.strip_prefix(b"--git-dir=") };
        named = folder.map_or(named, |folder| OsStr::from_bytes(folder).to_owned());
    }
    repository::find(&std::env::current_dir().unwrap_or_default().join(directory), &named)
}

fn under_ticket(launch: &Launch, setup: &Setup, operation: Operation) -> u8 {
    match Admission::new(setup, operation).enter(Stage::Connect, &mut NoPeer) {
        Verdict::Go => return become_or_fail(launch),
        Verdict::Refuse(reason) => say(reason),
        Verdict::Left => {}
    }
    BUSY
}
