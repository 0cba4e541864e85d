//! An entry as it is stored in its seat.

use bytemuck::{Pod, Zeroable};

use super::tickets::{pool_code, pool_of_code};
use crate::policy::class::{Class, Priority};
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::operation::{Kind, Stage};
use crate::sys::clock::Moment;

/// All but the checksum is zero in an empty seat.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Record {
    id: u64,
    since: Moment,
    client: u32,
    repo: u32,
    pid: u32,
    activity: u32,
    active_at_ms: u32,
    cost_key: u32,
    overhead_ms: u32,
    least_ms: u32,
    cpu_ms: u32,
    measured_at_ms: u32,
    memory_mib: u32,
    charged_ms: u32,
    class_max: u16,
    flags: u16,
    class: u8,
    priority: u8,
    niceness: u8,
    pool: u8,
    state: u8,
    kind: u8,
    stage: u8,
    demand: u8,
    passes: u8,
    spare: [u8; 47],
    checksum: u32,
}

// A power of two, so that no record crosses a page.
const _: () = assert!(size_of::<Record>() == 128);

/// A record that fails its checksum, or has a value that this version does not know.
#[derive(Debug, PartialEq)]
pub struct Damaged;

impl Record {
    fn right_checksum(&self) -> u32 {
        crc32fast::hash(&bytemuck::bytes_of(self)[..std::mem::offset_of!(Self, checksum)])
    }

    pub fn encode(entry: Option<&Entry>) -> Self {
        let record = entry.map_or_else(Self::zeroed, |entry| Self {
            id: entry.id,
            overhead_ms: entry.overhead_ms,
            least_ms: entry.least_ms,
            measured_at_ms: entry.measured_at_ms,
            memory_mib: entry.memory_mib,
            charged_ms: entry.charged_ms,
            demand: entry.demand,
            passes: entry.passes,
            since: entry.since,
            client: entry.client,
            repo: entry.repo.map_or(0, u32::from),
            pid: entry.pid,
            activity: entry.activity,
            active_at_ms: entry.active_at_ms,
            cost_key: entry.cost_key,
            cpu_ms: entry.cpu_ms,
            class_max: entry.class.max,
            class: entry.class.number,
            priority: entry.class.priority as u8,
            niceness: entry.niceness,
            pool: pool_code(entry.pool),
            state: entry.state as u8,
            kind: entry.kind as u8,
            stage: entry.stage as u8,
            flags: entry.flags.bits(),
            ..Self::zeroed()
        });
        Self { checksum: record.right_checksum(), ..record }
    }

    pub fn decode(&self) -> Result<Option<Entry>, Damaged> {
        match self.state {
            _ if self.checksum != self.right_checksum() => Err(Damaged),
            0 => Ok(None),
            _ => self.entry().map(Some).ok_or(Damaged),
        }
    }

    fn entry(&self) -> Option<Entry> {
        Some(Entry {
            id: self.id,
            pool: pool_of_code(self.pool)?,
            state: State::from_repr(self.state)?,
            kind: Kind::from_repr(self.kind)?,
            stage: Stage::from_repr(self.stage)?,
            class: Class {
                number: self.class,
                priority: Priority::from_repr(self.priority)?,
                max: self.class_max,
            },
            flags: Flags::from_bits(self.flags)?,
            overhead_ms: self.overhead_ms,
            least_ms: self.least_ms,
            measured_at_ms: self.measured_at_ms,
            memory_mib: self.memory_mib,
            charged_ms: self.charged_ms,
            demand: self.demand,
            passes: self.passes,
            client: self.client,
            repo: self.repo.try_into().ok(),
            pid: self.pid,
            since: self.since,
            activity: self.activity,
            active_at_ms: self.active_at_ms,
            cost_key: self.cost_key,
            cpu_ms: self.cpu_ms,
            niceness: self.niceness,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::pool::Pool;

    fn entry() -> Entry {
        Entry {
            repo: 5.try_into().ok(),
            class: Class { number: 200, priority: Priority::High, max: 900 },
            niceness: 15,
            memory_mib: u32::MAX,
            flags: Flags::CONTINUES,
            ..Entry::new(7, Pool::Hosting, State::Stalled, Moment(9))
        }
    }

    #[test]
    fn an_entry_comes_back_as_it_was_stored() {
        for stored in [None, Some(entry())] {
            assert_eq!(Record::encode(stored.as_ref()).decode(), Ok(stored));
        }
    }

    #[test]
    fn zeros_a_flipped_bit_and_an_unknown_value_are_damage() {
        let sound = Record::encode(Some(&entry()));
        let unknown =
            [Record { state: 15, ..sound }, Record { pool: 4, ..sound }, Record { stage: 5, ..sound }];
        let sealed = unknown.map(|record| Record { checksum: record.right_checksum(), ..record });
        for record in sealed.into_iter().chain([Record::zeroed(), Record { id: 6, ..sound }]) {
            assert_eq!(record.decode(), Err(Damaged));
        }
    }
}
