//! Makes up a repository's history, as input for `git fast-import`.

use std::io::{self, Write};

use fastrand::Rng;

use super::shape::{ASSET_BYTES, Contents};

/// Each push leaves a pack, and git's own gc is due at 50.
const PUSHES: usize = 30;
const RELEASES: usize = 4;
const OPEN_PULLS: usize = 4;
const FILES_IN_A_FOLDER: usize = 40;
const WORDS: usize = 600;
const EDIT_BYTES: usize = 120;
const MAIN: &str = "refs/heads/main";

pub struct Author {
    contents: Contents,
    random: Rng,
    words: Vec<Vec<u8>>,
    files: Vec<Vec<u8>>,
    commits: usize,
}

impl Author {
    pub fn new(contents: Contents) -> Self {
        let mut random = Rng::with_seed(1);
        let words = (0..WORDS).map(|_| (0..random.usize(2..10)).map(|_| random.u8(b'a'..=b'z')).collect());
        let mut author = Self { contents, words: words.collect(), random, files: Vec::new(), commits: 0 };
        author.files = (0..contents.files).map(|_| author.text(contents.file_bytes)).collect();
        author
    }

    /// The main branch, with tagged release branches and open pull requests.
    pub fn write_past(&mut self, out: &mut impl Write) -> io::Result<()> {
        let commits = self.contents.commits;
        self.write_first_commit(out)?;
        for number in 1..commits {
            self.write_edits(out, None)?;
            if number % commits.div_ceil(PUSHES) == 0 {
                writeln!(out, "checkpoint")?;
            }
        }
        for release in 1..=RELEASES {
            let base = format!(":{}", commits * release / (RELEASES + 1));
            self.write_side_commit(out, &format!("refs/heads/release-{release}"), &base)?;
            writeln!(out, "tag v{release}\nfrom {base}\ntagger {}", self.signature())?;
            write_data(out, b"Release")?;
        }
        for pull in 1..=OPEN_PULLS {
            self.write_side_commit(out, &format!("refs/pull/{pull}/head"), &format!(":{}", commits - pull))?;
        }
        Ok(())
    }

    /// A commit on the main branch, and perhaps force-pushes to a branch and to a pull request.
    pub fn write_news(&mut self, out: &mut impl Write, has_force_pushes: bool) -> io::Result<()> {
        self.write_edits(out, Some("refs/heads/main^0"))?;
        for name in ["refs/heads/release-1", "refs/pull/1/head"].into_iter().filter(|_| has_force_pushes) {
            self.write_side_commit(out, name, &format!("{name}~1"))?;
        }
        Ok(())
    }

    fn write_first_commit(&mut self, out: &mut impl Write) -> io::Result<()> {
        self.begin_commit(out, MAIN, None)?;
        for (number, text) in self.files.iter().enumerate() {
            write_file(out, &path(number), text)?;
        }
        if self.contents.big_file_bytes > 0 {
            let block = self.text(8 << 10);
            write_file(out, "big", &block.repeat(self.contents.big_file_bytes / block.len()))?;
        }
        for number in 0..self.contents.assets {
            let mut noise = vec![0; ASSET_BYTES];
            self.random.fill(&mut noise);
            write_file(out, &format!("asset-{number}"), &noise)?;
        }
        Ok(())
    }

    fn write_edits(&mut self, out: &mut impl Write, parent: Option<&str>) -> io::Result<()> {
        self.begin_commit(out, MAIN, parent)?;
        for _ in 0..self.contents.edits_in_a_commit {
            let number = self.random.usize(..self.files.len());
            let start = self.random.usize(..self.contents.file_bytes - EDIT_BYTES);
            let edit = self.text(EDIT_BYTES);
            self.files[number][start..start + EDIT_BYTES].copy_from_slice(&edit);
            write_file(out, &path(number), &self.files[number])?;
        }
        Ok(())
    }

    fn write_side_commit(&mut self, out: &mut impl Write, name: &str, parent: &str) -> io::Result<()> {
        self.begin_commit(out, name, Some(parent))?;
        write_file(out, "notes", &self.text(self.contents.file_bytes))
    }

    fn begin_commit(&mut self, out: &mut impl Write, name: &str, parent: Option<&str>) -> io::Result<()> {
        self.commits += 1;
        writeln!(out, "commit {name}\nmark :{}\ncommitter {}", self.commits, self.signature())?;
        write_data(out, &self.text(60))?;
        parent.map_or(Ok(()), |parent| writeln!(out, "from {parent}"))
    }

    fn signature(&self) -> String {
        format!("Sample <sample@example.com> {} +0000", 1_600_000_000 + 600 * self.commits)
    }

    fn text(&mut self, bytes: usize) -> Vec<u8> {
        let mut text = Vec::new();
        while text.len() < bytes {
            text.extend(&self.words[self.random.usize(..WORDS)]);
            text.push(if self.random.usize(..8) == 0 { b'\n' } else { b' ' });
        }
        text.truncate(bytes);
        text
    }
}

pub fn path(file: usize) -> String {
    format!("folder-{}/file-{file}.txt", file / FILES_IN_A_FOLDER)
}

fn write_file(out: &mut impl Write, path: &str, content: &[u8]) -> io::Result<()> {
    writeln!(out, "M 100644 inline {path}")?;
    write_data(out, content)
}

fn write_data(out: &mut impl Write, data: &[u8]) -> io::Result<()> {
    writeln!(out, "data {}", data.len())?;
    out.write_all(data)?;
    writeln!(out)
}
