//! One pack for many identical fetches, and a head start for similar ones. `docs/cache.md` gives the rules, `visit`
//! follows one request, and `accounts` decides what is worth doing for it. Nothing here knows of tickets.

mod accounts;
mod books;
mod bounds;
mod contents;
mod entry;
mod flight;
mod frames;
mod in_use;
mod job;
mod key;
mod output;
mod part;
mod purge;
mod sealed;
mod seed;
mod store;
mod total;
mod visit;

pub use contents::{DiskUsage, Selection};
pub use entry::Entry;
pub use flight::{Flight, Lead, Leader};
pub use job::Job;
pub use key::Order;
pub use purge::{Caches, Cleared};
pub use store::Store;
pub use visit::{Answer, Built, Visit};
