//! sshd's configuration. It is read from the files, since `sshd -T` works only for root.

use std::path::Path;

use super::procfs::slurp;

const FOLDER: &str = "/etc/ssh";
const MOST_INCLUDES: u32 = 16;
/// With fewer, an ordinary burst of CI jobs loses connections.
pub const ENOUGH_STARTUPS: u32 = 100;
const DEFAULT_MAX_STARTUPS: u32 = 10;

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
    pub const FILE: &str = "/etc/ssh/sshd_config";

    pub fn read() -> Option<Self> {
        let mut config = Self { lines: Vec::new(), is_whole: true };
        config.add(Path::new(Self::FILE), Vec::new(), 0).map(|()| config)
    }

    fn add(&mut self, file: &Path, mut criteria: Vec<String>, depth: u32) -> Option<()> {
        let is_separator = |character: char| character.is_whitespace() || character == '=';
        for (keyword, value) in slurp(file)?.lines().filter_map(|line| line.trim().split_once(is_separator)) {
            let (keyword, value) = (keyword.to_lowercase(), value.trim_start_matches(is_separator));
            let words = || shlex::split(value).unwrap_or_default();
            match keyword.as_str() {
                "match" => criteria = words(),
                "include" if depth < MOST_INCLUDES => {
                    let files = |pattern: &String| glob::glob(Path::new(FOLDER).join(pattern).to_str()?).ok();
                    for included in words().iter().filter_map(files).flatten().flatten() {
                        self.is_whole &= self.add(&included, criteria.clone(), depth + 1).is_some();
                    }
                }
                _ => self.lines.push(Line { criteria: criteria.clone(), keyword, value: value.to_owned() }),
            }
        }
        Some(())
    }

    /// How many connections may be waiting to log in before sshd starts to drop new ones.
    pub fn max_startups(&self) -> u32 {
        let line = self.lines.iter().find(|line| line.keyword == "maxstartups");
        line.and_then(|line| line.value.split([':', ' ']).next()?.parse().ok())
            .unwrap_or(DEFAULT_MAX_STARTUPS)
    }

    /// Every value of `keyword` that is not in a block for other users.
    pub fn possible_values(&self, account: &str, keyword: &str) -> impl Iterator<Item = &str> {
        let excludes_it = move |pair: &[String]| is_about_users(pair) && !lists(&pair[1], account);
        let applies =
            move |line: &&Line| line.keyword == keyword && !line.criteria.windows(2).any(excludes_it);
        self.lines.iter().filter(applies).map(|line| line.value.as_str())
    }

    pub fn forces_us_on(&self, account: &str) -> bool {
        self.value_for(account, "forcecommand").is_some_and(|command| command.contains("git-throttle"))
    }

    /// The value of `keyword`, in lower case, in a `Match User` block for `account`, or else the global one.
    pub fn value_for(&self, account: &str, keyword: &str) -> Option<&str> {
        let names_it = |pair: &[String]| is_about_users(pair) && lists(&pair[1], account);
        let lines = || self.lines.iter().filter(|line| line.keyword == keyword);
        let own = lines().find(|line| line.criteria.windows(2).any(names_it));
        own.or_else(|| lines().find(|line| line.criteria.len() < 2)).map(|line| line.value.as_str())
    }
}
