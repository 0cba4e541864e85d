//! Waiting for one ticket.
//!
//! A waiter visits the table, sleeps, and visits again, until a visit has an outcome. A visit may be run twice, if
//! the table is replaced under it, so all that it must remember is in the waiter's [`WaitPhase`].

use std::io;
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::os::unix::process::parent_id;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::ancestry::{AncestorsTickets, Ancestry};
use super::connection::{Connection, Standing};
use super::driver::Transaction;
use super::monitor::sampler::{self, Caller};
use super::monitor::watcher::Watcher;
use super::notices::Notices;
use super::outcome::{Outcome, Refusal, rounded_up};
use super::peer::Peer;
use super::request::Request;
use super::sleep::{Sleeper, Woken};
use super::store::labels::Labels;
use super::store::wake::{self, WakeFifo};
use super::store::writers;
use super::{meter, probe};
use crate::history::notes::Notes;
use crate::host::process::{self, cpu_time};
use crate::policy::backlog::keys_of_its_crowd;
use crate::policy::buckets::Buckets;
use crate::policy::budget::{Overdraft, Resource};
use crate::policy::class::Membership;
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::flood;
use crate::policy::load::LOAD_EVERY;
use crate::policy::machine::{Action, Decision, Event};
use crate::policy::operation::{Kind, Stage, Way};
use crate::policy::pool::Pool;
use crate::policy::rules::Rules;
use crate::policy::seats::Seats;
use crate::policy::table::RefuseReason;
use crate::runner::Use;
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;
use crate::sys::process::{children_cpu, own_cpu};

/// A time-out may be endless, and a deadline cannot be.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);
/// A full queue is searched for dead waiters at most this often, so that refusals stay quick.
const WAITERS_CHECKED_EVERY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
enum WaitPhase {
    Asking,
    /// It has a ticket, and its work has used this much: more than that ticket allows.
    Outgrown(Use),
    /// Its peer has left, and its entry is yet to be removed.
    Leaving,
    /// It has taken the ticket's lock. That counts only if the table it was granted in is still the table.
    Holding,
}

enum Visit {
    Done(Outcome),
    Wait { entry: Entry, timeout: Duration },
}

pub struct Waiter<'a> {
    request: &'a Request<'a>,
    ancestry: &'a Ancestry,
    phase: WaitPhase,
    /// The pool that it asks, and the tickets that its ancestors hold. Its first visit settles both.
    pub pool: Pool,
    pub held: AncestorsTickets,
    /// Whether it is part of work that a pause does not hold up.
    pub has_begun: bool,
    /// Its lock among the writers, once it has its ticket.
    writer: Option<OwnedFd>,
    pub standing: Standing,
    /// Whether it was let in as small work beside heavy work. This is known only if the `nice` key is set.
    pub is_lent: bool,
    is_nice: bool,
    /// Stops its work, if that is running. Work that cannot be stopped is let in.
    hold: Option<&'a mut dyn FnMut() -> bool>,
    must_go_on: bool,
    can_be_refused: bool,
    /// Whether it is to have a meter.
    pub is_metered: bool,
    /// What would have kept it waiting or refused it, if the mode were not `observe`.
    pub spared: Option<Decision>,
    /// For its entry. It is read before the table is locked, since `/proc` can be slow.
    birth: Option<NonZeroU32>,
    pub notes: Notes,
    /// 0 until it has had an entry.
    id: u64,
    is_lowered: bool,
    /// What the other processes that are measured with it had used when it arrived.
    cpu_before: Duration,
    /// What this process had used just before its present visit.
    own_cpu: Duration,
    fifo: Option<WakeFifo>,
    /// Present while this process is the watcher.
    watcher: Option<Watcher>,
    notices: Notices,
}

impl<'a> Waiter<'a> {
    /// `pool` is the pool that the waiter will ask, unless an ancestor holds a ticket.
    pub fn new(request: &'a Request<'a>, ancestry: &'a Ancestry, pool: Pool, notes: Notes) -> Self {
        Self {
            request,
            ancestry,
            phase: WaitPhase::Asking,
            pool,
            held: AncestorsTickets::default(),
            has_begun: false,
            writer: None,
            standing: Standing::default(),
            is_lent: false,
            is_nice: false,
            hold: None,
            must_go_on: request.is_under_way,
            can_be_refused: true,
            is_metered: false,
            spared: None,
            birth: if request.operation.way == Way::Run { process::birth("self") } else { None },
            notes,
            id: 0,
            is_lowered: false,
            cpu_before: children_cpu() + relay_cpu(request.stage),
            own_cpu: Duration::ZERO,
            fifo: None,
            watcher: None,
            notices: Notices::since(request.arrived),
        }
    }

