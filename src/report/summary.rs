//! All that one pass over the history gathers.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::groups::{By, Clones, Groups, Habits, Row, Tally};
use super::savings::Savings;
use crate::history::{CacheResult, End, Record, Sort};

pub const COLUMNS: usize = 48;
/// With this share of its CPUs in use, a machine is full.
const FULL: f64 = 0.85;

/// One column of the timeline.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Slice {
    /// When it starts, in Unix time.
    pub time: f64,
    /// The mean number of CPUs that git used, and of operations that waited.
    pub cpus: f64,
    pub queue: f64,
    pub refused: u64,
}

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
    pub timeline: Vec<Slice>,
    pub slice_seconds: f64,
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
    pub fn new(by: By, now: f64, span: Duration, cache_max_age: Duration) -> Self {
        let slice_seconds = span.as_secs_f64() / COLUMNS as f64;
        let slice = |column: usize| Slice {
            time: now - (COLUMNS - column) as f64 * slice_seconds,
            ..Slice::default()
        };
        let (total, rows, observed, spared, habits, clones, hours) = Default::default();
        let (timeline, savings) = ((0..COLUMNS).map(slice).collect(), Savings::new(cache_max_age));
        Self { by, timeline, slice_seconds, total, rows, observed, spared, habits, clones, savings, hours }
    }

    pub fn add(&mut self, record: &Record) {
        self.total.add(record);
        self.rows.add(self.by.name(record), record);
        self.savings.add(record);
        self.add_to_timeline(record);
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

    fn add_to_timeline(&mut self, record: &Record) {
        let (start, width) = (self.timeline[0].time, self.slice_seconds);
        let column = |time: f64| (((time - start) / width) as usize).min(COLUMNS - 1);
        let admitted = record.time + record.wait;
        self.timeline[column(admitted)].refused += u64::from(record.was_refused_for_load());
        let mut spread = |from: f64, length: f64, amount: f64, figure: fn(&mut Slice) -> &mut f64| {
            let columns = column(from)..=column(from + length);
            let is_split = columns.start() != columns.end();
            for slice in self.timeline.get_mut(columns).unwrap_or_default() {
                let overlap = (from + length).min(slice.time + width) - from.max(slice.time);
                *figure(slice) += amount / width * if is_split { overlap.max(0.0) / length } else { 1.0 };
            }
        };
        spread(
            record.time,
            record.wait,
            if record.waited_for.is_some() { record.wait } else { 0.0 },
            |slice| &mut slice.queue,
        );
        let running = record.duration.map_or(0.0, |duration| (duration - record.wait).max(0.0));
        spread(admitted, running, record.cpu.unwrap_or(0.0), |slice| &mut slice.cpus);
    }
}
