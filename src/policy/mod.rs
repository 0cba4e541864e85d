//! Decisions: which ticket an operation needs, what the limit is, and who is next. Nothing here reads a clock
//! or a file.
//!
//! `machine` changes the `table`, one event at a time. It goes by four rules:
//!
//! 1. Use: a holder counts for the CPU that it wants now, and the memory that it holds (`entry`).
//! 2. Size: work waits only for work of its own `level`.
//! 3. Turn: the next is from the flows that have used least lately (`order`).
//! 4. Room: work is admitted when all its `buckets` have room.

pub mod backlog;
pub mod buckets;
pub mod budget;
pub mod class;
pub mod entry;
pub mod fit;
pub mod flood;
pub mod front;
pub mod level;
pub mod limit;
pub mod load;
pub mod machine;
pub mod memory;
pub mod modest;
pub mod niceness;
pub mod operation;
pub mod order;
mod overflow;
pub mod pattern;
pub mod pool;
pub mod rules;
pub mod seats;
pub mod table;
