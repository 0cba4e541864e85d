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

use super::header::Header;
use super::record::{Damaged, Record};
use crate::policy::entry::Entry;
use crate::policy::seats::Seats;
use crate::sys::clock::Moment;
use crate::sys::folder::{self, Folder};
use crate::sys::lock;

const NAME: &str = "table.v3";
const SEATS_START: usize = 4096;
// The kernel writes within one page whole or not at all, even for a process that is being killed.
// So the header lies in the first page, and no record crosses a page.
const _: () = assert!(size_of::<Header>() <= SEATS_START && SEATS_START.is_multiple_of(size_of::<Record>()));
/// How many records come with the header in one read, and how many in each further read.
const FIRST_RECORDS: usize = 20;
const RECORDS_AT_ONCE: usize = 256;

/// A transaction takes microseconds. If a whole wait of this length sees no commit, the lock's holder is stuck.
const PATIENCE: Duration = Duration::from_millis(500);
/// A table that moves and yet never lets us in is given up on after this many times [`PATIENCE`].
const MOST_WAITS: u32 = 30;

fn offset_of_seat(seat: usize) -> u64 {
    (SEATS_START + seat * size_of::<Record>()) as u64
}

/// Goes through `count` records, starting with those that have been read already.
fn for_each_record(
    file: &File,
    mut records: Vec<Record>,
    count: usize,
    mut see: impl FnMut(&Record),
) -> io::Result<()> {
    let mut seen = 0;
    loop {
        records.iter().for_each(&mut see);
        seen += records.len();
        if seen == count {
            return Ok(());
        }
        records.resize((count - seen).min(RECORDS_AT_ONCE), Record::zeroed());
        let length = file.read_at(cast_slice_mut(&mut records), offset_of_seat(seen))?;
        records[length / size_of::<Record>()..].fill(Record::zeroed());
    }
}

/// The file, and this process's copy of what it held when last read.
pub struct Table {
    file: File,
    /// Boxed: moving it about on the stack would touch several more pages.
    pub header: Box<Header>,
    pub seats: Seats,
}

impl Table {
    pub fn open(folder: &Folder) -> io::Result<Self> {
        Ok(Self {
            file: folder.shared_file(NAME)?,
            header: Box::new(Header::fresh()),
            seats: Seats::default(),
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

    /// Reads the header, and returns the first records.
    fn read_start(&mut self) -> io::Result<Vec<Record>> {
        let mut records = vec![Record::zeroed(); FIRST_RECORDS];
        let mut gap = [0; SEATS_START - size_of::<Header>()];
        let mut start =
            [bytes_of_mut(&mut *self.header), &mut gap, cast_slice_mut(&mut records)].map(IoSliceMut::new);
        let length = nix::sys::uio::preadv(&self.file, &mut start, 0)?;
        self.check_header(length);
        records.truncate(self.header.seats as usize);
        Ok(records)
    }

    /// Reads everything. A damaged record comes out as an empty seat, and the table then needs repair.
    pub fn read(&mut self) -> io::Result<()> {
        let (first, count) = (self.read_start()?, self.header.seats as usize);
        self.seats.clear(count);
        // With a call in each arm, an entry is decoded straight into its seat, and never copied.
        for_each_record(&self.file, first, count, |record| match record.decode() {
            Ok(Some(entry)) => self.seats.load(Some(entry)),
            Ok(None) => self.seats.load(None),
            Err(Damaged) => {
                self.seats.load(None);
                self.seats.free(self.seats.count() - 1);
                self.header.needs_repair = 1;
            }
        })
    }

    /// Reads the header, and shows each sound entry to `see` without keeping it. This needs no lock.
    pub fn scan(&mut self, mut see: impl FnMut(&Entry)) -> io::Result<()> {
        let (first, count) = (self.read_start()?, self.header.seats as usize);
        for_each_record(&self.file, first, count, |record| {
            if let Ok(Some(entry)) = record.decode() {
                see(&entry);
            }
        })
    }

    /// Reads the header and one seat, and leaves [`Table::seats`] as it was. `None` if either is in doubt.
    pub fn read_seat(&mut self, seat: usize) -> io::Result<Option<Entry>> {
        self.read_header()?;
        if self.header.needs_repair != 0 || seat >= self.header.seats as usize {
            return Ok(None);
        }
        let mut record = Record::zeroed();
        self.file.read_at(bytes_of_mut(&mut record), offset_of_seat(seat))?;
        Ok(record.decode().unwrap_or(None))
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

    /// Writes the seats that have changed, then the header. Each record stands alone, and tickets are freed
    /// before they are granted, so a writer that is killed half way leaves a table that makes sense.
    pub fn write(&mut self) -> io::Result<()> {
        self.seats.trim();
        for counts in [false, true] {
            for &seat in self.seats.changed() {
                let entry = self.seats.get(seat);
                if entry.is_some_and(Entry::counts) == counts {
                    self.write_seat(seat, entry)?;
                }
            }
        }
        self.header.seats = self.seats.count() as u32;
        self.write_header()
    }

    pub fn write_seat(&self, seat: usize, entry: Option<&Entry>) -> io::Result<()> {
        self.file.write_all_at(bytes_of(&Record::encode(entry)), offset_of_seat(seat))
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
        self.header.needs_repair = 1;
        self.header.seal();
        let records: Vec<Record> =
            (0..self.seats.count()).map(|seat| Record::encode(self.seats.get(seat))).collect();
        let name = format!("{NAME}.{}.{}", std::process::id(), Moment::now().0);
        let copy = folder.file(&name, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
        let replaced = (copy.write_all_at(bytes_of(&*self.header), 0))
            .and_then(|()| copy.write_all_at(cast_slice(&records), SEATS_START as u64))
            .and_then(|()| if folder.holds(NAME, &self.file) { folder.rename(&name, NAME) } else { Ok(()) });
        folder.remove(&name);
        replaced
    }
}
