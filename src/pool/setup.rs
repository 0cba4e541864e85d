//! The configuration, and where the state folder is.

use std::path::{Path, PathBuf};

use crate::config::{Config, Places};
use crate::host::Host;
use crate::log::Log;

/// Made by `install.sh --shared`, for all accounts that serve git.
const SYSTEM_STATE_DIR: &str = "/run/git-throttle";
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
        setup
    }

    /// Takes in an edit of the config file. Returns whether there was one.
    pub fn refresh(&mut self) -> bool {
        let edited = self.config.refresh();
        if edited {
            self.keep_to_scratch();
        }
        edited
    }

    fn keep_to_scratch(&mut self) {
        if let Some(scratch) = &self.places.scratch {
            let general = &mut self.config.general;
            (general.log, general.cache.dir) = (Some(scratch.join("log")), Some(scratch.join("cache")));
        }
    }

    /// Whether the state folder is an account's default one.
    pub fn is_private(&self) -> bool {
        is_private(&self.state_dir)
    }

    pub fn log(&self) -> Log<'_> {
        Log { file: self.config.general.log.as_deref(), state_dir: &self.state_dir }
    }

    /// The private pools of other accounts, unless the state folder was named on purpose.
    pub fn other_pools(&self) -> Vec<PathBuf> {
        let unnamed = self.places.state_dir.is_none() && self.config.general.state_dir.is_none();
        let neighbours = Path::new(PRIVATE_STATE_DIR)
            .parent()
            .filter(|_| unnamed)
            .and_then(|parent| parent.read_dir().ok());
        let paths = neighbours.into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(|path| is_private(path) && *path != self.state_dir).collect()
    }

    pub fn host(&self) -> Host<'_> {
        Host { proc: self.config.general.proc.as_deref(), cgroup: self.config.general.cgroup.as_deref() }
    }
}

fn is_private(folder: &Path) -> bool {
    let uid = folder.to_str().and_then(|name| name.strip_prefix(PRIVATE_STATE_DIR));
    uid.is_some_and(|uid| uid.parse::<u32>().is_ok())
}

fn default_state_dir() -> PathBuf {
    if Path::new(SYSTEM_STATE_DIR).symlink_metadata().is_ok() {
        return SYSTEM_STATE_DIR.into();
    }
    format!("{PRIVATE_STATE_DIR}{}", nix::unistd::geteuid()).into()
}
