//! Blocked clients and repositories. They are in a file of their own, so that they outlast the table.
//!
//! Each line has when the block ends, in Unix milliseconds or 0 for never; `client` or `repo`; and a pattern.

use std::io::{self, Read, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::fcntl::OFlag;
use serde::Serialize;
use strum::IntoStaticStr;

use crate::policy::pattern::Requester;
use crate::sys::clock::unix_ms;
use crate::sys::folder::Folder;
use crate::sys::lock::flock_within;

const NAME: &str = "blocks";
const MOST: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, Serialize)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Sort {
    Client,
    Repo,
}

/// Some clients, or some repositories.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target<'a> {
    pub sort: Sort,
    pub pattern: &'a str,
}

impl Target<'_> {
    pub fn covers(&self, requester: &Requester) -> bool {
        match self.sort {
            Sort::Client => requester.is_client(self.pattern),
            Sort::Repo => requester.is_repo(self.pattern),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub target: Target<'a>,
    ends_ms: u64,
}

impl<'a> Block<'a> {
    /// Without a `length`, it lasts until it is lifted.
    pub fn new(target: Target<'a>, length: Option<Duration>) -> Self {
        Self { target, ends_ms: length.map_or(0, |length| unix_ms() + length.as_millis() as u64) }
    }

    /// `Duration::MAX` if it has no end.
    pub fn remaining(&self) -> Duration {
        if self.ends_ms == 0 {
            Duration::MAX
        } else {
            Duration::from_millis(self.ends_ms.saturating_sub(unix_ms()))
        }
    }

    fn parse(line: &'a str) -> Option<Self> {
        let (ends_ms, rest) = line.split_at(line.bytes().position(|byte| byte == b' ')?);
        let client = rest.strip_prefix(" client ").map(|pattern| Target { sort: Sort::Client, pattern });
        let target =
            client.or_else(|| Some(Target { sort: Sort::Repo, pattern: rest.strip_prefix(" repo ")? }))?;
        Some(Self { target, ends_ms: ends_ms.parse().ok()? })
    }
}

#[derive(Default)]
pub struct Blocks(String);

impl Blocks {
    pub fn read(folder: &Folder) -> Self {
        let mut bytes = Vec::new();
        let _ = folder.file(NAME, OFlag::O_RDONLY).and_then(|mut file| file.read_to_end(&mut bytes));
        Self(String::from_utf8_lossy(&bytes).into())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Those in force.
    pub fn iter(&self) -> impl Iterator<Item = Block<'_>> {
        let now = unix_ms();
        let mut start = 0;
        let ends = memchr::memchr_iter(b'\n', self.0.as_bytes());
        let lines = ends.map(move |end| &self.0[std::mem::replace(&mut start, end + 1)..end]);
        lines.filter_map(Block::parse).filter(move |block| block.ends_ms == 0 || block.ends_ms > now)
    }

    /// How long `requester` stays blocked, if it is.
    pub fn against(&self, requester: &Requester) -> Option<Duration> {
        self.iter().filter(|block| block.target.covers(requester)).map(|block| block.remaining()).max()
    }

    /// Lifts the blocks that `is_lifted` picks, and adds `new`. Returns how many were lifted.
    pub fn change(folder: &Folder, is_lifted: impl Fn(&Target) -> bool, new: Option<Block>) -> Result<usize> {
        let lock = folder.shared_file("blocks.lock")?;
        ensure!(flock_within(&lock, Duration::from_secs(5))?, "another command is changing the blocks");
        let old = Self::read(folder);
        let (lifted, mut kept): (Vec<Block>, Vec<Block>) =
            old.iter().partition(|block| is_lifted(&block.target));
        kept.extend(new);
        ensure!(kept.len() <= MOST, "there are {MOST} blocks already; block a range instead");
        let line = |Block { target, ends_ms }| {
            format!("{ends_ms} {} {}\n", <&str>::from(target.sort), target.pattern)
        };
        replace(folder, &kept.into_iter().map(line).collect::<String>())?;
        Ok(lifted.len())
    }
}

fn replace(folder: &Folder, text: &str) -> io::Result<()> {
    folder.remove("blocks.new");
    folder
        .file("blocks.new", OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?
        .write_all(text.as_bytes())?;
    folder.rename("blocks.new", NAME)
}
