//! Every cache on this host that an account can reach, for `cache` and for uninstalling.
//!
//! Root looks and removes through descriptors, and writes nothing: a file of root's would shut the owner out.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;

use super::contents::{self, DiskUsage, Selection};
use super::store::DEFAULT_NAME;
use crate::config::{CacheSettings, Config, Source};
use crate::host::accounts::{Account, Accounts};
use crate::host::var_tmp;
use crate::sys::folder::Folder;
use crate::sys::trust::Place;

#[derive(Default)]
pub struct Caches {
    pub folders: Vec<Folder>,
    /// Each folder that may hold packs but cannot be entered, and why.
    pub out_of_reach: Vec<String>,
}

pub struct Cleared {
    pub removed: DiskUsage,
    /// Whether anything that was found is known to be of a repository that was asked for.
    pub has_matched: bool,
    /// Each folder that still holds some of what was to be cleared, or may.
    pub left: Vec<String>,
}

impl Caches {
    /// Finds the cache folders. Unless the config `is_named` and has a folder of its own, they include the folders of
    /// the other configs on this host.
    pub fn find(settings: &CacheSettings, is_named: bool) -> Self {
        let mut caches = Self::default();
        caches.add_configured(settings);
        if !is_named || settings.dir.is_none() {
            for folder in var_tmp::accounts_folders(DEFAULT_NAME, "") {
                caches.add(folder);
            }
        }
        if !is_named && nix::unistd::geteuid().is_root() {
            for account in Accounts::read().iter() {
                let source = Source::Search { user_folder: Some(account.home.join(".config")) };
                let has_its_own = || account.home.join(".config/git-throttle").exists();
                if let Some(own) = account.looks(|| has_its_own().then(|| Config::load(source).general.cache))
                {
                    caches.add_chosen_by(&account, &own);
                }
            }
        }
        caches
    }

    fn has(&self, folder: &Folder) -> bool {
        self.folders.iter().any(|known| known.identity() == folder.identity())
    }

    fn add(&mut self, folder: Folder) {
        if !self.has(&folder) {
            self.folders.push(folder);
        }
    }

    /// Root takes an account's word only for folders that are the account's own.
    fn add_chosen_by(&mut self, account: &Account, settings: &CacheSettings) {
        let Some(dir) = &settings.dir else { return };
        let paths = [dir.clone(), dir.join(account.uid.to_string())];
        let open = |path: &PathBuf| {
            let handle = account
                .looks(|| Place::behind(path).and_then(|place| place.open(OFlag::O_DIRECTORY, 0)).ok())?;
            Some(Folder::visit(handle, path.clone()))
        };
        let in_services = paths.iter().flat_map(|path| var_tmp::as_services_see(path));
        for folder in paths.iter().filter_map(open).chain(in_services) {
            if folder.metadata().is_ok_and(|status| status.uid() == account.uid) {
                self.add(folder);
            } else if settings.shared
                && !self.has(&folder)
                && contents::list(&folder).is_ok_and(|items| !items.is_empty())
            {
                self.out_of_reach.push(format!(
                    "{}, which only {}'s config names",
                    folder.path().display(),
                    account.name
                ));
            }
        }
    }

    fn add_with_those_inside(&mut self, folder: Folder) {
        for own in folder.accounts_folders("", "") {
            self.add(own);
        }
        self.add(folder);
    }

    /// Looks for both layouts, since `shared` may have been changed.
    fn add_configured(&mut self, settings: &CacheSettings) {
        let Some(dir) = &settings.dir else { return };
        match Place::behind(dir).and_then(|place| place.open(OFlag::O_DIRECTORY, 0)) {
            Ok(handle) => self.add_with_those_inside(Folder::visit(handle, dir.clone())),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => match Folder::open(&super::Store::path(settings)) {
                // The folder above an account's own need not let it list the others.
                Ok(Some(own)) if !nix::unistd::geteuid().is_root() => self.add(own),
                _ => self.out_of_reach.push(format!("{}: {error}", dir.display())),
            },
        }
        for folder in var_tmp::as_services_see(dir) {
            self.add_with_those_inside(folder);
        }
    }

    /// The cache folders of other accounts, which only root can clear.
    pub fn of_others(&self, settings: &CacheSettings) -> Vec<PathBuf> {
        let pattern = match &settings.dir {
            None => format!("{}/{DEFAULT_NAME}*", var_tmp::PATH),
            Some(dir) => format!("{}/[0-9]*", glob::Pattern::escape(&dir.to_string_lossy())),
        };
        let Ok(paths) = glob::glob(&pattern) else { return Vec::new() };
        let is_anothers = |path: &PathBuf| {
            path.symlink_metadata().is_ok_and(|status| {
                status.is_dir()
                    && path.to_string_lossy().ends_with(&status.uid().to_string())
                    && self.folders.iter().all(|known| known.identity() != Some((status.dev(), status.ino())))
            })
        };
        paths.flatten().filter(is_anothers).collect()
    }

    pub fn usage(&self) -> Vec<(&Path, DiskUsage)> {
        let usage = |folder| DiskUsage::of(&contents::list(folder).unwrap_or_default());
        self.folders.iter().map(|folder| (folder.path(), usage(folder))).collect()
    }

    /// Packs in the making are served, but not kept.
    pub fn clear(&self, selection: &Selection) -> Cleared {
        let mut cleared =
            Cleared { removed: DiskUsage::default(), has_matched: false, left: self.out_of_reach.clone() };
        for folder in &self.folders {
            match contents::remove(folder, selection) {
                Ok((removed, has_matched)) => {
                    cleared.removed += removed;
                    cleared.has_matched |= has_matched;
                }
                Err(error) => cleared.left.push(format!("{}: {error}", folder.path().display())),
            }
        }
        cleared
    }
}
