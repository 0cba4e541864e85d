//! TOML, flattened to dotted keys. What parses is kept even if another line does not.

use std::borrow::Cow;

use ::toml::de::{DeTable, DeValue};

use super::{Document, Entry, Fault, properties};

pub fn parse(text: &str) -> Document {
    let text = without_slash_comments(text);
    let line_ends: Vec<usize> = text.match_indices('\n').map(|(offset, _)| offset).collect();
    let line_of = |offset: usize| line_ends.partition_point(|&end| end < offset) + 1;
    let (table, errors) = DeTable::parse_recoverable(&text);
    let mut document = Document::default();
    // The parser's own rendering would quote the line, which may not be ours.
    for error in errors.iter().take(20) {
        let line = error.span().map(|span| line_of(span.start));
        if !document.faults.iter().any(|fault| fault.line == line) {
            let advice = "write `key = value` once for each key, with text such as \"75%\" or \"2*cpu\" in quotes and a point in decimals (0.75); a Java properties file must be named *.properties";
            document.faults.push(Fault::new(line, format!("not valid TOML: {}", error.message()), advice));
        }
    }
    flatten(table.get_ref(), "", &line_of, &mut document);
    // The parser guesses at a broken line: `0,75` would come through as 0.
    for entry in &mut document.entries {
        entry.broken = document.faults.iter().any(|fault| fault.line == Some(entry.line));
    }
    document.entries.sort_by_key(|entry| entry.line);
    document
}

/// Gitaly's documentation has `//` comment lines in its TOML.
fn without_slash_comments(text: &str) -> Cow<'_, str> {
    if !text.contains("//") {
        return text.into();
    }
    text.split_inclusive('\n')
        .map(|line| if line.trim_start().starts_with("//") { "\n" } else { line })
        .collect()
}

fn flatten(table: &DeTable, prefix: &str, line_of: &dyn Fn(usize) -> usize, document: &mut Document) {
    for (name, value) in table {
        let key = [prefix, name.get_ref()].concat();
        let line = line_of(name.span().start);
        let text = match value.get_ref() {
            DeValue::Table(inner) => {
                flatten(inner, &[&key, "."].concat(), line_of, document);
                document.sections.push(key);
                continue;
            }
            DeValue::Array(items) => {
                let words: Option<Vec<String>> = items.iter().map(|item| scalar(item.get_ref())).collect();
                words.map(|words| ["[", &words.join(","), "]"].concat())
            }
            other => scalar(other),
        };
        let key = properties::native_key(&key).unwrap_or(key);
        document.entries.push(Entry::new(key, text.unwrap_or_else(|| "[...]".into()), line));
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
