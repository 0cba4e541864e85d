//! Seeds: any heavy pack starts from an earlier one.
//!
//! Git lists what is `wanted`. The pack is a `join` of what a seed has of that, and of a remainder that git builds. A
//! `plan` picks the seed. The first seed is a pack that git has just sent, and `making` has that and its successors.

mod draft;
pub mod folder;
mod join;
mod known;
mod listing;
mod making;
mod plan;
mod slots;
mod wanted;

use std::time::Duration;

use anyhow::Result;

use self::join::{DamagedSeed, Join};
pub use self::making::Sent;
use self::plan::Planner;
pub use self::slots::Seeds;
use self::wanted::Wanted;
use super::flight::{Flight, Lead, Leader, Role};
use super::job::Job;
use super::key::Recipe;
use super::part::Part;
use crate::git::pack_file::Id;
use crate::sys::process::family_cpu;

/// What the accounts allow, and whether the request has yet to wait for a seed.
#[derive(Clone, Copy)]
pub struct Terms {
    pub may_join: bool,
    pub may_bet: bool,
    pub may_wait: bool,
}

pub enum Attempt<'a> {
    /// The part has the whole pack, for which plain git would need this much.
    Joined {
        price: Duration,
    },
    Wait(Flight<'a>, Leader),
    /// With the lead, git's pack is to become a seed.
    LeftToGit(Option<Lead<'a>>),
}

fn is_near(job: &mut Job, wanted: &Wanted, leader: &Leader) -> bool {
    Id::parse(&leader.subject).is_some_and(|want| wanted.is_near(job, want))
}

impl<'a> Seeds<'a> {
    /// The making of the first seed, if that is under way and would be of use.
    pub fn first_in_the_making(&self, job: &mut Job, recipe: &Recipe) -> Option<(Flight<'a>, Leader)> {
        if !self.are_being_made() || self.exist() {
            return None;
        }
        let (flight, wanted) =
            (Flight::join(&self.store.folder, &self.key.name).ok()?, Wanted::of(recipe.order).ok()?);
        let leader = flight.leader().filter(|leader| is_near(job, &wanted, leader))?;
        Some((flight, leader))
    }

    /// Tries to write the pack into the empty `part`. Nothing is sent, so git can still build it whatever goes wrong.
    pub fn attempt(
        &self,
        job: &mut Job,
        recipe: &Recipe,
        part: &mut Part,
        terms: Terms,
    ) -> Result<Attempt<'a>> {
        let wanted = Wanted::of(recipe.order)?;
        let seeds = if terms.may_join { self.all() } else { Vec::new() };
        if !seeds.is_empty() {
            self.store.note_paths_of_seeds(&recipe.folder)?;
        }
        let began = family_cpu();
        let planner = Planner::new(job, recipe, &wanted, &seeds)?;
        let join = planner.as_ref().map_or(Ok(None), |planner| planner.plan(job, seeds))?;
        let is_worn = terms.may_bet && join.as_ref().is_some_and(|join| join.seed.is_worn());
        let elect = || Flight::elect(&self.store.folder, &self.key.name, &wanted.main_want().to_string());
        // A worn seed serves on while another process makes the next.
        let role = is_worn.then(elect).transpose()?;
        if let Some(join) = &join
            && !matches!(role, Some(Role::Leader(_)))
            && let Some(price) = write(job, part, join)?
        {
            join.seed.note_join(family_cpu() - began, price);
            return Ok(Attempt::Joined { price });
        }
        let lead = match role.map_or_else(elect, Ok)? {
            Role::Leader(lead) => lead,
            Role::Follower(flight) => {
                let leader = flight.leader().filter(|leader| terms.may_wait && is_near(job, &wanted, leader));
                return Ok(leader.map_or(Attempt::LeftToGit(None), |leader| Attempt::Wait(flight, leader)));
            }
        };
        if let Some((planner, Join { seed: parent, .. })) = planner.zip(join)
            && let Some(listing) = &planner.listing
            && let Some(seed) = self.renew(job, recipe, listing, &parent, part)?
            && let Some(join) = planner.plan(job, vec![seed])?
            && let Some(price) = write(job, part, &join)?
        {
            return Ok(Attempt::Joined { price });
        }
        Ok(Attempt::LeftToGit(terms.may_bet.then_some(lead)))
    }
}

/// Returns plain git's price for the pack. If there is none, `part` is empty again.
fn write(job: &mut Job, part: &mut Part, join: &Join) -> Result<Option<Duration>> {
    let bytes = match join.write(job, part) {
        Err(error) if error.is::<DamagedSeed>() => {
            join.seed.discard();
            None
        }
        written => written?,
    };
    if bytes.is_none() {
        part.clear()?;
    }
    Ok(bytes.map(|bytes| join.seed.manifest.price_of(bytes)))
}
