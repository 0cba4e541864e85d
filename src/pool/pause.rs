//! Holding new work back, and letting it go.

use std::time::Duration;

use anyhow::Result;
use bytemuck::Zeroable;

use super::Pools;
use super::layout::Pause;

impl Pools {
    /// Without a `length`, the pause lasts until [`Pools::resume`].
    pub fn pause(&mut self, length: Option<Duration>) -> Result<()> {
        let boot = self.setup.host().read().boot;
        self.administer(|table| {
            // Or else the first sample after a reboot would end the pause.
            table.note_boot(boot);
            let micros = length.map_or(0, |length| length.as_micros().clamp(1, u64::MAX.into()) as u64);
            table.header.pause = Pause { since: table.now, micros };
            Ok(())
        })
    }

    /// Returns whether there was a pause.
    pub fn resume(&mut self) -> Result<bool> {
        self.administer(|table| {
            Ok(std::mem::replace(&mut table.header.pause, Pause::zeroed()).remaining(table.now).is_some())
        })
    }

    /// Whether all work that was admitted has ended; `None` if the pause has ended instead.
    pub fn is_drained(&mut self) -> Result<Option<bool>> {
        self.administer(|table| {
            table.check_holders(|_| true)?;
            let drained = !table.tickets.any_held()? && table.seats.counted().next().is_none();
            Ok(table.header.pause.remaining(table.now).map(|_| drained))
        })
    }
}
