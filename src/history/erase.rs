//! Erasing lines from a file of JSON lines: the history, or the log.
//!
//! Each such line is overwritten with spaces. So nothing is lost that others append meanwhile, and the file keeps its owner.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::FileExt;

/// The texts that `line` has under the key `name`. The line is searched as text, so that they are found in a damaged line
/// too.
pub fn texts_in(line: &[u8], name: &str) -> Vec<String> {
    let key = format!("\"{name}\":");
    let starts = line.windows(key.len()).enumerate().filter(|(_, window)| *window == key.as_bytes());
    let text_at =
        |at: usize| serde_json::Deserializer::from_slice(&line[at + key.len()..]).into_iter().next()?.ok();
    starts.filter_map(|(at, _)| text_at(at)).collect()
}

/// Returns how many lines it has erased.
pub fn erase_lines(file: &File, must_go: &mut dyn FnMut(&[u8]) -> bool) -> io::Result<u64> {
    let mut offset = 0;
    let mut erased = 0;
    for line in BufReader::new(file).split(b'\n') {
        let line = line?;
        if must_go(&line) {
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
