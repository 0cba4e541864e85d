//! Seeds: any heavy pack starts from an earlier one.
//!
//! Git lists what is `wanted`. The pack is a `join` of what a seed has of that, and of a remainder that git builds. This
//! file decides which seed to use, when to wait for one, and when one is worth `making`.

mod folder;
mod join;
mod known;
mod listing;
mod making;
mod remainder;
mod slots;
mod wanted;

use std::cmp::Reverse;

use anyhow::{Context, Result};

use self::folder::{BuildCost, Reach, Seed};
pub use self::folder::{ENDING, is_fresh, open_file};
use self::join::{DamagedSeed, Join};
use self::known::Known;
use self::listing::Listing;
use self::making::Draft;
use self::remainder::Remainder;
use self::slots::SLOTS;
pub use self::slots::{LEAST_SEEDED_CPU, Seeds};
use self::wanted::{Wanted, parse_ids, range};
use super::contents::note_paths_of_seeds;
use super::flight::{Flight, Lead, Leader, Role};
use super::job::Job;
use super::key::{Recipe, repository_prefix};
use super::part::Part;
use crate::git::loose::Loose;
use crate::git::pack_file::{Hash, Id};
use crate::history::CacheResult;
use crate::sys::folder::is_unlinked;
use crate::sys::process::children_cpu;

/// Once a seed's history has turned out not to be wanted, the next leaves out this many of the newest commits.
const FIRST_MARGIN: u32 = 32;
/// How often a builder waits for another's seed before it makes its own.
const MOST_WAITS: u32 = 2;

/// Waits for a flight that another process leads.
pub type AwaitFlight<'w> = &'w mut dyn FnMut(&mut Job, &Flight, &Leader);

/// One builder's use of the seeds.
pub struct Seeding<'a> {
    seeds: Seeds<'a>,
    recipe: &'a Recipe<'a>,
    hash: Hash,
    wanted: Wanted,
    /// All that is wanted. `None` for a whole history, which is too long to list, and so needs a seed whose every
    /// object is wanted.
    listing: Option<Listing>,
    /// The margin for a new seed of a history.
    margin: u32,
    used: Option<Used>,
}

/// What a pack was joined from.
struct Used {
    seed: Seed,
    remainder: Remainder,
    /// Whether the seed is due to be renewed.
    is_worn: bool,
}

impl<'a> Seeding<'a> {
    pub fn new(seeds: Seeds<'a>, recipe: &'a Recipe<'a>, job: &mut Job) -> Result<Self> {
        let (hash, wanted) = (recipe.request.shape.hash, Wanted::of(recipe)?);
        let mut seeding = Self { seeds, recipe, hash, wanted, listing: None, margin: 0, used: None };
        seeding.listing = seeding.list_with_a_seed(job)?;
        if seeding.listing.is_none() {
            seeding.wanted.find_named_files(job)?;
            if !seeding.wanted.is_a_history() {
                seeding.listing = Some(seeding.wanted.list(job, &seeding.wanted.wants, &[])?);
            }
        }
        if let Some(listing) = &mut seeding.listing {
            seeding.wanted.add_tags(job, listing, |_| false)?;
        }
        Ok(seeding)
    }

    fn repository(&self) -> String {
        repository_prefix(&self.recipe.folder)
    }

    /// If a seed knows what most of the wants lead to, git lists only the others.
    fn list_with_a_seed(&self, job: &mut Job) -> Result<Option<Listing>> {
        let resolve = |seed: Seed| {
            let (known, index) = (Known::of(&seed)?, seed.index(self.hash)?);
            let mut others = self.wanted.wants.clone();
            let is_reached = known.resolve(&index, &self.wanted, &self.repository(), &mut others)?;
            (others.len() * 2 <= self.wanted.wants.len()).then_some((index, is_reached, others))
        };
        let Some((index, is_reached, others)) = self.seeds.all().into_iter().find_map(resolve) else {
            return Ok(None);
        };
        let is_a_new_file = |&id: &Id| Loose::open(id).is_some_and(|object| object.kind == "blob");
        let (files, others): (Vec<Id>, Vec<Id>) = others.into_iter().partition(is_a_new_file);
        let mut listing = self.wanted.list(job, &others, &[])?;
        listing.merge(Listing { objects: files.into_iter().map(Into::into).collect(), ..Listing::default() });
        listing
            .objects
            .retain(|object| index.position(&object.id).is_none_or(|position| !is_reached[position]));
        let reached = (0..index.count()).filter(|&position| is_reached[position]);
        listing.objects.extend(reached.map(|position| index.id(position).into()));
        Ok(Some(listing))
    }

