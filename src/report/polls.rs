//! The CPU time of polls. Only a sample of them is measured, and the rest are taken to cost what those did.

use std::collections::HashMap;

use crate::history::{Record, RecordKind};

/// The map starts afresh at this size.
const MOST_FORMS: usize = 100_000;

#[derive(Clone, Copy, Default)]
struct MeanCpu {
    sum: f64,
    count: u32,
}

impl MeanCpu {
    fn add(&mut self, cpu: f64) {
        self.sum += cpu;
        self.count += 1;
    }
}

#[derive(Default)]
pub struct Polls {
    by_form: HashMap<u32, MeanCpu>,
    of_all: MeanCpu,
}

impl Polls {
    /// For a poll that was not measured, what it is likely to have cost. A poll that was measured adds to the means instead.
    pub fn estimate(&mut self, record: &Record) -> Option<f64> {
        if record.kind != RecordKind::Listing || record.was_refused() {
            return None;
        }
        let form = record.form?;
        if let Some(cpu) = record.cpu
            && !record.at_least
        {
            if self.by_form.len() >= MOST_FORMS {
                self.by_form.clear();
            }
            self.by_form.entry(form).or_default().add(cpu);
            self.of_all.add(cpu);
            return None;
        }
        let MeanCpu { sum, count } = self.by_form.get(&form).copied().unwrap_or(self.of_all);
        (count > 0).then(|| (sum / f64::from(count)).max(record.cpu.unwrap_or(0.0)))
    }
}
