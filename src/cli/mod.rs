//! The operator's commands, one file each.

mod block;
mod cache;
mod cancel;
mod common;
mod config;
mod disable;
mod doctor;
mod enable;
mod forget;
mod health;
mod install_shims;
mod main;
mod metrics;
mod mode;
mod pause;
mod repack;
mod report;
mod report_list;
mod shell;
mod simulate;
mod status;
mod storm;
mod storm_cache;
mod target;
mod top;
mod view;

pub use main::{Cli, main};
