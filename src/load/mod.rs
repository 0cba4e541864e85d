//! Putting a scratch pool under load. `storm` and the benchmark share this.

mod access;
pub mod ci_jobs;
pub mod fleet;
mod git;
mod herd;
mod rig;
pub mod sample;
pub mod small_job;

pub use access::Access;
pub use git::git;
pub use herd::{Herd, HerdResult, end_family, median, percentile};
pub use rig::Rig;
