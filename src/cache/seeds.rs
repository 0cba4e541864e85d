//! The seeds of one repository and kind of request: which to use, when to wait for one, and when to leave one.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use fs2::FileExt;

use super::flight::{Flight, Lead, Role};
use super::key::{Key, Recipe};
use super::output::Output;
use super::seed::{self, Manifest, Origin, Seed};
use super::store::{Store, part_name};
use crate::git::tree::{count_changed_files, count_files, is_newer};
use crate::policy::level::SMALL_CPU;
use crate::sys::folder::is_unlinked;
use crate::sys::process::Launch;

/// Branches that differ much each need a seed of their own.
const SLOTS: usize = 4;
/// The shares of a seed's files that may differ from those wanted: before another is made, and before it is of no use.
const NEAR: f64 = 0.1;
const USEFUL: f64 = 0.5;
/// What renewing a seed costs, in files compressed: this for each that it has, and this for each that it lacks.
const COST_TO_COPY: f64 = 0.08;
const COST_TO_ADD: f64 = 3.0;
/// A pack that is built with no search for deltas is sent only if it is within this of its seed's size.
const MOST_GROWTH: f64 = 1.03;
/// A pack that comes faster than this, for each second of CPU, was mostly copied. A seed would save it nothing.
const COPYING_BYTES: f64 = 40e6;

/// Waits for a flight that the process with this id leads.
type Wait<'a> = &'a mut dyn FnMut(&Flight, u32);

pub struct Seeds<'a> {
    pub store: &'a Store<'a>,
    pub key: Key,
    /// The commit that is wanted.
    pub commit: String,
    /// The pack that is being built. Once that has been cleared, nothing of it may stay behind in a seed.
    pub pack: File,
}

/// The right to fill a slot, while others wait for it.
pub struct Turn<'a> {
    slot: usize,
    _lead: Lead<'a>,
}

/// What a build starts from, and whether it may leave a seed.
#[derive(Default)]
pub struct Start<'a> {
    pub seed: Option<Seed>,
    /// The share of its files that differ.
    distance: f64,
    pub turn: Option<Turn<'a>>,
}

/// Whether a pack of `bytes` that took `cpu` should leave a seed.
pub fn would_pay(bytes: u64, cpu: Duration) -> bool {
    cpu >= SMALL_CPU && (bytes as f64) < COPYING_BYTES * cpu.as_secs_f64()
}

impl<'a> Seeds<'a> {
    fn name(&self, slot: usize) -> String {
        self.key.file(&format!("{slot}.{}", seed::ENDING))
    }

    fn path(&self, slot: usize) -> PathBuf {
        self.store.folder.path().join(self.name(slot))
    }

    /// Empty ones first, then the longest unused.
    fn slots(&self) -> Vec<usize> {
        let mut slots: Vec<usize> = (0..SLOTS).collect();
        slots.sort_by_cached_key(|&slot| Seed::last_used(&self.path(slot)));
        slots
    }

    /// The share of the `files` of `commit` that differ from ours; `None` if that is too many, or the commit has gone.
    fn distance(&self, commit: &str, files: u64) -> Option<f64> {
        Some(count_changed_files(commit, &self.commit)? as f64 / files as f64)
            .filter(|&share| share <= USEFUL)
    }

    /// The newest that is near, or else the nearest.
    fn nearest(&self) -> Option<(Seed, f64)> {
        let mut paths: Vec<PathBuf> = (0..SLOTS).map(|slot| self.path(slot)).collect();
        paths.sort_by_cached_key(|path| std::cmp::Reverse(seed::made_at(path)));
        let mut nearest: Option<(Seed, f64)> = None;
        for seed in
            paths.into_iter().filter(|path| seed::is_fresh(path, self.store.settings)).filter_map(Seed::open)
        {
            match self.distance(&seed.manifest.commit, seed.manifest.files) {
                Some(distance) if distance <= NEAR => return Some((seed, distance)),
                Some(distance) if nearest.as_ref().is_none_or(|(_, least)| distance < *least) => {
                    nearest = Some((seed, distance))
                }
                _ => {}
            }
        }
        nearest
    }

