//! A seed: an earlier pack, kept as an object folder that `pack-objects` looks in before the repository's own.
//!
//! Git still decides what is sent. It only finds most of those objects compressed already, and copies them.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use serde::{Deserialize, Serialize};

use crate::config::CacheSettings;
use crate::git::pack_request::PackRequest;
use crate::git::repository::{ALTERNATES, OBJECT_DIRECTORY};
use crate::sys::clock::file_age;
use crate::sys::process::Launch;

pub const ENDING: &str = "seed";
const MANIFEST: &str = "manifest.json";
/// Empty but for its length, which counts the files that builds from this seed have not found in it.
const MISSED: &str = "missed";
const VERSION: u32 = 1;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    version: u32,
    /// The commit that its pack was for, and how many files that has.
    pub commit: String,
    pub files: u64,
    /// Of the names and contents of all files in `pack/`.
    pub checksum: u32,
    /// The checksum of the seed that this one was made from.
    pub parent: Option<u32>,
}

pub struct Seed {
    pub path: PathBuf,
    pub manifest: Manifest,
}

/// Where a new seed's pack comes from.
pub enum Origin<'a> {
    /// The pack that has just been sent, which this writes.
    Sent(&'a dyn Fn(&mut dyn io::Write) -> Result<()>),
    /// Another seed, which `pack-objects` copies in a fraction of the time that it takes to index a pack.
    Parent { seed: &'a Seed, pack_objects: &'a Launch, request: &'a PackRequest },
}

pub fn made_at(path: &Path) -> Option<SystemTime> {
    path.join(MANIFEST).symlink_metadata().ok()?.modified().ok()
}

pub fn is_fresh(path: &Path, settings: &CacheSettings) -> bool {
    made_at(path).zip(settings.seed_max_age).is_some_and(|(made, most)| file_age(made) < most)
}

fn files(path: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(path.join("pack")).into_iter().flatten().flatten();
    let mut files: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
    files.sort();
    files
}

fn checksum(path: &Path) -> io::Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    for file in files(path) {
        hasher.update(file.file_name().unwrap_or_default().as_encoded_bytes());
        let mut file = BufReader::with_capacity(1 << 17, File::open(file)?);
        while let bytes @ [_, ..] = file.fill_buf()? {
            hasher.update(bytes);
            let length = bytes.len();
            file.consume(length);
        }
    }
    Ok(hasher.finalize())
}

/// The folders to look in after a seed: `first`, then the repository's own.
fn alternates(first: Option<&Path>) -> OsString {
    let quoted = |path: &Path| {
        let escape = |&byte: &u8| matches!(byte, b'"' | b'\\').then_some(b'\\').into_iter().chain([byte]);
        let escaped: Vec<u8> = path.as_os_str().as_bytes().iter().flat_map(escape).collect();
        OsString::from_vec([b"\"", &escaped[..], b"\""].concat())
    };
    let folders = first.map(quoted).into_iter().chain(["objects".into()]).chain(env::var_os(ALTERNATES));
    folders.collect::<Vec<_>>().join(OsStr::new(":"))
}

impl Seed {
    pub fn open(path: PathBuf) -> Option<Self> {
        let manifest: Manifest = serde_json::from_slice(&fs::read(path.join(MANIFEST)).ok()?).ok()?;
        (manifest.version == VERSION).then_some(Self { path, manifest })
    }

    /// Fills the empty folder `path`. What it makes gets the folder's mode.
    pub fn make(path: &Path, commit: &str, files_in_commit: u64, origin: Origin) -> Result<()> {
        let mode = path.metadata()?.mode() & 0o7777;
        fs::create_dir(path.join("pack"))?;
        let git = |arguments: &[&str]| {
            let words = ["git", "-c", "core.fsync=none"].iter().chain(arguments);
            let mut git = Launch::of(words.map(Into::into).collect()).child();
            git.env(OBJECT_DIRECTORY, path).env_remove(ALTERNATES).stdout(Stdio::null());
            git
        };
        let parent = match origin {
            Origin::Sent(write_pack) => {
                let mut index =
                    git(&["index-pack", "--stdin", "--threads=1"]).stdin(Stdio::piped()).spawn()?;
                write_pack(&mut index.stdin.take().context("no pipe")?)?;
                ensure!(index.wait()?.success(), "git index-pack failed");
                None
            }
            Origin::Parent { seed, pack_objects, request } => {
                let for_a_client = ["--stdout", "--thin", "--progress"].map(OsString::from);
                let mut repack = git(&[]);
                repack.args(pack_objects.argv[1..].iter().filter(|word| !for_a_client.contains(word)));
                repack.arg("--threads=1").arg(path.join("pack/pack")).stdin(request.as_input()?);
                let status = repack.env(ALTERNATES, alternates(Some(&seed.path))).status()?;
                ensure!(status.success() && seed.is_intact(), "git pack-objects failed");
                Some(seed.manifest.checksum)
            }
        };
        // Git looks in a multi-pack index first, but otherwise in the pack that it used last.
        ensure!(git(&["multi-pack-index", "write"]).status()?.success(), "git multi-pack-index failed");
        let manifest = Manifest {
            version: VERSION,
            commit: commit.into(),
            files: files_in_commit,
            checksum: checksum(path)?,
            parent,
        };
        File::create(path.join(MISSED))?;
        fs::write(path.join(MANIFEST), serde_json::to_vec(&manifest)?)?;
        for file in files(path).into_iter().chain([MANIFEST, MISSED].map(|name| path.join(name))) {
            fs::set_permissions(file, Permissions::from_mode(mode & 0o660))?;
        }
        Ok(fs::set_permissions(path.join("pack"), Permissions::from_mode(mode))?)
    }

    /// `launch`, looking here first.
    pub fn applied_to(&self, launch: &Launch) -> Launch {
        let env = [(OBJECT_DIRECTORY, Some(self.path.clone().into())), (ALTERNATES, Some(alternates(None)))];
        Launch { env: [&launch.env[..], &env].concat(), ..launch.clone() }
    }

    /// Git checks nothing that it copies, so this must be asked before a pack that came from here is sent.
    pub fn is_intact(&self) -> bool {
        checksum(&self.path).is_ok_and(|checksum| checksum == self.manifest.checksum)
    }

    pub fn pack_bytes(&self) -> u64 {
        let packs = files(&self.path).into_iter().filter(|file| file.extension() == Some(OsStr::new("pack")));
        packs.filter_map(|pack| pack.metadata().ok()).map(|status| status.len()).sum()
    }

    /// Adds `files` to those that it has lacked. Returns true, and counts from 0 again, once they are `enough`.
    pub fn count_missed(&self, files: u64, enough: u64) -> io::Result<bool> {
        let counter =
            File::options().write(true).custom_flags(libc::O_NOFOLLOW).open(self.path.join(MISSED))?;
        let total = counter.metadata()?.len() + files;
        counter.set_len(if total < enough { total } else { 0 }).map(|()| total >= enough)
    }

    pub fn last_used(path: &Path) -> Option<SystemTime> {
        path.metadata().ok()?.modified().ok()
    }

    pub fn note_use(&self) {
        let now = TimeSpec::UTIME_NOW;
        let _ = utimensat(AT_FDCWD, &self.path, &now, &now, UtimensatFlags::FollowSymlink);
    }

    /// Unless another seed has taken its place.
    pub fn discard(self) {
        if Self::open(self.path.clone()).is_none_or(|present| present.manifest == self.manifest) {
            let _ = fs::remove_dir_all(self.path);
        }
    }
}