    /// Makes this a waiter for the next ticket of the entry `id`, whose work has `used` all that the last allows.
    pub fn outgrown(self, id: u64, used: Use, hold: &'a mut dyn FnMut() -> bool) -> Self {
        Self { id, phase: WaitPhase::Outgrown(used), has_begun: true, hold: Some(hold), ..self }
    }

    /// Once admitted, this process holds the ticket until it ends, through any `exec`.
    pub fn run(&mut self, connection: &mut Connection, peer: &mut dyn Peer) -> Result<Outcome> {
        let outcome = self.wait(connection, peer);
        std::mem::forget(self.writer.take());
        outcome
    }

    fn wait(&mut self, connection: &mut Connection, peer: &mut dyn Peer) -> Result<Outcome> {
        let mut edits = None;
        self.is_lowered = connection.files.table.is_lowered;
        self.can_be_refused = peer.can_be_refused();
        self.is_nice = connection.setup.config.general.nice != 0;
        loop {
            if edits != Some(connection.edits) {
                edits = Some(connection.edits);
                self.standing = connection.identify(self.request.operation);
                self.notes.has_budget = self.standing.allowance.is_some().into();
            }
            self.own_cpu = own_cpu();
            let (entry, timeout) = match connection.transact(|transaction| self.visit(transaction))? {
                Visit::Done(outcome) => return Ok(outcome),
                Visit::Wait { entry, timeout } => (entry, timeout),
            };
            if self.hold.take().is_some_and(|hold| !hold()) {
                self.must_go_on = true;
                continue;
            }
            let mut deadline =
                Instant::now() + timeout.saturating_sub(self.request.waited()).min(LONGEST_SLEEP);
            if let Some(watcher) = &mut self.watcher {
                let (plan, files) = connection.view();
                let period =
                    plan.pools().map(|(_, pool)| pool.rules.interval).fold(LOAD_EVERY, Duration::min);
                deadline = deadline.min(watcher.next_tick(period, files.table.header.next_look));
            } else {
                // If every waiter kept its copy of the queue, their memory would grow with the square of its length.
                connection.files.table.seats = Seats::default();
            }
            if let Some(fifo) = &self.fifo {
                let sleeper =
                    Sleeper { entry, fifo, watcher: self.watcher.as_mut(), notices: &mut self.notices };
                if sleeper.sleep(connection, peer, deadline) == Woken::PeerHasLeft {
                    self.phase = WaitPhase::Leaving;
                }
            }
            connection.refresh_config();
            connection.follow_the_folder()?;
            if self.watcher.is_some() {
                sampler::run_due_checks(connection, Caller::Watcher)?;
            }
        }
    }

