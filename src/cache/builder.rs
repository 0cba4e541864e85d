//! The process that queues for a fetch and builds its pack into the cache. The pack can outlive that fetch, and the
//! ticket is returned however slowly its client reads.

use std::io::{PipeWriter, Write};

use anyhow::Result;

use super::flight::{Flight, Leader, Role};
use super::in_use::retire;
use super::job::Job;
use super::key::{Key, Recipe};
use super::message::Message;
use super::output::Output;
use super::part::Part;
use super::seed::{Seeding, Seeds};
use super::store::Store;
use super::{contents, follower};
use crate::git::repository::PackStamp;
use crate::history::{CacheResult, End};
use crate::log::ledger::Topic;
use crate::log::say;
use crate::policy::operation::Stage;
use crate::pool::{Admission, Peer, Progress, Verdict};
use crate::runner::Stop;
use crate::sys::fd::{self, PollFd};
use crate::sys::process::{children_cpu, children_peak_memory, family_cpu};

#[derive(Clone, Copy)]
pub struct Builder<'a> {
    pub store: &'a Store<'a>,
    pub recipe: &'a Recipe<'a>,
    pub key: &'a Key,
    /// `None` if no seed would be of use.
    pub seeds: Option<Seeds<'a>>,
    /// Whether a pack that git builds from scratch is likely to be asked for again.
    pub is_worth_keeping: bool,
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

/// The client of a builder that waits for a seed. Others may want the pack, so the builder stays even if this client
/// leaves.
struct Listener {
    is_quiet: bool,
}

impl Peer for Listener {
    fn tell(&mut self, progress: &Progress) {
        if !self.is_quiet {
            say(progress);
        }
    }
}

impl<'a> Builder<'a> {
    pub fn run(self, mut admission: Admission, flight: Flight, mut part: Part<'a>, reader: PipeWriter) {
        if let Err(error) = self.queue(&mut admission, flight, &mut part, reader) {
            admission.setup.log().fault(Topic::Cache, &format!("a pack was not cached: {error:#}"));
        }
        retire(&self.store.folder, &part.name);
        if admission.spent.cache.is_some() {
            admission.spent.cpu = Some(family_cpu());
            admission.spent.memory = children_peak_memory();
            admission.finish();
        }
    }

    fn queue(
        self,
        admission: &mut Admission,
        flight: Flight,
        part: &mut Part,
        mut reader: PipeWriter,
    ) -> Result<()> {
        let mut queued = Queued { reader: &reader, flight, is_quiet: self.is_quiet };
        let verdict = admission.enter(Stage::BuildCached, &mut queued);
        drop(queued);
        let _ = reader.write_all(&Message::Waited(admission.take_wait()).encode());
        let message = match verdict {
            Verdict::Go => match Flight::elect(&self.store.folder, &self.key.name, &part.name)? {
                Role::Leader(lead) if self.store.find(self.key).is_none() => {
                    return self.build(&mut Job::new(admission, reader, lead, self.is_quiet), part);
                }
                _ => Message::Overtaken,
            },
            Verdict::Refuse(reason) => Message::Refused(reason),
            Verdict::Left => Message::Overtaken,
        };
        let _ = reader.write_all(&message.encode());
        Ok(())
    }

    fn build(self, job: &mut Job, part: &mut Part) -> Result<()> {
        let packs = PackStamp::now();
        job.admission.spent.cache = Some(CacheResult::Miss);
        let is_noted = self.note_paths().is_ok();
        let seeding = match self.seeds {
            Some(seeds) if is_noted => self.build_from_a_seed(seeds, job, part),
            _ => None,
        };
        if seeding.is_none() && !self.build_from_scratch(job, part)? {
            return Ok(());
        }
        job.admission.note_end(End::Done);
        let is_worth_keeping = self.is_worth_keeping || seeding.is_some() || job.has_lost_its_client();
        // A tag that changes during the build may or may not be in the pack, which is then not kept.
        if is_worth_keeping && self.recipe.key().as_ref() == Some(self.key) {
            part.publish(packs);
        }
        // `upload-pack` waits to see stderr closed. What follows delays no client.
        fd::let_go(&[fd::STDERR]);
        job.serve();
        if let Some(seeding) = seeding {
            job.start_afresh();
            seeding.finish(job, part)?;
        }
        Ok(self.store.bounds().sweep_if_due()?)
    }

    /// So that `cache clear` can find what is stored by the repository's name.
    fn note_paths(&self) -> Result<()> {
        let folder = &self.recipe.folder;
        contents::note_path(self.store, folder, folder)?;
        if self.seeds.is_some() {
            contents::note_paths_of_seeds(self.store, folder)?;
        }
        Ok(())
    }

    /// Nothing is sent until the pack is whole, so git can still build it whatever goes wrong here.
    fn build_from_a_seed(self, seeds: Seeds<'a>, job: &mut Job, part: &mut Part) -> Option<Seeding<'a>> {
        let mut wait = |job: &mut Job, flight: &Flight, leader: &Leader| {
            follower::follow(flight, leader, job.admission, &mut Listener { is_quiet: self.is_quiet });
            let waited = job.admission.take_wait();
            job.tell(&Message::Waited(waited));
            job.start_afresh();
        };
        let built = Seeding::new(seeds, self.recipe, job)
            .and_then(|mut seeding| Ok(seeding.build(job, part, &mut wait)?.map(|result| (seeding, result))));
        seeds.note_help(matches!(built, Ok(Some((_, CacheResult::Seeded)))));
        match built {
            Ok(Some((seeding, result))) => {
                job.admission.spent.cache = Some(result);
                if result == CacheResult::Seeded {
                    job.tell(&Message::Seeded);
                }
                job.tell(&Message::Grown);
                return Some(seeding);
            }
            Err(error) if !job.is_given_up() => {
                job.admission
                    .setup
                    .log()
                    .fault(Topic::Cache, &format!("a pack is built without a seed: {error:#}"));
            }
            _ => {}
        }
        None
    }

    /// Returns whether the part has a whole pack.
    fn build_from_scratch(self, job: &mut Job, part: &mut Part) -> Result<bool> {
        if job.is_given_up() {
            return Ok(false);
        }
        part.clear()?;
        job.start_afresh();
        let cpu_before = children_cpu();
        let mut output = Output { job, part, spilled: None };
        let (is_whole, failure) = match output.run(self.recipe).map_err(anyhow::Error::downcast) {
            Ok(is_whole) => (is_whole, Message::Failed),
            Err(Ok(Stop::Ceiling(line))) => (false, Message::Refused(line)),
            Err(Ok(_)) => return Ok(false),
            Err(Err(error)) => return Err(error),
        };
        if let Some(cause) = output.spilled {
            if is_whole {
                job.admission.note_end(End::Done);
            }
            return Err(cause);
        }
        if !is_whole {
            job.tell(&failure);
        } else if let Some(seeds) = self.seeds {
            seeds.note_cost(children_cpu() - cpu_before);
        }
        Ok(is_whole)
    }
}
