//! What is left of each budget.

use std::collections::BTreeMap;

use bytemuck::Zeroable;
use serde::Serialize;

use crate::config::Classes;
use crate::policy::budget::{Balance, Budget, Per};
use crate::pool::store::balances::Balances;
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;

/// Of each class, only the emptiest balances are shown.
const MOST_BALANCES: usize = 20;

#[derive(Clone, Debug, Serialize)]
pub struct BudgetView {
    pub class: String,
    pub per: Per,
    /// By resource, as the config has them.
    pub rates: BTreeMap<&'static str, String>,
    /// How many of its balances let no more work in, or no more clones.
    pub used_up: usize,
    /// The emptiest first. If none has been drawn on, there is one that is full.
    pub balances: Vec<BalanceView>,
}

#[derive(Clone, Debug, Serialize)]
pub struct BalanceView {
    /// `None` for a whole class, and for any client that has used nothing.
    pub client: Option<String>,
    /// By resource: CPU seconds, clones and bytes; and the same as shares of the budget. A debt is negative.
    pub left: BTreeMap<&'static str, f64>,
    pub shares: BTreeMap<&'static str, f64>,
    /// `None` unless it is used up.
    pub retry_seconds: Option<f64>,
}

impl BalanceView {
    fn of(client: String, budget: &Budget, balance: &Balance, now: Moment) -> Self {
        let left = || budget.left(balance, now);
        let shares = left()
            .zip(budget.rates())
            .map(|((resource, left), (_, rate))| (resource.into(), left / rate.amount));
        Self {
            client: Some(client).filter(|client| !client.is_empty()),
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
    let slots =
        state.filter(|_| !budgets.is_empty()).map(|state| Balances::read_all(state, now)).unwrap_or_default();
    let view = |(class, budget): (&String, &Budget)| {
        let own = slots
            .iter()
            .filter(|slot| slot.class() == *class && slot.client().is_empty() == (budget.per == Per::Class));
        let mut balances: Vec<BalanceView> =
            own.map(|slot| BalanceView::of(slot.client(), budget, &slot.balance, now)).collect();
        if balances.is_empty() {
            balances.push(BalanceView::of(String::new(), budget, &Balance::zeroed(), now));
        }
        balances.sort_by(|a, b| a.least_share().total_cmp(&b.least_share()));
        let used_up = balances.iter().filter(|balance| balance.retry_seconds.is_some()).count();
        balances.truncate(MOST_BALANCES);
        let rates = budget.rates().map(|(resource, rate)| (resource.into(), rate.written.clone())).collect();
        BudgetView { class: class.clone(), per: budget.per, rates, used_up, balances }
    };
    budgets.into_iter().map(view).collect()
}
