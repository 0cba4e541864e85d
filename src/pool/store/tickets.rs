//! Tickets: record locks on single bytes of one empty file.
//!
//! The byte's offset is the pool and the entry's id, so it is never used twice, and the kernel's list of
//! locks alone says who runs in which pool. Every version of git-throttle must keep this scheme.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;

use nix::sys::stat::fstat;
use nix::unistd::{Whence, lseek};

use crate::policy::pool::Pool;
use crate::sys::fd;
use crate::sys::folder::{self, Folder};
use crate::sys::lock::{self, Held};

const NAME: &str = "tickets";
const ID_BITS: u32 = 56;

/// Never closed by accident: closing any descriptor of the file drops this process's ticket.
pub struct Tickets(ManuallyDrop<File>);

fn offset(pool: Pool, id: u64) -> u64 {
    (pool as u64) << ID_BITS | id
}

impl Tickets {
    pub fn open(folder: &Folder) -> io::Result<Self> {
        Ok(Self(ManuallyDrop::new(folder.shared_file(NAME)?)))
    }

    /// Follows a file that has been deleted and made anew.
    pub fn reopen(&mut self, folder: &Folder) -> io::Result<()> {
        if !folder.holds(NAME, &self.0) {
            *self.0 = folder.shared_file(NAME)?;
        }
        Ok(())
    }

    pub fn is_unlinked(&self) -> bool {
        folder::is_unlinked(&self.0)
    }

    /// Takes a ticket that lasts through `exec`, until this process ends.
    pub fn take(&mut self, pool: Pool, id: u64) -> io::Result<()> {
        // Only once: the move closes a descriptor, which would drop an earlier ticket.
        if self.0.as_raw_fd() < fd::FIRST_INHERITED {
            *self.0 = fd::duplicate_high(&*self.0)?.into();
        }
        self.keep()?;
        // Children inherit the descriptor, though not the lock; its position names the ticket.
        self.0.seek(SeekFrom::Start(u64::from(id as u32)))?;
        lock::lock_byte(&*self.0, offset(pool, id))
    }

    /// Keeps `exec` from closing the file, and so from dropping a ticket that this process holds.
    pub fn keep(&self) -> io::Result<()> {
        fd::keep_across_exec(&*self.0, true)
    }

    pub fn give_back(&self, pool: Pool, id: u64) {
        lock::unlock_byte(&*self.0, offset(pool, id));
    }

    pub fn holder(&self, pool: Pool, id: u64) -> io::Result<Option<Held>> {
        lock::find(&*self.0, offset(pool, id), 1)
    }

    pub fn any_held(&self) -> io::Result<bool> {
        Ok(lock::find(&*self.0, 0, 0)?.is_some())
    }

    /// Every ticket that is held: its pool, its id and its holder.
    pub fn all(&self) -> io::Result<Vec<(Pool, u64, Option<u32>)>> {
        let mut tickets = Vec::new();
        let mut ranges = vec![(0, i64::MAX as u64)];
        // The kernel reports any one lock in a range, so search on both sides of each.
        while let Some((start, end)) = ranges.pop() {
            let held = if start < end { lock::find(&*self.0, start, end - start)? } else { None };
            if let Some(held) = held.filter(|held| held.length > 0) {
                if let Some(pool) = Pool::from_repr((held.offset >> ID_BITS) as u8) {
                    let id = held.offset & ((1 << ID_BITS) - 1);
                    tickets.push((pool, id, held.pid));
                }
                ranges.extend([(start, held.offset), (held.offset + held.length, end)]);
            }
        }
        Ok(tickets)
    }

    /// The low halves of the ids of the tickets whose descriptors this process has inherited.
    pub fn inherited(&self) -> Vec<u32> {
        let Ok(ours) = fstat(&*self.0) else { return Vec::new() };
        fd::handed_down(&ours).filter_map(|fd| Some(lseek(fd, 0, Whence::SeekCur).ok()? as u32)).collect()
    }
}
