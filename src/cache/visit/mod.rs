//! One fetch's dealings with the cache. It is told to send a pack, to wait for one or to build one, and what comes of that
//! is booked.

mod building;
mod chores;

use std::time::Duration;

use anyhow::{Context, Result, ensure};

pub use self::building::Built;
use super::accounts::Accounts;
use super::books::Books;
use super::bounds::Full;
use super::entry::{Entry, Reached};
use super::flight::{Flight, Leader};
use super::frames;
use super::key::{Key, Order, Recipe};
use super::seed::{Seeds, Sent};
use super::store::Store;
use crate::sys::fd::{STDOUT, WithoutWaiting};
use crate::sys::process::family_cpu;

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

enum Sweep {
    /// It removes what has expired.
    Plain,
    /// A pack of this many bytes has found no room, so some is made for the next of its kind.
    ForRoom(u64),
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
    /// What is left to do once the client has its pack: a seed to make, with the stake on it, and a sweep.
    sent: Option<(Sent<'a>, i64)>,
    sweep: Option<Sweep>,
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
            sweep: None,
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
        self.book_with(saved, |_| {});
    }

    /// Makes another `change` to the accounts in the same step.
    fn book_with(&mut self, saved: i64, change: impl FnOnce(&mut Accounts)) {
        let saved = saved + std::mem::take(&mut self.unbooked);
        self.saved += saved;
        self.books.change(|accounts| {
            change(accounts);
            accounts.book(saved);
        });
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
        frames::widen(STDOUT);
        WithoutWaiting::on(STDOUT)
            .is_ok_and(|_until_sent| matches!(entry.send(STDOUT), Ok(Reached::EndOfPack)))
    }

    /// Sends the rest of a whole pack. It fails if the client has left, or if the pack cannot be read.
    pub fn send(&mut self, entry: &mut Entry) -> Result<()> {
        let before = family_cpu();
        frames::widen(STDOUT);
        let sent = entry.send(STDOUT);
        self.book(-micros(family_cpu() - before));
        ensure!(sent? == Reached::EndOfPack, "the entry is cut short");
        Ok(())
    }

    /// Git has built the pack by itself.
    pub fn note_price(&mut self, cpu: Duration, bytes: u64) {
        self.book_with(0, |accounts| accounts.note_price(micros(cpu), bytes));
    }

    /// A cache that is full is no fault.
    fn note_fault(&mut self, error: anyhow::Error) {
        if !error.is::<Full>() {
            self.faults.push(error);
        }
    }
}
