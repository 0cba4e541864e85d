//! Letting a pack in on trial, and sending it back to the queue if it outgrows its level.

use std::io;
use std::process::Stdio;
use std::time::{Duration, Instant};

use super::admission::{Admission, Verdict};
use super::peer::Peer;
use crate::git::pack_request::PackRequest;
use crate::git::supervisor::Supervisor;
use crate::git::trial::{Trial, TrialStep};
use crate::host::priority::lower_child;
use crate::log::ledger::Topic;
use crate::policy::entry::Flags;
use crate::policy::level::{Level, SMALL_CPU};
use crate::policy::operation::Stage;
use crate::sys::process::Launch;

/// A trial whose pack is thrown away must not take long, even if it waits for a disk.
const PATIENCE: Duration = Duration::from_secs(1);

/// The bare `pack-objects`, and its input.
#[derive(Clone, Copy)]
pub struct Pack<'a> {
    pub pack_objects: &'a Launch,
    pub request: &'a PackRequest,
}

impl Pack<'_> {
    fn start(self, admission: &Admission, stderr: Stdio) -> io::Result<Trial> {
        Trial::start(self.pack_objects, self.request, Supervisor::new(admission.terms()), stderr)
    }

    /// Waits for its tickets. If it is let in on trial, also returns the pack, once it can no longer be sent back.
    pub fn enter(self, admission: &mut Admission, peer: &mut dyn Peer) -> (Verdict, Option<Trial>) {
        loop {
            let verdict = admission.enter(Stage::BuildPack, peer);
            if !matches!(verdict, Verdict::Go) || !admission.is_on_trial() {
                return (verdict, None);
            }
            match self.build_level_by_level(admission) {
                Ok(Some(trial)) => return (verdict, Some(trial)),
                Ok(None) => admission.release(),
                Err(error) => {
                    admission
                        .setup
                        .log()
                        .fault(Topic::Pool, &format!("a pack runs without a trial: {error}"));
                    return (verdict, None);
                }
            }
        }
    }

    /// `None` if the pack must start again.
    fn build_level_by_level(self, admission: &mut Admission) -> io::Result<Option<Trial>> {
        let mut trial = self.start(admission, Stdio::inherit())?;
        loop {
            let is_lean = admission.flags.contains(Flags::LEAN);
            let cpu_limit = Level::of(admission.least().as_millis() as u32).end().max(SMALL_CPU);
            let step = trial.run_until(cpu_limit, |trial| is_lean && !trial.is_lean())?;
            let (cpu, stays_lean) = match step {
                TrialStep::Unfinished(cpu) => (cpu, trial.is_lean()),
                // Git may yet load a large file, and this is the last moment at which it can be sent back.
                TrialStep::Flowing if is_lean && trial.supervisor.breach.is_none() => (Duration::ZERO, false),
                _ => return Ok(Some(trial)),
            };
            admission.flags.set(Flags::LEAN, stays_lean);
            if !admission.outgrow(cpu) {
                return Ok(None);
            }
            lower_child(trial.id(), admission.terms().niceness);
        }
    }

    /// Waits for its tickets, for a pack that must come through the operator's hook or go into the cache. Such a pack
    /// cannot be ended and run again, so a trial only finds out whether it is small.
    pub fn enter_after_measuring(
        self,
        admission: &mut Admission,
        stage: Stage,
        peer: &mut dyn Peer,
    ) -> Verdict {
        let verdict = admission.enter(stage, peer);
        if !matches!(verdict, Verdict::Go) || !admission.is_on_trial() || admission.is_taken_for_heavy() {
            return verdict;
        }
        let started = Instant::now();
        let is_stuck = |trial: &Trial| started.elapsed() >= PATIENCE && !trial.wants_a_cpu();
        let step =
            self.start(admission, Stdio::null()).and_then(|mut trial| trial.run_until(SMALL_CPU, is_stuck));
        if let Ok(TrialStep::Unfinished(cpu)) = step
            && !admission.outgrow(cpu)
        {
            admission.release();
            return admission.enter(stage, peer);
        }
        verdict
    }
}
