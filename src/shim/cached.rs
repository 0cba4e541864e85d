//! A pack stage that goes through the cache: replay a pack, follow one, or have one built.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

use super::gate::{Gate, Verdict};
use super::hook::{Ending, Fetcher, Job, pass_pack_pools};
use super::hook_config::TrustedConfig;
use super::real_git::RealGit;
use crate::cache::{Builder, Found, Interruption, Key, Reader, Sent, Store};
use crate::host::process::is_stopped;
use crate::log::ledger::Topic;
use crate::policy::rules::Pool;
use crate::policy::seat::RELAYED;
use crate::pool::{CacheCounters, Presence, Progress, Request};
use crate::sys::fd::{STDOUT, Watch};
use crate::sys::process::{fork_session, send};
use crate::sys::signal::keep_children;

/// How many builders a request sees fail before it does without the cache.
const ATTEMPTS: u32 = 3;
/// A request that holds a ticket must not wait long for a builder who may be queueing for that ticket.
const COVERED_PATIENCE: Duration = Duration::from_millis(500);

/// `None` if the cache cannot help, and nothing has been sent.
pub(super) fn serve(job: &mut Job) -> Option<Ending> {
    keep_children();
    let served = try_serve(job).unwrap_or_else(|error| {
        job.gate.setup.log().fault(Topic::Cache, &format!("serving without the cache: {error:#}"));
        None
    });
    if served.is_none() {
        count(job, |counters| counters.bypasses += 1);
    }
    served
}

fn count(job: &mut Job, add: impl Fn(&mut CacheCounters)) {
    if let Ok(pools) = job.gate.pools() {
        pools.count_cache(add);
    }
}

fn try_serve(job: &mut Job) -> Result<Option<Ending>> {
    let git = RealGit::on_path().context("no git on PATH")?;
    let config = TrustedConfig::read(&git, &[])?.about_packs();
    let key_now = |job: &Job| Key::of(&job.launch, &job.wants, &git.path, &config);
    let Some(key) = key_now(job)? else { return Ok(None) };
    let store = Store::open(&job.gate.setup.config.general.cache)?;
    for _ in 0..ATTEMPTS {
        let (mut reader, child) = match store.find(&key)? {
            Found::Pack(reader) => (reader, None),
            Found::Nothing(reader, builder) => {
                // The child has no use for the reader's end, and must see it close.
                let mut reader = Some(reader);
                let child = fork_session(|| {
                    reader = None;
                    // A tag that changed meanwhile may or may not be in the pack, so it is not kept.
                    build(job, builder, || key_now(job).is_ok_and(|now| now.as_ref() == Some(&key)));
                })?;
                let Some(reader) = reader else { break };
                (reader, Some(child))
            }
            Found::TooRare | Found::Crowded => break,
        };
        let ours = reader.asked_first;
        let (sent, result) = relay(job, &mut reader);
        // It has our stderr, which upload-pack waits to see closed.
        if let Some(stopped) = child.filter(|&pid| is_stopped(pid)) {
            send(stopped, Signal::SIGKILL);
        }
        match result {
            Ok(()) => {
                count(job, |counters| {
                    let (lookups, bytes) = if ours {
                        (&mut counters.misses, &mut counters.bytes_built)
                    } else {
                        (&mut counters.hits, &mut counters.bytes_saved)
                    };
                    (*lookups, *bytes) = (*lookups + 1, *bytes + sent.bytes);
                });
                return Ok(Some(Ending::Exit(0)));
            }
            Err(Interruption::ClientLeft) => return Ok(Some(Ending::of(Verdict::Left))),
            Err(Interruption::NoTicket(reason)) => return Ok(Some(Ending::Abort(reason))),
            Err(Interruption::Refused(reason)) if ours => return Ok(Some(Ending::Abort(reason))),
            // Its own pack-objects failed: this client gets what it would have got without us.
            Err(Interruption::Failed) if ours => return Ok(Some(Ending::Exit(1))),
            Err(Interruption::Impatient) => break,
            Err(Interruption::Broken) => store.discard(&key, &reader),
            Err(Interruption::Refused(_) | Interruption::Failed) => {}
        }
        if sent.bytes > 0 {
            drop(reader);
            return Ok(Some(finish_alone(job, sent)));
        }
    }
    Ok(None)
}

