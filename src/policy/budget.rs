//! Budgets: ceilings on what a client, or a whole class, may use over time. Each is a token bucket that starts full and
//! holds one period's worth.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use strum::{EnumCount, EnumString, IntoStaticStr, VariantArray};

use super::level::SMALL_CPU;
use crate::sys::clock::Moment;

/// What a dear operation is taken to cost, before its cost is known.
const DEAR_SECONDS: f64 = 5.0;
const DEAR_BYTES: u64 = 64 << 20;
const LEAST_RATION: u16 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Resource {
    /// In seconds.
    Cpu,
    Clones,
    Bytes,
}

/// A figure for each [`Resource`].
pub type Amounts = [f64; Resource::COUNT];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rate {
    pub amount: f64,
    pub period: Duration,
    pub written: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Per {
    #[default]
    Client,
    Class,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    pub cpu: Option<Rate>,
    pub clones: Option<Rate>,
    pub bytes: Option<Rate>,
    pub per: Per,
}

/// What had been used, and not yet earned back, at one moment.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Balance {
    used: Amounts,
    at: Moment,
}

/// Why work is refused, and when it would no longer be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Overdraft {
    pub resource: Resource,
    pub wait: Duration,
}

impl Rate {
    fn time_to_earn(&self, amount: f64) -> Duration {
        Duration::try_from_secs_f64(self.period.as_secs_f64() * amount / self.amount).unwrap_or_default()
    }
}

impl Budget {
    pub fn rates(&self) -> impl Iterator<Item = (Resource, &Rate)> {
        let all = Resource::VARIANTS.iter().zip([&self.cpu, &self.clones, &self.bytes]);
        all.filter_map(|(&resource, rate)| Some((resource, rate.as_ref()?)))
    }

    /// Whether this budget limits all that `other` does, to no higher a rate.
    pub fn is_within(&self, other: &Self) -> bool {
        let per_second = |rate: &Rate| rate.amount / rate.period.as_secs_f64();
        other.rates().all(|(resource, most)| {
            self.rates().any(|(own, rate)| own == resource && per_second(rate) <= per_second(most))
        })
    }

    fn used(&self, balance: &Balance, now: Moment) -> Amounts {
        let mut used = Amounts::default();
        for (resource, rate) in self.rates() {
            let earned = rate.amount * now.since(balance.at).div_duration_f64(rate.period);
            used[resource as usize] = (balance.used[resource as usize] - earned).max(0.0);
        }
        used
    }

    /// What is left of each resource. A debt is negative.
    pub fn left(&self, balance: &Balance, now: Moment) -> impl Iterator<Item = (Resource, f64)> {
        let used = self.used(balance, now);
        self.rates().map(move |(resource, rate)| (resource, rate.amount - used[resource as usize]))
    }

    /// A negative amount is a refund.
    pub fn charge(&self, balance: &mut Balance, amounts: Amounts, now: Moment) {
        let used = self.used(balance, now);
        balance.used = std::array::from_fn(|index| (used[index] + amounts[index]).max(0.0));
        balance.at = now;
    }

    /// How long it takes until all is earned back.
    pub fn time_to_fill(&self, balance: &Balance, now: Moment) -> Duration {
        let used = self.used(balance, now);
        self.rates()
            .map(|(resource, rate)| rate.time_to_earn(used[resource as usize]))
            .max()
            .unwrap_or_default()
    }

    /// `None` if work may begin. A clone needs a whole token. CPU time and bytes are known only afterwards, so any
    /// amount that is left of them will do.
    pub fn overdraft(&self, balance: &Balance, is_a_clone: bool, now: Moment) -> Option<Overdraft> {
        let used = self.used(balance, now);
        let overdrafts = self.rates().filter_map(|(resource, rate)| {
            let left = rate.amount - used[resource as usize];
            let enough = match resource {
                Resource::Clones if is_a_clone && left < 1.0 => 1.0,
                // One fetch is several requests, and the client should be able to make them all when it comes back.
                Resource::Cpu if left <= 0.0 => SMALL_CPU.as_secs_f64().min(rate.amount),
                Resource::Bytes if left <= 0.0 => 1.0,
                _ => return None,
            };
            Some(Overdraft { resource, wait: rate.time_to_earn(enough - left) })
        });
        overdrafts.max_by_key(|overdraft| overdraft.wait)
    }

    /// How many operations may be under way at once. Their cost is known only afterwards, so this bounds the debt.
    /// `repository_bytes` is the most that one of them is likely to send.
    pub fn ration(&self, balance: &Balance, repository_bytes: u64, now: Moment) -> u16 {
        let affordable = self.left(balance, now).map(|(resource, left)| match resource {
            Resource::Cpu => left / DEAR_SECONDS,
            Resource::Bytes => left / repository_bytes.max(DEAR_BYTES) as f64,
            Resource::Clones => f64::INFINITY,
        });
        (affordable.fold(f64::INFINITY, f64::min) as u16).max(LEAST_RATION)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hourly(amount: f64) -> Option<Rate> {
        Some(Rate { amount, period: Duration::from_secs(3600), written: String::new() })
    }

    #[test]
    fn the_time_to_wait_is_the_time_after_which_work_is_let_in() {
        let budget = Budget { cpu: hourly(60.0), clones: hourly(4.0), bytes: hourly(1e6), per: Per::Client };
        let mut random = fastrand::Rng::with_seed(0);
        let mut balance = Balance::zeroed();
        let mut now = Moment(1);
        let mut refused = 0;
        for _ in 0..1000 {
            let is_a_clone = random.bool();
            if let Some(Overdraft { wait, .. }) = budget.overdraft(&balance, is_a_clone, now) {
                refused += 1;
                assert!(
                    wait < Duration::from_secs(10)
                        || budget.overdraft(&balance, is_a_clone, now.after(wait / 3)).is_some()
                );
                now = now.after(wait + Duration::from_millis(1));
                assert_eq!(budget.overdraft(&balance, is_a_clone, now), None);
            }
            budget.charge(
                &mut balance,
                [random.f64() * 20.0, f64::from(is_a_clone), random.f64() * 3e5],
                now,
            );
        }
        assert!(refused > 300);
    }

    #[test]
    fn a_bucket_holds_one_periods_worth_however_long_it_has_been_idle() {
        let budget = Budget { cpu: None, clones: hourly(4.0), bytes: None, per: Per::Client };
        let mut balance = Balance::zeroed();
        let now = Moment(1).after(Duration::from_secs(1 << 20));
        budget.charge(&mut balance, [0.0, 1.0, 0.0], Moment(1));
        let mut clones = 0;
        while budget.overdraft(&balance, true, now).is_none() {
            budget.charge(&mut balance, [0.0, 1.0, 0.0], now);
            clones += 1;
        }
        assert_eq!((clones, budget.overdraft(&balance, true, now).unwrap().wait.as_secs()), (4, 900));
        assert_eq!(budget.overdraft(&balance, false, now), None);
    }
}
