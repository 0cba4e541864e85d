//! The body of a stateless request, taken in while the request waits.
//!
//! A web server whose CGI program reads nothing times out, and cannot notice that its client has gone.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;

use crate::sys::fd::{Raw, STDIN};
use crate::sys::process::feed_stdin;

/// Waiting requests never take a disk below this.
const LEAST_FREE_BYTES: u64 = 1 << 30;

pub struct Spool {
    /// The repository, where a push would end up anyway.
    folder: PathBuf,
    file: Option<File>,
    /// What was read but could not be written. Nothing more is read after that.
    unwritten: Vec<u8>,
    is_complete: bool,
}

impl Spool {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, file: None, unwritten: Vec::new(), is_complete: false }
    }

    pub fn wants_more(&self) -> bool {
        !self.is_complete && self.unwritten.is_empty()
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Adds bytes that were read from standard input; none marks its end.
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
        if fs2::available_space(&self.folder)? < LEAST_FREE_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let file = self.file.take().map_or_else(|| tempfile::tempfile_in(&self.folder), Ok)?;
        self.file.insert(file).write(bytes)
    }

    /// Makes standard input start from the first byte again.
    pub fn put_back(self) -> io::Result<()> {
        let rest = self.unwritten.as_slice().chain(Raw(STDIN));
        match self.file {
            None if self.unwritten.is_empty() => Ok(()),
            None => feed_stdin(rest),
            Some(mut file) => {
                file.rewind()?;
                if self.is_complete {
                    Ok(nix::unistd::dup2_stdin(file)?)
                } else {
                    feed_stdin(file.chain(rest))
                }
            }
        }
    }
}
