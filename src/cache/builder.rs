//! The process that queues for a fetch and builds its pack into the cache. The pack can outlive that fetch, and the
//! ticket is returned however slowly its client reads.

use std::io::{PipeWriter, Write};

use anyhow::{Context, Result};

use super::flight::{Flight, Role};
use super::key::{Key, Recipe};
use super::message::Message;
use super::output::Output;
use super::seed::Origin;
use super::seeds::{self, Seeds};
use super::store::{Part, Store};
use super::{contents, follower, frames};
use crate::git::repository;
use crate::git::supervisor::Supervisor;
use crate::history::{CacheResult, End};
use crate::log::ledger::Topic;
use crate::log::say;
use crate::policy::operation::Stage;
use crate::pool::{Admission, Pack, Peer, Progress, Verdict};
use crate::sys::fd::{self, PollFd};
use crate::sys::process::{children_cpu, children_peak_memory, family_cpu};

pub struct Builder<'a> {
    pub admission: Admission<'a>,
    pub store: &'a Store<'a>,
    pub recipe: &'a Recipe<'a>,
    pub key: &'a Key,
    pub is_quiet: bool,
}

/// A builder in the queue. It leaves if its fetch does, or if another builder begins the same pack.
struct Queued<'a> {
    reader: &'a PipeWriter,
    flight: Flight<'a>,
    is_quiet: bool,
}

impl Peer for Queued<'_> {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        vec![fd::for_hang_up(self.reader), self.flight.poll_fd()]
    }

    fn tell(&mut self, progress: &Progress) {
        if !self.is_quiet {
            say(progress);
        }
    }
}

/// The client of a builder that waits for a seed. Others may want its pack, so it stays even if that one leaves.
struct Listener {
    is_quiet: bool,
}

impl Peer for Listener {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        Vec::new()
    }

    fn tell(&mut self, progress: &Progress) {
        if !self.is_quiet {
            say(progress);
        }
    }
}

impl Builder<'_> {
    pub fn run(mut self, flight: Flight, part: Part, reader: PipeWriter) {
        let name = part.name.clone();
        if let Err(error) = self.queue(flight, part, reader) {
            self.admission.setup.log().fault(Topic::Cache, &format!("a pack was not cached: {error:#}"));
        }
        self.store.folder.remove(&name);
        if self.admission.spent.cache.is_some() {
            (self.admission.spent.cpu, self.admission.spent.memory) =
                (Some(family_cpu()), children_peak_memory());
            self.admission.finish();
        }
    }

    fn queue(&mut self, flight: Flight, part: Part, mut reader: PipeWriter) -> Result<()> {
        let Recipe { pack_objects, request, .. } = *self.recipe;
        let mut queued = Queued { reader: &reader, flight, is_quiet: self.is_quiet };
        let verdict = Pack { pack_objects, request }.enter_after_measuring(
            &mut self.admission,
            Stage::BuildCached,
            &mut queued,
        );
        drop(queued);
        let _ = reader.write_all(&Message::Waited(self.admission.take_wait()).encode());
        let message = match verdict {
            Verdict::Go => match Flight::elect(&self.store.folder, &self.key.name, &part.name)? {
                Role::Leader(lead) if self.store.find(self.key).is_none() => {
                    return self.build(Output::new(self.store, self.recipe, self.key, part, reader, lead));
                }
                _ => Message::Overtaken,
            },
            Verdict::Refuse(reason) => Message::Refused(reason),
            Verdict::Left => Message::Overtaken,
        };
        let _ = reader.write_all(&message.encode());
        Ok(())
    }

    fn build(&mut self, mut output: Output) -> Result<()> {
        let (store, launch, repacked) = (self.store, self.recipe.launch, repository::packs_changed());
        let pack = output.part.file.try_clone()?;
        let noted = contents::note_path(&store.folder, &self.recipe.folder);
        let seeds = (self.recipe.seed_key().filter(|_| store.settings.seed_max_age.is_some()))
            .map(|(key, commit)| Seeds { store, key, commit, pack });
        let mut wait = |flight: &Flight, leader: u32| {
            follower::follow(flight, leader, &mut self.admission, &mut Listener { is_quiet: self.is_quiet });
            output.tell(&Message::Waited(self.admission.take_wait()));
        };
        let mut start = seeds.as_ref().and_then(|seeds| seeds.choose(&mut wait).ok()).unwrap_or_default();
        output.supervisor = Supervisor::new(self.admission.terms());
        self.admission.spent.cache = Some(CacheResult::Miss);
        let cpu_before = children_cpu();
        let is_seeded =
            seeds.as_ref().map_or(Ok(false), |seeds| seeds.build(&mut start, launch, &mut output))?;
        if is_seeded {
            self.admission.spent.cache = Some(CacheResult::Seeded);
            output.tell(&Message::Seeded);
        } else if !output.run(launch)? {
            if output.spilled.is_none() {
                output.tell(&output.supervisor.breach.clone().map_or(Message::Failed, Message::Refused));
            }
            return Ok(());
        }
        output.end()?;
        self.admission.note_end(End::Done);
        if let Some(seed) = start.seed.as_ref().filter(|_| is_seeded) {
            seed.note_use();
            self.admission.count_cache(|_, seeds| seeds.used += 1);
        }
        let cpu = children_cpu() - cpu_before;
        // A tag that changes during the build may or may not be in the pack, which is then not kept.
        let is_current =
            self.recipe.key().as_ref() == Some(self.key) && repository::packs_changed() == repacked;
        let stored = if is_current { store.publish(self.key, &output.part) } else { 0 };
        output.close();
        // `upload-pack` waits to see this closed. What follows delays no client.
        fd::let_go(&[fd::STDERR]);
        output.spilled.take().map_or(Ok(()), Err)?;

        let has_room =
            output.bytes < store.settings.max_size && store.bounds().spare_disk()? > output.bytes.into();
        let write_pack = |sink: &mut dyn Write| frames::copy(&output.part.file, self.key.salt, sink);
        let left = match (seeds.filter(|_| has_room), start.turn.take()) {
            (Some(seeds), Some(turn)) if seeds::would_pay(output.bytes, cpu) => {
                seeds.leave(turn, Origin::Sent(&write_pack))
            }
            (Some(seeds), turn) if is_seeded => {
                drop(turn);
                seeds.renew(&start, self.recipe)
            }
            _ => Ok(None),
        };
        let seed_bytes = left.context("cannot make a seed");
        if let Ok(Some(_)) = seed_bytes {
            self.admission.count_cache(|_, seeds| seeds.made += 1);
        }
        store.bounds().add(noted + stored + seed_bytes.as_ref().map_or(0, |bytes| bytes.unwrap_or(0)))?;
        seed_bytes.map(drop)
    }
}
