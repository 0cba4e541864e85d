//! Reading, writing and locking the table.
//!
//! It lives on a memory file system, but is read and written rather than mapped. That costs no more
//! for a process that lives a millisecond, and a truncated or full file is an error, never SIGBUS.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use bytemuck::{Zeroable, bytes_of, bytes_of_mut};

use super::cell::Cell;
use super::header::{CHECKED_BYTES, Header};
use super::{front, seats};
use crate::host::priority::is_lowered;
use crate::policy::entry::Entry;
use crate::policy::front::Front;
use crate::policy::order::Flows;
use crate::policy::seats::Seats;
use crate::sys::folder::{self, Folder};
use crate::sys::lock;

const NAME: &str = "table.v4";
const FLOWS_START: usize = 8192;
// The kernel writes within one page whole or not at all, even for a process that is being killed.
// So all that the header's checksum covers is in the first page, and no cell crosses a page.
const _: () = assert!(CHECKED_BYTES <= 4096 && size_of::<Header>() <= FLOWS_START);
const _: () = assert!(FLOWS_START + size_of::<Flows>() <= front::START as usize);

/// A transaction takes microseconds. If there is no commit for this long, the lock's holder is stuck.
const PATIENCE: Duration = Duration::from_secs(1);
/// The same for a holder that runs at a low priority, which a busy machine may leave without a CPU at any moment. Such
/// a process may also be woken for the lock and not come, so the others try again after this long, and then
/// ever more seldom.
const PATIENCE_WITH_THE_LOWERED: Duration = Duration::from_millis(10);
/// A table that moves and yet never lets us in is given up on after this long.
const LONGEST_WAIT: Duration = Duration::from_secs(15);

/// The file, and this process's copy of what it held when last read.
pub struct TableFile {
    pub file: File,
    /// Boxed: moving it about on the stack would touch several more pages.
    pub header: Box<Header>,
    /// The flows have no checksum: any value is harmless, and fades.
    pub flows: Box<Flows>,
    stored_flows: Box<Flows>,
    pub seats: Seats,
    /// Whether this process runs at a low priority.
    pub is_lowered: bool,
    locked_at: Instant,
}

impl TableFile {
    pub fn open(folder: &Folder) -> io::Result<Self> {
        Ok(Self {
            file: folder.shared_file(NAME)?,
            header: Box::new(Header::fresh()),
            flows: Box::new(Flows::zeroed()),
            stored_flows: Box::new(Flows::zeroed()),
            seats: Seats::default(),
            is_lowered: is_lowered(),
            locked_at: Instant::now(),
        })
    }

    pub fn is_unlinked(&self) -> bool {
        folder::is_unlinked(&self.file)
    }

    /// Returns false if the lock's holder is stuck.
    pub fn lock(&mut self) -> io::Result<bool> {
        let started = Instant::now();
        let mut commits = None;
        let mut moved = started;
        while !lock::flock_within(&self.file, started.elapsed().clamp(PATIENCE_WITH_THE_LOWERED, PATIENCE))? {
            self.read_header()?;
            if commits != Some(self.header.commits) {
                commits = Some(self.header.commits);
                moved = Instant::now();
            } else if moved.elapsed() >= PATIENCE
                || lock::find(&self.file, 0, 0)?.is_some()
                || self.is_unlinked()
            {
                return Ok(false);
            }
            if started.elapsed() >= LONGEST_WAIT {
                return Err(io::Error::new(io::ErrorKind::TimedOut, "the table stayed locked"));
            }
        }
        self.locked_at = Instant::now();
        if self.is_lowered {
            // This tells the others not to wait long for us.
            lock::share(&self.file)?;
        }
        Ok(true)
    }

    pub fn unlock(&self) {
        if self.is_lowered {
            lock::unshare(&self.file);
        }
        lock::unflock(&self.file);
    }

    /// Without the lock, a read may meet a write half way. It then comes out as a fresh header.
    pub fn read_header(&mut self) -> io::Result<()> {
        let length = self.file.read_at(bytes_of_mut(&mut *self.header), 0)?;
        if length < size_of::<Header>() || !self.header.is_sound() {
            *self.header = Header::fresh();
        }
        Ok(())
    }

    fn read_by(
        &mut self,
        read_seats: fn(&File, &mut Header, &mut Seats) -> io::Result<()>,
    ) -> io::Result<()> {
        self.read_header()?;
        self.file.read_at(bytes_of_mut(&mut *self.stored_flows), FLOWS_START as u64)?;
        *self.flows = if self.header.commits == 0 { Flows::zeroed() } else { *self.stored_flows };
        read_seats(&self.file, &mut self.header, &mut self.seats)
    }

    pub fn read(&mut self) -> io::Result<()> {
        self.read_by(seats::read_all)
    }

    /// Reads all but the backlog.
    pub fn read_front(&mut self) -> io::Result<()> {
        self.read_by(seats::read_front)
    }

    /// Reads everything without the lock, trying again if a write got in the way.
    pub fn peek(&mut self) -> io::Result<()> {
        for _ in 0..3 {
            self.read()?;
            if self.header.needs_repair == 0 {
                break;
            }
        }
        Ok(())
    }

    /// The same for all but the backlog.
    pub fn peek_at_front(&mut self) -> io::Result<()> {
        self.read_front()?;
        if self.header.needs_repair == 0 { Ok(()) } else { self.peek() }
    }

    /// Writes the seats that have changed, a `new_front` if all were read, and then the header. Each cell stands alone, and
    /// tickets are freed before they are granted, so a writer that is killed half way leaves a table that makes sense.
    pub fn write(&mut self, new_front: Option<&Front>) -> io::Result<()> {
        if self.seats.backlog().is_none() && self.header.front != 0 {
            front::withdraw(&self.file)?;
            self.header.front = 0;
        }
        for counts in [false, true] {
            for &seat in self.seats.changed() {
                let entry = self.seats.get(seat);
                if entry.is_some_and(Entry::counts) == counts {
                    self.file.write_all_at(bytes_of(&Cell::encode(entry)), seats::offset_of(seat))?;
                }
            }
        }
        if self.flows != self.stored_flows {
            self.file.write_all_at(bytes_of(&*self.flows), FLOWS_START as u64)?;
        }
        if let Some(new_front) = new_front {
            self.header.front = front::write(&self.file, new_front)?;
        }
        self.header.seats = self.seats.count() as u32;
        self.header.commits += 1;
        self.header.locked_nanos += self.locked_at.elapsed().as_nanos() as u64;
        self.header.seal();
        self.file.write_all_at(bytes_of(&*self.header), 0)
    }

    /// Puts a copy in place of a table whose lock is stuck. If the stuck process ever goes on, it
    /// finds its file unlinked and starts over.
    pub fn replace(&mut self, folder: &Folder) -> io::Result<()> {
        self.read()?;
        self.header.needs_repair = 1;
        self.header.seal();
        let mut bytes = bytes_of(&*self.header).to_vec();
        bytes.resize(FLOWS_START, 0);
        bytes.extend(bytes_of(&*self.flows));
        bytes.resize(seats::START, 0);
        for seat in 0..self.seats.count() {
            bytes.extend(bytes_of(&Cell::encode(self.seats.get(seat))));
        }
        // If another process has been quicker, its copy stays.
        let is_first =
            |_: &File| if self.is_unlinked() { Err(io::ErrorKind::AlreadyExists.into()) } else { Ok(()) };
        folder
            .replace(NAME, &bytes, is_first)
            .or_else(|error| if self.is_unlinked() { Ok(()) } else { Err(error) })
    }
}
