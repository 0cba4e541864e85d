//! The part of a pack that a seed lacks. The last one is kept beside the seed, so that git compresses each new object
//! once, and not again for every request.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::folder::Seed;
use super::listing::Listing;
use super::wanted::git;
use crate::cache::frames::extend_checksum;
use crate::cache::runner::Runner;
use crate::cache::store::Store;
use crate::git::pack_file::{self, HEADER_BYTES, Hash, Id};
use crate::git::repository::PackStamp;
use crate::git::trailer::Tail;
use crate::sys::folder::{BLOCK, Folder};

const FILE: &str = "remainder";
/// A remainder is held in memory, so one that is larger is not kept.
const MOST_KEPT: usize = 16 << 20;
/// Each thin batch can make a chain of deltas longer by one. This is git's own limit for a chain.
const MOST_THIN_BATCHES: usize = 50;

/// Objects as they lie in a pack, which can only be copied together.
#[derive(Serialize, Deserialize)]
struct Batch {
    ids: Vec<Id>,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    /// Whether it may have deltas against the seed and the batches before it.
    is_thin: bool,
}

pub struct Remainder {
    hash: Hash,
    /// Git copies objects to a pipe without checking them, so a remainder must not outlive a repair.
    packs: PackStamp,
    /// What the last remainder has of this one, and what is left for git.
    kept: Vec<Batch>,
    lacking: Listing,
    /// What git has made of that, unless it is too much to keep.
    built: Option<Vec<u8>>,
}

/// Covers the seed too, since a thin batch fits no other.
fn checksum(seed: &Seed, bytes: &[u8]) -> Option<[u8; 4]> {
    Some(extend_checksum(seed.file(".pack").ok()?.1, bytes).to_le_bytes())
}

fn last_batches(cache: &Folder, seed: &Seed) -> Option<Vec<Batch>> {
    let file = cache.folder(&seed.name)?.read(FILE);
    let (bytes, found) = file.split_last_chunk()?;
    if *found != checksum(seed, bytes)? {
        return None;
    }
    let (packs, batches): (PackStamp, Vec<Batch>) = postcard::from_bytes(bytes).ok()?;
    (packs.holds() && batches.iter().filter(|batch| batch.is_thin).count() < MOST_THIN_BATCHES)
        .then_some(batches)
}

impl Remainder {
    /// `wanted` is what cannot be copied from `seed`.
    pub fn plan(cache: &Folder, seed: &Seed, hash: Hash, wanted: &Listing) -> Self {
        let packs = PackStamp::now();
        let ids = wanted.ids();
        let mut kept = last_batches(cache, seed).unwrap_or_default();
        let mut has_all_so_far = true;
        kept.retain(|batch| {
            let is_wanted = batch.ids.iter().all(|id| ids.contains(id));
            has_all_so_far &= is_wanted;
            is_wanted && (has_all_so_far || !batch.is_thin)
        });
        let packed: HashSet<Id> = kept.iter().flat_map(|batch| &batch.ids).copied().collect();
        Self { hash, packs, kept, lacking: wanted.without(&packed), built: None }
    }

    pub fn is_thin(&self) -> bool {
        self.lacking.edges.is_some()
    }

    /// The share of git's work that a new seed would save, if that would leave out `left_out` objects. While the last
    /// remainder has more than git must add, git works only on what is new.
    pub fn avoidable_share(&self, left_out: u64) -> f64 {
        let kept: usize = self.kept.iter().map(|batch| batch.ids.len()).sum();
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
        for batch in &self.kept {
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
        let mut built = Some(Vec::new());
        let read = runner.read(command, &self.lacking.as_input(), |_, output| {
            let passed = tail.pass(output);
            let (start, objects) = passed.split_at(passed.len().min(HEADER_BYTES - header.len()));
            header.extend(start);
            bytes += objects.len() as u64;
            ensure!(bytes <= most_bytes, "the remainder is too large");
            match &mut built {
                Some(built) if bytes <= MOST_KEPT as u64 => built.extend(objects),
                _ => built = None,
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
        self.built = built;
        Ok(true)
    }

    /// Keeps this remainder in place of the seed's last, if git has added to it.
    pub fn keep(mut self, store: &Store, seed: &Seed) -> Result<()> {
        let (Some(bytes), Some(folder)) = (self.built.take(), store.folder.folder(&seed.name)) else {
            return Ok(());
        };
        if self.is_thin() {
            self.kept.push(Batch { ids: self.lacking.ids().into_iter().collect(), bytes, is_thin: true });
        } else {
            // Each object becomes a batch of its own, since the next request may want only some.
            for (id, bytes) in pack_file::whole_objects(&bytes, self.hash)? {
                self.kept.push(Batch { ids: vec![id], bytes: bytes.to_vec(), is_thin: false });
            }
        }
        let mut content = postcard::to_stdvec(&(self.packs, &self.kept))?;
        content.extend(checksum(seed, &content).context("the seed is damaged")?);
        let freed = folder.size_of_tree(FILE);
        // Renaming one file over another would make the file system write it out at once.
        folder.remove(FILE);
        if store
            .bounds()
            .reserve((content.len() as u64).next_multiple_of(BLOCK).saturating_sub(freed))
            .is_ok()
        {
            // The seed may have been removed meanwhile.
            let _ = folder.replace(FILE, &content, |_| Ok(()));
        }
        Ok(())
    }
}
