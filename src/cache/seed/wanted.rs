//! Asking git which objects a request wants. Git always answers from the repository alone, with no seed in view.

use std::collections::HashSet;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cache::key::Recipe;
use crate::cache::runner::{Failed, Runner};
use crate::git::repository;
use crate::sys::fd;
use crate::sys::process::Launch;

/// `pack-objects` goes by the end of a path, and would take the rest of a very long line for another object.
const LONGEST_PATH: usize = 1024;

#[derive(Clone)]
pub struct Object {
    pub id: Vec<u8>,
    /// A hint for the search for deltas.
    path: Vec<u8>,
}

#[derive(Clone, Default)]
pub struct Listing {
    pub objects: Vec<Object>,
    /// Commits that were left out, against whose files the objects may be sent as deltas. `None` if none may be.
    pub edges: Option<Vec<String>>,
}

impl Listing {
    fn parse(text: &[u8]) -> Result<Self> {
        let mut listing = Self::default();
        for line in text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
            let (id, path) = line.split_at(line.iter().position(|&byte| byte == b' ').unwrap_or(line.len()));
            let path = path.get(1..).unwrap_or_default();
            match id.strip_prefix(b"-") {
                Some(edge) => listing.edges.get_or_insert_default().push(str::from_utf8(edge)?.to_owned()),
                None => listing.objects.push(Object {
                    id: hex::decode(id)?,
                    path: path[path.len().saturating_sub(LONGEST_PATH)..].to_vec(),
                }),
            }
        }
        Ok(listing)
    }

    /// The listing in the form that `pack-objects` reads.
    pub fn as_input(&self) -> Vec<u8> {
        let mut input = lines("-", self.edges.as_deref().unwrap_or_default());
        for Object { id, path } in &self.objects {
            let _ = input.write_all(&[hex::encode(id).as_bytes(), b" ", path, b"\n"].concat());
        }
        input
    }

    /// Adds the objects of `other` that this listing lacks.
    fn merge(&mut self, mut other: Self) {
        let mut new: HashSet<&[u8]> = other.objects.iter().map(|object| &object.id[..]).collect();
        for object in &self.objects {
            new.remove(&object.id[..]);
        }
        let new: HashSet<Vec<u8>> = new.into_iter().map(<[u8]>::to_vec).collect();
        other.objects.retain(|object| new.contains(&object.id));
        self.objects.append(&mut other.objects);
    }
}

/// Each of `ids` after `prefix`, on a line of its own.
pub fn lines(prefix: &str, ids: &[String]) -> Vec<u8> {
    ids.iter().flat_map(|id| [prefix, id, "\n"]).collect::<String>().into_bytes()
}

/// `pack-objects` ignores replacements, and so must all that stands in for it.
pub fn git(arguments: &[&str]) -> Command {
    let words = ["git", "--no-replace-objects"].iter().chain(arguments);
    Launch::of(words.map(Into::into).collect()).child()
}

/// A ref under `refs/tags`.
struct Tag {
    id: String,
    /// The object that the tag leads to in the end. For a tag with no object of its own, that is `id`.
    target: String,
}

pub struct Wanted {
    wants: Vec<String>,
    shallows: Option<Vec<String>>,
    pub filter: Option<String>,
    includes_tags: bool,
}

impl Wanted {
    pub fn of(recipe: &Recipe) -> Result<Self> {
        let (wants, shallows) = recipe.request.wants_and_shallows()?;
        Ok(Self {
            wants,
            shallows: recipe.has("--shallow-file").then_some(shallows),
            filter: recipe.filter().map(|filter| format!("--filter={filter}")),
            includes_tags: recipe.has("--include-tag"),
        })
    }

    fn ask(runner: &mut Runner, arguments: &[&str], input: &[u8]) -> Result<Vec<String>> {
        Ok(String::from_utf8(runner.ask(git(arguments), input)?)?.lines().map(str::to_owned).collect())
    }

