//! Looks settings up. The calls made to a [`Reader`] are the schema: a key that nobody asks for is unknown.

use serde::Serialize;

use super::document::{Assignment, Document, Fault, Invalid};
use super::gitaly;
use super::value::Show;

pub const BELONGS_AT_THE_TOP: &str =
    "put this line at the top of the file, above the first line that starts with [";

/// A setting in force, and where it came from.
#[derive(Clone, Debug, Serialize)]
pub struct Setting {
    #[serde(skip)]
    pub key: String,
    pub value: serde_json::Value,
    /// `default` or `file`; the caller may add `flag` and `environment`.
    pub source: &'static str,
    pub file: Option<String>,
    pub line: Option<usize>,
    /// The text that the value was worked out from.
    pub written: Option<String>,
}

impl Setting {
    /// What may surprise whoever wrote the setting. For example, a count is at least 1, though a 0 may have been meant
    /// as no limit.
    pub fn remark(&self) -> Option<Fault> {
        if self.key == "hosting" {
            let cause = "the old bare key sets a fixed limit: every ticket then counts alike, so pushes and small fetches wait \
                behind clones, as in Bitbucket";
            let remark =
                Fault::new(self.line, cause, "remove the line to have work wait only for its own size");
            return Some(Fault { file: self.file.clone(), ..remark });
        }
        let is_zero = self.written.as_ref()?.parse() == Ok(0.0);
        let advice = if self.key.contains(".per_") {
            "write 1 if that is meant, or \"none\" for no cap"
        } else if self.key.ends_with("queue.max") {
            "write 1 if that is meant, or set timeout = 0 for no queue"
        } else {
            "write 1 if that is meant"
        };
        (is_zero && self.value == 1).then(|| Fault {
            file: self.file.clone(),
            ..Fault::new(self.line, format!("{} = 0 counts as 1", self.key), advice)
        })
    }
}

pub struct Reader<'a> {
    document: &'a Document,
    /// Goes before each key: empty, or a table's name and a dot.
    pub section: &'static str,
    pub faults: Vec<Fault>,
    /// How many values have been unusable so far.
    pub rejected: usize,
    pub settings: Option<Vec<Setting>>,
}

impl<'a> Reader<'a> {
    pub fn new(document: &'a Document) -> Self {
        Self { document, section: "", faults: Vec::new(), rejected: 0, settings: None }
    }

    pub fn recording(document: &'a Document) -> Self {
        Self { settings: Some(Vec::new()), ..Self::new(document) }
    }

