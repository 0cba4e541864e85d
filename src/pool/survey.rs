//! Looking at holders to see which have stalled.

use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;

use super::Pools;
use crate::host::activity::ActivityReader;
use crate::host::process;
use crate::log::ledger::Topic;
use crate::policy::seat::{DOOMED, RELAYED, Seat, State};
use crate::sys::clock::Moment;
use crate::sys::process::send;

/// A client waits while its shim surveys. Holders that do not fit are seen another time.
const BUDGET: Duration = Duration::from_millis(10);

impl Pools {
    /// The process at the top of a holder's work, if it is alive and we can see it.
    pub(super) fn root_of(&self, seat: &Seat) -> Option<u32> {
        let pid = self.tickets.holder(seat.pool(), seat.id).ok()??.pid?;
        Some(if seat.is(RELAYED) { process::upload_pack_above(pid).unwrap_or(pid) } else { pid })
    }

    pub(super) fn survey(&mut self) -> Result<()> {
        let sightings = self.look_at_holders()?;
        let doomed = self.transact(|table| {
            table.header.surveyed = table.now;
            let mut doomed = Vec::new();
            for &(id, motion) in &sightings {
                let Some(index) = table.seats.find(id) else { continue };
                let Some(motion) = motion else {
                    table.check(index)?;
                    continue;
                };
                let pool = table.seats[index].pool();
                if table
                    .plan
                    .pool(pool)
                    .is_some_and(|plan| plan.rules.stall.review(table.seats, index, motion, table.now))
                {
                    let seat = table.seats[index];
                    doomed.push(seat);
                    table.header.pools[pool as usize].killed += u64::from(!seat.is(DOOMED));
                    table.seats.update(index, |seat| seat.flags |= DOOMED);
                }
            }
            Ok(doomed)
        })?;
        doomed.iter().for_each(|seat| self.end(seat));
        Ok(())
    }

    /// Each holder's id and motion; `None` if it is dead or out of sight.
    fn look_at_holders(&mut self) -> Result<Vec<(u64, Option<u32>)>> {
        self.table.peek()?;
        let plan = self.replan().clone();
        let (now, started) = (Moment::now(), Instant::now());
        let old_enough = |seat: &Seat| {
            let every = plan.pool(seat.pool()).and_then(|pool| pool.rules.stall.survey_every());
            every.is_some_and(|every| now.since(seat.since) >= every)
        };
        let seats = &self.table.seats;
        let (before, after) = seats.split_at(now.0 as usize % seats.len().max(1));
        let mut sensor = ActivityReader::default();
        Ok((after.iter().chain(before))
            .filter(|seat| matches!(seat.state(), State::Running | State::Stalled) && old_enough(seat))
            .take_while(|_| started.elapsed() < BUDGET)
            .map(|seat| (seat.id, self.root_of(seat).and_then(|root| sensor.digest(root))))
            .collect())
    }

    /// SIGTERM to its children first: a `receive-pack` that sees its child fail removes the half push,
    /// and one that is killed does not. If it is still there at the next survey, SIGKILL to all.
    fn end(&self, seat: &Seat) {
        let Some(root) = self.root_of(seat) else { return };
        let family = process::family(root).unwrap_or_default();
        let (signal, spared) = if seat.is(DOOMED) {
            (Signal::SIGKILL, 0)
        } else {
            (Signal::SIGTERM, usize::from(family.len() > 1))
        };
        let ended = family.iter().skip(spared).filter(|&&pid| send(pid, signal)).count() > 0;
        let outcome = if ended { "was sent" } else { "is another account's, and could not be sent" };
        let message =
            format!("process {root} stalled for longer than stall.kill_after, and {outcome} {signal}");
        self.setup.log().fault(Topic::Stall, &message);
    }
}
