//! Taking over from 1.0.0, whose table is `table.v3`.
//!
//! Its waiters go on being served from their own table. Until the last has gone, each version must count the other's
//! holders. Then its files are removed. Both versions read the same file of pauses.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nix::fcntl::OFlag;

use super::header::Header;
use super::wake::Waker;
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::operation::{Kind, Stage};
use crate::sys::folder::Folder;
use crate::sys::lock;

const TABLE: &str = "table.v3";
const FIFO_PREFIX: &str = "wake.v3.";
const OLD_FILES: [&str; 4] = [TABLE, FIFO_PREFIX, "labels.v3", "classes.v2"];
const HEADER_BYTES: usize = 3976;
const SEATS_START: u64 = 8192;
const YIELDED: u8 = 6;
const WRITES: u32 = 256;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct OldHeader {
    magic_and_version: [u8; 12],
    checksum: u32,
    seats: u32,
    needs_repair: u32,
    commits: u64,
    last_id: u64,
    rest: [u8; HEADER_BYTES - 40],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct OldCell {
    id: u64,
    since_and_pool: [u8; 9],
    kind: u8,
    stage: u8,
    state: u8,
    flags: u32,
    rest: [u8; 104],
}

impl OldHeader {
    fn right_checksum(&self) -> u32 {
        crc32fast::hash(&bytemuck::bytes_of(self)[std::mem::offset_of!(Self, seats)..])
    }
}

/// The old table, locked until this is dropped.
pub struct OldTable {
    file: File,
    header: Box<OldHeader>,
}

pub fn is_due(folder: &Folder) -> bool {
    folder.stat(TABLE).is_ok()
}

impl OldTable {
    pub fn open(folder: &Folder) -> Option<Self> {
        let file = folder.file(TABLE, OFlag::O_RDWR).ok()?;
        // If its holder is stuck, a stale reading is better than none.
        let _ = lock::flock_within(&file, Duration::from_millis(100));
        let mut header = Box::new(OldHeader::zeroed());
        let _ = file.read_at(bytemuck::bytes_of_mut(&mut *header), 0);
        if header.checksum != header.right_checksum() {
            *header = OldHeader::zeroed();
        }
        Some(Self { file, header })
    }

    /// Adds what a ticket's lock does not say: what kind of work holds it, and whether it has been given up.
    pub fn describe(&self, holders: &mut [Entry]) {
        let mut cells = vec![OldCell::zeroed(); self.header.seats as usize];
        let _ = self.file.read_at(bytemuck::cast_slice_mut(&mut cells), SEATS_START);
        for entry in holders {
            let Some(cell) = cells.iter().find(|cell| cell.id == entry.id) else { continue };
            entry.kind = Kind::from_repr(cell.kind).unwrap_or(entry.kind);
            entry.stage = Stage::from_repr(cell.stage).unwrap_or(entry.stage);
            entry.flags.set(Flags::WRITES, cell.flags & WRITES != 0);
            if cell.state == YIELDED {
                entry.state = State::Yielded;
            }
        }
    }

    /// Has the old table's waiters look for our holders and pauses. If it has no waiters, removes the old files instead.
    /// Returns whether it has waiters.
    pub fn hand_on(mut self, folder: &Folder, header: &Header) -> bool {
        let names = folder.names().unwrap_or_default();
        let is_alive = |name: &String| {
            name.starts_with(FIFO_PREFIX) && matches!(Waker::open_named(folder, name), Ok(Some(_)))
        };
        if !names.iter().any(is_alive) {
            for name in names.iter().filter(|name| OLD_FILES.iter().any(|old| name.starts_with(old))) {
                folder.remove(name);
            }
            return false;
        }
        let old = &mut self.header;
        old.needs_repair = 1;
        old.last_id = old.last_id.max(header.last_id);
        old.checksum = old.right_checksum();
        let _ = self.file.write_all_at(bytemuck::bytes_of(&**old), 0);
        true
    }
}
