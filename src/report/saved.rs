//! What the cache has saved, in all and for each repository.

use serde::Serialize;

use super::groups::{Aggregate, Groups};
use crate::history::Record;

#[derive(Default)]
struct Seconds(f64);

impl Aggregate for Seconds {
    fn add(&mut self, record: &Record) {
        self.0 += record.saved.unwrap_or(0.0);
    }

    fn weight(&self) -> f64 {
        self.0.abs()
    }

    fn absorb(&mut self, other: Self) {
        self.0 += other.0;
    }
}

#[derive(Default)]
pub struct Saved(Groups<Seconds>);

/// CPU seconds, net of all that the cache spent, and so negative for a loss.
#[derive(Serialize)]
pub struct Accounts {
    pub saved_seconds: f64,
    /// The largest gains and losses first.
    pub repos: Vec<RepoAccount>,
}

#[derive(Serialize)]
pub struct RepoAccount {
    pub repo: String,
    pub saved_seconds: f64,
}

impl Saved {
    pub fn add(&mut self, record: &Record) {
        if record.saved.is_some() {
            self.0.add(&record.repo, record);
        }
    }

    pub fn accounts(&self) -> Accounts {
        let account = |(repo, seconds): (String, &Seconds)| RepoAccount { repo, saved_seconds: seconds.0 };
        let repos: Vec<RepoAccount> = self.0.sorted().into_iter().map(account).collect();
        Accounts { saved_seconds: repos.iter().fold(0.0, |sum, account| sum + account.saved_seconds), repos }
    }
}
