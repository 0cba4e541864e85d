//! sshd's configuration. Root asks sshd itself for the [`SshdSettings`]. Other accounts cannot, and read the files.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;

use super::procfs::slurp;
use super::tools::{output_of, tool};
use crate::sys::clock::last_written;

const USUAL_FILE: &str = "/etc/ssh/sshd_config";
/// openSUSE's sshd reads this if the usual file is missing, and it includes the drop-ins.
const VENDORS_FILE: &str = "/usr/etc/ssh/sshd_config";
const DROP_IN: &str = "/etc/ssh/sshd_config.d/git-throttle.conf";
const MOST_INCLUDES: u32 = 16;
/// With fewer, an ordinary burst of CI jobs loses connections.
pub const ENOUGH_STARTUPS: u32 = 100;

/// What sshd makes of its config for one account.
pub struct SshdSettings(String);

impl SshdSettings {
    pub fn ask(account: &str) -> Result<Self> {
        Self::ask_of(SshdConfig::main_file(), account)
    }

    pub fn ask_of(file: &Path, account: &str) -> Result<Self> {
        // sshd insists on a value for whatever a `Match` line asks about.
        let config = SshdConfig::read();
        let port = config.as_ref().and_then(|config| config.value_for(account, "port")?.split(' ').next());
        let ends = format!("addr=127.0.0.1,laddr=127.0.0.1,lport={},rdomain=0", port.unwrap_or("22"));
        let connection = format!("user={account},host=localhost,{ends}");
        let ask = || output_of(tool("sshd").args(["-T", "-C", &connection, "-f"]).arg(file));
        let answer = ask().or_else(|error| {
            // sshd's service makes this folder when it starts. Under socket activation, it may not have started yet.
            let message = error.to_string();
            let Some((_, folder)) = message.split_once("Missing privilege separation directory: ") else {
                return Err(error);
            };
            DirBuilder::new().mode(0o755).create(folder.trim())?;
            ask()
        });
        answer.map(Self)
    }

    pub fn values(&self, keyword: &str) -> Vec<String> {
        let settings = self.0.lines().filter_map(|line| line.split_once(' '));
        settings
            .filter(|(name, _)| name.eq_ignore_ascii_case(keyword))
            .map(|(_, value)| value.into())
            .collect()
    }

    /// How many connections may be waiting to log in before sshd starts to drop new ones.
    pub fn max_startups(&self) -> Option<u32> {
        self.values("MaxStartups").first()?.split(':').next()?.parse().ok()
    }

    pub fn pid_file(&self) -> Option<PathBuf> {
        self.values("PidFile").pop().map(PathBuf::from)
    }
}

struct Line {
    /// The criteria of the `Match` block that it stands in; empty outside one.
    criteria: Vec<String>,
    keyword: String,
    value: String,
}

pub struct SshdConfig {
    lines: Vec<Line>,
    /// Whether every file that it includes could be read.
    pub is_whole: bool,
    /// When the newest of its files was written.
    pub changed: Option<SystemTime>,
}

fn is_about_users(criterion: &[String]) -> bool {
    criterion[0].eq_ignore_ascii_case("user")
}

fn lists(patterns: &str, account: &str) -> bool {
    patterns
        .split(',')
        .any(|pattern| glob::Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(account)))
}

impl SshdConfig {
    pub const FOLDER: &str = "/etc/ssh";

    pub fn main_file() -> &'static Path {
        let is_the_vendors = !Path::new(USUAL_FILE).exists() && Path::new(VENDORS_FILE).exists();
        Path::new(if is_the_vendors { VENDORS_FILE } else { USUAL_FILE })
    }

    /// To make the usual file would hide the vendor's.
    pub fn file_to_edit() -> &'static Path {
        Path::new(if Self::main_file() == Path::new(VENDORS_FILE) { DROP_IN } else { USUAL_FILE })
    }

    pub fn read() -> Option<Self> {
        let mut config = Self { lines: Vec::new(), is_whole: true, changed: None };
        config.add(Self::main_file(), Vec::new(), 0).map(|()| config)
    }

    fn add(&mut self, file: &Path, mut criteria: Vec<String>, depth: u32) -> Option<()> {
        self.changed = self.changed.max(last_written(file));
        let is_separator = |character: char| character.is_whitespace() || character == '=';
        for (keyword, value) in slurp(file)?.lines().filter_map(|line| line.trim().split_once(is_separator)) {
            let keyword = keyword.to_lowercase();
            let value = value.trim_start_matches(is_separator);
            let words = || shlex::split(value).unwrap_or_default();
            match keyword.as_str() {
                "match" => criteria = words(),
                "include" if depth < MOST_INCLUDES => {
                    let files =
                        |pattern: &String| glob::glob(Path::new(Self::FOLDER).join(pattern).to_str()?).ok();
                    for included in words().iter().filter_map(files).flatten().flatten() {
                        self.is_whole &= self.add(&included, criteria.clone(), depth + 1).is_some();
                    }
                }
                _ => self.lines.push(Line { criteria: criteria.clone(), keyword, value: value.to_owned() }),
            }
        }
        Some(())
    }

    /// Every value of `keyword` that is not in a block for other users.
    pub fn possible_values(&self, account: &str, keyword: &str) -> impl Iterator<Item = &str> {
        let excludes_account = move |pair: &[String]| is_about_users(pair) && !lists(&pair[1], account);
        let applies =
            move |line: &&Line| line.keyword == keyword && !line.criteria.windows(2).any(excludes_account);
        self.lines.iter().filter(applies).map(|line| line.value.as_str())
    }

    /// Whether the operator, or an earlier `enable`, has chosen a `MaxStartups`.
    pub fn sets_max_startups(&self) -> bool {
        self.lines.iter().any(|line| line.keyword == "maxstartups")
    }

    pub fn leads_to_us(&self, account: &str) -> bool {
        self.forces_us_on(account)
            || self.value_for(account, "setenv").is_some_and(|settings| settings.contains("git-throttle"))
    }

    pub fn forces_us_on(&self, account: &str) -> bool {
        self.value_for(account, "forcecommand").is_some_and(|command| command.contains("git-throttle"))
    }

    /// The value of `keyword` in a `Match User` block for `account`, or else the global one. `keyword` must be in lower
    /// case.
    pub fn value_for(&self, account: &str, keyword: &str) -> Option<&str> {
        let names_account = |pair: &[String]| is_about_users(pair) && lists(&pair[1], account);
        let lines = || self.lines.iter().filter(|line| line.keyword == keyword);
        let own = lines().find(|line| line.criteria.windows(2).any(names_account));
        own.or_else(|| lines().find(|line| line.criteria.len() < 2)).map(|line| line.value.as_str())
    }
}
