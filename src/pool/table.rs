//! Reading, writing and locking the table.
//!
//! It lives on a memory file system, but is read and written rather than mapped. That costs no more
//! for a process that lives a millisecond, and a truncated or full file is an error, never SIGBUS.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bytemuck::{Zeroable, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use nix::fcntl::OFlag;

use super::layout::{Header, SEATS_START, TABLE, is_sealed, sealed};
use crate::policy::seat::Seat;
use crate::policy::seating::Seating;
use crate::sys::clock::Moment;
use crate::sys::folder::{self, Folder};
use crate::sys::lock;

/// A transaction takes microseconds. If a whole wait of this length sees no commit, the lock's holder is stuck.
const PATIENCE: Duration = Duration::from_millis(500);
/// A table that moves and yet never lets us in is given up on after this many times [`PATIENCE`].
const MOST_WAITS: u32 = 30;
const FIRST_PAGE_SEATS: usize = (4096 - SEATS_START) / size_of::<Seat>();

fn offset_of_seat(index: usize) -> u64 {
    (SEATS_START + index * size_of::<Seat>()) as u64
}

/// The file, and this process's copy of what it held when last read.
pub struct Table {
    file: File,
    /// Boxed: moving it about on the stack would touch several more pages.
    pub header: Box<Header>,
    pub seats: Seating,
}

impl Table {
    pub fn open(folder: &Folder) -> io::Result<Self> {
        Ok(Self {
            file: folder.shared_file(TABLE)?,
            header: Box::new(Header::fresh()),
            seats: Seating::default(),
        })
    }

    pub fn is_unlinked(&self) -> bool {
        folder::is_unlinked(&self.file)
    }

    /// Returns false if the lock's holder is stuck.
    pub fn lock(&mut self) -> io::Result<bool> {
        let mut commits = None;
        for _ in 0..MOST_WAITS {
            if lock::flock_within(&self.file, PATIENCE)? {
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
        let mut seats = std::mem::take(&mut self.seats).into_seats();
        seats.resize(seats.len().max(FIRST_PAGE_SEATS), Seat::zeroed());
        let mut gap = [0; SEATS_START - size_of::<Header>()];
        let mut page =
            [bytes_of_mut(&mut *self.header), &mut gap, cast_slice_mut(&mut seats[..FIRST_PAGE_SEATS])]
                .map(IoSliceMut::new);
        let mut length = nix::sys::uio::preadv(&self.file, &mut page, 0)?;
        self.check_header(length);
        seats.resize(self.header.seats as usize, Seat::zeroed());
        if let Some(rest) = seats.get_mut(FIRST_PAGE_SEATS..).filter(|rest| !rest.is_empty()) {
            length += self.file.read_at(cast_slice_mut(rest), offset_of_seat(FIRST_PAGE_SEATS))?;
        }
        let present = length.saturating_sub(SEATS_START) / size_of::<Seat>();
        self.seats = Seating::new(seats, |index, seat| index < present && is_sealed(seat));
        self.header.suspect |= u32::from(!self.seats.changed().is_empty());
        Ok(())
    }

    /// Reads the header and one seat, and leaves [`Table::seats`] as it was. `None` if either is in doubt.
    pub fn read_seat(&mut self, index: usize) -> io::Result<Option<Seat>> {
        self.read_header()?;
        if self.header.suspect != 0 || index >= self.header.seats as usize {
            return Ok(None);
        }
        let mut seat = Seat::zeroed();
        self.file.read_at(bytes_of_mut(&mut seat), offset_of_seat(index))?;
        Ok(Some(seat).filter(is_sealed))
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

    /// Writes the seats that have changed, then the header. Each seat stands alone, and tickets are freed
    /// before they are granted, so a writer that is killed half way leaves a table that makes sense.
    pub fn write(&mut self) -> io::Result<()> {
        self.seats.trim();
        for counts in [false, true] {
            for &index in self.seats.changed().iter().filter(|&&index| self.seats[index].counts() == counts) {
                self.write_seat(index, &self.seats[index])?;
            }
        }
        self.header.seats = self.seats.len() as u32;
        self.write_header()
    }

    pub fn write_seat(&self, index: usize, seat: &Seat) -> io::Result<()> {
        self.file.write_all_at(bytes_of(&sealed(seat)), offset_of_seat(index))
    }

    pub fn write_header(&mut self) -> io::Result<()> {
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
        let seats: Vec<Seat> = self.seats.iter().map(sealed).collect();
        let name = format!("{TABLE}.{}.{}", std::process::id(), Moment::now().0);
        let copy = folder.file(&name, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
        let replaced = (copy.write_all_at(bytes_of(&*self.header), 0))
            .and_then(|()| copy.write_all_at(cast_slice(&seats), SEATS_START as u64))
            .and_then(
                |()| if folder.holds(TABLE, &self.file) { folder.rename(&name, TABLE) } else { Ok(()) },
            );
        folder.remove(&name);
        replaced
    }
}
