//! Drawing on the budget for a pack.

use std::cell::Cell;

use super::{Admission, Verdict};
use crate::history::notes::Would;
use crate::history::{End, RecordKind};
use crate::policy::entry::{Entry, State};
use crate::policy::pool::Pool;
use crate::pool::budgets::Purpose;
use crate::pool::connection::Standing;
use crate::pool::outcome::Refusal;
use crate::sys::clock::Moment;

impl Admission<'_> {
    /// Checks the budget as a pack stage begins, and counts a clone. Only now is a fetch known to be a clone.
    pub fn draw(&mut self, kind: RecordKind) -> Verdict {
        self.purpose = if kind == RecordKind::LazyFetch { Purpose::MaybeFiles } else { Purpose::Other };
        let may_have_budget = if self.first_entry.is_some() {
            self.notes.has_budget != 0
        } else {
            self.setup.config.has_budgets()
        };
        if !may_have_budget {
            return Verdict::Go;
        }
        let operation = self.operation.clone();
        let Ok(connection) = self.connection() else { return Verdict::Go };
        let Standing { membership, allowance: Some(allowance), .. } = connection.identify(&operation) else {
            return Verdict::Go;
        };
        let is_a_clone = matches!(kind, RecordKind::Clone | RecordKind::ShallowClone);
        let purpose = if is_a_clone { Purpose::Clone } else { self.purpose };
        let is_enforcing = self.is_enforcing();
        let own = Entry::new(
            self.first_entry.or(self.entry()).unwrap_or(0),
            Pool::Hosting,
            State::Waiting,
            Moment::now(),
        );
        self.class = membership.name;
        self.notes.has_budget = 1;
        // A transaction starts over if its table is replaced, and the clone must be charged only once.
        let is_drawn = Cell::new(false);
        let drawn = self.update(|transaction| {
            if is_drawn.get() {
                return Ok(None);
            }
            let overdraft = allowance.draw(transaction, &own, purpose)?;
            is_drawn.set(overdraft.is_none());
            let counters = &mut transaction.header.shared.pools[Pool::Hosting].interventions;
            match overdraft {
                Some(_) if is_enforcing => counters.over_budget += 1,
                Some(_) => counters.would_refuse += 1,
                None => {}
            }
            Ok(overdraft)
        });
        let Some(overdraft) = drawn else { return Verdict::Go };
        match overdraft {
            Some(overdraft) if is_enforcing => {
                self.note_end(End::OverBudget);
                self.refusal = Some(overdraft.into());
                return Verdict::Refuse(Refusal::from(overdraft).to_string());
            }
            Some(_) => self.notes.note_would(Would::Refuse),
            None => self.notes.has_drawn_a_clone = is_a_clone.into(),
        }
        Verdict::Go
    }
}
