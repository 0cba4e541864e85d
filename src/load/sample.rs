//! Seeded repositories.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::{ChildStdin, Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::git::{ALLOW_BARE, git};

const SEED: u64 = 0x6769_745f_7468_726f;
const FOLDERS: u32 = 8;
const FILES_IN_FOLDER: u32 = 400;
const FILE_BYTES: usize = 830;
const TEXT_FILES: u32 = 100;
const EDITED_FILES: usize = 2000;
const WORDS_IN_FILE: usize = 10_000;

/// Makes a bare repository with a long history of small changes to a wide tree, and no bitmaps. Each commit adds about
/// six objects and 2.5 KiB.
pub fn make(program: &Path, folder: &Path, commits: u32) -> Result<()> {
    import(program, folder, "sha1", 0, |out| history(out, commits))
}

/// Makes a bare repository of text in loose objects, as small pushes leave them. Each pack of it must be compressed
/// anew, so that a fetch costs the server several times what it costs the client.
pub fn make_loose(program: &Path, folder: &Path, commits: u32) -> Result<()> {
    import(program, folder, "sha1", i32::MAX, |out| text_history(out, commits))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// Text that compresses to between a third and a quarter, as source code does.
    Usual,
    /// The same, with the other hash.
    Sha256,
    /// Text that compresses only to half.
    Dense,
}

/// Makes `source`, a tree of text that is edited all over and then in `commits` small steps. Also makes `server`, which
/// has bitmaps for the first commit and has then been pushed the second. So its newest files are deltas.
pub fn make_pushed(program: &Path, source: &Path, server: &Path, style: Style, commits: u32) -> Result<()> {
    let hash = if style == Style::Sha256 { "sha256" } else { "sha1" };
    import(program, source, hash, i32::MAX, |out| edited_history(out, style, commits))?;
    import(program, server, hash, 0, |_| Ok(()))?;
    let push = |back: u32| {
        git(
            program,
            source,
            &["push", "--quiet", &server.to_string_lossy(), &format!("main~{back}:refs/heads/main")],
        )
    };
    push(commits + 1)?;
    git(program, server, &["repack", "-q", "-a", "-d", "-b"])?;
    push(commits).map(drop)
}

/// Makes a bare repository like a project's: a tree of text with a history of `commits` small steps, a release tag at every
/// hundredth, and one well-made pack.
pub fn make_project(program: &Path, folder: &Path, commits: u32) -> Result<()> {
    import(program, folder, "sha1", 0, |out| edited_history(out, Style::Usual, commits))?;
    for back in (100..commits).step_by(100) {
        let name = format!("v{}", (commits - back) / 100);
        let commit = format!("main~{back}");
        let tagger = ["-c", "user.name=Sample", "-c", "user.email=sample@example.com"];
        git(program, folder, &[&tagger[..], &["tag", "--no-sign", "-m", &name, &name, &commit]].concat())?;
    }
    git(program, folder, &["repack", "-q", "-a", "-d", "-f", "--no-write-bitmap-index"]).map(drop)
}

fn import(
    program: &Path,
    folder: &Path,
    hash: &str,
    most_loose: i32,
    write: impl FnOnce(BufWriter<ChildStdin>) -> io::Result<()>,
) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    git(program, folder, &["init", "--quiet", "--bare", "--object-format", hash])?;
    git(program, folder, &["symbolic-ref", "HEAD", "refs/heads/main"])?;
    let mut import = Command::new(program)
        .current_dir(folder)
        .args(ALLOW_BARE)
        .args(["-c", &format!("fastimport.unpackLimit={most_loose}"), "fast-import", "--quiet"])
        .stdin(Stdio::piped())
        .spawn()?;
    let written = write(BufWriter::new(import.stdin.take().context("no pipe")?));
    ensure!(import.wait()?.success(), "git fast-import failed");
    Ok(written?)
}

fn begin_commit(out: &mut impl Write, number: u32) -> io::Result<()> {
    let date = 1_500_000_000 + number * 600;
    let message = format!("Change {number}");
    writeln!(out, "commit refs/heads/main\ncommitter Sample <sample@example.com> {date} +0000")?;
    writeln!(out, "data {}\n{message}", message.len())
}

fn vocabulary(random: &mut fastrand::Rng) -> Vec<String> {
    (0..2000).map(|_| (0..6).map(|_| random.lowercase()).collect()).collect()
}

fn edited_history(mut out: impl Write, style: Style, commits: u32) -> io::Result<()> {
    let mut random = fastrand::Rng::with_seed(SEED);
    let words = vocabulary(&mut random);
    let mut texts = vec![String::new(); EDITED_FILES];
    for number in 0..commits + 2 {
        begin_commit(&mut out, number)?;
        let edited: Vec<usize> = if number < 2 {
            (0..EDITED_FILES).collect()
        } else {
            (0..3).map(|_| random.usize(..EDITED_FILES)).collect()
        };
        for file in edited {
            let new_lines = if number == 0 { random.u32(20..400) } else { 2 };
            for _ in 0..new_lines {
                let word = |_| {
                    let rank = match style {
                        Style::Dense => random.usize(..words.len()),
                        _ => (words.len() as f64).powf(random.f64().powi(2)) as usize - 1,
                    };
                    words[rank].as_str()
                };
                texts[file] += &([(); 10].map(word).join(" ") + "\n");
            }
            writeln!(
                out,
                "M 644 inline part-{}/file-{file}.txt\ndata {}\n{}",
                file % 40,
                texts[file].len(),
                texts[file]
            )?;
        }
    }
    out.flush()
}

fn text_history(mut out: impl Write, commits: u32) -> io::Result<()> {
    let mut random = fastrand::Rng::with_seed(SEED);
    let words = vocabulary(&mut random);
    for number in 0..commits {
        begin_commit(&mut out, number)?;
        for file in (0..TEXT_FILES).filter(|&file| number == 0 || file == number % TEXT_FILES) {
            let text = [(); WORDS_IN_FILE].map(|()| words[random.usize(..words.len())].as_str()).join(" ");
            writeln!(out, "M 644 inline file-{file}.txt\ndata {}\n{text}", text.len())?;
        }
    }
    out.flush()
}

fn history(mut out: impl Write, commits: u32) -> io::Result<()> {
    let mut random = fastrand::Rng::with_seed(SEED);
    let mut content = [0; FILE_BYTES];
    for number in 0..commits {
        begin_commit(&mut out, number)?;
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
