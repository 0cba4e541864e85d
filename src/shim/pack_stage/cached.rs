//! A fetch's way through the cache. This is where the cache, the pools and the runner meet.
//!
//! Until somebody has a ticket and begins the pack, each fetch queues for one in its own name. So sharing never costs a
//! client its place. Whoever waits for another's pack or seed has no ticket.

use anyhow::Result;
use nix::unistd::{Pid, setpgid};

use super::ending::{Ending, is_orphaned};
use super::follower::{Followed, follow};
use super::peers::{Audience, Fetcher, Queued};
use crate::cache::{Answer, Built, Entry, Flight, Job, Leader, Visit};
use crate::history::{CacheResult, End};
use crate::log::ledger::Topic;
use crate::policy::operation::Stage;
use crate::pool::{Admission, NoPeer, Verdict};
use crate::runner::Runner;
use crate::sys::fd::{self, STDERR, STDIN, STDOUT};
use crate::sys::process::{family_cpu, fork_session};

const PACK_IS_LOST: &str = "the server lost the pack that it was sending; retry now";
/// How often a fetch goes back to the cache before it does without.
const ATTEMPTS: u32 = 6;

pub struct Cached<'c, 'a> {
    pub admission: &'c mut Admission<'a>,
    pub visit: Visit<'c>,
    pub fetcher: Fetcher,
}

/// What comes of one step.
enum Next {
    LookAgain,
    /// Nothing has been sent.
    DoWithout,
    End(Ending),
}

