//! How a shim ends: by becoming another program, or with one of these statuses.

use std::os::unix::ffi::OsStrExt;

use crate::log::say;
use crate::sys::process::Launch;
use crate::text::printable;

/// Refused for load: EX_TEMPFAIL.
pub const BUSY: u8 = 75;
const CANNOT_EXECUTE: u8 = 126;
pub const NOT_FOUND: u8 = 127;

/// Replaces this process, or says why it could not and returns a shell's status for that.
pub fn become_or_fail(launch: &Launch) -> u8 {
    cannot_run(launch, &launch.exec())
}

pub fn cannot_run(launch: &Launch, error: &std::io::Error) -> u8 {
    say(format_args!("cannot run {}: {error}", printable(launch.program.as_os_str().as_bytes())));
    if error.kind() == std::io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_EXECUTE }
}

pub fn no_real_git() -> u8 {
    say("no real git found: install git, or name it in GIT_THROTTLE_GIT or as `git` in the config file");
    NOT_FOUND
}
