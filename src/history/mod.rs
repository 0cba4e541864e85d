//! What operations have used. Each has `notes` while it runs, and then one record, which is kept on disk and charged to
//! the `balances` of the budgets. `docs/history.md` gives the format.

pub mod balances;
mod erase;
pub mod notes;
mod record;
mod store;
mod totals;

pub use erase::{erase_lines, texts_in};
pub use record::{CacheResult, End, Record, RecordKind, seconds};
pub use store::{Coverage, History, erase};
pub use totals::{Total, Totals};
