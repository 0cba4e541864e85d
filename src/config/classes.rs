//! The `[[class]]` tables. Each is read by itself, so that a fault costs only that class.
//!
//! Parsing a hundred of them would slow every request, so the result is kept in the state folder.

use serde::{Deserialize, Serialize};

use super::document::{Fault, Invalid};
use super::reader::{BELONGS_AT_THE_TOP, Reader, strays};
use super::value::{self, Choice};
use super::{planner, toml};
use crate::policy::budget::{Budget, Per};
use crate::policy::class::{Class, Membership, Priority, Rule};
use crate::policy::pattern::{self, Requester};
use crate::sys::folder::Folder;

pub const MOST: usize = 255;
pub const LONGEST_NAME: usize = 32;
/// The file in the state folder that has the parsed classes. Its name must change with the layout of [`Classes`].
const PARSED: &str = "classes.v3";
const SERVICES: [&str; 7] =
    ["upload-pack", "receive-pack", "upload-archive", "dumb-http", "gc", "run", "cgi"];

impl Choice for Priority {}
impl Choice for Per {}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Classes {
    pub rules: Vec<Rule>,
    pub faults: Vec<Fault>,
    /// The classes that are ignored although each of their keys is valid.
    #[serde(skip)]
    pub(super) ignored: Vec<Rule>,
}

impl Classes {
    /// `text` has the file's classes on their own lines, and nothing else. `commands` are the git commands that take a ticket.
    pub(super) fn parse(text: &str, commands: &[String]) -> Self {
        let mut classes = Self::default();
        let lines: Vec<&str> = text.split('\n').collect();
        let mut line = 1;
        for section in lines.chunk_by(|_, next| !toml::is_class_header(next)) {
            if toml::is_class_header(section[0]) {
                // The body is parsed as a file of its own, in which `[class.budget]` is `[budget]`.
                let unnested = |line: &&str| match line.trim_start().strip_prefix(toml::TABLE_OF_A_CLASS) {
                    Some(name) => format!("[{name}"),
                    None => line.to_string(),
                };
                let body: Vec<String> = section[1..].iter().map(unnested).collect();
                classes.add(line, &body.join("\n"), commands);
            }
            line += section.len();
        }
        classes.drop_loopholes();
        classes
    }

    /// Like [`Classes::parse`], but reuses the result that is stored in `folder` if it was made from the same input.
    pub(super) fn load(text: &str, commands: &[String], folder: &Folder) -> Self {
        let source = [text, &commands.join(" "), env!("CARGO_PKG_VERSION")];
        let checksum = |parsed: &[u8]| {
            let mut hasher = crc32fast::Hasher::new();
            for part in source {
                hasher.update(part.as_bytes());
            }
            hasher.update(parsed);
            hasher.finalize().to_le_bytes()
        };
        let stored = folder.read(PARSED);
        if let Some((parsed, stored_checksum)) = stored.split_last_chunk()
            && *stored_checksum == checksum(parsed)
            && let Ok(classes) = postcard::from_bytes(parsed)
        {
            return classes;
        }
        let classes = Self::parse(text, commands);
        let parsed = postcard::to_stdvec(&classes).unwrap_or_default();
        let _ = folder.replace(PARSED, &[&parsed[..], &checksum(&parsed)].concat(), |_| Ok(()));
        classes
    }

    fn add(&mut self, line: usize, body: &str, commands: &[String]) {
        let document = toml::parse(body);
        let mut reader = Reader::recording(&document);
        let glob = |text: &str| Ok(pattern::check(text).map(|()| text.to_owned())?);
        let cap = value::optional(|text| value::count(text, 1.0).map(|_| text.to_owned()));
        let rule = Rule {
            name: reader.get("name", String::new(), name),
            line,
            client: reader.list("client", |text| Ok(pattern::check_client(text).map(|()| text.to_owned())?)),
            repo: reader.list("repo", |text| glob(text.trim_end_matches('/'))),
            service: reader.list("service", |text| service(text, commands)),
            agent: reader.list("agent", glob),
            priority: reader.get("priority", Priority::Normal, value::choice("write low, normal or high")),
            anonymous: reader.get("anonymous", None, |text| value::switch(text).map(Some)),
            max: reader.get("max", None, &cap),
            client_max: reader.get("per_client.max", None, &cap),
            budget: budget(&mut reader),
            exempt: reader.get("exempt", false, value::switch),
        };
        let in_the_file = |fault: Fault| Fault { line: Some(line + fault.line.unwrap_or(0)), ..fault };
        // A line that is added at the end of a file lands in its last class, and must not cost the server that class.
        let mut unasked = document.assignments.iter().filter(|assignment| !assignment.asked.get()).peekable();
        let other_keys = if unasked.peek().is_some() { planner::every_key() } else { Vec::new() };
        for assignment in unasked.filter(|assignment| other_keys.contains(&assignment.key)) {
            assignment.asked.set(true);
            let cause = format!("`{}` is no key of a class, so it has no effect here", assignment.key);
            self.faults.push(in_the_file(Fault::new(Some(assignment.line), cause, BELONGS_AT_THE_TOP)));
        }
        let strays = strays(&document, reader.settings.as_deref().unwrap_or_default());
        let faults = [document.faults.clone(), reader.faults, strays].concat();
        let mut faults: Vec<Fault> = faults.into_iter().map(in_the_file).collect();
        if faults.is_empty() {
            match self.objection(&rule) {
                Some((cause, advice)) => {
                    faults.push(Fault::new(Some(line), cause, advice));
                    self.ignored.push(rule);
                }
                None => self.rules.push(rule),
            }
        }
        for mut fault in faults {
            fault.suggestion += "; until then this class is ignored";
            self.faults.push(fault);
        }
    }

