//! A seeded repository that is shaped like a real one: a long history of small changes to a wide tree.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::git::git;

const SEED: u64 = 0x6769_745f_7468_726f;
const FOLDERS: u32 = 8;
const FILES_IN_FOLDER: u32 = 400;
const FILE_BYTES: usize = 830;

/// Makes a bare repository with no bitmaps. Each commit adds about six objects and 2.5 KiB.
pub fn make(program: &Path, folder: &Path, commits: u32) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    git(program, folder, &["init", "--quiet", "--bare"])?;
    git(program, folder, &["symbolic-ref", "HEAD", "refs/heads/main"])?;
    let mut import = Command::new(program)
        .current_dir(folder)
        .args(["fast-import", "--quiet"])
        .stdin(Stdio::piped())
        .spawn()?;
    let written = history(BufWriter::new(import.stdin.take().context("no pipe")?), commits);
    ensure!(import.wait()?.success(), "git fast-import failed");
    Ok(written?)
}

fn history(mut out: impl Write, commits: u32) -> io::Result<()> {
    let mut random = fastrand::Rng::with_seed(SEED);
    let mut content = [0; FILE_BYTES];
    for number in 0..commits {
        let (date, message) = (1_500_000_000 + number * 600, format!("Change {number}"));
        writeln!(out, "commit refs/heads/main\ncommitter Sample <sample@example.com> {date} +0000")?;
        writeln!(out, "data {}\n{message}", message.len())?;
        for _ in 0..2 {
            let (folder, file) = (random.u32(..FOLDERS), random.u32(..FILES_IN_FOLDER));
            random.fill(&mut content);
            writeln!(out, "M 644 inline module-{folder}/source-file-{file}.dat\ndata {FILE_BYTES}")?;
            out.write_all(&content)?;
            writeln!(out)?;
        }
    }
    out.flush()
}
