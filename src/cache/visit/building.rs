//! Building a pack into the cache: from a seed, or else from scratch.

use std::time::Duration;

use anyhow::Result;

use super::{Sweep, Visit, micros};
use crate::cache::accounts::{Accounts, Evicts};
use crate::cache::entry::{Entry, Footer};
use crate::cache::flight::{Flight, Lead, Leader, Role};
use crate::cache::job::Job;
use crate::cache::output::Output;
use crate::cache::part::Part;
use crate::cache::seed::{Attempt, Sent, Terms};
use crate::git::pack_stamp::PackStamp;
use crate::git::repository;
use crate::runner::Stop;
use crate::sys::process::{children_cpu, family_cpu};

/// A stored pack's stamp has the checksums of twice its own size in the repository's packs, and at least of this much.
const LEAST_CHECKSUMMED: u64 = 1 << 20;

pub enum Built<'a> {
    /// A whole pack, of which the client may have had a part.
    Pack { entry: Entry<'a>, is_from_a_seed: bool },
    /// Another process is making a seed that would be of use.
    Wait(Flight<'a>, Leader),
    /// Plain git is to build it after all.
    Pass,
    /// The exit status of a git that has failed, or why the work was ended.
    Broken { outcome: Result<u8, Stop>, sent_bytes: u64 },
}

impl<'a> Visit<'a> {
    /// This comes before [`Visit::lead`], so that identical fetches do not wait for one that itself waits.
    pub fn seed_to_wait_for(&mut self, job: &mut Job) -> Option<(Flight<'a>, Leader)> {
        let (seeds, before) = (self.seeds.as_ref().filter(|_| !self.has_waited_for_a_seed)?, family_cpu());
        let found = seeds.first_in_the_making(job, &self.recipe);
        self.unbooked -= micros(family_cpu() - before);
        self.has_waited_for_a_seed = found.is_some();
        found
    }

    /// Lets identical fetches wait for this one's pack. `None` if another process has been quicker.
    pub fn lead(&self) -> Result<Option<(Lead<'a>, Part<'a>)>> {
        let (store, key) = (self.store, self.key()?);
        let part = Part::begin(store, key)?;
        Ok(match Flight::elect(&store.folder, &key.name, &part.name)? {
            Role::Leader(lead) if store.find(key).is_none() => Some((lead, part)),
            _ => None,
        })
    }

    /// If this fails, nothing has been sent.
    pub fn build(&mut self, job: &mut Job, lead: &Lead, mut part: Part<'a>) -> Result<Built<'a>> {
        let (accounts, packs, before) = (self.books.read(), PackStamp::now(), family_cpu());
        let mut entry = Entry::open(&self.store.folder, &part.name)?;
        let mut seeds_lead = None;
        if let Some(seeds) = self.seeds.clone() {
            let terms = Terms {
                may_join: accounts.may_join() && seeds.exist(),
                may_bet: accounts.may_bet(),
                may_wait: !self.has_waited_for_a_seed,
            };
            let attempt = seeds.attempt(job, &self.recipe, &mut part, terms).and_then(|attempt| {
                entry.open_its_seed()?;
                Ok(attempt)
            });
            let price = if let Ok(Attempt::Joined { price }) = attempt { price } else { Duration::ZERO };
            let saved = micros(price) - micros(family_cpu() - before);
            match attempt {
                Ok(Attempt::Joined { price }) => {
                    self.keep(part, &Footer { price, packs: packs.with_checksums(LEAST_CHECKSUMMED) });
                    self.note_join(saved);
                    return Ok(Built::Pack { entry, is_from_a_seed: true });
                }
                Ok(Attempt::Wait(flight, leader)) => {
                    self.has_waited_for_a_seed = true;
                    self.unbooked += saved;
                    return Ok(Built::Wait(flight, leader));
                }
                Ok(Attempt::LeftToGit(lead)) => seeds_lead = lead,
                Err(error) if job.stop.is_none() => {
                    self.note_fault(error.context("a pack is built without a seed"))
                }
                Err(_) => {}
            }
            if terms.may_join {
                self.note_join(saved);
            } else {
                self.unbooked += saved;
            }
            part.clear()?;
            entry = Entry::open(&self.store.folder, &part.name)?;
            job.runner.restart_the_clock();
        }
        if let Some(stop) = job.stop.take() {
            return Ok(Built::Broken { outcome: Err(stop), sent_bytes: 0 });
        }
        if !accounts.may_store() && !lead.has_followers() {
            return Ok(Built::Pass);
        }
        self.build_from_scratch(job, lead, (part, entry), packs, seeds_lead)
    }

    fn note_join(&mut self, saved: i64) {
        self.book_with(saved, |accounts| accounts.note_join(saved));
    }

    fn build_from_scratch(
        &mut self,
        job: &mut Job,
        lead: &Lead,
        (part, mut entry): (Part<'a>, Entry<'a>),
        packs: PackStamp,
        mut seeds_lead: Option<Lead<'a>>,
    ) -> Result<Built<'a>> {
        let (accounts, stake) = self.books.change(|accounts| (*accounts, accounts.stake().unwrap_or(0)));
        let repository_bytes = || repository::packs().map(|(_, status)| status.len()).sum();
        let for_a_repeat = accounts.room_for_a_repeat(self.store.settings.max_size, repository_bytes);
        let (before, git_before) = (family_cpu(), children_cpu());
        let (mut part, mut cause) = (Some(part), None);
        let mut store = |data: &[u8]| {
            let Some(growing) = &mut part else { return false };
            growing.evicts =
                if accounts.repeats > 0 || lead.has_followers() { for_a_repeat } else { Evicts::Nothing };
            cause = growing.add_data(data).err();
            if cause.is_some() {
                // Those who wait have been sent nothing, so each can build its own.
                self.books.change(|accounts| accounts.kind.bytes = u64::MAX);
                (part, seeds_lead) = (None, None);
                lead.end();
            }
            cause.is_none()
        };
        let mut output = Output::new(&mut entry, &mut store)?;
        let (status, bytes) = (output.run(job, &self.recipe.order), output.bytes);
        drop(output);
        let price = children_cpu() - git_before;
        let mut sent = None;
        if matches!(status, Ok(0)) {
            self.note_price(price, bytes);
            if let Some(part) = part {
                let footer = Footer { price, packs: packs.with_checksums(LEAST_CHECKSUMMED.max(2 * bytes)) };
                let (source, salt) = (Entry::open(&self.store.folder, &part.name), self.key()?.salt);
                let is_kept = self.keep(part, &footer);
                sent = seeds_lead.zip(source.ok()).filter(|_| is_kept).map(|(lead, entry)| Sent {
                    lead,
                    entry,
                    salt,
                    bytes,
                });
            }
        }
        if let Some(cause) = cause {
            self.sweep = Some(Sweep::ForRoom(bytes));
            self.books.change(|accounts| accounts.kind.bytes = bytes);
            self.note_fault(cause.context("a pack was not cached"));
        }
        self.book_with(micros(price) - micros(family_cpu() - before), |accounts| {
            accounts.return_stake(stake)
        });
        self.sent = sent.and_then(|sent| Some((sent, self.books.change(Accounts::stake)?)));
        let outcome = match status.map_err(anyhow::Error::downcast) {
            Ok(0) => return Ok(Built::Pack { entry, is_from_a_seed: false }),
            Ok(status) => Ok(status),
            Err(Ok(stop)) => Err(stop),
            Err(Err(error)) if bytes == 0 => return Err(error),
            Err(Err(_)) => Err(Stop::Abandoned),
        };
        Ok(Built::Broken { outcome, sent_bytes: entry.sent_bytes })
    }

    /// Completes an entry for those who wait, and returns whether it is kept for later ones too.
    fn keep(&mut self, mut part: Part, footer: &Footer) -> bool {
        let folder = &self.recipe.folder;
        // A tag that changes during the build may or may not be in the pack.
        let is_kept = part.add_footer(footer).is_ok()
            && self.recipe.key() == self.key
            && self.store.note_path(folder, folder).is_ok();
        if is_kept {
            part.publish();
            self.books.note_served();
        }
        is_kept
    }
}