    /// What each of `ids` leads to in the end, and whether that is a commit.
    fn peel(runner: &mut Runner, ids: &[String]) -> Result<Vec<(String, bool)>> {
        let input: String = ids.iter().map(|id| format!("{id}^{{}}\n")).collect();
        let format = "--batch-check=%(objectname) %(objecttype)";
        let parse = |line: String| {
            let (id, kind) = line.split_once(' ').filter(|&(_, kind)| kind != "missing")?;
            Some((id.to_owned(), kind == "commit"))
        };
        let answers = Self::ask(runner, &["cat-file", "--buffer", format], input.as_bytes())?;
        answers.into_iter().map(|line| parse(line).context("a wanted object is missing")).collect()
    }

    /// Whether the request wants commits with all their ancestors. A lazy fetch wants trees or files.
    pub fn is_history(&self, runner: &mut Runner) -> Result<bool> {
        if self.shallows.is_some() {
            return Ok(false);
        }
        if self.filter.is_none() {
            return Ok(true);
        }
        let sample: Vec<String> = self.wants.iter().take(8).cloned().collect();
        Ok(Self::peel(runner, &sample)?.iter().any(|&(_, is_commit)| is_commit))
    }

    /// What `revisions` lead to, but for what the filter takes out.
    pub fn list(&self, runner: &mut Runner, revisions: &[u8]) -> Result<Listing> {
        let options = ["rev-list", "--objects-edge", "--stdin"].into_iter().chain(self.filter.as_deref());
        let options: Vec<&str> = options.collect();
        let Some(shallows) = &self.shallows else {
            return Listing::parse(&runner.ask(git(&options), revisions)?);
        };
        let file = fd::file_with(&lines("", shallows))?;
        fd::keep_across_exec(&file, true)?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let command = git(&[&["--shallow-file", &path], &options[..], &["--parents"]].concat());
        let listing = Listing::parse(&runner.ask(command, revisions)?)?;
        // Git says nothing if it cannot open the shallow file, so check that the cut was made. With `--parents`, a
        // commit's parents stand in the place of a path.
        let cut: HashSet<Vec<u8>> = shallows.iter().map(hex::decode).collect::<Result<_, _>>()?;
        let has_parents = |object: &Object| !object.path.is_empty() && cut.contains(&object.id);
        ensure!(!listing.objects.iter().any(has_parents), "git has not cut the history short");
        Ok(listing)
    }

    /// All that the request wants.
    pub fn everything(&self, runner: &mut Runner) -> Result<Listing> {
        let mut listing = self.list(runner, &lines("", &self.wants))?;
        self.add_tags(runner, &mut listing, |_| false)?;
        Ok(listing)
    }

    /// All that the request wants and that is not in a seed, which has the whole history of `tips`.
    pub fn beyond(
        &self,
        runner: &mut Runner,
        tips: &[String],
        is_in_seed: impl Fn(&[u8]) -> bool,
    ) -> Result<Listing> {
        let mut listing = self.after(runner, tips)?;
        listing.edges.get_or_insert_default();
        if let Some(filter) = &self.filter {
            // A filter lets through a file that is asked for by its id, as a tag can do. That file may also be one of
            // the tips' files, which `after` has left out.
            let peeled = Self::peel(runner, &self.wants)?.into_iter();
            let files: Vec<String> = peeled.filter(|&(_, is_commit)| !is_commit).map(|(id, _)| id).collect();
            if !files.is_empty() {
                listing.merge(self.list(runner, &lines("", &files))?);
            }
            // The pack must have the base of each delta, and the filter may have taken out a file's last version.
            if !files.is_empty() || filter.contains("blob:limit") {
                listing.edges = None;
            }
        }
        self.add_tags(runner, &mut listing, &is_in_seed)?;
        // Git looks only at the newest trees of the tips, so a file that a revert has brought back seems new.
        listing.objects.retain(|object| !is_in_seed(&object.id));
        Ok(listing)
    }

    /// Roughly those wanted objects that `tips` do not lead to.
    pub fn after(&self, runner: &mut Runner, tips: &[String]) -> Result<Listing> {
        self.list(runner, &[lines("", &self.wants), lines("^", tips)].concat())
    }

