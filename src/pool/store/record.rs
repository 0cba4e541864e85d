//! An entry as it is stored in its seat.

use bytemuck::{Pod, Zeroable};

use super::tickets::{pool_code, pool_of_code};
use crate::policy::class::{Class, Priority};
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::operation::{Kind, Stage};
use crate::policy::size::RoughSize;
use crate::sys::clock::Moment;

/// All but the checksum is zero in an empty seat.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Record {
    id: u64,
    turn: u64,
    since: Moment,
    client: u32,
    repo: u32,
    pid: u32,
    activity: u32,
    active_at_ms: u32,
    cost_key: u32,
    cpu_ms: u32,
    class_max: u16,
    class: u8,
    /// Each has two values, one in each half.
    priority_and_niceness: u8,
    pool_and_state: u8,
    kind_and_stage: u8,
    /// The last is the lowest bit.
    memory_and_is_cgi: u8,
    flags: u8,
    checksum: u32,
}

// A power of two, so that no record crosses a page.
const _: () = assert!(size_of::<Record>() == 64 && std::mem::offset_of!(Record, checksum) == 60);

/// A record that fails its checksum, or has a value that this version does not know.
#[derive(Debug, PartialEq)]
pub struct Damaged;

/// A sum of products that do not depend on each other, since a long queue is summed in every
/// transaction. It is never 0, so that a stretch of zeros does not pass for data.
#[inline]
pub fn checksum(words: &[u64]) -> u32 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let weight = |index: usize| GOLDEN.rotate_left(index as u32 * 7).wrapping_mul(index as u64 + 1) | 1;
    let products = words.iter().enumerate().map(|(index, word)| word.wrapping_mul(weight(index)));
    (products.fold(GOLDEN, u64::wrapping_add) >> 32) as u32 | 1
}

fn join(high: u8, low: u8) -> u8 {
    high << 4 | low
}

impl Record {
    #[inline]
    fn right_checksum(&self) -> u32 {
        let mut words: [u64; 8] = bytemuck::cast(*self);
        // The checksum itself is the last four bytes.
        words[7] &= u64::from_ne_bytes([0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0]);
        checksum(&words)
    }

    pub fn encode(entry: Option<&Entry>) -> Self {
        let record = entry.map_or_else(Self::zeroed, |entry| Self {
            id: entry.id,
            turn: entry.turn,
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
            memory_and_is_cgi: entry.memory.0 << 1 | u8::from(entry.is_cgi),
            priority_and_niceness: join(entry.class.priority as u8, entry.niceness),
            pool_and_state: join(pool_code(entry.pool), entry.state as u8),
            kind_and_stage: join(entry.kind as u8, entry.stage as u8),
            flags: entry.flags.bits(),
            ..Self::zeroed()
        });
        Self { checksum: record.right_checksum(), ..record }
    }

    #[inline]
    pub fn decode(&self) -> Result<Option<Entry>, Damaged> {
        match self.pool_and_state {
            _ if self.checksum != self.right_checksum() => Err(Damaged),
            0 => Ok(None),
            _ => self.entry().map(Some).ok_or(Damaged),
        }
    }

    #[inline]
    fn entry(&self) -> Option<Entry> {
        Some(Entry {
            id: self.id,
            pool: pool_of_code(self.pool_and_state >> 4)?,
            state: State::from_repr(self.pool_and_state & 15)?,
            kind: Kind::from_repr(self.kind_and_stage >> 4)?,
            stage: Stage::from_repr(self.kind_and_stage & 15)?,
            class: Class {
                number: self.class,
                priority: Priority::from_repr(self.priority_and_niceness >> 4)?,
                max: self.class_max,
            },
            flags: Flags::from_bits(self.flags)?,
            is_cgi: self.memory_and_is_cgi & 1 != 0,
            memory: RoughSize(self.memory_and_is_cgi >> 1),
            turn: self.turn,
            client: self.client,
            repo: self.repo.try_into().ok(),
            pid: self.pid,
            since: self.since,
            activity: self.activity,
            active_at_ms: self.active_at_ms,
            cost_key: self.cost_key,
            cpu_ms: self.cpu_ms,
            niceness: self.priority_and_niceness & 15,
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
            is_cgi: true,
            memory: RoughSize::of(u64::MAX),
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
        let unknown = [
            Record { pool_and_state: 0x2f, ..sound },
            Record { pool_and_state: 0x41, ..sound },
            Record { kind_and_stage: 4, ..sound },
        ];
        let sealed = unknown.map(|record| Record { checksum: record.right_checksum(), ..record });
        for record in sealed.into_iter().chain([Record::zeroed(), Record { id: 6, ..sound }]) {
            assert_eq!(record.decode(), Err(Damaged));
        }
    }
}
