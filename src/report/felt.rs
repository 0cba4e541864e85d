//! What people felt: how long each kind of operation took, in quiet minutes and in busy ones.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use crate::history::{End, Record, RecordKind};

/// Durations are counted in steps of this factor, from a millisecond on.
const STEP: f64 = 1.07;
const SHORTEST_SECONDS: f64 = 0.001;
/// A minute is busy if git used this share of the CPUs in one of its parts, or if this many operations were held up or would
/// have been.
const BUSY_SHARE: f64 = 0.75;
const PARTS: u64 = 30;
const PART_SECONDS: f64 = 60.0 / PARTS as f64;
const BUSY_HOLD_UPS: u32 = 5;

/// How many operations took each step's time.
type Counts = BTreeMap<u8, u64>;

#[derive(Default)]
struct Minute {
    cpu_seconds: [f32; PARTS as usize],
    hold_ups: u32,
    durations: Vec<StepCount>,
}

/// How many operations of one kind took one step's time.
struct StepCount {
    kind: RecordKind,
    step: u8,
    count: u32,
}

#[derive(Clone, Copy, Serialize)]
pub struct Durations {
    pub operations: u64,
    pub median_seconds: f64,
    pub p95_seconds: f64,
}

#[derive(Serialize)]
pub struct FeltRow {
    pub kind: RecordKind,
    pub quiet: Option<Durations>,
    pub busy: Option<Durations>,
}

/// By the minute since the epoch.
#[derive(Default)]
pub struct Felt(HashMap<u64, Minute>);

impl Durations {
    fn of(counts: &Counts) -> Option<Self> {
        let operations: u64 = counts.values().sum();
        let percentile = |share: f64| {
            let mut seen = 0;
            let (&step, _) = counts.iter().find(|&(_, count)| {
                seen += count;
                seen as f64 >= share * operations as f64
            })?;
            Some(SHORTEST_SECONDS * STEP.powi(step.into()))
        };
        Some(Self { operations, median_seconds: percentile(0.5)?, p95_seconds: percentile(0.95)? })
    }
}

impl FeltRow {
    fn operations(&self) -> u64 {
        [self.quiet, self.busy].iter().flatten().map(|durations| durations.operations).sum()
    }
}

impl Felt {
    /// Every record counts towards how busy the server was, also one that the report is not about.
    pub fn add_load(&mut self, record: &Record) {
        let first = record.time as u64 / 60;
        if record.waited_for.is_some() && !record.was_barred() {
            self.0.entry(first).or_default().hold_ups += 1;
        }
        // Work of over an hour is rare enough to be taken as ending after an hour.
        let ran = (record.duration.unwrap_or(0.0) - record.wait).clamp(SHORTEST_SECONDS, 3600.0);
        let (start, end) =
            ((record.time + record.wait) / PART_SECONDS, (record.time + record.wait + ran) / PART_SECONDS);
        let Some(cpu) = record.cpu else { return };
        for part in start as u64..=end as u64 {
            let share = (end.min(part as f64 + 1.0) - start.max(part as f64)) * PART_SECONDS / ran;
            self.0.entry(part / PARTS).or_default().cpu_seconds[(part % PARTS) as usize] +=
                (cpu * share) as f32;
        }
    }

    pub fn add(&mut self, record: &Record) {
        let has_ended_well = matches!(record.end, End::Done | End::Unknown) && !record.extra;
        if !has_ended_well || record.kind == RecordKind::Gc {
            return;
        }
        let Some(seconds) = record.duration else { return };
        let step = (seconds / SHORTEST_SECONDS).log(STEP).round() as u8;
        let durations = &mut self.0.entry(record.time as u64 / 60).or_default().durations;
        match durations.iter_mut().find(|known| known.kind == record.kind && known.step == step) {
            Some(known) => known.count += 1,
            None => durations.push(StepCount { kind: record.kind, step, count: 1 }),
        }
    }

    /// The commonest kinds first.
    pub fn rows(&self, cpus: f64) -> Vec<FeltRow> {
        let mut kinds: BTreeMap<RecordKind, [Counts; 2]> = BTreeMap::new();
        for minute in self.0.values() {
            let is_full = |&used: &f32| f64::from(used) >= BUSY_SHARE * PART_SECONDS * cpus;
            let is_busy = minute.cpu_seconds.iter().any(is_full) || minute.hold_ups >= BUSY_HOLD_UPS;
            for &StepCount { kind, step, count } in &minute.durations {
                let [quiet, busy] = kinds.entry(kind).or_default();
                let counts = if is_busy { busy } else { quiet };
                *counts.entry(step).or_default() += u64::from(count);
            }
        }
        let row = |(kind, [quiet, busy]): (RecordKind, [Counts; 2])| FeltRow {
            kind,
            quiet: Durations::of(&quiet),
            busy: Durations::of(&busy),
        };
        let mut rows: Vec<FeltRow> = kinds.into_iter().map(row).collect();
        rows.sort_by_key(|row| Reverse(row.operations()));
        rows
    }
}
