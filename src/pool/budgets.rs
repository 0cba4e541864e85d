//! Checking work against the budget of its class.

use std::io;

use super::driver::Transaction;
use crate::history::balances::{Balances, Payer};
use crate::policy::budget::{Amounts, Budget, Overdraft};
use crate::policy::entry::{Entry, Flags, State};
use crate::policy::seats::Seats;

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

/// The CPU time of other work that has the payer of `own`, and that the balance does not show yet. Each entry counts for
/// what its flows have been charged.
fn in_flight(seats: &Seats, own: &Entry) -> Amounts {
    let shares_budget = |entry: &&Entry| {
        entry.id != own.id
            && entry.payer == own.payer
            && (entry.counts() || entry.has_begun() || matches!(entry.state, State::Stalled | State::Ended))
            && !entry.is(Flags::WOULD_WAIT)
    };
    let entries = seats.iter().map(|(_, entry)| entry).filter(shares_budget);
    let cpu_seconds = entries.map(|entry| f64::from(entry.charged_ms) / 1e3).sum();
    [cpu_seconds, 0.0, 0.0]
}
