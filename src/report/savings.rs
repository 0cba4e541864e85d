//! The CPU time that the cache saved, and that it would have.

use std::collections::HashMap;
use std::time::Duration;

use crate::history::{CacheResult, End, Record, Sort};
use crate::policy::level::SMALL_CPU;

/// Each map starts afresh at this size, which can only make the savings look smaller.
const MOST: usize = 200_000;
/// The share of a heavy shallow pack that a seed is taken to save. The benchmark's figures are higher.
const SEED_SAVES: f64 = 0.75;

pub struct Savings {
    pub saved: f64,
    pub would_save: f64,
    max_age: f64,
    /// By request: when its pack was last built, and the CPU time of that.
    packs: HashMap<u32, (f64, f64)>,
    /// By repository: the CPU time of its last heavy shallow pack from scratch.
    shallow: HashMap<u32, f64>,
    /// Hits that were recorded before the pack's builder was.
    early_hits: HashMap<u32, u32>,
}

impl Savings {
    pub fn new(max_age: Duration) -> Self {
        let (packs, shallow, early_hits) = Default::default();
        Self { saved: 0.0, would_save: 0.0, max_age: max_age.as_secs_f64(), packs, shallow, early_hits }
    }

    pub fn add(&mut self, record: &Record) {
        let Some((request, cpu)) = record.request.zip(record.cpu).filter(|_| record.end == End::Done) else {
            return;
        };
        if self.packs.len() + self.shallow.len() + self.early_hits.len() >= MOST {
            (self.packs, self.shallow, self.early_hits) = Default::default();
        }
        let earlier = self
            .packs
            .get(&request)
            .filter(|(time, _)| record.time - time <= self.max_age)
            .map(|&(_, cpu)| cpu);
        let repo = crc32fast::hash(record.repo.as_bytes());
        let is_seedable = record.kind == Sort::ShallowClone && cpu >= SMALL_CPU.as_secs_f64();
        match (record.cache, earlier) {
            (Some(CacheResult::Hit), Some(built)) => self.saved += built,
            (Some(CacheResult::Hit), None) => *self.early_hits.entry(request).or_default() += 1,
            (None, Some(_)) => self.would_save += cpu,
            (None, None) => {
                self.packs.insert(request, (record.time, cpu));
                if is_seedable && self.shallow.insert(repo, cpu).is_some() {
                    self.would_save += cpu * SEED_SAVES;
                }
            }
            // A builder's own record.
            (Some(result), _) if record.extra => {
                let unseeded = match result {
                    CacheResult::Seeded => self.shallow.get(&repo).map_or(cpu, |&unseeded| unseeded.max(cpu)),
                    _ => cpu,
                };
                if is_seedable && result == CacheResult::Miss {
                    self.shallow.insert(repo, cpu);
                }
                self.saved +=
                    unseeded - cpu + unseeded * f64::from(self.early_hits.remove(&request).unwrap_or(0));
                self.packs.insert(request, (record.time, unseeded));
            }
            (Some(_), _) => {}
        }
    }
}
