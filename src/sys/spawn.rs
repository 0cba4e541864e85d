//! Starting a child without copying this process. `Command` must fork for a child that is to die with its parent, and
//! that takes a tenth of a small fetch's time.

use std::cell::Cell;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;
use nix::sched::{CloneFlags, clone};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::signal::{keep_children, restore_in_child};

/// `execvp` builds each candidate's path on the stack. Pages that are not touched cost nothing.
const STACK: usize = 256 << 10;

pub struct Spawned(Pid);

impl Spawned {
    /// Runs `argv`, with `streams` as its standard streams where they are given. It gets `signal` if this process dies.
    /// The caller must have no signal handler and no other thread.
    pub fn start(
        argv: &[std::ffi::OsString],
        streams: [Option<BorrowedFd>; 3],
        signal: Signal,
    ) -> io::Result<Self> {
        keep_children();
        let words: Vec<CString> =
            argv.iter().map(|word| CString::new(word.as_bytes())).collect::<Result<_, _>>()?;
        let pointers: Vec<*const libc::c_char> =
            words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
        let failure = Cell::new(None);
        let become_it = || {
            restore_in_child();
            let _ = nix::sys::prctl::set_pdeathsig(signal);
            for (number, stream) in (0..).zip(streams) {
                // SAFETY: the child has a descriptor table of its own, in which nothing is used again.
                stream.inspect(|stream| _ = unsafe { libc::dup2(stream.as_raw_fd(), number) });
            }
            // SAFETY: `pointers` are C strings and then a null, and outlive the call.
            unsafe { libc::execvp(pointers[0], pointers.as_ptr()) };
            failure.set(Some(Errno::last()));
            127
        };
        // SAFETY: this thread sleeps until the child has called `exec` or ended. The child only makes system calls, on a
        // stack of its own.
        let pid = unsafe {
            clone(
                Box::new(become_it),
                &mut vec![0; STACK],
                CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK,
                Some(libc::SIGCHLD),
            )
        }?;
        match failure.get() {
            None => Ok(Self(pid)),
            Some(errno) => waitpid(pid, None).and(Err(errno)).map_err(io::Error::from),
        }
    }

    pub fn id(&self) -> u32 {
        self.0.as_raw() as u32
    }

    /// Its exit status as a shell would give it; `None` if it is still running and this is not to `block`.
    pub fn status(&self, block: bool) -> Option<u8> {
        match waitpid(self.0, (!block).then_some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => None,
            Ok(WaitStatus::Exited(_, code)) => Some(code as u8),
            Ok(WaitStatus::Signaled(_, signal, _)) => Some(128 + signal as u8),
            Err(Errno::EINTR) => self.status(block),
            _ => Some(1),
        }
    }
}
