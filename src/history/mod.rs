//! What finished operations took: one record for each, kept on disk. `docs/history.md` gives the format.

mod erase;
mod record;
mod store;
mod totals;

pub use erase::erase_lines;
pub use record::{CacheResult, End, Record, RecordKind};
pub use store::{History, erase};
pub use totals::{Total, Totals};
