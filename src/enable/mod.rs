//! Putting the shims in front of a server, and taking them out again.

mod changes;
mod confinement;
mod evidence;
mod file;
mod journal;
mod login;
mod net;
mod plan;
mod proof;
mod reload;
mod request;
mod service;
mod serving;
mod step;
pub mod survey;
mod way_back;

pub use changes::Changes;
pub use evidence::{Evidence, Gap};
pub use journal::Journal;
pub use plan::Extras;
pub use proof::{Proof, prove};
pub use reload::{CHANGES_WITHIN, Reload, STARTS_WITHIN};
pub use way_back::WayBack;
