//! The CPU time that the cache would have saved, estimated on the low side, and how much was asked of it.

use std::collections::HashMap;

use crate::config::CacheSettings;
use crate::history::{End, Record};

/// The maps start afresh at this size, which can only make the savings look smaller.
const MOST: usize = 200_000;
/// What sending a stored pack costs: for any pack, and for each byte.
const SECONDS_TO_SEND: f64 = 0.01;
const SECONDS_FOR_A_BYTE: f64 = 1e-9;
/// A pack from a seed costs about this many times what sending it does, and this share of one from scratch besides.
const JOINING_COSTS: f64 = 3.0;
const LEFT_TO_BUILD: f64 = 0.25;
/// Making a seed takes up to this share of what plain git's pack does.
const MAKING_COSTS: f64 = 0.5;

#[derive(Default)]
pub struct Savings {
    pub would_save: f64,
    /// The packs that were asked of the cache, and their CPU time.
    pub lookups: u64,
    pub cpu_of_lookups: f64,
    max_age: f64,
    seed_max_age: f64,
    /// When each pack would have been stored, by `request`, and each seed made, by `form`.
    packs: HashMap<u32, f64>,
    seeds: HashMap<u32, f64>,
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
        if record.cache.is_some() {
            self.lookups += u64::from(!record.extra);
            self.cpu_of_lookups += cpu;
            return;
        }
        if self.packs.len() + self.seeds.len() >= MOST {
            self.packs.clear();
            self.seeds.clear();
        }
        if self.packs.get(&request).is_some_and(|stored| record.time - stored <= self.max_age) {
            self.would_save += (cpu - cost_to_send(record)).max(0.0);
            return;
        }
        self.packs.insert(request, record.time);
        let gain_of_a_join = cpu * (1.0 - LEFT_TO_BUILD) - JOINING_COSTS * cost_to_send(record);
        let Some(form) = record.form.filter(|_| gain_of_a_join > 0.0 && self.seed_max_age > 0.0) else {
            return;
        };
        if self.seeds.get(&form).is_some_and(|made| record.time - made <= self.seed_max_age) {
            self.would_save += gain_of_a_join;
        } else {
            self.seeds.insert(form, record.time);
            self.would_save -= cpu * MAKING_COSTS;
        }
    }
}
