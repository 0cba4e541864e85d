//! Two file formats in, one checked model out.
//!
//! A fault never stops a load: the setting falls back, and the fault is kept for `config` to show.
//! Limits depend on the machine, so they are worked out in a second step, [`Config::plan`].

mod decode;
pub mod expression;
mod file;
mod general;
mod plan;
mod planner;
mod properties;
mod reader;
mod toml;
pub mod value;

use std::path::{Path, PathBuf};

use serde::Serialize;

pub use file::Source;
pub use general::{CacheSettings, FetchTicket, General, OnError};
pub use plan::{Machine, Plan, PoolPlan};
pub use reader::Setting;
use reader::{Entry, Reader};

/// Something wrong in the file. It quotes only keys and values that are ours.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Fault {
    pub line: Option<usize>,
    pub cause: String,
    pub suggestion: String,
}

impl Fault {
    fn new(line: Option<usize>, cause: impl Into<String>, suggestion: impl Into<String>) -> Self {
        let safe = |text: String| crate::text::printable(text.as_bytes());
        Self { line, cause: safe(cause.into()), suggestion: safe(suggestion.into()) }
    }

    /// As `FILE:LINE: cause`.
    pub fn cause_at(&self, file: Option<&Path>) -> String {
        let file = file.map_or("built-in defaults".into(), Path::to_string_lossy);
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        format!("{file}{line}: {}", self.cause)
    }

    /// The same, and the suggestion.
    pub fn at(&self, file: Option<&Path>) -> String {
        format!("{}; {}", self.cause_at(file), self.suggestion)
    }
}

/// A file's entries, and what was wrong with its syntax.
#[derive(Clone, Debug, Default)]
pub struct Document {
    entries: Vec<Entry>,
    /// Tables that are present, even if empty.
    sections: Vec<String>,
    faults: Vec<Fault>,
}

#[derive(Clone, Debug)]
pub struct Config {
    source: Source,
    found: Option<file::Found>,
    document: Document,
    pub general: General,
}

impl Config {
    pub fn load(source: Source) -> Self {
        let (found, document) = file::load(&source);
        Self::new(source, found, document)
    }

    /// From the bytes of a properties file, for the fuzzer.
    pub fn of_properties(bytes: &[u8]) -> Self {
        Self::new(Source::Search { user_folder: None }, None, properties::parse(&decode::text(bytes)))
    }

    fn new(source: Source, found: Option<file::Found>, mut document: Document) -> Self {
        let mut reader = Reader::new(&document);
        let general = General::read(&mut reader);
        let faults = reader.faults;
        document.faults.extend(faults);
        Self { source, found, document, general }
    }

    /// Loads the file again if it has been edited, made or removed. Returns whether it was.
    pub fn refresh(&mut self) -> bool {
        let found = file::find(&self.source);
        let changed = found != self.found && !found.is_some_and(|found| found.is_just_emptied());
        if changed {
            *self = Self::load(self.source.clone());
        }
        changed
    }

    pub fn path(&self) -> Option<&Path> {
        self.found.as_ref().map(|found| found.path.as_path()).or(self.source.named())
    }

    /// The same for all processes that read the same file, whichever version of it.
    pub fn identity(&self) -> u64 {
        let path = self.path().and_then(|path| std::path::absolute(path).ok()).unwrap_or_default();
        let is_unreadable = self.document.faults.iter().any(|fault| fault.line.is_none());
        crate::text::fingerprint(path.as_os_str().as_encoded_bytes()) ^ u64::from(is_unreadable)
    }

    /// The pools' rules on `machine`, with every fault of the file.
    pub fn plan(&self, machine: &Machine) -> Plan {
        let mut plan = Plan::read(&mut Reader::new(&self.document), &self.general, machine);
        plan.faults.extend(self.document.faults.iter().cloned());
        plan.faults.extend(reader::strays(&self.document, &[]));
        plan
    }

    /// Like [`Config::plan`], with each setting and its origin, and suggestions for misspelt keys.
    pub fn explain(&self, machine: &Machine) -> (Plan, Vec<Setting>) {
        let mut reader = Reader::recording(&self.document);
        General::read(&mut reader);
        reader.faults.clear();
        let mut plan = Plan::read(&mut reader, &self.general, machine);
        let settings = reader.settings.unwrap_or_default();
        plan.faults.extend(self.document.faults.iter().cloned());
        plan.faults.extend(reader::strays(&self.document, &settings));
        plan.faults.sort_by_key(|fault| fault.line);
        (plan, settings)
    }
}

/// Where the configuration and the shared state are, as far as flags and variables say.
#[derive(Clone, Debug)]
pub struct Places {
    pub config: Source,
    pub state_dir: Option<PathBuf>,
    pub git: Option<PathBuf>,
    /// Takes the log and the cache in place of those that the file names, during a `storm`.
    pub scratch: Option<PathBuf>,
}

impl Places {
    pub const VARIABLES: [&str; 4] =
        ["GIT_THROTTLE_CONFIG", "GIT_THROTTLE_STATE_DIR", "GIT_THROTTLE_GIT", "GIT_THROTTLE_SCRATCH"];

    /// Flags first, then the environment.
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

    /// Flags alone, for where a remote client may have set the environment.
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
