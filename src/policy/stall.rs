//! Holders that have stopped moving.

use std::time::Duration;

use super::rules::Stall;
use super::seat::{DOOMED, State};
use super::seating::Seating;
use crate::sys::clock::Moment;

impl Stall {
    /// How often holders are looked at; `None` if nothing depends on it.
    pub fn survey_every(&self) -> Option<Duration> {
        let soonest = self.after.into_iter().chain(self.kill_after).min()?;
        Some((soonest / 4).min(Duration::from_secs(1)))
    }

    /// Records what the holder at `index` has been seen to do, and sets it aside or takes it back.
    /// Returns whether it must be ended.
    pub fn review(&self, seats: &mut Seating, index: usize, motion: u32, now: Moment) -> bool {
        if seats[index].motion != motion {
            seats.update(index, |seat| (seat.motion, seat.moved) = (motion, now));
        }
        let seat = seats[index];
        let idle_for = |time: Option<Duration>| time.is_some_and(|time| now.since(seat.moved) >= time);
        let (stalled, doomed) = (idle_for(self.after), idle_for(self.kill_after) || seat.is(DOOMED));
        match seat.state() {
            State::Running if stalled && seats.stalled(seat.pool()) < self.max => {
                seats.set(index, State::Stalled)
            }
            State::Stalled if !stalled => seats.set(index, State::Running),
            _ => {}
        }
        doomed
    }
}
