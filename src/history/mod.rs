//! What finished operations took: one record for each, kept on disk. `docs/history.md` gives the format.

mod record;
mod store;
mod totals;

pub use record::{CacheResult, End, Record, Sort};
pub use store::History;
pub use totals::{Total, Totals};