    fn visit(&mut self, transaction: &mut Transaction) -> io::Result<Visit> {
        let Request { operation, stage, ref charging, may_wait, .. } = *self.request;
        transaction.own_id = self.id;
        let has_outgrown = matches!(self.phase, WaitPhase::Outgrown(_));
        match self.phase {
            WaitPhase::Outgrown(Use { cpu, memory }) => {
                transaction.tickets.give_back(self.pool, self.id);
                let cpu_ms = cpu.as_millis() as u32;
                transaction.step_on(self.id, |seat| Event::Outgrew { seat, cpu_ms, memory })?;
                self.phase = WaitPhase::Asking;
            }
            WaitPhase::Leaving => {
                if stage != Stage::Follow {
                    transaction.header.shared.pools[self.pool].counters.departed += 1;
                }
                return self.leave(transaction, Outcome::Left);
            }
            WaitPhase::Holding => {
                transaction.tickets.give_back(self.pool, self.id);
                self.writer = None;
                self.phase = WaitPhase::Asking;
            }
            WaitPhase::Asking => {}
        }
        if transaction.header.watcher == self.id && self.id != 0 {
            transaction.read_backlog_after(LOAD_EVERY * 9 / 10)?;
        }
        let own_seat = transaction.find(self.id);
        let is_a_waiter = |&seat: &usize| {
            !transaction.seats[seat].holds_lock() && transaction.seats[seat].state != State::Ended
        };
        let kept = own_seat.filter(is_a_waiter);
        let is_new = kept.is_none();
        if is_new {
            if let Some(stale) = own_seat {
                transaction.step(Event::Left(stale))?;
            }
            self.held = self.ancestry.enter(transaction, stage)?;
            if let Some((first, kind)) = self.request.continues {
                transaction.note(first, |notes| (notes.kind, notes.has_pack_stage) = (kind, 1));
            }
            match operation.next_ticket(stage, charging, self.held.highest) {
                Some(pool) => self.pool = pool,
                None => return self.leave(transaction, Outcome::Covered),
            }
        }
        let policy = transaction.plan.map(|plan| &plan.policy);
        let Some((policy, rules)) = policy.and_then(|policy| Some((policy, policy.rules(self.pool)?))) else {
            return self.leave(transaction, Outcome::Covered);
        };
        let seat = match kept {
            Some(seat) => seat,
            None => self.join(transaction)?,
        };
        let Membership { class, exempt, .. } = self.standing.membership;
        let is_relabelled = is_new || class != transaction.seats[seat].class;
        let is_exempt = exempt || operation.exempt || self.held.is_exempt || self.must_go_on;
        let has_begun = transaction.seats[seat].has_begun() || self.request.is_under_way;
        let is_blocked = self.standing.blocked_for.is_some() && !has_begun;
        transaction.step(Event::Classified { seat, class, is_exempt, is_blocked })?;
        let overdraft = if has_begun { None } else { self.overdraft(transaction, seat)? };
        if overdraft.is_some() {
            transaction.step(Event::Overdrew(seat))?;
        }
        let is_new = is_new || has_outgrown;
        if is_new {
            self.read_rivals(transaction, rules, seat)?;
        }
        self.clear_the_dead(transaction, rules, seat, is_new)?;

        let waited = self.request.waited();
        let mut decision = Decision::Admit;
        for action in transaction.step(Event::Asked { seat, waited, is_new, may_wait })? {
            match action {
                Action::Answer(answer) => decision = answer,
                Action::Spared(would) => self.spared = Some(would),
                Action::HeldUp(reason) => {
                    self.notes.note_hold_up(reason, transaction.header.shared.load.busy(transaction.now))
                }
                _ => {}
            }
        }
        if let Some(would) = self.spared {
            self.notes.note_spared(would);
        }
        let entry = transaction.seats[seat];
        match decision {
            Decision::Admit => {
                let shared = &transaction.header.shared;
                self.is_lent = self.is_nice
                    && Buckets::new(self.pool, rules, shared, transaction.seats, transaction.now)
                        .is_lent(shared, &entry);
                Ok(Visit::Done(Outcome::Admitted(self.take_ticket(transaction, seat)?)))
            }
            Decision::Wait(_) if !may_wait => self.leave(transaction, Outcome::Left),
            // A follower can still build the pack itself, and a forge's walk runs with no ticket.
            Decision::Refuse(RefuseReason::Timeout | RefuseReason::QueueFull)
                if stage == Stage::Follow || operation.kind == Kind::Walk || !self.can_be_refused =>
            {
                self.leave(transaction, Outcome::Covered)
            }
            Decision::Refuse(reason) => {
                let mut refusal = refuse(transaction, &entry, reason, waited);
                match (reason, overdraft) {
                    (RefuseReason::Blocked, _) => {
                        refusal.retry_after = self.standing.blocked_for.map_or(Duration::MAX, rounded_up)
                    }
                    (RefuseReason::OverBudget, Some(overdraft)) => refusal = overdraft.into(),
                    _ => {}
                }
                self.leave(transaction, Outcome::Refused(refusal))
            }
            Decision::Wait(_) => {
                if is_relabelled {
                    self.write_label(transaction.labels, seat, &entry);
                }
                if self.fifo.as_ref().is_none_or(WakeFifo::is_unlinked) {
                    self.fifo = Some(WakeFifo::create(transaction.folder, self.id)?);
                }
                self.watcher = Watcher::take_duty(self.watcher.take(), transaction)?;
                Ok(Visit::Wait { entry, timeout: policy.timeout(self.pool, entry.is(Flags::PAUSED)) })
            }
        }
    }

