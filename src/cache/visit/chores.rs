//! What is left to do once a client has its pack.

use super::{Sweep, Visit, micros};
use crate::cache::accounts::Evicts;
use crate::cache::job::Job;
use crate::sys::process::family_cpu;

impl Visit<'_> {
    /// Whether there is anything for [`Visit::make_a_seed`] or [`Visit::sweep`] to do. No client should wait for those.
    pub fn has_chores(&mut self) -> bool {
        if self.sweep.is_none() && self.store.bounds().take_turn_to_sweep() {
            self.sweep = Some(Sweep::Plain);
        }
        self.has_a_seed_to_make() || self.sweep.is_some()
    }

    pub fn has_a_seed_to_make(&self) -> bool {
        self.sent.is_some()
    }

    /// For a process that has left its chores to a copy of itself.
    pub fn leave_chores(&mut self) {
        self.sweep = None;
        if let Some((sent, _)) = self.sent.take() {
            sent.lead.hand_over();
        }
    }

    /// Makes a seed of the pack that git has just built, and returns whether it did. With no `job`, it gives that up.
    pub fn make_a_seed(&mut self, job: Option<&mut Job>) -> bool {
        let (Some(seeds), Some((mut sent, stake))) = (self.seeds.clone(), self.sent.take()) else {
            return false;
        };
        let before = family_cpu();
        let made = job.map_or(Ok(false), |job| seeds.make_of(job, &self.recipe, &mut sent));
        let is_made = matches!(made, Ok(true));
        self.book_with(-micros(family_cpu() - before), |accounts| {
            accounts.return_stake(stake);
            if is_made {
                accounts.note_new_seed();
            }
        });
        if let Err(error) = made {
            self.note_fault(error.context("cannot make a seed"));
        }
        is_made
    }

    pub fn sweep(&self) {
        let _ = match self.sweep {
            None => Ok(()),
            Some(Sweep::Plain) => self.store.sweep(),
            Some(Sweep::ForRoom(bytes)) => self.store.bounds().sweep(bytes, Evicts::UntriedSeeds),
        };
    }
}
