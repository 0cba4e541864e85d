//! One fetch's way through the cache: replay a pack, wait for one that is being built, or have one built.
//!
//! Until somebody has a ticket and begins the pack, each fetch queues for one in its own name. So sharing never costs a
//! client its place.

use std::io;
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result};

use super::builder::Builder;
use super::flight::Flight;
use super::follower::{self, Followed};
use super::in_use::InUse;
use super::key::Recipe;
use super::part::Part;
use super::reader::{Interruption, OwnBuilder, PackReader, Sent};
use super::seed::Seeds;
use super::store::Store;
use super::tally::{Counter, Tally};
use crate::git::pack_request::PackRequest;
use crate::history::{CacheResult, End, RecordKind};
use crate::log::ledger::Topic;
use crate::log::say;
use crate::policy::operation::Stage;
use crate::pool::{Admission, Peer, Progress, Verdict};
use crate::runner::Stop;
use crate::sys::fd::{self, PollFd, STDIN, STDOUT};
use crate::sys::process::{Launch, children_cpu, fork_session};
use crate::sys::signal::keep_children;

pub const CLIENT_HAS_GONE: &str = "the client has gone";
pub const PACK_IS_LOST: &str = "the server lost the pack that it was sending; retry now";
/// How many entries or builders a fetch tries before it does without the cache.
const ATTEMPTS: u32 = 5;

/// The client of a pack stage, as far as it can be reached through `upload-pack`.
#[derive(Clone, Copy)]
pub struct Fetcher {
    /// A copy of `upload-pack`'s own stdout.
    pub connection: Option<BorrowedFd<'static>>,
    pub is_quiet: bool,
}

impl Peer for Fetcher {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        [&STDOUT].into_iter().chain(&self.connection).map(fd::for_hang_up).collect()
    }

    /// Shows as a `remote:` line.
    fn tell(&mut self, progress: &Progress) {
        if !self.is_quiet {
            say(progress);
        }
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

impl From<Stop> for Ending {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Abandoned => Verdict::Left.into(),
            Stop::Refused(line) | Stop::Ceiling(line) => Self::Abort(line),
        }
    }
}

impl From<Verdict> for Ending {
    fn from(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Go => Self::Build,
            Verdict::Refuse(reason) => Self::Abort(reason),
            Verdict::Left => Self::Abort(CLIENT_HAS_GONE.into()),
        }
    }
}

pub struct Fetch<'a, 'b> {
    pub admission: &'a mut Admission<'b>,
    pub fetcher: Fetcher,
    /// The bare command, and what would build the pack without the cache: the same command, or a hook around it.
    pub pack_objects: &'a Launch,
    pub launch: &'a Launch,
    pub request: &'a PackRequest,
    pub kind: RecordKind,
}

enum Supply<'s> {
    Entry(PackReader<'s>),
    /// What was being built has gone.
    Lost,
    /// The client has left, or has been refused.
    Over(Ending),
    /// The pack is not to be cached.
    Bypass,
}

impl Fetch<'_, '_> {
    /// `without_cache` builds and sends the pack, if the cache cannot help or is not likely to pay.
    pub fn serve(mut self, without_cache: impl FnOnce(&mut Admission) -> Ending) -> Ending {
        keep_children();
        let setup = self.admission.setup;
        let settings = &setup.config.general.cache;
        let log = |error: anyhow::Error| {
            setup.log().fault(Topic::Cache, &format!("serving without the cache: {error:#}"))
        };
        let opened = Store::open(settings).and_then(|store| {
            let tally = Tally::open(&store.folder).with_context(|| store.unwritable())?;
            Ok((store, tally))
        });
        let Ok((store, tally)) = &opened.map_err(log) else { return self.bypass(without_cache) };
        let times =
            tally.count(Counter::Requests(self.admission.spent.request.unwrap_or(0)), settings.max_age);
        let is_allowed = times > settings.min_occurrences;
        let is_worth_keeping = is_allowed && tally.is_likely_to_pay(times, Counter::UnpaidPacks(self.kind));
        let may_be_seeded = is_allowed && self.request.shape.can_be_seeded(&self.pack_objects.argv);
        if !is_worth_keeping && !may_be_seeded {
            let _ = store.bounds().sweep_if_due();
            return self.bypass(without_cache);
        }

        let recipe = Recipe::new(self.pack_objects, self.launch, self.request, &setup.state_dir).map_err(log);
        let Ok(recipe) = &recipe else { return self.bypass(without_cache) };
        let Some(key) = recipe.key() else { return self.bypass(without_cache) };
        let seed_key = recipe.seed_key(self.kind);
        let seeds = seed_key.as_ref().zip(settings.seed_max_age).map(|(key, max_age)| Seeds {
            store,
            tally,
            key,
            max_age,
        });
        let builder = Builder {
            store,
            recipe,
            key: &key,
            seeds: seeds.filter(Seeds::are_of_use),
            is_worth_keeping,
            is_quiet: self.fetcher.is_quiet,
        };
        if (builder.seeds.is_some() || is_worth_keeping)
            && let Ok(Some(ending)) = self.try_serve(builder).map_err(log)
        {
            return ending;
        }
        let cpu_before = children_cpu();
        let ending = self.bypass(without_cache);
        if let (Some(seeds), Ending::Exit(0)) = (seeds, &ending) {
            seeds.note_cost(children_cpu() - cpu_before);
        }
        ending
    }

