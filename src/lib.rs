//! git-throttle keeps a git server responsive under a storm of clones.
//!
//! `docs/architecture.md` gives the order of the modules. The library serves the binary, its tests and its
//! benchmark; it is not a stable interface.

pub mod cache;
pub mod cli;
pub mod config;
pub mod control;
pub mod enable;
pub mod git;
pub mod history;
pub mod host;
pub mod load;
pub mod log;
pub mod orders;
pub mod policy;
pub mod pool;
pub mod report;
pub mod runner;
pub mod setup;
pub mod shim;
#[cfg(test)]
mod simulation;
pub mod sys;
pub mod text;
