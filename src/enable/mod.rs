//! Putting the shims in front of a server, and taking them out again.

mod file;
mod journal;
mod login;
mod plan;
mod proof;
mod reload;
mod request;
mod service;
mod serving;
mod step;
mod way_back;

pub use journal::Journal;
pub use plan::{Changes, Extras};
pub use proof::{Proof, prove};
pub use reload::{CHANGES_WITHIN, Reload, STARTS_WITHIN};
pub use way_back::WayBack;
