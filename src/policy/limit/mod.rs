//! What a pool's limit is: a controller takes samples of the machine, and follows one of three strategies.
//!
//! The state types are plain data, because they live in the table's header.

pub mod adaptive;
pub mod aimd;
pub mod backoff;
pub mod controller;
pub mod sample;
