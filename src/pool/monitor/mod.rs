//! Looking after the pools with no daemon: resizing them, hearing holders end, and noticing stalls.

pub mod lease;
pub mod sampler;
mod stalls;
pub mod watcher;
