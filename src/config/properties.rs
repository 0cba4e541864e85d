//! Java properties, as in `bitbucket.properties`.
//!
//! Such a file holds passwords. A line that is not ours is dropped here, whatever is wrong with it.

use super::document::{Assignment, Document, Fault};

const RESOURCES: [(&str, &str); 2] =
    [("throttle.resource.scm-hosting", "hosting"), ("throttle.resource.scm-refs", "refs")];
/// Our other keys go under this prefix. Those that no other program would use may also go without.
const PREFIX: &str = "git-throttle.";
const BARE_KEYS: [&str; 7] = ["git", "state_dir", "cpus", "on_error", "fetch_ticket", "nice", "log"];
const BARE_SECTIONS: [&str; 2] = ["pack_objects_limiting.", "pack_objects_cache."];

/// Our name for one of Bitbucket's properties.
pub(super) fn native_key(key: &str) -> Option<String> {
    if key == "scaling.concurrency" {
        return Some("cpus".into());
    }
    RESOURCES.iter().find_map(|(property, section)| match key.strip_prefix(property)? {
        ".adaptive.interval" => Some([section, ".interval"].concat()),
        rest if rest.is_empty() || rest.starts_with('.') => Some([section, rest].concat()),
        _ => None,
    })
}

fn our_key(key: &str) -> Option<String> {
    if let Some(native) = native_key(key) {
        return Some(native);
    }
    if let Some(unprefixed) = key.strip_prefix(PREFIX) {
        return Some(unprefixed.to_owned());
    }
    let is_bare = BARE_KEYS.contains(&key) || BARE_SECTIONS.iter().any(|section| key.starts_with(section));
    is_bare.then(|| key.to_owned())
}

/// The property that a key which is not ours was probably meant to start with.
fn near_miss(key: &str) -> Option<&'static str> {
    let mut wanted = RESOURCES.iter().map(|(property, _)| *property).chain(["scaling.concurrency"]);
    let ends = || key.match_indices('.').map(|(end, _)| end).chain([key.len()]).take(4);
    wanted.find(|property| {
        ends().any(|end| {
            end.abs_diff(property.len()) <= 2
                && strsim::osa_distance(&key[..end].to_lowercase(), property) <= 2
        })
    })
}

pub fn parse(text: &str) -> Document {
    let mut document = Document::default();
    let mut lines = text.split('\n').zip(1..);
    while let Some((first, number)) = lines.next() {
        let mut line = first.trim_start().to_owned();
        if line.is_empty() || line.starts_with(['#', '!']) {
            continue;
        }
        let mut continued = false;
        while line.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1 {
            line.pop();
            let Some((next, _)) = lines.next() else { break };
            line.push_str(next.trim_start());
            continued = true;
            if next.trim().is_empty() {
                break;
            }
        }
        let (key, value) = split(&line);
        if let Some(key) = our_key(&key) {
            // A stray backslash joins the next line to ours, and that one may be a password.
            document.assignments.push(Assignment::continued(key, value, number, continued));
        } else if let Some(property) = near_miss(&key) {
            let cause = "a misspelt property";
            document.faults.push(Fault::new(Some(number), cause, format!("did you mean `{property}`?")));
        }
    }
    document
}

/// The key ends at the first `=`, `:` or space that is not escaped.
fn split(line: &str) -> (String, String) {
    let mut escaped = false;
    let end = line.find(|character: char| {
        let separates = !escaped && (character == '=' || character == ':' || character.is_whitespace());
        escaped = !escaped && character == '\\';
        separates
    });
    let (key, rest) = line.split_at(end.unwrap_or(line.len()));
    let rest = rest.trim_start();
    let value = unescape(rest.strip_prefix(['=', ':']).unwrap_or(rest));
    let value = value.trim();
    let unquoted = ['"', '\''].iter().find_map(|&quote| value.strip_prefix(quote)?.strip_suffix(quote));
    (unescape(key), unquoted.unwrap_or(value).trim().to_owned())
}

fn unescape(text: &str) -> String {
    let mut plain = String::with_capacity(text.len());
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        if character != '\\' {
            plain.push(character);
            continue;
        }
        let Some(escape) = characters.next() else { break };
        plain.push(match escape {
            't' => '\t',
            'n' => '\n',
            'r' => '\r',
            'f' => '\x0c',
            'u' => {
                let digits: String = characters.by_ref().take(4).collect();
                u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32).unwrap_or('\u{fffd}')
            }
            other => other,
        });
    }
    plain
}