    /// With no seed of any use, waits for one that is being made.
    pub fn choose(&self, wait: Wait) -> io::Result<Start<'a>> {
        let is_near =
            |found: &Option<(Seed, f64)>| found.as_ref().is_some_and(|(_, distance)| *distance <= NEAR);
        let (mut found, mut turn) = (self.nearest(), None);
        if !is_near(&found) {
            turn = self.take_turn(found.is_none().then_some(wait))?;
            // Another may have been made meanwhile.
            found = self.nearest();
        }
        let turn = turn.filter(|_| !is_near(&found));
        let (seed, distance) = found.unzip();
        Ok(Start { seed, distance: distance.unwrap_or(0.0), turn })
    }

    /// Returns whether `output` has a whole pack. If not, it is empty.
    pub fn build(&self, start: &mut Start<'a>, launch: &Launch, output: &mut Output) -> Result<bool> {
        let Some(seed) = &start.seed else { return Ok(false) };
        let seeded = seed.applied_to(launch);
        if start.turn.is_none() {
            // Most of what is left to do is the search for new deltas, which among a few new files seldom finds any,
            // and compressing those files.
            let mut hasty = seeded.clone();
            hasty.argv.push("--window=0".into());
            hasty.argv.extend((start.distance <= NEAR).then(|| "--compression=1".into()));
            let most = seed.pack_bytes() as f64 * MOST_GROWTH;
            if output.run_held_back(&hasty, |bytes| bytes as f64 <= most && seed.is_intact())? {
                return Ok(true);
            }
            start.turn = self.take_turn(None).ok().flatten();
        }
        let is_built = seed.is_intact() && output.run_held_back(&seeded, |_| seed.is_intact())?;
        start.seed.take_if(|_| !is_built && !output.is_cut_short()).into_iter().for_each(Seed::discard);
        Ok(is_built)
    }

    /// `None` if another process is making a seed that would be of use, or every slot is being filled.
    fn take_turn(&self, wait: Option<Wait>) -> io::Result<Option<Turn<'a>>> {
        for slot in self.slots() {
            match Flight::elect(&self.store.folder, &self.name(slot), &self.commit)? {
                Role::Leader(lead) => return Ok(Some(Turn { slot, _lead: lead })),
                Role::Follower(flight) => {
                    let leader = flight.leader();
                    if leader.as_ref().is_some_and(|leader| !self.would_be_of_use(&leader.subject)) {
                        continue;
                    }
                    if let Some((wait, leader)) = wait.zip(leader) {
                        wait(&flight, leader.pid);
                    }
                    break;
                }
            }
        }
        Ok(None)
    }

    /// Whether a seed of `commit` would be.
    fn would_be_of_use(&self, commit: &str) -> bool {
        count_files(commit).and_then(|files| self.distance(commit, files)).is_some()
    }

    /// After a build from `start`, moves its seed on to our commit, once doing without has cost as much as that does.
    /// Returns what the new seed takes on disk.
    pub fn renew(&self, start: &Start, recipe: &Recipe) -> Result<Option<u64>> {
        // Before git 2.43, a filtered pack cannot be written to a file.
        let Some(seed) = start.seed.as_ref().filter(|_| recipe.filters().count() == 0) else {
            return Ok(None);
        };
        let Manifest { files, parent, .. } = seed.manifest;
        let missed = (start.distance * files as f64).round();
        let cost = COST_TO_COPY * files as f64 + COST_TO_ADD * missed;
        let is_due = seed.count_missed(missed as u64, cost.ceil() as u64).unwrap_or(false);
        if !is_due || !is_newer(&self.commit, &seed.manifest.commit) {
            return Ok(None);
        }
        // This seed may be in use still. So the new one takes its parent's place, and not another branch's.
        let others = (0..SLOTS).filter_map(|slot| Seed::open(self.path(slot)));
        others.filter(|other| Some(other.manifest.checksum) == parent).for_each(Seed::discard);
        let origin = Origin::Parent { seed, pack_objects: recipe.pack_objects, request: recipe.request };
        self.take_turn(None)?.map_or(Ok(None), |turn| self.leave(turn, origin))
    }

    /// Makes a seed, and returns what it takes on disk.
    pub fn leave(&self, turn: Turn, origin: Origin) -> Result<Option<u64>> {
        let (folder, part, name) = (&self.store.folder, part_name(&self.key), self.name(turn.slot));
        let make = || {
            let path = folder.make_folder(&part)?;
            let lock = File::open(&path)?;
            lock.lock_exclusive()?;
            Seed::make(&path, &self.commit, count_files(&self.commit).unwrap_or(0), origin)?;
            let bytes = folder.size_of_tree(&part);
            if is_unlinked(&self.pack) {
                folder.remove_tree(&part);
                return Ok(None);
            }
            folder.remove_tree(&name);
            Ok(folder.rename(&part, &name).map(|()| Some(bytes))?)
        };
        make().inspect_err(|_| folder.remove_tree(&part))
    }
}
