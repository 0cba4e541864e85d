//! The body of a stateless request, taken in while the request waits.
//!
//! A web server whose CGI program reads nothing times out, and cannot notice that its client has gone.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use nix::fcntl::{FallocateFlags, fallocate};

use crate::git::executable::RealGit;
use crate::sys::fd::{Raw, STDIN};
use crate::sys::process::feed_stdin;

/// Waiting requests never take a disk below this.
const LEAST_FREE_BYTES: u64 = 1 << 30;

/// A body may be this much longer than its pack. Git is asked for its limit only once there is this much.
const COMMANDS_BYTES: u64 = 128 << 10;

pub struct Spool<'a> {
    git: &'a RealGit,
    /// The repository, where a push would end up anyway.
    folder: PathBuf,
    file: Option<File>,
    length: u64,
    /// `receive.maxInputSize`, once it has been looked up. Git would read no further, so we stop there too.
    most_bytes: Option<u64>,
    /// What was read but could not be written. Nothing more is read after that.
    unwritten: Vec<u8>,
    is_complete: bool,
}

impl<'a> Spool<'a> {
    pub fn new(git: &'a RealGit, folder: PathBuf) -> Self {
        Self {
            git,
            folder,
            file: None,
            length: 0,
            most_bytes: None,
            unwritten: Vec::new(),
            is_complete: false,
        }
    }

    pub fn wants_more(&self) -> bool {
        !self.is_complete && self.unwritten.is_empty()
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Adds bytes that were read from standard input; an empty slice marks its end.
    pub fn add(&mut self, mut bytes: &[u8]) {
        self.is_complete = bytes.is_empty();
        while !bytes.is_empty()
            && let Ok(written @ 1..) = self.write(bytes)
        {
            bytes = &bytes[written..];
        }
        self.unwritten = bytes.to_vec();
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(pack_bytes) = self.length.checked_sub(COMMANDS_BYTES)
            && pack_bytes > *self.most_bytes.get_or_insert_with(|| max_input_size(self.git, &self.folder))
        {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        if fs2::available_space(&self.folder)? < LEAST_FREE_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let file = self.file.take().map_or_else(|| tempfile::tempfile_in(&self.folder), Ok)?;
        let written = self.file.insert(file).write(bytes)?;
        self.length += written as u64;
        Ok(written)
    }

    /// Makes standard input start from the first byte again.
    pub fn put_back(self) -> io::Result<()> {
        let rest = self.unwritten.as_slice().chain(Raw(STDIN));
        match self.file {
            None if self.unwritten.is_empty() => Ok(()),
            None => feed_stdin(rest),
            Some(file) => feed_stdin(ReadOnce { file, offset: 0 }.chain(rest)),
        }
    }
}

fn max_input_size(git: &RealGit, repo: &Path) -> u64 {
    let question =
        ["git", "--git-dir=.", "config", "--type=int", "receive.maxInputSize"].map(Into::into).into();
    let answer = git.launch(question).child().current_dir(repo).stdin(Stdio::null()).output();
    let bytes = answer.ok().and_then(|answer| String::from_utf8_lossy(&answer.stdout).trim().parse().ok());
    bytes.filter(|&bytes| bytes > 0).unwrap_or(u64::MAX)
}

/// Gives the disk back what has been read, so that a body is not there twice once git has made its own copy.
struct ReadOnce {
    file: File,
    offset: u64,
}

impl Read for ReadOnce {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read_at(buffer, self.offset)?;
        self.offset += length as u64;
        let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(&self.file, hole, 0, self.offset as _);
        Ok(length)
    }
}
