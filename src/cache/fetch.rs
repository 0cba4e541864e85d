//! One fetch's way through the cache: replay a pack, follow one that is being built, or have one built.

use std::fmt::Display;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

use super::builder::Builder;
use super::key::Key;
use super::reader::{Interruption, Reader, Sent};
use super::store::{Found, Store};
use crate::git::config::TrustedConfig;
use crate::git::executable::RealGit;
use crate::git::pack_request::PackRequest;
use crate::git::trial;
use crate::host::process::is_stopped;
use crate::log::ledger::Topic;
use crate::log::say;
use crate::policy::operation::Stage;
use crate::policy::pool::Pool;
use crate::pool::{Admission, Peer, Progress, Verdict};
use crate::sys::fd::{self, PollFd, STDOUT};
use crate::sys::process::{Launch, fork_session, send};
use crate::sys::signal::keep_children;

/// How many builders a fetch sees fail before it does without the cache.
const ATTEMPTS: u32 = 3;
/// A fetch that holds a heavy ticket must not wait long for a builder, which may be queueing for that ticket.
const HOLDERS_PATIENCE: Duration = Duration::from_millis(500);

/// The client of a pack stage, as far as it can be reached through `upload-pack`.
#[derive(Clone, Copy)]
pub struct Fetcher {
    /// A copy of `upload-pack`'s own stdout.
    pub connection: Option<BorrowedFd<'static>>,
    pub is_quiet: bool,
}

impl Fetcher {
    /// Shows as a `remote:` line.
    fn note(&self, message: impl Display) {
        if !self.is_quiet {
            say(message);
        }
    }
}

impl Peer for Fetcher {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        [&STDOUT].into_iter().chain(&self.connection).map(fd::for_hang_up).collect()
    }

    fn tell(&mut self, progress: &Progress) {
        self.note(progress);
    }
}

/// How a pack stage ends.
pub enum Ending {
    /// The caller has its tickets, and must build the pack itself.
    Build,
    Exit(u8),
    /// End the fetch, with this line for the client.
    Abort(String),
}

impl From<Verdict> for Ending {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Go => Self::Build,
            Verdict::Refuse(reason) => Self::Abort(reason),
            Verdict::Left => Self::Abort("the client has gone".into()),
        }
    }
}

pub struct Fetch<'a, 'b> {
    pub admission: &'a mut Admission<'b>,
    pub fetcher: Fetcher,
    /// The bare command, and what would build the pack without the cache: that, or a hook around it.
    pub pack_objects: &'a Launch,
    pub launch: &'a Launch,
    pub request: &'a PackRequest,
}

/// What to do after reading from one entry.
enum Next {
    End(Ending),
    /// Nothing has been sent, so another entry will do.
    Retry,
    /// The source broke after part of the pack had been sent.
    Resume(Sent),
    Bypass,
}

impl Fetch<'_, '_> {
    /// `None` if the cache cannot help, and nothing has been sent.
    pub fn serve(mut self) -> Option<Ending> {
        keep_children();
        let ending = self.try_serve().unwrap_or_else(|error| {
            self.admission.setup.log().fault(Topic::Cache, &format!("serving without the cache: {error:#}"));
            None
        });
        if ending.is_none() {
            self.admission.count_cache(|counters| counters.bypasses += 1);
        }
        ending
    }

    fn try_serve(&mut self) -> Result<Option<Ending>> {
        // The connection gives up its light ticket now, since a reader may wait long for its builder.
        let held = self.admission.begin_pack_stage()?;
        let git = RealGit::on_path().context("no git on PATH")?;
        let (launch, request, config) =
            (self.launch, self.request, TrustedConfig::read(&git, &[])?.about_packs());
        let current_key = || Key::of(launch, request, &git.path, &config);
        let Some(key) = current_key()? else { return Ok(None) };
        let store = Store::open(&self.admission.setup.config.general.cache)?;
        for _ in 0..ATTEMPTS {
            let (mut reader, builder_pid) = match store.find(&key)? {
                Found::Pack(reader) => (reader, None),
                Found::Nothing(reader, file, listener) => {
                    // A tag that changes during the build may or may not be in the pack, which is then not kept.
                    let is_current = || current_key().is_ok_and(|now| now.as_ref() == Some(&key));
                    let builder = Builder::new(&store, &key, file, listener);
                    let (reader, pid) = fork_session(reader, || self.build(builder, is_current))?;
                    (reader, Some(pid))
                }
                Found::TooRare | Found::Crowded => break,
            };
            let result = self.send(&mut reader, held);
            // Our builder has our stderr, which upload-pack waits to see closed.
            builder_pid.filter(|&pid| is_stopped(pid)).inspect(|&pid| _ = send(pid, Signal::SIGKILL));
            if matches!(result, Err(Interruption::Broken)) {
                store.discard(&key, &reader);
            }
            match self.next(reader, result) {
                Next::End(ending) => return Ok(Some(ending)),
                Next::Resume(sent) => return Ok(Some(self.resume(sent))),
                Next::Retry => {}
                Next::Bypass => break,
            }
        }
        Ok(None)
    }

