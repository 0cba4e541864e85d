//! Getting the tickets for each stage of an operation. Decisions are logged here, and `on_error` is applied to faults.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use super::accounting::{Finished, Spent};
use super::ancestry::Ancestry;
use super::connection::{Connection, Standing};
use super::driver::Transaction;
use super::meter;
use super::monitor::sampler::{self, Caller};
use super::outcome::{Outcome, Refusal};
use super::peer::{NoPeer, Peer};
use super::probe;
use super::store::files::Files;
use super::store::header::{CacheCounters, SeedCounters};
use super::store::labels::Label;
use super::waiter::{Request, Waiter};
use crate::config::{General, Mode, OnError, Plan};
use crate::git::supervisor::Terms;
use crate::history::notes::{Notes, Would};
use crate::history::{End, RecordKind};
use crate::host::accounts::Accounts;
use crate::host::priority;
use crate::log::ledger::{Ledger, Topic};
use crate::policy::class;
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::level::SMALL_MS;
use crate::policy::machine::{Action, Decision, Event};
use crate::policy::operation::{Kind, Operation, Stage};
use crate::policy::pool::Pool;
use crate::setup::Setup;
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
        let on_error = if general.mode == Mode::Enforce { general.on_error } else { OnError::Allow };
        let (verdict, action) = match on_error {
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
    /// Whether its pack is taken for small whatever is remembered of its kind.
    pub is_unpredictable: bool,
    /// The CPU time that its work is known to need.
    least_ms: u32,
    /// How long the operation has waited, and what our code has used, in earlier processes.
    waited_before: Duration,
    overhead_before: Duration,
    connection: Option<Connection>,
    /// The tickets of the present stage, each as it was granted.
    tickets: Vec<Entry>,
    /// Whether no ancestor holds a ticket. Priority is inherited, so only then is it set.
    is_outermost: bool,
    class: String,
    notes: Notes,
    /// The id of the operation's first entry, if an earlier process made that entry.
    first_entry: Option<u64>,
    /// What its record is to say, beyond the notes.
    pub spent: Spent,
    /// What would have become of its last request, if the mode were not `observe`.
    spared: Option<Decision>,
    /// Why it was refused, unless that was for a fault of ours.
    pub refusal: Option<Refusal>,
}

impl<'a> Admission<'a> {
    pub fn new(setup: &'a Setup, operation: Operation) -> Self {
        Self {
            notes: Notes::of(&operation),
            // What an operator or git asks a ticket for is never small.
            least_ms: if matches!(operation.kind, Kind::Command | Kind::Gc) { SMALL_MS } else { 0 },
            waited_before: Duration::ZERO,
            overhead_before: Duration::ZERO,
            first_entry: None,
            spent: Spent::default(),
            setup,
            operation,
            is_unpredictable: false,
            connection: None,
            tickets: Vec::new(),
            is_outermost: true,
            class: class::DEFAULT.into(),
            spared: None,
            refusal: None,
        }
    }

    /// For a forked process, which must not use its parent's files: a descriptor's copy shares its `flock`.
    pub fn for_child(&self) -> Self {
        let mut child = Self::new(self.setup, self.operation.clone());
        child.is_unpredictable = self.is_unpredictable;
        child.notes.kind = self.notes.kind;
        child.least_ms = self.least_ms;
        child.waited_before = self.waited();
        child.spent =
            Spent { request: self.spent.request, form: self.spent.form, is_extra: true, ..child.spent };
        child
    }

    fn waited(&self) -> Duration {
        self.waited_before + Duration::from_micros(self.notes.waited_micros)
    }

    /// The id of its first entry, for the processes that git starts later.
    pub fn entry(&self) -> Option<u64> {
        self.tickets.first().map(|ticket| ticket.id)
    }

    /// Makes this the pack stage of the operation that began with `first_entry`, and notes the `kind` of fetch.
    pub fn continue_from(&mut self, first_entry: Option<u64>, kind: RecordKind) {
        self.first_entry = first_entry;
        self.notes.kind = kind as u8;
        let Some(id) = first_entry else { return };
        let note = |notes: &mut Notes| {
            notes.kind = kind as u8;
            notes.has_pack_stage = 1;
        };
        if let Some(label) = self.update(|transaction| Ok(transaction.note(id, note))).flatten() {
            self.class = label.class();
            self.notes.has_budget = label.notes.has_budget;
            self.waited_before = Duration::from_micros(label.notes.waited_micros);
            self.overhead_before = Duration::from_micros(label.notes.overhead_micros.into());
        }
    }

