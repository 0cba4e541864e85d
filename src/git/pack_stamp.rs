//! Noticing that a repository may have been repaired.
//!
//! Git copies stored objects to a client without checking them, so a pack from a damaged repository can look whole. A
//! repair removes or rewrites the pack that was damaged. But git also touches a sound pack when one of its objects is
//! pushed again, and only the content tells that from a rewrite.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::absolute;

use serde::{Deserialize, Serialize};

use super::repository;

/// The packs that the repository in the current folder had at one moment.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PackStamp(Vec<Pack>);

#[derive(Clone, Serialize, Deserialize)]
struct Pack {
    path: OsString,
    bytes: u64,
    /// Its inode, and when that last changed.
    version: (u64, i64, i64),
    checksum: Option<u32>,
}

fn version(status: &fs::Metadata) -> (u64, i64, i64) {
    (status.ino(), status.ctime(), status.ctime_nsec())
}

impl Pack {
    fn is_untouched(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|status| version(&status) == self.version)
    }

    fn read_checksum(&self) -> Option<u32> {
        let mut file = BufReader::with_capacity(64 << 10, File::open(&self.path).ok()?);
        let mut hasher = crc32fast::Hasher::new();
        while let bytes @ [_, ..] = file.fill_buf().ok()? {
            let length = bytes.len();
            hasher.update(bytes);
            file.consume(length);
        }
        Some(hasher.finalize())
    }
}

impl PackStamp {
    pub fn now() -> Self {
        let stamp = |(path, status): (_, fs::Metadata)| {
            let path = absolute(path).ok()?.into();
            Some(Pack { path, bytes: status.len(), version: version(&status), checksum: None })
        };
        Self(repository::packs().filter_map(stamp).collect())
    }

    /// Reads as many packs as fit into `bytes`, so that the stamp outlasts a touch of those.
    pub fn with_checksums(mut self, mut bytes: u64) -> Self {
        for pack in &mut self.0 {
            if let Some(left) = bytes.checked_sub(pack.bytes) {
                bytes = left;
                pack.checksum = pack.read_checksum().filter(|_| pack.is_untouched());
            }
        }
        self
    }

    /// Whether none of its packs has been removed or written to. Others may have been added.
    pub fn holds(&self) -> bool {
        let is_the_same = |pack: &Pack| pack.checksum.is_some() && pack.read_checksum() == pack.checksum;
        self.0.iter().all(|pack| pack.is_untouched() || is_the_same(pack))
    }
}
