//! Wake FIFOs. Each waiter sleeps on one of its own, and anybody can wake it by writing a byte.
//!
//! Unlike a futex, a FIFO can be polled beside the client's connection. It also proves life: the kernel
//! refuses to open one for writing once its reader has gone.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use nix::fcntl::OFlag;

use crate::sys::folder::{self, Folder};

/// Versioned like the table, whose waiters these are.
const PREFIX: &str = "wake.v4.";

fn name(id: u64) -> String {
    format!("{PREFIX}{id}")
}

/// The waiter's end.
pub struct WakeFifo(File);

impl WakeFifo {
    pub fn create(folder: &Folder, id: u64) -> io::Result<Self> {
        let name = name(id);
        folder.remove(&name);
        folder.make_fifo(&name)?;
        // Also open for writing, or each waker's close would show as a hang-up.
        Ok(Self(folder.file(&name, OFlag::O_RDWR)?))
    }

    pub fn drain(&self) {
        let _ = (&self.0).read(&mut [0; 512]);
    }

    pub fn is_unlinked(&self) -> bool {
        folder::is_unlinked(&self.0)
    }
}

impl AsFd for WakeFifo {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Anybody else's end.
pub struct Waker(File);

impl Waker {
    /// `None` if the waiter is gone.
    pub fn open(folder: &Folder, id: u64) -> io::Result<Option<Self>> {
        Self::open_named(folder, &name(id))
    }

    pub fn open_named(folder: &Folder, name: &str) -> io::Result<Option<Self>> {
        match folder.file(name, OFlag::O_WRONLY) {
            Ok(file) => Ok(Some(Self(file))),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENXIO | libc::ENOENT)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Never blocks: if the FIFO is full, its waiter has been woken already.
    pub fn wake(mut self) {
        let _ = self.0.write(&[1]);
    }
}

/// Makes, wakes and removes a FIFO for the holder `id`, as would be done for a waiter.
pub fn rehearse(folder: &Folder, id: u64) -> io::Result<()> {
    let woken = WakeFifo::create(folder, id).and_then(|_fifo| Ok(Waker::open(folder, id)?.map(Waker::wake)));
    remove(folder, id);
    woken.map(drop)
}

pub fn remove(folder: &Folder, id: u64) {
    folder.remove(&name(id));
}

/// The ids of all wake FIFOs in the folder, whether or not their waiters live.
pub fn ids(folder: &Folder) -> io::Result<Vec<u64>> {
    Ok(folder.names()?.iter().filter_map(|name| name.strip_prefix(PREFIX)?.parse().ok()).collect())
}
