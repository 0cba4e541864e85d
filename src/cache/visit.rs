//! One fetch's dealings with the cache. It is told to send a pack, to wait for one or to build one, and what comes of that
//! is booked.

use std::time::Duration;

use anyhow::{Context, Result};

use super::accounts::Accounts;
use super::books::Books;
use super::bounds::{Evicts, Full};
use super::contents;
use super::entry::{Entry, Footer};
use super::flight::{Flight, Lead, Leader, Role};
use super::job::Job;
use super::key::{Key, Order, Recipe};
use super::output::Output;
use super::part::Part;
use super::seed::{Attempt, Seeds, Sent, Terms};
use super::store::Store;
use crate::git::pack_stamp::PackStamp;
use crate::git::repository;
use crate::runner::Stop;
use crate::sys::fd::{STDOUT, WithoutWaiting};
use crate::sys::process::{children_cpu, family_cpu};

/// A stored pack's stamp has the checksums of twice its own size in the repository's packs, and at least of this much.
const LEAST_CHECKSUMMED: u64 = 1 << 20;

pub enum Answer<'a> {
    /// It is yet to pass [`Visit::check`].
    Send(Entry<'a>),
    /// Another process is building this entry.
    Wait(Flight<'a>, Leader, Entry<'a>),
    /// The flight has an event if another process begins the same pack first.
    Build(Flight<'a>),
    /// Plain git is to build it.
    Pass,
}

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

pub struct Visit<'a> {
    store: &'a Store<'a>,
    recipe: Recipe<'a>,
    books: Books<'a>,
    /// `None` if the pack is not to be cached.
    key: Option<Key>,
    seeds: Option<Seeds<'a>>,
    has_waited_for_a_seed: bool,
    /// What it has cost to find that seed. It is booked with the gain, so that those who wait do not overdraw the accounts.
    unbooked: i64,
    /// What is left to do once the client has its pack: a seed to make, with the stake on it, and room for this many bytes.
    sent: Option<(Sent<'a>, i64)>,
    wanted_room: Option<u64>,
    /// The microseconds of CPU time that the cache has saved by this fetch, net of all that it has spent.
    pub saved: i64,
    /// What has gone wrong, though not for the client.
    pub faults: Vec<anyhow::Error>,
}

fn micros(time: Duration) -> i64 {
    time.as_micros() as i64
}

impl<'a> Visit<'a> {
    /// `digest` names the request, and `form` its kind unless that has seeds.
    pub fn begin(store: &'a Store<'a>, order: Order<'a>, digest: u32, form: u32) -> Result<Self> {
        let settings = store.settings;
        let mut books = Books { cache: &store.folder, kind: form, request: digest };
        let times = books.count_request(settings.max_age).with_context(|| store.unwritable())?;
        let recipe = Recipe::new(order)?;
        let seeds =
            recipe.seed_key().filter(|_| settings.seed_max_age.is_some()).map(|key| Seeds { store, key });
        books.kind = seeds.as_ref().map_or(form, |seeds| seeds.key.salt);
        let may_help =
            times > settings.min_occurrences && (times > 1 || seeds.is_some() || books.read().may_bet());
        let key = may_help.then(|| recipe.key()).flatten();
        Ok(Self {
            store,
            recipe,
            books,
            key,
            seeds,
            has_waited_for_a_seed: false,
            unbooked: 0,
            sent: None,
            wanted_room: None,
            saved: 0,
            faults: Vec::new(),
        })
    }

    pub fn may_be_helped(&self) -> bool {
        self.key.is_some()
    }

    fn key(&self) -> Result<&Key> {
        self.key.as_ref().context("the pack is not to be cached")
    }

    pub fn look(&self) -> Result<Answer<'a>> {
        let (store, key) = (self.store, self.key()?);
        if let Some(entry) = store.find(key) {
            return Ok(Answer::Send(entry));
        }
        let accounts = self.books.read();
        let may_gain_by_a_seed =
            |seeds: &Seeds| seeds.are_being_made() || accounts.may_join() && seeds.exist();
        let is_of_use = accounts.kind.bytes <= store.settings.max_size
            && (accounts.may_store() || self.seeds.as_ref().is_some_and(may_gain_by_a_seed));
        if !is_of_use && !Flight::is_under_way(&store.folder, &key.name) {
            return Ok(Answer::Pass);
        }
        let flight = Flight::join(&store.folder, &key.name).with_context(|| store.unwritable())?;
        let Some(leader) = flight.leader() else { return Ok(Answer::Build(flight)) };
        // Its part may just have become the entry.
        Ok(match Entry::open(&store.folder, &leader.subject) {
            Ok(entry) => Answer::Wait(flight, leader, entry),
            Err(_) => store.find(key).map_or(Answer::Pass, Answer::Send),
        })
    }

    fn book(&mut self, saved: i64) {
        let saved = saved + std::mem::take(&mut self.unbooked);
        self.saved += saved;
        self.books.change(|accounts| accounts.book(saved));
    }

    /// Whether a stored pack may be sent. If not, it is removed.
    pub fn check(&mut self, entry: &mut Entry) -> Result<bool> {
        let (key, before) = (self.key()?, family_cpu());
        let footer = entry.read(key.salt, |_| Ok(())).ok().filter(|footer| footer.packs.holds());
        match &footer {
            Some(_) => self.books.note_served(),
            None => self.store.discard(key, entry),
        }
        let price = footer.as_ref().map_or(0, |footer| micros(footer.price));
        self.book(price - micros(family_cpu() - before));
        Ok(footer.is_some())
    }

    /// Sends what `upload-pack` takes without a wait, and returns whether that was all of a whole pack.
    pub fn send_at_once(&self, entry: &mut Entry) -> bool {
        super::frames::widen(STDOUT);
        WithoutWaiting::on(STDOUT).is_ok_and(|_until_sent| matches!(entry.send(STDOUT), Ok(true)))
    }

    /// Sends the rest of a whole pack. It fails if the client has left.
    pub fn send(&mut self, entry: &mut Entry) -> Result<()> {
        let before = family_cpu();
        super::frames::widen(STDOUT);
        let sent = entry.send(STDOUT);
        self.book(-micros(family_cpu() - before));
        sent.map(drop)
    }

    /// Git has built the pack by itself.
    pub fn note_price(&mut self, cpu: Duration, bytes: u64) {
        let saved = std::mem::take(&mut self.unbooked);
        self.saved += saved;
        self.books.change(|accounts| {
            accounts.note_price(micros(cpu), bytes);
            accounts.book(saved);
        });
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
        self.saved += saved;
        self.books.change(|accounts| accounts.note_join(saved));
    }

    /// A cache that is full is no fault.
    fn note_fault(&mut self, error: anyhow::Error) {
        if !error.is::<Full>() {
            self.faults.push(error);
        }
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
            self.wanted_room = Some(bytes);
            self.books.change(|accounts| accounts.kind.bytes = bytes);
            self.note_fault(cause.context("a pack was not cached"));
        }
        self.books.change(|accounts| accounts.whole += stake);
        self.book(micros(price) - micros(family_cpu() - before));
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
            && contents::note_path(self.store, folder, folder).is_ok();
        if is_kept {
            part.publish();
            self.books.note_served();
        }
        is_kept
    }

    /// Whether there is anything for [`Visit::make_a_seed`] or [`Visit::sweep`] to do. No client should wait for those.
    pub fn has_chores(&mut self) -> bool {
        self.wanted_room = self.wanted_room.or_else(|| self.store.bounds().take_turn_to_sweep().then_some(0));
        self.has_a_seed_to_make() || self.wanted_room.is_some()
    }

    pub fn has_a_seed_to_make(&self) -> bool {
        self.sent.is_some()
    }

    /// For a process that has left its chores to a copy of itself.
    pub fn leave_chores(&mut self) {
        self.wanted_room = None;
        if let Some((sent, _)) = self.sent.take() {
            sent.lead.hand_over();
        }
    }

    /// Makes a seed of the pack that git has just built, and returns whether it did. With no `job`, it gives that up.
    pub fn make_a_seed(&mut self, job: Option<&mut Job>) -> bool {
        let (Some(seeds), Some((mut sent, stake))) = (self.seeds.clone(), self.sent.take()) else {
            return false;
        };
        let before = family_cpu();
        let made = job.map_or(Ok(false), |job| seeds.make_of(job, &self.recipe, &mut sent));
        let is_made = matches!(made, Ok(true));
        self.books.change(|accounts| {
            accounts.whole += stake;
            if is_made {
                accounts.note_new_seed();
            }
        });
        self.book(-micros(family_cpu() - before));
        if let Err(error) = made {
            self.note_fault(error.context("cannot make a seed"));
        }
        is_made
    }

    /// A pack that has found no room has some made for the next of its kind.
    pub fn sweep(&self) {
        let _ = match self.wanted_room {
            None => Ok(()),
            Some(0) => self.store.sweep(),
            Some(bytes) => self.store.bounds().sweep(bytes, Evicts::UntriedSeeds),
        };
    }
}
