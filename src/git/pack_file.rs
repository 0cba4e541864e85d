//! Git's packs and their indexes, as far as it takes to copy objects from one pack to another.

use std::io::{self, Read};

use anyhow::{Context, Result, ensure};
use sha1::Sha1;
use sha2::Sha256;
use sha2::digest::DynDigest;

pub const HEADER_BYTES: usize = 12;
const OFFSET_DELTA: u8 = 6;
const ID_DELTA: u8 = 7;
/// In each byte of a number, this bit says that another follows.
const MORE: u8 = 0x80;

const INDEX_START: &[u8] = b"\xfftOc\0\0\0\x02";
const FAN_OUT_END: usize = INDEX_START.len() + 256 * 4;
const IS_LARGE_OFFSET: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Hash {
    #[default]
    Sha1,
    Sha256,
}

impl Hash {
    pub fn bytes(self) -> usize {
        match self {
            Self::Sha1 => 20,
            Self::Sha256 => 32,
        }
    }

    pub fn hasher(self) -> Box<dyn DynDigest> {
        match self {
            Self::Sha1 => Box::<Sha1>::default(),
            Self::Sha256 => Box::<Sha256>::default(),
        }
    }
}

/// What a pack of `count` objects starts with.
pub fn header(count: u32) -> Vec<u8> {
    [*b"PACK", 2_u32.to_be_bytes(), count.to_be_bytes()].concat()
}

/// Where a delta finds its base.
pub enum Base<'a> {
    /// This many bytes before the delta.
    Back(u64),
    Id(&'a [u8]),
}

/// What comes before the compressed data of an object that is a delta against an earlier one.
#[derive(Debug, PartialEq)]
pub struct DeltaHead {
    type_and_size: Vec<u8>,
    pub distance: u64,
    pub length: u64,
}

impl DeltaHead {
    /// Reads the start of an object. `None` if it is stored whole.
    pub fn read(pack: &mut impl Read) -> io::Result<Option<Self>> {
        let type_and_size = read_number(pack)?;
        match type_and_size[0] >> 4 & 7 {
            OFFSET_DELTA => {}
            ID_DELTA => return Err(io::ErrorKind::InvalidData.into()),
            _ => return Ok(None),
        }
        let digits = read_number(pack)?;
        let mut distance = u64::from(digits[0] & !MORE);
        for digit in &digits[1..] {
            distance = (distance + 1) << 7 | u64::from(digit & !MORE);
        }
        Ok(Some(Self { length: (type_and_size.len() + digits.len()) as u64, type_and_size, distance }))
    }

    /// The head of the same delta, with its base in another place.
    pub fn with_base(&self, base: Base) -> Vec<u8> {
        let mut head = self.type_and_size.clone();
        match base {
            Base::Id(id) => {
                head[0] |= ID_DELTA << 4;
                head.extend(id);
            }
            Base::Back(mut distance) => {
                let mut digits = vec![distance as u8 & !MORE];
                while distance >> 7 > 0 {
                    distance = (distance >> 7) - 1;
                    digits.push(distance as u8 | MORE);
                }
                head.extend(digits.iter().rev());
            }
        }
        head
    }
}

fn read_number(pack: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut digits = Vec::new();
    while digits.len() < 9 {
        let mut digit = [0];
        pack.read_exact(&mut digit)?;
        digits.push(digit[0]);
        if digit[0] & MORE == 0 {
            return Ok(digits);
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

/// An index of version 2. An object's position is its place among the sorted ids.
pub struct Index {
    bytes: Vec<u8>,
    hash: Hash,
    count: usize,
}

impl Index {
    pub fn parse(bytes: Vec<u8>, hash: Hash) -> Result<Self> {
        ensure!(bytes.starts_with(INDEX_START) && bytes.len() >= FAN_OUT_END, "it is no pack index");
        let mut index = Self { bytes, hash, count: 0 };
        index.count = index.ids_up_to(u8::MAX);
        ensure!(index.bytes.len() >= index.offsets_start() + 4 * index.count, "the pack index is cut short");
        Ok(index)
    }

    fn word(&self, at: usize) -> u32 {
        u32::from_be_bytes(self.bytes[at..].as_chunks().0[0])
    }

    fn ids_up_to(&self, first_byte: u8) -> usize {
        self.word(INDEX_START.len() + 4 * usize::from(first_byte)) as usize
    }

    /// A CRC of each object lies between the ids and the offsets.
    fn offsets_start(&self) -> usize {
        FAN_OUT_END + (self.hash.bytes() + 4) * self.count
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn id(&self, position: usize) -> &[u8] {
        &self.bytes[FAN_OUT_END + position * self.hash.bytes()..][..self.hash.bytes()]
    }

    pub fn position(&self, id: &[u8]) -> Option<usize> {
        let first_byte = *id.first()?;
        let mut low = first_byte.checked_sub(1).map_or(0, |before| self.ids_up_to(before));
        let mut high = self.ids_up_to(first_byte).min(self.count);
        while low < high {
            let middle = low.midpoint(high);
            match self.id(middle).cmp(id) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Equal => return Some(middle),
                std::cmp::Ordering::Greater => high = middle,
            }
        }
        None
    }

    pub fn has(&self, id: &[u8]) -> bool {
        self.position(id).is_some()
    }

    /// Where the object starts in the pack.
    pub fn offset(&self, position: usize) -> Result<u64> {
        let word = self.word(self.offsets_start() + 4 * position);
        if word & IS_LARGE_OFFSET == 0 {
            return Ok(word.into());
        }
        let large_offsets = self.bytes[self.offsets_start() + 4 * self.count..].as_chunks().0;
        let offset =
            large_offsets.get((word & !IS_LARGE_OFFSET) as usize).context("the pack index is cut short")?;
        Ok(u64::from_be_bytes(*offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delta_keeps_its_size_when_its_base_moves() {
        let head = DeltaHead::read(&mut &[0xe5, 0x03, 0x80, 0x00][..]).unwrap().unwrap();
        assert_eq!((head.distance, head.length), (128, 4));
        for distance in [1, 127, 128, 16_511, 16_512, 5 << 30] {
            let moved = DeltaHead::read(&mut &head.with_base(Base::Back(distance))[..]).unwrap().unwrap();
            assert_eq!((moved.distance, &moved.type_and_size), (distance, &head.type_and_size));
        }
        assert_eq!(head.with_base(Base::Id(&[9, 9])), [0xf5, 0x03, 9, 9]);
    }

    #[test]
    fn an_object_past_two_gibibytes_is_found() {
        let fan_out = (0..256).flat_map(|byte| u32::from(byte >= 7).to_be_bytes()).collect::<Vec<_>>();
        let offsets = [&IS_LARGE_OFFSET.to_be_bytes()[..], &(5_u64 << 30).to_be_bytes()].concat();
        let index =
            Index::parse([INDEX_START, &fan_out, &[7; 20], &[0; 4], &offsets].concat(), Hash::Sha1).unwrap();
        assert_eq!((index.position(&[7; 20]), index.position(&[8; 20])), (Some(0), None));
        assert_eq!(index.offset(0).unwrap(), 5 << 30);
    }
}
