//! Keeps the packs that clients were sent, and finds the replies that differ between the two runs.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result};
use tempfile::{NamedTempFile, TempDir};

use super::draw::Draw;
use super::job::Job;
use super::reply::{Digest, End, Reply};
use super::templates::Templates;
use super::{git, print, repositories};

const TRAILER_BYTES: u64 = 20;

pub struct Packs(TempDir);

/// A pack, and the repository that has the bases of its deltas.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Sent<'a> {
    pack: Digest,
    repository: &'a Path,
    /// Only a client that has objects can complete a thin pack.
    may_be_thin: bool,
}

type Objects = BTreeSet<String>;

impl Packs {
    pub fn new(scratch: &Path) -> Result<Self> {
        Ok(Self(tempfile::tempdir_in(scratch)?))
    }

    pub fn new_file(&self) -> Result<NamedTempFile> {
        Ok(NamedTempFile::new_in(self.0.path())?)
    }

    /// Identical packs are kept once.
    pub fn keep(&self, pack: NamedTempFile, digest: Digest) -> Result<()> {
        match pack.persist_noclobber(self.path(digest)) {
            Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error.into()),
            _ => Ok(()),
        }
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.0.path().join(format!("{}-{:08x}", digest.bytes, digest.crc))
    }

    /// Says how `ours` differ from `plain`, among the requests that both have served. Packs may differ in all but their
    /// objects, and are only indexed if they do.
    pub fn differences(
        &self,
        draw: &Draw,
        templates: &Templates,
        plain: &[Reply],
        ours: &[Reply],
    ) -> Result<Vec<String>> {
        let mut differences = Vec::new();
        let mut pairs = Vec::new();
        for (number, (request, (plain, ours))) in draw.requests.iter().zip(plain.iter().zip(ours)).enumerate()
        {
            if plain.end != End::Served || ours.end != End::Served {
                continue;
            }
            let is_same = plain.content == ours.content;
            if plain.talk != ours.talk || !is_same && !request.job.is_fetch() {
                differences.push(format!("{}: the reply is not plain git's", print::request(draw, number)));
            } else if !is_same {
                let repository = &repositories::state_for(draw, templates, request).path;
                let may_be_thin =
                    matches!(request.job, Job::Incremental | Job::Backlog | Job::CatchUp | Job::Deepen);
                pairs.push((
                    number,
                    [plain, ours].map(|reply| Sent { pack: reply.content, repository, may_be_thin }),
                ));
            }
        }
        let objects = self.objects_of_all(pairs.iter().flat_map(|(_, pair)| *pair).collect())?;
        for (number, [plain, ours]) in pairs {
            let fault = match (&objects[&plain], &objects[&ours]) {
                (Ok(plain), Ok(ours)) if plain == ours => continue,
                (Ok(plain), Ok(ours)) => {
                    let (missing, extra) = (plain.difference(ours).count(), ours.difference(plain).count());
                    format!("of {} objects {missing} are missing, and {extra} others were sent", plain.len())
                }
                (Err(error), _) | (_, Err(error)) => format!("{error:#}"),
            };
            differences.push(format!("{}: {fault}", print::request(draw, number)));
        }
        Ok(differences)
    }

    fn objects_of_all<'a>(&self, packs: BTreeSet<Sent<'a>>) -> Result<BTreeMap<Sent<'a>, Result<Objects>>> {
        let cpus = thread::available_parallelism()?.get();
        let share = |first: usize| -> Vec<_> {
            packs.iter().skip(first).step_by(cpus).map(|&sent| (sent, self.objects(sent))).collect()
        };
        Ok(thread::scope(|scope| {
            let threads: Vec<_> = (0..cpus).map(|first| scope.spawn(move || share(first))).collect();
            threads.into_iter().flat_map(|thread| thread.join().expect("a check panicked")).collect()
        }))
    }

    fn objects(&self, sent: Sent) -> Result<Objects> {
        let folder = tempfile::tempdir_in(self.0.path())?;
        let mut indexer = git::command(sent.repository, "index-pack --stdin --threads=1 --no-rev-index");
        indexer.args(sent.may_be_thin.then_some("--fix-thin")).arg(folder.path().join("sent.pack"));
        git::output(indexer.stdin(File::open(self.path(sent.pack))?))?;
        let index =
            git::run_with_input(sent.repository, "show-index", File::open(folder.path().join("sent.idx"))?)?;
        let mut objects = Objects::new();
        for line in index {
            let mut fields = line.split(' ');
            let (offset, object) = fields.next().zip(fields.next()).context("an index has a short line")?;
            // The bases that complete a thin pack come after all that was sent.
            if offset.parse::<u64>()? < sent.pack.bytes - TRAILER_BYTES {
                objects.insert(object.into());
            }
        }
        Ok(objects)
    }
}
