//! When a repository's packs last changed.
//!
//! Git copies stored objects into a pack without checking them, so a pack from a damaged repository can have
//! a right trailer. Any repair of a pack changes its file or its folder, and that outdates what was cached.

use std::env;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// Bounds a chain of alternates that loops.
const MOST_STORES: usize = 32;

/// The object folders of the repository in the current folder: its own, and its alternates.
fn object_folders() -> Vec<PathBuf> {
    let own = env::var_os("GIT_OBJECT_DIRECTORY").unwrap_or("objects".into());
    let named = env::var_os("GIT_ALTERNATE_OBJECT_DIRECTORIES");
    let mut folders: Vec<PathBuf> = named.iter().flat_map(env::split_paths).chain([own.into()]).collect();
    let mut next = 0;
    while let Some(folder) = folders.get(next).filter(|_| next < MOST_STORES).cloned() {
        let list = fs::read(folder.join("info/alternates")).unwrap_or_default();
        let lines = list.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        folders.extend(lines.map(|line| folder.join(OsStr::from_bytes(line))));
        next += 1;
    }
    folders
}

pub fn last_change() -> SystemTime {
    let paths = object_folders().into_iter().map(|folder| folder.join("pack")).flat_map(|folder| {
        let files = fs::read_dir(&folder).into_iter().flatten().flatten().map(|entry| entry.path());
        files.filter(|path| path.extension().is_some_and(|ending| ending == "pack")).chain([folder])
    });
    let changed = |status: fs::Metadata| Duration::new(status.ctime() as u64, status.ctime_nsec() as u32);
    UNIX_EPOCH + paths.filter_map(|path| fs::metadata(path).ok()).map(changed).max().unwrap_or_default()
}
