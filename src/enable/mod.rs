//! Putting the shims in front of a server, and taking them out again.

mod file;
mod journal;
mod login;
mod plan;
mod proof;
mod reload;
mod service;
mod step;

pub use journal::{Journal, Made};
pub use plan::{Changes, Extras};
pub use proof::{Proof, prove};
pub use reload::Reload;
pub use step::Step;
