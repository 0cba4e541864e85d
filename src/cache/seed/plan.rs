//! Which seed a request can start from, and what is then left for git.

use std::cmp::Reverse;
use std::collections::HashSet;

use anyhow::Result;

use super::folder::{Reach, Seed};
use super::join::Join;
use super::known::Known;
use super::listing::Listing;
use super::wanted::{Peeled, Wanted};
use crate::cache::job::Job;
use crate::cache::key::Recipe;
use crate::git::loose;
use crate::git::pack_file::Id;

pub struct Planner<'a> {
    recipe: &'a Recipe<'a>,
    wanted: &'a Wanted,
    /// All that is wanted. `None` for a whole history, which is too long to list, and so needs a seed whose every
    /// object is wanted.
    pub listing: Option<Listing>,
    /// The files that a request for a history names under a filter, as a tag can do.
    named_files: Vec<Id>,
}

impl<'a> Planner<'a> {
    /// `None` if there are no `seeds`, or if only git can say what it would send.
    pub fn new(
        job: &mut Job,
        recipe: &'a Recipe<'a>,
        wanted: &'a Wanted,
        seeds: &[Seed],
    ) -> Result<Option<Self>> {
        if seeds.is_empty() {
            return Ok(None);
        }
        let (mut listing, others) = Self::known_part(recipe, wanted, seeds).unwrap_or_default();
        let others = if listing.objects.is_empty() { &wanted.wants } else { &others };
        let peeled = if wanted.filter.is_some() { Peeled::of(job, others)? } else { Peeled::default() };
        if wanted.is_in_doubt(&peeled) {
            return Ok(None);
        }
        let mut planner = Self { recipe, wanted, listing: None, named_files: peeled.files() };
        if wanted.shallows.is_some()
            || !listing.objects.is_empty()
            || planner.named_files.len() == others.len()
        {
            listing.merge(wanted.list(job, others, &[])?);
            wanted.add_tags(job, &mut listing, |_| false)?;
            planner.listing = Some(listing);
        }
        Ok(Some(planner))
    }

    /// If a seed knows what most of the wants lead to: those objects, and the other wants, which git must list.
    fn known_part(recipe: &Recipe, wanted: &Wanted, seeds: &[Seed]) -> Option<(Listing, Vec<Id>)> {
        let resolve = |seed: &Seed| {
            let (known, index) = (Known::of(seed)?, seed.index(recipe.hash())?);
            let mut others = wanted.wants.clone();
            let is_reached = known.resolve(&index, wanted, &recipe.prefix(), &mut others)?;
            (others.len() * 2 <= wanted.wants.len()).then_some((index, is_reached, others))
        };
        let (index, is_reached, others) = seeds.iter().find_map(resolve)?;
        let is_a_new_file = |&id: &Id| loose::kind(id).is_some_and(|kind| kind == "blob");
        let (files, others): (Vec<Id>, Vec<Id>) = others.into_iter().partition(is_a_new_file);
        let reached =
            (0..index.count()).filter(|&position| is_reached[position]).map(|position| index.id(position));
        let mut listing = Listing::of(reached);
        listing.merge(Listing::of(files));
        Some((listing, others))
    }

    pub fn plan(&self, job: &mut Job, seeds: Vec<Seed>) -> Result<Option<Join>> {
        match &self.listing {
            Some(listing) => Ok(self.with_the_nearest(listing, seeds)),
            None => self.with_the_largest(job, seeds),
        }
    }

    /// The seed must have at least half of what is wanted.
    fn with_the_nearest(&self, listing: &Listing, seeds: Vec<Seed>) -> Option<Join> {
        let hash = self.recipe.hash();
        let compared = seeds.into_iter().filter(|seed| seed.manifest.history.is_none()).filter_map(|seed| {
            let index = seed.index(hash)?;
            let positions: Vec<Option<usize>> =
                listing.objects.iter().map(|object| index.position(&object.id)).collect();
            let lacking = positions.iter().filter(|position| position.is_none()).count();
            Some((lacking, seed, index, positions))
        });
        let (lacking, seed, index, positions) = compared.min_by_key(|&(lacking, ..)| lacking)?;
        if lacking * 2 > listing.objects.len() {
            return None;
        }
        Join::with_some_of(seed, &index, hash, listing, &positions)
    }

    fn with_the_largest(&self, job: &mut Job, mut seeds: Vec<Seed>) -> Result<Option<Join>> {
        let hash = self.recipe.hash();
        seeds.sort_by_key(|seed| Reverse(seed.manifest.objects));
        for seed in seeds {
            let Some(reach) = &seed.manifest.history else { continue };
            if !reach.packs.holds() {
                seed.discard();
            } else if self.wants_all_of(job, reach)?
                && let Some(ids) = seed.ids(hash)
            {
                let rest = self.wanted.beyond(job, &reach.commits, &self.named_files, |id| ids.has(id))?;
                let has_half = rest.objects.len() as u64 <= seed.manifest.objects;
                return Ok(has_half.then(|| Join::with_all_of(seed, hash, rest)).flatten());
            }
        }
        Ok(None)
    }

    /// Otherwise deleted, hidden or another fork's objects would be sent.
    fn wants_all_of(&self, job: &mut Job, reach: &Reach) -> Result<bool> {
        let wants: HashSet<&Id> = self.wanted.wants.iter().collect();
        let others =
            |ids: &[Id]| -> Vec<Id> { ids.iter().filter(|id| !wants.contains(id)).copied().collect() };
        Ok(others(&reach.named_files).is_empty()
            && self.wanted.follows(job, &others(&reach.tags))?
            && self.wanted.reaches(job, &others(&reach.commits))
            && (reach.maker == self.recipe.prefix() || Wanted::has_all_of(job, &reach.commits)))
    }
}
