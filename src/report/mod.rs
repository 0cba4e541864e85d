//! Making sense of the history, in one pass and in bounded memory.

mod felt;
pub mod findings;
mod groups;
mod polls;
mod robots;
mod savings;
mod summary;
mod timeline;

pub use felt::{Durations, FeltRow};
pub use groups::{By, Row};
pub use summary::{Observed, Summary};
pub use timeline::{COLUMNS, Slice};
