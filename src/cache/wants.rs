//! The request that `upload-pack` writes to `pack-objects`: wanted objects, `--not`, objects at hand.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::sys::fd::STDIN;
use crate::sys::process::feed_stdin;

/// A larger request, of some 400,000 objects, is served without the cache.
const MOST_KEYED: u64 = 16 << 20;

pub struct Wants {
    /// In memory, and also our standard input from now on.
    copy: File,
    /// Whether the client has some of the history already.
    pub incremental: bool,
    pub is_sha256: bool,
}

impl Wants {
    /// Reads the request, and puts it back for whichever program we become.
    pub fn take_from_stdin() -> io::Result<Self> {
        let copy = memory_file()?;
        let mut request = Vec::new();
        File::from(STDIN.try_clone_to_owned()?).read_to_end(&mut request)?;
        if let Err(error) = copy.write_all_at(&request, 0) {
            // As under `ulimit -f`.
            return feed_stdin(&request[..]).and(Err(error));
        }
        nix::unistd::dup2_stdin(&copy)?;
        let lines = request.split(|&byte| byte == b'\n');
        let incremental =
            lines.skip_while(|&line| line != b"--not").nth(1).is_some_and(|line| !line.is_empty());
        let is_sha256 = request.split(|&byte| byte == b'\n' || byte == b' ').any(|word| word.len() == 64);
        Ok(Self { copy, incremental, is_sha256 })
    }

    /// Leaves the position alone: the builder's process shares it with the hook's.
    fn bytes(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.copy.metadata()?.len() as usize];
        self.copy.read_exact_at(&mut bytes, 0).map(|()| bytes)
    }

    /// The request with each part in order, since transports differ in that; `None` if it is too large.
    pub(super) fn normalised(&self) -> io::Result<Option<Vec<u8>>> {
        if self.copy.metadata()?.len() > MOST_KEYED {
            return Ok(None);
        }
        let bytes = self.bytes()?;
        let mut lines: Vec<&[u8]> = bytes.split(|&byte| byte == b'\n').collect();
        lines.split_mut(|line| line.is_empty() || *line == b"--not").for_each(<[_]>::sort_unstable);
        lines.dedup_by(|a, b| a == b && *a != b"--not");
        Ok(Some(lines.join(&b'\n')))
    }

    /// As the input of a child.
    pub(super) fn as_input(&self) -> io::Result<Stdio> {
        let own = memory_file()?;
        own.write_all_at(&self.bytes()?, 0).map(|()| own.into())
    }
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("git-throttle-request", MFdFlags::MFD_CLOEXEC)?.into())
}
