//! An operation, its stages, and the tickets that each stage needs.

use std::fmt;
use std::net::IpAddr;
use std::num::{NonZeroU32, ParseIntError};
use std::str::FromStr;

use bytemuck::{CheckedBitPattern, NoUninit};
use strum::{EnumCount, EnumIter, FromRepr, IntoStaticStr, VariantNames};

use super::pattern::Requester;
use super::pool::Pool;
use crate::text::{fingerprint, printable};

/// The service of a program that `cgi` runs.
pub const CGI_SERVICE: &str = "cgi";

/// One request to git, or one command, from its arrival to its last byte. It may span several processes.
#[derive(Clone, Debug)]
pub struct Operation {
    pub id: OperationId,
    pub kind: Kind,
    /// The git service or command, for display.
    pub service: String,
    pub way: Way,
    /// Empty if the client is known only as the Unix user `uid`.
    pub client: Vec<u8>,
    /// Whether `client` is not a checked name.
    pub is_anonymous: bool,
    pub uid: u32,
    pub address: Option<IpAddr>,
    /// Empty unless it came over HTTP.
    pub agent: Vec<u8>,
    /// A digest of `agent` and of the address that a proxy says the request came from; 0 if there is neither.
    pub via: u32,
    pub is_cgi: bool,
    /// The CPU time of the `git-http-backend` that has started it.
    pub backend_micros: u32,
    /// Empty if there is none.
    pub repo: Vec<u8>,
    /// Whatever in the request tells one kind from another, such as a shallow clone from a full one.
    pub form: Vec<u8>,
    /// Whether requests of its form cost about the same each time.
    pub is_predictable: bool,
    /// The pool that `run --pool` has named.
    pub named_pool: Option<Pool>,
    /// Whether it is counted, but let in whatever the limit.
    pub exempt: bool,
    /// Whether it may change a repository.
    pub writes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OperationId(pub u64);

/// The numbers are stored in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, NoUninit, CheckedBitPattern)]
#[repr(u8)]
pub enum Kind {
    /// A request for refs alone, or for one of a repository's small files.
    Listing = 0,
    /// A fetch that calls us back when it builds a pack.
    Fetch = 1,
    /// A fetch that does not call us back, or the download of a pack file.
    WholeFetch = 2,
    Push = 3,
    /// Any other program that a client's request starts, such as `upload-archive`, a CGI program or one of `throttle_commands`.
    Program = 4,
    /// A gc outlives the push that started it, and so cannot ride on that push's ticket.
    Gc = 5,
    /// The command of `run`.
    Command = 6,
    /// The request for refs that comes before a push.
    PushListing = 7,
    /// A command by which a forge walks a history, mostly for a page. It may be for a push or a merge as well, so it only
    /// waits its turn: nothing refuses it, and no pause holds it.
    Walk = 8,
}

/// The numbers are stored in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, NoUninit, CheckedBitPattern)]
#[repr(u8)]
pub enum Stage {
    /// Every operation starts here, and a listing or a page has no other stage.
    Connect = 0,
    /// Building a pack that goes straight to the client.
    BuildPack = 1,
    /// Building a pack into the cache. That goes on without its client, if others wait for it.
    BuildCached = 2,
    SendCached = 3,
    /// Waiting for a pack or a seed that another process is building. It never gets a ticket.
    Follow = 4,
    /// What a push or an archive has git start for its heavy work, such as `index-pack`.
    Step = 5,
    /// Making a seed, in a process that no client waits for.
    MakeSeed = 6,
}

impl Kind {
    pub fn may_write(self) -> bool {
        matches!(self, Self::Push | Self::Gc | Self::Command)
    }
}

impl Stage {
    /// Whether its output reaches the client through its parent, which is git's service.
    pub fn is_relayed(self) -> bool {
        matches!(self, Self::BuildPack | Self::BuildCached | Self::SendCached | Self::Step)
    }

    /// What an operation of `service` is shown as at this stage.
    pub fn shown_service(self, service: &str) -> &str {
        if matches!(self, Self::Connect | Self::Step) { service } else { "pack-objects" }
    }
}

/// How a request reached us, so that `doctor` can say which ways in are throttled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, EnumIter, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Way {
    Local,
    Ssh,
    ForceCommand,
    Http,
    Daemon,
    Gitolite,
    Gitea,
    SoftServe,
    Hook,
    Run,
}

/// What the config says about where fetches are charged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Charging {
    /// The pool of a fetch's first ticket.
    pub connect: Pool,
    /// The pools in which building a pack needs a ticket, by rising rank.
    pub pack: &'static [Pool],
    /// Whether `upload-pack` must call us back when it builds a pack.
    pub needs_hook: bool,
}

