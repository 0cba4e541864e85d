//! Reading one file of the history. Parsing is most of the work, so two threads take batches of lines in turn.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::mpsc;
use std::thread;

use memchr::{memchr, memmem};

use super::record::Record;

const BATCH: u64 = 1 << 18;
const LONGEST_LINE: u64 = 1 << 16;
/// Texts have their quotes escaped, so this is nowhere else in a line.
const RECORD_START: &[u8] = b"{\"version\":";

/// Visits each line in order: its record, if it has one, and whether the line is whole.
pub fn read<F: Read + Send, V: FnMut(Option<Record>, bool) + Send>(file: F, visit: V) -> io::Result<()> {
    // The file and the visitor pass from each thread to the other, which keeps the batches in order.
    let (first, second) = (mpsc::channel(), mpsc::channel());
    let (first_visits, second_visits) = (mpsc::channel(), mpsc::channel());
    let _ = (first.0.send(BufReader::new(file)), first_visits.0.send(visit));
    thread::scope(|scope| {
        let helper = thread::Builder::new().spawn_scoped(scope, move || {
            take_turns((first.0, second.1), (first_visits.0, second_visits.1))
        })?;
        let result = take_turns((second.0, first.1), (second_visits.0, first_visits.1));
        result.and(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// To the other thread, and from it.
type Turn<T> = (mpsc::Sender<T>, mpsc::Receiver<T>);

fn take_turns(files: Turn<impl BufRead>, visitors: Turn<impl FnMut(Option<Record>, bool)>) -> io::Result<()> {
    let mut batch = Vec::new();
    for mut file in files.1 {
        batch.clear();
        if (&mut file).take(BATCH).read_to_end(&mut batch)? == 0 {
            break;
        }
        (&mut file).take(LONGEST_LINE).read_until(b'\n', &mut batch)?;
        let _ = files.0.send(file);
        let lines: Vec<_> = parse(&batch).collect();
        let Ok(mut visit) = visitors.1.recv() else { break };
        lines.into_iter().for_each(|(record, is_whole)| visit(record, is_whole));
        let _ = visitors.0.send(visit);
    }
    Ok(())
}

fn parse(mut lines: &[u8]) -> impl Iterator<Item = (Option<Record<'_>>, bool)> {
    let record = |bytes| serde_json::from_str::<Record>(str::from_utf8(bytes).ok()?).ok();
    std::iter::from_fn(move || {
        let length = memchr(b'\n', lines).map_or(lines.len(), |end| end + 1);
        let line = lines.split_off(..length).filter(|line| !line.is_empty())?;
        // A write that was cut short leaves half a record, and the next goes on in the same line.
        let last = || record(&line[memmem::rfind(line, RECORD_START)?..]);
        Some(record(line).map_or_else(|| (last(), false), |whole| (Some(whole), true)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_of_any_number_of_batches_is_visited_once_and_in_order() {
        for count in [0, 1, 3000, 6000, 9000] {
            let line = |number| {
                serde_json::to_string(&Record { request: Some(number), ..Record::default() }).unwrap() + "\n"
            };
            let (text, mut seen) = ((0..count).map(line).collect::<String>(), Vec::new());
            read(text.as_bytes(), |record, is_whole| seen.push((record.unwrap().request.unwrap(), is_whole)))
                .unwrap();
            assert_eq!(seen, (0..count).map(|number| (number, true)).collect::<Vec<_>>());
        }
    }
}