    /// Writes the pack into the empty `part`, and says whether an earlier seed has helped. `None` if git must build it
    /// from scratch after all.
    pub fn build(
        &mut self,
        job: &mut Job,
        part: &mut Part,
        wait: AwaitFlight,
    ) -> Result<Option<CacheResult>> {
        let mut waits = 0;
        loop {
            let seen = self.seeds.all();
            let newest = seen.first().map(|seed| seed.manifest.checksums.clone());
            let mut parent = None;
            if let Some(mut join) = self.plan(job, seen)? {
                if self.write(job, part, &mut join)? {
                    self.note_use(job, join);
                    return Ok(Some(CacheResult::Seeded));
                }
                parent = Some(join.seed);
            }
            let (name, _lead) = match self.take_slot(job, waits < MOST_WAITS)? {
                Vacancy::Ours(name, lead) => (name, lead),
                Vacancy::Awaited(flight, leader) => {
                    wait(job, &flight, &leader);
                    waits += 1;
                    continue;
                }
                Vacancy::NoneFree => return Ok(None),
            };
            let is_another_newest = self
                .seeds
                .all()
                .first()
                .is_some_and(|seed| Some(&seed.manifest.checksums) != newest.as_ref());
            if is_another_newest && waits < MOST_WAITS {
                waits += 1;
                continue;
            }
            if !self.is_worth_a_seed(parent.is_some()) || !self.make(job, part, &name, parent.as_ref())? {
                return Ok(None);
            }
            let own = Seed::open(&self.seeds.store.folder, name.clone());
            let Some(mut join) = self.plan(job, own.into_iter().collect())? else { return Ok(None) };
            let BuildCost { to_make, from_scratch } = join.seed.manifest.cost;
            let result = if to_make * 2 <= from_scratch { CacheResult::Seeded } else { CacheResult::Miss };
            let is_written = self.write(job, part, &mut join)?;
            self.used = Some(Used { seed: join.seed, remainder: join.remainder, is_worn: false });
            return Ok(is_written.then_some(result));
        }
    }

    fn is_worth_a_seed(&self, has_parent: bool) -> bool {
        !self.seeds.store.is_too_large(self.seeds.key) && (has_parent || !self.seeds.is_of_a_small_kind())
    }

    fn plan(&mut self, job: &mut Job, seeds: Vec<Seed>) -> Result<Option<Join>> {
        match &self.listing {
            Some(listing) => Ok(self.plan_with_the_nearest(listing, seeds)),
            None => self.plan_with_the_largest(job, seeds),
        }
    }

    /// The seed must have at least half of what is wanted.
    fn plan_with_the_nearest(&self, listing: &Listing, seeds: Vec<Seed>) -> Option<Join> {
        let compared = seeds.into_iter().filter_map(|seed| {
            let index = seed.index(self.hash)?;
            let positions: Vec<Option<usize>> =
                listing.objects.iter().map(|object| index.position(&object.id)).collect();
            let lacking = positions.iter().filter(|position| position.is_none()).count();
            Some((lacking, seed, index, positions))
        });
        let (lacking, seed, index, positions) = compared.min_by_key(|&(lacking, ..)| lacking)?;
        if lacking * 2 > listing.objects.len() {
            return None;
        }
        Join::with_some_of(seed, &index, self.hash, listing, &positions)
    }

