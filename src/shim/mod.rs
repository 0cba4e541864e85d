//! Standing in for git. `dispatch` picks one of these by the name that we are called under:
//!
//! - `connect`, the first stage of every operation, which ends by becoming the real git;
//! - `pass_through`, for git commands that are no service, with `http`, `gc` and `command` as its exceptions.
//!
//! `pack_stage` is a fetch's second stage. Git runs it through the hook that `callback` sets, or else through the
//! `net`. `cgi` stands in front of a web program.

pub mod callback;
pub mod cgi;
mod client;
pub mod command;
pub mod connect;
pub mod dispatch;
pub mod exit;
pub mod folder;
mod gc;
mod http;
mod identity;
pub mod net;
mod pack_stage;
mod page;
mod pass_through;
mod rehearsal;
mod spool;
mod step;
