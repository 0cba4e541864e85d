//! The files of the state folder, and their formats.

pub mod cell;
pub mod files;
pub mod front;
pub mod header;
pub mod labels;
pub mod seats;
pub mod table;
pub mod takeover;
pub mod tickets;
pub mod wake;
pub mod writers;
