//! A list of objects, as `rev-list` prints it and `pack-objects` reads it.

use std::collections::HashSet;
use std::io::Write;

use anyhow::{Context, Result};

use crate::git::pack_file::Id;

/// `pack-objects` goes by the end of a path, and would take the rest of a very long line for another object.
const LONGEST_PATH: usize = 1024;

#[derive(Clone)]
pub struct Object {
    pub id: Id,
    /// A hint for the search for deltas.
    path: Box<[u8]>,
}

impl From<Id> for Object {
    fn from(id: Id) -> Self {
        Self { id, path: Box::default() }
    }
}

#[derive(Clone, Default)]
pub struct Listing {
    pub objects: Vec<Object>,
    /// Each commit with each of its parents. A file whose name is an id looks the same.
    pub parents: Vec<(Id, Id)>,
    /// Commits that were left out, against whose files the objects may be sent as deltas. `None` if none may be.
    pub edges: Option<Vec<Id>>,
}

impl Listing {
    pub fn of(ids: impl IntoIterator<Item = Id>) -> Self {
        Self { objects: ids.into_iter().map(Object::from).collect(), ..Self::default() }
    }

    /// Reads what `rev-list --objects-edge --parents` prints.
    pub fn parse(text: &[u8]) -> Result<Self> {
        let parse_id = |text: &[u8]| Id::parse(text).context("git has listed something that is no object");
        let mut listing = Self::default();
        for line in text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
            if let Some(edge) = line.strip_prefix(b"-") {
                listing.edges.get_or_insert_default().push(parse_id(edge)?);
                continue;
            }
            let (id, rest) = line.split_at(line.iter().position(|&byte| byte == b' ').unwrap_or(line.len()));
            let (id, rest) = (parse_id(id)?, rest.get(1..).unwrap_or_default());
            match rest.split(|&byte| byte == b' ').map(Id::parse).collect::<Option<Vec<Id>>>() {
                Some(parents) => {
                    listing.parents.extend(parents.into_iter().map(|parent| (id, parent)));
                    listing.objects.push(id.into());
                }
                None => listing
                    .objects
                    .push(Object { id, path: rest[rest.len().saturating_sub(LONGEST_PATH)..].into() }),
            }
        }
        Ok(listing)
    }

    pub fn as_input(&self) -> Vec<u8> {
        let mut input = Vec::new();
        for edge in self.edges.iter().flatten() {
            let _ = writeln!(input, "-{edge}");
        }
        for Object { id, path } in &self.objects {
            let _ = write!(input, "{id} ");
            input.extend(path);
            input.push(b'\n');
        }
        input
    }

    pub fn ids(&self) -> HashSet<Id> {
        self.objects.iter().map(|object| object.id).collect()
    }

    /// Adds the objects of `other` that this listing lacks.
    pub fn merge(&mut self, other: Self) {
        if self.objects.is_empty() {
            self.objects = other.objects;
            return;
        }
        let mut new = other.ids();
        self.objects.iter().for_each(|object| _ = new.remove(&object.id));
        self.objects.extend(other.objects.into_iter().filter(|object| new.contains(&object.id)));
    }
}
