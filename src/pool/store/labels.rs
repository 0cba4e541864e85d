//! Each entry's label, which has the notes on its operation. The scheduler never reads these.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bytemuck::Zeroable;

use crate::history::notes::Notes;
use crate::policy::entry::Entry;
use crate::sys::folder::Folder;

const LABELS: &str = "labels.v4";

fn offset_of_seat(seat: usize) -> u64 {
    (seat * size_of::<Notes>()) as u64
}

/// The file of labels, each at the same index as its seat. It is opened before the table is locked.
pub struct Labels(File);

impl Labels {
    pub fn open(folder: &Folder) -> io::Result<Self> {
        folder.shared_file(LABELS).map(Self)
    }

    pub fn write(&self, seat: usize, entry: &Entry, mut notes: Notes) {
        notes.entry = entry.id;
        let _ = self.0.write_all_at(bytemuck::bytes_of(&notes), offset_of_seat(seat));
    }

    pub fn read(&self, seat: usize, entry: &Entry) -> Option<Notes> {
        let mut notes = Notes::zeroed();
        self.0.read_exact_at(bytemuck::bytes_of_mut(&mut notes), offset_of_seat(seat)).ok()?;
        notes.are_of(entry).then_some(notes)
    }

    /// Returns the notes as they are after the change.
    pub fn update(&self, seat: usize, entry: &Entry, change: impl FnOnce(&mut Notes)) -> Option<Notes> {
        let mut notes = self.read(seat, entry)?;
        change(&mut notes);
        self.write(seat, entry, notes);
        Some(notes)
    }

    pub fn read_first(&self, count: usize) -> Vec<Notes> {
        let mut labels = vec![Notes::zeroed(); count];
        let _ = self.0.read_at(bytemuck::cast_slice_mut(&mut labels), 0);
        labels
    }

    /// Every label in the file, including those that are left over from entries of the past.
    pub fn read_all(&self) -> Vec<Notes> {
        self.read_first(self.0.metadata().map_or(0, |status| status.len() as usize / size_of::<Notes>()))
    }

    pub fn erase(&self, seat: usize) -> io::Result<()> {
        self.0.write_all_at(bytemuck::bytes_of(&Notes::zeroed()), offset_of_seat(seat))
    }
}