    /// Other work may have used the budget up during the wait. Work that has begun to run may finish.
    fn overdraft(&self, transaction: &mut Transaction, seat: usize) -> io::Result<Option<Overdraft>> {
        let (entry, stage) = (transaction.seats[seat], self.request.stage);
        let Some(allowance) = &self.standing.allowance else { return Ok(None) };
        if stage == Stage::Follow {
            return Ok(None);
        }
        if self.pool != Pool::Refs {
            let ration = allowance.ration(transaction)?;
            transaction.step(Event::Rationed(seat, ration))?;
        }
        let overdraft = allowance.draw(transaction, &entry, self.request.purpose)?;
        // A pack that is only sent takes no CPU time, but building it may just have taken the last.
        Ok(overdraft.filter(|overdraft| stage != Stage::SendCached || overdraft.resource == Resource::Bytes))
    }

    fn join(&mut self, transaction: &mut Transaction) -> io::Result<usize> {
        // Dead waiters are left to the watcher.
        transaction.reap_some(|entry| !entry.is_queued())?;
        if transaction.header.shared.pause.since != Moment::NEVER {
            // Reads pass while a push runs, so a push that has ended must not seem to be running.
            transaction.reap_all(|entry| entry.is_push() && entry.holds_lock())?;
        }
        if self.id == 0 {
            self.id = transaction.now.0.max(transaction.header.last_id + 1);
            transaction.own_id = self.id;
        }
        let mut entry = self.request.entry(self.id, self.pool, transaction.now);
        entry.flags.set(Flags::CONTINUES, self.held.was_admitted || self.has_begun);
        entry.flags.set(Flags::LOWERED, self.is_lowered);
        entry.niceness = self.held.niceness;
        entry.birth = self.birth;
        entry.payer = self.standing.allowance.as_ref().map_or(0, |allowance| allowance.payer.short_key());
        transaction.add(entry)
    }

    fn write_label(&self, labels: &Labels, seat: usize, entry: &Entry) {
        let mut notes = self.notes;
        notes.add_wait(self.request.arrived.elapsed());
        labels.write(seat, entry, notes.with_names(self.request.operation, &self.standing.membership.name));
    }

    /// The front is enough for a newcomer, unless its crowd may be in the backlog, or a full queue is to refuse somebody.
    fn read_rivals(&self, transaction: &mut Transaction, rules: &Rules, seat: usize) -> io::Result<()> {
        let (entry, unread) = (transaction.seats[seat], transaction.seats.unread());
        if Pool::all().all(|pool| unread.waiting[pool] == 0) {
            return Ok(());
        }
        if rules.by_use.is_some() && !flood::is_in_a_crowd(transaction.seats, transaction.flows, &entry) {
            transaction.read_backlog_for(keys_of_its_crowd(&entry))?;
        }
        if unread.waiting[self.pool] > 0 && self.may_overflow(transaction, rules) {
            transaction.step(Event::Asked { seat, waited: Duration::ZERO, is_new: true, may_wait: false })?;
            if transaction.seats[seat].is_queued() {
                transaction.read_backlog()?;
            }
        }
        Ok(())
    }

    fn may_overflow(&self, transaction: &Transaction, rules: &Rules) -> bool {
        transaction.seats.queued(self.pool) > rules.queue_max || rules.http_workers.is_some()
    }

    /// Before an entry is refused or left to wait unwatched, makes sure that no dead entries are in its way.
    fn clear_the_dead(
        &mut self,
        transaction: &mut Transaction,
        rules: &Rules,
        seat: usize,
        is_new: bool,
    ) -> io::Result<()> {
        if transaction.header.watcher == self.id {
            self.watcher.get_or_insert_default().reap_ended(transaction)?;
        }
        let is_first_waiter = is_new && transaction.header.shared.pools[self.pool].queued == 0;
        let checks_waiters = is_new
            && self.may_overflow(transaction, rules)
            && transaction.now.since(transaction.header.waiters_checked) >= WAITERS_CHECKED_EVERY;
        if !checks_waiters && !is_first_waiter && self.request.waited() < rules.timeout {
            return Ok(());
        }
        transaction.schedule()?;
        if !transaction.seats[seat].is_queued() {
            return Ok(());
        }
        if checks_waiters {
            transaction.header.waiters_checked = transaction.now;
            transaction.reap_all(|entry| entry.pool == self.pool)?;
        } else {
            transaction.reap_all(|entry| entry.pool == self.pool && entry.counts() && !entry.is_dormant())?;
        }
        Ok(())
    }

