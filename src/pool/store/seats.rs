//! Reading the seats from the table's file. A damaged cell comes out as an empty seat, and the table then needs repair.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytemuck::Zeroable;

use super::cell::Cell;
use super::front;
use super::header::Header;
use crate::policy::seats::Seats;

pub const START: usize = front::END;
/// At most this many cells are read with one call.
const READ_AT_ONCE: usize = 128;

pub fn offset_of(seat: usize) -> u64 {
    (START + seat * size_of::<Cell>()) as u64
}

fn read_range(table: &File, header: &mut Header, seats: &mut Seats, range: Range<usize>) -> io::Result<()> {
    let mut buffer = vec![Cell::zeroed(); range.len().min(READ_AT_ONCE)];
    for first in range.clone().step_by(READ_AT_ONCE) {
        let cells = &mut buffer[..(range.end - first).min(READ_AT_ONCE)];
        let length = table.read_at(bytemuck::cast_slice_mut(cells), offset_of(first))?;
        cells[length / size_of::<Cell>()..].fill(Cell::zeroed());
        for (seat, cell) in (first..).zip(cells) {
            let entry = cell.decode();
            seats.load(seat, entry.unwrap_or(None));
            if entry.is_err() {
                seats.free(seat);
                header.needs_repair = 1;
            }
        }
    }
    Ok(())
}

pub fn read_all(table: &File, header: &mut Header, seats: &mut Seats) -> io::Result<()> {
    seats.clear(header.seats as usize, None);
    read_range(table, header, seats, 0..header.seats as usize)
}

/// Reads the front and the seats that have been added since, or else all.
pub fn read_front(table: &File, header: &mut Header, seats: &mut Seats) -> io::Result<()> {
    let has_front = header.front != 0 && header.needs_repair == 0;
    let Some(page) = has_front.then(|| front::read(table, header.front)).flatten() else {
        return read_all(table, header, seats);
    };
    let added = page.backlog.seats as usize..header.seats as usize;
    seats.clear(page.seats().len() + added.len(), Some(page.backlog));
    for run in page.seats().chunk_by(|seat, next| seat + 1 == *next) {
        read_range(table, header, seats, run[0] as usize..run[0] as usize + run.len())?;
    }
    read_range(table, header, seats, added)?;
    if header.needs_repair == 0 { Ok(()) } else { read_all(table, header, seats) }
}

/// Adds the backlog to `seats`, and keeps the changes that they have had.
pub fn read_the_rest(table: &File, header: &mut Header, seats: &mut Seats) -> io::Result<()> {
    let mut all = Seats::default();
    read_all(table, header, &mut all)?;
    for &seat in seats.changed() {
        all.replace(seat, seats.get(seat).copied());
    }
    *seats = all;
    Ok(())
}
