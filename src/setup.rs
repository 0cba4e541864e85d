//! The configuration, and where the state folder is.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nix::unistd::geteuid;

use crate::config::{Config, Machine, Mode, Places, Switch, switch};
use crate::history::History;
use crate::host::accounts::Accounts;
use crate::host::{Host, programs, var_tmp};
use crate::log::Log;
use crate::policy::pool::Pool;
use crate::sys::folder::Folder;
use crate::sys::panic::{prepare_process, surviving};
use crate::text::fingerprint;

/// Made by `enable` or `install.sh --shared`, for all accounts that serve git.
pub const SYSTEM_STATE_DIR: &str = "/run/git-throttle";
pub const SYSTEM_HISTORY: &str = "/var/lib/git-throttle";
/// In `/var/tmp`, with an account's number after it.
pub const HISTORY_NAME: &str = "git-throttle-history-";
/// With a uid after it, one account's own folder. It is not under XDG_RUNTIME_DIR, which sshd and a
/// web server would not agree on.
const PRIVATE_STATE_DIR: &str = "/dev/shm/git-throttle-";

/// The configuration, and the state folder that goes with it.
#[derive(Clone, Debug)]
pub struct Setup {
    pub places: Places,
    pub config: Config,
    pub state_dir: PathBuf,
}

impl Setup {
    pub fn load(places: Places) -> Self {
        let config = Config::load(places.config.clone());
        let state_dir = places.state_dir.clone().or_else(|| config.general.state_dir.clone());
        let mut setup = Self { state_dir: state_dir.unwrap_or_else(default_state_dir), places, config };
        setup.keep_to_scratch();
        setup.read_switch();
        setup
    }

    /// Readies a process that stands in front of git, and loads its setup. `None` if that panics: with no config,
    /// `on_error` has its default, so the caller lets git run.
    pub fn for_shim(places: Places) -> Option<Self> {
        prepare_process();
        surviving("configuration", || Ok(Self::load(places))).ok()
    }

    /// Takes in an edit of the config file, or a change of mode. Returns whether there was one.
    pub fn refresh(&mut self) -> bool {
        let edited = self.config.refresh();
        if edited {
            self.keep_to_scratch();
        }
        self.read_switch() || edited
    }

    /// Where `git-throttle mode` leaves its switch; the first one wins. A pool's own switch is in its state folder, which
    /// every sandbox can reach, and beside its history, where it outlasts a reboot.
    pub fn switch_folders(&self) -> [PathBuf; 3] {
        [switch::HOSTS_FOLDER.into(), self.state_dir.clone(), self.history().path]
    }

    fn read_switch(&mut self) -> bool {
        let is_a_storm = self.places.scratch.is_some();
        let switch = self.switch_folders().iter().find_map(|folder| Switch::read(folder));
        self.config.set_switch(switch.filter(|_| !is_a_storm))
    }

    fn keep_to_scratch(&mut self) {
        if let Some(scratch) = &self.places.scratch {
            let general = &mut self.config.general;
            general.log = general.log.as_ref().map(|_| scratch.join("log"));
            general.cache.dir = Some(scratch.join("cache"));
            general.history.dir = Some(scratch.join("history"));
        }
    }

    pub fn is_off(&self) -> bool {
        self.config.general.mode == Mode::Off
    }

    /// Whether the state folder is an account's default one.
    pub fn is_private(&self) -> bool {
        private_owner(&self.state_dir).is_some()
    }

