//! The history's files: `DATE.jsonl` for each day in UTC, and `DATE.TIME.jsonl` for a part of it that grew too large.
//! Refusals have files of their own, with `.refused` after the date, since a flood makes any number of them for nothing.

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
const PARTS: u64 = 32;
/// The closed files of other records may fill this many parts. Refusals have what those leave, and at least one part. The
/// last two parts are for the files that are being written.
const PARTS_FOR_OTHERS: u64 = 28;
const REFUSED: &str = ".refused";
/// Holds the Unix time up to which refusals have been dropped for want of room.
const DROPPED: &str = "refusals-dropped";
const LONGEST_LINE: u64 = 1 << 16;
/// Texts have their quotes escaped, so this is nowhere else in a line.
const RECORD_START: &[u8] = b"{\"version\":";

pub struct History<'a> {
    pub path: PathBuf,
    pub settings: &'a HistorySettings,
}

/// Where the history begins, in Unix time.
#[derive(Clone, Copy, Default)]
pub struct Coverage {
    /// `None` if it has no record.
    pub begins: Option<f64>,
    /// `None` unless earlier refusals have been dropped.
    pub refusals_begin: Option<f64>,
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

/// Erases the lines that `must_go` from the history in `folder`. Returns, for each file, how many there were.
pub fn erase(folder: &Folder, must_go: &mut dyn FnMut(&[u8]) -> bool) -> Vec<Result<u64>> {
    let mut erase_in = |name: &str, changed: SystemTime| {
        let file = folder.file(name, OFlag::O_RDWR)?;
        let lines = erase_lines(&file, must_go)?;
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
    pub fn append(&self, records: &[Record]) -> Result<()> {
        let folder = Folder::open_or_make(&self.path)?;
        for are_refusals in [false, true] {
            let mut lines = Vec::new();
            for record in records.iter().filter(|record| record.was_refused() == are_refusals) {
                serde_json::to_writer(&mut lines, record)?;
                lines.push(b'\n');
            }
            if !lines.is_empty() {
                let written = self.write(&folder, &lines, are_refusals);
                written.with_context(|| format!("cannot write to {}", self.path.display()))?;
            }
        }
        Ok(())
    }

    /// One write to a file that is open for appending stays whole, so writers need no lock.
    fn write(&self, folder: &Folder, lines: &[u8], are_refusals: bool) -> io::Result<()> {
        let now =
            humantime::format_rfc3339_seconds(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string();
        let stem = [&now[..10], if are_refusals { REFUSED } else { "" }].concat();
        let name = format!("{stem}.jsonl");
        let mut file = folder.file(&name, OFlag::O_WRONLY | OFlag::O_APPEND | OFlag::O_CREAT)?;
        file.write_all(lines)?;
        let size = file.stream_position()?;
        let is_full = size >= self.settings.max_size / PARTS;
        if is_full && folder.holds(&name, &file) {
            folder.rename(&name, &format!("{stem}.{}.jsonl", unix_ms()))?;
        }
        let is_new = size == lines.len() as u64;
        if is_full || is_new { self.prune(folder, are_refusals) } else { Ok(()) }
    }

    /// A refusal never causes another record to be dropped for want of room.
    fn prune(&self, folder: &Folder, is_for_refusals: bool) -> io::Result<()> {
        let part = self.settings.max_size / PARTS;
        let (refusals, others): (Vec<_>, Vec<_>) =
            files(folder)?.into_iter().partition(|(name, ..)| name.contains(REFUSED));
        let mut used = 0;
        let mut is_full = false;
        for (name, size, changed) in others.into_iter().rev() {
            is_full |= !is_for_refusals && used + size > PARTS_FOR_OTHERS * part;
            if is_full || file_age(changed) > self.settings.max_age {
                folder.remove(&name);
            } else {
                used += size;
            }
        }
        let mut dropped = None;
        for (name, size, changed) in refusals.into_iter().rev() {
            used += size;
            if used > (PARTS - 2) * part {
                dropped = dropped.max(Some(changed));
            }
            if dropped.is_some() || file_age(changed) > self.settings.max_age {
                folder.remove(&name);
            }
        }
        let Some(dropped) = dropped else { return Ok(()) };
        let time = dropped.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        folder.replace(DROPPED, time.to_string().as_bytes(), |_| Ok(()))
    }

    /// Takes what `folder` covers into `coverage`.
    pub fn add_coverage(&self, folder: &Folder, coverage: &mut Coverage) -> Result<()> {
        let first_time = |name: &String| {
            let lines = BufReader::new(folder.file(name, OFlag::O_RDONLY).ok()?).split(b'\n');
            lines.map_while(Result::ok).find_map(|line| Some(parse(&line)?.time))
        };
        let mut names: Vec<String> = files(folder)?.into_iter().map(|(name, ..)| name).collect();
        // An old refusal may have outlasted the other records of its time.
        names.sort_by_key(|name| name.contains(REFUSED));
        let oldest_shown = unix_ms() as f64 / 1e3 - self.settings.max_age.as_secs_f64();
        let begins = names.iter().find_map(first_time).map(|time| time.max(oldest_shown));
        coverage.begins = coverage.begins.into_iter().chain(begins).reduce(f64::min);
        let dropped = String::from_utf8_lossy(&folder.read(DROPPED)).parse().ok();
        coverage.refusals_begin = coverage.refusals_begin.into_iter().chain(dropped).reduce(f64::max);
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