    /// Takes the kernel's lock, counts the admission, and returns the entry as it then stands.
    fn take_ticket(&mut self, transaction: &mut Transaction, seat: usize) -> io::Result<Entry> {
        let (folder, entry, header) = (transaction.folder, transaction.seats[seat], &mut *transaction.header);
        transaction.tickets.take(self.pool, self.id)?;
        self.phase = WaitPhase::Holding;
        if entry.is(Flags::WRITES) && !writers::is_inherited(folder) {
            self.writer = Some(writers::join(folder)?);
        }
        let counters = &mut header.shared.pools[self.pool].counters;
        if probe::is_one() {
            // It is no client, and so is neither counted nor recorded.
            self.notes.is_recorded = 1;
        } else if entry.has_begun() {
            counters.waited_micros += self.request.arrived.elapsed().as_micros() as u64;
        } else {
            counters.count_admission(self.request.arrived.elapsed());
        }
        if !entry.is(Flags::CONTINUES) && !probe::is_one() {
            header.ways[self.request.operation.way as usize].note(self.request.operation);
        }
        // The end of any other work is seen by a later stage, by its runner or by its supervisor.
        let ends_unseen = entry.stage == Stage::Connect
            && !self.request.has_runner
            && !matches!(entry.kind, Kind::Push | Kind::Gc | Kind::Command | Kind::Program);
        self.is_metered =
            ends_unseen && self.request.is_recorded && meter::take_turn(header, &entry, Moment::now());
        if !self.request.is_under_way {
            self.notes.overhead_micros = self.own_cpu.as_micros().try_into().unwrap_or(u32::MAX);
        }
        // Held work has its label, in which others may have made notes.
        if entry.cpu_ms == 0 {
            self.write_label(transaction.labels, seat, &entry);
        }
        self.remove_fifo(folder);
        let overhead_ms = (self.own_cpu + self.cpu_before).as_millis() as u32;
        transaction.step(Event::TookUp { seat, overhead_ms })?;
        Ok(transaction.seats[seat])
    }

    fn leave(&mut self, transaction: &mut Transaction, outcome: Outcome) -> io::Result<Visit> {
        transaction.step_on(self.id, Event::Left)?;
        self.remove_fifo(transaction.folder);
        Ok(Visit::Done(outcome))
    }

    fn remove_fifo(&mut self, folder: &Folder) {
        if self.fifo.take().is_some() {
            wake::remove(folder, self.id);
        }
    }
}

/// Work whose output goes through a service is measured together with that process.
fn relay_cpu(stage: Stage) -> Duration {
    if stage.is_relayed() { cpu_time(parent_id()).unwrap_or_default() } else { Duration::ZERO }
}

/// Counts a refusal, and works out when the client should come back.
fn refuse(transaction: &mut Transaction, entry: &Entry, reason: RefuseReason, waited: Duration) -> Refusal {
    *transaction.header.shared.pools[entry.pool].refused(reason) += u64::from(!probe::is_one());
    let now = transaction.now;
    let pause = transaction.header.shared.pause;
    let passes = entry.is(Flags::CONTINUES)
        || pause.lets_reads_in != 0 && !entry.flags.intersects(Flags::WRITES | Flags::PAUSED);
    let pause = if passes { None } else { pause.remaining(now) };
    let backlog = match pause {
        Some(Duration::MAX) => Duration::from_secs(60),
        Some(left) => left,
        None => transaction
            .seats
            .queue(entry.pool)
            .map(|(_, other)| now.since(other.since))
            .max()
            .unwrap_or_default(),
    };
    // Spread by id, so that clients refused together do not come back together.
    let retry_after = Duration::from_secs(backlog.as_secs().clamp(5, 3600) + entry.id % 5);
    Refusal { reason, resource: None, paused: pause.is_some(), waited, retry_after }
}
