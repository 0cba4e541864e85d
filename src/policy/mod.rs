//! Decisions: what the limit is, and who is next. Nothing here reads a clock or a file.
//!
//! The state types are plain data, because they live in the shared table.

pub mod adaptive;
pub mod aimd;
pub mod backoff;
pub mod controller;
pub mod headroom;
pub mod queue;
pub mod rules;
pub mod sample;
pub mod seat;
pub mod seating;
pub mod stall;
