//! The history's files: `DATE.jsonl` for each day in UTC, and `DATE.TIME.jsonl` for a part of it that grew too large.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nix::fcntl::OFlag;

use super::erase::erase_lines;
use super::record::Record;
use crate::config::HistorySettings;
use crate::sys::clock::{file_age, modified, unix_ms};
use crate::sys::folder::Folder;

/// The oldest records are dropped in steps of this share of `max_size`.
const PARTS: u64 = 8;
const LONGEST_LINE: u64 = 1 << 16;
/// Texts have their quotes escaped, so this is nowhere else in a line.
const RECORD_START: &[u8] = b"{\"version\":";

pub struct History<'a> {
    pub path: PathBuf,
    pub settings: &'a HistorySettings,
}

/// The files, the oldest first: each one's name, size and last change.
fn files(folder: &Folder) -> io::Result<Vec<(String, u64, SystemTime)>> {
    let is_ours = |name: &String| {
        let date = name.split('.').next().unwrap_or_default();
        name.ends_with(".jsonl") && humantime::parse_rfc3339(&format!("{date}T00:00:00Z")).is_ok()
    };
    let mut names: Vec<String> = folder.names()?.into_iter().filter(is_ours).collect();
    names.sort();
    let describe =
        |name: String| folder.stat(&name).ok().map(|status| (name, status.st_size as u64, modified(&status)));
    Ok(names.into_iter().filter_map(describe).collect())
}

fn parse(line: &[u8]) -> Option<Record<'_>> {
    serde_json::from_str(str::from_utf8(line).ok()?).ok()
}

/// A write that was cut short leaves half a record, and the next write goes on in the same line.
fn last_record(line: &[u8]) -> Option<&[u8]> {
    Some(&line[line.windows(RECORD_START.len()).rposition(|window| window == RECORD_START)?..])
}

/// Erases the records of some clients from the history in `folder`. Returns, for each file, how many there were.
pub fn erase(folder: &Folder, is_theirs: &dyn Fn(&str) -> bool) -> Vec<Result<u64>> {
    let erase_in = |name: &str, changed: SystemTime| {
        let file = folder.file(name, OFlag::O_RDWR)?;
        let lines = erase_lines(&file, is_theirs)?;
        // A file's age decides when it is removed, so its time is put back. Only its owner and root may do that.
        if lines > 0 && file_age(changed) > Duration::from_secs(86400) {
            let _ = file.set_modified(changed);
        }
        io::Result::Ok(lines)
    };
    let place = |name: &str| folder.path().join(name).display().to_string();
    let (mut results, mut seen) = (Vec::new(), HashSet::new());
    // A file that is renamed meanwhile, because it has grown large, turns up in the next listing.
    loop {
        let mut unseen = match files(folder) {
            Ok(files) => files,
            Err(error) => return vec![Err(error).context(place(""))],
        };
        unseen.retain(|(name, ..)| seen.insert(name.clone()));
        if unseen.is_empty() {
            return results;
        }
        for (name, _, changed) in unseen {
            results.push(erase_in(&name, changed).with_context(|| place(&name)));
        }
    }
}

impl History<'_> {
    /// One write to a file that is open for appending stays whole, so writers need no lock.
    pub fn append(&self, records: &[Record]) -> Result<()> {
        let mut lines = Vec::with_capacity(512);
        for record in records {
            serde_json::to_writer(&mut lines, record)?;
            lines.push(b'\n');
        }
        let folder = Folder::open_or_make(&self.path)?;
        let today = &humantime::format_rfc3339_seconds(SystemTime::now().max(SystemTime::UNIX_EPOCH))
            .to_string()[..10];
        let name = format!("{today}.jsonl");
        let write = || {
            let mut file = folder.file(&name, OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_CREAT)?;
            file.write_all(&lines)?;
            let size = file.stream_position()?;
            let is_full = size >= self.settings.max_size / PARTS;
            if is_full && folder.holds(&name, &file) {
                folder.rename(&name, &format!("{today}.{}.jsonl", unix_ms()))?;
            }
            let is_new = size == lines.len() as u64;
            if is_full || is_new { self.prune(&folder) } else { Ok(()) }
        };
        write().with_context(|| format!("cannot write to {}", self.path.display()))
    }

    /// Leaves room for the file that is being written to grow.
    fn prune(&self, folder: &Folder) -> io::Result<()> {
        let mut room = Some(self.settings.max_size - self.settings.max_size / PARTS);
        for (name, size, changed) in files(folder)?.into_iter().rev() {
            room = room.and_then(|room| room.checked_sub(size));
            if room.is_none() || file_age(changed) > self.settings.max_age {
                folder.remove(&name);
            }
        }
        Ok(())
    }

    /// Visits the records of the last `span`, roughly in order. Returns how many lines were damaged.
    pub fn read(&self, folder: &Folder, span: Duration, mut visit: impl FnMut(&Record)) -> Result<u64> {
        let span = span.min(self.settings.max_age);
        let earliest = unix_ms() as f64 / 1e3 - span.as_secs_f64();
        let mut damaged = 0;
        let mut line = Vec::new();
        for (name, _, changed) in files(folder)? {
            if changed.elapsed().unwrap_or_default() > span {
                continue;
            }
            let file = match folder.file(&name, OFlag::O_RDONLY) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                file => file.with_context(|| format!("cannot read {name}"))?,
            };
            let mut file = BufReader::new(file);
            while (&mut file).take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
                let whole = parse(&line);
                // A line that has been erased is blank.
                if whole.is_none() && !line.trim_ascii().is_empty() {
                    damaged += 1;
                }
                if let Some(record) = whole.or_else(|| parse(last_record(&line)?))
                    && record.version == Record::VERSION
                    && record.time >= earliest
                {
                    visit(&record);
                }
                line.clear();
            }
        }
        Ok(damaged)
    }
}
