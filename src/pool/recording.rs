//! Recording the operations whose own process has not seen their end.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;

use super::connection::Connection;
use crate::history::notes::unseen_cpu;
use crate::history::{End, Record, seconds};
use crate::policy::machine::Event;
use crate::sys::process::own_cpu;

/// `receive-pack`, the runners of its two steps, and the three processes that see whether a gc is due. One of those starts
/// unseen too, which counts as two ends.
const UNSEEN_ENDS_OF_A_PUSH: u32 = 8;

/// Records every operation that has ended unseen. The entries that were just seen `alive` are not checked again,
/// which keeps the lock short.
pub fn record_ended(connection: &mut Connection, alive: &HashSet<u64>) -> Result<()> {
    connection.administer(|transaction| {
        transaction.reap_all(|entry| !alive.contains(&entry.id))?;
        transaction.record_ended()
    })
}

/// Records the push `id`, given the `cpu_times` of its `receive-pack`.
pub fn record_push(connection: &mut Connection, id: u64, cpu: [Duration; 2]) -> Result<()> {
    let notes = connection.transact(|transaction| {
        let notes = transaction.note(id, |notes| {
            notes.note_cpu_of_push(cpu);
            notes.is_recorded += 1;
        });
        let notes = notes.filter(|notes| notes.is_recorded == 1);
        if notes.is_some() {
            transaction.step_on(id, |seat| Event::Finished {
                seat,
                cpu_ms: cpu[1].as_millis() as u32,
                memory: 0,
            })?;
            transaction.step_on(id, Event::Billed)?;
        }
        Ok(notes)
    })?;
    if let Some(mut notes) = notes {
        notes.note_end(End::Done);
        let record = Record {
            cpu: Some(seconds(Duration::from_micros(notes.cpu_micros))),
            duration: Some(seconds(notes.age())),
            overhead: Some(seconds(own_cpu() + unseen_cpu(UNSEEN_ENDS_OF_A_PUSH))),
            ..Record::default()
        };
        connection.publish(notes, record);
    }
    Ok(())
}
