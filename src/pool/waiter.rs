//! Waiting for one ticket.
//!
//! A waiter visits the table, sleeps, and visits again, until a visit has an outcome. A visit may be run twice, if
//! the table is replaced under it, so all that it must remember is in the waiter's [`Phase`].

use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::ancestry::{Ancestry, Held};
use super::connection::Connection;
use super::monitor::sampler::{self, Caller};
use super::monitor::watcher::{Watcher, is_watched};
use super::notices::Notices;
use super::outcome::{Outcome, Refusal};
use super::peer::Peer;
use super::store::header::Header;
use super::store::labels::Label;
use super::store::notes::Notes;
use super::store::tickets::Tickets;
use super::store::wake::{self, WakeFifo};
use super::store::writers;
use super::transaction::Transaction;
use crate::config::Mode;
use crate::policy::class::Membership;
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::headroom::LOAD_EVERY;
use crate::policy::operation::{Charging, Operation, Stage};
use crate::policy::pool::Pool;
use crate::policy::scheduler::{Decision, RefuseReason, Scheduler};
use crate::policy::seats::Seats;
use crate::sys::clock::Moment;
use crate::sys::fd;
use crate::sys::folder::Folder;
use crate::sys::process::trim_heap;
use crate::text::fingerprint;

/// A time-out may be endless, and a deadline cannot be.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);
/// A full queue is searched for dead waiters at most this often, so that refusals stay quick.
const WAITERS_CHECKED_EVERY: Duration = Duration::from_millis(250);

/// One stage's request for its next ticket.
pub struct Request<'a> {
    pub operation: &'a Operation,
    pub stage: Stage,
    pub charging: Charging,
    pub flags: Flags,
    /// If not, it leaves unless it gets a ticket at once.
    pub may_wait: bool,
    /// The time-out runs from here.
    pub arrived: Instant,
}

#[derive(Clone, Copy)]
enum Phase {
    /// It has no entry.
    Arriving,
    Queued {
        seat: usize,
    },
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
    phase: Phase,
    /// The pool that it asks of, and what was held above it, once it has looked.
    pub pool: Pool,
    pub held: Held,
    /// Whether it is part of work that a pause does not hold up.
    pub has_begun: bool,
    /// Its lock among the writers, once it has its ticket.
    writer: Option<OwnedFd>,
    pub membership: Membership,
    /// How long it stays blocked, if it is.
    blocked_for: Option<Duration>,
    /// What would have kept it waiting or refused it, if the mode were not `observe`.
    pub spared: Option<Decision>,
    pub notes: Notes,
    /// 0 until it has had an entry.
    id: u64,
    fifo: Option<WakeFifo>,
    /// Present while this process is the watcher.
    watcher: Option<Watcher>,
    notices: Notices,
}

impl<'a> Waiter<'a> {
    /// `pool` is the one that it will ask of, unless an ancestor holds a ticket.
    pub fn new(request: &'a Request<'a>, ancestry: &'a Ancestry, pool: Pool, notes: Notes) -> Self {
        Self {
            request,
            ancestry,
            phase: Phase::Arriving,
            pool,
            held: Held::default(),
            has_begun: false,
            writer: None,
            membership: Membership::default(),
            blocked_for: None,
            spared: None,
            notes,
            id: 0,
            fifo: None,
            watcher: None,
            notices: Notices::since(request.arrived),
        }
    }

    /// Once admitted, this process holds the ticket until it ends, through any `exec`.
    pub fn run(&mut self, connection: &mut Connection, peer: &mut dyn Peer) -> Result<Outcome> {
        let outcome = self.wait(connection, peer);
        std::mem::forget(self.writer.take());
        outcome
    }

