//! The pools that all processes share. `docs/architecture.md` gives the protocol.
//!
//! - `admission` is where a stage of an operation asks for its tickets, and `waiter` waits for each, with `notices`.
//! - `driver` runs the state machine of `policy` under the table's lock, and `store` is the files themselves.
//! - `accounting` makes a record of each operation that ends, with the help of a `meter`, and charges it to the
//!   `budgets`.
//! - `monitor` is the work that a daemon would do, done by whichever process is there.
//! - `ending` ends running work, and `orders` keeps the operator's `blocks` and `pauses`.

pub mod accounting;
mod admission;
mod ancestry;
pub mod blocks;
mod budgets;
mod connection;
pub(crate) mod driver;
pub mod ending;
mod meter;
pub(crate) mod monitor;
mod notices;
pub mod orders;
mod outcome;
pub mod pauses;
mod peer;
pub mod probe;
mod setup;
pub(crate) mod store;
mod trials;
mod waiter;

pub use admission::{Admission, Verdict};
pub use connection::Connection;
pub use outcome::{Progress, Refusal};
pub use peer::{NoPeer, Peer};
pub use setup::{HISTORY_NAME, SYSTEM_HISTORY, SYSTEM_STATE_DIR, Setup, private_pools};
pub use store::header::CacheCounters;
pub use store::notes::Notes;
pub use trials::Pack;
