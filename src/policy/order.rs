//! Whose turn it is. Each client and each repository is a flow, and the flows that have used least lately go first.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::class::Priority;
use super::entry::Entry;
use super::operation::short_key;
use crate::sys::clock::Moment;

/// Recent use halves this often.
const HALF_LIFE: Duration = Duration::from_secs(30);
/// The oldest waiter of each priority is passed over for at most this many tickets.
pub const MOST_PASSES: u8 = 7;
/// The least that a ticket is charged, so that a flood of tiny requests counts too.
pub const LEAST_CHARGE_MS: u32 = 10;
const SETS: usize = 127;
const WAYS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Flow {
    key: u32,
    cpu_ms: u32,
}

/// If there are too many flows, those that have used least are forgotten. So no number of newcomers washes out a debt.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Flows {
    halved: Moment,
    sets: [[Flow; WAYS]; SETS],
}

/// A waiter's place: the least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    is_not_overdue: bool,
    priority: Reverse<Priority>,
    cpu_ms: u64,
    id: u64,
}

impl Turn {
    /// The same, for a waiter that is urgent. Of those, the first to come is the first served.
    pub fn when_urgent(self) -> Self {
        Self { cpu_ms: 0, ..self }
    }

    /// The same, but equal for two waiters who differ only in when they came.
    pub fn regardless_of_age(self) -> Self {
        Self { is_not_overdue: true, id: 0, ..self }
    }
}

/// A repository's key is inverted, because a client and a repository may have the same name.
fn keys(entry: &Entry) -> impl Iterator<Item = u32> {
    [Some(entry.client), entry.repo.map(|repo| !repo.get())].into_iter().flatten()
}

impl Flows {
    fn used_ms(&self, key: u32) -> u32 {
        self.sets[key as usize % SETS].iter().find(|flow| flow.key == key).map_or(0, |flow| flow.cpu_ms)
    }

    /// What the client of `entry` or its repository has used lately, whichever is more.
    pub fn most_used_ms(&self, entry: &Entry) -> u32 {
        keys(entry).map(|key| self.used_ms(key)).max().unwrap_or(0)
    }

    /// For an entry that is expected to need `size_ms`. What it has used itself is part of that.
    pub fn turn(&self, entry: &Entry, size_ms: u32) -> Turn {
        let used = |key: u32| u64::from(self.used_ms(key).saturating_sub(entry.charged_ms));
        Turn {
            is_not_overdue: entry.passes < MOST_PASSES,
            priority: Reverse(entry.class.priority),
            cpu_ms: keys(entry).map(used).sum::<u64>() + u64::from(size_ms),
            id: entry.id,
        }
    }

    /// The ids of `waiters`, each of which comes with its size, as they would be served if nobody else came.
    pub fn expected_order<'a>(&self, waiters: impl Iterator<Item = (&'a Entry, u32)>) -> Vec<u64> {
        let mut waiters: Vec<_> = waiters.collect();
        waiters.sort_by_key(|(entry, _)| entry.id);
        let mut owed = BTreeMap::<u32, u32>::new();
        let mut turns = Vec::new();
        for (entry, size_ms) in waiters {
            let mut total_ms = size_ms;
            for key in keys(entry) {
                let owed_ms = owed.entry(key).or_default();
                total_ms = total_ms.saturating_add(*owed_ms);
                *owed_ms = owed_ms.saturating_add(size_ms.max(LEAST_CHARGE_MS));
            }
            turns.push(self.turn(entry, total_ms));
        }
        turns.sort_unstable();
        turns.into_iter().map(|turn| turn.id).collect()
    }

    pub fn forget(&mut self, client: &str) {
        let key = short_key(client.as_bytes());
        for flow in self.sets[key as usize % SETS].iter_mut().filter(|flow| flow.key == key) {
            *flow = Flow::zeroed();
        }
    }

    /// Charges the flows of `entry` with as much of `cpu_ms` as they have not been charged for it yet.
    pub fn charge(&mut self, entry: &mut Entry, cpu_ms: u32, now: Moment) {
        let halvings = now.since(self.halved).as_secs() / HALF_LIFE.as_secs();
        if halvings > 0 {
            self.halved = now;
            for flow in self.sets.as_flattened_mut() {
                flow.cpu_ms = flow.cpu_ms.unbounded_shr(halvings.min(32) as u32);
            }
        }
        let more = cpu_ms.saturating_sub(entry.charged_ms);
        if more == 0 {
            return;
        }
        entry.charged_ms += more;
        for key in keys(entry) {
            let set = self.sets[key as usize % SETS].iter_mut();
            let Some(flow) = set.min_by_key(|flow| (flow.key != key, flow.cpu_ms)) else { continue };
            let before = if flow.key == key { flow.cpu_ms } else { 0 };
            *flow = Flow { key, cpu_ms: before.saturating_add(more) };
        }
    }
}
