//! The name of a pack: a digest of everything that decides its bytes.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::git::executable::RealGit;
use crate::git::pack_file::Hash;
use crate::git::pack_request::{self, PackRequest};
use crate::git::{config, refs, repository};
use crate::history::RecordKind;
use crate::sys::process::Launch;
use crate::text::fingerprint;

/// Changes whenever the format of an entry does.
const FORMAT: &str = "git-throttle pack 3";
/// A longer request, of some 400,000 objects, is served without the cache.
const LONGEST_REQUEST: usize = 16 << 20;
const DIGEST_BYTES: usize = 20;
/// The variables and the files that say where a repository's objects are.
const PLACE_VARIABLES: [&str; 6] = [
    "GIT_DIR",
    "GIT_COMMON_DIR",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_QUARANTINE_PATH",
];
const PLACE_FILES: [&str; 3] = ["config", "objects/info/alternates", "commondir"];
/// The variables and the files that change which parents a commit has.
const GRAFT_VARIABLES: [&str; 2] = ["GIT_SHALLOW_FILE", "GIT_GRAFT_FILE"];
const GRAFT_FILES: [&str; 2] = ["shallow", "info/grafts"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    /// The repository's prefix, then the digest.
    pub(super) name: String,
    /// Starts the entry's checksum, so that one entry cannot pass for another.
    pub(super) salt: u32,
}

impl Key {
    fn new(git_folder: &Path, digest: Sha256) -> Self {
        let digest = digest.finalize();
        let name = repository_prefix(git_folder) + &hex::encode(&digest[..DIGEST_BYTES]);
        Self { name, salt: crc32fast::hash(&digest) }
    }

    pub(super) fn file(&self, ending: &str) -> String {
        [&self.name, ".", ending].concat()
    }
}

/// What the names of one repository's entries start with.
pub fn repository_prefix(git_folder: &Path) -> String {
    format!("{:016x}-", fingerprint(git_folder.as_os_str().as_bytes()))
}

/// Whether `name` could be a key's.
fn is_key(name: &str) -> bool {
    let lengths = name.split_once('-').map(|(prefix, digest)| (prefix.len() + 1, digest.len()));
    lengths == Some((repository_prefix(Path::new("")).len(), 2 * DIGEST_BYTES))
        && name.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}

/// The key that the file called `name` belongs to.
pub(super) fn key_of(name: &str) -> Option<&str> {
    name.split_once('.').map(|(key, _)| key).filter(|key| is_key(key))
}

/// Packfile URIs come from configuration, and may be signed or short-lived. A sparse filter may name its
/// patterns by a ref, which can move; within `combine:` it may be percent-encoded.
fn depends_on_more(argument: &[u8]) -> bool {
    let is_sparse = |filter: &[u8]| filter.contains(&b'%') || filter.windows(6).any(|word| word == b"sparse");
    argument.starts_with(b"--uri-protocol") || argument.strip_prefix(b"--filter=").is_some_and(is_sparse)
}

/// Adds `part` with its length, so that no two lists of parts give the same bytes.
fn add(digest: &mut Sha256, part: impl AsRef<[u8]>) {
    digest.update(part.as_ref().len().to_le_bytes());
    digest.update(part);
}

/// Which file this is, as opposed to one that was made later under the same name and inode.
fn identity(path: &Path) -> String {
    let identity = fs::metadata(path).ok().map(|status| {
        let changed = status.is_file().then(|| (status.ctime(), status.ctime_nsec()));
        (status.dev(), status.ino(), status.created().ok(), changed)
    });
    format!("{identity:?}")
}

/// What `upload-pack` asks for.
#[derive(Clone, Copy)]
pub struct Order<'a> {
    /// The bare command, and what builds the pack: the same command, or a hook around it.
    pub pack_objects: &'a Launch,
    pub launch: &'a Launch,
    pub request: &'a PackRequest,
    pub kind: RecordKind,
    pub state_dir: &'a Path,
}

impl<'a> Order<'a> {
    pub(super) fn has_hook(self) -> bool {
        self.launch.argv != self.pack_objects.argv
    }

