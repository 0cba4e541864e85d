//! What is being sent takes room on disk until its last reader has finished, even if it has been removed. So it is
//! renamed instead, to a part, which the cache counts and does not serve.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use nix::fcntl::OFlag;

use super::key::key_of;
use super::total;
use crate::sys::folder::Folder;
use crate::sys::lock;

/// An entry, a part or a seed's folder, open for reading.
pub struct InUse<'a> {
    pub file: File,
    /// Comes after `file`, and so is dropped once that has let go of its lock.
    _retired: Retired<'a>,
}

/// The name that an item gets if it is retired while in use.
struct Retired<'a> {
    cache: &'a Folder,
    name: String,
}

impl Drop for Retired<'_> {
    fn drop(&mut self) {
        if !is_in_use(self.cache, &self.name) {
            self.cache.remove_tree(&self.name);
        }
    }
}

impl<'a> Retired<'a> {
    /// In a shared cache, another account may have chosen `name`.
    fn new(cache: &'a Folder, name: &str, file: &File) -> io::Result<Self> {
        let key = key_of(name).ok_or(io::ErrorKind::InvalidFilename)?;
        Ok(Self { cache, name: format!("{key}.{:x}.part", file.metadata()?.ino()) })
    }
}

impl<'a> InUse<'a> {
    pub fn open(cache: &'a Folder, name: &str) -> io::Result<Self> {
        let file = cache.file(name, OFlag::O_RDONLY)?;
        // On NFS, a builder's `flock` is in the way. The file can be sent all the same.
        let _ = lock::share(&file);
        Ok(Self { _retired: Retired::new(cache, name, &file)?, file })
    }
}

fn open_if_in_use(cache: &Folder, name: &str) -> Option<File> {
    let file = cache.file(name, OFlag::O_RDONLY).ok()?;
    lock::find(&file, 0, 1).ok()?.map(|_| file)
}

pub fn is_in_use(cache: &Folder, name: &str) -> bool {
    open_if_in_use(cache, name).is_some()
}

/// Removes `name`, or leaves that to its last reader. Returns whether it has left the disk.
pub fn retire(cache: &Folder, name: &str) -> bool {
    retire_by(cache, name, total::rename)
}

pub fn retire_by(cache: &Folder, name: &str, rename: fn(&Folder, &str, &str) -> io::Result<()>) -> bool {
    let retired = open_if_in_use(cache, name).and_then(|file| Retired::new(cache, name, &file).ok());
    let is_renamed = retired.is_some_and(|retired| rename(cache, name, &retired.name).is_ok());
    if !is_renamed {
        cache.remove_tree(name);
    }
    !is_renamed
}
