//! Getting the tickets for each stage of an operation. `on_error` is applied to faults here.

mod draw;
mod record;
mod running;
mod unticketed;

use std::ffi::OsString;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::ancestry::Ancestry;
use super::budgets::Purpose;
use super::connection::Connection;
use super::driver::Transaction;
use super::meter::Meter;
use super::monitor::sampler::{self, Caller};
use super::outcome::{Outcome, Refusal};
use super::peer::{NoPeer, Peer};
use super::request::Request;
use super::waiter::Waiter;
use super::{meter, probe};
use crate::config::{General, Mode, OnError, Plan};
use crate::history::notes::Notes;
use crate::history::{End, Record};
use crate::host::priority;
use crate::log::ledger::{Ledger, Topic};
use crate::policy::class;
use crate::policy::entry::Entry;
use crate::policy::level::SMALL_MS;
use crate::policy::machine::{Decision, Event};
use crate::policy::operation::{Kind, Operation, Stage};
use crate::policy::pool::Pool;
use crate::setup::Setup;
use crate::sys::fd::has_room_above_git;
use crate::sys::panic::surviving;
use crate::sys::process::family_cpu;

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

/// What this process does for the work that it gets tickets for.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Oversight {
    /// It becomes that work.
    None,
    /// It stays on as a runner, but the work may write, and is never stopped.
    Counts,
    /// The work is a program that may take locks, as git's own workers do not.
    HoldsUnlessLocked,
    Holds,
}

/// One operation's dealings with the pools, in one process.
pub struct Admission<'a> {
    pub setup: &'a Setup,
    pub operation: Operation,
    pub oversight: Oversight,
    pub meter: Meter,
    pub is_metered: bool,
    purpose: Purpose,
    /// Whether it was let in as small work beside heavy work.
    is_lent: bool,
    /// The most memory that a runner has seen its work hold.
    most_memory: u64,
    git_parameters: Option<OsString>,
    /// How long the operation has waited in earlier processes.
    waited_before: Duration,
    connection: Option<Connection>,
    /// The tickets of the present stage, each as it was granted.
    tickets: Vec<Entry>,
    /// Whether no ancestor holds a ticket. Priority is inherited, so only then is it set.
    is_outermost: bool,
    /// Whether an ancestor's ticket may cover it.
    may_ride: bool,
    class: String,
    pub notes: Notes,
    /// The id of the operation's first entry, if an earlier process made that entry.
    first_entry: Option<u64>,
    /// The CPU time that our code has used in the operation's earlier processes.
    overhead_before: Duration,
    pub record: Record<'static>,
    /// What would have become of its last request, if the mode were not `observe`.
    spared: Option<Decision>,
    /// Why it was refused, unless that was for a fault of ours.
    pub refusal: Option<Refusal>,
}

impl<'a> Admission<'a> {
    pub fn new(setup: &'a Setup, operation: Operation) -> Self {
        Self {
            notes: Notes::of(&operation),
            purpose: Purpose::Other,
            is_lent: false,
            most_memory: 0,
            git_parameters: None,
            // A gc outlives the push that started it.
            may_ride: operation.kind != Kind::Gc,
            waited_before: Duration::ZERO,
            first_entry: None,
            overhead_before: Duration::ZERO,
            record: Record::default(),
            setup,
            operation,
            oversight: Oversight::None,
            meter: Meter::Detached,
            is_metered: false,
            connection: None,
            tickets: Vec::new(),
            is_outermost: true,
            class: class::DEFAULT.into(),
            spared: None,
            refusal: None,
        }
    }

    /// For a forked process, which must not use its parent's files: a descriptor's copy shares its `flock`. What it does
    /// is an extra cost of the operation, and says nothing of the next one's size.
    pub fn for_a_seed(&self) -> Self {
        let mut child = Self::new(self.setup, Operation { is_predictable: false, ..self.operation.clone() });
        child.oversight = self.oversight;
        child.may_ride = false;
        child.notes.kind = self.notes.kind;
        child.record.extra = true;
        child
    }

