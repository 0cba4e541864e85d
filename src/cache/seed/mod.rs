//! Seeds: any heavy pack starts from an earlier one.
//!
//! Git lists what is `wanted`. The pack is a `join` of what a seed has of that, and of a remainder that git builds. This
//! file decides which seed to use, when to wait for one, and when one is worth `making`.

mod folder;
mod join;
mod making;
mod wanted;

use std::cmp::Reverse;
use std::time::Duration;

use anyhow::{Context, Result};

use self::folder::{BuildCost, Reach, Seed};
pub use self::folder::{ENDING, is_fresh, open_file};
use self::join::{DamagedSeed, Join};
use self::making::Draft;
use self::wanted::{Listing, Wanted, lines};
use super::contents::note_paths_of_seeds;
use super::flight::{Flight, Lead, Role};
use super::key::{Key, Recipe, repository_prefix};
use super::part::Part;
use super::runner::Runner;
use super::store::Store;
use super::tally::{Counter, Tally};
use crate::git::pack_file::{Hash, Index};
use crate::git::repository;
use crate::history::CacheResult;
use crate::policy::level::SMALL_CPU;
use crate::sys::folder::is_unlinked;
use crate::sys::process::children_cpu;

/// Branches that differ much each need a seed of their own.
const SLOTS: usize = 4;
/// Once a seed's history has turned out not to be wanted, the next leaves out this many of the newest commits.
const FIRST_MARGIN: u32 = 32;
/// After this many requests in a row that no seed has helped, only some try: in the end, one in `TRIED_EVERY`.
const MOST_MISSES: u32 = 4;
const TRIED_EVERY: u32 = 32;
/// How often a builder waits for another's seed before it makes its own.
const MOST_WAITS: u32 = 2;

/// The seeds of one object store and kind of request.
#[derive(Clone, Copy)]
pub struct Seeds<'a> {
    pub store: &'a Store<'a>,
    pub tally: &'a Tally,
    pub key: &'a Key,
    pub max_age: Duration,
}

impl Seeds<'_> {
    fn name(&self, slot: usize) -> String {
        self.key.file(&format!("{slot}.{ENDING}"))
    }

    /// The seeds that may be used, the newest first.
    fn all(&self) -> Vec<Seed> {
        let open = |slot| Seed::open(&self.store.folder, self.name(slot));
        let mut seeds: Vec<Seed> = (0..SLOTS).filter_map(open).collect();
        if seeds.is_empty() {
            return seeds;
        }
        let stored_as = repository::largest_pack();
        seeds
            .retain(|seed| is_fresh(&seed.path, self.store.settings) && seed.manifest.stored_as == stored_as);
        seeds.sort_by_cached_key(|seed| Reverse(folder::made_at(&seed.path)));
        seeds
    }

    pub fn exist(&self) -> bool {
        (0..SLOTS).any(|slot| is_fresh(&self.store.folder.path().join(self.name(slot)), self.store.settings))
    }

    /// Counts a request, and returns whether it should look for a seed or make one.
    pub fn are_of_use(&self) -> bool {
        let times = self.tally.count(Counter::RequestsOfKind(self.key), self.max_age);
        // While seeds do not help, they are tried ever more seldom.
        let misses = self.tally.get(Counter::Unseeded(self.key), self.max_age);
        if misses > MOST_MISSES && !misses.is_power_of_two() && !misses.is_multiple_of(TRIED_EVERY) {
            self.note_help(false);
            return false;
        }
        if self.exist() {
            return true;
        }
        !self.is_of_a_small_kind()
            && !self.store.is_too_large(self.key)
            && self.tally.is_likely_to_pay(times, Counter::UnpaidSeeds)
    }

    pub fn note_help(&self, has_helped: bool) {
        if has_helped {
            self.tally.set(Counter::Unseeded(self.key), 0);
        } else {
            self.tally.count(Counter::Unseeded(self.key), self.max_age);
        }
    }

    fn is_of_a_small_kind(&self) -> bool {
        self.tally.get(Counter::Small(self.key), self.max_age) > 0
    }

    /// Notes what it has cost git to build a pack of this kind from scratch.
    pub fn note_cost(&self, cpu: Duration) {
        self.tally.set(Counter::Small(self.key), (cpu < SMALL_CPU).into());
    }
}

/// Waits for a flight that the process with this id leads.
pub type AwaitFlight<'w> = &'w mut dyn FnMut(&mut Runner, &Flight, u32);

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
    /// The seed that the pack came from, if that seed is due to be renewed.
    worn: Option<Seed>,
}

impl<'a> Seeding<'a> {
    pub fn new(seeds: Seeds<'a>, recipe: &'a Recipe<'a>, runner: &mut Runner) -> Result<Self> {
        let wanted = Wanted::of(recipe)?;
        let listing = if wanted.is_history(runner)? { None } else { Some(wanted.everything(runner)?) };
        Ok(Self { seeds, recipe, hash: recipe.request.shape.hash, wanted, listing, margin: 0, worn: None })
    }

