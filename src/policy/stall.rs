//! Holders that have stopped moving.

use std::time::Duration;

use super::entry::{Flags, State};
use super::rules::Stall;
use super::seats::Seats;
use crate::sys::clock::Moment;

impl Stall {
    /// Records the `activity` of the holder in `seat`, and sets it aside or takes it back. Returns whether it must
    /// be ended.
    pub fn review(&self, seats: &mut Seats, seat: usize, activity: u32, now: Moment) -> bool {
        // This wraps after 49 days, and the difference below stays right.
        let age_ms = now.since(seats[seat].since).as_millis() as u32;
        if seats[seat].activity != activity {
            seats.update(seat, |entry| {
                (entry.activity, entry.active_at_ms) = (activity, age_ms);
                entry.flags.remove(Flags::TERMINATING);
            });
        }
        let entry = seats[seat];
        let idle = Duration::from_millis(age_ms.wrapping_sub(entry.active_at_ms).into());
        let is_stalled = self.after.is_some_and(|after| idle >= after);
        let set_aside = seats
            .holders()
            .filter(|(_, other)| (other.pool, other.state) == (entry.pool, State::Stalled))
            .count();
        match entry.state {
            State::Running if is_stalled && set_aside < self.max as usize => {
                seats.set_state(seat, State::Stalled)
            }
            State::Stalled if !is_stalled => seats.set_state(seat, State::Running),
            _ => {}
        }
        !entry.is(Flags::TERMINATING) && self.kill_after.is_some_and(|after| idle >= after)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::entry::Entry;
    use crate::policy::pool::Pool;

    #[test]
    fn a_holder_is_set_aside_then_ended_unless_it_moves() {
        let [after, kill_after] = [10, 60].map(|seconds| Some(Duration::from_secs(seconds)));
        let (stall, mut seats) = (Stall { after, kill_after, max: 1 }, Seats::default());
        seats.add(Entry::new(1, Pool::Hosting, State::Running, Moment(1)));
        let mut look = |seconds: u64, activity: u32| {
            (stall.review(&mut seats, 0, activity, Moment(1 + seconds * 1_000_000)), seats[0].state)
        };
        assert_eq!(look(1, 7), (false, State::Running));
        assert_eq!(look(11, 7), (false, State::Stalled));
        assert_eq!(look(12, 8), (false, State::Running));
        assert_eq!(look(72, 8), (true, State::Stalled));
    }
}
