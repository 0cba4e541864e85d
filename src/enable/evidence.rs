//! What real clients have shown of the servers: the tickets that they took, and the ways round that they found.

use std::path::PathBuf;
use std::time::SystemTime;

use strum::EnumCount;

use crate::host::accounts::Accounts;
use crate::host::keys::Keys;
use crate::host::servers::{Server, Software};
use crate::host::sshd::SshdConfig;
use crate::host::var_tmp;
use crate::policy::operation::Way;
use crate::pool::Connection;
use crate::pool::store::header::WaySeen;
use crate::pool::ways_round::{self, WayRound};
use crate::setup::Setup;
use crate::shim::folder;
use crate::sys::clock::{Moment, file_age, last_written};
use crate::text;

/// A way by which some requests reach git past the shims, or past the cache.
pub struct Gap {
    pub cause: String,
    pub fix: String,
}

pub struct Evidence {
    tickets: Option<[WaySeen; Way::COUNT]>,
    ways_round: Vec<WayRound>,
    pub(super) state_dir: PathBuf,
    /// `None` if the cache is off.
    pub(super) cache_dir: Option<PathBuf>,
}

fn uid_of(server: &Server) -> Option<u32> {
    Some(Accounts::read().named(&server.account)?.uid)
}

/// When the files last changed that say how `server` runs git. What was seen before then says nothing of it now.
fn last_change(server: &Server) -> Option<SystemTime> {
    let own = last_written(&server.file);
    if server.software != Software::Ssh {
        return own;
    }
    let (accounts, sshd) = (Accounts::read(), SshdConfig::read());
    let keys = Keys::of(&accounts.named(&server.account)?, sshd.as_ref());
    [sshd.and_then(|sshd| sshd.changed), keys.changed, last_written("/etc/passwd")]
        .into_iter()
        .flatten()
        .max()
}

fn is_by(round: &WayRound, server: &Server) -> bool {
    uid_of(server) == Some(round.uid)
        && server.software.ways().iter().any(|way| <&str>::from(way) == round.way)
}

fn shims() -> String {
    folder::in_use().map_or("the shim folder".into(), |folder| folder.display().to_string())
}

impl Gap {
    pub(super) fn of_key(command: &str) -> Self {
        Self {
            cause: format!(
                "the keys with the command `{command}` go round the shims, so their pushes are not throttled"
            ),
            fix: format!("in that command, name the program of the same name in {}", shims()),
        }
    }

    pub(super) fn of_the_cache(fault: &str) -> Self {
        Self {
            cause: format!("its requests are throttled, but cannot use the cache: {fault}"),
            fix: "let the server write there, or set pack_objects_cache.dir to another folder".into(),
        }
    }

    fn of(round: &WayRound) -> Self {
        let WayRound { starter, way, file, .. } = round;
        let (account, ago) = (Accounts::read().name(round.uid), text::duration(file_age(round.seen)));
        let culprit = if starter.starts_with("sshd") { "each key's command" } else { starter };
        Self {
            cause: format!(
                "a fetch went round the shims {ago} ago: {starter} started git as {account}, by the way `{way}`. Its pack \
                 took a ticket, but a push would not"
            ),
            fix: format!(
                "have {culprit} run git from {}, by that path or with that folder first on PATH; then remove {}",
                shims(),
                file.display()
            ),
        }
    }
}

impl Evidence {
    pub fn gather(setup: &Setup) -> Self {
        let cache = &setup.config.general.cache;
        let connection = Connection::open_if_there(setup).ok().flatten();
        Self {
            tickets: connection.as_ref().map(|connection| connection.files.table.header.ways),
            ways_round: connection.map(|connection| ways_round::all(connection.folder())).unwrap_or_default(),
            state_dir: setup.state_dir.clone(),
            cache_dir: cache.enabled.then(|| cache.dir.clone().unwrap_or(var_tmp::PATH.into())),
        }
    }

    /// Whether a real client has taken a ticket by `server` as it is now.
    pub(super) fn has_a_ticket_by(&self, server: &Server) -> bool {
        let Some(tickets) = &self.tickets else { return false };
        let is_current = |seen: &WaySeen| {
            let age = Moment::now().since(seen.last);
            seen.count > 0
                && Some(seen.uid) == uid_of(server)
                && SystemTime::now().checked_sub(age) > last_change(server)
        };
        server.software.ways().iter().any(|&way| is_current(&tickets[way as usize]))
    }

    pub(super) fn gap_in(&self, server: &Server) -> Option<Gap> {
        let is_open = |round: &&WayRound| is_by(round, server) && Some(round.seen) > last_change(server);
        self.ways_round.iter().find(is_open).map(Gap::of)
    }

    /// The ways round that are by none of `servers`.
    pub fn gaps_beside(&self, servers: &[Server]) -> Vec<Gap> {
        let is_apart = |round: &&WayRound| !servers.iter().any(|server| is_by(round, server));
        self.ways_round.iter().filter(is_apart).map(Gap::of).collect()
    }

    /// How many ways round there are in all, on a host with these `servers`.
    pub fn count_gaps(&self, servers: impl FnOnce() -> Vec<Server>) -> usize {
        let servers = if self.ways_round.is_empty() { Vec::new() } else { servers() };
        self.gaps_beside(&servers).len() + servers.iter().filter_map(|server| self.gap_in(server)).count()
    }
}
