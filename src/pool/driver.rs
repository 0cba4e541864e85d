//! The driver of the state machine. Under the table's lock, it turns what the kernel knows into events, such as who has
//! died, and carries out the actions that follow, such as waking those who have been granted a ticket.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::sync::LazyLock;
use std::time::Duration;

use super::store::files::{Files, is_alive};
use super::store::header::{Header, MAX_SEATS};
use super::store::labels::Labels;
use super::store::takeover::OldTable;
use super::store::tickets::Tickets;
use super::store::wake::{self, Waker};
use super::store::{self, seats};
use crate::config::{Mode, Plan};
use crate::history::notes::Notes;
use crate::history::{End, Record, RecordKind, seconds};
use crate::host::process::is_receive_pack;
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::front::{self, Front};
use crate::policy::machine::{self, Action, Event, GRANT_LAPSES};
use crate::policy::operation::{Kind, Stage};
use crate::policy::order::Flows;
use crate::policy::pool::Pool;
use crate::policy::rules::Policy;
use crate::policy::seats::Seats;
use crate::policy::table::Table;
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;

/// The most seats that one arrival checks for life, unless it has to wait. To check one, the kernel searches all tickets.
const REAPED_AT_ONCE: usize = 4;
/// The most wake FIFOs that are held open, to be written once the lock is free.
const MOST_DEFERRED: usize = 16;

/// Ended entries are recorded once there are this many, or the first is this old.
const RECORDED_AT_ONCE: u64 = 12;
const RECORDED_WITHIN: Duration = Duration::from_secs(2);
/// The watcher chooses the front anew whenever it is older than a reading of the load. If there is none, anybody does after this long.
const FRONT_LASTS: Duration = Duration::from_millis(250);
/// For an operator's command. With no pool on, the state machine decides nothing.
static NO_POLICY: LazyLock<Policy> = LazyLock::new(Policy::default);

/// What is left to do once the lock is free.
#[derive(Default)]
pub struct Deferred {
    pub wakers: Vec<Waker>,
    pub finished: Vec<(Notes, Record<'static>)>,
}

pub struct Transaction<'a> {
    pub header: &'a mut Header,
    pub seats: &'a mut Seats,
    pub flows: &'a mut Flows,
    pub tickets: &'a mut Tickets,
    pub labels: &'a Labels,
    pub folder: &'a Folder,
    /// `None` for an operator's command. Its config need not be the clients', so it grants nothing.
    pub plan: Option<&'a Plan>,
    pub now: Moment,
    /// The id of this process's own entry; 0 if it has none.
    pub own_id: u64,
    pub deferred: &'a mut Deferred,
    table: &'a File,
    /// Whether there is a new holder that somebody waits behind, and whether anything has happened since tickets were last granted.
    has_granted: bool,
    must_schedule: bool,
    old_table: Option<OldTable>,
}

impl<'a> Transaction<'a> {
    /// The table must be locked, and must just have been read.
    pub fn begin(
        files: &'a mut Files,
        plan: Option<&'a Plan>,
        deferred: &'a mut Deferred,
    ) -> io::Result<Self> {
        let mut transaction = Self {
            header: &mut files.table.header,
            seats: &mut files.table.seats,
            flows: &mut files.table.flows,
            tickets: &mut files.tickets,
            labels: &files.labels,
            folder: &files.folder,
            plan,
            now: Moment::now(),
            own_id: 0,
            deferred,
            table: &files.table.file,
            has_granted: false,
            must_schedule: true,
            old_table: None,
        };
        transaction.read_backlog_after(FRONT_LASTS)?;
        if transaction.header.needs_repair != 0 {
            transaction.old_table = OldTable::open(transaction.folder);
            transaction.repair()?;
        }
        if let Some(plan) = plan {
            transaction.header.conform(plan);
            transaction.header.is_unenforced = (plan.mode != Mode::Enforce).into();
        }
        Ok(transaction)
    }

    /// Reads the rest of the table, if only its front has been read.
    pub fn read_backlog(&mut self) -> io::Result<()> {
        if self.seats.backlog().is_some() {
            seats::read_the_rest(self.table, self.header, self.seats)?;
            self.must_schedule = true;
        }
        Ok(())
    }

