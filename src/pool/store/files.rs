//! The open files of a state folder, which may be stuck, replaced or deleted at any moment.

use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::labels::Labels;
use super::table::TableFile;
use super::tickets::Tickets;
use super::wake::Waker;
use crate::host::process::{self, upload_pack_above};
use crate::policy::entry::{Entry, State};
use crate::policy::operation::Stage;
use crate::sys::folder::Folder;

const MOST_RESTARTS: u32 = 8;

pub struct Files {
    pub folder: Folder,
    pub table: TableFile,
    pub tickets: Tickets,
    pub labels: Labels,
}

/// Unlocks the table even if the work panics.
struct Locked<'a>(&'a mut Files);

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.0.table.unlock();
    }
}

fn unusable(path: &Path) -> String {
    format!("cannot use {}", path.display())
}

/// The process of a command that still runs, with or without its lock. One such as `sudo` or `ssh` closes every
/// descriptor that it does not know. Any account of the pool could forge this answer, so never signal that process.
pub fn live_command(entry: &Entry) -> Option<u32> {
    let is_the_same = entry.birth.is_some() && process::birth(entry.pid) == entry.birth;
    is_the_same.then_some(entry.pid)
}

/// The git service that has started the later stage `entry`, whose process is `pid`.
pub fn service_above(entry: &Entry, pid: u32) -> Option<u32> {
    if entry.stage == Stage::Step {
        process::parent(pid).filter(|&parent| process::is_git(parent))
    } else {
        upload_pack_above(pid)
    }
}

/// Asks the kernel whether an entry's process lives.
pub fn is_alive(entry: &Entry, tickets: &Tickets, folder: &Folder) -> io::Result<bool> {
    if entry.state == State::Ended {
        return Ok(false);
    }
    if entry.holds_lock() {
        return Ok(tickets.holder(entry.pool, entry.id)?.is_some() || live_command(entry).is_some());
    }
    Ok(Waker::open(folder, entry.id)?.is_some())
}

impl Files {
    pub fn open(folder: Folder) -> Result<Self> {
        let table = TableFile::open(&folder).with_context(|| unusable(folder.path()))?;
        let tickets = Tickets::open(&folder).with_context(|| unusable(folder.path()))?;
        let labels = Labels::open(&folder).with_context(|| unusable(folder.path()))?;
        Ok(Self { folder, table, tickets, labels })
    }

    /// Opens whatever has taken the place of a file that was deleted.
    pub fn reopen(&mut self) -> Result<()> {
        self.folder = Folder::open_or_make(self.folder.path())?;
        self.table = TableFile::open(&self.folder)?;
        self.labels = Labels::open(&self.folder)?;
        Ok(self.tickets.reopen(&self.folder)?)
    }

    /// The process at the top of a holder's work, if it is alive and we can see it.
    pub fn root_process(&self, entry: &Entry) -> Option<u32> {
        let pid = self.tickets.holder(entry.pool, entry.id).ok()??.pid?;
        Some(if entry.stage.is_relayed() { service_above(entry, pid).unwrap_or(pid) } else { pid })
    }

    /// Runs `work` with the table locked. If the table was replaced meanwhile, `work` runs again on the new one.
    pub fn locked<T>(&mut self, mut work: impl FnMut(&mut Self) -> io::Result<T>) -> Result<T> {
        for _ in 0..MOST_RESTARTS {
            let done = self.attempt(&mut work);
            // Whoever replaces a table looks for tickets afterwards, and we look at the table after
            // taking ours: one of the two must notice the other.
            if !self.table.is_unlinked()
                && let Some(result) = done.with_context(|| unusable(self.folder.path()))?
            {
                return Ok(result);
            }
            self.reopen()?;
        }
        bail!("the table in {} keeps being replaced", self.folder.path().display())
    }

    fn attempt<T>(&mut self, work: &mut impl FnMut(&mut Self) -> io::Result<T>) -> io::Result<Option<T>> {
        if !self.table.lock()? {
            return self.table.replace(&self.folder).map(|()| None);
        }
        let locked = Locked(self);
        work(locked.0).map(Some)
    }
}
