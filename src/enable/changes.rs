//! A list of changes for one server, and the steps that add lines to a file.

use std::path::PathBuf;

use super::reload::Reload;
use super::step::Step;
use crate::host::servers::{Server, Software, config_text};
use crate::setup::{SYSTEM_HISTORY, SYSTEM_STATE_DIR};

const NOTE: &str = "Added by `git-throttle enable`, and taken out by `git-throttle disable`.";
pub(super) const OWN_CONFIG: &str = "/etc/git-throttle/conf.d";
/// A service with `PrivateTmp` would not see a cache in `/var/tmp`.
pub(super) const SYSTEM_CACHE: &str = "/var/cache/git-throttle";
pub(super) const SYSTEM_LOGS: &str = "/var/log/git-throttle";
pub(super) const SYSTEM_FOLDERS: [&str; 4] = [SYSTEM_STATE_DIR, SYSTEM_HISTORY, SYSTEM_CACHE, SYSTEM_LOGS];

pub struct Changes {
    pub server: Server,
    pub shims: PathBuf,
    /// Each step, with the server that it is for; `None` if other servers may come to need it too.
    pub steps: Vec<(Step, Option<Software>)>,
    pub reloads: Vec<Reload>,
    /// What the operator must do before the server is protected.
    pub left: Vec<String>,
    /// What else the operator may want to do.
    pub advice: Vec<String>,
    /// What the operator should know before agreeing.
    pub notices: Vec<String>,
    /// The operator's own limits that are in our way, and are left as they are.
    pub kept: Vec<String>,
}

impl Changes {
    /// Adds a step that is for this server alone.
    pub(super) fn push(&mut self, step: Step) {
        self.add_unless_made(step, Some(self.server.software));
    }

    /// Adds a step that other servers may come to need too.
    pub(super) fn share(&mut self, step: Step) {
        self.add_unless_made(step, None);
    }

    /// A file of our own config is the operator's once it exists, so its step counts as made whatever the file says.
    fn add_unless_made(&mut self, step: Step, server: Option<Software>) {
        let is_made = matches!(&step, Step::Add { file, lines, .. }
            if config_text(file).is_ok_and(|text| file.starts_with(OWN_CONFIG) || text.ends_with(lines)));
        if !is_made {
            self.steps.push((step, server));
        }
    }
}

pub(super) fn add(file: impl Into<PathBuf>, comment: char, lines: &str) -> Step {
    Step::Add { file: file.into(), lines: with_note(comment, lines), is_at_top: false }
}

pub(super) fn add_at_top(file: impl Into<PathBuf>, comment: char, lines: &str) -> Step {
    Step::Add { file: file.into(), lines: with_note(comment, lines), is_at_top: true }
}

fn with_note(comment: char, lines: &str) -> String {
    format!("{comment} {NOTE}\n{lines}\n")
}

/// Whether `text` can stand in any config file without quotes.
pub(super) fn is_plain(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+".contains(&byte))
}

/// A file of our own config.
pub(super) fn own_config(name: &str, lines: &str) -> Step {
    add(format!("{OWN_CONFIG}/{name}.toml"), '#', lines)
}
