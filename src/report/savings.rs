//! The CPU time that the cache saved, and that it would have. Both are estimated on the low side.

use std::collections::HashMap;

use crate::cache::LEAST_SEEDED_CPU;
use crate::config::CacheSettings;
use crate::history::{CacheResult, End, Record, RecordKind};

/// The maps start afresh at this size, which can only make the savings look smaller.
const MOST: usize = 200_000;
/// What sending a stored pack costs: for any pack, and for each byte.
const SECONDS_TO_SEND: f64 = 0.01;
const SECONDS_FOR_A_BYTE: f64 = 1e-9;
/// A pack from a seed costs about this many times what sending it does, and this share of one from scratch besides.
const JOINING_COSTS: f64 = 3.0;
const LEFT_TO_BUILD: f64 = 0.25;
/// Making a seed takes up to this many times as long as plain git's pack does.
const MAKING_COSTS: f64 = 2.5;

/// When something was stored, and what plain git needs for it.
#[derive(Clone, Copy)]
struct Stored {
    time: f64,
    cpu: f64,
}

#[derive(Default)]
pub struct Savings {
    /// Each is net of what storing cost, and so may be negative.
    pub saved: f64,
    pub would_save: f64,
    /// The packs that were asked of the cache, and their CPU time.
    pub lookups: u64,
    pub cpu_of_lookups: f64,
    max_age: f64,
    seed_max_age: f64,
    /// By `request`, and by `form`.
    packs: HashMap<u32, Stored>,
    seeds: HashMap<u32, Stored>,
    /// Hits that were recorded before the pack's builder was.
    early_hits: HashMap<u32, u32>,
}

fn cost_to_send(record: &Record) -> f64 {
    SECONDS_TO_SEND + record.bytes.unwrap_or(0) as f64 * SECONDS_FOR_A_BYTE
}

impl Savings {
    pub fn new(settings: &CacheSettings) -> Self {
        let seed_max_age = settings.seed_max_age.unwrap_or_default().as_secs_f64();
        Self { max_age: settings.max_age.as_secs_f64(), seed_max_age, ..Self::default() }
    }

    pub fn add(&mut self, record: &Record) {
        if record.end != End::Done {
            return;
        }
        let (Some(request), Some(cpu)) = (record.request, record.cpu) else { return };
        if self.packs.len() + self.seeds.len() + self.early_hits.len() >= MOST {
            self.packs.clear();
            self.seeds.clear();
            self.early_hits.clear();
        }
        match record.cache {
            None => self.add_uncached(record, request, cpu),
            Some(result) => self.add_lookup(record, request, cpu, result),
        }
    }

    fn pack(&self, record: &Record, request: u32) -> Option<Stored> {
        self.packs.get(&request).copied().filter(|pack| record.time - pack.time <= self.max_age)
    }

    fn add_uncached(&mut self, record: &Record, request: u32, cpu: f64) {
        if self.pack(record, request).is_some() {
            self.would_save += (cpu - cost_to_send(record)).max(0.0);
            return;
        }
        let stored = Stored { time: record.time, cpu };
        self.packs.insert(request, stored);
        let would_use_a_seed = cpu >= LEAST_SEEDED_CPU.as_secs_f64() && self.seed_max_age > 0.0;
        if !would_use_a_seed {
            return;
        }
        let Some(form) = record.form else { return };
        if self.seeds.get(&form).is_some_and(|seed| record.time - seed.time <= self.seed_max_age) {
            self.would_save += (cpu * (1.0 - LEFT_TO_BUILD) - JOINING_COSTS * cost_to_send(record)).max(0.0);
        } else {
            self.seeds.insert(form, stored);
            self.would_save -= cpu * (making_costs(record) - 1.0);
        }
    }

    fn add_lookup(&mut self, record: &Record, request: u32, cpu: f64, result: CacheResult) {
        self.lookups += u64::from(!record.extra);
        self.cpu_of_lookups += cpu;
        let is_a_builder = record.extra;
        match result {
            CacheResult::Hit => match self.pack(record, request) {
                Some(pack) => self.saved += pack.cpu,
                None => *self.early_hits.entry(request).or_default() += 1,
            },
            CacheResult::Miss | CacheResult::Seeded if is_a_builder => {
                let seed = record.form.and_then(|form| self.seeds.get(&form));
                let plain = match result {
                    CacheResult::Seeded => seed.map_or(cpu, |seed| seed.cpu),
                    _ if record.form.is_some() => cpu / making_costs(record),
                    _ => cpu,
                };
                let stored = Stored { time: record.time, cpu: plain };
                if matches!(result, CacheResult::Miss)
                    && let Some(form) = record.form
                {
                    self.seeds.insert(form, stored);
                }
                self.packs.insert(request, stored);
                let early_hits = self.early_hits.remove(&request).unwrap_or(0);
                self.saved += plain - cpu + plain * f64::from(early_hits);
            }
            _ => {}
        }
    }
}

/// Only a whole history can be sent from bitmaps, which is what makes plain git so much quicker.
fn making_costs(record: &Record) -> f64 {
    if record.kind == RecordKind::Clone { MAKING_COSTS } else { 1.0 }
}
