//! Finding the file, and reading it whole even while it is being rewritten.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::document::{Document, Fault};
use super::{decode, properties, toml};
use crate::sys::clock::file_age;

const SYSTEM_FOLDER: &str = "/etc";
const NAME: &str = "git-throttle/config.toml";
const MAX_BYTES: u64 = 1 << 20;
/// A file written more lately than this may be half done: editors truncate first, then write.
const SETTLE: Duration = Duration::from_millis(20);
const TRIES: u32 = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Named(PathBuf),
    /// The user's config folder, then the system's. Finding nothing is fine.
    Search {
        user_folder: Option<PathBuf>,
    },
}

impl Source {
    pub fn named(&self) -> Option<&Path> {
        match self {
            Self::Named(path) => Some(path),
            Self::Search { .. } => None,
        }
    }
}

/// One version of one file.
#[derive(Clone, Debug, PartialEq)]
pub struct Found {
    pub path: PathBuf,
    modified: SystemTime,
    size: u64,
    inode: u64,
    mode: u32,
}

impl Found {
    /// Whether it looks like the first half of a rewrite in place, whose second half may be slow.
    pub fn is_just_emptied(&self) -> bool {
        self.size == 0 && file_age(self.modified) < Duration::from_secs(1)
    }
}

pub fn find(source: &Source) -> Option<Found> {
    let look = |path: PathBuf| {
        let status = fs::metadata(&path).ok()?;
        let modified = status.modified().ok()?;
        Some(Found { path, modified, size: status.len(), inode: status.ino(), mode: status.mode() })
    };
    match source {
        Source::Named(path) => look(path.clone()),
        Source::Search { user_folder } => (user_folder.as_deref().into_iter())
            .chain([Path::new(SYSTEM_FOLDER)])
            .find_map(|folder| look(folder.join(NAME))),
    }
}

pub fn load(source: &Source) -> (Option<Found>, Document) {
    let mut best: Option<(Found, Document)> = None;
    for _ in 0..TRIES {
        let Some(found) = find(source) else { break };
        let document = read(&found.path);
        let young = SETTLE.saturating_sub(file_age(found.modified));
        if young.is_zero() && find(source).as_ref() == Some(&found) {
            return (Some(found), document);
        }
        // If the file never holds still, the fullest version is the likeliest to be whole.
        if best.as_ref().is_none_or(|(_, best)| document.entries.len() >= best.entries.len()) {
            best = Some((found, document));
        }
        std::thread::sleep(young);
    }
    match (best, source.named()) {
        (Some((found, document)), _) => (Some(found), document),
        (None, Some(path)) => (None, read(path)),
        // Whether a file lies in a folder that we may not search cannot be known, so the operator must hear.
        (None, None) if is_barred(&Path::new(SYSTEM_FOLDER).join(NAME)) => {
            let cause = format!("cannot look for {SYSTEM_FOLDER}/{NAME}: permission denied");
            (None, faulty(cause, "let every account that serves git enter its folder"))
        }
        (None, None) => (None, Document::default()),
    }
}

pub fn text(source: &Source) -> Option<String> {
    Some(decode::text(&read_bounded(&find(source)?.path).ok()?))
}

fn is_barred(path: &Path) -> bool {
    fs::metadata(path).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

fn faulty(cause: String, suggestion: &str) -> Document {
    Document { faults: vec![Fault::new(None, cause, suggestion)], ..Document::default() }
}

fn read(path: &Path) -> Document {
    let bytes = match read_bounded(path) {
        Ok(bytes) if bytes.len() as u64 > MAX_BYTES => {
            return faulty("the file is larger than 1 MiB".into(), "check that this is the config file");
        }
        Ok(bytes) => bytes,
        Err(error) => {
            return faulty(format!("cannot read the file: {error}"), "check its path and permissions");
        }
    };
    let text = decode::text(&bytes);
    if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("properties")) {
        properties::parse(&text)
    } else {
        toml::parse(&text)
    }
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a FIFO would otherwise wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let mut bytes = Vec::with_capacity(file.metadata()?.len().min(MAX_BYTES) as usize + 1);
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
