//! All the seats, with a tally that saves a walk along the queue to count it or to find the holders.

use std::ops::Deref;

use bytemuck::Zeroable;

use super::rules::Pool;
use super::seat::{Seat, State};

/// Reads as a slice. Every change goes through [`Seating::update`], which keeps the tally true.
#[derive(Default)]
pub struct Seating {
    seats: Vec<Seat>,
    queued: [u64; Pool::ALL.len()],
    holders: Vec<usize>,
    changed: Vec<usize>,
}

impl Deref for Seating {
    type Target = [Seat];

    fn deref(&self) -> &[Seat] {
        &self.seats
    }
}

impl Seating {
    /// A seat that is not sound is emptied, which counts as a change.
    pub fn new(seats: Vec<Seat>, is_sound: impl Fn(usize, &Seat) -> bool) -> Self {
        let mut seating = Self { seats, ..Self::default() };
        for index in 0..seating.len() {
            if is_sound(index, &seating[index]) {
                seating.tally(index);
            } else {
                seating.seats[index] = Seat::zeroed();
                seating.changed.push(index);
            }
        }
        seating
    }

    pub fn into_seats(self) -> Vec<Seat> {
        self.seats
    }

    #[inline]
    fn tally(&mut self, index: usize) {
        let seat = &self.seats[index];
        if seat.queued() {
            self.queued[seat.pool() as usize] += 1;
        } else if seat.counts() || seat.holds_lock() {
            self.holders.push(index);
        }
    }

    pub fn queued(&self, pool: Pool) -> u64 {
        self.queued[pool as usize]
    }

    /// The seats that have a ticket or have been granted one, with their indices, in no order.
    pub fn holders(&self) -> impl Iterator<Item = (usize, &Seat)> {
        self.holders.iter().map(|&index| (index, &self.seats[index]))
    }

    /// The holders that count against the limit of their pool.
    pub fn counted(&self) -> impl Iterator<Item = &Seat> {
        self.holders().map(|(_, seat)| seat).filter(|seat| seat.counts())
    }

    pub fn stalled(&self, pool: Pool) -> u32 {
        self.holders().filter(|(_, seat)| seat.pool() == pool && seat.state() == State::Stalled).count()
            as u32
    }

    pub fn find(&self, id: u64) -> Option<usize> {
        self.iter().position(|seat| seat.id == id && seat.state() != State::Free)
    }

    pub fn update(&mut self, index: usize, change: impl FnOnce(&mut Seat)) {
        let seat = &mut self.seats[index];
        if seat.queued() {
            self.queued[seat.pool() as usize] -= 1;
        } else {
            self.holders.retain(|&holder| holder != index);
        }
        change(seat);
        self.tally(index);
        if let Err(place) = self.changed.binary_search(&index) {
            self.changed.insert(place, index);
        }
    }

    pub fn set(&mut self, index: usize, state: State) {
        self.update(index, |seat| seat.set(state));
    }

    /// Puts `seat` in the first free place.
    pub fn add(&mut self, seat: Seat) -> usize {
        let index = self.iter().position(|seat| seat.state() == State::Free).unwrap_or(self.len());
        if index == self.len() {
            self.seats.push(Seat::zeroed());
        }
        self.update(index, |place| *place = seat);
        index
    }

    /// Drops the free seats at the end.
    pub fn trim(&mut self) {
        let used = self.iter().rposition(|seat| seat.state() != State::Free).map_or(0, |last| last + 1);
        self.seats.truncate(used);
        self.changed.retain(|&index| index < used);
    }

    /// The indices of the seats that have changed since [`Seating::new`], rising.
    pub fn changed(&self) -> &[usize] {
        &self.changed
    }
}
