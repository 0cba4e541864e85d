//! Getting a stage of an operation its tickets, with `on_error` behind that and the log beside it.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use super::ancestry::Ancestry;
use super::connection::Connection;
use super::monitor::sampler::{self, Caller};
use super::outcome::{Outcome, Ticket};
use super::peer::Peer;
use super::setup::Setup;
use super::store::files::is_alive;
use super::store::header::CacheCounters;
use super::waiter::{Request, Waiter};
use crate::config::OnError;
use crate::host::accounts::Accounts;
use crate::log::ledger::{Ledger, Topic};
use crate::policy::entry::{Entry, Flags};
use crate::policy::operation::{Kind, Operation, Stage};
use crate::policy::pool::Pool;
use crate::sys::fd::has_room_above_git;
use crate::sys::panic::surviving;
use crate::sys::process::add_niceness;
use crate::text::printable;

/// What a client is told when `on_error` refuses. The cause is the operator's business.
const UNAVAILABLE: &str = "the server is busy (it cannot admit work just now); retry in 60s";

pub enum Verdict {
    /// With the last ticket that was taken, if any was.
    Go(Option<Ticket>),
    /// With the line for the client.
    Refuse(String),
    /// The peer hung up while it waited.
    Left,
}

impl Verdict {
    /// What `on_error` makes of a fault of ours, which is logged.
    pub fn after_error(setup: &Setup, error: &anyhow::Error) -> Self {
        let (verdict, action) = match setup.config.general.on_error {
            OnError::Allow => {
                Ledger::of(&setup.state_dir).count_let_through();
                (Self::Go(None), "running unthrottled")
            }
            OnError::Refuse => (Self::Refuse(UNAVAILABLE.into()), "refusing"),
        };
        setup.log().fault(Topic::Pool, &format!("{action}: {error:#}"));
        verdict
    }
}

/// One operation's dealings with the pools, in one process.
pub struct Admission<'a> {
    pub setup: &'a Setup,
    pub operation: Operation,
    pub flags: Flags,
    connection: Option<Connection>,
}

impl<'a> Admission<'a> {
    pub fn new(setup: &'a Setup, operation: Operation) -> Self {
        Self { setup, operation, flags: Flags::empty(), connection: None }
    }

    /// For a forked process, which must not use its parent's files: a descriptor's copy shares its `flock`.
    pub fn for_child(&self) -> Self {
        Self { flags: self.flags, ..Self::new(self.setup, self.operation.clone()) }
    }

    fn connection(&mut self) -> Result<&mut Connection> {
        ensure!(has_room_above_git(), "the limit on open files is too low to hold a ticket");
        let connection = self.connection.take().map_or_else(|| Connection::open(self.setup), Ok)?;
        Ok(self.connection.insert(connection))
    }

    /// Waits for every ticket that `stage` needs and does not have.
    pub fn enter(&mut self, stage: Stage, peer: &mut dyn Peer) -> Verdict {
        let operation = self.operation.clone();
        let charging = self.setup.config.general.charging();
        let request =
            Request { operation: &operation, stage, charging, flags: self.flags, arrived: Instant::now() };
        let mut last: Option<Ticket> = None;
        while let Some(mut pool) =
            operation.next_ticket(stage, &charging, last.map(|ticket| ticket.entry.pool))
        {
            let outcome = surviving("admission", || self.wait(&request, &mut pool, peer));
            self.log(&request, pool, &outcome);
            match outcome {
                Ok(Outcome::Admitted(ticket)) => last = Some(ticket),
                Ok(Outcome::Covered) => break,
                Ok(Outcome::Refused(refusal)) => return Verdict::Refuse(refusal.to_string()),
                Ok(Outcome::Left) => return Verdict::Left,
                Err(error) => return Verdict::after_error(self.setup, &error),
            }
        }
        Verdict::Go(last)
    }

