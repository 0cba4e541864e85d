//! A request's whole stay: from arrival, through its sleep in the queue, to its outcome.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Pools;
use super::bell::Bell;
use super::lineage::Lineage;
use super::request::{Outcome, Presence, Progress, Request, Ticket};
use super::sampler::Caller;
use super::step::{Step, Visitor};
use super::watch::{Watcher, is_watched};
use crate::policy::headroom::GLANCE;
use crate::sys::clock::Moment;
use crate::sys::fd::{self, Watch};
use crate::text::fingerprint;

const FIRST_NOTICE: Duration = Duration::from_secs(2);

/// Notices come less often far back in the queue, which keeps a long queue cheap.
fn between_notices(progress: &Progress) -> Duration {
    (Duration::from_secs(10) + Duration::from_millis(200) * progress.place).min(Duration::from_secs(120))
}

/// Every waiter checks on the watcher now and then: together about 50 times a second at most. Each has
/// its own place in the round, so that those who arrived together do not all sleep together.
fn until_patrol(id: u64, queued: u64) -> Duration {
    let round = (queued * 20_000).max(400_000);
    let place = fingerprint(&id.to_ne_bytes()) % round;
    Duration::from_micros(round - (Moment::now().0 + place) % round)
}

impl Pools {
    /// Waits for a ticket. Once admitted, this process holds it until it ends, through any `exec`.
    pub fn admit(&mut self, request: &Request, presence: &mut dyn Presence) -> Result<Outcome> {
        let lineage = if request.detached { Lineage::default() } else { Lineage::trace(&self.tickets)? };
        self.tend(Caller::Client { entering: lineage.anybody_runs().then_some(request.pool) })?;
        self.log_config_faults();
        let mut visitor = Visitor {
            request,
            lineage,
            id: 0,
            bell: None,
            watcher: Watcher::default(),
            hung_up: false,
            took_ticket: false,
            next_notice: FIRST_NOTICE,
        };
        loop {
            let (seat, notice, timeout) = match self.transact(|table| visitor.step(table))? {
                Step::Done(outcome) => return Ok(outcome),
                Step::Wait { seat, notice, timeout } => (seat, notice, timeout),
            };
            if let Some(progress) = notice {
                presence.tell(&progress);
                visitor.next_notice = progress.waited + between_notices(&progress);
            }
            let mut wake = request.arrived + visitor.next_notice.min(timeout);
            if visitor.watcher.on_duty {
                let intervals = self.replan().pools().map(|(_, pool)| pool.rules.interval);
                wake = wake.min(visitor.watcher.next_round(intervals.fold(GLANCE, Duration::min)));
            }
            self.sleep(&mut visitor, presence, wake);
            self.refresh_config();
            if self.tickets.is_unlinked() || self.table.is_unlinked() {
                self.reconnect()?;
            }
            if visitor.watcher.on_duty {
                self.tend(Caller::Client { entering: None })?;
            } else if !visitor.hung_up
                && let Some(outcome) = self.claim(&mut visitor, seat)?
            {
                return Ok(outcome);
            }
        }
    }

    /// Sleeps until `wake`, or until there is a reason to visit the table.
    fn sleep(&mut self, visitor: &mut Visitor, presence: &mut dyn Presence, wake: Instant) {
        let Some(bell) = &visitor.bell else { return };
        loop {
            let mut watches = presence.watches();
            let theirs = watches.len();
            watches.push(Watch::new(bell, libc::POLLIN));
            watches.extend(visitor.watcher.watches());
            let patrol =
                until_patrol(visitor.id, self.table.header.pools.iter().map(|pool| pool.queued).sum());
            fd::wait(
                &mut watches,
                wake.saturating_duration_since(Instant::now()).min(patrol).min(presence.keep_alive()),
            );
            let (theirs, ours) = watches.split_at(theirs);
            let their_news = theirs.iter().any(Watch::fired);
            visitor.hung_up = their_news && presence.has_left(theirs);
            visitor.watcher.note(&ours[1..]);
            if visitor.hung_up
                || ours.iter().any(Watch::fired)
                || Instant::now() >= wake
                || !their_news && !self.all_is_well(bell)
            {
                return bell.silence();
            }
        }
    }

    /// A patrol: reads the header alone, and takes no lock. An edit of the config also ends the sleep.
    fn all_is_well(&mut self, bell: &Bell) -> bool {
        !bell.is_unlinked()
            && !self.refresh_config()
            && !self.table.is_unlinked()
            && self.table.read_header().is_ok()
            && is_watched(&self.table.header, &self.folder, Moment::now())
    }

    /// Returns a ticket before this process ends.
    pub fn release(&mut self, ticket: Ticket) {
        self.tickets.give_back(ticket.pool, ticket.id);
        let _ = self.transact(|table| table.seats.find(ticket.id).map_or(Ok(()), |index| table.check(index)));
    }
}
