//! The name of a pack: a digest of everything that decides its bytes.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use crate::git::pack_request::PackRequest;
use crate::sys::process::Launch;
use crate::text::fingerprint;

/// Changes whenever the format of an entry or the recipe of a key does.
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
    pub(super) seed: u32,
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

struct Recipe(Sha256);

impl Recipe {
    /// With its length, so that no two lists of parts give the same bytes.
    fn add(&mut self, part: impl AsRef<[u8]>) {
        self.0.update(part.as_ref().len().to_le_bytes());
        self.0.update(part);
    }

    /// Which file this is, as opposed to one that was made later under the same name and inode.
    fn add_identity(&mut self, path: &Path) {
        let identity = fs::metadata(path).ok().map(|status| {
            let changed = status.is_file().then(|| (status.ctime(), status.ctime_nsec()));
            (status.dev(), status.ino(), status.created().ok(), changed)
        });
        self.add(format!("{identity:?}"));
    }

    /// `--include-tag` adds whatever tags point into the pack, and the request does not name them.
    fn add_tags(&mut self) -> Result<()> {
        let list = ["git", "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags/"];
        let mut git = Launch::of(list.map(Into::into).into()).child();
        let mut git = git.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let copied = git.stdout.take().map(|mut tags| io::copy(&mut tags, self));
        ensure!(git.wait()?.success() && copied.is_some_and(|result| result.is_ok()), "cannot list the tags");
        Ok(())
    }
}

impl io::Write for Recipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Key {
    /// The key of the pack that `launch` would build in the current folder; `None` if it must not be
    /// cached. `config` is the part of git's own configuration that shapes packs.
    pub fn of(launch: &Launch, request: &PackRequest, git: &Path, config: &[u8]) -> Result<Option<Self>> {
        let keyable = !launch.argv.iter().any(|word| depends_on_more(word.as_bytes()));
        if !keyable || request.length > LONGEST_REQUEST {
            return Ok(None);
        }
        let request = request.normalised()?;
        let folder = std::env::current_dir()?;
        let mut recipe = Recipe(Sha256::new());
        for part in [FORMAT.as_bytes(), folder.as_os_str().as_bytes(), &request, config] {
            recipe.add(part);
        }
        for path in [Path::new("."), Path::new("objects"), Path::new("config"), git] {
            recipe.add_identity(path);
        }
        for name in ENVIRONMENT {
            recipe.add(format!("{:?}", std::env::var_os(name)));
        }
        let named = ["GIT_SHALLOW_FILE", "GIT_GRAFT_FILE"].into_iter().filter_map(std::env::var_os);
        for file in named.chain(FILES.map(Into::into)) {
            recipe.add(fs::read(file).unwrap_or_default());
        }
        let words: Vec<&[u8]> =
            launch.argv.iter().filter(|&word| word != "--progress").map(|word| word.as_bytes()).collect();
        recipe.add(words.join(&0));
        if words.contains(&&b"--include-tag"[..]) {
            recipe.add_tags()?;
        }
        let digest = recipe.0.finalize();
        let hex: String = digest[..DIGEST_BYTES].iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(Some(Self { name: repository_prefix(&folder) + &hex, seed: crc32fast::hash(&digest) }))
    }
}
