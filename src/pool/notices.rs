//! Telling a waiter's peer how things stand.
//!
//! Those who arrive together are told together. So this takes no lock, and the queue keeps moving meanwhile.

use std::time::{Duration, Instant};

use super::connection::Connection;
use super::outcome::Progress;
use super::peer::Peer;
use crate::policy::entry::{Entry, State};
use crate::policy::seats::Seats;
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
        let progress = progress(connection, waiter, now - self.arrived);
        self.next = now + progress.map_or(FIRST_AFTER, time_until_next);
        progress.inspect(|progress| peer.tell(progress)).is_some()
    }
}

/// Notices come less often far back in the queue, which keeps a long queue cheap.
fn time_until_next(progress: Progress) -> Duration {
    (Duration::from_secs(10) + Duration::from_millis(200) * progress.place).min(Duration::from_secs(120))
}

fn progress(connection: &mut Connection, waiter: &Entry, waited: Duration) -> Option<Progress> {
    let (mut holders, mut place, mut length, mut is_waiting) = (Seats::default(), 0, 0, false);
    let see = |entry: &Entry| {
        if entry.counts() {
            holders.load(Some(*entry));
        } else if entry.is_queued() && entry.pool == waiter.pool {
            length += 1;
            place += u32::from(entry.order() <= waiter.order());
            is_waiting |= (entry.id, entry.state) == (waiter.id, State::Waiting);
        }
    };
    connection.files.table.scan(see).ok()?;
    let (plan, files) = connection.view();
    let scheduler = files.table.header.scheduler(waiter.pool, &plan.pool(waiter.pool)?.rules, Moment::now());
    let reason = scheduler.wait_reason(&scheduler.usage(&holders), waiter);
    is_waiting.then_some(Progress { place, length, waited, reason })
}
