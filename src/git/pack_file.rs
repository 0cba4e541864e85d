//! Git's packs and their indexes, as far as it takes to copy objects from one pack to another.

use std::fmt;
use std::ops::Deref;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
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

/// How many objects follow the `header`.
pub fn count(header: &[u8]) -> Option<u64> {
    let count = u32::from_be_bytes(*header.last_chunk()?);
    (header == self::header(count)).then_some(count.into())
}

/// An object's id, of either hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id {
    bytes: [u8; 32],
    length: u8,
}

impl Id {
    fn of(id: &[u8]) -> Self {
        let mut bytes = [0; 32];
        bytes[..id.len()].copy_from_slice(id);
        Self { bytes, length: id.len() as u8 }
    }

    pub fn parse(text: impl AsRef<[u8]>) -> Option<Self> {
        let hash =
            [Hash::Sha1, Hash::Sha256].into_iter().find(|hash| 2 * hash.bytes() == text.as_ref().len())?;
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes[..hash.bytes()]).ok()?;
        Some(Self { bytes, length: hash.bytes() as u8 })
    }
}

impl Deref for Id {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.length.into()]
    }
}

impl fmt::Display for Id {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&hex::encode(&**self))
    }
}

/// Where a delta finds its base.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Base {
    /// This many bytes before the delta.
    Back(usize),
    Id(Id),
}

/// What comes before the compressed data of an object.
#[derive(Debug, PartialEq)]
pub struct Head<'a> {
    type_and_size: &'a [u8],
    /// `None` if the object is stored whole.
    pub base: Option<Base>,
    pub length: usize,
}

impl<'a> Head<'a> {
    /// Reads the object that `bytes` start with.
    pub fn parse(bytes: &'a [u8], hash: Hash) -> Option<Self> {
        let type_and_size = number_at_start(bytes)?;
        let rest = &bytes[type_and_size.len()..];
        let (base, base_length) = match type_and_size[0] >> 4 & 7 {
            OFFSET_DELTA => {
                let digits = number_at_start(rest)?;
                let mut distance = u64::from(digits[0] & !MORE);
                for digit in &digits[1..] {
                    distance = (distance + 1) << 7 | u64::from(digit & !MORE);
                }
                (Some(Base::Back(distance.try_into().ok()?)), digits.len())
            }
            ID_DELTA => (Some(Base::Id(Id::of(rest.get(..hash.bytes())?))), hash.bytes()),
            _ => (None, 0),
        };
        Some(Self { type_and_size, base, length: type_and_size.len() + base_length })
    }

    /// The head of the same delta, with its base in another place.
    pub fn with_base(&self, base: Base) -> Vec<u8> {
        let mut head = self.type_and_size.to_vec();
        match base {
            Base::Id(id) => {
                head[0] |= ID_DELTA << 4;
                head.extend(&*id);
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

fn number_at_start(bytes: &[u8]) -> Option<&[u8]> {
    let last = bytes.iter().take(9).position(|digit| digit & MORE == 0)?;
    Some(&bytes[..=last])
}

/// An index of version 2. An object's position is its place among the sorted ids.
pub struct Index<Bytes> {
    bytes: Bytes,
    hash: Hash,
    count: usize,
}

impl<Bytes: Deref<Target = [u8]>> Index<Bytes> {
    pub fn parse(bytes: Bytes, hash: Hash) -> Result<Self> {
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

    pub fn id(&self, position: usize) -> Id {
        Id::of(self.id_bytes(position))
    }

    fn id_bytes(&self, position: usize) -> &[u8] {
        &self.bytes[FAN_OUT_END + position * self.hash.bytes()..][..self.hash.bytes()]
    }

    pub fn position(&self, id: &[u8]) -> Option<usize> {
        let first_byte = *id.first()?;
        let mut low = first_byte.checked_sub(1).map_or(0, |before| self.ids_up_to(before));
        let mut high = self.ids_up_to(first_byte).min(self.count);
        while low < high {
            let middle = low.midpoint(high);
            match self.id_bytes(middle).cmp(id) {
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Equal => return Some(middle),
                std::cmp::Ordering::Greater => high = middle,
            }
        }
        None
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
        let head = Head::parse(&[0xe5, 0x03, 0x80, 0x00], Hash::Sha1).unwrap();
        assert_eq!((head.base, head.length), (Some(Base::Back(128)), 4));
        let bases = [1, 127, 128, 16_511, 16_512, 5 << 30].map(Base::Back);
        for base in bases.into_iter().chain([Base::Id(Id::of(&[9; 20]))]) {
            let bytes = head.with_base(base);
            let moved = Head::parse(&bytes, Hash::Sha1).unwrap();
            assert_eq!((moved.base, moved.length), (Some(base), bytes.len()));
            assert_eq!((bytes[0] & 0x8f, bytes[1]), (0x85, 0x03));
        }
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
