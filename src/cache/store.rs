//! The cache folder: finding entries, electing builders, and keeping within bounds.
//!
//! For each key: `.part` while it is built, with `.sock2` beside it; then `.pack`. `.seen` has one byte
//! for each request so far. Removing a file never disturbs those who have it open.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::socket::{AddressFamily, Backlog, SockFlag, SockType, UnixAddr, connect, listen, socket};
use serde::Serialize;

use super::key::{Key, is_key, repository_prefix};
use super::reader::Reader;
use crate::config::CacheSettings;
use crate::git::repository;
use crate::sys::clock::file_age;
use crate::sys::folder::{Folder, without_umask};
use crate::sys::lock;

const LOCK: &str = "lock";
/// The socket's ending changes with the messages, so that two versions never misread each other.
const ENDINGS: [&str; 4] = ["pack", "part", "sock2", "seen"];
/// A builder looks at the size of the whole cache again after writing this much.
const ALLOWANCE: u64 = 32 << 20;
/// The readers who may wait for one builder to accept them.
const BACKLOG: i32 = 1024;
const SWEEP_EVERY: Duration = Duration::from_secs(10);

pub struct Store<'a> {
    folder: Folder,
    settings: &'a CacheSettings,
}

pub enum Found {
    /// Complete, or being built by another request.
    Pack(Reader),
    /// The caller must run a builder, with this file and this socket.
    Nothing(Reader, File, UnixListener),
    /// Not yet asked for more than `min_occurrences` times.
    TooRare,
    /// Too many wait for this pack already.
    Crowded,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Usage {
    pub entries: u64,
    pub bytes: u64,
}

struct Item {
    name: String,
    bytes: u64,
    modified: SystemTime,
}

fn names(key: &Key) -> [String; 4] {
    ENDINGS.map(|ending| [&key.name, ".", ending].concat())
}

impl<'a> Store<'a> {
    /// Where this account's entries go.
    pub fn path(settings: &CacheSettings) -> PathBuf {
        let uid = nix::unistd::geteuid();
        match &settings.dir {
            Some(dir) if settings.shared => dir.clone(),
            Some(dir) => dir.join(uid.to_string()),
            None => format!("/var/tmp/git-throttle-cache-{uid}").into(),
        }
    }

    fn within(folder: Folder, settings: &'a CacheSettings) -> Result<Self> {
        Ok(Self { folder: if settings.shared { folder } else { folder.private()? }, settings })
    }

    pub fn open(settings: &'a CacheSettings) -> Result<Self> {
        Self::within(Folder::open_or_make(&Self::path(settings))?, settings)
    }

    pub fn open_existing(settings: &'a CacheSettings) -> Result<Option<Self>> {
        Folder::open(&Self::path(settings))?.map(|folder| Self::within(folder, settings)).transpose()
    }

    /// Held to rename, elect or sweep, until the file is dropped.
    fn lock(&self) -> Result<File> {
        let file = self
            .folder
            .shared_file(LOCK)
            .with_context(|| format!("cannot write to {}", self.folder.path().display()))?;
        if !lock::flock_within(&file, Duration::from_secs(2))? {
            // Its holder is stopped. At worst, two builders are elected for one pack.
            self.folder.remove(LOCK);
            anyhow::bail!("{} stayed locked", self.folder.path().display());
        }
        Ok(file)
    }

    fn is_fresh(&self, modified: SystemTime) -> bool {
        file_age(modified) < self.settings.max_age
    }

    pub fn find(&self, key: &Key) -> Result<Found> {
        let [pack, part, socket, _] = names(key);
        for _ in 0..3 {
            if let Ok(file) = self.folder.file(&pack, OFlag::O_RDONLY) {
                let built = file.metadata()?.modified()?;
                // Git copies stored objects without checking them, so a pack from a damaged repository can look
                // whole. Any repair changes the repository's packs.
                if self.is_fresh(built) && repository::packs_changed() <= built {
                    return Ok(Found::Pack(Reader::new(key, file, None)));
                }
                self.remove_if_same(&pack, &file);
            }
            let lock = self.lock()?;
            if self.folder.stat(&pack).is_ok() {
                continue;
            }
            return match (self.connect(&socket), self.folder.file(&part, OFlag::O_RDONLY)) {
                (Ok(builder), Ok(file)) => Ok(Found::Pack(Reader::new(key, file, Some(builder)))),
                (Err(Errno::EAGAIN), _) => Ok(Found::Crowded),
                _ if self.is_too_rare(key, &lock)? => Ok(Found::TooRare),
                _ => self
                    .begin(key)
                    .with_context(|| format!("cannot write to {}", self.folder.path().display())),
            };
        }
        anyhow::bail!("{pack} cannot be read or removed")
    }

    fn connect(&self, name: &str) -> nix::Result<UnixStream> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let stream = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
        connect(stream.as_raw_fd(), &UnixAddr::new(&self.folder.short_path(name))?)?;
        Ok(stream.into())
    }

    fn is_too_rare(&self, key: &Key, lock: &File) -> Result<bool> {
        if self.settings.min_occurrences == 0 {
            return Ok(false);
        }
        // Requests that are never cached would otherwise leave their marks for ever.
        if file_age(lock.metadata()?.modified()?) >= SWEEP_EVERY {
            (&*lock).write_all(b"\n")?;
            self.make_room(0)?;
        }
        let [.., seen] = names(key);
        let mut marks = self.folder.file(&seen, OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_CREAT)?;
        if !self.is_fresh(marks.metadata()?.modified()?) {
            marks.set_len(0)?;
        }
        let too_rare = marks.metadata()?.len() < self.settings.min_occurrences.into();
        marks.write_all(if too_rare { b"." } else { b"" })?;
        Ok(too_rare)
    }