    /// Checks the budget as a pack stage begins, and counts a clone. Only now is a fetch known to be a clone.
    pub fn draw(&mut self, kind: RecordKind) -> Verdict {
        let may_have_budget = if self.first_entry.is_some() {
            self.notes.has_budget != 0
        } else {
            self.setup.config.has_budgets()
        };
        if !may_have_budget {
            return Verdict::Go;
        }
        let operation = self.operation.clone();
        let Ok(connection) = self.connection() else { return Verdict::Go };
        let Standing { membership, allowance: Some(allowance), .. } = connection.identify(&operation) else {
            return Verdict::Go;
        };
        let is_a_clone = matches!(kind, RecordKind::Clone | RecordKind::ShallowClone);
        let is_enforcing = self.is_enforcing();
        let own = Entry::new(self.first_entry.unwrap_or(0), Pool::Hosting, State::Waiting, Moment::now());
        let own = Entry { class: membership.class, client: operation.client_key(), ..own };
        self.class = membership.name;
        self.notes.has_budget = 1;
        // A transaction starts over if its table is replaced, and the clone must be charged only once.
        let is_drawn = Cell::new(false);
        let drawn = self.update(|transaction| {
            if is_drawn.get() {
                return Ok(None);
            }
            let overdraft = allowance.draw(transaction, &own, is_a_clone)?;
            is_drawn.set(overdraft.is_none());
            let counters = &mut transaction.header.shared.pools[Pool::Hosting].interventions;
            match overdraft {
                Some(_) if is_enforcing => counters.over_budget += 1,
                Some(_) => counters.would_refuse += 1,
                None => {}
            }
            Ok(overdraft)
        });
        let Some(overdraft) = drawn else { return Verdict::Go };
        match overdraft {
            Some(overdraft) if is_enforcing => {
                self.note_end(End::OverBudget);
                return Verdict::Refuse(Refusal::from(overdraft).to_string());
            }
            Some(_) => self.notes.note_would(Would::Refuse),
            None => self.notes.has_drawn_a_clone = is_a_clone.into(),
        }
        Verdict::Go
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

    /// Hands over the notes on how the operation has waited so far, and on whether it was refused. This process
    /// then no longer records them.
    pub fn take_wait(&mut self) -> Notes {
        let mut fresh = Notes::of(&self.operation);
        fresh.kind = self.notes.kind;
        fresh.overhead_micros = self.notes.overhead_micros;
        fresh.has_budget = self.notes.has_budget;
        self.waited_before = self.waited();
        std::mem::replace(&mut self.notes, fresh)
    }

    /// Records the operation. `spent.cpu` is that of all its processes, of which ours is taken off here.
    pub fn finish(&mut self) {
        let overhead = self.overhead_before + Duration::from_micros(self.notes.overhead_micros.into());
        let spent = Spent { cpu: self.spent.cpu.map(|cpu| cpu.saturating_sub(overhead)), ..self.spent };
        let is_done = self.notes.end == End::Done as u8;
        let whole_ms = self.spent.cpu.map(|cpu| cpu.as_millis() as u32);
        let ticket = self.entry();
        let is_continued = self.first_entry.is_some();
        let entry = self.first_entry.or(ticket);
        let own = Label::new(&self.operation, &self.class, self.notes);
        let was_spared_a_trial =
            !self.is_enforcing() && self.tickets.iter().any(|ticket| ticket.is(Flags::LENT));
        let heavy_ms =
            spent.cpu.map(|cpu| cpu.as_millis() as u32).filter(|&ms| ms >= SMALL_MS && was_spared_a_trial);
        self.update(|transaction| {
            let mut label = own;
            if is_continued && let Some((id, cpu_ms)) = ticket.zip(heavy_ms) {
                for action in transaction.step_on(id, |seat| Event::Outgrew { seat, cpu_ms })? {
                    if let Action::Spared(would) = action {
                        label.notes.note_spared(would);
                    }
                }
            }
            if is_done && let Some((id, cpu_ms)) = ticket.zip(whole_ms) {
                transaction.step_on(id, |seat| Event::Finished { seat, cpu_ms })?;
            }
            if label.notes.has_budget != 0 {
                for id in [ticket, entry].into_iter().flatten() {
                    transaction.step_on(id, Event::Billed)?;
                }
            }
            let first = entry.and_then(|id| transaction.note(id, |notes| notes.is_recorded = 1));
            if is_continued && let Some(first) = first {
                label.notes.continue_from(&first.notes);
            }
            // If the first entry has gone, the operation was recorded when it went.
            let is_extra = spent.is_extra || is_continued && first.is_none();
            let spent = Spent { duration: Some(label.notes.age()), is_extra, ..spent };
            transaction.deferred.finished.push(Finished { label, spent });
            Ok(())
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

    /// The ceilings and the priority for the pack that has been admitted.
    pub fn terms(&self) -> Terms {
        let ticket = self.tickets.first();
        Terms {
            ceilings: self.general().ceilings,
            is_enforcing: self.is_enforcing(),
            niceness: ticket.map_or(0, |ticket| ticket.niceness),
            added_niceness: ticket.map_or(0, |ticket| self.added_niceness(ticket)),
            may_be_lowered: ticket.is_some() && self.is_enforcing(),
        }
    }

    /// What the `nice` key adds. It spares a fetch's light ticket and small work, which are meant to be quick.
    fn added_niceness(&self, ticket: &Entry) -> u8 {
        let applies = self.is_enforcing() && self.is_outermost && !ticket.yields() && !ticket.is(Flags::LENT);
        if applies { self.general().nice as u8 } else { 0 }
    }

    fn general(&self) -> &General {
        &self.connection.as_ref().map_or(self.setup, |connection| &connection.setup).config.general
    }

    /// Waits for every ticket that `stage` needs and does not have.
    pub fn enter(&mut self, stage: Stage, peer: &mut dyn Peer) -> Verdict {
        self.enter_with(stage, peer, !probe::is_one())
    }

    /// Like [`Admission::enter`], but leaves unless the tickets can be had at once.
    pub fn try_enter(&mut self, stage: Stage) -> Verdict {
        self.enter_with(stage, &mut NoPeer, false)
    }

    fn enter_with(&mut self, stage: Stage, peer: &mut dyn Peer, may_wait: bool) -> Verdict {
        if self.setup.is_off() {
            return Verdict::Go;
        }
        let charging = match self.plan() {
            Ok(plan) => plan.charging,
            Err(_) => self.setup.config.general.charging(false),
        };
        if stage == Stage::Connect {
            // The operation's kind is only now settled.
            self.notes = Notes::of(&self.operation);
        }
        let operation = self.operation.clone();
        let request = Request {
            operation: &operation,
            stage,
            charging,
            flags: if self.is_unpredictable { Flags::UNPREDICTABLE } else { Flags::empty() },
            may_wait,
            is_recorded: self.general().history.enabled,
            least_ms: if matches!(stage, Stage::SendCached | Stage::Follow) { 0 } else { self.least_ms },
            arrived: Instant::now(),
            waited_before: self.waited(),
        };
        let verdict = self.take_tickets(&request, peer);
        self.notes.add_wait(request.arrived.elapsed());
        let is_over = matches!(verdict, Verdict::Refuse(_)) || may_wait && matches!(verdict, Verdict::Left);
        if stage == Stage::Connect && is_over {
            self.finish();
        }
        verdict
    }

    /// Whether its pack has been let in on condition that it asks again at the end of each level.
    pub fn is_on_trial(&self) -> bool {
        self.tickets.iter().any(|ticket| ticket.is(Flags::ON_TRIAL))
    }

    /// Whether it has been let in as heavy work.
    pub fn is_taken_for_heavy(&self) -> bool {
        !self.tickets.iter().any(|ticket| ticket.is(Flags::LENT))
    }

    /// The CPU time that its work is known to need.
    pub fn least(&self) -> Duration {
        Duration::from_millis(self.least_ms.into())
    }

    /// Whether the operator has cancelled the operation while this process held its ticket.
    pub fn was_cancelled(&mut self) -> bool {
        let Some((id, connection)) = self.entry().zip(self.connection.as_mut()) else { return false };
        let _ = connection.files.table.peek();
        let Files { table, folder, .. } = &connection.files;
        let label = table.seats.find(id).and_then(|seat| Label::read(folder, seat, &table.seats[seat]));
        label.is_some_and(|label| label.notes.end == End::Cancelled as u8)
    }

    /// Says that its pack has proved to need `cpu`, and returns whether it may go on. If not, it must end the pack,
    /// [`Admission::release`] its tickets and enter again.
    pub fn outgrow(&mut self, cpu: Duration) -> bool {
        self.least_ms = self.least_ms.max(cpu.as_millis() as u32);
        let Some(id) = self.entry() else { return true };
        let cpu_ms = self.least_ms;
        let answer = self.update(|transaction| {
            let actions = transaction.step_on(id, |seat| Event::Outgrew { seat, cpu_ms })?;
            let must_wait = actions.iter().any(|action| matches!(action, Action::Answer(Decision::Wait(_))));
            Ok((transaction.seats.find(id).map(|seat| transaction.seats[seat]), must_wait))
        });
        let Some((Some(ticket), must_wait)) = answer else { return true };
        self.tickets[0] = ticket;
        !must_wait
    }

    fn take_tickets(&mut self, request: &Request, peer: &mut dyn Peer) -> Verdict {
        let Request { operation, stage, charging, .. } = *request;
        while let Some(mut pool) =
            operation.next_ticket(stage, &charging, self.tickets.last().map(|ticket| ticket.pool))
        {
            let outcome = surviving("admission", || self.wait(request, &mut pool, peer));
            if probe::is_one() {
                probe::reply(&outcome, self.is_enforcing());
                return Verdict::Left;
            }
            self.log(request, pool, &outcome);
            match outcome {
                Ok(Outcome::Admitted(ticket)) => self.tickets.push(ticket),
                Ok(Outcome::Covered) => break,
                Ok(Outcome::Refused(refusal)) => {
                    self.note_end(refusal.reason.into());
                    self.refusal = Some(refusal);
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
        let notes = self.notes;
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
        waiter.has_begun = match request.operation.kind {
            Kind::Gc => false,
            Kind::Walk => true,
            _ => connection.is_part_of_begun_work(request.operation.writes),
        };
        let outcome = waiter.run(connection, peer)?;
        *pool = waiter.pool;
        let is_by_use = connection.view().0.policy.rules(*pool).is_some_and(|rules| rules.by_use.is_some());
        if self.tickets.is_empty() {
            self.is_outermost = waiter.held.highest.is_none();
        }
        if let Outcome::Admitted(ticket) = &outcome
            && waiter.is_metered
            && !probe::is_one()
        {
            meter::start(self.setup, ticket.id);
        }
        // A pack stage and a gc's supervisor stay on, and use the table again. They lower only what they start.
        if let Outcome::Admitted(ticket) = &outcome
            && ticket.stage == Stage::Connect
            && self.is_enforcing()
        {
            self.lower_self(ticket, is_by_use);
        }
        self.class = waiter.standing.membership.name;
        self.spared = waiter.spared;
        self.notes = waiter.notes;
        Ok(outcome)
    }

    /// For a process that is about to become git, or a command.
    fn lower_self(&self, ticket: &Entry, is_by_use: bool) {
        let added = self.added_niceness(ticket);
        if (is_by_use || self.general().nice != 0) && ticket.kind != Kind::Command {
            priority::take_own_session_under_sshd();
        }
        priority::add_niceness(std::process::id(), added);
        if ticket.niceness > 0 && ticket.kind != Kind::Gc {
            // A push's hooks may start services, which must not inherit its priority.
            if !ticket.is_push() {
                priority::lower_self(std::process::id(), ticket.niceness);
            }
            priority::lower_own_session(ticket.niceness);
        }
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
            if let Some(connection) = &self.connection {
                connection.files.tickets.give_back(ticket.pool, ticket.id);
            }
            self.update(|transaction| transaction.reap_all(|entry| entry.id == ticket.id));
        }
    }

    pub fn count_cache(&mut self, add: impl Fn(&mut CacheCounters, &mut SeedCounters)) {
        self.update(|transaction| {
            add(&mut transaction.header.cache, &mut transaction.header.seeds);
            Ok(())
        });
    }

    /// For bookkeeping, whose failure is not worth reporting.
    fn update<T>(&mut self, change: impl Fn(&mut Transaction) -> std::io::Result<T>) -> Option<T> {
        self.connection().ok()?.transact(change).ok()
    }

    fn log(&self, request: &Request, pool: Pool, outcome: &Result<Outcome>) {
        let name: &str = match outcome {
            Ok(Outcome::Admitted(_)) => "admitted",
            Ok(Outcome::Covered) if request.stage != Stage::Connect => return,
            Ok(Outcome::Covered) => "nested",
            Ok(Outcome::Refused(refusal)) => refusal.reason.into(),
            Ok(Outcome::Left) if !request.may_wait || request.stage == Stage::Follow => return,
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
        if !recorded && let Ok(Outcome::Refused(refusal)) = outcome {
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
