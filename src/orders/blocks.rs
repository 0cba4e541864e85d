//! Blocked clients, repositories, user agents and classes.
//!
//! Each line has when the block ends, in Unix milliseconds or 0 for never; `client`, `repo`, `agent` or `class`; and a
//! pattern. A tab and the operator's reason may follow.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use strum::{EnumString, IntoStaticStr};

use super::{Order, Orders};
use crate::policy::pattern::{Requester, matches};
use crate::sys::clock::unix_ms;
use crate::sys::folder::Folder;

/// A damaged line costs only that line.
pub(crate) const FILE: Order = Order { name: "blocks", is_sound: |_| true };
const MOST: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, EnumString, IntoStaticStr, Serialize)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum TargetKind {
    Client,
    Repo,
    Agent,
    Class,
}

/// Some clients, repositories, user agents or classes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target<'a> {
    pub kind: TargetKind,
    pub pattern: &'a str,
}

impl fmt::Display for Target<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} {}", <&str>::from(self.kind), self.pattern)
    }
}

impl Target<'_> {
    pub fn covers(&self, requester: &Requester) -> bool {
        match self.kind {
            TargetKind::Client => requester.is_client(self.pattern),
            TargetKind::Repo => requester.is_repo(self.pattern),
            TargetKind::Agent => !requester.agent.is_empty() && matches(self.pattern, &requester.agent),
            TargetKind::Class => matches(self.pattern, &requester.class),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub target: Target<'a>,
    /// Empty if none was given. It is safe to show, and so has no tab.
    pub reason: &'a str,
    ends_ms: u64,
}

impl<'a> Block<'a> {
    /// Without a `length`, it lasts until it is lifted.
    pub fn new(target: Target<'a>, length: Option<Duration>, reason: &'a str) -> Self {
        Self { target, reason, ends_ms: length.map_or(0, |length| unix_ms() + length.as_millis() as u64) }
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
        let (ends_ms, rest) = line.split_once(' ')?;
        let (kind, rest) = rest.split_once(' ')?;
        let (pattern, reason) = rest.split_once('\t').unwrap_or((rest, ""));
        Some(Self {
            target: Target { kind: kind.parse().ok()?, pattern },
            reason,
            ends_ms: ends_ms.parse().ok()?,
        })
    }
}

#[derive(Default)]
pub struct Blocks(String);

impl Blocks {
    fn of(bytes: &[u8]) -> Self {
        Self(String::from_utf8_lossy(bytes).into())
    }

    pub fn read(orders: Orders) -> Self {
        Self::of(&orders.read(&FILE).unwrap_or_default())
    }

    /// Reads only the state folder. If that is new, a client's connection has already put the blocks back into it.
    pub(crate) fn in_state(folder: &Folder) -> Self {
        Self::of(&folder.read(FILE.name))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The blocks in force.
    pub fn iter(&self) -> impl Iterator<Item = Block<'_>> {
        let now = unix_ms();
        let lines = self.0.lines();
        lines.filter_map(Block::parse).filter(move |block| block.ends_ms == 0 || block.ends_ms > now)
    }

    /// How long `requester` stays blocked, if it is.
    pub fn against(&self, requester: &Requester) -> Option<Duration> {
        self.iter().filter(|block| block.target.covers(requester)).map(|block| block.remaining()).max()
    }

    /// Lifts the blocks that `is_lifted` picks, and adds `new`. Returns how many were lifted, and whether the change will
    /// outlast a reboot.
    pub fn change(
        orders: Orders,
        is_lifted: impl Fn(&Target) -> bool,
        new: Option<Block>,
    ) -> Result<(usize, Result<()>)> {
        let mut lifted = 0;
        let kept_on_disk = orders.change(&FILE, |bytes| {
            let old = Self::of(bytes);
            let mut kept: Vec<Block> = old.iter().collect();
            lifted = kept.extract_if(.., |block| is_lifted(&block.target)).count();
            kept.extend(new);
            ensure!(kept.len() <= MOST, "there are {MOST} blocks already; block a range instead");
            let line = |Block { target, reason, ends_ms }| match reason {
                "" => format!("{ends_ms} {target}\n"),
                _ => format!("{ends_ms} {target}\t{reason}\n"),
            };
            Ok(kept.into_iter().map(line).collect::<String>().into())
        })?;
        Ok((lifted, kept_on_disk))
    }
}