    fn wait(&mut self, connection: &mut Connection, peer: &mut dyn Peer) -> Result<Outcome> {
        let mut edits = None;
        loop {
            if edits.replace(connection.edits) != Some(connection.edits) {
                (self.membership, self.blocked_for) = connection.identify(self.request.operation);
            }
            let (entry, timeout) = match connection.transact(|transaction| self.visit(transaction))? {
                Visit::Done(outcome) => return Ok(outcome),
                Visit::Wait { entry, timeout } => (entry, timeout),
            };
            let arrived = self.request.arrived;
            let mut deadline = arrived + timeout.min(arrived.elapsed() + LONGEST_SLEEP);
            if let Some(watcher) = &mut self.watcher {
                let intervals = connection.view().0.pools().map(|(_, pool)| pool.rules.interval);
                deadline = deadline.min(watcher.next_tick(intervals.fold(LOAD_EVERY, Duration::min)));
            } else {
                // If every waiter kept its copy of the queue, their memory would grow with the square of its length.
                connection.files.table.seats = Seats::default();
                trim_heap();
            }
            self.sleep(connection, &entry, peer, deadline);
            connection.refresh_config();
            connection.follow_the_folder()?;
            if self.watcher.is_some() {
                sampler::run_due_checks(connection, Caller::Watcher)?;
            } else if let Some(outcome) = self.claim(connection)? {
                return Ok(outcome);
            }
        }
    }

    fn visit(&mut self, transaction: &mut Transaction) -> io::Result<Visit> {
        transaction.own_id = self.id;
        let seat = transaction.seats.find(self.id);
        match self.phase {
            Phase::Leaving => {
                transaction.header.pools[self.pool].counters.departed += 1;
                return Ok(self.leave(transaction, seat, Outcome::Left));
            }
            Phase::Holding => {
                transaction.tickets.give_back(self.pool, self.id);
                self.writer = None;
                self.phase = Phase::Arriving;
            }
            Phase::Arriving | Phase::Queued { .. } => {}
        }
        let kept = seat.filter(|&seat| {
            !transaction.seats[seat].holds_lock() && transaction.seats[seat].state != State::Ended
        });
        if kept.is_none() {
            seat.inspect(|&seat| transaction.seats.free(seat));
            let Request { operation, stage, charging, .. } = self.request;
            self.held = self.ancestry.enter(transaction, *stage)?;
            match operation.next_ticket(*stage, charging, self.held.highest) {
                Some(pool) => self.pool = pool,
                None => return Ok(self.leave(transaction, None, Outcome::Covered)),
            }
        }
        let mode = transaction.plan.map_or(Mode::Off, |plan| plan.mode);
        let Some(scheduler) = transaction.scheduler(self.pool).filter(|_| mode != Mode::Off) else {
            return Ok(self.leave(transaction, kept, Outcome::Covered));
        };
        let seat = kept.map_or_else(|| self.join(transaction, &scheduler), Ok)?;
        let is_relabelled = self.apply_membership(transaction, seat) || kept.is_none();
        self.schedule(transaction, &scheduler, seat, kept.is_none())?;

        let waited = self.request.arrived.elapsed();
        let mut decision = scheduler.decide(transaction.seats, &transaction.seats[seat], waited);
        let was_held_up = self.notes.waited_for != 0;
        if !matches!(decision, Decision::Admit) && !was_held_up {
            let reason = scheduler.wait_reason(&scheduler.usage(transaction.seats), &transaction.seats[seat]);
            self.notes.note_hold_up(reason, scheduler.load.busy(transaction.now));
        }
        if mode == Mode::Observe
            && !matches!(decision, Decision::Admit | Decision::Refuse(RefuseReason::Cancelled))
        {
            self.spared =
                Some(spare(transaction, &scheduler, seat, std::mem::replace(&mut decision, Decision::Admit)));
        }
        self.spared.inspect(|&decision| self.notes.note_spared(decision));
        let entry = transaction.seats[seat];
        if is_relabelled || decision == Decision::Admit {
            self.write_label(transaction.folder, seat, &entry);
        }
        match decision {
            Decision::Admit => {
                let outcome =
                    self.take_ticket(transaction.folder, transaction.tickets, transaction.header, &entry)?;
                transaction.seats.set_state(seat, State::Running);
                Ok(self.leave(transaction, None, outcome))
            }
            _ if !self.request.may_wait && entry.is_queued() => {
                Ok(self.leave(transaction, Some(seat), Outcome::Left))
            }
            Decision::Refuse(reason) => {
                let mut refusal = refuse(transaction, &entry, reason, waited);
                if reason == RefuseReason::Blocked {
                    refusal.retry_after = self.blocked_for.unwrap_or(Duration::MAX);
                }
                Ok(self.leave(transaction, Some(seat), Outcome::Refused(refusal)))
            }
            Decision::Wait(_) => {
                if self.fifo.as_ref().is_none_or(WakeFifo::is_unlinked) {
                    self.fifo = Some(WakeFifo::create(transaction.folder, self.id)?);
                }
                self.phase = Phase::Queued { seat };
                self.watcher = Watcher::take_duty(self.watcher.take(), transaction)?;
                Ok(Visit::Wait { entry, timeout: scheduler.rules.timeout })
            }
        }
    }

