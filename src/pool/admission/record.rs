//! What an operation leaves behind: its notes, its record, and a line in the log for each decision.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;

use super::Admission;
use crate::history::notes::unseen_cpu;
use crate::history::{End, RecordKind, seconds};
use crate::host::accounts::Accounts;
use crate::log::ledger::Topic;
use crate::policy::machine::{Decision, Event};
use crate::policy::operation::{Operation, Stage};
use crate::policy::pool::Pool;
use crate::pool::outcome::Outcome;
use crate::pool::request::Request;
use crate::sys::process::{children_peak_memory, family_cpu, own_cpu};
use crate::text::printable;

impl Admission<'_> {
    /// Makes this the last stage of the operation that began with `first_entry`, and notes its `kind`.
    pub fn continue_from(&mut self, first_entry: Option<u64>, kind: RecordKind) {
        self.first_entry = first_entry;
        self.notes.kind = kind as u8;
        if let Some(notes) = first_entry.and_then(|id| self.connection().ok()?.notes_of(id)) {
            self.class = notes.class();
            self.notes.has_budget = notes.has_budget;
            self.waited_before = Duration::from_micros(notes.waited_micros);
            self.overhead_before = Duration::from_micros(notes.overhead_micros.into());
        }
    }

    pub fn note_end(&mut self, end: End) {
        self.notes.note_end(end);
    }

    pub fn count_a_seed(&mut self) {
        self.update(|transaction| {
            transaction.header.seeds.made += 1;
            Ok(())
        });
    }

    /// Records the operation. `cpu` is that of all its processes if it has run, and ours is taken off here.
    pub fn finish(&mut self, cpu: Option<Duration>) {
        let (mut record, began) = (std::mem::take(&mut self.record), own_cpu());
        let overhead = self.overhead_before + Duration::from_micros(self.notes.overhead_micros.into());
        record.cpu = cpu.map(|cpu| seconds(cpu.saturating_sub(overhead)));
        record.memory = cpu.and_then(|_| children_peak_memory());
        let is_done = self.notes.end == End::Done as u8;
        let (ticket, memory) = (self.entry(), self.most_memory);
        let (entry, has_budget) = (self.first_entry.or(ticket), self.notes.has_budget != 0);
        let Some(first) = self.update(|transaction| {
            transaction.header.count_for_the_cache(&record, is_done);
            if is_done && let Some((id, cpu)) = ticket.zip(cpu) {
                transaction.step_on(id, |seat| Event::Finished {
                    seat,
                    cpu_ms: cpu.as_millis() as u32,
                    memory,
                })?;
            }
            for id in [ticket, entry].into_iter().flatten().filter(|_| has_budget) {
                transaction.step_on(id, Event::Billed)?;
            }
            Ok(entry.and_then(|id| transaction.note(id, |notes| notes.is_recorded = 1)))
        }) else {
            return;
        };
        let mut notes = self.notes.with_names(&self.operation, &self.class);
        match (self.first_entry, first) {
            (Some(_), Some(first)) => notes.continue_from(&first),
            // The first entry has gone, so the operation was recorded when it went.
            (Some(_), None) => record.extra = true,
            (None, _) => {}
        }
        let ends = unseen_cpu(1 + u32::from(self.first_entry.is_some()));
        record.duration = Some(seconds(notes.age()));
        record.overhead = Some(seconds(self.overhead_before + own_cpu().saturating_sub(began) + ends));
        if let Some(connection) = &self.connection {
            connection.publish(notes, record);
        }
    }

    /// Records a poll that has run as this process's child. The polls that have no meter are taken to cost what that child did.
    pub fn finish_as_the_meter(&mut self, is_done: bool) {
        self.note_end(if is_done { End::Done } else { End::Failed });
        self.record.form = Some(self.operation.cost_key());
        self.notes.overhead_micros = own_cpu().as_micros() as u32;
        self.finish(Some(family_cpu()));
    }

    /// Makes this a step of the push that began with `first_entry`.
    pub fn step_into(&mut self, first_entry: u64) {
        self.first_entry = Some(first_entry);
        if let Some(notes) = self.connection().ok().and_then(|connection| connection.notes_of(first_entry)) {
            self.waited_before = Duration::from_micros(notes.waited_micros);
        }
    }

    /// Ends that step. The push's first entry counts again, and takes in its notes. `service` has the `cpu_times` of its
    /// `receive-pack`.
    pub fn step_out(&mut self, service: [Duration; 2]) {
        let (Some(first), own, memory) = (self.first_entry, self.notes, self.most_memory) else { return };
        let ticket = self.tickets.pop();
        let cpu = family_cpu();
        let cpu_ms = cpu.as_millis() as u32;
        self.update(|transaction| {
            if let Some(ticket) = ticket {
                transaction.step_on(ticket.id, |seat| Event::Finished { seat, cpu_ms, memory })?;
                transaction.step_on(ticket.id, Event::Left)?;
                transaction.tickets.give_back(ticket.pool, ticket.id);
            }
            transaction.step_on(first, |seat| Event::Resumed { seat, cpu_ms })?;
            transaction.schedule()?;
            transaction.note(first, |notes| {
                notes.note_cpu(service[1] + cpu);
                notes.steps_millis += cpu.as_micros().div_ceil(1000) as u32;
                notes.note_cpu_of_push(service);
                notes.memory = notes.memory.max(children_peak_memory().unwrap_or(0));
                notes.take_in_step(&own);
            });
            Ok(())
        });
    }

    pub(super) fn log(&self, request: &Request, pool: Pool, outcome: &Result<Outcome>) {
        let name: &str = match outcome {
            Ok(Outcome::Admitted(_)) => "admitted",
            Ok(Outcome::Covered) if request.stage != Stage::Connect => return,
            Ok(Outcome::Covered) => "nested",
            Ok(Outcome::Refused(refusal)) => refusal.reason.into(),
            Ok(Outcome::Left) if !request.may_wait || request.stage == Stage::Follow => return,
            Ok(Outcome::Left) => "left",
            Err(_) => "error",
        };
        let Operation { id, client, uid, repo, .. } = request.operation;
        let service = request.stage.shown_service(&request.operation.service);
        let client = || if client.is_empty() { Accounts::read().name(*uid) } else { printable(client) };
        let recorded = self.setup.log().record("decision", || {
            json!({
                "operation": id.to_string(),
                "pid": std::process::id(),
                "pool": pool.name(),
                "service": service,
                "client": client(),
                "repository": printable(repo),
                "wait": request.arrived.elapsed().as_micros() as f64 / 1e6,
                "outcome": name,
                "class": self.class,
                "would": self.spared.map(Decision::describe),
            })
        });
        if !recorded && let Ok(Outcome::Refused(refusal)) = outcome {
            let message = format!(
                "refused {service} of {} for {} in {}: {refusal}",
                printable(repo),
                client(),
                pool.name()
            );
            self.setup.log().to_syslog(Topic::Refusal, &message);
        }
    }
}
