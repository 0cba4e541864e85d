//! The seats of the table, each empty or with an entry. A tally saves walking a long queue to count it or to find
//! the holders. Of a long table, only the front may have been read.

use std::ops::Index;

use super::backlog::Backlog;
use super::entry::{Entry, State};
use super::pool::{PerPool, Pool};

/// Every change goes through [`Seats::replace`], which keeps the tally true.
#[derive(Default)]
pub struct Seats {
    /// The seats that have been read, rising.
    entries: Vec<(usize, Option<Entry>)>,
    /// What stands for those that have not.
    backlog: Option<Backlog>,
    queued: PerPool<u32>,
    holders: Vec<usize>,
    held: Vec<usize>,
    changed: Vec<usize>,
}

impl Index<usize> for Seats {
    type Output = Entry;

    fn index(&self, seat: usize) -> &Entry {
        self.get(seat).expect("the seat is taken")
    }
}

impl Seats {
    /// Drops all seats before another reading of the table, and keeps their memory.
    pub fn clear(&mut self, capacity: usize, backlog: Option<Backlog>) {
        self.backlog = backlog;
        self.entries.clear();
        self.entries.reserve(capacity);
        self.queued = backlog.unwrap_or_default().waiting;
        self.holders.clear();
        self.held.clear();
        self.changed.clear();
    }

    /// Appends a seat as it stands in the table. That does not count as a change.
    pub fn load(&mut self, seat: usize, entry: Option<Entry>) {
        self.tally(seat, entry.as_ref());
        self.entries.push((seat, entry));
    }

    /// `None` if all seats have been read.
    pub fn backlog(&self) -> Option<&Backlog> {
        self.backlog.as_ref()
    }

    /// What has not been read, which may be nothing.
    pub fn unread(&self) -> Backlog {
        self.backlog.unwrap_or_default()
    }

    fn place_of(&self, seat: usize) -> Result<usize, usize> {
        if self.entries.get(seat).is_some_and(|&(there, _)| there == seat) {
            return Ok(seat);
        }
        self.entries.binary_search_by_key(&seat, |&(seat, _)| seat)
    }

    fn tally(&mut self, seat: usize, entry: Option<&Entry>) {
        match entry {
            Some(entry) if entry.is_queued() => {
                self.queued[entry.pool] += 1;
                self.held.extend(entry.has_begun().then_some(seat));
            }
            Some(entry) if !entry.is_dismissed() => self.holders.push(seat),
            _ => {}
        }
    }

    /// How many seats there are, empty and unread ones included.
    pub fn count(&self) -> usize {
        self.entries.last().map_or(0, |&(seat, _)| seat + 1).max(self.unread().seats as usize)
    }

    pub fn get(&self, seat: usize) -> Option<&Entry> {
        self.entries[self.place_of(seat).ok()?].1.as_ref()
    }

    /// The seats that have been read, in a round that starts at any `place`.
    pub fn round_from(&self, place: usize) -> impl Iterator<Item = usize> {
        let (before, after) = self.entries.split_at(place % self.entries.len().max(1));
        after.iter().chain(before).map(|&(seat, _)| seat)
    }

    /// Every entry that has been read, with its seat.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &Entry)> {
        self.entries.iter().filter_map(|(seat, entry)| Some((*seat, entry.as_ref()?)))
    }

    pub fn queue(&self, pool: Pool) -> impl Iterator<Item = (usize, &Entry)> {
        self.iter().filter(move |(_, entry)| entry.is_queued() && entry.pool == pool)
    }

    /// Those in the backlog count too.
    pub fn queued(&self, pool: Pool) -> u32 {
        self.queued[pool]
    }

    /// The entries that have a ticket or have been granted one, in no order.
    pub fn holders(&self) -> impl Iterator<Item = (usize, &Entry)> {
        self.holders.iter().map(|&seat| (seat, &self[seat]))
    }

    /// The holders that count against the limit of their pool.
    pub fn counted(&self) -> impl Iterator<Item = &Entry> {
        self.holders().map(|(_, entry)| entry).filter(|entry| entry.counts())
    }

    /// The waiters whose work has begun.
    pub fn held(&self) -> impl Iterator<Item = &Entry> {
        self.held.iter().map(|&seat| &self[seat])
    }

    /// What all work that has begun has been seen to hold.
    pub fn memory(&self) -> u64 {
        let read = self.holders().map(|(_, entry)| entry).chain(self.held()).map(Entry::memory);
        read.chain(Pool::all().map(|pool| self.unread().memory[pool])).sum()
    }

    pub fn find(&self, id: u64) -> Option<usize> {
        self.iter().find(|(_, entry)| entry.id == id).map(|(seat, _)| seat)
    }

    pub fn replace(&mut self, seat: usize, entry: Option<Entry>) {
        let place = self.place_of(seat).unwrap_or_else(|place| {
            self.entries.insert(place, (seat, None));
            place
        });
        match std::mem::replace(&mut self.entries[place].1, entry) {
            Some(old) if old.is_queued() => {
                self.queued[old.pool] -= 1;
                self.held.retain(|&held| held != seat);
            }
            None => {}
            _ => self.holders.retain(|&holder| holder != seat),
        }
        self.tally(seat, entry.as_ref());
        if let Err(place) = self.changed.binary_search(&seat) {
            self.changed.insert(place, seat);
        }
    }

    pub fn update(&mut self, seat: usize, change: impl FnOnce(&mut Entry)) {
        let mut entry = self[seat];
        change(&mut entry);
        self.replace(seat, Some(entry));
    }

    pub fn set_state(&mut self, seat: usize, state: State) {
        self.update(seat, |entry| entry.state = state);
    }

    pub fn free(&mut self, seat: usize) {
        self.replace(seat, None);
    }

    /// Puts `entry` in the first empty seat.
    pub fn add(&mut self, entry: Entry) -> usize {
        let seat =
            self.entries.iter().find(|(_, entry)| entry.is_none()).map_or(self.count(), |&(seat, _)| seat);
        self.replace(seat, Some(entry));
        seat
    }

    /// Drops the empty seats at the end.
    pub fn trim(&mut self) {
        let least = self.unread().seats as usize;
        while self.entries.pop_if(|&mut (seat, entry)| entry.is_none() && seat >= least).is_some() {}
        let used = self.count();
        self.changed.retain(|&seat| seat < used);
    }

    /// The seats that have changed since they were loaded, rising.
    pub fn changed(&self) -> &[usize] {
        &self.changed
    }
}
