//! Noticing that a builder, `pack-objects` or a hook around it has hung.

use std::time::{Duration, Instant};

use crate::host::activity::ActivityReader;
use crate::host::process::is_stopped;

/// How often a fetch that waits for a builder asks its detector.
pub const LOOK_EVERY: Duration = Duration::from_millis(500);
/// A builder that is found stopped on this many looks in a row is given up on.
const STOPPED_LOOKS: u32 = 4;
/// So is one whose processes neither run nor move a byte for this long.
const SILENCE: Duration = Duration::from_secs(10);

pub struct HangDetector {
    pub pid: u32,
    stopped_looks: u32,
    measured: Instant,
    activity: Option<u32>,
}

impl HangDetector {
    pub fn new(pid: u32) -> Self {
        Self { pid, stopped_looks: 0, measured: Instant::now(), activity: None }
    }

    pub fn stays_stopped(&mut self) -> bool {
        self.stopped_looks = if is_stopped(self.pid) { self.stopped_looks + 1 } else { 0 };
        self.stopped_looks >= STOPPED_LOOKS
    }

    pub fn has_hung(&mut self) -> bool {
        if self.measured.elapsed() < SILENCE {
            return self.stays_stopped();
        }
        self.measured = Instant::now();
        let activity = ActivityReader::default().read(self.pid).map(|found| found.digest);
        std::mem::replace(&mut self.activity, activity).is_some_and(|before| Some(before) == activity)
    }
}
