//! An entry in the making.

use std::fs::File;
use std::io::{self, Write};

use anyhow::{Context, Result};
use fs2::FileExt;
use nix::fcntl::OFlag;

use super::accounts::Evicts;
use super::entry::Footer;
use super::frames::{self, Pointer};
use super::in_use::retire;
use super::key::Key;
use super::store::Store;
use super::{sealed, total};
use crate::sys::clock::Moment;
use crate::sys::folder::BLOCK;

/// A name for something that is being made for `key`, which no other process has.
pub fn name_for(key: &Key) -> String {
    key.file(&format!("{:x}-{:x}.part", std::process::id(), Moment::now().0))
}

/// A part is locked while it is being written. If it is dropped unpublished, it lasts only for those who have it open.
pub struct Part<'a> {
    store: &'a Store<'a>,
    pub name: String,
    pub file: File,
    /// What may make way for it.
    pub evicts: Evicts,
    key: Key,
    checksum: u32,
    length: u64,
}

impl<'a> Part<'a> {
    pub fn begin(store: &'a Store<'a>, key: &Key) -> Result<Self> {
        let name = name_for(key);
        let flags = OFlag::O_RDWR | OFlag::O_APPEND | OFlag::O_CREAT | OFlag::O_EXCL;
        let file = store.folder.file(&name, flags).with_context(|| store.unwritable())?;
        file.lock_exclusive()?;
        Ok(Self { store, name, file, evicts: Evicts::Packs, key: key.clone(), checksum: key.salt, length: 0 })
    }

    fn store(&mut self, bytes: &[u8]) -> Result<()> {
        let length = self.length + bytes.len() as u64;
        let more = length.next_multiple_of(BLOCK) - self.length.next_multiple_of(BLOCK);
        self.store.bounds().reserve(more, self.evicts)?;
        self.length = length;
        Ok(self.file.write_all(bytes)?)
    }

    /// Empty `data` ends the pack.
    pub fn add_data(&mut self, data: &[u8]) -> Result<()> {
        let frame = frames::encode(&mut self.checksum, data);
        self.store(&frame)
    }

    /// `data` is what `pointer` points to.
    pub fn add_pointer(&mut self, pointer: &Pointer, data: &[u8]) -> Result<()> {
        let frame = frames::encode_pointer(&mut self.checksum, pointer, data);
        self.store(&frame)
    }

    pub fn add_footer(&mut self, footer: &Footer) -> Result<()> {
        self.store(&sealed::encode(footer)?)
    }

    pub fn clear(&mut self) -> io::Result<()> {
        self.checksum = self.key.salt;
        self.length = 0;
        self.file.set_len(0)
    }

    /// Makes the part an entry, unless `cache clear` has removed it meanwhile. There is no fsync: an entry that a crash has
    /// torn fails its checksums.
    pub fn publish(self) {
        let entry = self.key.file("pack");
        retire(&self.store.folder, &entry);
        let _ = total::rename(&self.store.folder, &self.name, &entry);
    }
}

impl Drop for Part<'_> {
    fn drop(&mut self) {
        retire(&self.store.folder, &self.name);
    }
}
