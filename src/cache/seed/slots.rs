//! The seeds that one kind of request has.

use std::cmp::Reverse;

use super::folder::{self, ENDING, Seed, is_fresh};
use crate::cache::flight::Flight;
use crate::cache::key::Key;
use crate::cache::store::Store;
use crate::git::repository;

/// Branches that differ much each need a seed of their own.
const SLOTS: usize = 4;

/// The seeds of one object store and kind of request.
#[derive(Clone)]
pub struct Seeds<'a> {
    pub store: &'a Store<'a>,
    pub key: Key,
}

impl Seeds<'_> {
    fn names(&self) -> impl Iterator<Item = String> {
        (0..SLOTS).map(|slot| self.key.file(&format!("{slot}.{ENDING}")))
    }

    /// The seeds that may be used, the last used first.
    pub(super) fn all(&self) -> Vec<Seed> {
        let mut seeds: Vec<Seed> =
            self.names().filter_map(|name| Seed::open(&self.store.folder, name)).collect();
        let stored_as = repository::largest_pack();
        seeds.retain(|seed| {
            is_fresh(seed.folder.path(), self.store.settings) && seed.manifest.stored_as == stored_as
        });
        seeds.sort_by_cached_key(|seed| Reverse(folder::last_used(seed.folder.path())));
        seeds
    }

    pub fn exist(&self) -> bool {
        self.names().any(|name| is_fresh(&self.store.folder.path().join(name), self.store.settings))
    }

    pub fn are_being_made(&self) -> bool {
        Flight::is_under_way(&self.store.folder, &self.key.name)
    }

    /// The name for a new seed: that of one that is worn, of an empty slot, or else of the longest unused.
    pub(super) fn vacancy(&self) -> String {
        let urgency = |name: &String| {
            let is_worn = Seed::open(&self.store.folder, name.clone()).is_some_and(|seed| seed.is_worn());
            (!is_worn, folder::last_used(&self.store.folder.path().join(name)))
        };
        self.names().min_by_key(urgency).unwrap_or_default()
    }
}