impl Operation {
    /// The pool in which `stage` needs a ticket next; `None` if it has all that it needs. `held` is the highest
    /// pool in which this process or an ancestor holds a ticket.
    pub fn next_ticket(&self, stage: Stage, charging: &Charging, held: Option<Pool>) -> Option<Pool> {
        let wanted = match (stage, self.kind) {
            (Stage::BuildPack | Stage::BuildCached | Stage::MakeSeed, _) => {
                return charging.pack.iter().copied().find(|&pool| held < Some(pool));
            }
            (Stage::Follow, _) => return Some(Pool::Cache),
            (Stage::SendCached, _) => Pool::Cache,
            (Stage::Connect, Kind::Listing | Kind::PushListing) => Pool::Refs,
            (Stage::Connect, Kind::Fetch) => charging.connect,
            (Stage::Connect | Stage::Step, _) => self.named_pool.unwrap_or(Pool::Hosting),
        };
        // These stages ride on any ticket.
        held.is_none().then_some(wanted)
    }

    /// `account` names the Unix user, if that is who the client is.
    pub fn requester(&self, account: impl FnOnce(u32) -> String) -> Requester {
        Requester {
            client: if self.client.is_empty() { account(self.uid) } else { printable(&self.client) },
            is_anonymous: self.is_anonymous,
            address: self.address,
            repo: printable(&self.repo),
            service: self.service.clone(),
            agent: printable(&self.agent),
            class: String::new(),
        }
    }

    pub fn client_key(&self) -> u32 {
        match self.kind {
            // A forge does not say whom a page is for, so each repository's pages take their own turn.
            Kind::Walk => short_key(&[&self.client[..], &self.repo].concat()),
            _ if self.client.is_empty() => self.uid,
            _ => short_key(&self.client),
        }
    }

    /// The same for requests that are expected to cost the same.
    pub fn cost_key(&self) -> u32 {
        let (repo, client): (&[u8], &[u8]) = match self.kind {
            // Nothing in a push says how large it is before it runs, but each client tends to repeat itself.
            Kind::Push => (&self.repo, &self.client),
            Kind::Gc => (&[], &[]),
            _ => (&self.repo, &[]),
        };
        short_key(&[repo, client, &[self.kind as u8], &self.form].join(&0))
    }

    pub fn repo_key(&self) -> Option<NonZeroU32> {
        if self.repo.is_empty() { None } else { NonZeroU32::new(short_key(&self.repo)) }
    }
}

/// Never 0, which the table keeps for "none".
pub(super) fn short_key(name: &[u8]) -> u32 {
    let hash = fingerprint(name);
    ((hash ^ hash >> 32) as u32).max(1)
}

impl fmt::Display for OperationId {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:012x}", self.0)
    }
}

impl FromStr for OperationId {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        u64::from_str_radix(text, 16).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BY_PACK: Charging =
        Charging { connect: Pool::Refs, pack: &[Pool::Hosting, Pool::PackObjects], needs_hook: true };
    const BY_CONNECTION: Charging = Charging { connect: Pool::Hosting, ..BY_PACK };

    fn tickets(kind: Kind, stage: Stage, charging: &Charging, held: Option<Pool>) -> Vec<Pool> {
        let operation = Operation {
            id: OperationId(1),
            kind,
            service: String::new(),
            address: None,
            agent: Vec::new(),
            via: 0,
            is_cgi: false,
            backend_micros: 0,
            way: Way::Local,
            client: Vec::new(),
            is_anonymous: true,
            uid: 0,
            repo: Vec::new(),
            form: Vec::new(),
            is_predictable: true,
            named_pool: None,
            exempt: false,
            writes: false,
        };
        let next = |held: Option<Pool>| operation.next_ticket(stage, charging, held);
        std::iter::successors(next(held), |&pool| next(Some(pool))).collect()
    }

    #[test]
    fn only_a_fetch_that_calls_back_can_enter_on_a_light_ticket() {
        assert_eq!(tickets(Kind::Fetch, Stage::Connect, &BY_PACK, None), [Pool::Refs]);
        assert_eq!(tickets(Kind::Fetch, Stage::Connect, &BY_CONNECTION, None), [Pool::Hosting]);
        assert_eq!(tickets(Kind::WholeFetch, Stage::Connect, &BY_PACK, None), [Pool::Hosting]);
    }

    #[test]
    fn a_pack_takes_each_ticket_that_it_lacks() {
        assert_eq!(tickets(Kind::Fetch, Stage::BuildPack, &BY_PACK, None), BY_PACK.pack);
        assert_eq!(
            tickets(Kind::Fetch, Stage::BuildCached, &BY_PACK, Some(Pool::Hosting)),
            [Pool::PackObjects]
        );
    }

    #[test]
    fn no_stage_waits_for_a_pool_that_ranks_at_or_below_one_that_it_holds() {
        let stages = (0..).map_while(Stage::from_repr).filter(|&stage| stage != Stage::Follow);
        for (kind, stage) in
            stages.flat_map(|stage| (0..).map_while(Kind::from_repr).map(move |kind| (kind, stage)))
        {
            for held in Pool::all() {
                assert!(tickets(kind, stage, &BY_PACK, Some(held)).iter().all(|&pool| pool > held));
            }
        }
    }
}
