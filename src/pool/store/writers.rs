//! Who may be changing a repository: every process that has a descriptor of the file `writers`, with a shared lock.
//!
//! Unlike a ticket, that lock is inherited. So it also shows the jobs that a push's hook has left in the background.
//! A daemon closes its descriptors, and is not counted.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use crate::host::process;
use crate::sys::folder::Folder;
use crate::sys::{fd, lock};

const NAME: &str = "writers";

/// Counts this process and all that it starts, for as long as the descriptor is open.
pub fn join(folder: &Folder) -> io::Result<OwnedFd> {
    let descriptor = fd::duplicate_high(folder.shared_file(NAME)?)?;
    lock::share(&descriptor)?;
    fd::keep_across_exec(&descriptor, true)?;
    Ok(descriptor)
}

/// Whether this process is counted already, as part of another's work.
pub fn is_inherited(folder: &Folder) -> bool {
    folder.stat(NAME).is_ok_and(|file| fd::handed_down(&file).next().is_some())
}

pub fn disown(folder: &Folder) {
    if let Ok(file) = folder.stat(NAME) {
        fd::handed_down(&file).for_each(fd::close_inherited);
    }
}

pub fn any(folder: &Folder) -> io::Result<bool> {
    Ok(lock::find(folder.shared_file(NAME)?, 0, 0)?.is_some())
}

/// The writers that this process can see.
pub fn processes(folder: &Folder) -> Vec<u32> {
    let Ok(file) = folder.stat(NAME) else { return Vec::new() };
    let has_it_open = |pid: &u32| {
        (fd::FIRST_INHERITED..fd::FIRST_INHERITED + fd::MOST_INHERITED).any(|number| {
            fs::metadata(format!("/proc/{pid}/fd/{number}"))
                .is_ok_and(|open| (open.dev(), open.ino()) == (file.st_dev, file.st_ino))
        })
    };
    process::all().into_iter().filter(has_it_open).collect()
}
