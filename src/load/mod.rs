//! Putting a scratch pool under load. `storm` and the benchmark share this.

mod git;
mod herd;
mod rig;
pub mod sample;

pub use git::git;
pub use herd::{Herd, Tally};
pub use rig::Rig;