    fn join(&mut self, transaction: &mut Transaction, scheduler: &Scheduler) -> io::Result<usize> {
        let Request { operation, stage, mut flags, .. } = *self.request;
        transaction.reap_some()?;
        if self.id == 0 {
            self.id = transaction.now.0.max(transaction.header.last_id + 1);
            transaction.own_id = self.id;
        }
        transaction.reserve(self.id)?;
        if scheduler.paused {
            // Reads pass while a push runs, so one that has ended must not seem to.
            let pushes = transaction.seats.holders().filter(|(_, entry)| entry.is_push());
            let seats: Vec<usize> = pushes.map(|(seat, _)| seat).collect();
            seats.into_iter().try_for_each(|seat| transaction.reap(seat))?;
        }
        flags.set(Flags::CONTINUES, self.held.was_admitted || self.has_begun);
        flags.set(Flags::WRITES, operation.writes);
        let entry = Entry {
            kind: operation.kind,
            stage,
            flags,
            class: self.membership.class,
            is_cgi: operation.is_cgi,
            client: operation.client_key(),
            repo: operation.repo_key(),
            pid: std::process::id(),
            cost_key: operation.cost_key(),
            ..Entry::new(self.id, self.pool, State::Waiting, transaction.now)
        };
        Ok(scheduler.enqueue(&transaction.header.pools[self.pool].turns, transaction.seats, entry))
    }

    /// Brings its entry into line with its class and the blocks, which may have changed while it waited.
    /// Returns whether its class has.
    fn apply_membership(&self, transaction: &mut Transaction, seat: usize) -> bool {
        let (operation, entry) = (self.request.operation, transaction.seats[seat]);
        let mut updated = Entry { class: self.membership.class, ..entry };
        updated.flags.set(Flags::EXEMPT, operation.exempt || self.membership.exempt);
        if entry.is_queued() && self.blocked_for.is_some() {
            updated.state = State::Blocked;
        }
        if updated != entry {
            transaction.seats.replace(seat, Some(updated));
        }
        self.membership.class != entry.class
    }

    fn write_label(&self, folder: &Folder, seat: usize, entry: &Entry) {
        let mut notes = self.notes;
        notes.add_wait(self.request.arrived.elapsed());
        Label::new(self.request.operation, &self.membership.name, notes).write(folder, seat, entry);
    }

