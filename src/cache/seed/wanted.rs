//! Asking git which objects a request wants. Git always answers from the repository alone, with no seed in view.

use std::collections::HashSet;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::listing::Listing;
use crate::cache::job::{Failed, Job};
use crate::cache::key::Order;
use crate::git::pack_file::Id;
use crate::git::refs;
use crate::sys::fd;
use crate::sys::process::Launch;

/// A request waits for the seed of a commit that is at most this many commits away from its own.
const NEAR: usize = 100;
/// Git needs no memory to send a large file, so it must need none to look at one for us.
pub const STREAM_LARGE_FILES: &str = "core.bigFileThreshold=1m";

/// Each of `ids` between `before` and `after`, on a line of its own.
fn lines(before: &str, ids: &[Id], after: &str) -> Vec<u8> {
    ids.iter().map(|id| format!("{before}{id}{after}\n")).collect::<String>().into_bytes()
}

/// What leads from `wants`, and not from `unwanted`.
fn range(wants: &[Id], unwanted: &[Id]) -> Vec<u8> {
    [lines("", wants, ""), lines("^", unwanted, "")].concat()
}

fn parse_ids(texts: &[String]) -> Result<Vec<Id>> {
    texts.iter().map(|text| Id::parse(text).context("that is no object id")).collect()
}

/// `pack-objects` ignores replacements, and so must all that stands in for it.
pub fn git(arguments: &[&str]) -> Command {
    let words = ["git", "--no-replace-objects"].iter().chain(arguments);
    Launch::of(words.map(Into::into).collect()).child()
}

fn ask(job: &mut Job, arguments: &[&str], input: &[u8]) -> Result<Vec<String>> {
    Ok(String::from_utf8(job.ask(git(arguments), input)?)?.lines().map(str::to_owned).collect())
}

/// The id and the type of the object that each line of `names` stands for.
fn look_up(job: &mut Job, names: &[u8]) -> Result<Vec<(Id, String)>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let parse = |line: String| {
        let (id, kind) = line.split_once(' ').filter(|&(_, kind)| kind != "missing")?;
        Some((Id::parse(id)?, kind.to_owned()))
    };
    let format = "--batch-check=%(objectname) %(objecttype)";
    let answers = ask(job, &["-c", STREAM_LARGE_FILES, "cat-file", "--buffer", format], names)?;
    answers.into_iter().map(|line| parse(line).context("a wanted object is missing")).collect()
}

/// A ref under `refs/tags`.
struct Tag {
    id: Id,
    /// The object that the tag leads to in the end. For a tag with no object of its own, that is `id`.
    target: Id,
}

/// Git takes no notice of namespaces or of hidden refs here.
fn tags(job: &mut Job) -> Result<Vec<Tag>> {
    let mut text = Vec::new();
    let listed =
        job.read(git(&["show-ref", "--tags", "--dereference"]), b"", |_, bytes| Ok(text.write_all(bytes)?));
    match listed {
        // There is no tag.
        Err(error) if error.downcast_ref::<Failed>().is_some_and(|failed| failed.0 == 1) => {}
        listed => listed?,
    }
    let mut tags: Vec<Tag> = Vec::new();
    for line in String::from_utf8_lossy(&text).lines() {
        let id =
            line.split(' ').next().and_then(Id::parse).context("git has listed something that is no tag")?;
        match tags.last_mut() {
            Some(tag) if line.ends_with("^{}") => tag.target = id,
            _ => tags.push(Tag { id, target: id }),
        }
    }
    Ok(tags)
}

/// Each want, with the object that it leads to past any tags, and that object's type.
#[derive(Default)]
pub struct Peeled(Vec<(Id, (Id, String))>);

impl Peeled {
    pub fn of(job: &mut Job, wants: &[Id]) -> Result<Self> {
        // Git reads the whole of whatever it peels, so it is given only the tags.
        let mut targets = look_up(job, &lines("", wants, ""))?;
        let tags: Vec<Id> = targets.iter().filter(|(_, kind)| kind == "tag").map(|&(id, _)| id).collect();
        let peeled = look_up(job, &lines("", &tags, "^{}"))?;
        for (tag, target) in targets.iter_mut().filter(|(_, kind)| kind == "tag").zip(peeled) {
            *tag = target;
        }
        Ok(Self(wants.iter().copied().zip(targets).collect()))
    }

