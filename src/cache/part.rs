//! An entry in the making.

use std::fs::File;
use std::io::{self, Write};

use anyhow::{Context, Result};
use fs2::FileExt;
use nix::fcntl::OFlag;

use super::frames::{self, Pointer};
use super::in_use::retire;
use super::key::Key;
use super::store::Store;
use super::total;
use crate::git::repository::PackStamp;
use crate::sys::clock::Moment;
use crate::sys::folder::BLOCK;

/// A name for something that is being made for `key`, which no other process has.
pub fn name_for(key: &Key) -> String {
    key.file(&format!("{:x}-{:x}.part", std::process::id(), Moment::now().0))
}

/// A part is locked for as long as its builder lives.
pub struct Part<'a> {
    store: &'a Store<'a>,
    pub name: String,
    pub file: File,
    key: &'a Key,
    checksum: u32,
    length: u64,
}

impl<'a> Part<'a> {
    pub fn begin(store: &'a Store<'a>, key: &'a Key) -> Result<Self> {
        let name = name_for(key);
        let flags = OFlag::O_RDWR | OFlag::O_APPEND | OFlag::O_CREAT | OFlag::O_EXCL;
        let file = store.folder.file(&name, flags).with_context(|| store.unwritable())?;
        file.lock_exclusive()?;
        Ok(Self { store, name, file, key, checksum: key.salt, length: 0 })
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// The next frame, which is yet to be stored or sent.
    pub fn frame(&mut self, data: &[u8]) -> Vec<u8> {
        frames::encode(&mut self.checksum, data)
    }

    pub fn store(&mut self, frame: &[u8]) -> Result<()> {
        let length = self.length + frame.len() as u64;
        self.store.bounds().reserve(length.next_multiple_of(BLOCK) - self.length.next_multiple_of(BLOCK))?;
        self.length = length;
        Ok(self.file.write_all(frame)?)
    }

    pub fn add_data(&mut self, data: &[u8]) -> Result<()> {
        let frame = self.frame(data);
        self.store(&frame)
    }

    /// `data` is what `pointer` points to.
    pub fn add_pointer(&mut self, pointer: &Pointer, data: &[u8]) -> Result<()> {
        let frame = frames::encode_pointer(&mut self.checksum, pointer, data);
        self.store(&frame)
    }

    pub fn clear(&mut self) -> io::Result<()> {
        self.checksum = self.key.salt;
        self.length = 0;
        self.file.set_len(0)
    }

    /// Makes the part an entry, unless `cache clear` has removed it meanwhile. The entry holds for as long as `packs`
    /// does. There is no fsync: an entry that a crash has torn fails its checksums.
    pub fn publish(&mut self, packs: PackStamp) {
        if self.store(bytemuck::bytes_of(&packs)).is_ok() {
            let entry = self.key.file("pack");
            retire(&self.store.folder, &entry);
            let _ = total::rename(&self.store.folder, &self.name, &entry);
        }
    }

    /// For a pack that has found no room. Those who have the file open can still read it.
    pub fn give_up(&self) {
        self.store.note_too_large(self.key);
        retire(&self.store.folder, &self.name);
    }
}
