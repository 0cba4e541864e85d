//! Putting the shims in front of a server, and taking them out again.

mod file;
mod journal;
mod plan;
mod proof;
mod step;

pub use journal::Journal;
pub use plan::{Extras, Plan};
pub use proof::prove;
pub use step::Step;
