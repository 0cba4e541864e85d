//! TOML, flattened to dotted keys. What parses is kept even if another line does not.

use std::borrow::Cow;

use ::toml::de::{DeTable, DeValue};

use super::document::{Assignment, Document, Fault};
use super::properties;

/// Each repair is one more parse of the file.
const MOST_REPAIRS: usize = 20;
/// Stands in for the name of a table whose header is broken, so that its keys land in no other.
const LOST_TABLE: &str = "lost-table-";
const ADVICE: &str = "write `key = value` once for each key, with text such as \"75%\" or \"2*cpu\" in quotes \
    and a point in decimals (0.75); a Java properties file must be named *.properties";
const TABLE_ADVICE: &str =
    "write `[name]` once for each table; until then the keys under this line are ignored";

/// The start of a header such as `[class.budget]`.
pub(super) const TABLE_OF_A_CLASS: &str = "[class.";

pub(super) fn is_class_header(line: &str) -> bool {
    let name = || line.split('#').next()?.trim_end().strip_suffix("]]")?.trim_start().strip_prefix("[[");
    line.trim_start().starts_with("[[") && name().is_some_and(|name| name.trim() == "class")
}

/// Returns the lines of the classes, and all others. In both, each line keeps its number.
fn split_classes(text: &str) -> (String, Vec<Cow<'_, str>>) {
    let mut classes = String::new();
    let mut others = Vec::new();
    let mut is_in_class = false;
    let mut last_class_line = 0;
    for (number, line) in text.split('\n').enumerate() {
        if line.trim_start().starts_with('[') {
            is_in_class =
                is_class_header(line) || is_in_class && line.trim_start().starts_with(TABLE_OF_A_CLASS);
        }
        if is_in_class {
            classes.extend(std::iter::repeat_n('\n', number - last_class_line));
            classes += line;
            last_class_line = number;
        // Gitaly's documentation has `//` comment lines in its TOML.
        } else if !line.trim_start().starts_with("//") {
            others.resize(number, Cow::Borrowed(""));
            others.push(line.into());
        }
    }
    (classes, others)
}

pub fn parse(text: &str) -> Document {
    let (classes, mut lines) = split_classes(text);
    let mut document = Document { classes: classes.into(), ..Document::default() };
    // The parser's own recovery can swallow the lines after a broken one, so mend the broken line and start over.
    for repairs in 0..=MOST_REPAIRS {
        let text = lines.join("\n");
        let line_ends: Vec<usize> = text.match_indices('\n').map(|(offset, _)| offset).collect();
        let line_of = |offset: usize| line_ends.partition_point(|&end| end < offset) + 1;
        let (table, errors) = DeTable::parse_recoverable(&text);
        let located = errors.iter().map(|error| (error.span().map_or(1, |span| line_of(span.start)), error));
        if let Some((line, error)) = located.min_by_key(|&(line, _)| line) {
            let was_mended = document.faults.iter().any(|fault| fault.line == Some(line));
            if !was_mended {
                // Only the message: the error's own rendering quotes the line, which may not be ours.
                let (cause, advice) = if lines[line - 1].contains('\u{a0}') {
                    ("a no-break space, as pasted from a web page", "type the line again")
                } else if lines[line - 1].trim_start().starts_with('[') {
                    (error.message(), TABLE_ADVICE)
                } else {
                    (error.message(), ADVICE)
                };
                document.faults.push(Fault::new(Some(line), format!("not valid TOML: {cause}"), advice));
            }
            if repairs < MOST_REPAIRS && !lines[line - 1].is_empty() {
                lines[line - 1] = mended(&lines[line - 1], line, was_mended).into();
                continue;
            }
        }
        flatten(table.get_ref(), "", &line_of, &mut document);
        break;
    }
    for assignment in &mut document.assignments {
        assignment.broken = document.faults.iter().any(|fault| fault.line == Some(assignment.line));
    }
    document.assignments.sort_by_key(|assignment| assignment.line);
    document
}

/// What to parse in place of a broken line. The key is kept if possible, since a broken adaptive setting must still
/// cause the fallback to `fixed`.
fn mended(line: &str, number: usize, was_mended: bool) -> String {
    match line.split_once('=') {
        _ if was_mended => String::new(),
        _ if line.trim_start().starts_with('[') => format!("[{LOST_TABLE}{number}]"),
        Some((key, _)) => format!("{key}= 0"),
        None => String::new(),
    }
}

fn flatten(table: &DeTable, prefix: &str, line_of: &dyn Fn(usize) -> usize, document: &mut Document) {
    for (name, value) in table {
        let key = [prefix, name.get_ref()].concat();
        let line = line_of(name.span().start);
        let mut items: Option<Vec<String>> = None;
        let text = match value.get_ref() {
            DeValue::Table(_) if key.starts_with(LOST_TABLE) => continue,
            DeValue::Table(inner) => {
                flatten(inner, &[&key, "."].concat(), line_of, document);
                document.sections.push(key);
                continue;
            }
            DeValue::Array(array) => {
                items = array.iter().map(|item| scalar(item.get_ref())).collect();
                items.as_ref().map(|words| ["[", &words.join(","), "]"].concat())
            }
            other => scalar(other),
        };
        let key = properties::native_key(&key).unwrap_or(key);
        let text = text.unwrap_or_else(|| "[...]".into());
        document.assignments.push(Assignment { items, ..Assignment::new(key, text, line) });
    }
}

fn scalar(value: &DeValue) -> Option<String> {
    Some(match value {
        DeValue::String(text) => text.trim().to_owned(),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix()).ok()?.to_string(),
        DeValue::Float(number) => number.as_str().to_owned(),
        DeValue::Boolean(truth) => truth.to_string(),
        DeValue::Datetime(moment) => moment.to_string(),
        DeValue::Array(_) | DeValue::Table(_) => return None,
    })
}