    /// All of the seed must be wanted, or deleted, hidden or another fork's objects would be sent.
    fn plan_with_the_largest(&mut self, job: &mut Job, mut seeds: Vec<Seed>) -> Result<Option<Join>> {
        seeds.sort_by_key(|seed| Reverse(seed.manifest.objects));
        for seed in seeds {
            let Some(reach) = &seed.manifest.history else { continue };
            let Ok(tips) = parse_ids(&reach.tips) else { continue };
            let is_ours = reach.maker == self.repository();
            if !self.wanted.reaches(job, &tips) || !is_ours && !Wanted::has_all_of(job, &tips) {
                self.margin =
                    self.margin.max(FIRST_MARGIN).max(reach.margin.saturating_mul(4).min(u32::MAX / 4));
                continue;
            }
            let Some(index) = seed.index(self.hash) else { continue };
            self.margin = reach.margin;
            let rest = self.wanted.beyond(job, &tips, |id| index.has(id))?;
            return Ok(Join::with_all_of(seed, self.hash, &rest));
        }
        Ok(None)
    }

    /// If it returns false, `part` is empty again.
    fn write(&self, job: &mut Job, part: &mut Part, join: &mut Join) -> Result<bool> {
        let is_written = match join.write(job, part) {
            Err(error) if error.is::<DamagedSeed>() => {
                join.seed.discard();
                false
            }
            written => written?,
        };
        if !is_written {
            part.clear()?;
        }
        Ok(is_written)
    }

    fn note_use(&mut self, job: &mut Job, Join { seed, remainder, .. }: Join) {
        seed.note_use();
        job.admission.count_cache(|_, seeds| seeds.used += 1);
        let left_out = seed.manifest.history.as_ref().map_or(0, |reach| reach.left_out);
        let is_worn = seed.count_missed(remainder.avoidable_cpu(left_out)).unwrap_or(false);
        self.used = Some(Used { seed, remainder, is_worn });
    }

    /// Keeps the remainder, and makes a new seed if the one that was used is worn. The request's own client has been
    /// served by now.
    pub fn finish(mut self, job: &mut Job, part: &Part) -> Result<()> {
        let Some(Used { seed, remainder, is_worn }) = self.used.take() else { return Ok(()) };
        // Once `cache clear` has removed the pack, nothing of it may stay behind.
        if !is_unlinked(&part.file) {
            remainder.keep(self.seeds.store, &seed)?;
        }
        if is_worn { self.renew(job, part, &seed) } else { Ok(()) }
    }

    fn renew(&self, job: &mut Job, part: &Part, worn: &Seed) -> Result<()> {
        if self.seeds.store.is_too_large(self.seeds.key) {
            return Ok(());
        }
        if let Some(reach) = &worn.manifest.history
            && self.wanted.tips(job, self.margin)? == parse_ids(&reach.tips)?
        {
            return Ok(());
        }
        if let Vacancy::Ours(name, _lead) = self.take_slot(job, true)? {
            self.make(job, part, &name, Some(worn))?;
        }
        Ok(())
    }

    /// A few objects by which another builder can tell whether our seed would be of use.
    fn landmarks(&self) -> Vec<String> {
        let Some(listing) = &self.listing else { return vec![self.wanted.main_want().to_string()] };
        let step = listing.objects.len().div_ceil(8).max(1);
        listing.objects.iter().rev().step_by(step).map(|object| object.id.to_string()).collect()
    }

    fn would_use(&self, job: &mut Job, landmarks: &[Id]) -> bool {
        let Some(listing) = &self.listing else {
            return landmarks.first().is_some_and(|&commit| self.wanted.shares_history_with(job, commit));
        };
        listing.objects.iter().filter(|object| landmarks.contains(&object.id)).count() * 2 >= landmarks.len()
    }

