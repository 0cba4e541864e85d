//! Records, added up by one of their names.

use std::collections::HashMap;

use serde::Serialize;

use crate::history::{Record, RecordKind};
use crate::text::printable;

/// With more names than this, the lesser half are added up as one.
const MOST: usize = 40_000;
pub const OTHERS: &str = "(others)";

#[derive(Clone, Copy, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum By {
    Client,
    Repo,
    Class,
    Kind,
    Agent,
}

impl By {
    pub fn name<'a>(self, record: &'a Record) -> &'a str {
        match self {
            Self::Client => &record.client,
            Self::Repo => &record.repo,
            Self::Class => &record.class,
            Self::Kind => record.kind.into(),
            Self::Agent => record.agent.as_deref().unwrap_or_default(),
        }
    }
}

/// Something that is kept for each name.
pub trait Aggregate: Default {
    fn add(&mut self, record: &Record);

    /// How much this name matters. Of the names that matter least, only what [`Aggregate::absorb`] takes is kept.
    fn weight(&self) -> f64;

    fn absorb(&mut self, _other: Self) {}
}

#[derive(Default)]
pub struct Groups<T>(HashMap<Box<str>, T>);

impl<T: Aggregate> Groups<T> {
    pub fn add(&mut self, name: &str, record: &Record) {
        if let Some(aggregate) = self.0.get_mut(name) {
            return aggregate.add(record);
        }
        if self.0.len() >= MOST {
            let mut all: Vec<(Box<str>, T)> = self.0.drain().collect();
            all.select_nth_unstable_by(MOST / 2, |a, b| b.1.weight().total_cmp(&a.1.weight()));
            let lesser = all.split_off(MOST / 2);
            self.0.extend(all);
            let others = self.0.entry(OTHERS.into()).or_default();
            for (_, aggregate) in lesser {
                others.absorb(aggregate);
            }
        }
        self.0.entry(name.into()).or_default().add(record);
    }

    /// The weightiest first. The names are safe to show, whoever wrote the file.
    pub fn sorted(&self) -> Vec<(String, &T)> {
        let mut all: Vec<(String, &T)> =
            self.0.iter().map(|(name, aggregate)| (printable(name.as_bytes()), aggregate)).collect();
        all.sort_by(|a, b| b.1.weight().total_cmp(&a.1.weight()).then_with(|| a.0.cmp(&b.0)));
        all
    }
}

/// A figure is `None` if no operation's is known.
#[derive(Clone, Default, Serialize)]
pub struct Row {
    pub operations: u64,
    pub cpu_seconds: Option<f64>,
    /// The operations whose CPU time is unknown, or known only in part.
    pub unmeasured: u64,
    pub peak_memory_bytes: Option<u64>,
    pub bytes: Option<u64>,
    pub wait_seconds: f64,
    pub longest_wait_seconds: f64,
    pub refused: u64,
}

impl Aggregate for Row {
    fn add(&mut self, record: &Record) {
        self.absorb(Self {
            operations: (!record.extra).into(),
            cpu_seconds: record.cpu.map(|cpu| cpu + record.overhead.unwrap_or(0.0)),
            unmeasured: (record.cpu.is_none() || record.at_least).into(),
            peak_memory_bytes: record.memory,
            bytes: record.bytes,
            wait_seconds: record.wait,
            longest_wait_seconds: record.wait,
            refused: record.was_refused().into(),
        });
    }

    /// The number of operations only orders the rows whose CPU time is unknown, and those come last.
    fn weight(&self) -> f64 {
        self.cpu_seconds.unwrap_or(-1.0 / (1 + self.operations) as f64)
    }

    fn absorb(&mut self, other: Self) {
        self.operations += other.operations;
        self.cpu_seconds = self.cpu_seconds.into_iter().chain(other.cpu_seconds).reduce(|a, b| a + b);
        self.unmeasured += other.unmeasured;
        self.peak_memory_bytes = self.peak_memory_bytes.max(other.peak_memory_bytes);
        self.bytes = self.bytes.into_iter().chain(other.bytes).reduce(u64::saturating_add);
        self.wait_seconds += other.wait_seconds;
        self.longest_wait_seconds = self.longest_wait_seconds.max(other.longest_wait_seconds);
        self.refused += other.refused;
    }
}

/// How one client behaves.
#[derive(Default)]
pub struct Habits {
    pub operations: u64,
    pub polls: u64,
    pub clones: u64,
    /// The first few different values of `via`, and digests of the first few repositories.
    pub vias: Few,
    pub repos: Few,
    pub class: Box<str>,
    /// When its last operation arrived.
    pub last_seen: f64,
}

/// Counts different values, up to a handful.
#[derive(Default)]
pub struct Few([u32; Few::MOST]);

impl Few {
    pub const MOST: usize = 5;

    fn add(&mut self, value: u32) {
        if let Some(slot) = self.0.iter_mut().find(|slot| [0, value].contains(slot)) {
            *slot = value;
        }
    }

    pub fn is_full(&self) -> bool {
        !self.0.contains(&0)
    }
}

impl Aggregate for Habits {
    fn add(&mut self, record: &Record) {
        self.operations += 1;
        self.last_seen = self.last_seen.max(record.time);
        self.polls += u64::from(record.kind == RecordKind::Listing);
        self.clones += u64::from(matches!(record.kind, RecordKind::Clone | RecordKind::ShallowClone));
        self.vias.add(record.via.unwrap_or(0));
        if !self.repos.is_full() {
            self.repos.add(crc32fast::hash(record.repo.as_bytes()));
        }
        if *self.class != *record.class {
            self.class = record.class.as_ref().into();
        }
    }

    fn weight(&self) -> f64 {
        self.operations as f64
    }
}

/// The full clones of one repository for which a pack was built.
#[derive(Default)]
pub struct Clones {
    pub count: u64,
    pub cpu_seconds: f64,
    pub bytes: u64,
}

impl Aggregate for Clones {
    fn add(&mut self, record: &Record) {
        self.bytes += record.bytes.unwrap_or(0);
        self.count += 1;
        self.cpu_seconds += record.cpu.unwrap_or(0.0);
    }

    fn weight(&self) -> f64 {
        self.cpu_seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endless_names_are_bounded_and_lose_neither_the_total_nor_the_leader() {
        let mut groups = Groups::<Row>::default();
        groups.add("leader", &Record { cpu: Some(1e6), ..Record::default() });
        for name in 0..3 * MOST {
            groups.add(&name.to_string(), &Record { cpu: Some(1.0), ..Record::default() });
        }
        let rows = groups.sorted();
        assert!(rows.len() <= MOST && rows[0].0 == "leader");
        assert_eq!(rows.iter().map(|(_, row)| row.operations).sum::<u64>(), 1 + 3 * MOST as u64);
    }
}