    fn next(&mut self, reader: Reader, result: Result<(), Interruption>) -> Next {
        let (sent, is_own_builder) = (reader.sent(), reader.asked_first);
        match result {
            Ok(()) => {
                self.admission.count_cache(|counters| counters.count_pack(is_own_builder, sent.bytes));
                Next::End(Ending::Exit(0))
            }
            Err(Interruption::ClientLeft) => Next::End(Verdict::Left.into()),
            Err(Interruption::NoTicket(reason)) => Next::End(Ending::Abort(reason)),
            // Its own builder's fate is what it would have met without the cache.
            Err(Interruption::Refused(reason)) if is_own_builder => Next::End(Ending::Abort(reason)),
            Err(Interruption::Failed) if is_own_builder => Next::End(Ending::Exit(1)),
            Err(Interruption::Impatient) => Next::Bypass,
            Err(_) if sent.bytes > 0 => Next::Resume(sent),
            Err(_) => Next::Retry,
        }
    }

    /// Waits for the pack's first bytes, then sends it under a reader's ticket.
    fn send(&mut self, reader: &mut Reader, held: Option<Pool>) -> Result<(), Interruption> {
        let (fetcher, client) = (self.fetcher, self.admission.operation.client_key());
        let pool = self.admission.plan().map_or(Pool::Hosting, |plan| plan.charging.pack[0]);
        let blocks_builders = held.is_some_and(|held| held.rank() >= pool.rank());
        let patience = (blocks_builders && !reader.asked_first).then_some(HOLDERS_PATIENCE);
        // If our client is at its cap too, a builder of our own would only split the herd.
        let holds_us_up = |other: u32| {
            other != client
                && self.admission.is_at_cap(pool, other)
                && !self.admission.is_at_cap(pool, client)
        };
        reader.await_data(&fetcher.poll_fds(), patience, |note| fetcher.note(note), holds_us_up)?;
        // A builder that spills goes at the pace of its slowest reader, so none of them may queue.
        if !reader.is_spilling() {
            let mut queued = QueuedReader { fetcher, reader, why_it_left: Ok(()) };
            match self.admission.enter(Stage::SendCached, &mut queued) {
                Verdict::Go => {}
                Verdict::Refuse(reason) => return Err(Interruption::NoTicket(reason)),
                Verdict::Left => queued.why_it_left?,
            }
        }
        let result = reader.copy_to(STDOUT, &fetcher.poll_fds());
        self.admission.release();
        result
    }

    /// Runs in a process of its own, so that the pack outlives the client who asked first.
    fn build(&self, mut builder: Builder, is_current: impl Fn() -> bool) {
        let mut admission = self.admission.for_child();
        if !builder.detach(admission.operation.client_key(), self.fetcher.connection) {
            return builder.abandon();
        }
        // A small pack is built again after its trial, since the cached one must come through the operator's hook.
        let trial = || trial::run(self.pack_objects, self.request);
        match admission.enter_with_trial(Stage::BuildCached, &mut builder, trial).0 {
            Verdict::Go => {
                if let Err(error) = builder.build(self.launch, self.request, is_current) {
                    admission.setup.log().fault(Topic::Cache, &format!("a pack was not cached: {error:#}"));
                }
            }
            Verdict::Refuse(reason) => builder.refuse(&reason),
            Verdict::Left => builder.abandon(),
        }
    }

    /// Building a pack again mostly gives the same bytes, so the fetch can go on where it was.
    fn resume(&mut self, sent: Sent) -> Ending {
        match self.admission.enter_as_costly(Stage::BuildPack, &mut self.fetcher).into() {
            Ending::Build if sent.resume(self.launch, self.request, STDOUT).is_ok() => Ending::Exit(0),
            Ending::Build => Ending::Abort("the server lost the pack that it was sending; retry now".into()),
            other => other,
        }
    }
}

/// A reader in the queue for its ticket, which still listens to its builder.
struct QueuedReader<'a> {
    fetcher: Fetcher,
    reader: &'a mut Reader,
    /// `Ok` if it left because the builder has begun to spill.
    why_it_left: Result<(), Interruption>,
}

impl Peer for QueuedReader<'_> {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        self.fetcher.poll_fds().into_iter().chain(self.reader.poll_fd()).collect()
    }

    fn has_left(&mut self, events: &[bool]) -> bool {
        let client_left = events[..self.fetcher.poll_fds().len()].contains(&true);
        self.why_it_left =
            if client_left { Err(Interruption::ClientLeft) } else { self.reader.take_news(&|_| {}) };
        self.why_it_left.is_err() || self.reader.is_spilling()
    }

    fn tell(&mut self, progress: &Progress) {
        self.fetcher.tell(progress);
    }
}