    fn bypass(&mut self, without_cache: impl FnOnce(&mut Admission) -> Ending) -> Ending {
        self.admission.spent.cache = Some(CacheResult::Bypass);
        self.admission.count_cache(|counters, _| counters.bypasses += 1);
        without_cache(self.admission)
    }

    /// `None` if the cache cannot help, and nothing has been sent.
    fn try_serve(&mut self, builder: Builder) -> Result<Option<Ending>> {
        let Builder { store, key, .. } = builder;
        // The connection's light ticket has covered the work so far. It is given up now, since what follows may be long.
        self.admission.begin_pack_stage()?;
        for _ in 0..ATTEMPTS {
            let mut reader = match self.find_supply(builder)? {
                Supply::Entry(reader) => reader,
                Supply::Lost => continue,
                Supply::Over(ending) => return Ok(Some(ending)),
                Supply::Bypass => break,
            };
            let result = self.send(store, &mut reader);
            let sent = reader.sent;
            for &wait in reader.builder.iter().flat_map(|builder| &builder.waits) {
                self.admission.note_wait(wait);
            }
            let cache = reader.builder.as_ref().map_or(CacheResult::Hit, |builder| builder.result);
            self.admission.spent.cache = Some(cache);
            self.admission.spent.bytes = Some(sent.bytes);
            return Ok(Some(match result {
                Ok(()) => {
                    self.admission
                        .count_cache(|counters, _| counters.count_pack(reader.builder.is_some(), sent.bytes));
                    Ending::Exit(0)
                }
                Err(Interruption::ClientLeft) => Verdict::Left.into(),
                Err(Interruption::Refused(reason)) => {
                    // A refusal has been noted already.
                    self.admission.note_end(End::Ceiling);
                    Ending::Abort(reason)
                }
                Err(Interruption::Failed) => Ending::Exit(1),
                Err(Interruption::Overtaken) => continue,
                Err(Interruption::Broken) => {
                    store.discard(key, &reader.entry.file);
                    if sent.bytes == 0 {
                        continue;
                    }
                    drop(reader);
                    self.resume(sent)
                }
            }));
        }
        Ok(None)
    }

    fn find_supply<'s>(&mut self, builder: Builder<'s>) -> Result<Supply<'s>> {
        let Builder { store, key, .. } = builder;
        if let Some(file) = store.find(key) {
            return Ok(Supply::Entry(PackReader::new(key, file, None)));
        }
        if store.is_too_large(key) {
            return Ok(Supply::Bypass);
        }
        let flight = Flight::join(&store.folder, &key.name).with_context(|| store.unwritable())?;
        let Some(leader) = flight.leader() else { return self.start_builder(builder, flight) };
        let Ok(file) = InUse::open(&store.folder, &leader.subject) else { return Ok(Supply::Lost) };
        // Nothing is sent until the pack is whole, so that this fetch can still build its own if that one fails.
        Ok(match follower::follow(&flight, &leader, self.admission, &mut self.fetcher) {
            Followed::ToItsEnd => Supply::Entry(PackReader::new(key, file, None)),
            Followed::UntilItHung => Supply::Lost,
            Followed::UntilTimeRanOut => Supply::Bypass,
            Followed::Interrupted(verdict) => Supply::Over(verdict.into()),
        })
    }

    fn start_builder<'s>(&self, builder: Builder<'s>, flight: Flight) -> Result<Supply<'s>> {
        let Builder { store, key, .. } = builder;
        let part = Part::begin(store, key)?;
        let (ours, theirs) = io::pipe()?;
        let file = InUse::open(&store.folder, &part.name)?;
        let ((pipe, file), pid) = fork_session((ours, file), || {
            // The builder keeps stderr, on which the client hears of the queue and of git's progress.
            fd::let_go(&[STDIN, STDOUT]);
            if let Some(connection) = self.fetcher.connection {
                fd::close_inherited(connection);
            }
            builder.run(self.admission.for_child(), flight, part, theirs);
        })?;
        Ok(Supply::Entry(PackReader::new(key, file, Some(OwnBuilder::new(pipe, pid)?))))
    }

    /// Waits for the pack's first bytes, then sends it under a reader's ticket.
    fn send<'s>(&mut self, store: &'s Store, reader: &mut PackReader<'s>) -> Result<(), Interruption> {
        let mut fetcher = self.fetcher;
        if let Some(builder) = &mut reader.builder {
            builder.listen(&fetcher.poll_fds())?;
        }
        match self.admission.enter(Stage::SendCached, &mut fetcher) {
            Verdict::Go => {}
            Verdict::Refuse(reason) => return Err(Interruption::Refused(reason)),
            Verdict::Left => return Err(Interruption::ClientLeft),
        }
        let copied = reader.send(&store.folder, fetcher.connection, &fetcher.poll_fds());
        if copied.is_err() {
            self.admission.release();
        }
        copied
    }

    /// Building a pack again mostly gives the same bytes, so the fetch can go on where it was.
    fn resume(&mut self, sent: Sent) -> Ending {
        let verdict = self.admission.enter(Stage::BuildPack, &mut self.fetcher);
        if !matches!(verdict, Verdict::Go) {
            return verdict.into();
        }
        match sent.resume(self.launch, self.request, &mut self.admission.on_behalf_of(&mut self.fetcher)) {
            Ok(()) => Ending::Exit(0),
            Err(error) => error.downcast::<Stop>().map_or(Ending::Abort(PACK_IS_LOST.into()), Ending::from),
        }
    }
}
