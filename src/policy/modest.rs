//! The forms of request that are *modest*: the last few have all just ended with next to no memory.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::sys::clock::Moment;

const IN_A_ROW: u64 = 3;
/// What has ended earlier says nothing of a flood that begins now.
const LATELY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Streak {
    form: u64,
    length: u64,
    at: Moment,
}

/// If there are too many forms, the longest unseen is forgotten.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Modest([Streak; 8]);

impl Modest {
    fn length(&self, form: u64, now: Moment) -> u64 {
        let streak = self.0.iter().find(|streak| streak.form == form && now.since(streak.at) < LATELY);
        streak.map_or(0, |streak| streak.length)
    }

    pub fn has(&self, form: u64, now: Moment) -> bool {
        self.length(form, now) >= IN_A_ROW
    }

    pub fn note_end(&mut self, form: u64, now: Moment) {
        let length = self.length(form, now).saturating_add(1);
        if let Some(streak) = self.0.iter_mut().min_by_key(|streak| (streak.form != form, streak.at)) {
            *streak = Streak { form, length, at: now };
        }
    }

    pub fn note_growth(&mut self, form: u64) {
        self.0.iter_mut().filter(|streak| streak.form == form).for_each(|streak| streak.length = 0);
    }
}
