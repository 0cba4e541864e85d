//! `/var/tmp`, of which each service with systemd's `PrivateTmp` has its own.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;

use super::process;
use crate::sys::folder::Folder;
use crate::sys::trust::Place;

pub const PATH: &str = "/var/tmp";

fn identity(path: impl AsRef<Path>) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|status| (status.dev(), status.ino()))
}

/// Whether a process of this account, which is not root, has another `/var/tmp` than ours.
pub fn is_hidden_from_own_account() -> bool {
    let uid = nix::unistd::geteuid();
    let is_own =
        |pid: &u32| fs::metadata(format!("/proc/{pid}")).is_ok_and(|status| status.uid() == uid.as_raw());
    let mut theirs =
        process::of_this_host().filter(is_own).filter_map(|pid| identity(format!("/proc/{pid}/root{PATH}")));
    !uid.is_root() && theirs.any(|theirs| Some(theirs) != identity(PATH))
}

/// The folder `path` as each service with mounts of its own sees it. An account can choose its mounts, so no link in
/// them is followed.
pub fn as_services_see(path: &Path) -> Vec<Folder> {
    let mut namespaces = BTreeSet::from([identity("/proc/self/ns/mnt")]);
    let open = |pid: u32| {
        let root = PathBuf::from(format!("/proc/{pid}/root"));
        let root = Folder::visit(File::open(&root).ok()?, root);
        path.iter().skip(1).try_fold(root, |folder, name| folder.folder(name.to_str()?))
    };
    let one_per_namespace =
        process::of_this_host().filter(|pid| namespaces.insert(identity(format!("/proc/{pid}/ns/mnt"))));
    one_per_namespace.filter_map(open).collect()
}

/// The folders called `prefix`, an account's number and then `suffix`, in every `/var/tmp` that can be reached. Each is
/// that account's own. For any account but root, only its own are found.
pub fn accounts_folders(prefix: &str, suffix: &str) -> Vec<Folder> {
    views().iter().flat_map(|view| view.accounts_folders(prefix, suffix)).collect()
}

/// Like [`accounts_folders`], with any suffix.
pub fn all_accounts_folders(prefix: &str) -> Vec<Folder> {
    let in_view = |view: &Folder| {
        let names = view.names().unwrap_or_default();
        let suffix =
            |name: &String| Some(name.strip_prefix(prefix)?.trim_start_matches(char::is_numeric).to_owned());
        let suffixes: BTreeSet<String> = names.iter().filter_map(suffix).collect();
        suffixes.iter().flat_map(|suffix| view.accounts_folders(prefix, suffix)).collect::<Vec<_>>()
    };
    views().iter().flat_map(in_view).collect()
}

fn views() -> Vec<Folder> {
    // The private `/var/tmp` of a service that has crashed is still on disk.
    let private = glob::glob(&format!("{PATH}/systemd-private-*/tmp")).into_iter().flatten().flatten();
    let open = |path: PathBuf| {
        let handle = Place::behind(&path).and_then(|place| place.open(OFlag::O_DIRECTORY, 0)).ok()?;
        Some(Folder::visit(handle, path))
    };
    let views =
        [PATH.into()].into_iter().chain(private).filter_map(open).chain(as_services_see(Path::new(PATH)));
    let mut seen = BTreeSet::new();
    views.filter(|view| seen.insert(view.identity())).collect()
}
