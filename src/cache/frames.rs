//! The format of an entry: frames of a length, a checksum and data, then an empty frame.
//!
//! In place of data, a frame may have a [`Pointer`] into a seed. Each checksum covers all of the pack so far, starting
//! from the key's salt. A reader checks a stored entry before it sends any of it, and only the empty frame says that the
//! pack is whole.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use nix::fcntl::{FcntlArg, fcntl};
use serde::{Deserialize, Serialize};

const HEAD: usize = 8;
pub const MOST_DATA: usize = 128 << 10;
pub const MOST_FRAME: usize = HEAD + MOST_DATA;
/// This bit of a frame's length marks a pointer.
const IS_POINTER: u32 = 1 << 31;

#[derive(Debug, Serialize, Deserialize)]
pub enum Pointer {
    /// Names the pack that later frames point into. It comes before any data.
    Seed { folder: String, pack: String },
    /// At most [`MOST_DATA`] bytes of that pack.
    Range(Range<u64>),
}

/// Room for whole frames in a pipe halves the switches between its two ends.
pub fn widen(pipe: impl AsFd) {
    let _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(2 * MOST_DATA as i32));
}

fn extend_checksum(checksum: u32, data: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(checksum);
    hasher.update(data);
    hasher.finalize()
}

/// Empty `data` gives the last frame. Its checksum is inverted, so that a zeroed length cannot fake it.
pub fn advance(checksum: u32, data: &[u8]) -> u32 {
    if data.is_empty() { !checksum } else { extend_checksum(checksum, data) }
}

pub fn encode(checksum: &mut u32, data: &[u8]) -> Vec<u8> {
    *checksum = advance(*checksum, data);
    [&(data.len() as u32).to_le_bytes(), &checksum.to_le_bytes(), data].concat()
}

/// `data` is what `pointer` points to.
pub fn encode_pointer(checksum: &mut u32, pointer: &Pointer, data: &[u8]) -> Vec<u8> {
    *checksum = extend_checksum(*checksum, data);
    let pointer = postcard::to_stdvec(pointer).unwrap_or_default();
    [&(pointer.len() as u32 | IS_POINTER).to_le_bytes()[..], &checksum.to_le_bytes(), &pointer].concat()
}

/// A frame in a file.
pub struct Located {
    /// Where its data or its pointer lies.
    pub body: Range<u64>,
    pub pointer: Option<Pointer>,
    pub checksum: u32,
}

/// The frame at `offset`, unchecked; `None` if it is not all there.
pub fn locate(entry: &File, offset: u64) -> Option<Located> {
    let mut head = [[0; 4]; 2];
    entry.read_exact_at(head.as_flattened_mut(), offset).ok()?;
    let [word, checksum] = head.map(u32::from_le_bytes);
    let length = word & !IS_POINTER;
    if length as usize > MOST_DATA {
        return None;
    }
    let start = offset + HEAD as u64;
    let body = start..start + u64::from(length);
    if word & IS_POINTER == 0 {
        let is_whole = entry.metadata().ok()?.len() >= body.end;
        return is_whole.then_some(Located { body, pointer: None, checksum });
    }
    let mut pointer = vec![0; length as usize];
    entry.read_exact_at(&mut pointer, start).ok()?;
    Some(Located { body, pointer: Some(postcard::from_bytes(&pointer).ok()?), checksum })
}
