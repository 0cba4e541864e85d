//! All the servers of this host, and whether each is protected. Root leaves the answer in the state folder, for the metrics.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use nix::unistd::geteuid;

use super::evidence::Evidence;
use super::journal::Journal;
use super::proof::{Proof, prove};
use crate::host::accounts::Accounts;
use crate::host::servers::{self, Server, Software};
use crate::host::sshd::SshdConfig;
use crate::setup::Setup;
use crate::sys::clock::{file_age, modified};
use crate::sys::folder::Folder;

const FILE: &str = "protected";
/// Root surveys the host again after this long. Another account cannot, and passes an answer on for three times as long.
const CURRENT_FOR: Duration = Duration::from_secs(300);

pub struct Tried {
    pub server: Server,
    pub proof: Proof,
}

/// Those that are found now, and those that `enable` has recorded.
pub fn servers() -> Vec<Server> {
    let mut all = servers::find();
    for recorded in Journal::servers_on_record() {
        let is_found = |server: &Server| {
            server.is_same_as(&recorded) || server.software.is_web() && server.software == recorded.software
        };
        if !all.iter().any(is_found) {
            all.extend(read_again(recorded));
        }
    }
    all
}

/// For a server that is not found any more.
fn read_again(recorded: Server) -> Option<Server> {
    match recorded.software {
        Software::Ssh => {
            Some(servers::ssh(&Accounts::read().named(&recorded.account)?, &SshdConfig::read()?))
        }
        Software::Gitea => Some(Server { account: recorded.account, ..servers::gitea(&recorded.file).ok()? }),
        _ => Some(Server { program: PathBuf::new(), leads_to_us: false, ..recorded }),
    }
}

fn state_folder(setup: &Setup) -> Option<Folder> {
    Folder::open(&setup.state_dir).ok().flatten()
}

pub fn try_all(setup: &Setup, evidence: &Evidence) -> Vec<Tried> {
    let tried: Vec<Tried> =
        servers().into_iter().map(|server| Tried { proof: prove(&server, evidence), server }).collect();
    if let Some(folder) = state_folder(setup).filter(|_| geteuid().is_root()) {
        let _ =
            folder.replace(FILE, &serde_json::to_vec(&by_software(&tried)).unwrap_or_default(), |_| Ok(()));
    }
    tried
}

fn by_software(tried: &[Tried]) -> BTreeMap<Software, bool> {
    let mut verdicts = BTreeMap::new();
    for Tried { server, proof } in tried {
        *verdicts.entry(server.software).or_insert(true) &= matches!(proof, Proof::Protected(_));
    }
    verdicts
}

/// Whether all servers of each kind were protected when they were last tried.
pub fn verdicts(setup: &Setup, evidence: &Evidence) -> BTreeMap<Software, bool> {
    let is_root = geteuid().is_root();
    let stored = state_folder(setup).and_then(|folder| {
        let age = file_age(modified(&folder.stat(FILE).ok()?));
        serde_json::from_slice(&folder.read(FILE))
            .ok()
            .filter(|_| age < CURRENT_FOR * if is_root { 1 } else { 3 })
    });
    stored.or_else(|| is_root.then(|| by_software(&try_all(setup, evidence)))).unwrap_or_default()
}

/// For a command that has changed a server or the mode.
pub fn forget(setup: &Setup) {
    if let Some(folder) = state_folder(setup) {
        folder.remove(FILE);
    }
}
