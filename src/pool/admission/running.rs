//! The pool's side of a runner: the terms of a ticket, and the next ticket for work that has outgrown it.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::unistd::{SysconfVar, sysconf};

use super::{Admission, Oversight, Verdict};
use crate::config::Ceilings;
use crate::git::config::with_defaults;
use crate::history::End;
use crate::history::notes::Would;
use crate::policy::entry::Entry;
use crate::policy::fit;
use crate::policy::memory::LEAST_ALLOWANCE;
use crate::policy::operation::{Kind, Stage};
use crate::pool::ancestry::Ancestry;
use crate::pool::monitor::sampler::{self, Caller};
use crate::pool::outcome::{Outcome, Progress};
use crate::pool::peer::Peer;
use crate::pool::waiter::Waiter;
use crate::runner::{Runner, Scheduler, Stop, Terms, Use};
use crate::sys::fd::{self, PollFd};
use crate::sys::panic::surviving;

/// An operation that has been let in, with its client.
pub struct Admitted<'r, 'a> {
    admission: &'r mut Admission<'a>,
    peer: &'r mut dyn Peer,
}

/// The client of held work. The wait is also over if that work is killed.
struct OrItsEnd<'r> {
    peer: &'r mut dyn Peer,
    ended: Option<BorrowedFd<'r>>,
    has_ended: bool,
}

impl Peer for OrItsEnd<'_> {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        self.ended.iter().map(fd::for_input).chain(self.peer.poll_fds()).collect()
    }

    fn has_left(&mut self, events: &[bool]) -> bool {
        let (ours, theirs) = events.split_at(self.ended.iter().len());
        self.has_ended = ours.contains(&true);
        self.has_ended || self.peer.has_left(theirs)
    }

    fn has_given_up(&mut self) -> bool {
        self.peer.has_given_up()
    }

    fn can_be_refused(&self) -> bool {
        self.peer.can_be_refused()
    }

    fn tell(&mut self, progress: &Progress) {
        self.peer.tell(progress);
    }

    fn keep_alive(&mut self) -> Duration {
        self.peer.keep_alive()
    }
}

impl<'a> Admission<'a> {
    pub fn on_behalf_of<'r>(&'r mut self, peer: &'r mut dyn Peer) -> Admitted<'r, 'a> {
        Admitted { admission: self, peer }
    }

    /// The terms of the tickets that it has now.
    pub fn terms(&self) -> Terms {
        let ticket = self.tickets.first();
        Terms {
            allowance: ticket.and_then(Entry::allowance).map(|(cpu, memory)| Use { cpu, memory }),
            growth_after_sleep: ticket.filter(|ticket| !ticket.grows_while_idle()).map(|_| LEAST_ALLOWANCE),
            ceilings: if self.operation.kind == Kind::Fetch {
                self.general().ceilings
            } else {
                Ceilings::default()
            },
            is_enforcing: self.is_enforcing(),
            niceness: ticket.map_or(0, |ticket| ticket.niceness),
            // A step inherits it.
            added_niceness: ticket
                .filter(|ticket| ticket.stage != Stage::Step)
                .map_or(0, |ticket| self.added_niceness(ticket)),
            may_be_lowered: ticket.is_some() && self.is_enforcing(),
            may_lock: self.oversight != Oversight::Holds,
            git_parameters: self.git_parameters.clone(),
        }
    }

    /// For a pack that has just got its ticket.
    pub(super) fn fit_to_the_host(&mut self) {
        let Some(connection) = &mut self.connection else { return };
        let (plan, files) = connection.view();
        let memory = files.table.header.shared.load.for_all_work(&files.table.seats);
        let all_cpus = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(1) as u64;
        self.git_parameters =
            with_defaults(fit::settings(memory, plan.cpus, all_cpus), &self.setup.state_dir);
    }

    /// Notes what `runner` has seen of the work, which it may have had to `stop`.
    pub fn note_run(&mut self, runner: &Runner, stop: Option<&Stop>) {
        self.most_memory = runner.used.memory;
        if runner.was_spared {
            self.notes.note_would(Would::End);
        }
        match stop {
            Some(Stop::Abandoned) => self.note_end(End::Left),
            Some(Stop::Ceiling(_)) => self.note_end(End::Ceiling),
            Some(Stop::Refused(_)) => self.note_end(End::Failed),
            None => {}
        }
    }
}

impl Scheduler for Admitted<'_, '_> {
    fn terms(&self) -> Terms {
        self.admission.terms()
    }

    fn client(&self) -> Vec<PollFd<'_>> {
        self.peer.poll_fds()
    }

    fn is_abandoned(&mut self, events: &[bool]) -> bool {
        events.contains(&true) && self.peer.has_left(events) || self.peer.has_given_up()
    }

    fn goes_on_for_others(&mut self) -> bool {
        self.peer.has_others()
    }

    fn ask(
        &mut self,
        used: Use,
        ended: Option<BorrowedFd>,
        hold: &mut dyn FnMut() -> bool,
    ) -> Result<(), Stop> {
        let Self { admission, peer } = self;
        // A ticket of a higher pool is kept. Whoever waits for that one is idle, and so holds up no waiter here.
        let mut higher = std::mem::take(&mut admission.tickets).into_iter();
        let Some(ticket) = higher.next() else { return Ok(()) };
        let operation = admission.operation.clone();
        let (request, ancestry) = (admission.request(&operation, ticket.stage), Ancestry::default());
        let mut peer = OrItsEnd { peer: *peer, ended, has_ended: false };
        let mut was_held = false;
        let mut hold = || {
            was_held = true;
            hold()
        };
        let outcome = surviving("admission", || {
            let mut waiter = Waiter::new(&request, &ancestry, ticket.pool, admission.notes)
                .outgrown(ticket.id, used, &mut hold);
            let connection = admission.connection()?;
            sampler::run_due_checks(connection, Caller::Arrival { entering: Some(ticket.pool) })?;
            let outcome = waiter.run(connection, &mut peer)?;
            admission.is_lent = waiter.is_lent;
            admission.spared = waiter.spared;
            admission.notes = waiter.notes;
            Ok(outcome)
        });
        let outcome = if peer.has_ended { Ok(Outcome::Covered) } else { outcome };
        if was_held {
            admission.notes.add_wait(request.arrived.elapsed());
        }
        if was_held || admission.spared.is_some() || !matches!(outcome, Ok(Outcome::Admitted(_))) {
            admission.log(&request, ticket.pool, &outcome);
        }
        let verdict = admission.take_in(outcome, ticket.stage);
        admission.tickets.extend(higher);
        match verdict {
            None | Some(Verdict::Go) => Ok(()),
            Some(Verdict::Refuse(reason)) => Err(Stop::Refused(reason)),
            Some(Verdict::Left) => Err(Stop::Abandoned),
        }
    }
}
