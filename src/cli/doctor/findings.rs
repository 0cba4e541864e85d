//! What the checks have found.

use serde::{Deserialize, Serialize};

use crate::text::printable;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    /// Worth knowing, and right on some servers.
    Note,
    Problem,
}

#[derive(Serialize, Deserialize)]
pub struct Diagnosis {
    pub level: Severity,
    pub topic: String,
    pub text: String,
    pub fix: Option<String>,
}

#[derive(Default)]
pub struct Findings {
    topic: &'static str,
    pub all: Vec<Diagnosis>,
    /// Whether some way in could be neither shown to be protected nor shown not to be.
    pub has_unknowns: bool,
}

impl Findings {
    pub fn add(&mut self, severity: Severity, text: String, fix: Option<&str>) {
        let text = printable(text.as_bytes());
        let fix = fix.map(|fix| printable(fix.as_bytes()));
        self.all.push(Diagnosis { level: severity, topic: self.topic.into(), text, fix });
    }

    pub fn ok(&mut self, text: String) {
        self.add(Severity::Ok, text, None);
    }

    pub fn note(&mut self, text: String, fix: &str) {
        self.add(Severity::Note, text, Some(fix));
    }

    pub fn unknown(&mut self, text: String, fix: &str) {
        self.has_unknowns = true;
        self.note(text, fix);
    }

    pub fn problem(&mut self, text: String, fix: &str) {
        self.add(Severity::Problem, text, Some(fix));
    }

    pub fn about(&mut self, topic: &'static str) -> &mut Self {
        self.topic = topic;
        self
    }
}
