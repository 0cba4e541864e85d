//! Ending a git service from outside: with a line that its client can read, and without harm to the repository.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

use super::pkt_line::{Band, on_band};
use crate::host::pinned::{Pinned, Signal};
use crate::host::process::{bytes_read, command, is_stopped, waits_for_input};
use crate::sys::fd;

/// How long a process may take to pass a line on, or to end.
const PATIENCE: Duration = Duration::from_secs(2);

fn within_patience(mut is_done: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !is_done() {
        if started.elapsed() > PATIENCE {
            return false;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    true
}

/// Git relays its children's stderr to the client. It reads again only once it has passed on what it read before.
fn tell(stderr: Option<File>, line: &str) {
    let Some(mut pipe) = stderr else { return };
    for part in [line, "\n"] {
        if pipe.write_all(part.as_bytes()).is_err() || !within_patience(|| fd::unread(&pipe) == Some(0)) {
            return;
        }
    }
    std::thread::sleep(Duration::from_millis(20));
}

fn end(root: &Pinned, signal: Signal, others: &[Pinned]) {
    root.send(signal);
    others.iter().for_each(|other| _ = other.send(Signal::TERM));
    if !within_patience(|| others.iter().chain([root]).all(|process| process.ends_within(Duration::ZERO))) {
        others.iter().chain([root]).for_each(|process| _ = process.send(Signal::KILL));
    }
}

/// Ends `upload-pack` before its child, or it would report corruption. What is below the pack stage is left to
/// that: a builder stops by itself, unless others want its pack.
pub fn fetch(root: &Pinned, line: &str) {
    let children = root.descendants(Pinned::is_ours);
    let relayed = children.first().and_then(|child| child.pipe(2));
    let connection = root.pipe(1).filter(|_| relayed.is_some());
    tell(relayed.or_else(|| root.pipe(2)), line);
    // Of SIGPIPE, git's own servers make no report.
    end(root, Signal::PIPE, &children);
    // Some clients show only the error band.
    let _ = connection.map(|mut connection| connection.write(on_band(Band::Error, line).as_bytes()));
}

/// Git removes its locks and temporary files on SIGTERM.
pub fn command_family(root: &Pinned, line: &str) {
    let family = root.descendants(|_| false);
    tell(family.first().and_then(|process| process.pipe(2)).or_else(|| root.pipe(2)), line);
    end(root, Signal::TERM, &family);
}

/// Returns false if the push may have begun to update refs, and has been left alone.
pub fn push(root: &Pinned, line: &str) -> bool {
    let mut is_cut = false;
    within_patience(|| {
        is_cut = fail_a_check(root, line) || end_while_it_listens(root, line);
        is_cut || root.ends_within(Duration::ZERO)
    });
    is_cut
}

/// If one of the steps before any update fails, `receive-pack` refuses every ref and removes what it has received.
fn fail_a_check(root: &Pinned, line: &str) -> bool {
    let comes_first = |child: &Pinned| {
        let words = command(child.pid);
        words.iter().any(|word| {
            matches!(word.rsplit('/').next(), Some("index-pack" | "unpack-objects" | "pre-receive"))
        })
    };
    let Some(step) = root.children().into_iter().find(comes_first) else { return false };
    // Stopped, it cannot succeed while the client is being told that it will not.
    step.send(Signal::STOP);
    if !within_patience(|| is_stopped(step.pid) || step.ends_within(Duration::ZERO)) || !is_stopped(step.pid)
    {
        step.send(Signal::CONT);
        return false;
    }
    let _ = step.pipe(2).or_else(|| root.pipe(2)).map(|mut pipe| pipe.write(format!("{line}\n").as_bytes()));
    end(&step, Signal::KILL, &step.descendants(|_| false));
    // It may still be waiting for its client.
    root.ends_within(PATIENCE) || root.send(Signal::TERM)
}

/// With no child, a `receive-pack` that sleeps on its input has not been sent its commands or its pack.
fn end_while_it_listens(root: &Pinned, line: &str) -> bool {
    let before = bytes_read(root.pid);
    if before.is_none() || !root.children().is_empty() || !waits_for_input(root.pid) {
        return false;
    }
    root.send(Signal::STOP);
    let is_cut = within_patience(|| is_stopped(root.pid))
        && bytes_read(root.pid) == before
        && root.children().is_empty();
    if is_cut {
        let _ = root.pipe(2).map(|mut pipe| pipe.write(format!("{line}\n").as_bytes()));
    }
    root.send(if is_cut { Signal::KILL } else { Signal::CONT });
    is_cut
}