    /// The wants that lead to a commit, or those that do not, each with its target.
    fn pairs(&self, of_commits: bool) -> impl Iterator<Item = (Id, Id)> {
        let chosen = self.0.iter().filter(move |(_, (_, kind))| (kind == "commit") == of_commits);
        chosen.map(|&(want, (target, _))| (want, target))
    }

    pub fn commits(&self) -> Vec<Id> {
        self.pairs(true).map(|(_, commit)| commit).collect()
    }

    pub fn tags_of_commits(&self) -> Vec<Id> {
        self.pairs(true).filter(|(want, commit)| want != commit).map(|(tag, _)| tag).collect()
    }

    /// Trees count as files.
    pub fn files(&self) -> Vec<Id> {
        self.pairs(false).map(|(_, file)| file).collect()
    }

    pub fn wants_of_files(&self) -> Vec<Id> {
        self.pairs(false).map(|(want, _)| want).collect()
    }
}

pub struct Wanted {
    pub wants: Vec<Id>,
    pub shallows: Option<Vec<Id>>,
    pub filter: Option<String>,
    includes_tags: bool,
}

impl Wanted {
    pub fn of(order: Order) -> Result<Self> {
        let (wants, shallows) = order.request.wants_and_shallows()?;
        Ok(Self {
            wants: parse_ids(&wants)?,
            shallows: order.has("--shallow-file").then_some(parse_ids(&shallows)?),
            filter: order.filter().map(|filter| format!("--filter={filter}")),
            includes_tags: order.has("--include-tag"),
        })
    }

    /// A filter lets through what is named. But whether git sends a named object that is also in a named tree depends on
    /// the order of its walk, and on whether it has bitmaps.
    pub fn is_in_doubt(&self, peeled: &Peeled) -> bool {
        self.filter.is_some() && self.wants.len() > 1 && peeled.0.iter().any(|(_, (_, kind))| kind == "tree")
    }

    /// All that the wants lead to, for a whole history.
    pub fn all_ids(&self, job: &mut Job) -> Result<Vec<Id>> {
        let mut command =
            git(&["rev-list", "--objects", "--no-object-names", "--use-bitmap-index", "--stdin"]);
        command.args(&self.filter);
        let text = job.ask(command, &range(&self.wants, &[]))?;
        let ids: Option<Vec<Id>> =
            text.trim_ascii_end().split(|&byte| byte == b'\n').map(Id::parse).collect();
        ids.context("git has listed something that is no object")
    }

    pub fn has_only_files(&self, job: &mut Job) -> Result<bool> {
        Ok(look_up(job, &range(&self.wants, &[]))?.iter().all(|(_, kind)| kind == "blob"))
    }

    /// What `wants` lead to and `unwanted` do not, but for what the filter takes out.
    pub fn list(&self, job: &mut Job, wants: &[Id], unwanted: &[Id]) -> Result<Listing> {
        if wants.is_empty() {
            return Ok(Listing::default());
        }
        let options = ["rev-list", "--objects-edge", "--parents", "--stdin"];
        let options: Vec<&str> = options.into_iter().chain(self.filter.as_deref()).collect();
        let Some(shallows) = &self.shallows else {
            return Listing::parse(&job.ask(git(&options), &range(wants, unwanted))?);
        };
        let file = fd::file_with(&range(shallows, &[]))?;
        fd::keep_across_exec(&file, true)?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let command = git(&[&["--shallow-file", &path], &options[..]].concat());
        let listing = Listing::parse(&job.ask(command, &range(wants, unwanted))?)?;
        // Git says nothing if it cannot open the shallow file, so check that the cut was made.
        let cuts: HashSet<&Id> = shallows.iter().collect();
        let is_cut = listing.parents.iter().all(|(commit, _)| !cuts.contains(commit));
        ensure!(is_cut, "git has not cut the history short");
        Ok(listing)
    }

