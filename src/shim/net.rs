//! The net under every path. Git reads its system's config however it was started, so a pack hook there catches the
//! fetches that have gone round the shims.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::unistd::{AccessFlags, access, geteuid};

use super::callback::{COMMAND, Handover, operators_among};
use super::exit::become_or_fail;
use super::{identity, pack_stage};
use crate::config::Places;
use crate::git::config::{NET, TrustedConfig, may_name_pack_hook};
use crate::git::executable::RealGit;
use crate::host::process::{executed_name, parent, upload_pack_above};
use crate::pool::{Connection, ways_round};
use crate::setup::Setup;
use crate::sys::panic::surviving;

/// These only pass a command on.
const SHELLS: [&str; 6] = ["sh", "bash", "dash", "zsh", "env", "git-shell"];

/// The hook, for a shell. If `executable` goes away, git works as it did with the hook of the `operator`.
pub fn hook(executable: &Path, operator: Option<&OsStr>) -> String {
    let (ours, theirs) = (executable.display(), operator.map_or(&b"exec"[..], OsStr::as_bytes));
    let theirs = String::from_utf8_lossy(theirs);
    format!(
        "net() {{ [ -x {ours} ] && export {NET}=1 && exec {ours} \"$@\"; shift; {theirs} \"$@\"; }}; net {COMMAND}"
    )
}

/// Runs as the pack hook that git's config names. Returns only with an exit status.
pub fn run(command: Vec<OsString>, places: Places) -> u8 {
    if std::env::var_os(NET).is_none() {
        return pack_stage::run(Handover::default(), command, places);
    }
    let setup = Setup::for_shim(places.clone());
    let operator_hook = setup.as_ref().and_then(operator_hook);
    let is_caught = |setup: &Setup| surviving("the net", || catch(setup)).unwrap_or(false);
    if setup.as_ref().is_some_and(is_caught) {
        return pack_stage::run(Handover { operator_hook, ..Handover::default() }, command, places);
    }
    become_or_fail(&pack_stage::through_hook(operator_hook, command))
}

fn operator_hook(setup: &Setup) -> Option<OsString> {
    let git = RealGit::on_path().filter(|git| may_name_pack_hook(git, &[], &setup.state_dir))?;
    operators_among(TrustedConfig::read(&git, &[]).ok()?.pack_hooks())
}

/// Whether the pack is to take a ticket: it is built for an account of the shared pool, and no shim has seen it.
fn catch(setup: &Setup) -> anyhow::Result<bool> {
    let serves_git =
        !geteuid().is_root() && !setup.is_private() && access(&setup.state_dir, AccessFlags::W_OK).is_ok();
    if setup.is_off() || !serves_git {
        return Ok(false);
    }
    let connection = Connection::open(setup)?;
    if connection.is_under_a_ticket()? {
        return Ok(false);
    }
    // A clone from one folder to another has come by no server.
    let starter = starter();
    if starter.as_deref() != Some("git") {
        ways_round::note(
            connection.folder(),
            identity::way(false),
            &starter.unwrap_or("a hidden process".into()),
        );
    }
    Ok(true)
}

/// The name of the program that has started the `upload-pack` above us.
fn starter() -> Option<String> {
    let ancestors = std::iter::successors(upload_pack_above(std::process::id()), |&pid| parent(pid));
    ancestors.skip(1).map_while(executed_name).find(|name| !SHELLS.contains(&name.as_str()))
}
