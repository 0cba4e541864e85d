//! The CPU time of polls. Only a sample of them is measured, and the rest are taken to cost what those did.

use std::collections::HashMap;

use crate::history::{Record, RecordKind};

/// The map starts afresh at this size.
const MOST: usize = 100_000;

#[derive(Clone, Copy, Default)]
struct MeanCpu {
    sum: f64,
    count: u32,
}

#[derive(Default)]
pub struct Polls {
    by_form: HashMap<u32, MeanCpu>,
    of_all: MeanCpu,
}

impl Polls {
    /// For a poll that was not measured, what it is likely to have cost.
    pub fn estimate(&mut self, record: &Record) -> Option<f64> {
        let form = record.form.filter(|_| record.kind == RecordKind::Listing && !record.was_refused())?;
        if let Some(cpu) = record.cpu.filter(|_| !record.at_least) {
            if self.by_form.len() >= MOST {
                self.by_form.clear();
            }
            for mean in [self.by_form.entry(form).or_default(), &mut self.of_all] {
                mean.sum += cpu;
                mean.count += 1;
            }
            return None;
        }
        let MeanCpu { sum, count } = self.by_form.get(&form).copied().unwrap_or(self.of_all);
        (count > 0).then(|| (sum / f64::from(count)).max(record.cpu.unwrap_or(0.0)))
    }
}
