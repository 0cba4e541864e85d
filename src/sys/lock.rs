//! The two kinds of kernel lock that we use.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use fs2::FileExt;
use nix::fcntl::{FcntlArg, fcntl};

use super::signal::Alarm;

/// A record lock that some process holds.
#[derive(Clone, Copy, Debug)]
pub struct Held {
    pub offset: u64,
    pub length: u64,
    /// In our PID namespace; `None` if the holder is not visible from it.
    pub pid: Option<u32>,
}

fn record(kind: libc::c_int, offset: u64, length: u64) -> libc::flock {
    libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: offset as libc::off_t,
        l_len: length as libc::off_t,
        l_pid: 0,
    }
}

/// Takes a classic record lock on one byte. It survives `exec` and is not inherited by children,
/// but it goes as soon as this process closes any descriptor of the file.
pub fn lock_byte(file: impl AsFd, offset: u64) -> io::Result<()> {
    fcntl(file, FcntlArg::F_SETLK(&record(libc::F_WRLCK, offset, 1)))?;
    Ok(())
}

pub fn unlock_byte(file: impl AsFd, offset: u64) {
    let _ = fcntl(file, FcntlArg::F_SETLK(&record(libc::F_UNLCK, offset, 1)));
}

/// Takes a shared lock that belongs to the open file. It lasts until every process that has a descriptor of that open
/// file has closed it.
pub fn share(file: impl AsFd) -> io::Result<()> {
    fcntl(file, FcntlArg::F_OFD_SETLK(&record(libc::F_RDLCK, 0, 1)))?;
    Ok(())
}

pub fn unshare(file: impl AsFd) {
    let _ = fcntl(file, FcntlArg::F_OFD_SETLK(&record(libc::F_UNLCK, 0, 1)));
}

/// Any one lock in a range; a `length` of 0 reaches to the end. The OFD query also reports this
/// process's own classic locks, which F_GETLK hides.
pub fn find(file: impl AsFd, offset: u64, length: u64) -> io::Result<Option<Held>> {
    let mut query = record(libc::F_WRLCK, offset, length);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut query))?;
    Ok((libc::c_int::from(query.l_type) != libc::F_UNLCK).then(|| Held {
        offset: query.l_start as u64,
        length: query.l_len as u64,
        pid: u32::try_from(query.l_pid).ok().filter(|&pid| pid != 0),
    }))
}

/// Takes `flock` on `file`. Returns false if it is still held by another after `patience`.
pub fn flock_within(file: &File, patience: Duration) -> io::Result<bool> {
    match FileExt::try_lock_exclusive(file) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
        other => return other.map(|()| true),
    }
    let Ok(_alarm) = Alarm::every(patience) else {
        return Ok(flock_by_retrying(file, patience));
    };
    match FileExt::lock_exclusive(file) {
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(false),
        other => other.map(|()| true),
    }
}

/// For a process that may not make a timer (seccomp, RLIMIT_SIGPENDING).
fn flock_by_retrying(file: &File, patience: Duration) -> bool {
    const EVERY: Duration = Duration::from_millis(2);
    (0..=patience.as_millis() / EVERY.as_millis()).any(|_| {
        std::thread::sleep(EVERY);
        FileExt::try_lock_exclusive(file).is_ok()
    })
}

pub fn unflock(file: &File) {
    let _ = FileExt::unlock(file);
}

/// Whether another open file has an exclusive `flock` on the same file.
pub fn is_flocked(file: &File) -> bool {
    match FileExt::try_lock_shared(file) {
        Ok(()) => {
            unflock(file);
            false
        }
        Err(error) => error.kind() == io::ErrorKind::WouldBlock,
    }
}
