//! `--client`, `--repo`, `--agent` and `--class`, as `cancel`, `block` and `unblock` take them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::git::repository;
use crate::orders::blocks::{Target, TargetKind};
use crate::policy::pattern;
use crate::text::printable;

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// A client's name, a glob such as 'ci-*', an address, or a range such as 10.20.0.0/16
    #[arg(long, group = "target", value_parser = client)]
    client: Option<String>,
    /// A repository's path, the end of one, or a glob
    #[arg(long, group = "target", value_parser = repo)]
    repo: Option<String>,
    /// An HTTP user agent, or a glob such as '*GPTBot*'
    #[arg(long, group = "target", value_parser = glob)]
    agent: Option<String>,
    /// The name of a [[class]] in the config file, or default
    #[arg(long, group = "target", value_parser = glob)]
    class: Option<String>,
}

impl Arguments {
    pub fn target(&self) -> Option<Target<'_>> {
        let patterns = [
            (TargetKind::Client, &self.client),
            (TargetKind::Repo, &self.repo),
            (TargetKind::Agent, &self.agent),
            (TargetKind::Class, &self.class),
        ];
        patterns.into_iter().find_map(|(kind, pattern)| Some(Target { kind, pattern: pattern.as_deref()? }))
    }
}

fn explain((cause, suggestion): (&str, &str)) -> String {
    format!("{cause}; {suggestion}")
}

fn glob(text: &str) -> Result<String, String> {
    pattern::check(text).map(|()| printable(text.as_bytes())).map_err(explain)
}

pub fn client(text: &str) -> Result<String, String> {
    pattern::check_client(text).map(|()| printable(text.as_bytes())).map_err(explain)
}

/// The name by which the pools know the repository at `spelling`, if there is one.
pub fn existing_repo(spelling: &str) -> Option<String> {
    let found = repository::find(Path::new(""), OsStr::new(spelling));
    (!spelling.is_empty() && found.join("HEAD").exists()).then(|| printable(found.as_os_str().as_bytes()))
}

pub fn repo(text: &str) -> Result<String, String> {
    let text = existing_repo(text).map_or_else(
        || printable(text.trim_end_matches('/').as_bytes()),
        |path| glob::Pattern::escape(&path),
    );
    pattern::check(&text).map_err(explain)?;
    Ok(text)
}
