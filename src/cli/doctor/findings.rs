//! What the checks have found.

use serde::{Deserialize, Serialize};

use crate::text::printable;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    /// Worth knowing, and right on some servers.
    Note,
    Problem,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub topic: String,
    pub text: String,
    pub fix: Option<String>,
}

#[derive(Default)]
pub struct Findings {
    topic: &'static str,
    pub all: Vec<Finding>,
}

impl Findings {
    pub fn add(&mut self, level: Level, text: String, fix: Option<&str>) {
        let (text, fix) = (printable(text.as_bytes()), fix.map(|fix| printable(fix.as_bytes())));
        self.all.push(Finding { level, topic: self.topic.into(), text, fix });
    }

    pub fn ok(&mut self, text: String) {
        self.add(Level::Ok, text, None);
    }

    pub fn note(&mut self, text: String, fix: &str) {
        self.add(Level::Note, text, Some(fix));
    }

    pub fn problem(&mut self, text: String, fix: &str) {
        self.add(Level::Problem, text, Some(fix));
    }

    pub fn about(&mut self, topic: &'static str) -> &mut Self {
        self.topic = topic;
        self
    }
}
