//! All that one pass over the history gathers.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::groups::{By, Clones, Groups, Habits, Row, Tally};
use super::savings::Savings;
use super::timeline::Timeline;
use crate::config::CacheSettings;
use crate::history::{CacheResult, End, Record, Sort};

/// With this share of its CPUs in use, a machine is full.
const FULL: f64 = 0.85;

#[derive(Default)]
pub struct Hour {
    pub operations: u64,
    /// Those that waited a second or more, or were refused, for want of CPU; and of memory.
    pub short_of_cpu: u64,
    pub short_of_memory: u64,
}

/// What enforcing would have done.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Observed {
    pub would_wait: u64,
    pub would_refuse: u64,
    pub would_end: u64,
}

pub struct Summary {
    by: By,
    pub timeline: Timeline,
    pub total: Row,
    pub rows: Groups<Row>,
    pub observed: Observed,
    /// The operations that enforcing would have changed, by client.
    pub(super) spared: Groups<Habits>,
    pub(super) habits: Groups<Habits>,
    pub(super) clones: Groups<Clones>,
    pub(super) savings: Savings,
    /// By the hour since the epoch.
    pub(super) hours: BTreeMap<u64, Hour>,
}

impl Summary {
    /// For the `span` that ends at the Unix time `now`.
    pub fn new(by: By, now: f64, span: Duration, cache: &CacheSettings) -> Self {
        let (total, rows, observed, spared, habits, clones, hours) = Default::default();
        let (timeline, savings) = (Timeline::new(now, span), Savings::new(cache));
        Self { by, timeline, total, rows, observed, spared, habits, clones, savings, hours }
    }

    pub fn add(&mut self, record: &Record) {
        self.total.add(record);
        self.rows.add(self.by.name(record), record);
        self.savings.add(record);
        self.timeline.add(record);
        let was_built = record.extra || matches!(record.cache, None | Some(CacheResult::Bypass));
        if record.kind == Sort::Clone && record.end == End::Done && was_built {
            self.clones.add(&record.repo, record);
        }
        if record.extra {
            return;
        }
        self.habits.add(&record.client, record);
        if let Some(would) = &record.would {
            self.spared.add(&record.client, record);
            *match &would[..] {
                "wait" => &mut self.observed.would_wait,
                "refuse" => &mut self.observed.would_refuse,
                _ => &mut self.observed.would_end,
            } += 1;
        }
        let hour = self.hours.entry(record.time as u64 / 3600).or_default();
        hour.operations += 1;
        if record.wait >= 1.0 || record.was_refused_for_load() || record.would.is_some() {
            match record.waited_for.as_deref() {
                Some("limit" | "cpu" | "turn") if record.load >= Some(FULL) => hour.short_of_cpu += 1,
                Some("memory") => hour.short_of_memory += 1,
                _ => {}
            }
        }
    }
}
