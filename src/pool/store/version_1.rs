//! Taking over from a running version 1, whose table is `table.v1`.
//!
//! A new table starts with that version's pause, limits and counters. Its waiters go on being served from their own
//! table. Until the last has gone, each version must count the other's holders and obey the same pause.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nix::fcntl::OFlag;
use strum::EnumCount;

use super::header::{CacheCounters, Header, Pause, PoolCounters, WaySeen};
use super::record::checksum;
use super::tickets::pool_code;
use super::wake::Waker;
use crate::policy::entry::{Entry, State};
use crate::policy::limit::controller::Controller;
use crate::policy::operation::{Kind, Way};
use crate::policy::pool::Pool;
use crate::sys::folder::Folder;
use crate::sys::lock;

const NAME: &str = "table.v1";
const FIFO_PREFIX: &str = "bell.v1.";
const SEATS_START: u64 = 3072;
const YIELDED_STATE: u8 = 6;
const YIELDS_FLAG: u8 = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct OldHeader {
    magic_and_version: [u8; 12],
    checksum: u32,
    seats: u32,
    needs_repair: u32,
    commits: u64,
    last_id: u64,
    unused: [u64; 5],
    pause: Pause,
    boot: u64,
    readings: [u64; 45],
    pools: [OldPool; 4],
    ways: [WaySeen; Way::COUNT],
    cache: CacheCounters,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct OldPool {
    controller: Controller,
    queue: [u64; 3],
    counters: PoolCounters,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct OldRecord {
    id: u64,
    unused: [u8; 49],
    state: u8,
    flags: u8,
    rest: [u8; 5],
}

// If this fails, a type that the two versions shared has changed: give this file a copy of the old one.
const _: () = assert!(size_of::<OldHeader>() == 2680 && size_of::<OldRecord>() == 64);

impl OldHeader {
    fn read(file: &File) -> Option<Self> {
        let mut header = Self::zeroed();
        file.read_exact_at(bytemuck::bytes_of_mut(&mut header), 0).ok()?;
        (header.checksum == header.right_checksum()).then_some(header)
    }

    fn right_checksum(&self) -> u32 {
        checksum(&bytemuck::cast_slice(bytemuck::bytes_of(self))[2..])
    }
}

/// Version 1's table, locked until this is dropped.
pub struct OldTable {
    file: File,
    header: Box<OldHeader>,
}

impl OldTable {
    pub fn open(folder: &Folder) -> Option<Self> {
        let file = folder.file(NAME, OFlag::O_RDWR).ok()?;
        // If its holder is stuck, a stale reading is better than none.
        let _ = lock::flock_within(&file, Duration::from_millis(100));
        Some(Self { header: Box::new(OldHeader::read(&file)?), file })
    }

    pub fn copy_into(&self, header: &mut Header) {
        let old = &self.header;
        (header.pause, header.boot, header.ways, header.cache) = (old.pause, old.boot, old.ways, old.cache);
        for pool in Pool::all() {
            let old = &old.pools[usize::from(pool_code(pool))];
            (header.pools[pool].controller, header.pools[pool].counters) = (old.controller, old.counters);
        }
    }

    /// Adds what a ticket's lock does not say: whether it is a fetch's light ticket, and has been given up.
    pub fn describe(&self, holders: &mut [Entry]) {
        let mut records =
            vec![OldRecord::zeroed(); if holders.is_empty() { 0 } else { self.header.seats as usize }];
        let _ = self.file.read_at(bytemuck::cast_slice_mut(&mut records), SEATS_START);
        for record in records.iter().filter(|record| record.flags & YIELDS_FLAG != 0) {
            if let Some(entry) = holders.iter_mut().find(|entry| entry.id == record.id) {
                entry.kind = Kind::Fetch;
                entry.state = if record.state == YIELDED_STATE { State::Yielded } else { State::Running };
            }
        }
    }

    /// Has its waiters obey our pause, and look for our holders. Returns whether it has any waiters left.
    pub fn share(mut self, folder: &Folder, header: &Header) -> bool {
        let old = &mut self.header;
        (old.pause, old.needs_repair, old.last_id) = (header.pause, 1, old.last_id.max(header.last_id));
        old.checksum = old.right_checksum();
        let _ = self.file.write_all_at(bytemuck::bytes_of(&**old), 0);
        let is_alive = |name: &String| {
            name.starts_with(FIFO_PREFIX) && matches!(Waker::open_named(folder, name), Ok(Some(_)))
        };
        folder.names().is_ok_and(|names| names.iter().any(is_alive))
    }
}