    /// The same, if the front was chosen this long ago.
    pub fn read_backlog_after(&mut self, age: Duration) -> io::Result<()> {
        let is_old = self.seats.backlog().is_some_and(|backlog| self.now.since(backlog.made) >= age);
        if is_old { self.read_backlog() } else { Ok(()) }
    }

    /// The same, if the backlog may have an entry with one of the `keys`.
    pub fn read_backlog_for(&mut self, keys: impl IntoIterator<Item = u32>) -> io::Result<()> {
        let may_have = |key: u32| store::front::may_have(self.table, key);
        if self.seats.backlog().is_some() && keys.into_iter().any(may_have) {
            self.read_backlog()
        } else {
            Ok(())
        }
    }

    /// The seat of the entry `id`, even if that is in the backlog.
    pub fn find(&mut self, id: u64) -> Option<usize> {
        self.seats.find(id).or_else(|| {
            let may_be_unread = (1..=self.seats.unread().last_id).contains(&id);
            self.read_backlog_for(may_be_unread.then_some(id as u32)).ok()?;
            self.seats.find(id)
        })
    }

    /// Gives the state machine an event, wakes the waiters that it names, and returns its other actions.
    pub fn step(&mut self, event: Event) -> io::Result<Vec<Action>> {
        let table = Table { shared: &mut self.header.shared, flows: self.flows, seats: self.seats };
        let mut actions =
            machine::step(table, self.plan.map_or(&NO_POLICY, |plan| &plan.policy), event, self.now);
        self.must_schedule = match event {
            Event::Schedule => false,
            // Its own pool has just been scheduled.
            Event::Asked { seat, .. } => {
                self.must_schedule
                    && Pool::all().any(|pool| pool != self.seats[seat].pool && self.seats.queued(pool) > 0)
            }
            Event::TookUp { .. } => self.must_schedule,
            _ => true,
        };
        for action in actions.extract_if(.., |action| matches!(action, Action::Wake(_))) {
            let Action::Wake(seat) = action else { continue };
            self.has_granted |=
                self.seats.get(seat).is_some_and(|entry| entry.counts() && self.seats.queued(entry.pool) > 0);
            self.wake(seat)?;
        }
        Ok(actions)
    }

    /// Like [`Transaction::step`], for an event about the entry `id`. Does nothing if that entry has ended or gone.
    pub fn step_on(&mut self, id: u64, event: impl FnOnce(usize) -> Event) -> io::Result<Vec<Action>> {
        let seat = self.find(id).filter(|&seat| self.seats[seat].state != State::Ended);
        seat.map_or(Ok(Vec::new()), |seat| self.step(event(seat)))
    }

    /// Grants every ticket that can be granted. One that went to a dead waiter is granted again.
    pub fn schedule(&mut self) -> io::Result<()> {
        while self.must_schedule {
            self.step(Event::Schedule)?;
        }
        Ok(())
    }

    /// Grants whatever has become possible, and makes sure that a queue has a watcher. Returns a new front if the whole of
    /// a long table has been read.
    pub fn finish(mut self) -> io::Result<Option<Front>> {
        self.schedule()?;
        if front::is_worn(self.seats) {
            self.read_backlog()?;
            self.schedule()?;
        }
        let Header { ended, first_ended, .. } = *self.header;
        if let Some(plan) = self.plan {
            if ended >= RECORDED_AT_ONCE || ended > 0 && self.now.since(first_ended) >= RECORDED_WITHIN {
                self.record_ended()?;
            }
            self.header.next_look =
                machine::by_urgency(self.seats, &plan.policy).map(|(due, _)| due).min().unwrap_or_default();
        }
        self.header.owes_renice = self.seats.holders().any(|(_, entry)| entry.is_owed_a_renice()).into();
        // After an operator's command, the granting is left to the watcher.
        let mut has_news = self.plan.is_none() || self.has_granted;
        for pool in Pool::all() {
            let state = &mut self.header.shared.pools[pool];
            let queued = self.seats.queued(pool);
            has_news |= queued > 0 && state.queued == 0;
            state.queued = queued.into();
        }
        if let Some(old_table) = self.old_table.take() {
            self.header.needs_repair = old_table.hand_on(self.folder, self.header).into();
        }
        let has_watcher = match self.watchers_seat() {
            Some(seat) if has_news => self.wake(seat)?,
            Some(_) => true,
            None => false,
        };
        if !has_watcher {
            self.appoint_watcher()?;
        }
        self.seats.trim();
        let plan = self.plan.filter(|_| self.seats.backlog().is_none());
        let table = Table { shared: &mut self.header.shared, flows: self.flows, seats: self.seats };
        Ok(plan.and_then(|plan| front::choose(&table, &plan.policy, self.header.watcher, self.now)))
    }

