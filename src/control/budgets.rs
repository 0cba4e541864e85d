//! What is left of each budget.

use std::collections::BTreeMap;

use bytemuck::Zeroable;
use serde::Serialize;

use crate::config::Classes;
use crate::history::balances::{Balances, StoredBalance};
use crate::policy::budget::{Balance, Budget, Per};
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;

/// Of each class, only the emptiest balances are shown.
const MOST_BALANCES: usize = 20;

#[derive(Clone, Debug, Serialize)]
pub struct BudgetView {
    pub class: String,
    pub per: Per,
    /// Each resource's rate, as the config file spells it.
    pub rates: BTreeMap<&'static str, String>,
    /// How many of the class's balances let no more work in, or no more clones.
    pub used_up: usize,
    /// The emptiest first. If none has been drawn on, there is one that is full.
    pub balances: Vec<BalanceView>,
}

#[derive(Clone, Debug, Serialize)]
pub struct BalanceView {
    /// `None` for a whole class, and for any client that has used nothing.
    pub client: Option<String>,
    /// What is left of each resource: CPU seconds, clones and bytes. A debt is negative.
    pub left: BTreeMap<&'static str, f64>,
    /// The same amounts, as shares of the budget.
    pub shares: BTreeMap<&'static str, f64>,
    /// `None` unless the balance is used up.
    pub retry_seconds: Option<f64>,
}

impl BudgetView {
    fn of(class: &str, budget: &Budget, stored: &[StoredBalance], now: Moment) -> Self {
        // The balance of a whole class has no client.
        let is_per_class = budget.per == Per::Class;
        let mut balances: Vec<BalanceView> = stored
            .iter()
            .filter(|stored| stored.class() == class && stored.client().is_empty() == is_per_class)
            .map(|stored| BalanceView::of(stored.client(), budget, &stored.balance, now))
            .collect();
        if balances.is_empty() {
            balances.push(BalanceView::of(String::new(), budget, &Balance::zeroed(), now));
        }
        balances.sort_by(|a, b| a.least_share().total_cmp(&b.least_share()));
        let used_up = balances.iter().filter(|balance| balance.retry_seconds.is_some()).count();
        balances.truncate(MOST_BALANCES);
        let rates = budget.rates().map(|(resource, rate)| (resource.into(), rate.written.clone())).collect();
        Self { class: class.to_owned(), per: budget.per, rates, used_up, balances }
    }
}

impl BalanceView {
    fn of(client: String, budget: &Budget, balance: &Balance, now: Moment) -> Self {
        let left = || budget.left(balance, now);
        let shares = left()
            .zip(budget.rates())
            .map(|((resource, left), (_, rate))| (resource.into(), left / rate.amount));
        Self {
            client: if client.is_empty() { None } else { Some(client) },
            left: left().map(|(resource, left)| (resource.into(), left)).collect(),
            shares: shares.collect(),
            retry_seconds: budget.overdraft(balance, true, now).map(|overdraft| overdraft.wait.as_secs_f64()),
        }
    }

    fn least_share(&self) -> f64 {
        self.shares.values().copied().fold(1.0, f64::min)
    }
}

pub fn views(classes: &Classes, state: Option<&Folder>, now: Moment) -> Vec<BudgetView> {
    let budgets: Vec<(&String, &Budget)> =
        classes.rules.iter().filter_map(|rule| Some((&rule.name, rule.budget.as_ref()?))).collect();
    if budgets.is_empty() {
        return Vec::new();
    }
    let stored = state.map(|state| Balances::read_all(state, now)).unwrap_or_default();
    budgets.into_iter().map(|(class, budget)| BudgetView::of(class, budget, &stored, now)).collect()
}
