//! Where a repository is, and what packs it has.

use std::env;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::host::accounts::Accounts;

pub const OBJECT_DIRECTORY: &str = "GIT_OBJECT_DIRECTORY";
pub const ALTERNATES: &str = "GIT_ALTERNATE_OBJECT_DIRECTORIES";
/// Bounds a chain of alternates that loops.
const MOST_STORES: usize = 32;

/// The one name of the repository that git would open for `spelling`: its git folder, with no symlinks.
pub fn find(directory: &Path, spelling: &OsStr) -> PathBuf {
    let given: PathBuf = directory.join(expand_home(spelling)).components().collect();
    let found = ["/.git", "", ".git/.git", ".git"].into_iter().find_map(|suffix| {
        let mut candidate = given.clone().into_os_string();
        candidate.push(suffix);
        git_folder(candidate.into())
    });
    found.and_then(|folder| fs::canonicalize(folder).ok()).unwrap_or(given)
}

fn git_folder(candidate: PathBuf) -> Option<PathBuf> {
    let status = fs::metadata(&candidate).ok()?;
    if status.is_dir() {
        return candidate.join("HEAD").symlink_metadata().is_ok().then_some(candidate);
    }
    // A work tree may have a file that points to its git folder.
    if !status.is_file() || status.len() >= 4096 {
        return None;
    }
    let pointer = fs::read(&candidate).ok()?;
    Some(candidate.parent()?.join(OsStr::from_bytes(pointer.strip_prefix(b"gitdir: ")?.trim_ascii_end())))
}

fn expand_home(spelling: &OsStr) -> PathBuf {
    let expanded = spelling.as_bytes().strip_prefix(b"~").and_then(|path| {
        let (user, rest) = path.split_at(path.iter().position(|&byte| byte == b'/').unwrap_or(path.len()));
        let mut home = match user {
            [] => env::var_os("HOME")?,
            _ => Accounts::read().named(str::from_utf8(user).ok()?)?.home.as_os_str().to_owned(),
        };
        home.push(OsStr::from_bytes(rest));
        Some(home)
    });
    expanded.unwrap_or_else(|| spelling.to_owned()).into()
}

/// The object folders of the repository in the current folder: its own, and its alternates.
fn object_folders() -> Vec<PathBuf> {
    let own = env::var_os(OBJECT_DIRECTORY).unwrap_or("objects".into());
    let named = env::var_os(ALTERNATES);
    let mut folders: Vec<PathBuf> = named.iter().flat_map(env::split_paths).chain([own.into()]).collect();
    let mut next = 0;
    while next < MOST_STORES
        && let Some(folder) = folders.get(next).cloned()
    {
        let list = fs::read(folder.join("info/alternates")).unwrap_or_default();
        let lines =
            list.split(|&byte| byte == b'\n').filter(|line| !line.is_empty() && !line.starts_with(b"#"));
        folders.extend(lines.map(|line| folder.join(OsStr::from_bytes(line))));
        next += 1;
    }
    folders
}

fn packs_in(objects: &Path) -> impl Iterator<Item = (PathBuf, fs::Metadata)> + use<> {
    let files = fs::read_dir(objects.join("pack")).into_iter().flatten().flatten().map(|entry| entry.path());
    let packs = files.filter(|path| path.extension().is_some_and(|ending| ending == "pack"));
    packs.filter_map(|path| fs::metadata(&path).ok().map(|status| (path, status)))
}

/// A bitmap covers a whole history in one pack. A fork, a shallow clone and a partial clone each lack part of theirs.
pub fn can_have_bitmap(repo: &Path) -> bool {
    let objects = repo.join("objects");
    let is_partial = packs_in(&objects).any(|(pack, _)| pack.with_extension("promisor").exists());
    objects.is_dir()
        && !is_partial
        && !objects.join("info/alternates").exists()
        && !repo.join("shallow").exists()
}

/// The packs of the repository in the current folder, and those that it borrows.
pub fn packs() -> impl Iterator<Item = (PathBuf, fs::Metadata)> {
    object_folders().into_iter().flat_map(|folder| packs_in(&folder))
}

/// The repository from which the one in the current folder borrows its objects in the end, or else the current one
/// itself.
pub fn object_store() -> Option<PathBuf> {
    Some(fs::canonicalize(object_folders().pop()?).ok()?.parent()?.to_owned())
}

/// The sizes of the packs that `repo` has of its own.
pub fn pack_sizes(repo: &Path) -> impl Iterator<Item = u64> + use<> {
    packs_in(&repo.join("objects")).map(|(_, status)| status.len())
}

/// The name of the largest pack in the [`object_store`]. A full repack changes it, and a push seldom does.
pub fn largest_pack() -> Option<String> {
    let (path, _) = packs_in(&object_folders().pop()?).max_by_key(|(_, status)| status.len())?;
    Some(path.file_name()?.to_string_lossy().into_owned())
}

/// Where the repository in the current folder has its objects and refs. That is elsewhere for a linked work tree.
pub(super) fn common_folder() -> PathBuf {
    let linked = || Some(OsStr::from_bytes(fs::read("commondir").ok()?.trim_ascii_end()).to_owned());
    env::var_os("GIT_COMMON_DIR").or_else(linked).unwrap_or_default().into()
}

pub fn has_usual_object_folder() -> bool {
    env::var_os(OBJECT_DIRECTORY).is_none() && common_folder().as_os_str().is_empty()
}

/// Whether `uploadpack.allowFilter` may be set for the repository at `path`. Gitea sets it in a file of its own.
pub fn may_allow_filters(path: &Path) -> bool {
    let accounts = Accounts::read();
    let owner =
        path.metadata().ok().and_then(|status| accounts.iter().find(|account| account.uid == status.uid()));
    let Some(owner) = owner else { return true };
    let own = [path.join("config"), owner.home.join(".gitconfig"), owner.home.join(".config/git/config")];
    let files = own.into_iter().chain(["/etc/gitconfig", "/usr/local/etc/gitconfig"].map(PathBuf::from));
    let mut texts = files.filter_map(|file| Some(owner.read(&file)?.to_lowercase()));
    texts.any(|text| text.contains("allowfilter") || text.contains("[include"))
        || path.join("hooks/pre-receive.d/gitea").exists()
}
