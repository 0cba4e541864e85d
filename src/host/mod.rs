//! Readers for the machine's load and its processes. What cannot be read is `None`, never 0.

pub mod accounts;
pub mod activity;
mod cgroup;
pub mod inspect;
pub mod key;
pub mod keys;
pub mod nginx;
pub mod other_servers;
pub mod pinned;
pub mod priority;
pub mod process;
pub mod procfs;
pub mod programs;
pub mod proxies;
mod reading;
pub mod running;
pub mod selinux;
pub mod servers;
pub mod sshd;
mod system;
pub mod systemd;
pub mod tools;
pub mod var_tmp;

pub use reading::{Host, KernelCounters, Reading};
