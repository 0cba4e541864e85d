//! Checking that a stream is a whole pack: it ends with the hash of all that came before.

use sha1::Sha1;
use sha2::Sha256;
use sha2::digest::DynDigest;

pub struct TrailerCheck {
    hasher: Box<dyn DynDigest>,
    /// The last bytes so far, which are the trailer if no more come.
    tail: Vec<u8>,
}

impl TrailerCheck {
    pub fn new(is_sha256: bool) -> Self {
        let hasher: Box<dyn DynDigest> =
            if is_sha256 { Box::<Sha256>::default() } else { Box::<Sha1>::default() };
        Self { hasher, tail: Vec::new() }
    }

    pub fn update(&mut self, data: &[u8]) {
        self.tail.extend(data);
        let settled = self.tail.len().saturating_sub(self.hasher.output_size());
        self.hasher.update(self.tail.drain(..settled).as_slice());
    }

    pub fn is_right(&mut self) -> bool {
        let mut hash = vec![0; self.hasher.output_size()];
        self.hasher.finalize_into_reset(&mut hash).is_ok() && hash == self.tail
    }
}
