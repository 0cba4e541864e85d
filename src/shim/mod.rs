//! Standing in for git: classify a request, take a ticket, and become the real thing.

mod cached;
pub mod classify;
mod client;
pub mod folder;
mod gate;
mod gc;
mod guard;
pub mod hook;
pub mod hook_config;
mod http;
mod identity;
pub mod packets;
mod pass_through;
pub mod real_git;
mod serve;
mod spool;
pub mod ssh;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

pub use identity::repository;
pub use serve::{Origin, run_command, serve};

use crate::config::Places;
use crate::log::say;
use crate::sys::process::Launch;
use crate::text::printable;
use classify::Invocation;

/// Refused for load: EX_TEMPFAIL.
pub const BUSY: u8 = 75;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// As a first argument, makes a copy with a shim's name act as `git-throttle`.
pub const AS_COMMAND: &str = "--as-git-throttle";

/// Does a shim's work, if that is what the name in `argv[0]` asks for. Returns only with an exit status.
pub fn by_name(argv: &[OsString]) -> Option<u8> {
    let name = classify::program_name(argv.first()?);
    let is_shim = name == b"git" || name.starts_with(b"git-") && !name.starts_with(b"git-throttle");
    if !is_shim || argv.get(1).is_some_and(|first| first == AS_COMMAND) {
        return None;
    }
    Some(match Invocation::parse(argv) {
        Some(invocation) => serve(&invocation, Places::new(None, None), &Origin::default()),
        None => pass_through::run(name, argv),
    })
}

/// Replaces this process, or says why it could not and returns a shell's status for that.
pub fn become_or_fail(launch: &Launch) -> u8 {
    let error = launch.exec();
    say(format_args!("cannot run {}: {error}", printable(launch.program.as_os_str().as_bytes())));
    if error.kind() == std::io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE }
}
