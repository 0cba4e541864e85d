//! A config file as it was written: its assignments, and what is wrong with them.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The assignments of one or more files, and what was wrong with their syntax. Lines are numbered on from file to file.
#[derive(Clone, Debug, Default)]
pub struct Document {
    pub assignments: Vec<Assignment>,
    /// Tables that are present, even if empty.
    pub sections: Vec<String>,
    pub faults: Vec<Fault>,
    /// The lines of each `[[class]]`, with all other lines left empty so that each keeps its number. Without any class,
    /// the whole text is empty.
    pub classes: Arc<str>,
    /// Whether root has left out the paths in a file that another account can change.
    pub lacks_paths: bool,
    pub lines: usize,
    /// Each file, and how many lines come before it.
    pub files: Vec<(PathBuf, usize)>,
}

impl Document {
    pub fn append(&mut self, file: &Path, other: Self) {
        let before = self.lines;
        self.assignments.extend(
            other
                .assignments
                .into_iter()
                .map(|assignment| Assignment { line: assignment.line + before, ..assignment }),
        );
        self.sections.extend(other.sections);
        let moved = |fault: Fault| Fault {
            line: fault.line.map(|line| line + before),
            file: Some(file.display().to_string()),
            ..fault
        };
        self.faults.extend(other.faults.into_iter().map(moved));
        if before == 0 {
            self.classes = other.classes;
        } else if !other.classes.is_empty() {
            let gap = "\n".repeat(before - self.classes.matches('\n').count());
            self.classes = [&self.classes, &gap[..], &other.classes].concat().into();
        }
        self.files.push((file.to_owned(), before));
        self.lacks_paths |= other.lacks_paths;
        self.lines += other.lines;
    }

    /// Turns a `line` of the whole document into the `file` that has it, and its number in that file.
    pub fn locate(&self, file: &mut Option<String>, line: &mut Option<usize>) {
        if let Some(number) = line
            && let Some((path, before)) = self.files.iter().rfind(|(_, before)| before < number)
        {
            *file = Some(path.display().to_string());
            *number -= before;
        }
    }

    /// A `line` of the whole document as `FILE:LINE`.
    pub fn place(&self, line: usize) -> String {
        let (mut file, mut line) = (None, Some(line));
        self.locate(&mut file, &mut line);
        format!("{}:{}", file.unwrap_or_default(), line.unwrap_or_default())
    }

    /// A file that only observes must not switch on again what an earlier one has switched off.
    pub fn let_off_win_over_observe(&mut self) {
        let last_of = |mode: &str| {
            let is_it = |assignment: &Assignment| {
                assignment.key == "mode" && assignment.value.eq_ignore_ascii_case(mode)
            };
            self.assignments.iter().rposition(is_it)
        };
        if let (Some(off), Some(observe)) = (last_of("off"), last_of("observe"))
            && last_of("enforce") < Some(off)
            && off < observe
        {
            self.assignments[off..=observe].rotate_left(1);
        }
    }

    pub fn located(&self, mut faults: Vec<Fault>) -> Vec<Fault> {
        for fault in &mut faults {
            self.locate(&mut fault.file, &mut fault.line);
        }
        faults
    }
}

#[derive(Clone, Debug)]
pub struct Assignment {
    pub key: String,
    pub value: String,
    /// The items, if the value is an array. `value` then has them too, with commas between them.
    pub items: Option<Vec<String>>,
    pub line: usize,
    /// The text may include part of a line that is not ours, and must not be printed.
    pub private: bool,
    /// Its line has a syntax fault, which is already reported.
    pub broken: bool,
    /// Whether a reader has asked for the key. One that none asks for is unknown.
    pub asked: Cell<bool>,
}

impl Assignment {
    pub fn new(key: String, value: String, line: usize) -> Self {
        Self { key, value, items: None, line, private: false, broken: false, asked: Cell::new(false) }
    }

    pub fn continued(key: String, value: String, line: usize, continued: bool) -> Self {
        Self { private: continued, ..Self::new(key, value, line) }
    }

    pub fn quoted(&self, text: &str) -> String {
        if self.private { "(continued on the next line)".into() } else { text.chars().take(60).collect() }
    }
}

/// Something wrong in the file. It quotes only keys and values that are ours.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub file: Option<String>,
    pub line: Option<usize>,
    pub cause: String,
    pub suggestion: String,
}

impl Fault {
    pub(super) fn new(line: Option<usize>, cause: impl Into<String>, suggestion: impl Into<String>) -> Self {
        let safe = |text: String| crate::text::printable(text.as_bytes());
        Self { file: None, line, cause: safe(cause.into()), suggestion: safe(suggestion.into()) }
    }

    /// Formats the fault as `FILE:LINE: cause`. `file` is used only if the fault names no file of its own.
    pub fn cause_at(&self, file: Option<&Path>) -> String {
        let file = self
            .file
            .as_ref()
            .map(Path::new)
            .or(file)
            .map_or("built-in defaults".into(), Path::to_string_lossy);
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        format!("{file}{line}: {}", self.cause)
    }

    /// Like [`Fault::cause_at`], followed by the suggestion.
    pub fn at(&self, file: Option<&Path>) -> String {
        format!("{}; {}", self.cause_at(file), self.suggestion)
    }
}

/// Why a value cannot be used, and what to write instead.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Invalid {
    pub cause: &'static str,
    pub suggestion: &'static str,
}

impl Invalid {
    pub const fn new(cause: &'static str, suggestion: &'static str) -> Self {
        Self { cause, suggestion }
    }

    pub const fn comma() -> Self {
        Self::new(
            "a comma in a number is ambiguous",
            "use a point for decimals (0.75), and nothing between thousands",
        )
    }
}

impl From<(&'static str, &'static str)> for Invalid {
    fn from((cause, suggestion): (&'static str, &'static str)) -> Self {
        Self::new(cause, suggestion)
    }
}
