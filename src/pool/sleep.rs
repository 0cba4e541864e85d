//! What a waiter does between two visits to the table.

use std::time::{Duration, Instant};

use super::connection::Connection;
use super::monitor::watcher::{Watcher, is_watched};
use super::notices::Notices;
use super::peer::Peer;
use super::store::header::Header;
use super::store::wake::WakeFifo;
use crate::policy::entry::Entry;
use crate::policy::pool::Pool;
use crate::sys::clock::Moment;
use crate::sys::fd;
use crate::text::fingerprint;

pub struct Sleeper<'a> {
    pub entry: Entry,
    pub fifo: &'a WakeFifo,
    pub watcher: Option<&'a mut Watcher>,
    pub notices: &'a mut Notices,
}

#[derive(PartialEq)]
pub enum Woken {
    ForAVisit,
    PeerHasLeft,
}

impl Sleeper<'_> {
    /// Sleeps until `deadline`, or until there is a reason to visit the table.
    pub fn sleep(mut self, connection: &mut Connection, peer: &mut dyn Peer, deadline: Instant) -> Woken {
        while self.notices.give_due(connection, &self.entry, peer) {
            let until_check = time_until_check(self.entry.id, &connection.files.table.header);
            let until_due = deadline.min(self.notices.next).saturating_duration_since(Instant::now());
            let timeout = until_due.min(until_check).min(peer.keep_alive());
            let mut fds = peer.poll_fds();
            let peer_count = fds.len();
            fds.push(fd::for_input(self.fifo));
            fds.extend(self.watcher.iter().flat_map(|watcher| watcher.poll_fds()));
            let events = fd::wait(fds, timeout);
            let (from_peer, ours) = events.split_at(peer_count);
            if let Some(watcher) = &mut self.watcher {
                watcher.note_events(&ours[1..]);
            }
            let has_heard_from_peer = from_peer.contains(&true);
            if has_heard_from_peer && peer.has_left(from_peer) || peer.has_given_up() {
                return Woken::PeerHasLeft;
            }
            let is_due = ours.contains(&true) || Instant::now() >= deadline;
            if is_due || !has_heard_from_peer && !is_queue_healthy(connection, self.fifo) {
                self.fifo.drain();
                break;
            }
        }
        Woken::ForAVisit
    }
}

/// Every waiter checks the queue's health now and then: together about 50 times a second at most. Each has its own
/// moment in the round, so that those who arrived together do not all sleep together.
fn time_until_check(id: u64, header: &Header) -> Duration {
    let waiters: u64 = Pool::all().map(|pool| header.shared.pools[pool].queued).sum();
    let round = (waiters * 20_000).max(400_000);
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
