//! The files of the state folder, and their formats.

pub mod cell;
pub mod files;
pub mod header;
pub mod labels;
pub mod table;
pub mod takeover;
pub mod tickets;
pub mod wake;
pub mod writers;
