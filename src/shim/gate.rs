//! Asking the pools for a ticket, with `on_error` behind it and the log beside it.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use super::guard::surviving;
use super::identity;
use crate::config::OnError;
use crate::log::ledger::{Ledger, Topic};
use crate::policy::rules::Pool;
use crate::policy::seat::YIELDS;
use crate::pool::{Outcome, Pools, Presence, Request, Setup, Ticket, Way};
use crate::sys::fd::has_room_above_git;
use crate::sys::process::add_niceness;
use crate::text::printable;

/// What a client is told when `on_error` refuses. The cause is the operator's business.
const UNAVAILABLE: &str = "the server is busy (it cannot admit work just now); retry in 60s";

pub enum Verdict {
    Go(Option<Ticket>),
    /// With the line for the client.
    Refuse(String),
    Left,
}

pub struct Gate<'a> {
    pub setup: &'a Setup,
    pools: Option<Pools>,
    /// Whether this process has yet to get the configured niceness.
    pub owes_nice: bool,
}

impl<'a> Gate<'a> {
    pub fn new(setup: &'a Setup) -> Self {
        Self { setup, pools: None, owes_nice: true }
    }

    /// A request from whoever the environment names, for the caller to complete.
    pub fn request(&self, pool: Pool, service: &'static str, way: Way, client: Option<&str>) -> Request {
        Request {
            pool,
            service,
            way,
            client: client
                .map_or_else(|| identity::client(&self.setup.config.general.client_from), Vec::from),
            uid: nix::unistd::getuid().as_raw(),
            repo: Vec::new(),
            pack_stage: false,
            detached: false,
            exempt: false,
            flags: 0,
            arrived: Instant::now(),
        }
    }

    pub fn pools(&mut self) -> Result<&mut Pools> {
        ensure!(has_room_above_git(), "the limit on open files is too low to hold a ticket");
        let pools = self.pools.take().map_or_else(|| Pools::open(self.setup), Ok)?;
        Ok(self.pools.insert(pools))
    }

    pub fn pass(&mut self, request: &Request, presence: &mut dyn Presence) -> Verdict {
        let outcome = surviving("admission", || self.pools()?.admit(request, presence));
        self.log(request, &outcome);
        match outcome {
            Ok(Outcome::Admitted(ticket)) => {
                let nice = self.setup.config.general.nice;
                // A fetch that has yet to reach its pack stage is cheap, and should stay quick.
                if nice != 0 && request.flags & YIELDS == 0 && std::mem::take(&mut self.owes_nice) {
                    add_niceness(nice);
                }
                Verdict::Go(Some(ticket))
            }
            Ok(Outcome::Covered) => Verdict::Go(None),
            Ok(Outcome::Refused(refusal)) => Verdict::Refuse(refusal.to_string()),
            Ok(Outcome::Left) => Verdict::Left,
            Err(error) => self.on_error(&error),
        }
    }

    pub fn on_error(&self, error: &anyhow::Error) -> Verdict {
        let (verdict, action) = match self.setup.config.general.on_error {
            OnError::Allow => {
                Ledger::of(&self.setup.state_dir).count_let_through();
                (Verdict::Go(None), "running unthrottled")
            }
            OnError::Refuse => (Verdict::Refuse(UNAVAILABLE.into()), "refusing"),
        };
        self.setup.log().fault(Topic::Pool, &format!("{action}: {error:#}"));
        verdict
    }

    fn log(&self, request: &Request, outcome: &Result<Outcome>) {
        let name = match outcome {
            Ok(Outcome::Admitted(_)) => "admitted",
            Ok(Outcome::Covered) => "nested",
            Ok(Outcome::Refused(refusal)) => refusal.reason(),
            Ok(Outcome::Left) => "left",
            Err(_) => "error",
        };
        let recorded = self.setup.log().record("decision", || {
            json!({
                "pid": std::process::id(),
                "pool": request.pool.name(),
                "service": request.service,
                "client": request.client_name(),
                "repository": printable(&request.repo),
                "wait": request.arrived.elapsed().as_micros() as f64 / 1e6,
                "outcome": name,
            })
        });
        if let (false, Ok(Outcome::Refused(refusal))) = (recorded, outcome) {
            let (client, repo) = (request.client_name(), printable(&request.repo));
            let message = format!(
                "refused {} of {repo} for {client} in {}: {refusal}",
                request.service,
                request.pool.name()
            );
            self.setup.log().to_syslog(Topic::Refusal, &message);
        }
    }
}
