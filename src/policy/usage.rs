//! What the holders of a pool take up, counted in each of the ways that the scheduler bounds.

use std::collections::BTreeMap;

use super::class::Priority;
use super::entry::{Entry, Flags};
use super::headroom::Room;

#[derive(Default)]
pub struct Counts(BTreeMap<u32, u32>);

impl Counts {
    pub fn add(&mut self, key: impl Into<u32>) -> u32 {
        *self.0.entry(key.into()).and_modify(|count| *count += 1).or_insert(1)
    }

    /// The only key that has been counted, if there is just one.
    pub fn sole_key(&self) -> Option<u32> {
        self.0.keys().next().copied().filter(|_| self.0.len() == 1)
    }

    pub fn of(&self, key: impl Into<u32>) -> u32 {
        self.0.get(&key.into()).copied().unwrap_or(0)
    }
}

/// Pushes and everything else are counted apart, so that neither can use up the other's share.
#[derive(Default)]
pub struct Lane {
    /// Holders that count against the maximum.
    pub regular: u32,
    /// Small holders that are busy above the limit.
    pub small: u32,
    pub by_client: Counts,
    pub by_repo: Counts,
    pub by_class: Counts,
}

pub struct Usage {
    /// Holders that count against the limit, and those of them that are costly.
    pub busy: u32,
    pub costly: u32,
    pub lanes: [Lane; 2],
    pub regular_by_client: Counts,
    pub small_by_kind: Counts,
    /// Idle holders that count against neither the limit nor the maximum.
    pub spare: u32,
    pub spare_by_client: Counts,
    /// Of the holders that count against the maximum.
    pub highest: Priority,
    pub room: Room,
    /// Whether one is running, in any pool.
    pub has_a_push: bool,
}

impl Usage {
    pub fn new(room: Room) -> Self {
        let (lanes, regular_by_client, small_by_kind, spare_by_client) = Default::default();
        Self {
            busy: 0,
            costly: 0,
            lanes,
            regular_by_client,
            small_by_kind,
            spare: 0,
            spare_by_client,
            highest: Priority::Low,
            room,
            has_a_push: false,
        }
    }

    pub fn regular(&self) -> u32 {
        self.lanes.iter().map(|lane| lane.regular).sum()
    }

    /// Counts a holder in `lane`, which is expected to grow to `bytes`.
    pub fn add(&mut self, holder: &Entry, lane: usize, bytes: u64) {
        let (lane, is_idle, is_small) =
            (&mut self.lanes[lane], holder.is(Flags::IDLE), holder.is(Flags::SMALL));
        if !is_idle {
            self.room.take(holder, bytes);
        }
        if !holder.is_dormant() {
            lane.by_client.add(holder.client);
            holder.repo.map(|repo| lane.by_repo.add(repo));
            if holder.class.number > 0 {
                lane.by_class.add(holder.class.number);
            }
        }
        if holder.is_dormant() || is_small && is_idle {
            self.spare += 1;
            self.spare_by_client.add(holder.client);
        } else if is_small {
            lane.small += 1;
            self.small_by_kind.add(holder.cost_key);
        } else {
            lane.regular += 1;
            self.highest = self.highest.max(holder.class.priority);
            self.regular_by_client.add(holder.client);
            self.busy += u32::from(!is_idle);
            self.costly += u32::from(!is_idle && holder.is(Flags::COSTLY));
        }
    }
}