    /// Each pool has its own history. It is not in a home folder, on which sshd and a web server would not agree.
    pub fn history(&self) -> History<'_> {
        let settings = &self.config.general.history;
        let path = settings.dir.clone().unwrap_or_else(|| {
            if self.state_dir == Path::new(SYSTEM_STATE_DIR) && Path::new(SYSTEM_HISTORY).is_dir() {
                return SYSTEM_HISTORY.into();
            }
            format!("{}/{HISTORY_NAME}{}{}", var_tmp::PATH, geteuid(), self.history_suffix()).into()
        });
        History { path, settings }
    }

    fn history_suffix(&self) -> String {
        if self.is_private() {
            return String::new();
        }
        let pool: PathBuf = std::path::absolute(&self.state_dir).unwrap_or_default().components().collect();
        format!("-{:016x}", fingerprint(pool.as_os_str().as_encoded_bytes()))
    }

    /// Every folder with this pool's history that this account can read. Where no folder is shared, each account has
    /// its own, and so has each service with `PrivateTmp`.
    pub fn history_folders(&self) -> Result<Vec<Folder>> {
        let mut folders: Vec<Folder> = Folder::open(&self.history().path)?.into_iter().collect();
        if self.config.general.history.dir.is_none() {
            let is_of_this_pool = |folder: &Folder| {
                let owner = folder.metadata().ok().map(|status| status.uid());
                let is_a_member = owner.is_some_and(|uid| Accounts::read().can_enter(uid, &self.state_dir));
                folder.identity() != folders.first().and_then(Folder::identity) && is_a_member
            };
            let others = var_tmp::accounts_folders(HISTORY_NAME, &self.history_suffix());
            let others: Vec<Folder> = others.into_iter().filter(is_of_this_pool).collect();
            folders.extend(others);
        }
        Ok(folders)
    }

    pub fn log(&self) -> Log<'_> {
        Log { file: self.config.general.log.as_deref(), state_dir: &self.state_dir }
    }

    /// Whether the state folder is this account's own for want of any other.
    pub fn is_private_by_default(&self) -> bool {
        self.places.state_dir.is_none() && self.config.general.state_dir.is_none() && self.is_private()
    }

    /// The accounts whose pools this process misses by using its own default one, each with its folder.
    pub fn other_pools(&self) -> Vec<(String, PathBuf)> {
        if !self.is_private_by_default() {
            return Vec::new();
        }
        private_pools().into_iter().filter(|(_, path)| *path != self.state_dir).collect()
    }

    pub fn ensure_has_paths(&self) -> Result<()> {
        ensure!(
            !self.config.lacks_paths(),
            "another account can change the config file, so root takes no path from it; `git-throttle config` says more"
        );
        Ok(())
    }

    /// Root may mean any account's pool. To answer from its own would pass a busy server off as idle.
    pub fn ensure_reaches_git(&self) -> Result<()> {
        self.ensure_has_paths()?;
        match self.other_pools().first() {
            Some((account, folder)) if geteuid().is_root() => bail!(
                "{} is another account's pool, which root's commands do not reach; run this with `sudo -u {account}`, \
                 or share one pool with `install.sh --shared GROUP`; for root's own, pass --state-dir {}",
                folder.display(),
                self.state_dir.display()
            ),
            _ => Ok(()),
        }
    }

    /// The machine as it is now, read without the table.
    pub fn machine(&self) -> Machine {
        Machine::of(&self.host().read(), programs::search_engines())
    }

    /// The longest that a client can be left in a queue.
    pub fn longest_wait(&self) -> Duration {
        let plan = self.config.plan(&self.machine());
        let rules = [Pool::Refs, Pool::Hosting].into_iter().filter_map(|pool| plan.policy.rules(pool));
        rules.map(|rules| rules.timeout).max().unwrap_or_default()
    }

    pub fn host(&self) -> Host<'_> {
        Host { proc: self.config.general.proc.as_deref(), cgroup: self.config.general.cgroup.as_deref() }
    }
}

/// Each account that has a pool of its own, and its folder. Any account can make one.
pub fn private_pools() -> Vec<(String, PathBuf)> {
    let paths = glob::glob(&format!("{PRIVATE_STATE_DIR}*")).into_iter().flatten().flatten();
    let pools = paths.filter_map(|path| {
        let status = path.symlink_metadata().ok()?;
        let is_its_own = status.is_dir() && private_owner(&path) == Some(status.uid());
        is_its_own.then(|| (Accounts::read().name(status.uid()), path))
    });
    pools.collect()
}

fn private_owner(folder: &Path) -> Option<u32> {
    folder.to_str()?.strip_prefix(PRIVATE_STATE_DIR)?.parse().ok()
}

fn default_state_dir() -> PathBuf {
    if Path::new(SYSTEM_STATE_DIR).symlink_metadata().is_ok() {
        return SYSTEM_STATE_DIR.into();
    }
    format!("{PRIVATE_STATE_DIR}{}", geteuid()).into()
}
