//! The kernel interfaces that the standard library lacks. This is the only folder with `unsafe`.
#![allow(unsafe_code)]

pub mod clock;
pub mod entry;
pub mod fd;
pub mod folder;
pub mod lock;
pub mod panic;
pub mod process;
pub mod scheduling;
pub mod signal;
pub mod trust;
