//! Staying on as the runner of a whole program, such as a page.

use std::cell::Cell;
use std::io::Write;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::exit::{BUSY, become_or_fail};
use crate::history::End;
use crate::host::process::bytes_written_by_children;
use crate::pool::{Admission, Peer};
use crate::runner::{Runner, Stop};
use crate::sys::fd::{Raw, STDOUT};
use crate::sys::panic::surviving;
use crate::sys::process::{Launch, family_cpu};

const PIPE_BYTES: usize = 64 << 10;

/// This name tells whoever measures the work that our waking up is no part of it.
pub fn become_a_runner() {
    let _ = nix::sys::prctl::set_name(c"git-throttle");
}

/// Runs `launch`, which is one of git's programs and has been let in, and records it. Returns the status to exit with, or
/// the line for a client that is refused after all.
pub fn run(launch: &Launch, admission: &mut Admission, peer: &mut dyn Peer) -> Result<u8, String> {
    run_by(launch, admission, |runner, admission| {
        let outcome = runner.run(launch, &mut admission.on_behalf_of(peer)).ok()?;
        admission.record.bytes = bytes_written_by_children();
        Some(outcome)
    })
}

/// The same for any program. It may write to much else, so its output is passed on, and counted in `sent`.
pub fn relay(
    launch: &Launch,
    admission: &mut Admission,
    peer: &mut dyn Peer,
    sent: &Cell<u64>,
) -> Result<u8, String> {
    run_by(launch, admission, |runner, admission| {
        let (writes, mut has_started) = (admission.operation.writes, false);
        let pass_on = |_, bytes: &[u8]| {
            has_started = true;
            sent.set(sent.get() + bytes.len() as u64);
            match Raw(STDOUT).write_all(bytes) {
                // What may write is left to finish without its client.
                Err(_) if !writes => Err(Stop::Abandoned.into()),
                _ => Ok(()),
            }
        };
        let mut command = launch.child_that_gets(Signal::SIGTERM);
        let read = runner.read(
            &mut command,
            (PIPE_BYTES, Duration::MAX),
            &mut admission.on_behalf_of(peer),
            pass_on,
        );
        admission.record.bytes = Some(sent.get());
        match read.map_err(anyhow::Error::downcast) {
            Ok(status) => Some(Ok(status)),
            Err(Ok(stop)) => Some(Err(stop)),
            Err(Err(_)) => has_started.then_some(Ok(1)),
        }
    })
}

/// `run` returns `None` if the program cannot be started.
fn run_by(
    launch: &Launch,
    admission: &mut Admission,
    run: impl FnOnce(&mut Runner, &mut Admission) -> Option<Result<u8, Stop>>,
) -> Result<u8, String> {
    // Work that rides on another operation's ticket is part of that operation.
    if admission.entry().is_none() {
        return Ok(become_or_fail(launch));
    }
    become_a_runner();
    let mut runner = Runner::default();
    let Some(outcome) = run(&mut runner, admission) else { return Ok(become_or_fail(launch)) };
    record(admission, &runner, &outcome, Duration::ZERO);
    outcome.or_else(|stop| match stop {
        Stop::Abandoned => Ok(BUSY),
        Stop::Refused(line) | Stop::Ceiling(line) => Err(line),
    })
}

/// `others` is the CPU time of the operation's processes that are not below this one.
pub fn record(admission: &mut Admission, runner: &Runner, outcome: &Result<u8, Stop>, others: Duration) {
    let _ = surviving("the record of an operation", || {
        admission.note_run(runner, outcome.as_ref().err());
        admission.note_end(if *outcome == Ok(0) { End::Done } else { End::Failed });
        admission.finish(Some(family_cpu() + others));
        Ok(())
    });
}
