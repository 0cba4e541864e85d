//! Looking after the pools with no daemon: resizing them, hearing holders end, and measuring them.

pub mod holders;
pub mod lease;
pub mod sampler;
pub mod watcher;
