//! Making a seed of a pack that git has just sent, or of an earlier seed and what is new.

use std::io::Write;
use std::time::SystemTime;

use anyhow::{Context, Result};

use super::draft::Draft;
use super::folder::{IDS, Manifest, Reach, Seed, made_at};
use super::known::{self, Known};
use super::listing::Listing;
use super::slots::Seeds;
use super::wanted::{Peeled, Wanted};
use crate::cache::entry::Entry;
use crate::cache::flight::Lead;
use crate::cache::job::Job;
use crate::cache::key::Recipe;
use crate::cache::part::Part;
use crate::git::pack_file::{self, HEADER_BYTES, Id};
use crate::git::pack_stamp::PackStamp;
use crate::sys::fd;
use crate::sys::folder::{BLOCK, is_unlinked};
use crate::sys::process::family_cpu;

const PACK: &str = "sent.pack";
/// The most that an object takes in an index.
const INDEXED_BYTES: u64 = 48;
/// The room that is kept ahead of git, for what it writes between two measurements.
const LEAST_AHEAD: u64 = 8 << 20;
const MOST_AHEAD: u64 = 64 << 20;

/// A pack that git has built from scratch. Similar requests wait for the `lead` to end.
pub struct Sent<'a> {
    pub lead: Lead<'a>,
    pub entry: Entry<'a>,
    pub salt: u32,
    pub bytes: u64,
}

impl Seeds<'_> {
    /// Returns whether there is a new seed.
    pub fn make_of(&self, job: &mut Job, recipe: &Recipe, sent: &mut Sent) -> Result<bool> {
        let (wanted, began) = (Wanted::of(recipe.order)?, family_cpu());
        let is_shallow = wanted.shallows.is_some();
        let peeled = if is_shallow && wanted.filter.is_none() {
            Peeled::default()
        } else {
            Peeled::of(job, &wanted.wants)?
        };
        if wanted.is_in_doubt(&peeled) {
            return Ok(false);
        }
        let mut draft = self.begin_draft(recipe)?;
        let (mut file, mut header) = (draft.add_file(PACK, sent.bytes)?, Vec::new());
        let footer = sent.entry.read(sent.salt, |bytes| {
            header.extend(bytes.iter().take(HEADER_BYTES - header.len()));
            file.write_all(bytes)
        })?;
        let objects = pack_file::count(&header).context("git has sent no pack")?;
        let mut manifest = Manifest::new(objects, sent.bytes, footer.price);
        if is_shallow || peeled.commits().is_empty() {
            draft.index(job, PACK, objects * INDEXED_BYTES + BLOCK)?;
            prepare_for_copying(job, &mut draft, recipe)?;
        } else {
            let Some(reach) = list_history(job, &mut draft, recipe, &peeled, (objects, footer.packs))? else {
                return Ok(false);
            };
            manifest.history = Some(reach);
            // Its successor is another such pack.
            manifest.to_make = footer.price;
        }
        manifest.to_make += family_cpu() - began;
        // Once `cache clear` has removed the pack, nothing of it may stay behind in a seed.
        if is_unlinked(&sent.entry.own.file) {
            return Ok(false);
        }
        draft.publish(&self.vacancy(), manifest, SystemTime::now())?;
        Ok(true)
    }

    /// Has git pack the objects in `listing`, and copy from `parent` those that are compressed there already. The new seed
    /// expires when the parent would, so that git's price is measured again.
    pub(super) fn renew(
        &self,
        job: &mut Job,
        recipe: &Recipe,
        listing: &Listing,
        parent: &Seed,
        part: &Part,
    ) -> Result<Option<Seed>> {
        let Some(priced_at) = made_at(parent.folder.path()).filter(|_| parent.is_intact()) else {
            return Ok(None);
        };
        let (began, mut draft) = (family_cpu(), self.begin_draft(recipe)?);
        let ahead =
            (2 * parent.manifest.bytes).clamp(LEAST_AHEAD, MOST_AHEAD).min(self.store.settings.max_size / 2);
        draft.fill(job, &listing.as_input(), parent, ahead)?;
        prepare_for_copying(job, &mut draft, recipe)?;
        let bytes = draft.open(".pack")?.metadata()?.len();
        let mut manifest =
            Manifest::new(listing.objects.len() as u64, bytes, parent.manifest.price_of(bytes));
        manifest.to_make = family_cpu() - began;
        if is_unlinked(&part.file) {
            return Ok(None);
        }
        let name = self.vacancy();
        draft.publish(&name, manifest, priced_at)?;
        Ok(Seed::open(&self.store.folder, name))
    }

    fn begin_draft(&self, recipe: &Recipe) -> Result<Draft<'_>> {
        let draft = Draft::begin(self.store, &self.key)?;
        // Until there was a draft, a sweep could take these notes for unused, and `cache clear` needs them.
        self.store.note_paths_of_seeds(&recipe.folder)?;
        Ok(draft)
    }
}

/// For a draft that has its index.
fn prepare_for_copying(job: &mut Job, draft: &mut Draft, recipe: &Recipe) -> Result<()> {
    let index = pack_file::Index::parse(fd::map(&draft.open(".idx")?)?, recipe.hash())?;
    let ids: Vec<Id> = (0..index.count()).map(|position| index.id(position)).collect();
    if let Some(known) = Known::learn(job, &Wanted::of(recipe.order)?, recipe.prefix(), &ids)? {
        add(draft, known::FILE, &postcard::to_stdvec(&known)?)?;
    }
    draft.add_multi_pack_index(job)
}

fn add(draft: &mut Draft, name: &str, content: &[u8]) -> Result<()> {
    Ok(draft.add_file(name, content.len() as u64)?.write_all(content)?)
}

/// A history is only ever copied whole, so it needs no index but only the ids of its `objects`. `None` if git now lists
/// others than it has sent.
fn list_history(
    job: &mut Job,
    draft: &mut Draft,
    recipe: &Recipe,
    peeled: &Peeled,
    (objects, packs): (u64, PackStamp),
) -> Result<Option<Reach>> {
    let wanted = Wanted::of(recipe.order)?;
    let mut ids = wanted.all_ids(job)?;
    ids.sort_unstable();
    let mut followed = Listing::default();
    wanted.add_tags(job, &mut followed, |id| ids.binary_search(id).is_ok())?;
    let followed: Vec<Id> = followed.ids().into_iter().filter(|id| ids.binary_search(id).is_err()).collect();
    ids.extend(&followed);
    ids.sort_unstable();
    if ids.len() as u64 != objects {
        return Ok(None);
    }
    add(draft, IDS, &ids.iter().flat_map(|id| id.iter().copied()).collect::<Vec<u8>>())?;
    Ok(Some(Reach {
        commits: peeled.commits(),
        tags: [peeled.tags_of_commits(), followed].concat(),
        named_files: peeled.wants_of_files(),
        maker: recipe.prefix(),
        packs,
    }))
}