    /// Returns the entry's seat. Fails if the table is full, which ends the transaction with nothing written.
    pub fn add(&mut self, entry: Entry) -> io::Result<usize> {
        self.header.last_id = self.header.last_id.max(entry.id);
        self.step_on(entry.id, Event::Left)?;
        if self.seats.count() >= MAX_SEATS {
            return Err(io::Error::other("the table is full"));
        }
        self.step(Event::Arrived(entry))?;
        self.seats.find(entry.id).ok_or(io::ErrorKind::NotFound.into())
    }

    /// Wakes a waiter. If it is dead, frees its seat and returns false.
    fn wake(&mut self, seat: usize) -> io::Result<bool> {
        let Some(entry) = self.seats.get(seat).filter(|entry| entry.state != State::Ended) else {
            return Ok(false);
        };
        if entry.id != self.own_id {
            match Waker::open(self.folder, entry.id)? {
                Some(waker) if self.deferred.wakers.len() < MOST_DEFERRED => self.deferred.wakers.push(waker),
                Some(waker) => waker.wake(),
                None => {
                    self.remove_dead(seat)?;
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn remove_dead(&mut self, seat: usize) -> io::Result<()> {
        let entry = self.seats[seat];
        if !entry.holds_lock() {
            wake::remove(self.folder, entry.id);
        }
        if entry.stage == Stage::Connect {
            if !entry.holds_lock() || entry.state == State::Yielded {
                self.labels.update(seat, &entry, |notes| notes.note_end(End::Left));
            }
            self.header.ended += 1;
            if self.header.ended == 1 {
                self.header.first_ended = self.now;
            }
        }
        self.step(Event::Died(seat)).map(drop)
    }

    /// Frees the seats of ended entries, and has a record made for each whose operation has none.
    pub fn record_ended(&mut self) -> io::Result<()> {
        let ended = self.seats.iter().filter(|(_, entry)| entry.state == State::Ended);
        for (seat, entry) in ended.map(|(seat, entry)| (seat, *entry)).collect::<Vec<_>>() {
            self.step(Event::Left(seat))?;
            if let Some(mut notes) = self.labels.read(seat, &entry).filter(|notes| notes.is_recorded == 0) {
                let ran = (entry.ended != Moment::NEVER).then(|| entry.ended.since(entry.since));
                let metered = Duration::from_micros(notes.metered_micros.into());
                let ran = if metered.is_zero() { ran } else { Some(metered) };
                let duration = ran.map(|ran| seconds(ran + Duration::from_micros(notes.waited_micros)));
                let form = (notes.kind == RecordKind::Listing as u8).then_some(entry.cost_key);
                notes.expected_millis = entry.charged_ms;
                self.deferred.finished.push((notes, Record { duration, form, ..Record::default() }));
            }
        }
        self.header.ended = 0;
        Ok(())
    }

    /// Changes the notes of the entry `id`, and returns them.
    pub fn note(&mut self, id: u64, change: impl FnOnce(&mut Notes)) -> Option<Notes> {
        let seat = self.find(id)?;
        self.labels.update(seat, &self.seats[seat], change)
    }

    /// Frees a seat if its process has ended, and takes back a grant that has lapsed.
    pub fn reap(&mut self, seat: usize) -> io::Result<()> {
        let Some(&entry) =
            self.seats.get(seat).filter(|entry| entry.id != self.own_id && entry.state != State::Ended)
        else {
            return Ok(());
        };
        if !is_alive(&entry, self.tickets, self.folder)? {
            self.remove_dead(seat)?;
        } else if entry.state == State::Granted && self.now.since(entry.since) > GRANT_LAPSES {
            self.step(Event::FellSilent(seat))?;
        }
        Ok(())
    }

    /// Reaps the entries that are `wanted`.
    pub fn reap_all(&mut self, wanted: impl Fn(&Entry) -> bool) -> io::Result<()> {
        let seats: Vec<usize> =
            self.seats.iter().filter(|(_, entry)| wanted(entry)).map(|(seat, _)| seat).collect();
        seats.into_iter().try_for_each(|seat| self.reap(seat))
    }

    /// Reaps a few of the entries that are `wanted`, in rotation. Nobody frees a seat when its work ends, so this bounds the table.
    pub fn reap_some(&mut self, wanted: impl Fn(&Entry) -> bool) -> io::Result<()> {
        let round = self.seats.round_from(self.header.reap_cursor as usize);
        let seats: Vec<usize> =
            round.filter(|&seat| self.seats.get(seat).is_none_or(&wanted)).take(REAPED_AT_ONCE).collect();
        self.header.reap_cursor = self.header.reap_cursor.wrapping_add(seats.len() as u64);
        seats.into_iter().try_for_each(|seat| self.reap(seat))
    }

    /// `None` if there is no watcher, or it has left the queue.
    pub fn watchers_seat(&self) -> Option<usize> {
        self.seats.find(self.header.watcher).filter(|&seat| self.seats[seat].is_queued())
    }

    /// Appoints the youngest waiter: it stays longest, so the watch changes hands least.
    fn appoint_watcher(&mut self) -> io::Result<()> {
        self.header.watcher = 0;
        let youngest = |seats: &Seats| {
            let waiters = seats.iter().filter(|(_, entry)| entry.is_queued());
            waiters
                .max_by_key(|(_, entry)| (entry.state == State::Waiting, !entry.is(Flags::LOWERED), entry.id))
                .map(|(seat, _)| seat)
        };
        while Pool::all().any(|pool| self.seats.queued(pool) > 0) {
            let Some(seat) = youngest(self.seats) else {
                self.read_backlog()?;
                continue;
            };
            if self.wake(seat)? {
                self.header.watcher = self.seats[seat].id;
                self.header.heartbeat = self.now;
                break;
            }
        }
        Ok(())
    }

    /// Rebuilds the entries from what the kernel knows, after damage, a replacement or an upgrade.
    fn repair(&mut self) -> io::Result<()> {
        let known: BTreeSet<(u64, bool)> = self
            .seats
            .iter()
            .filter(|(_, entry)| entry.state != State::Ended)
            .map(|(_, entry)| (entry.id, entry.holds_lock()))
            .collect();
        let unknown = self.tickets.all()?.into_iter().filter(|&(_, id, _)| !known.contains(&(id, true)));
        let mut holders: Vec<Entry> = unknown
            .map(|(pool, id, pid)| Entry {
                pid: pid.unwrap_or(0),
                flags: Flags::WRITES,
                kind: if pid.is_some_and(is_receive_pack) { Kind::Push } else { Kind::Command },
                ..Entry::new(id, pool, State::Running, self.now)
            })
            .collect();
        if let Some(old_table) = &self.old_table {
            old_table.describe(&mut holders);
        }
        for entry in holders {
            self.add(entry)?;
        }
        // A waiter that finds its entry gone makes a new one, under its old id but with a new turn.
        for id in wake::ids(self.folder)? {
            self.header.last_id = self.header.last_id.max(id);
            match Waker::open(self.folder, id)? {
                Some(waker) if !known.contains(&(id, false)) => waker.wake(),
                Some(_) => {}
                None => wake::remove(self.folder, id),
            }
        }
        self.header.needs_repair = 0;
        Ok(())
    }
}
