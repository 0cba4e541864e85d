//! Whoever a waiter is waiting on behalf of.

use std::time::Duration;

use super::outcome::Progress;
use crate::log::say;
use crate::sys::fd::PollFd;

pub trait Peer {
    /// The descriptors that have an event when the peer leaves.
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        Vec::new()
    }

    /// Called when there is an event on one of [`Peer::poll_fds`], with a flag for each.
    fn has_left(&mut self, _events: &[bool]) -> bool {
        true
    }

    /// Asked now and then, for a peer whose leaving shows on no descriptor.
    fn has_given_up(&mut self) -> bool {
        false
    }

    /// Whether more clients than this process's own want the work.
    fn has_others(&self) -> bool {
        false
    }

    /// If it would take a refusal for a success, its work goes on with no ticket instead.
    fn can_be_refused(&self) -> bool {
        true
    }

    fn tell(&mut self, _progress: &Progress) {}

    /// Sends a keepalive if one is due, and returns the time until the next.
    fn keep_alive(&mut self) -> Duration {
        Duration::MAX
    }
}

/// For a command with no client behind it. Whoever started it reads stderr.
pub struct NoPeer;

impl Peer for NoPeer {
    fn tell(&mut self, progress: &Progress) {
        say(progress);
    }
}
