//! Single flight: of all the processes that want one thing made, one leads and the others wait.
//!
//! They meet at a FIFO. The leader locks it, holds it open for writing, and writes who it is. The others hold it open
//! for reading, and only peek at what the leader wrote. So the kernel tells all of them when the work begins and when
//! it ends, and tells the leader when they have all left. The leader needs one descriptor, however many wait.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use fs2::FileExt;
use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};

use crate::sys::clock::Moment;
use crate::sys::fd::{self, PollFd};
use crate::sys::folder::Folder;
use crate::sys::lock::is_flocked;
use crate::sys::process::family_cpu;

pub const ENDING: &str = "flight";
const ATTEMPTS: u32 = 3;
/// A new leader says who it is within this time.
const INTRODUCED_WITHIN: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub struct Leader {
    pub pid: u32,
    /// The [`Moment`] at which it took the lead, and the CPU time that it had used by then.
    pub began: u64,
    pub cpu_ms: u32,
    /// Whatever the others need to know of the leader's work.
    pub subject: String,
}

pub struct Flight<'a> {
    folder: &'a Folder,
    name: String,
    fifo: File,
}

/// The flight ends when this is dropped.
pub struct Lead<'a>(RefCell<Option<Flight<'a>>>);

pub enum Role<'a> {
    Leader(Lead<'a>),
    Follower(Flight<'a>),
}

impl<'a> Flight<'a> {
    /// `stem` names what is to be made.
    pub(super) fn join(folder: &'a Folder, stem: &str) -> io::Result<Self> {
        let name = [stem, ".", ENDING].concat();
        for _ in 0..ATTEMPTS {
            if let Err(error) = folder.make_fifo(&name)
                && error.kind() != ErrorKind::AlreadyExists
            {
                return Err(error);
            }
            match folder.file(&name, OFlag::O_RDONLY) {
                // The FIFO was left by a leader that was killed.
                Ok(fifo) if fd::readable(fifo.as_fd(), Duration::ZERO) && !is_flocked(&fifo) => {
                    folder.remove_if_same(&name, &fifo)
                }
                Ok(fifo) => return Ok(Self { folder, name, fifo }),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::other(format!("{name} keeps being removed")))
    }

    pub(super) fn is_under_way(folder: &Folder, stem: &str) -> bool {
        folder.is_flocked(&[stem, ".", ENDING].concat())
    }

    /// Leads the flight, unless another process does.
    pub(super) fn elect(folder: &'a Folder, stem: &str, subject: &str) -> io::Result<Role<'a>> {
        let flight = Self::join(folder, stem)?;
        let Some(mut fifo) = flight.try_lock() else {
            // The winner may not yet have said who it is.
            fd::readable(flight.fifo.as_fd(), INTRODUCED_WITHIN);
            return Ok(Role::Follower(flight));
        };
        let (began, cpu_ms) = (Moment::now().0, family_cpu().as_millis() as u32);
        let leader = Leader { pid: std::process::id(), began, cpu_ms, subject: subject.to_owned() };
        fifo.write_all(&postcard::to_stdvec(&leader).map_err(io::Error::other)?)?;
        Ok(Role::Leader(Lead(RefCell::new(Some(Self { fifo, ..flight })))))
    }

    /// Opens the FIFO for writing and locks it. `None` if another process has the lock, or the FIFO has been replaced.
    fn try_lock(&self) -> Option<File> {
        let fifo = self.folder.file(&self.name, OFlag::O_WRONLY).ok()?;
        let is_locked = self.folder.holds(&self.name, &self.fifo) && fifo.try_lock_exclusive().is_ok();
        is_locked.then_some(fifo)
    }

    /// `None` if the work has not begun.
    pub fn leader(&self) -> Option<Leader> {
        let mut bytes = [0; 1024];
        let length = fd::peek(self.fifo.as_fd(), &mut bytes).ok()?;
        postcard::from_bytes(&bytes[..length]).ok()
    }

    /// Has an event once the work has begun.
    pub fn poll_fd(&self) -> PollFd<'_> {
        fd::for_input(&self.fifo)
    }

    /// Has an event once the leader has ended.
    pub fn for_its_end(&self) -> PollFd<'_> {
        fd::for_hang_up(&self.fifo)
    }

    pub fn is_led(&self) -> bool {
        is_flocked(&self.fifo)
    }

    /// Makes way for a new flight.
    pub fn close(&self) {
        self.folder.remove_if_same(&self.name, &self.fifo);
    }
}

impl Lead<'_> {
    pub fn has_followers(&self) -> bool {
        self.0.borrow().as_ref().is_some_and(|flight| !fd::abandoned(flight.fifo.as_fd()))
    }

    pub(super) fn end(&self) {
        if let Some(flight) = self.0.take() {
            flight.close();
        }
    }

    /// Leaves the lead to a copy of this process.
    pub(super) fn hand_over(self) {
        self.0.take();
    }
}

impl Drop for Lead<'_> {
    fn drop(&mut self) {
        self.end();
    }
}
