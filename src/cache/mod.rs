//! One pack for many identical fetches. `docs/cache.md` gives the rules, and `fetch` follows one request.
//!
//! A builder process writes the pack to a file. Readers follow the file, and hold a socket to the
//! builder: on it they hear of new data and of its death, and it sees when all of them have left.

mod builder;
mod fetch;
mod frames;
mod hang_detector;
mod key;
mod message;
mod reader;
mod spill;
mod store;

pub use fetch::{Ending, Fetch, Fetcher};
pub use store::{Store, Usage};
