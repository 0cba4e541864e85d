//! Making sense of the history, in one pass and in bounded memory.

pub mod findings;
mod groups;
mod savings;
mod summary;
mod timeline;

pub use groups::{By, Row};
pub use summary::{Observed, Summary};
pub use timeline::{COLUMNS, Slice};