impl<'c> Cached<'c, '_> {
    /// `None` if the cache cannot help, and nothing has been sent. The fetch may have its tickets by then.
    pub fn serve(&mut self) -> Result<Option<Ending>> {
        if !self.visit.may_be_helped() {
            return Ok(None);
        }
        for _ in 0..ATTEMPTS {
            let next = match self.visit.look()? {
                Answer::Send(entry) => self.send_stored(entry)?,
                Answer::Wait(flight, leader, entry) => self.wait(&flight, &leader, Some(entry))?,
                Answer::Build(flight) => self.build(flight)?,
                Answer::Pass => Next::DoWithout,
            };
            match next {
                Next::LookAgain => self.admission.release(false),
                Next::DoWithout => break,
                Next::End(ending) => return Ok(Some(ending)),
            }
        }
        Ok(None)
    }

    fn send_stored(&mut self, mut entry: Entry) -> Result<Next> {
        let verdict = self.admission.enter(Stage::SendCached, &mut self.fetcher);
        Ok(match verdict {
            Verdict::Go if self.visit.check(&mut entry)? => self.send(entry, CacheResult::Hit),
            Verdict::Go => Next::LookAgain,
            verdict => Next::End(verdict.into()),
        })
    }

    fn send(&mut self, mut entry: Entry, result: CacheResult) -> Next {
        let sent = self.visit.send(&mut entry);
        self.admission.record.cache = Some(result);
        self.admission.record.bytes = Some(entry.sent_bytes);
        Next::End(match sent {
            Ok(()) => Ending::Exit(0),
            Err(_) if is_orphaned() => Verdict::Left.into(),
            Err(_) => Ending::Abort(PACK_IS_LOST.into()),
        })
    }

    /// Nothing is sent until the `entry` is whole, so that this fetch can still build its own if that one fails. A seed has
    /// no entry.
    fn wait(&mut self, flight: &Flight, leader: &Leader, entry: Option<Entry>) -> Result<Next> {
        self.admission.release(false);
        Ok(match (follow(flight, leader, self.admission, &mut self.fetcher), entry) {
            (Followed::ToItsEnd, Some(entry)) => self.send_stored(entry)?,
            (Followed::ToItsEnd | Followed::UntilItHung, _) => Next::LookAgain,
            (Followed::UntilTimeRanOut, _) => Next::DoWithout,
            (Followed::Interrupted(verdict), _) => Next::End(verdict.into()),
        })
    }

    fn build(&mut self, flight: Flight) -> Result<Next> {
        let mut queued = Queued { client: self.fetcher, flight, is_overtaken: false };
        match self.admission.enter(Stage::BuildCached, &mut queued) {
            Verdict::Go => drop(queued),
            Verdict::Left if queued.is_overtaken => return Ok(Next::LookAgain),
            verdict => return Ok(Next::End(verdict.into())),
        }
        let (mut runner, mut fetcher) = (Runner::default(), self.fetcher);
        let scheduler = &mut self.admission.on_behalf_of(&mut fetcher);
        if let Some((flight, leader)) = self.visit.seed_to_wait_for(&mut Job::new(&mut runner, scheduler)) {
            return self.wait(&flight, &leader, None);
        }
        let Some((lead, part)) = self.visit.lead()? else { return Ok(Next::LookAgain) };
        // A server may kill the whole group of a client who has left, and others may still want the pack.
        let _ = setpgid(Pid::from_raw(0), Pid::from_raw(0));
        let mut audience = Audience { client: Some(self.fetcher), lead: &lead };
        let scheduler = &mut self.admission.on_behalf_of(&mut audience);
        let built = self.visit.build(&mut Job::new(&mut runner, scheduler), &lead, part);
        drop(lead);
        let stop = if let Ok(Built::Broken { outcome: Err(stop), .. }) = &built { Some(stop) } else { None };
        self.admission.note_run(&runner, stop);
        Ok(match built? {
            Built::Pack { entry, is_from_a_seed } => {
                let mut entry = self.start_chores(entry);
                if !self.visit.send_at_once(&mut entry) {
                    self.admission.go_on_sending();
                }
                self.send(entry, if is_from_a_seed { CacheResult::Seeded } else { CacheResult::Miss })
            }
            Built::Wait(flight, leader) => self.wait(&flight, &leader, None)?,
            Built::Pass => Next::DoWithout,
            Built::Broken { outcome, sent_bytes } => {
                self.admission.record.cache = Some(CacheResult::Miss);
                self.admission.record.bytes = Some(sent_bytes);
                Next::End(outcome.map_or_else(Ending::from, Ending::Exit))
            }
        })
    }

    /// Leaves what no client should wait for to a copy of this process, which lets go of what is `ours`.
    pub fn start_chores<T>(&mut self, ours: T) -> T {
        self.log_faults();
        if !self.visit.has_chores() {
            return ours;
        }
        let mut ours = Some(ours);
        let _ = fork_session((), || {
            ours = None;
            fd::let_go(&[STDIN, STDOUT, STDERR]);
            self.fetcher.connection.into_iter().for_each(fd::close_inherited);
            if self.visit.has_a_seed_to_make() {
                self.make_a_seed();
            }
            self.visit.sweep();
        });
        self.visit.leave_chores();
        ours.expect("only the copy lets go")
    }

    fn make_a_seed(&mut self) {
        let (mut admission, mut runner, mut nobody) =
            (self.admission.for_a_seed(), Runner::default(), NoPeer);
        self.visit.saved = 0;
        if !matches!(admission.enter(Stage::MakeSeed, &mut nobody), Verdict::Go) {
            self.visit.make_a_seed(None);
            return;
        }
        let scheduler = &mut admission.on_behalf_of(&mut nobody);
        if self.visit.make_a_seed(Some(&mut Job::new(&mut runner, scheduler))) {
            admission.count_a_seed();
        }
        self.log_faults();
        admission.note_run(&runner, None);
        admission.note_end(End::Done);
        admission.record.saved = Some(self.visit.saved as f64 / 1e6);
        admission.finish(Some(family_cpu()));
    }

    fn log_faults(&mut self) {
        for fault in self.visit.faults.drain(..) {
            self.admission.setup.log().fault(Topic::Cache, &format!("{fault:#}"));
        }
    }
}
