//! Noticing that a builder has been stopped.

use std::time::Duration;

use crate::host::process::is_stopped;

/// How often a fetch that waits for a builder asks its detector.
pub const LOOK_EVERY: Duration = Duration::from_millis(500);
/// A builder that is found stopped on this many looks in a row is given up on.
const STOPPED_LOOKS: u32 = 4;

pub struct HangDetector {
    pub pid: u32,
    stopped_looks: u32,
}

impl HangDetector {
    pub fn new(pid: u32) -> Self {
        Self { pid, stopped_looks: 0 }
    }

    pub fn stays_stopped(&mut self) -> bool {
        self.stopped_looks = if is_stopped(self.pid) { self.stopped_looks + 1 } else { 0 };
        self.stopped_looks >= STOPPED_LOOKS
    }
}