    /// All that the request wants and that is not in a seed, which has the whole history of `tips`. `named_files` are those
    /// of its files that pass a filter because it names them.
    pub fn beyond(
        &self,
        job: &mut Job,
        tips: &[Id],
        named_files: &[Id],
        is_in_seed: impl Fn(&Id) -> bool,
    ) -> Result<Listing> {
        let new = |ids: &[Id]| -> Vec<Id> { ids.iter().filter(|id| !is_in_seed(id)).copied().collect() };
        let mut listing = self.list(job, &new(&self.wants), tips)?;
        listing.edges.get_or_insert_default();
        // A named file may be one of the tips' files, which git has left out.
        listing.merge(self.list(job, &new(named_files), &[])?);
        // The pack must have the base of each delta, and the filter may have taken out a file's last version.
        if !new(named_files).is_empty()
            || self.filter.as_ref().is_some_and(|filter| filter.contains("blob:limit"))
        {
            listing.edges = None;
        }
        self.add_tags(job, &mut listing, &is_in_seed)?;
        // Git looks only at the newest trees of the tips, so a file that a revert has brought back seems new.
        listing.objects.retain(|object| !is_in_seed(&object.id));
        Ok(listing)
    }

    /// Does what `--include-tag` does: adds each tag of an object that is sent.
    pub fn add_tags(
        &self,
        job: &mut Job,
        listing: &mut Listing,
        is_in_seed: impl Fn(&Id) -> bool,
    ) -> Result<()> {
        if !self.includes_tags {
            return Ok(());
        }
        let mut tags = tags(job)?;
        tags.retain(|tag| tag.id != tag.target);
        if tags.is_empty() {
            return Ok(());
        }
        let listed = listing.ids();
        let is_sent = |id: &Id| listed.contains(id) || is_in_seed(id);
        let due: Vec<Id> =
            tags.iter().filter(|tag| is_sent(&tag.target) && !is_sent(&tag.id)).map(|tag| tag.id).collect();
        if !due.is_empty() {
            // This adds the tags that lie between a tag and its target.
            let command = git(&["rev-list", "--objects", "--no-walk", "--filter=tree:0", "--stdin"]);
            listing.merge(Listing::parse(&job.ask(command, &range(&due, &[]))?)?);
        }
        Ok(())
    }

    /// Those of several wants that are tags.
    pub fn wanted_tags(&self, job: &mut Job) -> Result<Vec<Id>> {
        if self.wants.len() == 1 {
            return Ok(Vec::new());
        }
        let wants: HashSet<&Id> = self.wants.iter().collect();
        Ok(tags(job)?.into_iter().map(|tag| tag.id).filter(|id| wants.contains(id)).collect())
    }

    /// Whether git would add each of `ids`, which are tags, to a pack that has their targets.
    pub fn follows(&self, job: &mut Job, ids: &[Id]) -> Result<bool> {
        if ids.is_empty() || !self.includes_tags {
            return Ok(ids.is_empty());
        }
        let present: HashSet<Id> = tags(job)?.into_iter().map(|tag| tag.id).collect();
        Ok(ids.iter().all(|id| present.contains(id)))
    }

    /// Whether the request wants the whole history of each of `tips`.
    pub fn reaches(&self, job: &mut Job, tips: &[Id]) -> bool {
        tips.is_empty()
            || ask(job, &["rev-list", "-1", "--stdin"], &range(tips, &self.wants))
                .is_ok_and(|unwanted| unwanted.is_empty())
    }

    /// Whether this repository has all that `tips` lead to. A push can leave a commit behind without its files.
    pub fn has_all_of(job: &mut Job, tips: &[Id]) -> bool {
        let command = git(&["rev-list", "--objects", "--quiet", "--stdin", "--not", "--all"]);
        job.ask(command, &range(tips, &[])).is_ok()
    }

    /// Whether a seed for `other` is likely to have most of what this request wants.
    pub fn is_near(&self, job: &mut Job, other: Id) -> bool {
        let own = self.main_want();
        let (most, between) = (format!("--max-count={}", NEAR + 1), format!("{own}...{other}"));
        own == other
            || ask(job, &["rev-list", "--first-parent", "--parents", &most, &between], b"")
                .is_ok_and(|commits| commits.len() <= NEAR && commits.iter().all(|line| line.contains(' ')))
    }

    /// The commit at HEAD if that is wanted, and otherwise the first want.
    pub fn main_want(&self) -> Id {
        refs::head().and_then(Id::parse).filter(|head| self.wants.contains(head)).unwrap_or(self.wants[0])
    }
}
