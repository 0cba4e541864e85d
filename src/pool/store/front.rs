//! The front of a long table as it is stored: a page that lists its seats, and a Bloom filter of the backlog's keys.
//!
//! Both only spare a transaction some reading. Unless the page has the checksum that the header names, the whole table is read.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};

use crate::policy::backlog::Backlog;
use crate::policy::front::Front;
use crate::text::fingerprint;

pub const START: u64 = 12288;
const FILTER_START: u64 = START + size_of::<Page>() as u64;
const FILTER_WORDS: usize = 4096;
pub const END: usize = FILTER_START as usize + FILTER_WORDS * size_of::<u64>();
const MOST_SEATS: usize = (4096 - size_of::<Backlog>() - 8) / size_of::<u32>();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Page {
    pub backlog: Backlog,
    length: u64,
    seats: [u32; MOST_SEATS],
}

impl Page {
    pub fn seats(&self) -> &[u32] {
        self.seats.get(..self.length as usize).unwrap_or_default()
    }

    /// It is never 0, which in the header stands for no front.
    fn checksum(&self) -> u32 {
        crc32fast::hash(bytes_of(self)) | 1
    }
}

/// The word of the filter that `key` is in, and its three bits there.
fn place_of(key: u32) -> (usize, u64) {
    let hash = fingerprint(&key.to_le_bytes()).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bit = |shift: u32| 1 << (hash >> shift & 63);
    ((hash >> 52) as usize % FILTER_WORDS, bit(34) | bit(40) | bit(46))
}

pub fn read(table: &File, checksum: u32) -> Option<Box<Page>> {
    let mut page = Box::new(Page::zeroed());
    table.read_exact_at(bytes_of_mut(&mut *page), START).ok()?;
    (page.checksum() == checksum).then_some(page)
}

/// Whether the backlog may have an entry with this key.
pub fn may_have(table: &File, key: u32) -> bool {
    let ((word, bits), mut stored) = (place_of(key), 0_u64);
    let offset = FILTER_START + (word * size_of::<u64>()) as u64;
    table.read_exact_at(bytes_of_mut(&mut stored), offset).is_err() || stored & bits == bits
}

/// This comes before any change to the backlog, in case the writer is killed half way.
pub fn withdraw(table: &File) -> io::Result<()> {
    table.write_all_at(bytes_of(&Backlog::zeroed()), START)
}

/// Returns the checksum for the header; 0 if the front is too long to be of use.
pub fn write(table: &File, front: &Front) -> io::Result<u32> {
    let mut page =
        Box::new(Page { backlog: front.backlog, length: front.seats.len() as u64, ..Page::zeroed() });
    let Some(seats) = page.seats.get_mut(..front.seats.len()) else { return Ok(0) };
    seats.copy_from_slice(&front.seats);
    let mut filter = vec![0_u64; FILTER_WORDS];
    for (word, bits) in front.keys.iter().map(|&key| place_of(key)) {
        filter[word] |= bits;
    }
    table.write_all_at(bytemuck::cast_slice(&filter), FILTER_START)?;
    table.write_all_at(bytes_of(&*page), START)?;
    Ok(page.checksum())
}
