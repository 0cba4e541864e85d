//! The pools that all processes share. `docs/architecture.md` gives the protocol.
//!
//! - `admission` is where a stage of an operation asks for its tickets, and `waiter` waits for each, with `sleep` and `notices`.
//! - `driver` runs the state machine of `policy` under the table's lock, and `store` is the files themselves.
//! - `accounting` makes a record of each operation that ends, with the help of a `meter`, and charges it to the
//!   `budgets`.
//! - `monitor` is the work that a daemon would do, done by whichever process is there.
//! - `ending` ends running work.

pub mod accounting;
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
mod sleep;
pub(crate) mod store;
mod waiter;
pub mod ways_round;

pub use admission::{Admission, Oversight, Verdict};
pub use connection::Connection;
pub use outcome::{Progress, Refusal};
pub use peer::{NoPeer, Peer};
pub use store::header::CacheCounters;