    /// Marks every assignment to `key` as asked for, and returns the last, since a repeated property overrides.
    fn assignment(&self, key: &str) -> Option<&'a Assignment> {
        let mut last = None;
        for assignment in &self.document.assignments {
            if assignment.key.strip_prefix(self.section) == Some(key) {
                assignment.asked.set(true);
                last = Some(assignment);
            }
        }
        last
    }

    /// Where `key` is set, if it is.
    pub fn line(&self, key: &str) -> Option<usize> {
        self.assignment(key).map(|assignment| assignment.line)
    }

    pub fn has_section(&self) -> bool {
        self.document.sections.iter().any(|name| self.section.strip_suffix('.') == Some(name))
            || self.document.assignments.iter().any(|assignment| assignment.key.starts_with(self.section))
    }

    /// The value of `key`, if it is set and usable.
    pub fn given<T: Show>(&mut self, key: &str, parse: impl Fn(&str) -> Result<T, Invalid>) -> Option<T> {
        let assignment = self.assignment(key)?;
        if assignment.broken {
            self.rejected += 1;
            return None;
        }
        match parse(&assignment.value) {
            Ok(value) => {
                self.record(
                    key,
                    &value,
                    Some(assignment.line),
                    (!assignment.private).then_some(&assignment.value),
                );
                Some(value)
            }
            Err(invalid) => {
                let cause = format!(
                    "{} = {}: {}",
                    assignment.key,
                    assignment.quoted(&assignment.value),
                    invalid.cause
                );
                self.faults.push(Fault::new(Some(assignment.line), cause, invalid.suggestion));
                self.rejected += 1;
                None
            }
        }
    }

    /// The value of `key`, or else `default`.
    pub fn get<T: Show>(&mut self, key: &str, default: T, parse: impl Fn(&str) -> Result<T, Invalid>) -> T {
        self.given(key, parse).unwrap_or_else(|| {
            self.record(key, &default, None, None);
            default
        })
    }

    /// One value or an array of them; empty if `key` is not set.
    pub fn list(&mut self, key: &str, parse: impl Fn(&str) -> Result<String, Invalid>) -> Vec<String> {
        let items = self.assignment(key).and_then(|assignment| assignment.items.as_ref());
        self.get(key, Vec::new(), |text| match items {
            Some(items) if items.is_empty() => {
                Err(Invalid::new("the list is empty", "name something, or remove the line"))
            }
            Some(items) => items.iter().map(|item| parse(item)).collect(),
            None => Ok(vec![parse(text)?]),
        })
    }

    fn record(&mut self, key: &str, value: &dyn Show, line: Option<usize>, written: Option<&String>) {
        if let Some(settings) = &mut self.settings {
            let source = if line.is_some() { "file" } else { "default" };
            let written = written.map(|text| crate::text::printable(text.as_bytes()));
            settings.push(Setting {
                key: [self.section, key].concat(),
                value: value.show(),
                source,
                file: None,
                line,
                written,
            });
        }
    }

    /// Reports settings that are usable one by one, but not together.
    pub fn conflict(&mut self, keys: &[&str], cause: String, suggestion: &str) {
        let line = keys.iter().filter_map(|key| self.line(key)).max();
        self.faults.push(Fault::new(line, cause, suggestion));
        self.rejected += 1;
    }
}

/// A fault for each key that nothing has asked for, with the nearest of the `known` ones.
pub fn strays(document: &Document, known: &[Setting]) -> Vec<Fault> {
    let unknown = document.assignments.iter().filter(|assignment| {
        !assignment.asked.get() && !assignment.broken && !gitaly::has_an_equivalent(&assignment.key)
    });
    let fault = |assignment: &Assignment| {
        let key = assignment.key.chars().take(80).collect::<String>().to_lowercase();
        // A key in the wrong table is as common a slip as a wrong letter.
        let distance = |known: &str| {
            let misplaced = key.ends_with(&[".", known].concat()) || known.ends_with(&[".", &key].concat());
            if misplaced { 1 } else { strsim::osa_distance(&key, known) }
        };
        let nearest =
            known.iter().map(|setting| (distance(&setting.key), &setting.key)).min_by_key(|pair| pair.0);
        let suggestion = match nearest {
            _ if key == "concurrency" => {
                "for Gitaly's [[concurrency]], set per_repo.max, queue.max and timeout under [hosting]; \
                 for its unauthenticated table, add a [[class]] with anonymous = true and a max"
                    .into()
            }
            _ if key == "rate_limiting" => {
                "for Gitaly's [[rate_limiting]], add a [[class]] with a budget".into()
            }
            _ if strsim::osa_distance(key.split('.').next().unwrap_or_default(), "class") <= 2 => {
                "begin each class with a line that says [[class]], in a TOML file".into()
            }
            Some((_, known)) if key.ends_with(&[".", known].concat()) => {
                format!("did you mean `{known}`? Then {BELONGS_AT_THE_TOP}")
            }
            Some((distance, known)) if distance <= 2 + key.len() / 4 => format!("did you mean `{known}`?"),
            _ => "`git-throttle config` lists every key".into(),
        };
        Fault::new(
            Some(assignment.line),
            format!("unknown key `{}`", assignment.quoted(&assignment.key)),
            suggestion,
        )
    };
    unknown.take(50).map(fault).collect()
}
