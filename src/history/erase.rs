//! Erasing a client from a file of JSON lines: the history, or the log.
//!
//! Each of the client's lines is overwritten with spaces. So nothing is lost that others append meanwhile, and the file
//! keeps its owner.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::FileExt;

const FIELD: &[u8] = b"\"client\":";

/// The clients that `line` names. The line is searched as text, so that a name is found in a damaged line too.
fn clients(line: &[u8]) -> impl Iterator<Item = String> {
    let starts = line.windows(FIELD.len()).enumerate().filter(|(_, window)| *window == FIELD);
    starts.filter_map(|(at, _)| {
        serde_json::Deserializer::from_slice(&line[at + FIELD.len()..]).into_iter().next()?.ok()
    })
}

/// Returns how many lines it has erased.
pub fn erase_lines(file: &File, is_theirs: &dyn Fn(&str) -> bool) -> io::Result<u64> {
    let mut offset = 0;
    let mut erased = 0;
    for line in BufReader::new(file).split(b'\n') {
        let line = line?;
        if clients(&line).any(|client| is_theirs(&client)) {
            file.write_all_at(&vec![b' '; line.len()], offset)?;
            erased += 1;
        }
        offset += line.len() as u64 + 1;
    }
    if erased > 0 {
        file.sync_data()?;
    }
    Ok(erased)
}
