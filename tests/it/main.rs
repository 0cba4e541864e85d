//! Every test that runs the real binary. Each has a sandbox of its own, and waits on conditions.

#[macro_use]
mod support;

mod aimd;
mod by_use;
mod bystanders;
mod cache;
mod cache_faults;
mod cancel;
mod classes;
mod config;
mod doctor;
mod fairness;
mod faults;
mod faults_at_each_step;
mod gc;
mod git_shim;
mod history;
mod hosts;
mod install;
mod layers;
mod limit;
mod log;
mod looking;
mod manual;
mod modes;
mod operate;
mod operators_hook;
mod pack_stage;
mod pause;
mod pool;
mod priority;
mod purge;
mod readers;
mod report;
mod root;
mod seeds;
mod seeds_exact;
mod shell;
mod shim;
mod simulate;
mod soak;
mod stalls;
mod transparency;
mod upgrade;
