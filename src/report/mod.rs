//! Making sense of the history, in one pass and in bounded memory.

pub mod findings;
mod groups;
mod savings;
mod summary;

pub use groups::{By, Row};
pub use summary::{COLUMNS, Observed, Slice, Summary};
