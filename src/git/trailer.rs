//! The checksum at the end of a pack.

use sha2::digest::DynDigest;

use super::pack_file::Hash;

/// Holds back the last bytes of a stream, which are its trailer if no more come.
pub struct Tail {
    bytes: Vec<u8>,
    length: usize,
}

impl Tail {
    pub fn new(hash: Hash) -> Self {
        Self { bytes: Vec::new(), length: hash.bytes() }
    }

    /// Returns the bytes that `data` has shown to be no part of the trailer.
    pub fn pass(&mut self, data: &[u8]) -> Vec<u8> {
        self.bytes.extend(data);
        let last = self.bytes.split_off(self.bytes.len().saturating_sub(self.length));
        std::mem::replace(&mut self.bytes, last)
    }
}

/// Checks that a stream is a whole pack: it ends with the hash of all that came before.
pub struct TrailerCheck {
    hasher: Box<dyn DynDigest>,
    tail: Tail,
}

impl TrailerCheck {
    pub fn new(hash: Hash) -> Self {
        Self { hasher: hash.hasher(), tail: Tail::new(hash) }
    }

    pub fn update(&mut self, data: &[u8]) {
        self.hasher.update(&self.tail.pass(data));
    }

    pub fn is_right(self) -> bool {
        *self.hasher.finalize() == self.tail.bytes
    }
}
