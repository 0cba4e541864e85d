//! Decisions: which ticket an operation needs, what the limit is, and who is next. Nothing here reads a clock
//! or a file.

pub mod class;
pub mod cost;
pub mod entry;
pub mod headroom;
pub mod limit;
pub mod niceness;
pub mod operation;
pub mod pattern;
pub mod pool;
pub mod rules;
pub mod scheduler;
pub mod seats;
#[cfg(test)]
mod simulation;
pub mod size;
pub mod stall;
mod usage;
