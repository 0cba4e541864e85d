//! Finding the config file and those in `conf.d` beside it, and reading them whole even while one is being rewritten.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::errno::Errno;
use nix::sys::stat::stat;

use super::document::{Assignment, Document, Fault};
use super::{decode, properties, toml};
use crate::sys::clock::file_age;
use crate::sys::trust::ensure_only_root_can_change;

const SYSTEM_FOLDER: &str = "/etc";
const NAME: &str = "git-throttle/config.toml";
const DROP_INS: &str = "conf.d";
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
    /// Whether the file seems to have been truncated for a rewrite in place. The new text may be slow to follow.
    pub fn is_just_emptied(&self) -> bool {
        self.size == 0 && file_age(self.modified) < Duration::from_secs(1)
    }
}

/// The files in force, in the order in which they apply.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConfigFiles {
    /// The main file need not exist if it has drop-ins.
    pub main: Option<PathBuf>,
    pub found: Vec<Found>,
}

fn look(path: PathBuf) -> Option<Found> {
    let status = fs::metadata(&path).ok()?;
    let modified = status.modified().ok()?;
    Some(Found { path, modified, size: status.len(), inode: status.ino(), mode: status.mode() })
}

/// Only a file called `config.toml` has drop-ins: a `conf.d` beside any other file could be a stranger's.
fn drop_ins(main: &Path) -> Vec<PathBuf> {
    if !main.ends_with("config.toml") {
        return Vec::new();
    }
    let Ok(listing) = fs::read_dir(main.with_file_name(DROP_INS)) else { return Vec::new() };
    let is_wanted = |name: &[u8]| name.ends_with(b".toml") && !name.starts_with(b".");
    let wanted = listing.flatten().filter(|file| is_wanted(file.file_name().as_encoded_bytes()));
    let mut paths: Vec<PathBuf> = wanted.map(|file| file.path()).collect();
    paths.sort();
    paths
}

fn files_of(main: PathBuf) -> Option<ConfigFiles> {
    let found: Vec<Found> = [main.clone()].into_iter().chain(drop_ins(&main)).filter_map(look).collect();
    (!found.is_empty()).then_some(ConfigFiles { main: Some(main), found })
}

pub fn find(source: &Source) -> ConfigFiles {
    let files = match source {
        Source::Named(path) => files_of(path.clone()),
        Source::Search { user_folder } => (user_folder.as_deref().into_iter())
            .chain([Path::new(SYSTEM_FOLDER)])
            .map(|folder| folder.join(NAME))
            // Every request searches, and most often there is not even a folder.
            .filter(|main| main.parent().is_some_and(|folder| stat(folder).is_ok()))
            .find_map(files_of),
    };
    files.unwrap_or_default()
}

pub fn load(source: &Source) -> (ConfigFiles, Document) {
    let mut best: Option<(ConfigFiles, Document)> = None;
    for _ in 0..TRIES {
        let files = find(source);
        let Some(age) = files.found.iter().map(|found| file_age(found.modified)).min() else { break };
        let mut document = Document::default();
        for found in &files.found {
            document.append(&found.path, read(&found.path));
        }
        document.let_off_win_over_observe();
        let time_to_settle = SETTLE.saturating_sub(age);
        if time_to_settle.is_zero() && find(source) == files {
            return (files, document);
        }
        // If a file never holds still, the fullest version is the likeliest to be whole.
        if best.as_ref().is_none_or(|(_, best)| document.assignments.len() >= best.assignments.len()) {
            best = Some((files, document));
        }
        std::thread::sleep(time_to_settle);
    }
    best.unwrap_or_else(|| {
        let document = match source.named() {
            Some(path) => read(path),
            // We cannot know whether a folder that we may not search has a config file, so the operator must be told.
            None if is_barred(&Path::new(SYSTEM_FOLDER).join(NAME)) => {
                let cause = format!("cannot look for {SYSTEM_FOLDER}/{NAME}: permission denied");
                faulty(cause, "let every account that serves git enter its folder")
            }
            None => Document::default(),
        };
        (ConfigFiles::default(), document)
    })
}

pub fn text(source: &Source) -> String {
    find(source)
        .found
        .iter()
        .filter_map(|found| Some(decode::text(&read_bounded(&found.path).ok()?)))
        .collect()
}

fn is_barred(path: &Path) -> bool {
    stat(path).is_err_and(|error| error == Errno::EACCES)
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
    let is_properties = path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("properties"));
    let mut document = if is_properties { properties::parse(&text) } else { toml::parse(&text) };
    drop_foreign_paths(&mut document, path);
    Document { lines: text.bytes().filter(|&byte| byte == b'\n').count() + 1, ..document }
}

/// Whoever can change `file` must not choose what root runs, or where it writes.
fn drop_foreign_paths(document: &mut Document, file: &Path) {
    let is_path = |assignment: &mut Assignment| assignment.value.starts_with('/');
    if !document.assignments.iter_mut().any(is_path) {
        return;
    }
    let Err(error) = ensure_only_root_can_change(file) else { return };
    for assignment in document.assignments.extract_if(.., is_path) {
        let cause = format!(
            "root does not take `{}` from this file, since {error}",
            assignment.quoted(&assignment.key)
        );
        let advice = "give the file and its folders to root, or run this as the account that serves git";
        document.faults.push(Fault::new(Some(assignment.line), cause, advice));
        document.lacks_paths = true;
    }
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a FIFO would otherwise wait for a writer.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let mut bytes = Vec::with_capacity(file.metadata()?.len().min(MAX_BYTES) as usize + 1);
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
