//! Taking over from the last release, whose table is `table.v2`.
//!
//! Its waiters go on being served from their own table. Until the last has gone, each version must count the other's
//! holders and obey the same pause. Then its files are removed.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nix::fcntl::OFlag;

use super::header::Header;
use super::wake::Waker;
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::operation::{Kind, Stage};
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;
use crate::sys::lock;

const TABLE: &str = "table.v2";
const FIFO_PREFIX: &str = "wake.v2.";
const OLD_FILES: [&str; 6] = [TABLE, FIFO_PREFIX, "labels.v2", "table.v1", "labels.v1", "bell.v1."];
const HEADER_BYTES: usize = 3992;
const SEATS_START: u64 = 4032;
const YIELDED: u8 = 6;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct OldHeader {
    magic_and_version: [u8; 12],
    checksum: u32,
    seats: u32,
    needs_repair: u32,
    commits: u64,
    last_id: u64,
    unused: [u64; 7],
    paused_since: Moment,
    /// 0 lasts until `resume`.
    paused_micros: u64,
    boot: u64,
    rest: [u8; HEADER_BYTES - 120],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct OldCell {
    id: u64,
    unused: [u8; 48],
    pool_and_state: u8,
    kind_and_stage: u8,
    rest: [u8; 6],
}

impl OldHeader {
    fn right_checksum(&self) -> u32 {
        const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
        let words: &[u64] = &bytemuck::cast_slice(bytemuck::bytes_of(self))[2..];
        let weight = |index: usize| GOLDEN.rotate_left(index as u32 * 7).wrapping_mul(index as u64 + 1) | 1;
        let products = words.iter().enumerate().map(|(index, word)| word.wrapping_mul(weight(index)));
        (products.fold(GOLDEN, u64::wrapping_add) >> 32) as u32 | 1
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

    /// When its pause began, how long it lasts if it has an end, and in which boot.
    pub fn pause(&self) -> Option<(Moment, Option<Duration>, u64)> {
        let OldHeader { paused_since, paused_micros, boot, .. } = *self.header;
        let length = (paused_micros > 0).then(|| Duration::from_micros(paused_micros));
        (paused_since != Moment::NEVER).then_some((paused_since, length, boot))
    }

    /// Adds what a ticket's lock does not say: what kind of work holds it, and whether it has been given up.
    pub fn describe(&self, holders: &mut [Entry]) {
        let mut cells = vec![OldCell::zeroed(); self.header.seats as usize];
        let _ = self.file.read_at(bytemuck::cast_slice_mut(&mut cells), SEATS_START);
        for entry in holders {
            let Some(cell) = cells.iter().find(|cell| cell.id == entry.id) else { continue };
            entry.kind = Kind::from_repr(cell.kind_and_stage >> 4).unwrap_or(entry.kind);
            entry.stage = Stage::from_repr(cell.kind_and_stage & 15).unwrap_or(entry.stage);
            entry.flags.set(Flags::WRITES, entry.kind.may_write());
            if cell.pool_and_state & 15 == YIELDED {
                entry.state = State::Yielded;
            }
        }
    }

    /// Has the old table's waiters obey our pause and look for our holders. If it has no waiters, removes the old files
    /// instead. Returns whether it has waiters.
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
        old.paused_since = header.shared.pause.since;
        old.paused_micros = header.shared.pause.micros;
        old.needs_repair = 1;
        old.last_id = old.last_id.max(header.last_id);
        old.checksum = old.right_checksum();
        let _ = self.file.write_all_at(bytemuck::bytes_of(&**old), 0);
        true
    }
}
