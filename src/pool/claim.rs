//! Taking up a grant.
//!
//! A granted seat counts against the limit already, so taking it up changes nothing for anybody else.
//! A woken waiter therefore touches only the header and its own seat, however long the queue is.

use std::io;

use anyhow::Result;

use super::Pools;
use super::layout::Header;
use super::request::{Outcome, Request, Ticket};
use super::step::Visitor;
use super::tickets::Tickets;
use crate::policy::seat::{BEGUN, Seat, State};
use crate::sys::clock::Moment;

impl Pools {
    /// `None` unless the visitor's seat is granted and all is in order. A whole transaction then decides.
    pub(super) fn claim(&mut self, visitor: &mut Visitor, index: usize) -> Result<Option<Outcome>> {
        self.exclusively(|Pools { table, tickets, folder, .. }| {
            let seat = table.read_seat(index)?.filter(|seat| seat.id == visitor.id);
            let Some(mut seat) = seat.filter(|seat| seat.state() == State::Granted && !visitor.took_ticket)
            else {
                return Ok(None);
            };
            let outcome = visitor.take_ticket(tickets, &mut table.header, &seat)?;
            visitor.take_bell_down(folder);
            seat.set(State::Running);
            table.write_seat(index, &seat)?;
            table.write_header().map(|()| Some(outcome))
        })
    }
}

impl Visitor<'_> {
    /// Takes the kernel's lock and counts the admission. The caller marks the seat as running.
    pub fn take_ticket(
        &mut self,
        tickets: &mut Tickets,
        header: &mut Header,
        seat: &Seat,
    ) -> io::Result<Outcome> {
        let Request { pool, way, arrived, .. } = *self.request;
        tickets.take(pool, self.id)?;
        self.took_ticket = true;
        header.pools[pool as usize].count_admission(arrived.elapsed());
        if !seat.is(BEGUN) {
            let seen = &mut header.ways[way as usize];
            (seen.count, seen.last) = (seen.count + 1, Moment::now());
        }
        Ok(Outcome::Admitted(Ticket { pool, id: self.id }))
    }
}
