//! Making sense of the history, in one pass and in bounded memory.

mod felt;
pub mod findings;
mod groups;
mod polls;
mod robots;
mod saved;
mod savings;
mod summary;
mod timeline;

pub use felt::{Durations, FeltRow};
pub use groups::{By, Row};
pub use saved::{Accounts, RepoAccount, Saved};
pub use summary::{Observed, Summary};
pub use timeline::{COLUMNS, Slice};

/// How far back a report goes unless it is told.
pub const USUAL_SPAN: std::time::Duration = std::time::Duration::from_secs(86400);
