//! How a pack stage ends.

use crate::pool::Verdict;
use crate::runner::Stop;
use crate::sys::fd;

pub const CLIENT_HAS_GONE: &str = "the client has gone";

pub enum Ending {
    /// This process is to become git.
    Build,
    Exit(u8),
    /// End the fetch, with this line for the client.
    Abort(String),
}

impl From<Stop> for Ending {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Abandoned => Verdict::Left.into(),
            Stop::Refused(line) | Stop::Ceiling(line) => Self::Abort(line),
        }
    }
}

impl From<Verdict> for Ending {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Go => Self::Build,
            Verdict::Refuse(reason) => Self::Abort(reason),
            Verdict::Left => Self::Abort(CLIENT_HAS_GONE.into()),
        }
    }
}

/// Whether the `upload-pack` that started this pack stage has gone.
pub fn is_orphaned() -> bool {
    fd::abandoned(fd::STDOUT)
}
