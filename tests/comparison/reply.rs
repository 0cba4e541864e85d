//! What a client got.

use std::time::Duration;

/// Stands for some bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest {
    pub bytes: u64,
    pub crc: u32,
}

impl Digest {
    pub fn add(&mut self, bytes: &[u8]) {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.crc);
        hasher.update(bytes);
        *self = Self { bytes: self.bytes + bytes.len() as u64, crc: hasher.finalize() };
    }
}

#[derive(Clone, PartialEq)]
pub enum End {
    Served,
    HungUp,
    Failed(String),
}

#[derive(Clone)]
pub struct Reply {
    pub end: End,
    /// From the start of the warm-up.
    pub started: Duration,
    pub ended: Duration,
    /// The server's programs that it started. Over HTTP, a fetch starts up to three.
    pub connections: usize,
    /// Refs, acknowledgements and the like, without progress and keepalives.
    pub talk: Digest,
    /// The pack, the archive, the page, or the report on a push.
    pub content: Digest,
}

impl Reply {
    pub fn seconds(&self) -> f64 {
        (self.ended - self.started).as_secs_f64()
    }
}
