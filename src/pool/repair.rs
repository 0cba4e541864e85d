//! Rebuilding a table from what the kernel knows, after damage, a replacement or an upgrade.

use std::collections::BTreeSet;
use std::io;

use super::bell::{self, Rope};
use super::transaction::Transaction;
use crate::policy::seat::{Seat, State};

impl Transaction<'_> {
    pub fn repair(&mut self) -> io::Result<()> {
        let seated = self.seats.iter().filter(|seat| seat.state() != State::Free);
        let seated: BTreeSet<(u64, bool)> = seated.map(|seat| (seat.id, seat.holds_lock())).collect();
        for (pool, id, pid) in self.tickets.all()? {
            if seated.contains(&(id, true)) {
                continue;
            }
            if let Some(stale) = self.seats.find(id) {
                self.seats.set(stale, State::Free);
            }
            let mut seat = Seat::new(id, pool, State::Running, self.now);
            seat.pid = pid.unwrap_or(0);
            self.add(seat)?;
        }
        // A waiter that finds its seat gone takes a new one, under its old id but with a new turn.
        for id in bell::all(self.folder)? {
            self.header.last_id = self.header.last_id.max(id);
            match Rope::find(self.folder, id)? {
                Some(rope) if !seated.contains(&(id, false)) => rope.pull(),
                Some(_) => {}
                None => bell::take_down(self.folder, id),
            }
        }
        self.header.suspect = 0;
        Ok(())
    }
}
