//! The pools that all processes share. `docs/architecture.md` gives the protocol.
//!
//! - `admission` is where a stage of an operation asks for its tickets, and `waiter` waits for each, with `sleep` and `notices`.
//! - `driver` runs the state machine of `policy` under the table's lock, and `store` is the files themselves.
//! - `accounting` passes on the record of each operation that ends, and charges it to the `budgets`. `recording` and a `meter`
//!   stand in where nothing of ours sees the end.
//! - `monitor` is the work that a daemon would do, done by whichever process is there.
//! - `ending` ends running work.

mod accounting;
mod admission;
mod ancestry;
mod budgets;
mod connection;
pub(crate) mod driver;
pub mod ending;
mod meter;
pub(crate) mod monitor;
mod notices;
mod outcome;
mod peer;
pub mod probe;
pub mod recording;
mod request;
mod sleep;
pub(crate) mod store;
mod waiter;
pub mod ways_round;

pub use admission::{Admission, Oversight, Verdict};
pub use connection::Connection;
pub use meter::Meter;
pub use outcome::{Progress, Refusal};
pub use peer::{NoPeer, Peer};
pub use store::header::CacheCounters;
