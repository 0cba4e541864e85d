//! A seed in the making. It is laid out as an object folder, so that git can write to it and copy from it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;
use std::time::SystemTime;

use anyhow::{Context, Result};
use fs2::FileExt;
use nix::fcntl::OFlag;

use super::folder::{JOINS, MANIFEST, Manifest, Seed};
use super::wanted::{STREAM_LARGE_FILES, git};
use crate::cache::accounts::Evicts;
use crate::cache::in_use::retire;
use crate::cache::job::Job;
use crate::cache::key::Key;
use crate::cache::store::Store;
use crate::cache::{part, sealed, total};
use crate::git::repository::{ALTERNATES, OBJECT_DIRECTORY};
use crate::sys::fd;
use crate::sys::folder::{BLOCK, Folder};
use crate::sys::process::{limit_file_size, with_file_size_limit};

/// A file with no data, as long as the room that is kept ahead, so that whoever lists the cache counts that room.
const ROOM: &str = "room";

/// The folders in which git is to look for objects: `first`, and then the repository's own.
fn alternates(first: &Path) -> OsString {
    let quoted = |path: &Path| {
        let mut escaped = Vec::new();
        for &byte in path.as_os_str().as_bytes() {
            if matches!(byte, b'"' | b'\\') {
                escaped.push(b'\\');
            }
            escaped.push(byte);
        }
        OsString::from_vec([b"\"", &escaped[..], b"\""].concat())
    };
    let folders = [quoted(first), "objects".into()].into_iter().chain(env::var_os(ALTERNATES));
    folders.collect::<Vec<_>>().join(OsStr::new(":"))
}

/// It is removed unless it is published.
pub struct Draft<'a> {
    store: &'a Store<'a>,
    name: String,
    folder: Folder,
    packs: Folder,
    _lock: File,
    /// What it has been counted to take on disk.
    reserved: u64,
}

impl<'a> Draft<'a> {
    pub fn begin(store: &'a Store<'a>, key: &Key) -> Result<Self> {
        let name = part::name_for(key);
        let lock = File::open(store.folder.make_folder(&name)?)?;
        lock.lock_exclusive()?;
        let folder = store.folder.folder(&name).context("the draft has gone")?;
        folder.make_folder("pack")?;
        let packs = folder.folder("pack").context("the draft has gone")?;
        Ok(Self { store, name, folder, packs, _lock: lock, reserved: 0 })
    }

    /// Counts what the draft has grown by, and `more`.
    fn reserve(&mut self, more: u64) -> Result<()> {
        let bytes = self.store.folder.size_of_tree(&self.name) + more.next_multiple_of(BLOCK);
        self.store.bounds().reserve(bytes.saturating_sub(self.reserved), Evicts::UntriedSeeds)?;
        self.reserved = self.reserved.max(bytes);
        Ok(())
    }

    /// A new file in `pack/`, which has its full length at once.
    pub fn add_file(&mut self, name: &str, bytes: u64) -> Result<File> {
        self.reserve(bytes)?;
        let file = self.packs.file(name, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
        file.set_len(bytes)?;
        Ok(file)
    }

    /// The file in `pack/` that has this `ending`.
    pub fn open(&self, ending: &str) -> Result<File> {
        let name = self.packs.names()?.into_iter().find(|name| name.ends_with(ending));
        Ok(self
            .packs
            .file(&name.with_context(|| format!("git has written no {ending}"))?, OFlag::O_RDONLY)?)
    }

    /// Git is given the draft as its object folder, so that not even a temporary file goes into the repository.
    fn git(&self, arguments: &[&str]) -> Command {
        let settings = [
            "core.fsync=none",
            "pack.packSizeLimit=0",
            "pack.writeReverseIndex=false",
            "pack.indexVersion=2",
        ];
        let mut git = git(&[&settings.map(|setting| ["-c", setting]).concat(), arguments].concat());
        git.env(OBJECT_DIRECTORY, self.folder.path()).env_remove(ALTERNATES);
        git
    }

    /// Room is kept `ahead` of what git has written.
    fn run(&mut self, job: &mut Job, mut command: Command, input: &[u8], ahead: u64) -> Result<()> {
        self.add_file(ROOM, ahead)?;
        with_file_size_limit(&mut command, self.reserved);
        job.read(command, input, |child, _| {
            self.reserve(0)?;
            limit_file_size(child, self.reserved);
            Ok(())
        })?;
        self.packs.remove(ROOM);
        Ok(())
    }

    /// Has git index the `pack`. It checks each object as it does, so no damage of the repository's gets into the seed.
    pub fn index(&mut self, job: &mut Job, pack: &str, ahead: u64) -> Result<()> {
        let mut command = self.git(&["-c", STREAM_LARGE_FILES, "index-pack", "--threads=1"]);
        command.arg(self.packs.path().join(pack));
        self.run(job, command, b"", ahead)
    }

    /// Has git write a pack of `objects`, and its index. It checks each object that it copies.
    pub fn fill(&mut self, job: &mut Job, objects: &[u8], parent: &Seed, ahead: u64) -> Result<()> {
        let mut command = self.git(&["pack-objects", "--quiet", "--delta-base-offset"]);
        command.arg(self.packs.path().join("pack")).env(ALTERNATES, alternates(parent.folder.path()));
        self.run(job, command, objects, ahead)
    }

    /// Makes the seed fit to be a parent. Git looks in a multi-pack index first, but otherwise in the pack that it used
    /// last.
    pub fn add_multi_pack_index(&mut self, job: &mut Job) -> Result<()> {
        let ahead = 2 * self.open(".idx")?.metadata()?.len();
        self.run(job, self.git(&["multi-pack-index", "write"]), b"", ahead)
    }

    /// Gives the draft the `name` of a slot, in place of whatever is there. Its age counts from `made_at`.
    pub fn publish(mut self, name: &str, mut manifest: Manifest, made_at: SystemTime) -> Result<()> {
        let mode = self.folder.metadata()?.mode() & 0o660;
        for name in self.packs.names()?.into_iter().filter(|name| !name.starts_with('.')) {
            let file = self.packs.file(&name, OFlag::O_RDONLY)?;
            file.set_permissions(fs::Permissions::from_mode(mode))?;
            manifest.checksums.insert(name, crc32fast::hash(&fd::map(&file)?));
        }
        let manifest = sealed::encode(&manifest)?;
        self.reserve(manifest.len() as u64 + 2 * BLOCK)?;
        self.folder.replace(MANIFEST, &manifest, |file| file.set_modified(made_at))?;
        self.folder.shared_file(JOINS)?;
        retire(&self.store.folder, name);
        Ok(total::rename(&self.store.folder, &self.name, name)?)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        self.store.folder.remove_tree(&self.name);
    }
}
