//! git-throttle keeps a git server responsive under a storm of clones.
//!
//! Each module uses only those listed after it: `cli`, `load`, `shim`, `cache`, `pool`, `log`, `host`,
//! `config`, `policy`, `sys`, `text`. The library serves the binary, its tests and its benchmark; it is
//! not a stable interface.

pub mod cache;
pub mod cli;
pub mod config;
pub mod host;
pub mod load;
pub mod log;
pub mod policy;
pub mod pool;
pub mod shim;
pub mod sys;
pub mod text;
