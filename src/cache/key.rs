//! The name of a pack: a digest of everything that decides its bytes.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::git::executable::RealGit;
use crate::git::pack_request::PackRequest;
use crate::git::{config, repository};
use crate::sys::process::Launch;
use crate::text::fingerprint;

/// Changes whenever the format of an entry does.
const FORMAT: &str = "git-throttle pack 1";
/// A longer request, of some 400,000 objects, is served without the cache.
const LONGEST_REQUEST: usize = 16 << 20;
const DIGEST_BYTES: usize = 20;
const ENVIRONMENT: [&str; 10] = [
    "GIT_DIR",
    "GIT_COMMON_DIR",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_QUARANTINE_PATH",
    "GIT_SHALLOW_FILE",
    "GIT_GRAFT_FILE",
    "GIT_NO_REPLACE_OBJECTS",
    "GIT_REPLACE_REF_BASE",
];
const FILES: [&str; 5] = ["config", "shallow", "info/grafts", "objects/info/alternates", "commondir"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    /// The repository's prefix, then the digest.
    pub(super) name: String,
    /// Starts the entry's checksum, so that one entry cannot pass for another.
    pub(super) salt: u32,
}

impl Key {
    pub(super) fn file(&self, ending: &str) -> String {
        [&self.name, ".", ending].concat()
    }
}

/// What the names of one repository's entries start with.
pub fn repository_prefix(git_folder: &Path) -> String {
    format!("{:016x}-", fingerprint(git_folder.as_os_str().as_bytes()))
}

/// Whether `name` could be a key's.
pub(super) fn is_key(name: &str) -> bool {
    let lengths = name.split_once('-').map(|(prefix, digest)| (prefix.len() + 1, digest.len()));
    lengths == Some((repository_prefix(Path::new("")).len(), 2 * DIGEST_BYTES))
}

/// Packfile URIs come from configuration, and may be signed or short-lived. A sparse filter may name its
/// patterns by a ref, which can move; within `combine:` it may be percent-encoded.
fn depends_on_more(argument: &[u8]) -> bool {
    let is_sparse = |filter: &[u8]| filter.contains(&b'%') || filter.windows(6).any(|word| word == b"sparse");
    argument.starts_with(b"--uri-protocol") || argument.strip_prefix(b"--filter=").is_some_and(is_sparse)
}

/// With its length, so that no two lists of parts give the same bytes.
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

/// All that goes into a pack of the repository in the current folder.
pub struct Recipe<'a> {
    /// The bare command, and what builds the pack: that, or a hook around it.
    pub pack_objects: &'a Launch,
    pub launch: &'a Launch,
    pub request: &'a PackRequest,
    pub folder: PathBuf,
    git: PathBuf,
    /// The part of git's own configuration that shapes packs.
    config: Vec<u8>,
}

impl<'a> Recipe<'a> {
    pub fn new(
        pack_objects: &'a Launch,
        launch: &'a Launch,
        request: &'a PackRequest,
        state_dir: &Path,
    ) -> Result<Self> {
        let git = RealGit::on_path().context("no git on PATH")?;
        let config = config::about_packs(&git, state_dir)?;
        Ok(Self { pack_objects, launch, request, folder: env::current_dir()?, git: git.path, config })
    }

    pub fn has_hook(&self) -> bool {
        self.launch.argv != self.pack_objects.argv
    }

    pub fn filters(&self) -> impl Iterator<Item = &[u8]> {
        self.words().filter(|word| word.starts_with(b"--filter"))
    }

    fn words(&self) -> impl Iterator<Item = &[u8]> {
        self.launch.argv.iter().filter(|&word| word != "--progress").map(|word| word.as_bytes())
    }

    /// `None` if the pack must not be cached.
    pub fn key(&self) -> Option<Key> {
        if self.words().any(depends_on_more) || self.request.length > LONGEST_REQUEST {
            return None;
        }
        // `--include-tag` adds whatever tags point into the pack, and the request does not name them.
        let has_tags = self.words().any(|word| word == b"--include-tag");
        let tags = if has_tags { repository::tags_version()? } else { String::new() };
        Some(self.digest(&self.request.normalised().ok()?, self.words().collect(), tags.as_bytes()))
    }

    /// For a pack that a seed can help: the key of its seeds, and the commit that it wants. Any other pack can
    /// use the repository's own deltas and bitmaps.
    pub fn seed_key(&self) -> Option<(Key, String)> {
        let shape = self.request.shape;
        let (commit, is_depth_1) = self
            .request
            .shallow_tip()
            .filter(|_| shape.haves == 0 && repository::has_usual_object_folder())?;
        let kind = format!("seed {is_depth_1} {}", shape.wants.max(1).ilog2());
        Some((self.digest(kind.as_bytes(), self.filters().collect(), &[]), commit))
    }

    fn digest(&self, request: &[u8], words: Vec<&[u8]>, tags: &[u8]) -> Key {
        let mut digest = Sha256::new();
        for part in [FORMAT.as_bytes(), self.folder.as_os_str().as_bytes(), request, &self.config] {
            add(&mut digest, part);
        }
        for path in [Path::new("."), Path::new("objects"), Path::new("config"), &self.git] {
            add(&mut digest, identity(path));
        }
        for name in ENVIRONMENT {
            add(&mut digest, format!("{:?}", env::var_os(name)));
        }
        let named = ["GIT_SHALLOW_FILE", "GIT_GRAFT_FILE"].into_iter().filter_map(env::var_os);
        for file in named.chain(FILES.map(Into::into)) {
            add(&mut digest, fs::read(file).unwrap_or_default());
        }
        add(&mut digest, words.join(&0));
        let digest = digest.chain_update(tags).finalize();
        let hex: String = digest[..DIGEST_BYTES].iter().map(|byte| format!("{byte:02x}")).collect();
        Key { name: repository_prefix(&self.folder) + &hex, salt: crc32fast::hash(&digest) }
    }
}
