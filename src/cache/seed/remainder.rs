//! The part of a pack that a seed lacks. The last one is kept beside the seed, so that git compresses each new object
//! once, and not again for every request.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::folder::{MANIFEST, Seed};
use super::listing::Listing;
use super::wanted::git;
use crate::cache::runner::Runner;
use crate::cache::store::Store;
use crate::git::loose::Loose;
use crate::git::pack_file::{self, HEADER_BYTES, Hash, Id};
use crate::git::repository::PackStamp;
use crate::git::trailer::Tail;
use crate::sys::folder::BLOCK;

const FILE: &str = "remainder";
/// A remainder is held in memory, so one that is larger is not kept.
const MOST_KEPT: u64 = 16 << 20;
/// Loose objects are compressed without git, up to this many bytes. More than that needs git's priority and ceilings.
const MOST_LOOSE: u64 = 1 << 20;
/// Each thin batch can make a chain of deltas longer by one. This is git's own limit for a chain.
const MOST_THIN_BATCHES: usize = 50;

/// Objects as they lie in a pack, which can only be copied together.
#[derive(Serialize, Deserialize)]
struct Batch {
    ids: Vec<Id>,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

/// The file, but for its checksum.
#[derive(Serialize, Deserialize)]
struct Kept {
    /// Git copies objects to a pipe without checking them, so a remainder must not outlive a repair.
    packs: PackStamp,
    /// If so, each batch has the files of its commits, as deltas against the seed and the batches before it. Otherwise
    /// each is one whole object.
    is_thin: bool,
    batches: Vec<Batch>,
}

pub struct Remainder {
    hash: Hash,
    /// What the last remainder has of this one, and what is left for git.
    kept: Kept,
    lacking: Listing,
    /// Whether this remainder has more than the last, and is small enough to keep.
    has_grown: bool,
    /// What git has made of the objects that were left for it.
    built: Vec<u8>,
}

fn last_of(seed: &Seed) -> Option<Kept> {
    let file = seed.folder.read(FILE);
    let (bytes, checksum) = file.split_last_chunk()?;
    if *checksum != crc32fast::hash(bytes).to_le_bytes() {
        return None;
    }
    let last: Kept = postcard::from_bytes(bytes).ok()?;
    (last.packs.holds() && (!last.is_thin || last.batches.len() < MOST_THIN_BATCHES)).then_some(last)
}

/// Stops at the first object that is left to git.
fn pack_loose(listing: &Listing, hash: Hash) -> Vec<Batch> {
    let mut room = MOST_LOOSE;
    let pack = |id: Id| {
        let object = Loose::open(id)?;
        room = room.checked_sub(object.size)?;
        Some(Batch { ids: vec![id], bytes: object.packed(hash)? })
    };
    listing.objects.iter().map(|object| object.id).map_while(pack).collect()
}

impl Remainder {
    /// `wanted` is what cannot be copied from `seed`.
    pub fn plan(seed: &Seed, hash: Hash, wanted: &Listing) -> Self {
        let (packs, is_thin, ids) = (PackStamp::now(), wanted.edges.is_some(), wanted.ids());
        let last =
            last_of(seed).filter(|last| last.is_thin == is_thin).into_iter().flat_map(|last| last.batches);
        let is_wanted = |batch: &Batch| batch.ids.iter().all(|id| ids.contains(id));
        let mut batches: Vec<Batch> =
            if is_thin { last.take_while(is_wanted).collect() } else { last.filter(is_wanted).collect() };
        let mut packed: HashSet<Id> = batches.iter().flat_map(|batch| &batch.ids).copied().collect();
        let loose = if is_thin { Vec::new() } else { pack_loose(&wanted.without(&packed), hash) };
        let has_grown = !loose.is_empty();
        packed.extend(loose.iter().flat_map(|batch| &batch.ids));
        batches.extend(loose);
        let kept = Kept { packs, is_thin, batches };
        Self { hash, kept, lacking: wanted.without(&packed), has_grown, built: Vec::new() }
    }

    pub fn is_thin(&self) -> bool {
        self.kept.is_thin
    }

    /// The share of git's work that a new seed would save, if that would leave out `left_out` objects. While the last
    /// remainder has more than git must add, git works only on what is new.
    pub fn avoidable_share(&self, left_out: u64) -> f64 {
        let kept: usize = self.kept.batches.iter().map(|batch| batch.ids.len()).sum();
        let lacking = self.lacking.objects.len() as u64;
        lacking.saturating_sub(left_out.max(kept as u64)) as f64 / lacking.max(1) as f64
    }

    /// Gives `take` the bytes of all the objects. Returns false if they come to more than `most_bytes`.
    pub fn build(
        &mut self,
        runner: &mut Runner,
        most_bytes: u64,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        let mut bytes = 0;
        for batch in &self.kept.batches {
            bytes += batch.bytes.len() as u64;
            take(&batch.bytes)?;
        }
        if self.lacking.objects.is_empty() {
            return Ok(bytes <= most_bytes);
        }
        let mut command = git(&["pack-objects", "--quiet", "--stdout", "--delta-base-offset"]);
        if !self.is_thin() {
            // Among a few unrelated files, the search for deltas costs much and finds little.
            command.arg("--window=0");
        }
        let mut header = Vec::<u8>::new();
        let mut tail = Tail::new(self.hash);
        let read = runner.read(command, &self.lacking.as_input(), |_, output| {
            let passed = tail.pass(output);
            let (start, objects) = passed.split_at(passed.len().min(HEADER_BYTES - header.len()));
            header.extend(start);
            bytes += objects.len() as u64;
            ensure!(bytes <= most_bytes, "the remainder is too large");
            if bytes <= MOST_KEPT {
                self.built.extend(objects);
            }
            take(objects)
        });
        if bytes > most_bytes {
            return Ok(false);
        }
        read?;
        ensure!(
            header == pack_file::header(self.lacking.objects.len() as u32),
            "git has packed other objects"
        );
        self.has_grown = bytes <= MOST_KEPT;
        Ok(true)
    }

    /// Keeps this remainder in place of the seed's last, if it has grown.
    pub fn keep(mut self, store: &Store, seed: &Seed) -> Result<()> {
        if !self.has_grown {
            return Ok(());
        }
        if self.is_thin() {
            self.kept
                .batches
                .push(Batch { ids: self.lacking.ids().into_iter().collect(), bytes: self.built });
        } else {
            for (id, bytes) in pack_file::whole_objects(&self.built, self.hash)? {
                self.kept.batches.push(Batch { ids: vec![id], bytes: bytes.to_vec() });
            }
        }
        let mut content = postcard::to_stdvec(&self.kept)?;
        content.extend(crc32fast::hash(&content).to_le_bytes());
        // Renaming one file over another would make the file system write it out at once.
        seed.folder.remove(FILE);
        if store.bounds().reserve((content.len() as u64).next_multiple_of(BLOCK)).is_ok() {
            let _ = seed.folder.replace(FILE, &content, |_| Ok(()));
        }
        // The seed may be being removed just now.
        if seed.folder.stat(MANIFEST).is_err() {
            seed.folder.remove(FILE);
        }
        Ok(())
    }
}
