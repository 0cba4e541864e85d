//! `shell`: sshd's ForceCommand.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::common::warn;
use crate::config::Places;
use crate::git::invocation::Invocation;
use crate::git::ssh_command::{self, LFS_PROGRAMS, SshCommand};
use crate::host::accounts::Accounts;
use crate::host::keys::Keys;
use crate::host::programs;
use crate::host::sshd::SshdConfig;
use crate::log::ledger::Topic;
use crate::setup::Setup;
use crate::shim::command::run_lfs_upload;
use crate::shim::connect::{self, Forced};
use crate::shim::exit::become_or_fail;
use crate::sys::process::Launch;

/// The status with which `git-shell` exits when it refuses a command.
const REFUSED: u8 = 128;

#[derive(clap::Args)]
pub struct Arguments {
    /// The client's name, for `command=` in authorized_keys
    #[arg(long, value_name = "NAME")]
    client: Option<String>,
}

pub fn run(arguments: &Arguments, places: Places) -> u8 {
    let command = env::var_os("SSH_ORIGINAL_COMMAND").unwrap_or_default();
    if let Some(cause) = overridden_access_rules() {
        if let Some(setup) = Setup::for_shim(places) {
            let advice = "remove `git-throttle shell` from sshd's config, and run `git-throttle enable`";
            setup.log().fault(Topic::Config, &format!("refusing every SSH request, since {cause}; {advice}"));
        }
        warn(format_args!("refused: the server is set up wrongly: {cause}"));
        return REFUSED;
    }
    let refusal = match ssh_command::parse(command.as_bytes()) {
        Ok(SshCommand::Git(service, path)) => {
            let argv: [OsString; 3] = ["git".into(), service.name().into(), path];
            let forced = Forced { client: arguments.client.as_deref() };
            return Invocation::parse(&argv)
                .map_or(REFUSED, |call| connect::serve(&call, places, Some(forced)));
        }
        Ok(SshCommand::Lfs(name, words)) => {
            let setup = Setup::load(places);
            let general = &setup.config.general;
            let program =
                if name == LFS_PROGRAMS[0] { &general.lfs_authenticate } else { &general.lfs_transfer };
            match program {
                Some(program) => {
                    let launch = Launch::of([vec![program.into()], words.clone()].concat());
                    if words[1] == "download" {
                        return become_or_fail(&launch);
                    }
                    return run_lfs_upload(&launch, name, &words[0], arguments.client.as_deref(), &setup);
                }
                None => "git-lfs is not served over SSH here",
            }
        }
        Err(reason) => reason,
    };
    warn(format_args!("refused: {refusal}"));
    REFUSED
}

/// This command lets every key at every repository. So it must not stand in for a command that would have allowed less.
fn overridden_access_rules() -> Option<String> {
    let accounts = Accounts::read();
    let uid = nix::unistd::geteuid().as_raw();
    let account = accounts.iter().find(|account| account.uid == uid);
    // sshd sets both variables, also for an account that is not in /etc/passwd.
    let name =
        account.as_ref().map_or_else(|| env::var("USER").unwrap_or_default(), |found| found.name.into());
    let home = env::var_os("HOME").map(PathBuf::from).or(account.map(|found| found.home.into()))?;
    let sshd = SshdConfig::read();
    let keys = Keys::read(&name, uid, &home, sshd.as_ref());
    if let Some(authoriser) = keys.authoriser() {
        return Some(format!("{} authorises this account's keys", <&str>::from(authoriser)));
    }
    let is_blind = keys.text.trim().is_empty() && sshd.as_ref().is_none_or(|sshd| !sshd.is_whole);
    if is_blind && !programs::forges().is_empty() {
        return Some(
            "Gitea runs here, and this account can read neither its own keys nor all of sshd's config".into(),
        );
    }
    let is_forced = !keys.lead_to_us() || sshd.is_some_and(|sshd| sshd.forces_us_on(&name));
    (is_forced && keys.have_other_commands())
        .then(|| "the ForceCommand overrides the commands of this account's keys".into())
}
