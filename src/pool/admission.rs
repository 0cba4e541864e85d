//! Getting a stage of an operation its tickets, with `on_error` behind that and the log beside it.

use std::io;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;

use super::accounting::{Finished, Spent};
use super::ancestry::Ancestry;
use super::connection::Connection;
use super::monitor::sampler::{self, Caller};
use super::outcome::Outcome;
use super::peer::{NoPeer, Peer};
use super::priority;
use super::setup::Setup;
use super::store::header::{CacheCounters, SeedCounters};
use super::store::labels::Label;
use super::store::notes::{Notes, Would};
use super::transaction::Transaction;
use super::waiter::{Request, Waiter};
use crate::config::{General, Mode, OnError, Plan};
use crate::git::ceilings::Watch;
use crate::git::trial::SmallPack;
use crate::history::{End, Sort};
use crate::host::accounts::Accounts;
use crate::log::ledger::{Ledger, Topic};
use crate::policy::class;
use crate::policy::cost::SMALL_CPU;
use crate::policy::entry::{Entry, Flags};
use crate::policy::operation::{Kind, Operation, Stage};
use crate::policy::pool::Pool;
use crate::policy::scheduler::Decision;
use crate::sys::clock::Moment;
use crate::sys::fd::has_room_above_git;
use crate::sys::panic::surviving;
use crate::text::printable;

/// What a client is told when `on_error` refuses. The cause is the operator's business.
const UNAVAILABLE: &str = "the server is busy (it cannot admit work just now); retry in 60s";

pub enum Verdict {
    Go,
    /// With the line for the client.
    Refuse(String),
    /// The peer hung up while it waited.
    Left,
}

