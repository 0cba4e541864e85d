//! Git's side: its command lines, its wire formats, its config, and where it and its repositories are.

pub mod command;
pub mod config;
pub mod executable;
pub mod interrupt;
pub mod invocation;
pub mod loose;
pub mod pack_file;
pub mod pack_request;
pub mod pack_stamp;
pub mod pkt_line;
pub mod refs;
pub mod repository;
pub mod ssh_command;
pub mod trailer;
