//! One repository of each shape, tended and not. Each is built when a draw first needs it, and then only linked to.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs;
use std::io::{self, BufWriter, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use git_throttle::sys::fd::file_with;

use super::author::Author;
use super::draw::{Draw, MOVES, Repository};
use super::git;
use super::shape::Shape;
use super::watch::cpu_of_children;

const FORCE_PUSHED_EVERY: usize = 5;

/// A repository at one time, and what its clients know of it.
pub struct State {
    pub path: PathBuf,
    /// Each ref's name and object.
    pub refs: Vec<(String, String)>,
    /// The main branch, from its tip back.
    pub commits: Vec<String>,
    /// The files at that tip.
    pub blobs: Vec<String>,
}

pub struct Template {
    /// At first, and after each of [`MOVES`].
    pub states: Vec<State>,
    /// What a client sends to push the main branch, as it was at first, to an empty repository.
    pub pack: Vec<u8>,
    /// The CPU seconds that git needs to write the whole history to a new pack.
    pub seed_cpu: f64,
}

pub struct Templates {
    folder: PathBuf,
    /// The untended one, and then the tended one.
    built: BTreeMap<Shape, [Template; 2]>,
}

impl Templates {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, built: BTreeMap::new() }
    }

    pub fn build(&mut self, draw: &Draw) -> Result<()> {
        for &Repository { shape, .. } in &draw.repositories {
            if !self.built.contains_key(&shape) {
                self.built.insert(shape, build(shape, &self.folder.join(shape.to_string()))?);
            }
        }
        Ok(())
    }

    pub fn of(&self, repository: &Repository) -> &Template {
        &self.built[&repository.shape][usize::from(repository.is_tended)]
    }
}

fn build(shape: Shape, folder: &Path) -> Result<[Template; 2]> {
    let [untended, tended] = ["untended", "tended"].map(|name| folder.join(name));
    let mut author = Author::new(shape.contents());
    let mut past = BufWriter::new(tempfile::tempfile()?);
    author.write_past(&mut past)?;
    let mut past = past.into_inner()?;
    past.rewind()?;
    let mut news = vec![Vec::new(); MOVES];
    for (number, news) in news.iter_mut().enumerate() {
        author.write_news(news, number % FORCE_PUSHED_EVERY == 0)?;
    }

    fs::create_dir_all(&untended)?;
    git::run(&untended, "init --quiet --bare --template= --initial-branch=main")?;
    git::run_with_input(&untended, "-c core.compression=1 fast-import --quiet", past)?;
    add_old_pulls(&untended, shape.contents().old_pulls)?;
    git::run(&untended, "pack-refs --all")?;

    link_files(&untended, &tended)?;
    git::run(&tended, "repack --quiet -a -d --write-bitmap-index -n")?;
    git::run(&tended, "commit-graph write --reachable")?;

    let mut packer = git::command(&tended, "pack-objects --quiet --revs --stdout --delta-base-offset");
    let pack = git::output(packer.stdin(file_with(b"main\n")?))?;
    Ok([Template::new(untended, &news, pack.clone())?, Template::new(tended, &news, pack)?])
}

/// As loose refs, so many would take seconds to make.
fn add_old_pulls(repository: &Path, count: usize) -> Result<()> {
    let commits = git::run(repository, "rev-list main")?;
    let mut lines = String::new();
    for (number, commit) in (0..count).zip(commits.iter().cycle()) {
        writeln!(lines, "{commit} refs/pull/{}/head", 100_000 + number)?;
    }
    Ok(fs::write(repository.join("packed-refs"), lines)?)
}

impl Template {
    fn new(first: PathBuf, news: &[Vec<u8>], pack: Vec<u8>) -> Result<Self> {
        let mut states = vec![State::read(first.clone())?];
        let mut after = first.clone();
        for (number, news) in news.iter().enumerate() {
            let before = std::mem::replace(&mut after, first.with_extension(number.to_string()));
            link_files(&before, &after)?;
            git::run_with_input(&after, "fast-import --quiet --force", file_with(news)?)?;
            states.push(State::read(after.clone())?);
        }
        let seed = tempfile::tempdir_in(&after)?;
        let cpu_before = cpu_of_children()?;
        let mut packer = git::command(&after, "pack-objects --quiet --all --delta-base-offset");
        git::output(packer.arg(seed.path().join("seed")))?;
        let seed_cpu = cpu_of_children()? - cpu_before;
        Ok(Self { states, pack, seed_cpu })
    }
}

impl State {
    fn read(path: PathBuf) -> Result<Self> {
        let refs = git::run(&path, "show-ref")?;
        let refs = refs.iter().filter_map(|line| line.split_once(' '));
        Ok(Self {
            refs: refs.map(|(object, name)| (name.into(), object.into())).collect(),
            commits: git::run(&path, "rev-list main")?,
            blobs: git::run(&path, "ls-tree -r --object-only main")?,
            path,
        })
    }
}

/// Gives the folder `to` every file of `from`, as a hard link. Git replaces files and never edits them, so the two can
/// then go their own ways.
pub fn link_files(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        link(&entry.path(), &to.join(entry.file_name()))?;
    }
    Ok(())
}

pub fn link(from: &Path, to: &Path) -> io::Result<()> {
    let source = from.metadata()?;
    if source.is_dir() {
        return link_files(from, to);
    }
    match to.metadata() {
        Ok(target) if target.ino() == source.ino() => return Ok(()),
        Ok(_) => fs::remove_file(to)?,
        Err(_) => {}
    }
    fs::hard_link(from, to)
}