    /// Waits for one ticket. `pool` is corrected if the tickets of ancestors call for another.
    fn wait(&mut self, request: &Request, pool: &mut Pool, peer: &mut dyn Peer) -> Result<Outcome> {
        let setup = self.setup;
        let connection = self.connection()?;
        let ancestry = match request.operation.kind {
            Kind::Gc => Ancestry::default(),
            _ => Ancestry::trace(&connection.files.tickets)?,
        };
        sampler::run_due_checks(
            connection,
            Caller::Client { entering: ancestry.saw_any_holder().then_some(*pool) },
        )?;
        if let Some(fault) = connection.view().0.faults.first() {
            let message =
                format!("{} (`git-throttle config` lists every fault)", fault.at(setup.config.path()));
            setup.log().fault(Topic::Config, &message);
        }
        let mut waiter = Waiter::new(request, &ancestry, *pool);
        let outcome = waiter.run(connection, peer)?;
        *pool = waiter.pool;
        // Niceness is inherited, so only the outermost ticket adds it. A fetch's light ticket adds none.
        let is_outermost = waiter.held.highest.is_none()
            && matches!(outcome, Outcome::Admitted(ticket) if !ticket.entry.yields());
        if is_outermost && setup.config.general.nice != 0 {
            add_niceness(setup.config.general.nice);
        }
        Ok(outcome)
    }

    /// Makes the fetch above this process yield its light ticket. Returns the highest pool in which one is still held.
    pub fn begin_pack_stage(&mut self) -> Result<Option<Pool>> {
        let connection = self.connection()?;
        let ancestry = Ancestry::trace(&connection.files.tickets)?;
        Ok(connection.transact(|transaction| ancestry.enter(transaction, Stage::BuildPack))?.highest)
    }

    /// Returns a ticket before this process ends.
    pub fn release(&mut self, Ticket { entry }: Ticket) {
        let Ok(connection) = self.connection() else { return };
        connection.files.tickets.give_back(entry.pool, entry.id);
        let _ = connection.transact(|transaction| {
            transaction.seats.find(entry.id).map_or(Ok(()), |seat| transaction.reap(seat))
        });
    }

    /// Whether a client has all the tickets that `per_client.max` allows it. Takes no lock.
    pub fn is_at_cap(&mut self, pool: Pool, client: u32) -> bool {
        let Ok(connection) = self.connection() else { return false };
        let Some(cap) = connection.view().0.pool(pool).and_then(|plan| plan.rules.per_client) else {
            return false;
        };
        let files = &mut connection.files;
        let is_theirs = |entry: &&Entry| {
            (entry.pool, entry.client) == (pool, client)
                && is_alive(entry, &files.tickets, &files.folder).unwrap_or(false)
        };
        files.table.peek().is_ok() && files.table.seats.counted().filter(is_theirs).count() >= cap as usize
    }

    /// Adds to the cache's counters. They are statistics: a failure is not worth reporting.
    pub fn count_cache(&mut self, add: impl Fn(&mut CacheCounters)) {
        let Ok(connection) = self.connection() else { return };
        let _ = connection.transact(|transaction| {
            add(&mut transaction.header.cache);
            Ok(())
        });
    }

    fn log(&self, request: &Request, pool: Pool, outcome: &Result<Outcome>) {
        let name: &str = match outcome {
            Ok(Outcome::Admitted(_)) => "admitted",
            Ok(Outcome::Covered) if request.stage != Stage::Connect => return,
            Ok(Outcome::Covered) => "nested",
            Ok(Outcome::Refused(refusal)) => refusal.reason.into(),
            Ok(Outcome::Left) => "left",
            Err(_) => "error",
        };
        let Operation { id, client, uid, repo, .. } = request.operation;
        let service = request.operation.service_at(request.stage);
        let client = || if client.is_empty() { Accounts::read().name(*uid) } else { printable(client) };
        let recorded = self.setup.log().record("decision", || {
            json!({
                "operation": id.to_string(),
                "pid": std::process::id(),
                "pool": pool.name(),
                "service": service,
                "client": client(),
                "repository": printable(repo),
                "wait": request.arrived.elapsed().as_micros() as f64 / 1e6,
                "outcome": name,
            })
        });
        if let (false, Ok(Outcome::Refused(refusal))) = (recorded, outcome) {
            let message = format!(
                "refused {service} of {} for {} in {}: {refusal}",
                printable(repo),
                client(),
                pool.name()
            );
            self.setup.log().to_syslog(Topic::Refusal, &message);
        }
    }
}