    /// Writes the pack into the empty `part`, and says whether an earlier seed has helped. `None` if git must build it
    /// from scratch after all.
    pub fn build(
        &mut self,
        runner: &mut Runner,
        part: &mut Part,
        wait: AwaitFlight,
    ) -> Result<Option<CacheResult>> {
        let mut waits = 0;
        loop {
            let seen = self.seeds.all();
            let newest = seen.first().map(|seed| seed.manifest.checksums.clone());
            let mut parent = None;
            if let Some(join) = self.plan(runner, seen)? {
                let cpu_before = children_cpu();
                if self.write(runner, part, &join)? {
                    self.note_use(runner, join, children_cpu() - cpu_before);
                    return Ok(Some(CacheResult::Seeded));
                }
                parent = Some(join.seed);
            }
            let (name, _lead) = match self.take_slot(runner, waits < MOST_WAITS)? {
                Vacancy::Ours(name, lead) => (name, lead),
                Vacancy::Awaited(flight, leader) => {
                    wait(runner, &flight, leader);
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
            if !self.is_worth_a_seed(parent.is_some()) || !self.make(runner, part, &name, parent.as_ref())? {
                return Ok(None);
            }
            let own = Seed::open(&self.seeds.store.folder, name.clone());
            let Some(join) = self.plan(runner, own.into_iter().collect())? else { return Ok(None) };
            let BuildCost { to_make, from_scratch } = join.seed.manifest.cost;
            let result = if to_make * 2 <= from_scratch { CacheResult::Seeded } else { CacheResult::Miss };
            return Ok(self.write(runner, part, &join)?.then_some(result));
        }
    }

    fn is_worth_a_seed(&self, has_parent: bool) -> bool {
        !self.seeds.store.is_too_large(self.seeds.key) && (has_parent || !self.seeds.is_of_a_small_kind())
    }

    fn index(&self, seed: &Seed) -> Option<Index> {
        let cache = &self.seeds.store.folder;
        let index = seed.index(cache, self.hash);
        if index.is_err() {
            seed.discard(cache);
        }
        index.ok()
    }

    fn plan(&mut self, runner: &mut Runner, seeds: Vec<Seed>) -> Result<Option<Join>> {
        match &self.listing {
            Some(listing) => Ok(self.plan_with_the_nearest(listing, seeds)),
            None => self.plan_with_the_largest(runner, seeds),
        }
    }

    /// The seed must have at least half of what is wanted.
    fn plan_with_the_nearest(&self, listing: &Listing, seeds: Vec<Seed>) -> Option<Join> {
        let cache = &self.seeds.store.folder;
        let compared = seeds.into_iter().filter_map(|seed| {
            let index = self.index(&seed)?;
            let lacking = listing.objects.iter().filter(|object| !index.has(&object.id)).count();
            Some((lacking, seed, index))
        });
        let (lacking, seed, index) = compared.min_by_key(|&(lacking, ..)| lacking)?;
        if lacking * 2 > listing.objects.len() {
            return None;
        }
        let name = seed.name.clone();
        let join = Join::with_some_of(cache, seed, &index, self.hash, listing);
        if join.is_err() {
            cache.remove_tree(&name);
        }
        join.ok()
    }

    /// All of the seed must be wanted, or deleted, hidden or another fork's objects would be sent.
    fn plan_with_the_largest(&mut self, runner: &mut Runner, mut seeds: Vec<Seed>) -> Result<Option<Join>> {
        seeds.sort_by_key(|seed| Reverse(seed.manifest.objects));
        for seed in seeds {
            let Some(reach) = &seed.manifest.history else { continue };
            let is_ours = reach.maker == repository_prefix(&self.recipe.folder);
            if !self.wanted.reaches(runner, &reach.tips)
                || !is_ours && !Wanted::has_all_of(runner, &reach.tips)
            {
                self.margin =
                    self.margin.max(FIRST_MARGIN).max(reach.margin.saturating_mul(4).min(u32::MAX / 4));
                continue;
            }
            let Some(index) = self.index(&seed) else { continue };
            self.margin = reach.margin;
            let remainder = self.wanted.beyond(runner, &reach.tips, |id| index.has(id))?;
            return Ok(Join::with_all_of(&self.seeds.store.folder, seed, self.hash, remainder).ok());
        }
        Ok(None)
    }

    /// If it returns false, `part` is empty again.
    fn write(&self, runner: &mut Runner, part: &mut Part, join: &Join) -> Result<bool> {
        let is_written = match join.write(runner, part) {
            Err(error) if error.is::<DamagedSeed>() => {
                join.seed.discard(&self.seeds.store.folder);
                false
            }
            written => written?,
        };
        if !is_written {
            part.clear()?;
        }
        Ok(is_written)
    }

    /// `cpu` is what git has spent on the remainder.
    fn note_use(&mut self, runner: &mut Runner, Join { seed, remainder, .. }: Join, cpu: Duration) {
        seed.note_use();
        runner.admission.count_cache(|_, seeds| seeds.used += 1);
        let left_out = seed.manifest.history.as_ref().map_or(0, |reach| reach.left_out);
        let objects = remainder.objects.len() as u64;
        // A new seed would leave as much out.
        let share = objects.saturating_sub(left_out) as f64 / objects.max(1) as f64;
        if seed.count_missed(cpu.mul_f64(share)).unwrap_or(false) {
            self.worn = Some(seed);
        }
    }

    /// Makes a new seed for this request, if the one that it has used is worn. The request's own client has been served
    /// by now.
    pub fn renew(&self, runner: &mut Runner, part: &Part) -> Result<()> {
        let Some(worn) = &self.worn else { return Ok(()) };
        if self.seeds.store.is_too_large(self.seeds.key) {
            return Ok(());
        }
        if let Some(reach) = &worn.manifest.history
            && self.wanted.tips(runner, self.margin)? == reach.tips
        {
            return Ok(());
        }
        if let Vacancy::Ours(name, _lead) = self.take_slot(runner, true)? {
            self.make(runner, part, &name, Some(worn))?;
        }
        Ok(())
    }

    /// A few objects by which another builder can tell whether our seed would be of use.
    fn landmarks(&self) -> Vec<String> {
        let Some(listing) = &self.listing else { return vec![self.wanted.main_want().into()] };
        let step = listing.objects.len().div_ceil(8).max(1);
        listing.objects.iter().rev().step_by(step).map(|object| hex::encode(&object.id)).collect()
    }

    fn would_use(&self, runner: &mut Runner, landmarks: &[&str]) -> bool {
        let Some(listing) = &self.listing else {
            return landmarks.first().is_some_and(|commit| self.wanted.shares_history_with(runner, commit));
        };
        let ids: Vec<Vec<u8>> = landmarks.iter().filter_map(|id| hex::decode(id).ok()).collect();
        listing.objects.iter().filter(|object| ids.contains(&object.id)).count() * 2 >= ids.len()
    }

    /// Takes an empty slot, or else the longest unused.
    fn take_slot(&self, runner: &mut Runner, may_wait: bool) -> Result<Vacancy<'a>> {
        let cache = &self.seeds.store.folder;
        let mut names: Vec<String> = (0..SLOTS).map(|slot| self.seeds.name(slot)).collect();
        names.sort_by_cached_key(|name| folder::last_used(&cache.path().join(name)));
        for name in names {
            match Flight::elect(cache, &name, &self.landmarks().join(" "))? {
                Role::Leader(lead) => return Ok(Vacancy::Ours(name, lead)),
                Role::Follower(flight) => {
                    let Some(leader) = flight.leader() else { continue };
                    let landmarks: Vec<&str> = leader.subject.split(' ').collect();
                    if may_wait && self.would_use(runner, &landmarks) {
                        return Ok(Vacancy::Awaited(flight, leader.pid));
                    }
                }
            }
        }
        Ok(Vacancy::NoneFree)
    }

    /// Returns false if the new seed has proved not to be worth keeping.
    fn make(&self, runner: &mut Runner, part: &Part, name: &str, parent: Option<&Seed>) -> Result<bool> {
        let Seeds { store, key, .. } = self.seeds;
        let cpu_before = children_cpu();
        let filled = self.fill(runner, parent);
        if filled.is_err() && !runner.is_given_up() {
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
        runner.admission.count_cache(|_, seeds| seeds.made += 1);
        Ok(true)
    }

    fn fill(&self, runner: &mut Runner, parent: Option<&Seed>) -> Result<(Draft<'a>, Option<Reach>)> {
        let mut draft = Draft::begin(self.seeds.store, self.seeds.key)?;
        // Until there was a draft, a sweep could take these notes for unused, and `cache clear` needs them.
        note_paths_of_seeds(self.seeds.store, &self.recipe.folder)?;
        if let Some(listing) = &self.listing {
            let parent = parent.filter(|parent| parent.is_intact(&self.seeds.store.folder));
            draft.fill(runner, &[], &listing.as_input(), parent)?;
            draft.add_multi_pack_index(runner)?;
            return Ok((draft, None));
        }
        let tips = self.wanted.tips(runner, self.margin)?;
        let filter = self.wanted.filter.as_deref();
        // Only since git 2.43 can a filtered pack be written to a file.
        if filter.is_none() || self.recipe.git.version().1 >= Some((2, 43)) {
            let options: Vec<&str> = ["--revs", "--use-bitmap-index"].into_iter().chain(filter).collect();
            draft.fill(runner, &options, &lines("", &tips), None)?;
        } else {
            let listing = self.wanted.list(runner, &lines("", &tips))?;
            draft.fill(runner, &[], &listing.as_input(), None)?;
        }
        let left_out = self.wanted.after(runner, &tips)?.objects.len() as u64;
        let maker = repository_prefix(&self.recipe.folder);
        Ok((draft, Some(Reach { tips, margin: self.margin, left_out, maker })))
    }
}

enum Vacancy<'a> {
    /// The right to fill the slot of this name, while others wait for it.
    Ours(String, Lead<'a>),
    /// The process with this id is making a seed that would be of use.
    Awaited(Flight<'a>, u32),
    NoneFree,
}