impl Verdict {
    /// What `on_error` makes of a fault of ours, which is logged.
    pub fn after_error(setup: &Setup, error: &anyhow::Error) -> Self {
        let general = &setup.config.general;
        let (verdict, action) =
            match if general.mode == Mode::Enforce { general.on_error } else { OnError::Allow } {
                OnError::Allow => {
                    Ledger::of(&setup.state_dir).count_let_through();
                    (Self::Go, "running unthrottled")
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
    /// Whether its pack gets a trial whatever is remembered of its kind.
    pub is_unpredictable: bool,
    connection: Option<Connection>,
    /// The tickets of the present stage, each as it was granted.
    tickets: Vec<Entry>,
    class: String,
    notes: Notes,
    /// The id of the operation's first entry, if an earlier process made that.
    first_entry: Option<u64>,
    /// What its record is to say, beyond the notes.
    pub spent: Spent,
    /// What would have become of its last request, if the mode were not `observe`.
    spared: Option<Decision>,
}

impl<'a> Admission<'a> {
    pub fn new(setup: &'a Setup, operation: Operation) -> Self {
        Self {
            notes: Notes::of(&operation),
            first_entry: None,
            spent: Spent::default(),
            setup,
            operation,
            is_unpredictable: false,
            connection: None,
            tickets: Vec::new(),
            class: class::DEFAULT.into(),
            spared: None,
        }
    }

    /// For a forked process, which must not use its parent's files: a descriptor's copy shares its `flock`.
    pub fn for_child(&self) -> Self {
        let mut child = Self::new(self.setup, self.operation.clone());
        (child.is_unpredictable, child.notes.sort) = (self.is_unpredictable, self.notes.sort);
        child.spent = Spent { request: self.spent.request, is_extra: true, ..child.spent };
        child
    }

    /// The id of its first entry, for the processes that git starts later.
    pub fn entry(&self) -> Option<u64> {
        self.tickets.first().map(|ticket| ticket.id)
    }

    /// Makes this the pack stage of the operation whose `first_entry` that is, and says what `sort` of fetch it is.
    pub fn continue_from(&mut self, first_entry: Option<u64>, sort: Sort) {
        (self.first_entry, self.notes.sort) = (first_entry, sort as u8);
        let Some(id) = first_entry else { return };
        let label = self.update(|transaction| {
            transaction.note(id, |notes| (notes.sort, notes.has_pack_stage) = (sort as u8, 1))
        });
        self.class = label.flatten().map_or(class::DEFAULT.into(), |label| label.class());
    }

    pub fn note_end(&mut self, end: End) {
        self.notes.note_end(end);
    }

    /// For a pack that met a ceiling and was let go on.
    pub fn note_would_end(&mut self) {
        self.notes.note_would(Would::End);
    }

    /// Takes in how another process has waited for this operation.
    pub fn note_wait(&mut self, mut wait: Notes) {
        wait.arrived_ms = self.notes.arrived_ms;
        self.notes.continue_from(&wait);
    }

    /// How it has waited so far, and whether it was refused. That is then no longer for this process to record.
    pub fn take_wait(&mut self) -> Notes {
        let mut fresh = Notes::of(&self.operation);
        fresh.sort = self.notes.sort;
        std::mem::replace(&mut self.notes, fresh)
    }

    /// Records the operation.
    pub fn finish(&mut self) {
        // With no trial, a costly pack runs on the ticket of a small one.
        let ran_as_small =
            self.tickets.iter().any(|ticket| ticket.is(Flags::SMALL) && ticket.stage != Stage::Connect);
        if ran_as_small && !self.is_enforcing() && self.spent.cpu > Some(SMALL_CPU) {
            self.notes.note_would(Would::Wait);
        }
        let (entry, own) =
            (self.first_entry.or(self.entry()), Label::new(&self.operation, &self.class, self.notes));
        let (is_continued, spent, cost_key) =
            (self.first_entry.is_some(), self.spent, self.operation.cost_key());
        self.update(|transaction| {
            let first = entry.and_then(|id| transaction.note(id, |notes| notes.is_recorded = 1));
            let mut label = own;
            first.filter(|_| is_continued).inspect(|first| label.notes.continue_from(&first.notes));
            // If its first entry has gone, it was recorded then.
            let is_extra = spent.is_extra || is_continued && first.is_none();
            transaction.record(
                cost_key,
                Finished { label, spent: Spent { duration: Some(label.notes.age()), is_extra, ..spent } },
            );
        });
    }

    fn connection(&mut self) -> Result<&mut Connection> {
        let open = || {
            ensure!(has_room_above_git(), "the limit on open files is too low to hold a ticket");
            Connection::open(self.setup)
        };
        let connection = self.connection.take().map_or_else(open, Ok)?;
        Ok(self.connection.insert(connection))
    }

    /// The plan for this machine.
    pub fn plan(&mut self) -> Result<&Plan> {
        Ok(self.connection()?.view().0)
    }

    /// By the config as it was last read, which may be after a wait.
    pub fn is_enforcing(&self) -> bool {
        self.general().mode == Mode::Enforce
    }

    pub fn watch(&self) -> Watch {
        Watch::new(self.general().ceilings, self.is_enforcing())
    }

    fn general(&self) -> &General {
        &self.connection.as_ref().map_or(self.setup, |connection| &connection.setup).config.general
    }

    /// Waits for every ticket that `stage` needs and does not have.
    pub fn enter(&mut self, stage: Stage, peer: &mut dyn Peer) -> Verdict {
        let flags = if self.is_unpredictable { Flags::UNPREDICTABLE } else { Flags::empty() };
        self.enter_with(stage, flags, Some(peer))
    }

    /// The same, but it leaves unless it gets them at once.
    pub fn try_enter(&mut self, stage: Stage) -> Verdict {
        self.enter_with(stage, Flags::empty(), None)
    }

    /// The same, for a pack that is known not to be small.
    pub fn enter_as_costly(&mut self, stage: Stage, peer: &mut dyn Peer) -> Verdict {
        self.enter_with(stage, Flags::COSTLY, Some(peer))
    }

    /// The same, for a pack. If it is let in above the limit, it must first pass a trial, and else it queues. Also
    /// returns what the trial built.
    pub fn enter_with_trial(
        &mut self,
        stage: Stage,
        peer: &mut dyn Peer,
        trial: impl FnOnce() -> io::Result<Option<SmallPack>>,
    ) -> (Verdict, Option<SmallPack>) {
        let verdict = self.enter(stage, peer);
        let is_on_trial = self.is_enforcing() && self.tickets.iter().any(|ticket| ticket.is(Flags::SMALL));
        if !matches!(verdict, Verdict::Go) || !is_on_trial {
            return (verdict, None);
        }
        match self.run_trial(trial) {
            Some(pack) => (verdict, Some(pack)),
            None => (self.enter_as_costly(stage, peer), None),
        }
    }

    /// Builds a pack in a trial, if its kind is not known to be costly and it gets its tickets at once.
    pub fn try_as_small(
        &mut self,
        trial: impl FnOnce() -> io::Result<Option<SmallPack>>,
    ) -> Option<SmallPack> {
        let key = self.operation.cost_key();
        if self.connection().ok()?.files.table.header.costs.get(key, Moment::now()).is_some() {
            return None;
        }
        if matches!(self.enter_with(Stage::BuildPack, Flags::UNPREDICTABLE, None), Verdict::Go) {
            return self.run_trial(trial);
        }
        self.release();
        None
    }

    /// If the pack is not small, gives its tickets back.
    fn run_trial(&mut self, trial: impl FnOnce() -> io::Result<Option<SmallPack>>) -> Option<SmallPack> {
        match trial() {
            Ok(Some(pack)) => return Some(pack),
            Ok(None) => {
                let key = self.operation.cost_key();
                self.update(|transaction| transaction.header.costs.remember(key, 0, 0, transaction.now));
            }
            Err(error) => {
                self.setup.log().fault(Topic::Pool, &format!("a pack queues without a trial: {error}"))
            }
        }
        self.release();
        None
    }

    /// With no `peer`, it does not wait.
    fn enter_with(&mut self, stage: Stage, flags: Flags, peer: Option<&mut dyn Peer>) -> Verdict {
        let (may_wait, mut nobody) = (peer.is_some(), NoPeer);
        let peer = peer.unwrap_or(&mut nobody);
        if self.setup.is_off() {
            return Verdict::Go;
        }
        let charging = match self.plan() {
            Ok(plan) => plan.charging,
            Err(_) => self.setup.config.general.charging(false),
        };
        if stage == Stage::Connect {
            // Its kind is only now settled.
            self.notes = Notes::of(&self.operation);
        }
        let operation = self.operation.clone();
        let request =
            Request { operation: &operation, stage, charging, flags, may_wait, arrived: Instant::now() };
        let verdict = self.take_tickets(&request, peer);
        self.notes.add_wait(request.arrived.elapsed());
        let is_over = matches!(verdict, Verdict::Refuse(_)) || may_wait && matches!(verdict, Verdict::Left);
        if stage == Stage::Connect && is_over {
            self.finish();
        }
        verdict
    }

    fn take_tickets(&mut self, request: &Request, peer: &mut dyn Peer) -> Verdict {
        let Request { operation, stage, charging, .. } = *request;
        while let Some(mut pool) =
            operation.next_ticket(stage, &charging, self.tickets.last().map(|ticket| ticket.pool))
        {
            let outcome = surviving("admission", || self.wait(request, &mut pool, peer));
            self.log(request, pool, &outcome);
            match outcome {
                Ok(Outcome::Admitted(ticket)) => self.tickets.push(ticket),
                Ok(Outcome::Covered) => break,
                Ok(Outcome::Refused(refusal)) => {
                    self.note_end(refusal.reason.into());
                    return Verdict::Refuse(refusal.to_string());
                }
                Ok(Outcome::Left) => {
                    if stage == Stage::Connect {
                        self.note_end(End::Left);
                    }
                    return Verdict::Left;
                }
                Err(error) => return Verdict::after_error(self.setup, &error),
            }
        }
        Verdict::Go
    }

    /// Waits for one ticket. `pool` is corrected if the tickets of ancestors call for another.
    fn wait(&mut self, request: &Request, pool: &mut Pool, peer: &mut dyn Peer) -> Result<Outcome> {
        let (setup, notes) = (self.setup, self.notes);
        let connection = self.connection()?;
        let ancestry = match request.operation.kind {
            Kind::Gc => Ancestry::default(),
            _ => Ancestry::trace(&connection.files.tickets)?,
        };
        sampler::run_due_checks(
            connection,
            Caller::Arrival { entering: ancestry.saw_any_holder().then_some(*pool) },
        )?;
        let mut waiter = Waiter::new(request, &ancestry, *pool, notes);
        waiter.has_begun =
            request.operation.kind != Kind::Gc && connection.is_part_of_begun_work(request.operation.writes);
        let outcome = waiter.run(connection, peer)?;
        *pool = waiter.pool;
        // Priority is inherited, so only the outermost ticket sets it.
        if let (Outcome::Admitted(ticket), None, Mode::Enforce) =
            (&outcome, waiter.held.highest, connection.view().0.mode)
        {
            let by_cost =
                connection.view().0.pool(ticket.pool).is_some_and(|plan| plan.rules.by_cost.is_some());
            if !priority::apply(ticket, setup.config.general.nice, by_cost) && ticket.niceness != 0 {
                self.update(|transaction| {
                    let seat = transaction.seats.find(ticket.id);
                    seat.inspect(|&seat| transaction.seats.update(seat, |entry| entry.niceness = 0))
                });
            }
        }
        (self.class, self.spared, self.notes) = (waiter.membership.name, waiter.spared, waiter.notes);
        Ok(outcome)
    }

    /// Makes the fetch above this process yield its light ticket.
    pub fn begin_pack_stage(&mut self) -> Result<()> {
        let connection = self.connection()?;
        let ancestry = Ancestry::trace(&connection.files.tickets)?;
        connection.transact(|transaction| ancestry.enter(transaction, Stage::BuildPack).map(drop))
    }

    /// Returns the present stage's tickets before this process ends.
    pub fn release(&mut self) {
        for ticket in std::mem::take(&mut self.tickets) {
            self.connection
                .iter()
                .for_each(|connection| connection.files.tickets.give_back(ticket.pool, ticket.id));
            self.update(|transaction| {
                _ = transaction.seats.find(ticket.id).map(|seat| transaction.reap(seat))
            });
        }
    }

    pub fn count_cache(&mut self, add: impl Fn(&mut CacheCounters, &mut SeedCounters)) {
        self.update(|transaction| add(&mut transaction.header.cache, &mut transaction.header.seeds));
    }

    /// For bookkeeping, whose failure is not worth reporting.
    fn update<T>(&mut self, change: impl Fn(&mut Transaction) -> T) -> Option<T> {
        self.connection().ok()?.transact(|transaction| Ok(change(transaction))).ok()
    }

    fn log(&self, request: &Request, pool: Pool, outcome: &Result<Outcome>) {
        let name: &str = match outcome {
            Ok(Outcome::Admitted(_)) => "admitted",
            Ok(Outcome::Covered) if request.stage != Stage::Connect => return,
            Ok(Outcome::Covered) => "nested",
            Ok(Outcome::Refused(refusal)) => refusal.reason.into(),
            Ok(Outcome::Left) if !request.may_wait => return,
            Ok(Outcome::Left) => "left",
            Err(_) => "error",
        };
        let Operation { id, client, uid, repo, .. } = request.operation;
        let service = request.stage.shown_service(&request.operation.service);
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
                "class": self.class,
                "would": self.spared.map(Decision::describe),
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