    /// Takes an empty slot, or else the longest unused.
    fn take_slot(&self, job: &mut Job, may_wait: bool) -> Result<Vacancy<'a>> {
        let cache = &self.seeds.store.folder;
        let mut names: Vec<String> = (0..SLOTS).map(|slot| self.seeds.name(slot)).collect();
        names.sort_by_cached_key(|name| folder::last_used(&cache.path().join(name)));
        for name in names {
            match Flight::elect(cache, &name, &self.landmarks().join(" "))? {
                Role::Leader(lead) => return Ok(Vacancy::Ours(name, lead)),
                Role::Follower(flight) => {
                    let Some(leader) = flight.leader() else { continue };
                    let landmarks: Vec<Id> = leader.subject.split(' ').filter_map(Id::parse).collect();
                    if may_wait && self.would_use(job, &landmarks) {
                        return Ok(Vacancy::Awaited(flight, leader));
                    }
                }
            }
        }
        Ok(Vacancy::NoneFree)
    }

    /// Returns false if the new seed has proved not to be worth keeping.
    fn make(&self, job: &mut Job, part: &Part, name: &str, parent: Option<&Seed>) -> Result<bool> {
        let Seeds { store, key, .. } = self.seeds;
        let cpu_before = children_cpu();
        let filled = self.fill(job, parent);
        if filled.is_err() && !job.is_given_up() {
            store.note_too_large(key);
        }
        let (draft, reach) = filled.context("cannot make a seed")?;
        let cpu = children_cpu() - cpu_before;
        if parent.is_none() {
            self.seeds.note_cost(cpu);
        }
        let to_make = cpu.as_millis() as u64;
        let cost = BuildCost {
            to_make,
            from_scratch: parent.map_or(to_make, |parent| parent.manifest.cost.from_scratch),
        };
        if parent.is_none() && self.seeds.is_of_a_small_kind() {
            return Ok(false);
        }
        // Once `cache clear` has removed the pack, nothing of it may stay behind in a seed.
        if is_unlinked(&part.file) {
            return Ok(false);
        }
        draft.publish(name, self.hash, cost, reach)?;
        job.admission.count_cache(|_, seeds| seeds.made += 1);
        Ok(true)
    }

    fn fill(&self, job: &mut Job, parent: Option<&Seed>) -> Result<(Draft<'a>, Option<Reach>)> {
        let mut draft = Draft::begin(self.seeds.store, self.seeds.key)?;
        // Until there was a draft, a sweep could take these notes for unused, and `cache clear` needs them.
        note_paths_of_seeds(self.seeds.store, &self.recipe.folder)?;
        if let Some(listing) = &self.listing {
            let parent = parent.filter(|parent| parent.is_intact());
            let mut listing = listing.clone();
            if let Some(known) = Known::learn(job, &self.wanted, self.repository(), &mut listing)? {
                draft.add_file(known::FILE, &postcard::to_stdvec(&known)?)?;
            }
            draft.fill(job, &[], &listing.as_input(), parent)?;
            draft.add_multi_pack_index(job)?;
            return Ok((draft, None));
        }
        let tips = self.wanted.tips(job, self.margin)?;
        let filter = self.wanted.filter.as_deref();
        // Only since git 2.43 can a filtered pack be written to a file.
        if filter.is_none() || self.recipe.git.version().1 >= Some((2, 43)) {
            let options: Vec<&str> = ["--revs", "--use-bitmap-index"].into_iter().chain(filter).collect();
            draft.fill(job, &options, &range(&tips, &[]), None)?;
        } else {
            let listing = self.wanted.list(job, &tips, &[])?;
            draft.fill(job, &[], &listing.as_input(), None)?;
        }
        let left_out = self.wanted.list(job, &self.wanted.wants, &tips)?.objects.len() as u64;
        let (tips, maker) = (tips.iter().map(Id::to_string).collect(), self.repository());
        Ok((draft, Some(Reach { tips, margin: self.margin, left_out, maker })))
    }
}

enum Vacancy<'a> {
    /// The right to fill the slot of this name, while others wait for it.
    Ours(String, Lead<'a>),
    /// Another process is making a seed that would be of use.
    Awaited(Flight<'a>, Leader),
    NoneFree,
}
