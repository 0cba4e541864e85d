//! Whom a pack stage waits and works for.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::cache::{Flight, Lead};
use crate::log::say;
use crate::pool::{Peer, Progress};
use crate::sys::fd::{self, PollFd, STDOUT};

/// How soon a pack that has lost its own client notices that the others have left too.
const LOOK_EVERY: Duration = Duration::from_millis(500);

/// The client, as far as it can be reached through `upload-pack`.
#[derive(Clone, Copy)]
pub struct Fetcher {
    /// A copy of `upload-pack`'s own stdout.
    pub connection: Option<BorrowedFd<'static>>,
    pub is_quiet: bool,
}

impl Peer for Fetcher {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        [&STDOUT].into_iter().chain(&self.connection).map(fd::for_hang_up).collect()
    }

    /// Shows as a `remote:` line.
    fn tell(&mut self, progress: &Progress) {
        if !self.is_quiet {
            say(progress);
        }
    }
}

/// A client in the queue, who also leaves it if another begins the same pack.
pub struct Queued<'a> {
    pub client: Fetcher,
    pub flight: Flight<'a>,
    pub is_overtaken: bool,
}

impl Peer for Queued<'_> {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        [vec![self.flight.poll_fd()], self.client.poll_fds()].concat()
    }

    fn has_left(&mut self, events: &[bool]) -> bool {
        self.is_overtaken = !events[1..].contains(&true);
        true
    }

    fn tell(&mut self, progress: &Progress) {
        self.client.tell(progress);
    }
}

/// All who wait for a pack that is being built.
pub struct Audience<'l, 'a> {
    /// `None` once it has left.
    pub client: Option<Fetcher>,
    pub lead: &'l Lead<'a>,
}

impl Peer for Audience<'_, '_> {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        self.client.iter().flat_map(Peer::poll_fds).collect()
    }

    fn has_left(&mut self, _: &[bool]) -> bool {
        self.client = None;
        self.has_given_up()
    }

    fn has_given_up(&mut self) -> bool {
        self.client.is_none() && !self.has_others()
    }

    fn has_others(&self) -> bool {
        self.lead.has_followers()
    }

    fn tell(&mut self, progress: &Progress) {
        if let Some(client) = &mut self.client {
            client.tell(progress);
        }
    }

    fn keep_alive(&mut self) -> Duration {
        if self.client.is_some() { Duration::MAX } else { LOOK_EVERY }
    }
}