    /// Grants what can be granted. Before an entry is refused or left to wait unwatched, makes sure that it is not
    /// the dead who are in its way.
    fn schedule(
        &mut self,
        transaction: &mut Transaction,
        scheduler: &Scheduler,
        seat: usize,
        is_new: bool,
    ) -> io::Result<()> {
        if transaction.seats[seat].state == State::Unresponsive {
            transaction.seats.set_state(seat, State::Waiting);
        }
        if transaction.header.watcher == self.id {
            self.watcher.get_or_insert_default().reap_ended(transaction)?;
        }
        transaction.dispatch()?;
        let is_first_waiter = is_new && transaction.header.pools[self.pool].queued == 0;
        let has_timed_out = self.request.arrived.elapsed() >= scheduler.rules.timeout;
        if transaction.seats[seat].is_queued() && (is_first_waiter || has_timed_out) {
            transaction.reap_holders(|entry| entry.pool == self.pool)?;
            transaction.dispatch()?;
        }
        if is_new && !has_timed_out && self.request.may_wait {
            make_room(transaction, scheduler, seat)
        } else {
            Ok(())
        }
    }

    /// Takes up a grant, if there is one and all is in order. A granted entry counts against the limit already, so
    /// this changes nothing for anybody else, and touches only the header and one seat however long the queue is.
    fn claim(&mut self, connection: &mut Connection) -> Result<Option<Outcome>> {
        connection.files.locked(|files| {
            let Phase::Queued { seat } = self.phase else { return Ok(None) };
            let own = files
                .table
                .read_seat(seat)?
                .filter(|entry| (entry.id, entry.state) == (self.id, State::Granted));
            let Some(entry) = own else { return Ok(None) };
            let outcome =
                self.take_ticket(&files.folder, &mut files.tickets, &mut files.table.header, &entry)?;
            self.remove_fifo(&files.folder);
            self.write_label(&files.folder, seat, &entry);
            files.table.write_seat(seat, Some(&Entry { state: State::Running, ..entry }))?;
            files.table.write_header().map(|()| Some(outcome))
        })
    }

    /// Takes the kernel's lock and counts the admission. The caller marks the entry as running.
    fn take_ticket(
        &mut self,
        folder: &Folder,
        tickets: &mut Tickets,
        header: &mut Header,
        entry: &Entry,
    ) -> io::Result<Outcome> {
        tickets.take(self.pool, self.id)?;
        self.phase = Phase::Holding;
        if entry.is(Flags::WRITES) && !writers::is_inherited(folder) {
            self.writer = Some(writers::join(folder)?);
        }
        header.pools[self.pool].counters.count_admission(self.request.arrived.elapsed());
        if !entry.is(Flags::CONTINUES) {
            let seen = &mut header.ways[self.request.operation.way as usize];
            (seen.count, seen.last) = (seen.count + 1, Moment::now());
        }
        Ok(Outcome::Admitted(*entry))
    }

    fn leave(&mut self, transaction: &mut Transaction, seat: Option<usize>, outcome: Outcome) -> Visit {
        seat.inspect(|&seat| transaction.seats.free(seat));
        self.remove_fifo(transaction.folder);
        Visit::Done(outcome)
    }

    fn remove_fifo(&mut self, folder: &Folder) {
        if self.fifo.take().is_some() {
            wake::remove(folder, self.id);
        }
    }

    /// Sleeps until `deadline`, or until there is a reason to visit the table.
    fn sleep(&mut self, connection: &mut Connection, entry: &Entry, peer: &mut dyn Peer, deadline: Instant) {
        let Some(fifo) = &self.fifo else { return };
        while self.notices.give_due(connection, entry, peer) {
            let until_check = time_until_check(self.id, &connection.files.table.header);
            let until_due = deadline.min(self.notices.next).saturating_duration_since(Instant::now());
            let timeout = until_due.min(until_check).min(peer.keep_alive());
            let mut fds = peer.poll_fds();
            let peers = fds.len();
            fds.push(fd::for_input(fifo));
            fds.extend(self.watcher.iter().flat_map(Watcher::poll_fds));
            let events = fd::wait(fds, timeout);
            let (peers, ours) = events.split_at(peers);
            self.watcher.iter_mut().for_each(|watcher| watcher.note_events(&ours[1..]));
            let must_visit = if !peers.contains(&true) {
                ours.contains(&true) || Instant::now() >= deadline || !is_queue_healthy(connection, fifo)
            } else if peer.has_left(peers) {
                self.phase = Phase::Leaving;
                true
            } else {
                ours.contains(&true) || Instant::now() >= deadline
            };
            if must_visit {
                return fifo.drain();
            }
        }
    }
}

