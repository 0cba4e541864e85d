//! What `top` can do to the selected row.

use anyhow::{Context, Result};

use crate::cli::view::Group;
use crate::control::blocking;
use crate::control::cancel::cancel;
use crate::orders::blocks::{Target, TargetKind};
use crate::pool::Connection;
use crate::pool::ending::Fate;
use crate::setup::Setup;

/// An order keeps its own copy of the row, since the rows move while the operator reads the question.
pub enum Order {
    Cancel { client: String, ids: Vec<String> },
    Block(TargetKind, String),
}

impl Order {
    pub fn for_key(key: char, row: &Group) -> Option<Self> {
        match key {
            'c' => Some(Self::Cancel {
                client: row.client.into(),
                ids: row.ids.iter().map(|&id| id.into()).collect(),
            }),
            'b' => Some(Self::Block(TargetKind::Client, row.client.into())),
            'r' if !row.repo.is_empty() => Some(Self::Block(TargetKind::Repo, row.repo.into())),
            _ => None,
        }
    }

    pub fn question(&self) -> String {
        match self {
            Self::Cancel { client, ids } => {
                format!("y/n: cancel these {} operations of {client}?", ids.len())
            }
            Self::Block(kind, name) => format!("y/n: block, until unblocked, {} {name}?", <&str>::from(kind)),
        }
    }

    /// Returns the outcome, in words for the footer.
    pub fn carry_out(&self, setup: &Setup) -> Result<String> {
        let mut connection = Connection::open_existing(setup)?.context("the pool has gone")?;
        match self {
            Self::Cancel { ids, .. } => {
                let found = cancel(&mut connection, |id, _| ids.contains(&id.to_string()))?;
                let count = |fate: Fate| found.iter().filter(|work| work.fate == fate).count();
                let [ended, left, beyond] = [Fate::Ended, Fate::LeftToFinish, Fate::OutOfReach].map(count);
                Ok(format!("{ended} cancelled, {left} left to update refs, {beyond} out of reach"))
            }
            Self::Block(kind, name) => {
                // A client may have chosen a name such as `*`.
                let pattern = glob::Pattern::escape(name);
                let blocked =
                    blocking::block(&mut connection, Target { kind: *kind, pattern: &pattern }, None, "")?;
                blocked.is_kept.context("blocked only until a reboot")?;
                Ok(format!("blocked; {} still running, which c cancels", blocked.running))
            }
        }
    }
}
