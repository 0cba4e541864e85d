//! Noticing that `pack-objects`, or a hook around it, has hung.

use std::time::{Duration, Instant};

use crate::host::activity::ActivityReader;

/// One that neither runs nor moves a byte from one look to the next has hung.
const LOOK_EVERY: Duration = Duration::from_secs(10);

pub struct HangDetector {
    pid: u32,
    looked: Instant,
    activity: Option<u32>,
}

impl HangDetector {
    pub fn new(pid: u32) -> Self {
        Self { pid, looked: Instant::now(), activity: None }
    }

    pub fn until_next_look(&self) -> Duration {
        LOOK_EVERY.saturating_sub(self.looked.elapsed())
    }

    /// Looks only if that is due.
    pub fn has_hung(&mut self) -> bool {
        if !self.until_next_look().is_zero() {
            return false;
        }
        self.looked = Instant::now();
        let before = std::mem::replace(
            &mut self.activity,
            ActivityReader::default().read(self.pid).map(|found| found.digest),
        );
        before.is_some() && before == self.activity
    }
}
