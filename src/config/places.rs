//! The flags and variables that say where things are.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use super::file::Source;

/// Where the configuration and the shared state are, as far as flags and variables say.
#[derive(Clone, Debug)]
pub struct Places {
    pub config: Source,
    pub state_dir: Option<PathBuf>,
    pub git: Option<PathBuf>,
    /// During a `storm`, the log, the cache and the history go to this folder, and not where the config file says.
    pub scratch: Option<PathBuf>,
}

impl Places {
    /// Whether no config file and no pool was named.
    pub fn are_the_hosts(&self) -> bool {
        self.config.named().is_none() && self.state_dir.is_none()
    }

    pub const VARIABLES: [&str; 4] =
        ["GIT_THROTTLE_CONFIG", "GIT_THROTTLE_STATE_DIR", "GIT_THROTTLE_GIT", "GIT_THROTTLE_SCRATCH"];

    /// A flag wins over its variable.
    pub fn new(config: Option<PathBuf>, state_dir: Option<PathBuf>) -> Self {
        let [config_variable, state_variable, git, scratch] = Self::VARIABLES.map(path_variable);
        let search = || Source::Search { user_folder: path_variable("XDG_CONFIG_HOME").or_else(home_config) };
        Self {
            config: config.or(config_variable).map_or_else(search, Source::Named),
            state_dir: state_dir.or(state_variable),
            git,
            scratch,
        }
    }

    /// The flags that lead another git-throttle to the same places, from any folder.
    pub fn flags(&self) -> io::Result<Vec<OsString>> {
        let mut flags = Vec::new();
        for (flag, path) in [("--config", self.config.named()), ("--state-dir", self.state_dir.as_deref())] {
            if let Some(path) = path {
                flags.extend([flag.into(), std::path::absolute(path)?.into()]);
            }
        }
        Ok(flags)
    }

    /// Goes by the flags alone, for use where a remote client may have set the environment.
    pub fn ignoring_environment(config: Option<PathBuf>, state_dir: Option<PathBuf>) -> Self {
        let config = config.map_or_else(|| Source::Search { user_folder: home_config() }, Source::Named);
        Self { config, state_dir, git: None, scratch: None }
    }
}

fn path_variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn home_config() -> Option<PathBuf> {
    Some(path_variable("HOME")?.join(".config"))
}
