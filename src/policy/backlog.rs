//! The part of a long table that most transactions leave unread: waiters far back in their queue, and idle holders.

use bytemuck::{Pod, Zeroable};

use super::entry::Entry;
use super::pool::PerPool;
use crate::sys::clock::Moment;

/// What the entries of the backlog add up to. Whoever changes one of them reads the whole table, and makes this anew.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Backlog {
    pub made: Moment,
    /// No entry with a higher id is in it.
    pub last_id: u64,
    /// What its idle holders have.
    pub memory: PerPool<u64>,
    pub waiting: PerPool<u32>,
    /// How many of its waiters are of a busy client or repository.
    pub busy: u32,
    pub idle: u32,
    /// The client who has the most of its idle holders, and how many that is.
    pub idlest_client: u32,
    pub idle_of_that_client: u32,
    /// How many seats the table had, and how many waiters were left in front.
    pub seats: u32,
    pub in_front: u32,
}

/// The keys under which the backlog has the waiters that are like `entry`.
pub fn keys_of_its_crowd(entry: &Entry) -> [u32; 2] {
    [entry.client, !entry.repo.map_or(0, u32::from)]
}
