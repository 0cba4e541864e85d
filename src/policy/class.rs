//! Classes of work: which one a request is in, and what the scheduler knows of it.

use bytemuck::{CheckedBitPattern, NoUninit};
use serde::{Deserialize, Serialize};
use strum::{EnumCount, EnumString, IntoStaticStr, VariantArray};

use super::budget::Budget;
use super::operation::short_key;
use super::pattern::{Requester, matches};

/// The name of the class that work is in if no rule matches it.
pub const DEFAULT: &str = "default";

/// The numbers are stored in the table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[derive(EnumCount, EnumString, IntoStaticStr, VariantArray, NoUninit, CheckedBitPattern)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
#[repr(u8)]
pub enum Priority {
    Low = 0,
    #[default]
    Normal = 1,
    High = 2,
}

/// Each entry has its own copy, so that the scheduler needs no list of classes.
#[derive(Clone, Copy, Debug, Default, PartialEq, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Class {
    /// A digest of its name, which no edit of the other classes changes; 0 for the default class.
    pub key: u32,
    /// The most tickets for the whole class in each lane of a heavy pool; 0 if there is no cap.
    pub max: u16,
    /// The same for each of its clients.
    pub client_max: u16,
    pub priority: Priority,
    padding: [u8; 3],
}

impl Class {
    pub fn new(name: &str, priority: Priority, max: u16, client_max: u16) -> Self {
        Self { key: short_key(name.as_bytes()), max, client_max, priority, padding: [0; _] }
    }
}

/// One `[[class]]`. A request must match one pattern of each list that is not empty.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rule {
    pub name: String,
    pub line: usize,
    pub client: Vec<String>,
    pub repo: Vec<String>,
    pub service: Vec<String>,
    pub agent: Vec<String>,
    pub anonymous: Option<bool>,
    pub priority: Priority,
    /// As it was written, since it may depend on the number of CPUs.
    pub max: Option<String>,
    pub client_max: Option<String>,
    pub budget: Option<Budget>,
    pub exempt: bool,
}

/// The class that a request has been put in.
#[derive(Clone, Debug, PartialEq)]
pub struct Membership {
    pub name: String,
    pub class: Class,
    pub budget: Option<Budget>,
    pub exempt: bool,
}

impl Default for Membership {
    fn default() -> Self {
        Self { name: DEFAULT.into(), class: Class::default(), budget: None, exempt: false }
    }
}

impl Rule {
    pub fn matches(&self, requester: &Requester) -> bool {
        let any = |patterns: &[String], test: &dyn Fn(&str) -> bool| {
            patterns.is_empty() || patterns.iter().any(|pattern| test(pattern))
        };
        self.anonymous.is_none_or(|anonymous| anonymous == requester.is_anonymous)
            && any(&self.client, &|pattern| requester.is_client(pattern))
            && any(&self.repo, &|pattern| requester.is_repo(pattern))
            && any(&self.service, &|pattern| matches(pattern, &requester.service))
            && any(&self.agent, &|pattern| matches(pattern, &requester.agent))
    }
}
