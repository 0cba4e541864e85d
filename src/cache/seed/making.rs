//! Having git write a seed. Git writes the index as it goes, and checks each object that it copies. So no seed carries
//! a repository's damage past the repair.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use fs2::FileExt;

use super::folder::{BuildCost, MANIFEST, MISSED, Manifest, Reach, Seed, VERSION};
use super::wanted::git;
use crate::cache::in_use::retire;
use crate::cache::job::Job;
use crate::cache::key::Key;
use crate::cache::part;
use crate::cache::store::Store;
use crate::cache::total;
use crate::git::pack_file::{Hash, Index};
use crate::git::repository::{self, ALTERNATES, OBJECT_DIRECTORY};
use crate::sys::fd;
use crate::sys::process::{limit_file_size, with_file_size_limit};

/// Room is kept this far ahead of what git has written. That is more than git can write between two measurements.
const AHEAD: u64 = 64 << 20;
/// A file with no data, as long as the room that is kept ahead, so that whoever lists the cache counts that room.
const ROOM: &str = "room";

/// The folders in which git is to look for objects: `first`, and then the repository's own.
fn alternates(first: Option<&Path>) -> OsString {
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
    let folders = first.map(quoted).into_iter().chain(["objects".into()]).chain(env::var_os(ALTERNATES));
    folders.collect::<Vec<_>>().join(OsStr::new(":"))
}

/// A seed in the making. It is removed unless it is published.
pub struct Draft<'a> {
    store: &'a Store<'a>,
    name: String,
    path: PathBuf,
    _lock: File,
    /// What the draft has been measured to take on disk, with the room ahead.
    reserved: u64,
}

impl<'a> Draft<'a> {
    pub fn begin(store: &'a Store<'a>, key: &Key) -> Result<Self> {
        let name = part::name_for(key);
        let path = store.folder.make_folder(&name)?;
        let lock = File::open(&path)?;
        lock.lock_exclusive()?;
        let ahead = AHEAD.min(store.settings.max_size / 2);
        let draft = Self { store, name, path, _lock: lock, reserved: ahead };
        fs::create_dir(draft.path.join("pack"))?;
        store.bounds().reserve(ahead)?;
        File::create(draft.path.join(ROOM))?.set_len(ahead)?;
        Ok(draft)
    }

    /// Git is given the draft as its object folder, so that not even a temporary file goes into the repository.
    fn git(&self, arguments: &[&str]) -> Command {
        let settings = ["core.fsync=none", "pack.packSizeLimit=0", "pack.writeReverseIndex=false"];
        let mut git = git(&[&settings.map(|setting| ["-c", setting]).concat(), arguments].concat());
        git.env(OBJECT_DIRECTORY, &self.path).env_remove(ALTERNATES);
        git
    }

    fn run(&mut self, job: &mut Job, mut command: Command, input: &[u8]) -> Result<()> {
        with_file_size_limit(&mut command, self.reserved);
        job.read(command, input, |child, _| {
            let bytes = self.store.folder.size_of_tree(&self.name);
            self.store.bounds().reserve(bytes.saturating_sub(self.reserved))?;
            self.reserved = self.reserved.max(bytes);
            limit_file_size(child, self.reserved);
            Ok(())
        })
    }

    /// Runs `pack-objects` with more `options`. Git copies from `parent` the objects that are compressed there already.
    pub fn fill(
        &mut self,
        job: &mut Job,
        options: &[&str],
        input: &[u8],
        parent: Option<&Seed>,
    ) -> Result<()> {
        let mut command = self.git(&["pack-objects", "--quiet", "--delta-base-offset", "--index-version=2"]);
        command.args(options).arg(self.path.join("pack/pack"));
        command.env(ALTERNATES, alternates(parent.map(|parent| parent.folder.path())));
        self.run(job, command, input)
    }

    /// Makes the seed fit to be a parent. Git looks in a multi-pack index first, but otherwise in the pack that it used
    /// last.
    pub fn add_multi_pack_index(&mut self, job: &mut Job) -> Result<()> {
        self.run(job, self.git(&["multi-pack-index", "write"]), b"")
    }

    pub fn add_file(&self, name: &str, content: &[u8]) -> Result<()> {
        Ok(fs::write(self.path.join("pack").join(name), content)?)
    }

    /// Gives the draft the `name` of a slot, in place of whatever is there.
    pub fn publish(self, name: &str, hash: Hash, cost: BuildCost, reach: Option<Reach>) -> Result<()> {
        let mode = self.path.metadata()?.mode() & 0o7777;
        let mut checksums = BTreeMap::new();
        let mut objects = None;
        for file in fs::read_dir(self.path.join("pack"))? {
            let path = file?.path();
            let bytes = fd::map(&File::open(&path)?)?;
            if path.extension() == Some(OsStr::new("idx")) {
                objects = Some(Index::parse(&bytes[..], hash)?.count() as u64);
            }
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            checksums.insert(name, crc32fast::hash(&bytes));
            fs::set_permissions(&path, Permissions::from_mode(mode & 0o660))?;
        }
        let objects = objects.context("git has written no index")?;
        let manifest = Manifest {
            version: VERSION,
            checksums,
            objects,
            cost,
            stored_as: repository::largest_pack(),
            history: reach,
        };
        fs::remove_file(self.path.join(ROOM))?;
        for (file, content) in [(MISSED, Vec::new()), (MANIFEST, serde_json::to_vec(&manifest)?)] {
            fs::write(self.path.join(file), content)?;
            fs::set_permissions(self.path.join(file), Permissions::from_mode(mode & 0o660))?;
        }
        fs::set_permissions(self.path.join("pack"), Permissions::from_mode(mode))?;
        retire(&self.store.folder, name);
        Ok(total::rename(&self.store.folder, &self.name, name)?)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        self.store.folder.remove_tree(&self.name);
    }
}
