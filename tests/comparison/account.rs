//! A server does not run as root, who may do things to priorities that it may not.

use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::prctl;
use nix::unistd::{User, geteuid, setgid, setgroups, setuid};

/// If this is root, it becomes `nobody`, and gives that account `folders`.
pub fn become_ordinary(folders: &[&Path]) -> Result<()> {
    if !geteuid().is_root() {
        return Ok(());
    }
    let User { uid, gid, .. } = User::from_name("nobody")?.context("there is no account `nobody`")?;
    folders.iter().try_for_each(|folder| nix::unistd::chown(*folder, Some(uid), Some(gid)))?;
    setgroups(&[]).and_then(|()| setgid(gid)).and_then(|()| setuid(uid))?;
    Ok(prctl::set_dumpable(true)?)
}
