//! All that one pass over the history gathers.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::Serialize;

use super::felt::Felt;
use super::groups::{Aggregate, By, Clones, Groups, Habits, Row};
use super::polls::Polls;
use super::robots::Robots;
use super::saved::Saved;
use super::savings::Savings;
use super::timeline::Timeline;
use crate::config::CacheSettings;
use crate::history::{CacheResult, End, Record, RecordKind};

/// With this share of its CPUs in use, a machine is full.
const FULL: f64 = 0.85;
pub(super) const LATEST: usize = 20;

#[derive(Default)]
pub struct Hour {
    pub operations: u64,
    /// The operations that waited a second or more, or were refused, for want of CPU and for want of memory.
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
    pub felt: Felt,
    pub saved: Saved,
    polls: Polls,
    pub(super) robots: Robots,
    /// When each of the last few operations arrived.
    pub(super) latest: VecDeque<f64>,
    /// The operations that enforcing would have changed, by client.
    pub(super) spared: Groups<Habits>,
    pub(super) habits: Groups<Habits>,
    pub(super) clones: Groups<Clones>,
    pub(super) savings: Savings,
    /// By the hour since the epoch.
    pub(super) hours: BTreeMap<u64, Hour>,
}

impl Summary {
    /// For the `span` that ends at the Unix time `end`.
    pub fn new(by: By, end: f64, span: Duration, cache: &CacheSettings) -> Self {
        Self {
            by,
            timeline: Timeline::new(end, span),
            total: Row::default(),
            rows: Groups::default(),
            observed: Observed::default(),
            felt: Felt::default(),
            saved: Saved::default(),
            polls: Polls::default(),
            robots: Robots::default(),
            latest: VecDeque::new(),
            spared: Groups::default(),
            habits: Groups::default(),
            clones: Groups::default(),
            savings: Savings::new(cache),
            hours: BTreeMap::new(),
        }
    }

    /// A record that `is_selected` is part of the report. Any other only tells how busy the server was, and what polls cost.
    pub fn add(&mut self, record: &Record, is_selected: bool) {
        let estimated = self.polls.estimate(record).map(|cpu| Record {
            cpu: Some(cpu),
            at_least: true,
            ..record.clone()
        });
        let record = estimated.as_ref().unwrap_or(record);
        self.felt.add_load(record);
        if is_selected {
            self.add_selected(record);
        }
    }

    fn add_selected(&mut self, record: &Record) {
        self.felt.add(record);
        self.total.add(record);
        self.rows.add(self.by.name(record), record);
        self.saved.add(record);
        self.savings.add(record);
        self.timeline.add(record);
        let was_built =
            !record.extra && !matches!(record.cache, Some(CacheResult::Hit | CacheResult::Seeded));
        if record.kind == RecordKind::Clone && record.end == End::Done && was_built {
            self.clones.add(&record.repo, record);
        }
        if record.extra {
            return;
        }
        self.habits.add(&record.client, record);
        self.robots.add(record);
        if self.latest.len() == LATEST {
            self.latest.pop_front();
        }
        self.latest.push_back(record.time);
        if let Some(would) = &record.would {
            self.spared.add(&record.client, record);
            match &would[..] {
                "wait" => self.observed.would_wait += 1,
                "refuse" => self.observed.would_refuse += 1,
                _ => self.observed.would_end += 1,
            }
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