    fn waited(&self) -> Duration {
        self.waited_before + Duration::from_micros(self.notes.waited_micros)
    }

    /// The id of its first entry, for the processes that git starts later.
    pub fn entry(&self) -> Option<u64> {
        self.tickets.first().map(|ticket| ticket.id)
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

    /// Whether `hosting` goes by use and size. Otherwise a ticket is held from start to end, and nothing is ever stopped.
    pub fn is_by_use(&mut self) -> bool {
        self.plan()
            .is_ok_and(|plan| plan.policy.rules(Pool::Hosting).is_some_and(|rules| rules.by_use.is_some()))
    }

    /// What the `nice` key adds. It spares a fetch's light ticket and small work, which are meant to be quick.
    fn added_niceness(&self, ticket: &Entry) -> u8 {
        let applies = self.is_enforcing() && self.is_outermost && !ticket.is_light() && !self.is_lent;
        if applies { self.general().nice as u8 } else { 0 }
    }

    fn general(&self) -> &General {
        &self.connection.as_ref().map_or(self.setup, |connection| &connection.setup).config.general
    }

    /// Waits for every ticket that `stage` needs and does not have.
    pub fn enter(&mut self, stage: Stage, peer: &mut dyn Peer) -> Verdict {
        let verdict = self.enter_with(stage, peer, !probe::is_one());
        let is_unticketed = matches!(verdict, Verdict::Go) && self.tickets.is_empty() && !self.setup.is_off();
        if is_unticketed && self.operation.writes && self.connection.is_some() {
            // The ticket on which it rides may be a reader's, for which no backup waits.
            self.operation.exempt = true;
            return self.wait_for_pauses(peer);
        }
        verdict
    }

    /// Swaps the tickets of a pack that has been built for a reader's, since its client may be slow.
    pub fn go_on_sending(&mut self) {
        self.release(true);
        let operation = self.operation.clone();
        let request = Request { is_under_way: true, ..self.request(&operation, Stage::SendCached) };
        self.take_tickets(&request, &mut NoPeer);
    }

    /// Like [`Admission::enter`], but leaves unless the tickets can be had at once.
    pub fn try_enter(&mut self, stage: Stage) -> Verdict {
        self.enter_with(stage, &mut NoPeer, false)
    }

    fn enter_with(&mut self, stage: Stage, peer: &mut dyn Peer, may_wait: bool) -> Verdict {
        if self.setup.is_off() {
            return Verdict::Go;
        }
        if stage == Stage::Connect {
            // The operation's kind is only now settled.
            self.notes = Notes::of(&self.operation);
        }
        let operation = self.operation.clone();
        let request = Request { may_wait, ..self.request(&operation, stage) };
        let verdict = self.take_tickets(&request, peer);
        self.notes.add_wait(request.arrived.elapsed());
        let is_over = matches!(verdict, Verdict::Refuse(_)) || may_wait && matches!(verdict, Verdict::Left);
        if stage == Stage::Connect && is_over {
            self.finish(None);
        }
        verdict
    }

    fn request<'r>(&mut self, operation: &'r Operation, stage: Stage) -> Request<'r> {
        let charging = match self.plan() {
            Ok(plan) => plan.charging,
            Err(_) => self.setup.config.general.charging(false),
        };
        Request {
            operation,
            stage,
            charging,
            has_runner: self.oversight != Oversight::None,
            may_hold: self.oversight >= Oversight::HoldsUnlessLocked && self.is_by_use(),
            may_wait: true,
            is_under_way: false,
            is_recorded: self.general().history.enabled,
            purpose: match (stage, operation.kind) {
                (Stage::Connect, Kind::Listing | Kind::Fetch) => Purpose::MaybeFiles,
                _ => self.purpose,
            },
            // What an operator or git asks a ticket for is never small.
            least_ms: if matches!(operation.kind, Kind::Command | Kind::Gc) { SMALL_MS } else { 0 },
            continues: self
                .first_entry
                .filter(|_| self.operation.kind != Kind::Push)
                .zip(Some(self.notes.kind)),
            arrived: Instant::now(),
            waited_before: self.waited(),
        }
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
            // A step that is let in at once is no decision of its own.
            if stage != Stage::Step
                || self.notes.waited_for != 0
                || !matches!(outcome, Ok(Outcome::Admitted(_)))
            {
                self.log(request, pool, &outcome);
            }
            if let Some(verdict) = self.take_in(outcome, stage) {
                return verdict;
            }
        }
        Verdict::Go
    }

    /// `None` if it has got the ticket.
    fn take_in(&mut self, outcome: Result<Outcome>, stage: Stage) -> Option<Verdict> {
        Some(match outcome {
            Ok(Outcome::Admitted(ticket)) => {
                self.tickets.push(ticket);
                return None;
            }
            Ok(Outcome::Covered) => Verdict::Go,
            Ok(Outcome::Refused(refusal)) => {
                self.note_end(refusal.reason.into());
                self.refusal = Some(refusal);
                Verdict::Refuse(refusal.to_string())
            }
            Ok(Outcome::Left) => {
                if stage == Stage::Connect {
                    self.note_end(End::Left);
                }
                Verdict::Left
            }
            Err(error) => Verdict::after_error(self.setup, &error),
        })
    }

    /// Waits for one ticket. `pool` is corrected if the tickets of ancestors call for another.
    fn wait(&mut self, request: &Request, pool: &mut Pool, peer: &mut dyn Peer) -> Result<Outcome> {
        let (notes, may_ride, meter) = (self.notes, self.may_ride, self.meter);
        let connection = self.connection()?;
        let ancestry = match request.stage {
            _ if !may_ride => Ancestry::default(),
            Stage::Step => Ancestry::of_a_step(&connection.files.tickets),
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
        match &outcome {
            Outcome::Admitted(ticket) if probe::is_one() => {
                probe::try_queueing(connection.folder(), ticket.id)?
            }
            Outcome::Admitted(ticket) if waiter.is_metered && meter == Meter::Detached => {
                meter::start(connection, ticket.id)
            }
            _ => {}
        }
        if self.tickets.is_empty() {
            self.is_outermost = waiter.held.highest.is_none();
            self.is_lent = waiter.is_lent;
        }
        // A runner and a gc's supervisor stay on, and use the table again. They lower only what they start.
        if let Outcome::Admitted(ticket) = &outcome
            && ticket.stage == Stage::Connect
            && !request.has_runner
            && self.is_enforcing()
        {
            self.lower_self(ticket, is_by_use);
        }
        let builds_a_pack = matches!(request.stage, Stage::BuildPack | Stage::BuildCached);
        if builds_a_pack && is_by_use && matches!(outcome, Outcome::Admitted(_)) && self.is_enforcing() {
            self.fit_to_the_host();
        }
        self.operation.exempt |= waiter.held.is_exempt;
        self.class = waiter.standing.membership.name;
        self.spared = waiter.spared;
        self.is_metered = waiter.is_metered;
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
                priority::lower_self(ticket.niceness);
            }
            priority::lower_own_session(ticket.niceness);
        }
    }

    /// Returns the present stage's tickets before this process ends. If its work `is_done`, the scheduler learns what that took.
    pub fn release(&mut self, is_done: bool) {
        let tickets = std::mem::take(&mut self.tickets);
        let Some(first) = tickets.first() else { return };
        let (cpu_ms, memory) = (family_cpu().as_millis() as u32, self.most_memory);
        if let Some(connection) = &self.connection {
            tickets.iter().for_each(|ticket| connection.files.tickets.give_back(ticket.pool, ticket.id));
        }
        self.update(|transaction| {
            if is_done {
                transaction.step_on(first.id, |seat| Event::Finished { seat, cpu_ms, memory })?;
            }
            transaction.reap_all(|entry| tickets.iter().any(|ticket| ticket.id == entry.id))
        });
    }

    /// For bookkeeping, whose failure is not worth reporting.
    fn update<T>(&mut self, change: impl Fn(&mut Transaction) -> std::io::Result<T>) -> Option<T> {
        self.connection().ok()?.transact(change).ok()
    }
}
