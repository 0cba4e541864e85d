//! The pools that all processes share. `docs/architecture.md` gives the protocol.
//!
//! - `admission` is where a stage of an operation asks for its tickets, and `waiter` waits for each, with `notices`.
//! - `transaction` changes the table under its lock, and `store` is the files themselves.
//! - `accounting` makes a record of each operation that ends.
//! - `monitor` is the work that a daemon would do, done by whichever process is there.
//! - `admin`, `cancel`, `pausing` and `snapshot` are for the operator's commands, and `orders` keeps the `blocks` and
//!   the `pauses`.

mod accounting;
pub mod admin;
mod admission;
mod ancestry;
pub mod blocks;
pub mod cancel;
mod connection;
mod monitor;
mod notices;
pub mod orders;
mod outcome;
pub mod pauses;
pub mod pausing;
mod peer;
mod priority;
mod setup;
pub mod snapshot;
mod store;
mod transaction;
mod waiter;

pub use accounting::Spent;
pub use admission::{Admission, Verdict};
pub use connection::Connection;
pub use outcome::Progress;
pub use peer::{NoPeer, Peer};
pub use setup::{HISTORY_NAME, SYSTEM_HISTORY, SYSTEM_STATE_DIR, Setup, private_pools};
pub use store::header::{CacheCounters, WAIT_BUCKETS};
pub use store::notes::Notes;
