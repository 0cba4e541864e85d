//! Reading, writing and locking the table.
//!
//! It lives on a memory file system, but is read and written rather than mapped. That costs no more
//! for a process that lives a millisecond, and a truncated or full file is an error, never SIGBUS.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use bytemuck::{Zeroable, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use nix::fcntl::OFlag;

use super::layout::{Header, SEATS_START, TABLE, seat_checksum};
use crate::policy::seat::{Seat, State};
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;
use crate::sys::lock;

/// A transaction takes microseconds. One that lets nobody in for this long has been stopped.
const PATIENCE: Duration = Duration::from_secs(1);
/// A table that moves and yet never lets us in is given up on after this many times [`PATIENCE`].
const MOST_WAITS: u32 = 30;
const FIRST_PAGE_SEATS: usize = (4096 - SEATS_START) / size_of::<Seat>();

/// The file, and this process's copy of what it held when last read.
pub struct Table {
    file: File,
    /// Boxed: moving it about on the stack would touch several more pages.
    pub header: Box<Header>,
    pub seats: Vec<Seat>,
}

impl Table {
    pub fn open(folder: &Folder) -> io::Result<Self> {
        Ok(Self { file: folder.shared_file(TABLE)?, header: Box::new(Header::fresh()), seats: Vec::new() })
    }

    pub fn is_unlinked(&self) -> bool {
        self.file.metadata().is_ok_and(|status| status.nlink() == 0)
    }

    /// Returns false if the lock's holder is stuck.
    pub fn lock(&mut self) -> io::Result<bool> {
        let mut commits = None;
        for _ in 0..MOST_WAITS {
            if lock::flock_within(&self.file, PATIENCE / 2)? {
                return Ok(true);
            }
            self.read_header()?;
            if commits.replace(self.header.commits) == Some(self.header.commits) {
                return Ok(false);
            }
        }
        Err(io::Error::new(io::ErrorKind::TimedOut, "the table stayed locked"))
    }

    pub fn unlock(&self) {
        lock::unflock(&self.file);
    }

    /// Without the lock, a read may meet a write half way. It then comes out as a fresh header.
    pub fn read_header(&mut self) -> io::Result<()> {
        let length = self.file.read_at(bytes_of_mut(&mut *self.header), 0)?;
        self.check_header(length);
        Ok(())
    }

    fn check_header(&mut self, length: usize) {
        if length < size_of::<Header>() || !self.header.is_sound() {
            *self.header = Header::fresh();
        }
    }

    /// Reads everything. What is damaged comes out empty, and marks the header as suspect.
    pub fn read(&mut self) -> io::Result<()> {
        self.seats.resize(self.seats.len().max(FIRST_PAGE_SEATS), Seat::zeroed());
        let mut gap = [0; SEATS_START - size_of::<Header>()];
        let mut page =
            [bytes_of_mut(&mut *self.header), &mut gap, cast_slice_mut(&mut self.seats[..FIRST_PAGE_SEATS])]
                .map(IoSliceMut::new);
        let mut length = nix::sys::uio::preadv(&self.file, &mut page, 0)?;
        self.check_header(length);
        self.seats.resize(self.header.seats as usize, Seat::zeroed());
        if let Some(rest) = self.seats.get_mut(FIRST_PAGE_SEATS..).filter(|rest| !rest.is_empty()) {
            length += self.file.read_at(cast_slice_mut(rest), 4096)?;
        }
        let present = length.saturating_sub(SEATS_START) / size_of::<Seat>();
        for (index, seat) in self.seats.iter_mut().enumerate() {
            if index >= present || seat.check != seat_checksum(seat) {
                *seat = Seat::zeroed();
                self.header.suspect = 1;
            }
        }
        Ok(())
    }

    /// Reads everything without the lock, trying again if a write got in the way.
    pub fn peek(&mut self) -> io::Result<()> {
        for _ in 0..3 {
            self.read()?;
            if self.header.suspect == 0 {
                break;
            }
        }
        Ok(())
    }

    /// Writes the seats that have changed, then the header. Each seat stands alone, so a writer that
    /// is killed half way leaves a table that makes sense.
    pub fn write(&mut self) -> io::Result<()> {
        let used = self.seats.iter().rposition(|seat| seat.state() != State::Free);
        self.seats.truncate(used.map_or(0, |last| last + 1));
        for (index, seat) in self.seats.iter_mut().enumerate() {
            let check = seat_checksum(seat);
            if seat.check != check {
                seat.check = check;
                self.file.write_all_at(bytes_of(seat), (SEATS_START + index * size_of::<Seat>()) as u64)?;
            }
        }
        self.header.seats = self.seats.len() as u32;
        self.header.commits += 1;
        self.header.seal();
        self.file.write_all_at(bytes_of(&*self.header), 0)
    }

    /// Puts a copy in place of a table whose lock is stuck. If the stuck process ever goes on, it
    /// finds its file unlinked and starts over.
    pub fn replace(&mut self, folder: &Folder) -> io::Result<()> {
        self.read()?;
        self.header.suspect = 1;
        self.header.seal();
        for seat in &mut self.seats {
            seat.check = seat_checksum(seat);
        }
        let name = format!("{TABLE}.{}.{}", std::process::id(), Moment::now().0);
        let copy = folder.file(&name, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
        let replaced = (copy.write_all_at(bytes_of(&*self.header), 0))
            .and_then(|()| copy.write_all_at(cast_slice(&self.seats), SEATS_START as u64))
            .and_then(
                |()| if folder.holds(TABLE, &self.file) { folder.rename(&name, TABLE) } else { Ok(()) },
            );
        folder.remove(&name);
        replaced
    }
}