    /// What is wrong with a rule whose keys are each valid, and what to do about it.
    fn objection(&self, rule: &Rule) -> Option<(&'static str, &'static str)> {
        if rule.name.is_empty() {
            Some(("a class has no name", "add one, such as name = \"ci\""))
        } else if self.rules.iter().any(|earlier| earlier.name == rule.name) {
            Some(("an earlier class has the same name", "rename one, or give the first a list of patterns"))
        } else if self.rules.len() == MOST {
            Some(("there are more than 255 classes", "give one class a list of patterns"))
        } else if rule.exempt
            && (rule.max.is_some() || rule.client_max.is_some() || rule.priority != Priority::Normal)
        {
            Some(("an exempt class never waits, so it has no priority or max", "remove either"))
        } else {
            None
        }
    }

    /// Adds a class that applies after all others.
    pub(super) fn append(&mut self, rule: Rule) {
        self.rules.push(rule);
        self.drop_loopholes();
    }

    /// A client chooses its own user agent, so a class that asks for nothing else must give it no advantage.
    fn drop_loopholes(&mut self) {
        let mut index = 0;
        while let Some(rule) = self.rules.get(index) {
            if !is_open_to_all(rule) || !gives_more(rule, &self.rules[index + 1..]) {
                index += 1;
                continue;
            }
            let cause = format!(
                "class `{}` gives more for a user agent alone, which any client can claim",
                rule.name
            );
            let advice = "add `client` or `repo`, or restrict it as the classes after it are; until then this class is ignored";
            self.faults.push(Fault::new(Some(rule.line), cause, advice));
            self.rules.remove(index);
        }
    }

    /// The first class that matches.
    pub fn of(&self, requester: &Requester, cpus: f64) -> Membership {
        let Some(rule) = self.rules.iter().find(|rule| rule.matches(requester)) else {
            return Membership::default();
        };
        let [max, client_max] = [&rule.max, &rule.client_max].map(|cap| {
            cap.as_ref().map_or(0, |text| value::count(text, cpus).unwrap_or(0).try_into().unwrap_or(0))
        });
        Membership {
            name: rule.name.clone(),
            class: Class::new(&rule.name, rule.priority, max, client_max),
            budget: rule.budget.clone(),
            exempt: rule.exempt,
        }
    }
}

fn is_open_to_all(rule: &Rule) -> bool {
    let matches_all =
        |patterns: &Vec<String>| patterns.is_empty() || patterns.iter().any(|pattern| pattern == "*");
    !rule.agent.is_empty() && matches_all(&rule.client) && matches_all(&rule.repo)
}

/// To escape the restrictions of a `later` class is an advantage too.
fn gives_more(rule: &Rule, later: &[Rule]) -> bool {
    let restricts = |rule: &Rule| {
        rule.priority == Priority::Low
            || rule.max.is_some()
            || rule.client_max.is_some()
            || rule.budget.is_some()
    };
    let escapes = |other: &Budget| !rule.budget.as_ref().is_some_and(|own| own.is_within(other));
    rule.exempt
        || rule.priority == Priority::High
        || !restricts(rule) && later.iter().any(restricts)
        || later.iter().filter_map(|rule| rule.budget.as_ref()).any(escapes)
}

fn budget(reader: &mut Reader) -> Option<Budget> {
    let rejected_before = reader.rejected;
    let mut rate = |key: &str, amount: fn(&str) -> Result<f64, Invalid>, example: &'static str| {
        reader.get(key, None, value::optional(value::rate(amount, example)))
    };
    let budget = Budget {
        cpu: rate("budget.cpu", |text| Ok(value::time(text)?.as_secs_f64()), "write it as \"10m/h\""),
        clones: rate("budget.clones", clones, "write it as \"60/h\""),
        bytes: rate("budget.bytes", |text| Ok(value::size(text)? as f64), "write it as \"5GiB/d\""),
        per: reader.get("budget.per", Per::Client, value::choice("write client or class")),
    };
    let is_empty = budget.rates().count() == 0;
    if is_empty && reader.rejected == rejected_before && reader.line("budget.per").is_some() {
        let advice = "add budget.cpu, budget.clones or budget.bytes";
        reader.conflict(&["budget.per"], "budget.per is set, and there is no budget".into(), advice);
    }
    (!is_empty).then_some(budget)
}

fn clones(text: &str) -> Result<f64, Invalid> {
    text.parse::<u32>().map(f64::from).map_err(|_| Invalid::new("expected a whole number of clones", ""))
}

/// A class's name becomes a label in the metrics, so it must be plain.
fn name(text: &str) -> Result<String, Invalid> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    let wrong =
        Invalid::new("not a valid name", "use up to 32 letters, digits, points, dashes and underscores");
    (is_plain && text.len() <= LONGEST_NAME).then(|| text.to_owned()).ok_or(wrong)
}

fn service(text: &str, commands: &[String]) -> Result<String, Invalid> {
    let text = text.strip_prefix("git-").unwrap_or(text);
    let mut known = SERVICES.into_iter().chain(commands.iter().map(String::as_str));
    known.any(|service| pattern::matches(text, service)).then(|| text.to_owned()).ok_or(Invalid::new(
        "no such service",
        "write upload-pack (fetches), receive-pack (pushes), upload-archive, dumb-http, gc, run, cgi, or one of throttle_commands or page_commands",
    ))
}