/// A reader in the queue for its ticket, which still listens to its builder.
struct Queued<'a> {
    fetcher: &'a mut Fetcher,
    reader: &'a mut Reader,
    /// Why it has left the queue.
    reason: Result<(), Interruption>,
}

impl Presence for Queued<'_> {
    fn watches(&self) -> Vec<Watch> {
        self.fetcher.watches().into_iter().chain(self.reader.watch()).collect()
    }

    fn has_left(&mut self, watches: &[Watch]) -> bool {
        let client_left = watches[..self.fetcher.watches().len()].iter().any(Watch::fired);
        self.reason =
            if client_left { Err(Interruption::ClientLeft) } else { self.reader.take_news(&|_| {}) };
        self.reason.is_err() || self.reader.is_spilling()
    }

    fn tell(&mut self, progress: &Progress) {
        self.fetcher.tell(progress);
    }
}

/// Sends the pack on, under a reader's ticket from its first byte. A pack that spills needs none: its builder
/// keeps a heavy ticket until all readers are done, and none of them could finish while one queued.
fn relay(job: &mut Job, reader: &mut Reader) -> (Sent, Result<(), Interruption>) {
    let patience = (job.is_covered() && !reader.asked_first).then_some(COVERED_PATIENCE);
    let (pool, client) = (job.request.pool, job.request.client_key());
    // If our client is at its cap too, a builder of our own would only split the herd.
    let holds_us_up = |other: u64| {
        other != client
            && job
                .gate
                .pools()
                .is_ok_and(|pools| pools.is_at_cap(pool, other) && !pools.is_at_cap(pool, client))
    };
    let mut result =
        reader.await_data(&job.fetcher.watches(), patience, |note| job.fetcher.note(note), holds_us_up);
    let mut ticket = None;
    if result.is_ok() && job.standing.under.is_none() && !reader.is_spilling() {
        let request = Request { pool: Pool::Cache, arrived: Instant::now(), ..job.request.clone() };
        let mut queued = Queued { fetcher: &mut job.fetcher, reader, reason: Ok(()) };
        match job.gate.pass(&request, &mut queued) {
            Verdict::Go(granted) => ticket = granted,
            Verdict::Refuse(reason) => result = Err(Interruption::NoTicket(reason)),
            Verdict::Left => result = queued.reason,
        }
    }
    let result = result.and_then(|()| reader.copy_to(STDOUT, &job.fetcher.watches()));
    if let (Some(ticket), Ok(pools)) = (ticket, job.gate.pools()) {
        pools.release(ticket);
    }
    (reader.sent(), result)
}

/// In a process of its own, so that the pack outlives the client who asked first.
fn build(job: &Job, mut builder: Builder, still_valid: impl Fn() -> bool) {
    if !builder.detach(job.request.client_key(), job.fetcher.connection) {
        return builder.abandon();
    }
    // The table's descriptor that came through the fork shares its lock with the parent's.
    let mut gate = Gate::new(job.gate.setup);
    gate.owes_nice = job.gate.owes_nice;
    let request = Request { flags: job.request.flags & !RELAYED, ..job.request.clone() };
    match pass_pack_pools(&mut gate, &request, job.standing, &mut builder) {
        Verdict::Go(_) => {
            if let Err(error) = builder.build(&job.launch, &job.wants, still_valid) {
                gate.setup.log().fault(Topic::Cache, &format!("a pack was not cached: {error:#}"));
            }
        }
        Verdict::Refuse(reason) => builder.refuse(&reason),
        Verdict::Left => builder.abandon(),
    }
}

/// The source broke in mid-pack. Building it again mostly gives the same bytes, so go on if it does.
fn finish_alone(job: &mut Job, sent: Sent) -> Ending {
    job.request.arrived = Instant::now();
    match job.admit() {
        Ending::Build if sent.resume(&job.launch, &job.wants, STDOUT).is_ok() => Ending::Exit(0),
        Ending::Build => Ending::Abort("the server lost the pack that it was sending; retry now".into()),
        other => other,
    }
}