    /// Git takes no notice of namespaces or of hidden refs here.
    fn tags(runner: &mut Runner) -> Result<Vec<Tag>> {
        let mut text = Vec::new();
        let listed = runner
            .read(git(&["show-ref", "--tags", "--dereference"]), b"", |_, bytes| Ok(text.write_all(bytes)?));
        match listed {
            // There is no tag.
            Err(error) if error.downcast_ref::<Failed>().is_some_and(|failed| failed.0 == Some(1)) => {}
            listed => listed?,
        }
        let mut tags: Vec<Tag> = Vec::new();
        for line in String::from_utf8_lossy(&text).lines() {
            let id = line.split(' ').next().unwrap_or_default().to_owned();
            match tags.last_mut() {
                Some(tag) if line.ends_with("^{}") => tag.target = id,
                _ => tags.push(Tag { target: id.clone(), id }),
            }
        }
        Ok(tags)
    }

    /// Does what `--include-tag` does: adds each tag of an object that is sent.
    fn add_tags(
        &self,
        runner: &mut Runner,
        listing: &mut Listing,
        is_in_seed: impl Fn(&[u8]) -> bool,
    ) -> Result<()> {
        if !self.includes_tags {
            return Ok(());
        }
        let mut tags = Self::tags(runner)?;
        tags.retain(|tag| tag.id != tag.target);
        if tags.is_empty() {
            return Ok(());
        }
        let listed: HashSet<&[u8]> = listing.objects.iter().map(|object| &object.id[..]).collect();
        let is_sent = |id: &str| hex::decode(id).is_ok_and(|id| listed.contains(&id[..]) || is_in_seed(&id));
        let due: Vec<String> = tags
            .into_iter()
            .filter(|tag| is_sent(&tag.target) && !is_sent(&tag.id))
            .map(|tag| tag.id)
            .collect();
        if !due.is_empty() {
            // This adds the tags that lie between a tag and its target.
            let command = git(&["rev-list", "--objects", "--no-walk", "--filter=tree:0", "--stdin"]);
            listing.merge(Listing::parse(&runner.ask(command, &lines("", &due))?)?);
        }
        Ok(())
    }

    /// Whether the request wants the whole history of each of `tips`.
    pub fn reaches(&self, runner: &mut Runner, tips: &[String]) -> bool {
        let input = [lines("", tips), lines("^", &self.wants)].concat();
        Self::ask(runner, &["rev-list", "-1", "--stdin"], &input).is_ok_and(|unwanted| unwanted.is_empty())
    }

    /// Whether this repository has all that `tips` lead to. A push can leave a commit behind without its files.
    pub fn has_all_of(runner: &mut Runner, tips: &[String]) -> bool {
        let command = git(&["rev-list", "--objects", "--quiet", "--stdin", "--not", "--all"]);
        runner.ask(command, &lines("", tips)).is_ok()
    }

    /// Whether the request wants any of the history of `commit`.
    pub fn shares_history_with(&self, runner: &mut Runner, commit: &str) -> bool {
        Self::ask(runner, &["merge-base", "--end-of-options", commit, self.main_want()], b"").is_ok()
    }

    /// The commit at HEAD if that is wanted, and otherwise the first want.
    pub fn main_want(&self) -> &str {
        let head = repository::head();
        let want = self.wants.iter().find(|&want| Some(want) == head.as_ref()).or(self.wants.first());
        want.map_or("", String::as_str)
    }

    /// The commits for a seed of the wanted history. With a `margin`, only those that are likely to stay: the tags, and
    /// the main branch but for that many commits.
    pub fn tips(&self, runner: &mut Runner, margin: u32) -> Result<Vec<String>> {
        let mut tips = self.wants.clone();
        if margin > 0 {
            let wants: HashSet<&String> =
                if self.wants.len() > 1 { self.wants.iter().collect() } else { HashSet::new() };
            tips =
                Self::tags(runner)?.into_iter().map(|tag| tag.id).filter(|id| wants.contains(id)).collect();
            let count = format!("--max-count={}", margin + 1);
            let newest_first =
                Self::ask(runner, &["rev-list", "--first-parent", &count, self.main_want()], b"")?;
            tips.extend(newest_first.last().cloned());
        }
        Self::ask(runner, &["rev-list", "--no-walk", "--stdin"], &lines("", &tips))
    }
}
