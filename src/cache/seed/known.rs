//! What a seed knows of how its objects are related, so that git need not list them again.

use std::collections::HashSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::folder::{Index, Seed};
use super::wanted::Wanted;
use crate::cache::job::Job;
use crate::git::pack_file::Id;

pub const FILE: &str = "known";

#[derive(Serialize, Deserialize)]
pub enum Known {
    /// Each object is a file, and so leads to no other.
    Files,
    /// In the repository with the prefix `maker`, and with the history cut off at `cuts`, the `tags` lead to all of the
    /// seed's objects but the `others`.
    Tags { maker: String, tags: Vec<Id>, cuts: HashSet<Id>, others: Vec<Id> },
}

impl Known {
    pub fn of(seed: &Seed) -> Option<Self> {
        postcard::from_bytes(&seed.read(FILE).ok()?).ok()
    }

    /// For a new seed with these objects.
    pub fn learn(job: &mut Job, wanted: &Wanted, maker: String, objects: &[Id]) -> Result<Option<Self>> {
        if objects.len() == wanted.wants.len() && wanted.has_only_files(job)? {
            return Ok(Some(Self::Files));
        }
        let tags = if wanted.filter.is_none() { wanted.wanted_tags(job)? } else { Vec::new() };
        if tags.is_empty() {
            return Ok(None);
        }
        let tagged = wanted.list(job, &tags, &[])?.ids();
        let others = objects.iter().filter(|id| !tagged.contains(id)).copied().collect();
        let cuts = wanted.shallows.iter().flatten().filter(|cut| tagged.contains(cut)).copied().collect();
        Ok(Some(Self::Tags { maker, tags, cuts, others }))
    }

    /// Takes those that the seed knows out of `wants`. Returns, for each position in `index`, whether they lead to that
    /// object.
    pub fn resolve(
        &self,
        index: &Index,
        wanted: &Wanted,
        repository: &str,
        wants: &mut Vec<Id>,
    ) -> Option<Vec<bool>> {
        let Self::Tags { maker, tags, cuts, others } = self else {
            // `upload-pack` has made sure that this repository has each.
            let mut is_reached = vec![false; index.count()];
            wants.retain(|want| {
                index.position(want).inspect(|&position| is_reached[position] = true).is_none()
            });
            return Some(is_reached);
        };
        let mut is_reached = vec![true; index.count()];
        for other in others {
            is_reached[index.position(other)?] = false;
        }
        let is_tagged = |id: &Id| index.position(id).is_some_and(|position| is_reached[position]);
        let cuts_now: HashSet<Id> = wanted.shallows.iter().flatten().copied().filter(is_tagged).collect();
        let wants_now: HashSet<&Id> = wants.iter().collect();
        // Another fork may have a tag without all that it leads to.
        if maker != repository || cuts_now != *cuts || !tags.iter().all(|tag| wants_now.contains(tag)) {
            return None;
        }
        wants.retain(|want| !is_tagged(want));
        Some(is_reached)
    }
}
