//! Having the table to oneself, although it may be stuck, replaced or deleted at any moment.

use std::io;

use anyhow::{Context, Result, bail};

use super::Pools;
use super::table::Table;
use crate::sys::folder::Folder;

const MOST_RESTARTS: u32 = 8;

/// Frees the table even if the work panics.
struct Locked<'a>(&'a mut Pools);

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.0.table.unlock();
    }
}

impl Pools {
    /// Runs `work` with the table locked. If the table was replaced meanwhile, `work` runs again on the
    /// new one.
    pub(super) fn exclusively<T>(&mut self, mut work: impl FnMut(&mut Self) -> io::Result<T>) -> Result<T> {
        for _ in 0..MOST_RESTARTS {
            let done = self.attempt(&mut work);
            // Whoever replaces a table looks for tickets afterwards, and we look at the table after
            // taking ours: one of the two must notice the other.
            if !self.table.is_unlinked() {
                let done = done.with_context(|| format!("cannot use {}", self.folder.path().display()))?;
                if let Some(result) = done {
                    return Ok(result);
                }
            }
            self.reconnect()?;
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

    pub(super) fn reconnect(&mut self) -> Result<()> {
        self.folder = Folder::open_or_make(&self.setup.state_dir)?;
        self.table = Table::open(&self.folder)?;
        Ok(self.tickets.reopen(&self.folder)?)
    }
}
