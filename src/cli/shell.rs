//! `shell`: sshd's ForceCommand.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use super::common::warn;
use crate::config::{Config, Places};
use crate::git::invocation::Invocation;
use crate::git::ssh_command::{self, LFS_PROGRAMS, SshCommand};
use crate::shim::connect::{self, Forced};
use crate::shim::exit::become_or_fail;
use crate::sys::process::Launch;

/// As `git-shell` exits.
const REFUSED: u8 = 128;

#[derive(clap::Args)]
pub struct Arguments {
    /// The client's name, for `command=` in authorized_keys
    #[arg(long, value_name = "NAME")]
    client: Option<String>,
}

pub fn run(arguments: &Arguments, places: Places) -> u8 {
    let command = std::env::var_os("SSH_ORIGINAL_COMMAND").unwrap_or_default();
    let refusal = match ssh_command::parse(command.as_bytes()) {
        Ok(SshCommand::Git(service, path)) => {
            let argv: [OsString; 3] = ["git".into(), service.name().into(), path];
            let forced = Forced { client: arguments.client.as_deref() };
            return Invocation::parse(&argv)
                .map_or(REFUSED, |call| connect::serve(&call, places, Some(forced)));
        }
        Ok(SshCommand::Lfs(name, words)) => {
            let general = Config::load(places.config).general;
            match if name == LFS_PROGRAMS[0] { general.lfs_authenticate } else { general.lfs_transfer } {
                Some(program) => {
                    return become_or_fail(&Launch::of([vec![program.into()], words].concat()));
                }
                None => "git-lfs is not served over SSH here",
            }
        }
        Err(reason) => reason,
    };
    warn(format_args!("refused: {refusal}"));
    REFUSED
}
