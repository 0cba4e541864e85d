//! A value on disk, behind a checksum.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let bytes = postcard::to_stdvec(value)?;
    Ok([&crc32fast::hash(&bytes).to_le_bytes(), &bytes[..]].concat())
}

/// `None` if it is damaged.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let (checksum, bytes) = bytes.split_first_chunk()?;
    (*checksum == crc32fast::hash(bytes).to_le_bytes()).then(|| postcard::from_bytes(bytes).ok())?
}