    fn begin(&self, key: &Key) -> Result<Found> {
        let [_, part, socket, _] = names(key);
        self.folder.remove(&part);
        self.folder.remove(&socket);
        let file = self.folder.file(&part, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
        // Held for as long as the builder lives, which tells its file from a dead builder's.
        ensure!(lock::flock_within(&file, Duration::from_secs(1))?, "{part} is locked");
        let listener = without_umask(|| UnixListener::bind(self.folder.short_path(&socket)))?;
        listener.set_nonblocking(true)?;
        listen(&listener, Backlog::new(BACKLOG).unwrap_or(Backlog::MAXCONN))?;
        let mut reader =
            Reader::new(key, self.folder.file(&part, OFlag::O_RDONLY)?, Some(self.connect(&socket)?));
        reader.asked_first = true;
        Ok(Found::Nothing(reader, file, listener))
    }

    fn remove_if_same(&self, name: &str, file: &File) -> bool {
        self.folder.holds(name, file) && {
            self.folder.remove(name);
            true
        }
    }

    /// Takes an unfinished entry away, unless another builder has taken its name.
    pub(super) fn withdraw(&self, key: &Key, file: &File) {
        let [_, part, socket, _] = names(key);
        let _lock = self.lock();
        if self.remove_if_same(&part, file) {
            self.folder.remove(&socket);
        }
    }

    /// Makes sure that an entry which has let `reader` down is not served again.
    pub fn discard(&self, key: &Key, reader: &Reader) {
        self.withdraw(key, &reader.file);
        self.remove_if_same(&names(key)[0], &reader.file);
    }

    /// No fsync: an entry that a crash has torn fails its checksums.
    pub(super) fn publish(&self, key: &Key, file: &File) -> Result<()> {
        let [pack, part, socket, _] = names(key);
        let lock = self.lock()?;
        if self.folder.holds(&part, file) {
            self.folder.rename(&part, &pack)?;
            self.folder.remove(&socket);
        }
        drop(lock);
        Ok(self.make_room(0).map(drop)?)
    }

    fn items(&self) -> io::Result<Vec<Item>> {
        let item = |name: String| {
            // The folder may be the operator's, with other files in it.
            let (key, ending) = name.rsplit_once('.')?;
            let ours = is_key(key) && (ENDINGS.contains(&ending) || ending == "sock");
            let status = self.folder.stat(&name).ok().filter(|_| ours)?;
            let modified =
                UNIX_EPOCH + Duration::new(status.st_mtime.try_into().ok()?, status.st_mtime_nsec as u32);
            Some(Item { name, bytes: status.st_size as u64, modified })
        };
        Ok(self.folder.names()?.into_iter().filter_map(item).collect())
    }

    fn spare_disk(&self) -> io::Result<i128> {
        Ok(i128::from(self.folder.free_bytes()?) - i128::from(self.settings.min_free))
    }

    /// What a builder may write before it first counts the cache. Most fetches are smaller.
    pub(super) fn first_allowance(&self) -> u64 {
        self.spare_disk().unwrap_or(0).clamp(0, self.settings.max_size.min(1 << 20).into()) as u64
    }

    /// Removes what has expired or was abandoned, then the oldest packs until `wanted` bytes fit.
    /// Returns how much may be written now.
    pub(super) fn make_room(&self, wanted: u64) -> io::Result<u64> {
        let mut items = self.items()?;
        items.retain(|item| {
            let keep = match item.name.rsplit_once('.') {
                Some((key, "part" | "sock" | "sock2")) => {
                    file_age(item.modified) < Duration::from_secs(1) || self.is_being_built(key)
                }
                _ => self.is_fresh(item.modified),
            };
            if !keep {
                self.folder.remove(&item.name);
            }
            keep
        });
        items.sort_by_key(|item| item.modified);
        let used: u64 = items.iter().map(|item| item.bytes).sum();
        let mut room = (i128::from(self.settings.max_size) - i128::from(used)).min(self.spare_disk()?);
        for item in items.iter().filter(|item| item.name.ends_with(".pack")) {
            if room >= wanted.into() {
                break;
            }
            self.folder.remove(&item.name);
            room += i128::from(item.bytes);
        }
        Ok(room.clamp(0, ALLOWANCE.into()) as u64)
    }

    fn is_being_built(&self, key: &str) -> bool {
        let part = self.folder.file(&[key, ".part"].concat(), OFlag::O_RDONLY);
        part.is_ok_and(|file| {
            fs2::FileExt::try_lock_shared(&file).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        })
    }

    /// The complete entries. With `expire`, those past the bounds are removed first.
    pub fn usage(&self, expire: bool) -> Result<Usage> {
        if expire {
            self.make_room(0)?;
        }
        Ok(total(self.items()?.iter()))
    }

    /// Removes every entry, or those of one git folder. Packs in the making are served but not kept.
    pub fn clear(&self, git_folder: Option<&Path>) -> Result<Usage> {
        let prefix = git_folder.map(repository_prefix).unwrap_or_default();
        let _lock = self.lock()?;
        let mut items = self.items()?;
        items.retain(|item| item.name.starts_with(&prefix));
        items.iter().for_each(|item| self.folder.remove(&item.name));
        Ok(total(items.iter()))
    }
}

fn total<'i>(items: impl Iterator<Item = &'i Item>) -> Usage {
    let packs = items.filter(|item| item.name.ends_with(".pack"));
    packs
        .fold(Usage::default(), |sum, item| Usage { entries: sum.entries + 1, bytes: sum.bytes + item.bytes })
}
