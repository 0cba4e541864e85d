//! The part of a pack that a seed lacks. The last one is kept beside the seed, so that git compresses each new object
//! once, and not again for every request.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::folder::{MANIFEST, Seed};
use super::listing::{Listing, Object};
use super::wanted::git;
use crate::cache::job::Job;
use crate::cache::store::Store;
use crate::git::loose::Loose;
use crate::git::pack_file::{self, HEADER_BYTES, Hash, Id};
use crate::git::repository::PackStamp;
use crate::git::trailer::Tail;
use crate::sys::folder::BLOCK;
use crate::sys::process::family_cpu;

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
    counts: Counts,
    /// What git has made of that, unless it is too much to keep.
    built: Option<Vec<u8>>,
    /// What it took to build.
    cpu: Duration,
}

/// The objects that come from the last remainder, and the others.
struct Counts {
    reused: u64,
    added: u64,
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

impl Remainder {
    /// `wanted` is what cannot be copied from `seed`.
    pub fn plan(seed: &Seed, hash: Hash, wanted: &Listing) -> Self {
        let (packs, is_thin, ids) = (PackStamp::now(), wanted.edges.is_some(), wanted.ids());
        let last =
            last_of(seed).filter(|last| last.is_thin == is_thin).into_iter().flat_map(|last| last.batches);
        let is_wanted = |batch: &Batch| batch.ids.iter().all(|id| ids.contains(id));
        let batches: Vec<Batch> =
            if is_thin { last.take_while(is_wanted).collect() } else { last.filter(is_wanted).collect() };
        let packed: HashSet<Id> = batches.iter().flat_map(|batch| &batch.ids).copied().collect();
        let (kept, lacking) = (Kept { packs, is_thin, batches }, wanted.without(&packed));
        let counts = Counts { reused: packed.len() as u64, added: lacking.objects.len() as u64 };
        Self { hash, kept, lacking, counts, built: Some(Vec::new()), cpu: Duration::ZERO }
    }

    pub fn is_thin(&self) -> bool {
        self.kept.is_thin
    }

    /// The CPU time that a new seed would have saved, if that would leave out `left_out` objects. While more is reused
    /// than added, the work is only on what is new.
    pub fn avoidable_cpu(&self, left_out: u64) -> Duration {
        let Counts { reused, added } = self.counts;
        self.cpu.mul_f64(added.saturating_sub(left_out.max(reused)) as f64 / added.max(1) as f64)
    }

    /// Stops at the first object that must be left to git.
    fn add_loose_objects(&mut self) {
        let mut room = MOST_LOOSE;
        let pack = |object: &Object| {
            let loose = Loose::open(object.id)?;
            room = room.checked_sub(loose.size)?;
            Some(Batch { ids: vec![object.id], bytes: loose.packed(self.hash)? })
        };
        let batches: Vec<Batch> = self.lacking.objects.iter().map_while(pack).collect();
        self.lacking.objects.drain(..batches.len());
        self.kept.batches.extend(batches);
    }

    /// Gives `take` the bytes of all the objects. Returns false if they come to more than `most_bytes`.
    pub fn build(
        &mut self,
        job: &mut Job,
        most_bytes: u64,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        let cpu_before = family_cpu();
        if !self.is_thin() {
            self.add_loose_objects();
        }
        let mut bytes = 0;
        for batch in &self.kept.batches {
            bytes += batch.bytes.len() as u64;
            take(&batch.bytes)?;
        }
        if !self.lacking.objects.is_empty() && bytes <= most_bytes {
            bytes = self.have_git_add(job, bytes, most_bytes, take)?;
        }
        self.built.take_if(|_| bytes > MOST_KEPT);
        self.cpu = family_cpu() - cpu_before;
        Ok(bytes <= most_bytes)
    }

    /// Returns `bytes` with what git has added. Git is ended once that passes `most_bytes`.
    fn have_git_add(
        &mut self,
        job: &mut Job,
        mut bytes: u64,
        most_bytes: u64,
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<u64> {
        let mut command = git(&["pack-objects", "--quiet", "--stdout", "--delta-base-offset"]);
        if !self.is_thin() {
            // Among a few unrelated files, the search for deltas costs much and finds little.
            command.arg("--window=0");
        }
        let mut header = Vec::<u8>::new();
        let mut tail = Tail::new(self.hash);
        let read = job.read(command, &self.lacking.as_input(), |_, output| {
            let passed = tail.pass(output);
            let (start, objects) = passed.split_at(passed.len().min(HEADER_BYTES - header.len()));
            header.extend(start);
            bytes += objects.len() as u64;
            ensure!(bytes <= most_bytes, "the remainder is too large");
            match &mut self.built {
                Some(built) if bytes <= MOST_KEPT => built.extend(objects),
                _ => self.built = None,
            }
            take(objects)
        });
        if bytes > most_bytes {
            return Ok(bytes);
        }
        read?;
        ensure!(
            header == pack_file::header(self.lacking.objects.len() as u32),
            "git has packed other objects"
        );
        Ok(bytes)
    }

    /// Keeps this remainder in place of the seed's last, if it has grown.
    pub fn keep(mut self, store: &Store, seed: &Seed) -> Result<()> {
        let Some(bytes) = self.built.take().filter(|_| self.counts.added > 0) else { return Ok(()) };
        if self.is_thin() {
            self.kept.batches.push(Batch { ids: self.lacking.ids().into_iter().collect(), bytes });
        } else {
            for (id, bytes) in pack_file::whole_objects(&bytes, self.hash)? {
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