    pub(super) fn has(self, option: &str) -> bool {
        pack_request::has(&self.pack_objects.argv, option)
    }

    pub(super) fn filter(self) -> Option<&'a str> {
        pack_request::filter(&self.pack_objects.argv)
    }

    /// An operator's hook must see the real request, and may change what is sent.
    pub fn can_be_seeded(self) -> bool {
        !self.has_hook() && self.request.shape.can_be_seeded(&self.pack_objects.argv)
    }
}

/// All that goes into a pack of the repository in the current folder.
pub struct Recipe<'a> {
    pub order: Order<'a>,
    pub folder: PathBuf,
    git: RealGit,
    /// The part of git's own configuration that shapes packs.
    config: Vec<u8>,
}

impl<'a> Recipe<'a> {
    pub fn new(order: Order<'a>) -> Result<Self> {
        let git = RealGit::on_path().context("no git on PATH")?;
        let config = config::about_packs(&git, order.state_dir)?;
        Ok(Self { order, folder: env::current_dir()?, git, config })
    }

    pub fn hash(&self) -> Hash {
        self.order.request.shape.hash
    }

    pub fn prefix(&self) -> String {
        repository_prefix(&self.folder)
    }

    fn words(&self) -> impl Iterator<Item = &[u8]> {
        pack_request::shaping(&self.order.launch.argv).map(|word| word.as_bytes())
    }

    /// `None` if the pack must not be cached.
    pub fn key(&self) -> Option<Key> {
        if self.words().any(depends_on_more) || self.order.request.length > LONGEST_REQUEST {
            return None;
        }
        // `--include-tag` adds whatever tags point into the pack, and the request does not name them.
        let tags = if self.order.has("--include-tag") { refs::tags_version()? } else { String::new() };
        let mut digest = self.digest_of_graph(&self.folder);
        add(&mut digest, self.order.request.normalised().ok()?);
        add(&mut digest, self.words().collect::<Vec<_>>().join(&0));
        add(&mut digest, tags);
        add(&mut digest, identity(Path::new("config")));
        for name in PLACE_VARIABLES {
            add(&mut digest, format!("{:?}", env::var_os(name)));
        }
        for file in PLACE_FILES {
            add(&mut digest, fs::read(file).unwrap_or_default());
        }
        Some(Key::new(&self.folder, digest))
    }

    /// The key of the seeds for requests of this kind, which the forks of one object store share. `None` if only git can
    /// build the pack.
    pub fn seed_key(&self) -> Option<Key> {
        let (shape, kind) = (self.order.request.shape, self.order.kind);
        // Bitmaps, from which a seed may be made, take no notice of grafts.
        let has_grafts = env::var_os("GIT_GRAFT_FILE").is_some() || Path::new("info/grafts").exists();
        if !self.order.can_be_seeded() || has_grafts || !repository::has_usual_object_folder() {
            return None;
        }
        let store = repository::object_store()?;
        let mut digest = self.digest_of_graph(&store);
        let depth = (self.order.has("--shallow-file"), self.order.request.is_at_depth_1());
        add(
            &mut digest,
            format!("seed {kind:?} {depth:?} {:?} {}", self.order.filter(), shape.wants.ilog(16)),
        );
        Some(Key::new(&store, digest))
    }

    /// Covers which repository `folder` is, how git sees its history, and how git packs.
    fn digest_of_graph(&self, folder: &Path) -> Sha256 {
        let mut digest = Sha256::new();
        for part in [FORMAT.as_bytes(), folder.as_os_str().as_bytes(), &self.config] {
            add(&mut digest, part);
        }
        for path in [folder, &folder.join("objects"), &self.git.path] {
            add(&mut digest, identity(path));
        }
        let named = GRAFT_VARIABLES.map(|name| env::var_os(name).map(PathBuf::from));
        for file in named.into_iter().chain(GRAFT_FILES.map(|name| Some(name.into()))) {
            add(&mut digest, [u8::from(file.is_some())]);
            add(&mut digest, file.and_then(|file| fs::read(file).ok()).unwrap_or_default());
        }
        digest
    }
}