/// If `newcomer` has made the queue too long, evicts the waiter that must go, which may be the newcomer.
fn make_room(transaction: &mut Transaction, scheduler: &Scheduler, newcomer: usize) -> io::Result<()> {
    if scheduler.overflow(transaction.seats, newcomer).is_none() {
        return Ok(());
    }
    if transaction.now.since(transaction.header.waiters_checked) >= WAITERS_CHECKED_EVERY {
        transaction.header.waiters_checked = transaction.now;
        let in_pool = transaction.seats.iter().filter(|(_, entry)| entry.pool == scheduler.pool);
        let seats: Vec<usize> = in_pool.map(|(seat, _)| seat).collect();
        seats.into_iter().try_for_each(|seat| transaction.reap(seat))?;
        transaction.dispatch()?;
    }
    let Some(victim) = scheduler.overflow(transaction.seats, newcomer) else { return Ok(()) };
    transaction.seats.set_state(victim, State::Evicted);
    transaction.wake(victim).map(drop)
}

/// Lets an entry in against the scheduler's `decision`, and counts that. Those let in like this stand for the queue.
fn spare(transaction: &mut Transaction, scheduler: &Scheduler, seat: usize, decision: Decision) -> Decision {
    let (entry, now) = (transaction.seats[seat], transaction.now);
    let queue = transaction
        .seats
        .counted()
        .filter(|other| other.pool == entry.pool && other.is(Flags::WOULD_WAIT))
        .count();
    let decision = match decision {
        Decision::Wait(_) if queue >= scheduler.rules.queue_max as usize => {
            Decision::Refuse(RefuseReason::QueueFull)
        }
        decision => decision,
    };
    let counters = &mut transaction.header.pools[entry.pool].interventions;
    *if matches!(decision, Decision::Wait(_)) {
        &mut counters.would_wait
    } else {
        &mut counters.would_refuse
    } += 1;
    transaction.seats.replace(
        seat,
        Some(Entry { state: State::Granted, since: now, flags: entry.flags | Flags::WOULD_WAIT, ..entry }),
    );
    decision
}

/// Counts a refusal, and works out when the client should come back.
fn refuse(transaction: &mut Transaction, entry: &Entry, reason: RefuseReason, waited: Duration) -> Refusal {
    *transaction.header.pools[entry.pool].refused(reason) += 1;
    let now = transaction.now;
    let pause = transaction.header.pause.remaining(now).filter(|_| !entry.is(Flags::CONTINUES));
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
    Refusal { reason, paused: pause.is_some(), waited, retry_after }
}

/// Every waiter checks the queue's health now and then: together about 50 times a second at most. Each has its own
/// moment in the round, so that those who arrived together do not all sleep together.
fn time_until_check(id: u64, header: &Header) -> Duration {
    let round = (Pool::all().map(|pool| header.pools[pool].queued).sum::<u64>() * 20_000).max(400_000);
    let moment = fingerprint(&id.to_ne_bytes()) % round;
    Duration::from_micros(round - (Moment::now().0 + moment) % round)
}

/// Whether the files are in place, the config is unchanged and the watcher is at work. Takes no lock.
fn is_queue_healthy(connection: &mut Connection, fifo: &WakeFifo) -> bool {
    !fifo.is_unlinked()
        && !connection.refresh_config()
        && !connection.files.table.is_unlinked()
        && connection.files.table.read_header().is_ok()
        && is_watched(&connection.files.table.header, &connection.files.folder, Moment::now())
}
