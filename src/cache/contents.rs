//! What a cache folder holds, and removing it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::AddAssign;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::SystemTime;

use serde::Serialize;

use super::flight;
use super::key::{key_of, repository_prefix};
use super::seed::folder as seed;
use crate::policy::pattern::Requester;
use crate::sys::clock::modified;
use crate::sys::folder::{Folder, on_disk};
use crate::text::printable;

/// The end of a file's name, after one prefix or two. The file holds the path of a repository whose objects may be
/// stored under the first prefix.
pub(super) const PATH_FILE: &str = "path";

/// The complete entries and the seeds, and what they take on disk.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct DiskUsage {
    pub entries: u64,
    pub bytes: u64,
    pub seeds: u64,
    pub seed_bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FileKind {
    Entry,
    Seed,
    /// A file of an earlier release.
    Outdated,
    /// Something in the making, or retired while it is being sent. It is of use only while it is locked.
    Part,
    /// Says which repository a prefix stands for.
    Path,
}

pub(super) struct Item {
    pub name: String,
    pub kind: FileKind,
    pub bytes: u64,
    /// When the file was made; for a seed, when it was last used.
    pub modified: SystemTime,
}

pub enum Selection<'a> {
    All,
    /// One repository, by its git folder.
    Repository(&'a Path),
    /// The repositories that match a pattern, and any whose path is not known.
    Matching(&'a str),
}

impl Item {
    pub fn prefix(&self) -> &str {
        self.name.split_inclusive('-').next().unwrap_or_default()
    }
}

impl DiskUsage {
    pub(super) fn of(items: &[Item]) -> Self {
        let mut usage = Self::default();
        for &Item { kind, bytes, .. } in items {
            match kind {
                FileKind::Entry => usage += Self { entries: 1, bytes, ..Self::default() },
                FileKind::Seed => usage += Self { seeds: 1, seed_bytes: bytes, ..Self::default() },
                FileKind::Outdated | FileKind::Part | FileKind::Path => {}
            }
        }
        usage
    }
}

impl AddAssign for DiskUsage {
    fn add_assign(&mut self, other: Self) {
        self.entries += other.entries;
        self.bytes += other.bytes;
        self.seeds += other.seeds;
        self.seed_bytes += other.seed_bytes;
    }
}

/// The folder may be the operator's, with other files in it.
fn kind_of(name: &str) -> Option<FileKind> {
    if name == "tally" {
        return Some(FileKind::Outdated);
    }
    if let Some(prefixes) = name.strip_suffix(PATH_FILE).and_then(|prefixes| prefixes.strip_suffix('-')) {
        let is_a_prefix =
            |prefix: &str| prefix.len() == 16 && prefix.bytes().all(|byte| byte.is_ascii_hexdigit());
        return prefixes.split('-').all(is_a_prefix).then_some(FileKind::Path);
    }
    match name.strip_prefix(key_of(name)?)?.rsplit('.').next()? {
        "pack" => Some(FileKind::Entry),
        seed::ENDING => Some(FileKind::Seed),
        "big" => Some(FileKind::Outdated),
        "part" | flight::ENDING => Some(FileKind::Part),
        _ => None,
    }
}

pub(super) fn list(folder: &Folder) -> io::Result<Vec<Item>> {
    let item = |name: String| {
        let kind = kind_of(&name)?;
        let status = folder.stat(&name).ok()?;
        let bytes = if matches!(kind, FileKind::Seed | FileKind::Part) {
            folder.size_of_tree(&name)
        } else {
            on_disk(&status)
        };
        Some(Item { name, kind, bytes, modified: modified(&status) })
    };
    Ok(folder.names()?.into_iter().filter_map(item).collect())
}

/// Returns what was removed, and whether any of it is known to be of a repository that was asked for. It fails if any
/// is still there afterwards.
pub(super) fn remove(folder: &Folder, selection: &Selection) -> io::Result<(DiskUsage, bool)> {
    let mut items = list(folder)?;
    let mut paths: BTreeMap<String, Vec<Vec<u8>>> = BTreeMap::new();
    for note in items.iter().filter(|item| item.kind == FileKind::Path) {
        paths.entry(note.prefix().to_owned()).or_default().push(folder.read(&note.name));
    }
    // This gives `None` for an item whose repository is not known.
    let is_asked_for =
        |item: &Item| {
            let paths = paths.get(item.prefix());
            match *selection {
                Selection::All => Some(true),
                Selection::Repository(git_folder) => Some(
                    item.prefix() == repository_prefix(git_folder)
                        || paths.into_iter().flatten().any(|path| path == git_folder.as_os_str().as_bytes()),
                ),
                Selection::Matching(pattern) => Some(paths?.iter().any(|path| {
                    Requester { repo: printable(path), ..Requester::default() }.is_repo(pattern)
                })),
            }
        };
    let has_matched = items.iter().any(|item| is_asked_for(item) == Some(true));
    items.retain(|item| is_asked_for(item) != Some(false));
    // Parts go first, and a second listing finds any item that was renamed meanwhile.
    items.sort_by_key(|item| item.kind != FileKind::Part);
    for item in &items {
        folder.remove_tree(&item.name);
    }
    let keys: BTreeSet<&str> = items.iter().filter_map(|item| key_of(&item.name)).collect();
    for late in list(folder)?.iter().filter(|late| key_of(&late.name).is_some_and(|key| keys.contains(key))) {
        folder.remove_tree(&late.name);
    }
    let is_left = |item: &&Item| {
        folder
            .stat(&item.name)
            .is_ok_and(|status| modified(&status) <= item.modified || item.kind == FileKind::Seed)
    };
    match items.iter().filter(|item| item.kind != FileKind::Path).filter(is_left).count() {
        0 => Ok((DiskUsage::of(&items), has_matched)),
        left => Err(io::Error::other(format!("{left} files could not be removed"))),
    }
}
