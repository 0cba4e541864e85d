//! Telling a waiter's peer how things stand.
//!
//! Waiters that arrive together are told together. So a notice takes no lock, and the queue keeps moving meanwhile.

use std::time::{Duration, Instant};

use super::connection::Connection;
use super::outcome::Progress;
use super::peer::Peer;
use super::store::table::TableFile;
use crate::policy::buckets::{Buckets, WaitReason};
use crate::policy::entry::{Entry, State};
use crate::sys::clock::Moment;

const FIRST_AFTER: Duration = Duration::from_secs(2);

pub struct Notices {
    arrived: Instant,
    pub next: Instant,
}

impl Notices {
    pub fn since(arrived: Instant) -> Self {
        Self { arrived, next: arrived + FIRST_AFTER }
    }

    /// Gives a notice if one is due. Returns false if the table turns out not to have `waiter` waiting.
    pub fn give_due(&mut self, connection: &mut Connection, waiter: &Entry, peer: &mut dyn Peer) -> bool {
        let now = Instant::now();
        if now < self.next {
            return true;
        }
        let Some(progress) = progress(connection, waiter, now - self.arrived) else {
            self.next = now + FIRST_AFTER;
            return false;
        };
        self.next = now + time_until_next(progress);
        peer.tell(&progress);
        true
    }
}

/// Notices come less often far back in the queue, which keeps a long queue cheap.
fn time_until_next(progress: Progress) -> Duration {
    (Duration::from_secs(10) + Duration::from_millis(200) * progress.place).min(Duration::from_secs(120))
}

fn progress(connection: &mut Connection, waiter: &Entry, waited: Duration) -> Option<Progress> {
    let mut table = TableFile::open(connection.folder()).ok()?;
    table.read().ok()?;
    let (shared, seats) = (&table.header.shared, &table.seats);
    let waiter = &seats[seats.find(waiter.id).filter(|&seat| seats[seat].state == State::Waiting)?];
    let rules = connection.view().0.policy.rules(waiter.pool)?;
    let buckets = Buckets::new(waiter.pool, rules, shared, seats, Moment::now());
    let sized = seats.queue(waiter.pool).map(|(_, entry)| (entry, buckets.size_ms(shared, entry)));
    let ahead = table.flows.expected_order(sized).into_iter().position(|id| id == waiter.id)?;
    Some(Progress {
        place: ahead as u32 + 1,
        length: seats.queued(waiter.pool),
        waited,
        reason: buckets.obstacle(shared, waiter).unwrap_or(WaitReason::Turn),
    })
}
