//! Each waiter sleeps on a FIFO of its own.
//!
//! Unlike a futex, it can be polled beside the client's connection. It also proves life: the kernel
//! refuses to open a FIFO for writing once its reader has gone.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use nix::fcntl::OFlag;

use crate::sys::folder::{self, Folder};

/// Versioned like the table, whose waiters these are.
const PREFIX: &str = "bell.v1.";

fn name(id: u64) -> String {
    format!("{PREFIX}{id}")
}

/// The waiter's end.
pub struct Bell(File);

impl Bell {
    pub fn hang(folder: &Folder, id: u64) -> io::Result<Self> {
        let name = name(id);
        folder.remove(&name);
        folder.make_fifo(&name)?;
        // Also open for writing, or each ringer's close would show as a hang-up.
        Ok(Self(folder.file(&name, OFlag::O_RDWR)?))
    }

    pub fn silence(&self) {
        let _ = (&self.0).read(&mut [0; 512]);
    }

    pub fn is_unlinked(&self) -> bool {
        folder::is_unlinked(&self.0)
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Anybody else's end.
pub struct Rope(File);

impl Rope {
    /// `None` if the waiter is gone.
    pub fn find(folder: &Folder, id: u64) -> io::Result<Option<Self>> {
        match folder.file(&name(id), OFlag::O_WRONLY) {
            Ok(file) => Ok(Some(Self(file))),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENXIO | libc::ENOENT)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Never blocks: a FIFO that is full has been rung already.
    pub fn pull(mut self) {
        let _ = self.0.write(&[1]);
    }
}

pub fn take_down(folder: &Folder, id: u64) {
    folder.remove(&name(id));
}

/// The ids of all bells in the folder, whether or not anybody listens.
pub fn all(folder: &Folder) -> io::Result<Vec<u64>> {
    Ok(folder.names()?.iter().filter_map(|name| name.strip_prefix(PREFIX)?.parse().ok()).collect())
}
