//! Load, queue and refusals over time.

use std::time::Duration;

use serde::Serialize;

use crate::history::Record;

pub const COLUMNS: usize = 48;
/// A peak is the mean of one step. Steps last a second, unless a column would have more than this many.
const MOST_STEPS: usize = 16_384;

/// One column.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Slice {
    /// When it starts, in Unix time.
    pub time: f64,
    /// The mean number of CPUs that git used, and of operations that waited.
    pub cpus: f64,
    pub queue: f64,
    /// The same, in its busiest second.
    pub peak_cpus: f64,
    pub peak_queue: f64,
    pub refused: u64,
}

/// A figure for each step, kept as its change from the step before, so that a long operation costs no more than a
/// short one.
struct Series(Vec<f64>);

impl Series {
    /// Adds `level` from the time `from` to the time `to`, both in steps.
    fn add(&mut self, from: f64, to: f64, level: f64) {
        for (time, change) in [(from, level), (to, -level)] {
            let time = time.clamp(0.0, (self.0.len() - 2) as f64);
            self.0[time as usize] += change * (1.0 - time.fract());
            self.0[time as usize + 1] += change * time.fract();
        }
    }

    /// The mean and the peak of each column.
    fn columns(&self, steps: usize) -> impl Iterator<Item = (f64, f64)> {
        let mut level = 0.0;
        self.0.chunks(steps).map(move |changes| {
            let mut sum = 0.0;
            let mut peak = 0.0_f64;
            for change in changes {
                level += change;
                // Rounding leaves a trace of what has been added and taken away again.
                let rounded = (level * 1e6).round().max(0.0) / 1e6;
                sum += rounded;
                peak = peak.max(rounded);
            }
            (sum / steps as f64, peak)
        })
    }
}

pub struct Timeline {
    start: f64,
    step_seconds: f64,
    steps_in_a_column: usize,
    cpus: Series,
    queue: Series,
    refused: [u64; COLUMNS],
}

impl Timeline {
    /// For the `span` that ends at the Unix time `now`.
    pub fn new(now: f64, span: Duration) -> Self {
        let column_seconds = span.as_secs_f64() / COLUMNS as f64;
        let steps_in_a_column = (column_seconds as usize).clamp(1, MOST_STEPS);
        let series = || Series(vec![0.0; COLUMNS * steps_in_a_column + 2]);
        Self {
            start: now - span.as_secs_f64(),
            step_seconds: column_seconds / steps_in_a_column as f64,
            steps_in_a_column,
            cpus: series(),
            queue: series(),
            refused: [0; COLUMNS],
        }
    }

    pub fn add(&mut self, record: &Record) {
        let step = |time: f64| (time - self.start) / self.step_seconds;
        let admitted = record.time + record.wait;
        let column = (step(admitted) as usize / self.steps_in_a_column).min(COLUMNS - 1);
        self.refused[column] += u64::from(record.was_refused());
        if record.waited_for.is_some() {
            self.queue.add(step(record.time), step(admitted), 1.0);
        }
        let Some(cpu) = record.cpu.filter(|&cpu| cpu > 0.0) else { return };
        // An operation with no duration is taken to have used one CPU.
        let running = record.duration.map_or(cpu, |duration| duration - record.wait).max(1e-3);
        self.cpus.add(step(admitted), step(admitted + running), cpu / running);
    }

    /// Each operation's CPU time is spread evenly over its run, which can add up to more than the `cpus` that there are.
    pub fn slices(&self, cpus: f64) -> Vec<Slice> {
        let steps = self.steps_in_a_column;
        let figures = self.cpus.columns(steps).zip(self.queue.columns(steps));
        let mut slices = Vec::new();
        for (column, ((mean_cpus, peak_cpus), (queue, peak_queue))) in (0..COLUMNS).zip(figures) {
            slices.push(Slice {
                time: self.start + (column * steps) as f64 * self.step_seconds,
                cpus: mean_cpus,
                queue,
                peak_cpus: peak_cpus.min(cpus),
                peak_queue: peak_queue.ceil(),
                refused: self.refused[column],
            });
        }
        slices
    }
}
