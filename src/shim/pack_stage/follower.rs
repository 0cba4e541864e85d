//! Waiting for a pack or a seed that another process is making. That is a wait like any other: it is shown, told to the
//! client, recorded, and bounded by `timeout`.

use std::time::Duration;

use crate::cache::{Flight, Leader};
use crate::host::activity::ActivityReader;
use crate::host::process::holds_a_child;
use crate::policy::operation::Stage;
use crate::pool::{Admission, Peer, Progress, Verdict};
use crate::sys::clock::Moment;
use crate::sys::fd::PollFd;

/// Waiting saves only work. So a leader that has slept for nine tenths of the time since it began, or since the last look,
/// is not worth waiting for, unless it is waiting its turn. Looks are this far apart.
const PATIENCE: Duration = Duration::from_millis(300);

pub enum Followed {
    ToItsEnd,
    UntilItHung,
    UntilTimeRanOut,
    /// The client has left, or has been refused.
    Interrupted(Verdict),
}

struct Follower<'a> {
    flight: &'a Flight<'a>,
    leader: u32,
    client: &'a mut dyn Peer,
    looked: Moment,
    cpu_ms: u32,
    outcome: Option<Followed>,
}

pub fn follow(
    flight: &Flight,
    leader: &Leader,
    admission: &mut Admission,
    client: &mut dyn Peer,
) -> Followed {
    let (looked, cpu_ms) = (Moment(leader.began), leader.cpu_ms);
    let mut follower = Follower { flight, leader: leader.pid, client, looked, cpu_ms, outcome: None };
    match admission.enter(Stage::Follow, &mut follower) {
        Verdict::Go => Followed::UntilTimeRanOut,
        verdict => follower.outcome.unwrap_or(Followed::Interrupted(verdict)),
    }
}

impl Peer for Follower<'_> {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        [vec![self.flight.for_its_end()], self.client.poll_fds()].concat()
    }

    fn has_left(&mut self, events: &[bool]) -> bool {
        if !events[1..].contains(&true) {
            self.outcome = Some(Followed::ToItsEnd);
        }
        true
    }

    fn has_given_up(&mut self) -> bool {
        let elapsed = Moment::now().since(self.looked);
        if elapsed < PATIENCE {
            return false;
        }
        self.looked = Moment::now();
        let mut reader = ActivityReader::default();
        let seen = reader.read(self.leader);
        let before_ms = std::mem::replace(&mut self.cpu_ms, seen.map_or(0, |seen| seen.cpu_ms));
        let has_worked = u128::from(self.cpu_ms.abs_diff(before_ms)) >= elapsed.as_millis() / 10;
        if !self.flight.is_led() {
            self.outcome = Some(Followed::ToItsEnd);
        } else if seen.is_some_and(|seen| !has_worked && !seen.is_runnable && !reader.waits_for_a_disk)
            && !holds_a_child(self.leader)
        {
            self.flight.close();
            self.outcome = Some(Followed::UntilItHung);
        }
        self.outcome.is_some()
    }

    fn tell(&mut self, progress: &Progress) {
        self.client.tell(progress);
    }

    fn keep_alive(&mut self) -> Duration {
        PATIENCE.saturating_sub(Moment::now().since(self.looked))
    }
}
