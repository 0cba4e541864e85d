//! An entry as it is stored in its seat.

use bytemuck::checked::try_pod_read_unaligned;
use bytemuck::{Pod, Zeroable, bytes_of};

use crate::policy::entry::Entry;

/// The entry's own bytes, and then zeros. An empty seat has only zeros. Its size is a power of two, so that no cell
/// crosses a page.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Cell {
    bytes: [u8; 124],
    checksum: u32,
}

/// A cell that fails its checksum, or has a value that this version does not know.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Damaged;

impl Cell {
    pub fn encode(entry: Option<&Entry>) -> Self {
        let mut bytes = [0; _];
        if let Some(entry) = entry {
            bytes[..size_of::<Entry>()].copy_from_slice(bytes_of(entry));
        }
        Self { bytes, checksum: crc32fast::hash(&bytes) }
    }

    pub fn decode(&self) -> Result<Option<Entry>, Damaged> {
        if self.checksum != crc32fast::hash(&self.bytes) {
            return Err(Damaged);
        }
        if self.bytes == [0; _] {
            return Ok(None);
        }
        try_pod_read_unaligned(&self.bytes[..size_of::<Entry>()]).map(Some).map_err(|_| Damaged)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::class::{Class, Priority};
    use crate::policy::entry::{Flags, State};
    use crate::policy::pool::Pool;
    use crate::sys::clock::Moment;

    fn entry() -> Entry {
        Entry {
            repo: 5.try_into().ok(),
            class: Class::new("ci", Priority::High, 900, 3),
            niceness: 15,
            memory_mib: u32::MAX,
            flags: Flags::CONTINUES,
            ..Entry::new(7, Pool::Hosting, State::Stalled, Moment(9))
        }
    }

    #[test]
    fn an_entry_comes_back_as_it_was_stored() {
        for stored in [None, Some(entry())] {
            assert_eq!(Cell::encode(stored.as_ref()).decode(), Ok(stored));
        }
    }

    #[test]
    fn zeros_a_flipped_bit_and_an_unknown_value_are_damage() {
        let sound = Cell::encode(Some(&entry()));
        let mut flipped = sound;
        flipped.bytes[std::mem::offset_of!(Entry, state)] ^= 16;
        let unknown = Cell { checksum: crc32fast::hash(&flipped.bytes), ..flipped };
        for cell in [Cell::zeroed(), flipped, unknown] {
            assert_eq!(cell.decode(), Err(Damaged));
        }
    }
}
