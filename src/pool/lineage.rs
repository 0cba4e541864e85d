//! Nested work: a process whose live ancestor holds a ticket rides on that ticket.

use std::io;

use anyhow::Result;

use super::Pools;
use super::tickets::Tickets;
use super::transaction::Transaction;
use crate::host::process;
use crate::policy::rules::Pool;
use crate::policy::seat::{State, YIELDS};

/// Who this process descends from. Gathered before the table is locked, since `/proc` can be slow.
#[derive(Default)]
pub struct Lineage {
    pids: Vec<u32>,
    complete: bool,
    inherited: Vec<u32>,
}

/// The tickets above a process.
#[derive(Clone, Copy, Debug, Default)]
pub struct Standing {
    /// The latest pool in which an ancestor holds a ticket.
    pub under: Option<Pool>,
    /// Whether an ancestor was ever admitted, even if it has since given its ticket up.
    pub begun: bool,
}

impl Lineage {
    pub fn trace(tickets: &Tickets) -> io::Result<Self> {
        if !tickets.any_held()? {
            return Ok(Self::default());
        }
        let (pids, complete) = process::lineage();
        Ok(Self { pids, complete, inherited: tickets.inherited() })
    }

    pub fn anybody_runs(&self) -> bool {
        !self.pids.is_empty()
    }
}

impl Transaction<'_> {
    /// With `pack_stage`, a fetch above us that entered on a cheap ticket gives it up.
    pub fn standing(&mut self, lineage: &Lineage, pack_stage: bool) -> io::Result<Standing> {
        let mut standing = Standing::default();
        let mut yielding = Vec::new();
        for (index, seat) in self.seats.holders().filter(|(_, seat)| seat.holds_lock()) {
            let inherited = lineage.inherited.contains(&(seat.id as u32));
            if !inherited && !lineage.pids.contains(&seat.pid) {
                continue;
            }
            // The seat's pid may have been reused: only the kernel's word on the lock counts. Where
            // `/proc` or a PID namespace hides our ancestors, the holder's descriptor shows descent.
            let Some(held) = self.tickets.holder(seat.pool(), seat.id)? else { continue };
            if !held
                .pid
                .map_or(inherited, |pid| lineage.pids.contains(&pid) || inherited && !lineage.complete)
            {
                continue;
            }
            if held.pid == lineage.pids.first().copied() {
                self.tickets.keep()?;
            }
            standing.begun = true;
            if pack_stage && seat.is(YIELDS) {
                yielding.push(index);
            } else if seat.state() != State::Yielded {
                standing.under = standing.under.max(Some(seat.pool()));
            }
        }
        yielding.into_iter().for_each(|index| self.seats.set(index, State::Yielded));
        Ok(standing)
    }
}

impl Pools {
    /// Marks the start of a pack stage, and says what tickets it runs under.
    pub fn begin_pack_stage(&mut self) -> Result<Standing> {
        let lineage = Lineage::trace(&self.tickets)?;
        self.transact(|table| table.standing(&lineage, true))
    }
}
