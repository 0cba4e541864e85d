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

/// The processes that we may look into, but for those in containers, and the path to the `/var/tmp` of each.
fn of_processes() -> impl Iterator<Item = (u32, PathBuf)> {
    let own = [identity("/proc/self/root"), identity("/proc/self/ns/pid")];
    let is_of_this_host = move |pid: &u32| {
        [identity(format!("/proc/{pid}/root")), identity(format!("/proc/{pid}/ns/pid"))] == own
    };
    process::all()
        .into_iter()
        .filter(is_of_this_host)
        .map(|pid| (pid, format!("/proc/{pid}/root{PATH}").into()))
}

/// Whether a process of this account, which is not root, has another `/var/tmp` than ours.
pub fn is_hidden_from_own_account() -> bool {
    let uid = nix::unistd::geteuid();
    let is_own =
        |pid: u32| fs::metadata(format!("/proc/{pid}")).is_ok_and(|status| status.uid() == uid.as_raw());
    !uid.is_root()
        && of_processes().any(|(pid, path)| {
            is_own(pid) && identity(path).is_some_and(|theirs| Some(theirs) != identity(PATH))
        })
}

/// Each that can be reached, ours first. That of a service which has crashed is still on disk.
fn views() -> Vec<Folder> {
    let on_disk = glob::glob(&format!("{PATH}/systemd-private-*/tmp")).into_iter().flatten().flatten();
    let checked = [PathBuf::from(PATH)].into_iter().chain(on_disk).filter_map(|path| {
        Some((Place::behind(&path).and_then(|place| place.open(OFlag::O_DIRECTORY, 0)).ok()?, path))
    });
    // An account can choose its own mounts, so no link in them is followed.
    let mounted = of_processes().filter_map(|(_, path)| {
        let root = Folder::visit(File::open(path.parent()?.parent()?).ok()?, PathBuf::new());
        Some((root.folder("var")?.file("tmp", OFlag::O_DIRECTORY).ok()?, path))
    });
    let mut seen = BTreeSet::new();
    let is_new = |(file, _): &(File, PathBuf)| {
        file.metadata().is_ok_and(|status| seen.insert((status.dev(), status.ino())))
    };
    checked.chain(mounted).filter(is_new).map(|(file, path)| Folder::visit(file, path)).collect()
}

/// The folders called `prefix`, an account's number and then `suffix`, in every view. Each is that account's own. For any
/// account but root, only its own are found.
pub fn accounts_folders(prefix: &str, suffix: &str) -> Vec<Folder> {
    views().iter().flat_map(|view| view.accounts_folders(prefix, suffix)).collect()
}
