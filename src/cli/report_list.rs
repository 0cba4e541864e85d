//! `report --list`: one line for each operation.

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use crate::history::{End, Record};
use crate::text;

const HEADING: &str =
    "ARRIVED, UTC        ID           KIND           WAITED    TOOK CLIENT          REPOSITORY: OUTCOME";

/// The history is only roughly in order, so the lines are kept until all are there.
pub struct List {
    is_json: bool,
    lines: Vec<(f64, String)>,
}

fn outcome(record: &Record) -> String {
    let cause = record.waited_for.as_ref().map(|cause| format!(", waiting for {cause}")).unwrap_or_default();
    match record.end {
        End::Unknown => "let in".into(),
        End::Done => "done".into(),
        End::Failed => "failed in git".into(),
        End::Left => "the client left".into(),
        End::QueueFull => format!("refused: the queue was full{cause}"),
        End::Timeout => format!("refused: timed out in the queue{cause}"),
        End::Blocked => "refused: blocked".into(),
        End::OverBudget => "refused: over its budget".into(),
        End::Cancelled => "cancelled by the operator".into(),
        End::Ceiling => "ended: it passed max_memory or max_time".into(),
        End::Stalled => "ended: it had stalled".into(),
    }
}

fn line(record: &Record) -> String {
    let arrived = UNIX_EPOCH + Duration::from_secs((record.time as u64).min(u32::MAX.into()));
    let arrived = humantime::format_rfc3339_seconds(arrived).to_string()[..19].replace('T', " ");
    let (kind, waited) = (<&str>::from(record.kind), text::seconds(record.wait));
    let took = record.duration.map_or("?".into(), text::seconds);
    let Record { id, client, repo, .. } = record;
    let line = format!(
        "{arrived} {id:<12} {kind:<13} {waited:>7} {took:>7} {client:<15} {repo}: {}",
        outcome(record)
    );
    // Any account of the pool can write to the history.
    text::printable(line.as_bytes())
}

impl List {
    pub fn new(is_json: bool) -> Self {
        Self { is_json, lines: Vec::new() }
    }

    pub fn add(&mut self, record: &Record) {
        if !record.extra {
            let text =
                if self.is_json { serde_json::to_string(record).unwrap_or_default() } else { line(record) };
            self.lines.push((record.time, text));
        }
    }

    pub fn print(mut self, out: &mut impl Write) -> io::Result<()> {
        self.lines.sort_by(|one, other| one.0.total_cmp(&other.0));
        let lines: Vec<String> = self.lines.into_iter().map(|(_, line)| line).collect();
        if self.is_json {
            writeln!(out, "{{\"version\":1,\"operations\":[\n{}\n]}}", lines.join(",\n"))
        } else if lines.is_empty() {
            writeln!(out, "No operation of that period matches.")
        } else {
            writeln!(out, "{HEADING}\n{}", lines.join("\n"))
        }
    }
}
