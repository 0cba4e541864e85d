//! Clocks whose readings mean the same in every process.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytemuck::{Pod, Zeroable};
use nix::time::{ClockId, clock_gettime};

/// Microseconds on the monotonic clock, which setting the date does not move.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub struct Moment(pub u64);

impl Moment {
    pub const NEVER: Self = Self(0);

    pub fn now() -> Self {
        let time = clock_gettime(ClockId::CLOCK_MONOTONIC).map(Duration::from).unwrap_or_default();
        Self(time.as_micros() as u64)
    }

    pub fn after(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time.as_micros() as u64))
    }

    /// How long it is from `now` until this. A moment more than an hour ahead is of another boot or time namespace, and
    /// counts as reached.
    pub fn left(self, now: Self) -> Duration {
        let left = Duration::from_micros(self.0.saturating_sub(now.0));
        if left.as_secs() < 3600 { left } else { Duration::ZERO }
    }

    pub fn is_reached(self, now: Self) -> bool {
        self.left(now).is_zero()
    }

    /// The distance to `then`, in either direction. A stamp far in the future comes from another boot
    /// or time namespace, and must count as old, or what it guards would never fall due.
    pub fn since(self, then: Self) -> Duration {
        if then == Self::NEVER { Duration::MAX } else { Duration::from_micros(self.0.abs_diff(then.0)) }
    }
}

/// How far from the present a file's time stamp lies, in either direction.
pub fn file_age(stamp: SystemTime) -> Duration {
    stamp.elapsed().unwrap_or_else(|future| future.duration())
}

pub fn unix_ms() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

pub fn modified(status: &libc::stat) -> SystemTime {
    UNIX_EPOCH + Duration::new(status.st_mtime.max(0) as u64, status.st_mtime_nsec as u32)
}

pub fn last_written(file: impl AsRef<Path>) -> Option<SystemTime> {
    file.as_ref().metadata().ok()?.modified().ok()
}
