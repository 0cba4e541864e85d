//! Checking work against the budget of its class, and charging it.

use std::io;

use super::accounting::Finished;
use super::driver::Transaction;
use crate::history::balances::{Balances, Payer};
use crate::history::{End, Record};
use crate::host::accounts::Accounts;
use crate::log::ledger::Topic;
use crate::policy::budget::{Budget, Overdraft, in_flight};
use crate::policy::entry::Entry;
use crate::setup::Setup;
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;

/// A budget, and the balance in it that an operation draws on.
#[derive(Clone)]
pub struct Allowance {
    pub budget: Budget,
    pub payer: Payer,
    /// The size of the operation's repository, if the budget limits bytes.
    pub repository_bytes: u64,
}

/// What a request is for, as far as a budget cares.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A clone that is yet to be counted.
    Clone,
    /// A request that may be for the files of a partial clone: a lazy fetch, or one that has yet to say what it wants.
    MaybeFiles,
    Other,
}

impl Allowance {
    /// `None` if the work of `own` may begin. A clone is charged in the same step.
    pub fn draw(
        &self,
        transaction: &Transaction,
        own: &Entry,
        purpose: Purpose,
    ) -> io::Result<Option<Overdraft>> {
        let now = transaction.now;
        let balances = Balances::open(transaction.folder)?;
        // Work in flight is charged only to this copy. The stored balance is charged when that work is recorded.
        let mut balance = balances.get(&self.payer, now)?;
        let own = Entry { payer: self.payer.short_key(), ..*own };
        self.budget.charge(&mut balance, in_flight(transaction.seats, &own), now);
        let overdraft = self.budget.overdraft(&balance, purpose == Purpose::Clone, now);
        match (purpose, overdraft) {
            (Purpose::Clone, None) => _ = balances.charge(&self.payer, &self.budget, [0.0, 1.0, 0.0], now)?,
            (Purpose::MaybeFiles, Some(_)) if balances.has_grace(&self.payer, now)? => return Ok(None),
            _ => {}
        }
        Ok(overdraft)
    }

    pub fn ration(&self, transaction: &Transaction) -> io::Result<u16> {
        let balance = Balances::open(transaction.folder)?.get(&self.payer, transaction.now)?;
        Ok(self.budget.ration(&balance, self.repository_bytes, transaction.now))
    }
}

/// Charges what each operation has used. An operation that was refused gets its clone back.
pub fn settle(setup: &Setup, state: &Folder, finished: &[Finished], records: &[Record]) -> io::Result<()> {
    if finished.iter().all(|one| one.label.notes.has_budget == 0) {
        return Ok(());
    }
    let classes = setup.config.classes(Some(state));
    let accounts = Accounts::read();
    let balances = Balances::open(state)?;
    for (Finished { label, spent }, record) in finished.iter().zip(records) {
        if label.notes.has_budget == 0 {
            continue;
        }
        let rule = classes.rules.iter().find(|rule| rule.name == record.class);
        let Some(budget) = rule.and_then(|rule| rule.budget.as_ref()) else { continue };
        let cpu = match record.cpu {
            Some(cpu) if !record.at_least => cpu,
            seen => seen.unwrap_or(0.0).max(spent.expected_cpu.as_secs_f64()),
        };
        let was_refused = record.was_refused() || record.would.as_deref() == Some("refuse");
        let left_without_running =
            record.end == End::Left && record.cpu.is_none() && spent.expected_cpu.is_zero();
        let amounts = if was_refused {
            [0.0, -f64::from(label.notes.has_drawn_a_clone), 0.0]
        } else if left_without_running {
            continue;
        } else {
            [cpu, 0.0, record.bytes.unwrap_or(0) as f64]
        };
        let payer = Payer::of(&record.class, budget, &label.requester(&accounts));
        if !balances.charge(&payer, budget, amounts, Moment::now())? {
            let message = format!(
                "too many clients of the class {} are over their budgets, so some share one",
                record.class
            );
            setup.log().fault(Topic::Pool, &message);
        }
        if spent.is_a_partial_clone && record.end == End::Done {
            balances.give_grace(&payer, Moment::now())?;
        }
    }
    Ok(())
}
