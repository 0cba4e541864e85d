//! One pack for many identical fetches, and a head start for similar ones. `docs/cache.md` gives the rules, and `fetch`
//! follows one request.

mod bounds;
mod builder;
mod contents;
mod fetch;
mod flight;
mod follower;
mod frames;
mod hang_detector;
mod in_use;
mod job;
mod key;
mod message;
mod output;
mod part;
mod purge;
mod reader;
mod seed;
mod store;
mod tally;
mod total;

pub use bounds::Bounds;
pub use contents::{DiskUsage, Selection};
pub use fetch::{CLIENT_HAS_GONE, Ending, Fetch, Fetcher, PACK_IS_LOST};
pub use purge::{Caches, Cleared};
pub use seed::LEAST_SEEDED_CPU;
pub use store::Store;
