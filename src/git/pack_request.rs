//! What `upload-pack` asks of `pack-objects` on its standard input: wanted objects, `--not`, and objects that the
//! client has.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::repository;
use crate::history::Sort;
use crate::sys::fd::{Raw, STDIN};
use crate::sys::process::feed_stdin;
use crate::text::fingerprint;

const SHA256_DIGITS: usize = 64;

pub struct PackRequest {
    /// In memory, and also our standard input from now on.
    copy: File,
    pub length: usize,
    pub shape: Shape,
}

/// How many lines of each kind a request has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    pub shallows: usize,
    pub wants: usize,
    pub haves: usize,
    pub is_sha256: bool,
}

impl Shape {
    /// What tells this kind of pack from others, given the `arguments` of `pack-objects`.
    pub fn form(&self, arguments: &[OsString]) -> Vec<u8> {
        let counts = [self.wants.max(1).ilog2() as u8, (self.haves > 0).into(), (self.shallows > 0).into()];
        let words = arguments.iter().filter(|&word| word != "--progress").map(|word| word.as_bytes());
        words.chain([&counts[..]]).collect::<Vec<_>>().join(&0)
    }

    /// Whether another request of the same form may cost a thousand times more or less. A fetch that has something
    /// may lack one commit or all but one, and a filter may ask for one blob or for every tree.
    pub fn is_unpredictable(&self, arguments: &[OsString]) -> bool {
        self.haves > 0 || arguments.iter().any(|word| word.as_bytes().starts_with(b"--filter"))
    }

    fn of(request: &[u8]) -> Self {
        let (mut shape, mut is_negated) = (Self::default(), false);
        for line in request.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
            match line {
                b"--not" => is_negated = true,
                _ if line.starts_with(b"--shallow ") => shape.shallows += 1,
                _ if is_negated => shape.haves += 1,
                _ => (shape.wants, shape.is_sha256) = (shape.wants + 1, line.len() == SHA256_DIGITS),
            }
        }
        shape
    }
}

impl PackRequest {
    /// Reads the request, and puts it back for whichever program we become.
    pub fn take_from_stdin() -> io::Result<Self> {
        let copy = memory_file()?;
        let mut request = Vec::new();
        Raw(STDIN).read_to_end(&mut request)?;
        if let Err(error) = copy.write_all_at(&request, 0) {
            // As under `ulimit -f`.
            return feed_stdin(&request[..]).and(Err(error));
        }
        nix::unistd::dup2_stdin(&copy)?;
        Ok(Self { copy, length: request.len(), shape: Shape::of(&request) })
    }

    /// Leaves the position alone, which forked processes share.
    fn bytes(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        self.copy.read_exact_at(&mut bytes, 0).map(|()| bytes)
    }

    /// The request with each part in order, since transports differ in that.
    pub fn normalised(&self) -> io::Result<Vec<u8>> {
        let bytes = self.bytes()?;
        let mut lines: Vec<&[u8]> = bytes.split(|&byte| byte == b'\n').collect();
        lines.split_mut(|line| line.is_empty() || *line == b"--not").for_each(<[_]>::sort_unstable);
        lines.dedup_by(|a, b| a == b && *a != b"--not");
        Ok(lines.join(&b'\n'))
    }

    /// For a shallow request: the first object that it wants, and whether it is cut off right there.
    pub fn shallow_tip(&self) -> Option<(String, bool)> {
        let bytes = self.bytes().ok().filter(|_| self.shape.shallows > 0)?;
        let lines = || str::from_utf8(&bytes).unwrap_or_default().lines();
        let tip = lines().find(|line| !line.starts_with("--"))?;
        Some((tip.to_owned(), lines().any(|line| line.strip_prefix("--shallow ") == Some(tip))))
    }

    /// What sort of fetch it is, given the `arguments` of `pack-objects`.
    pub fn sort(&self, arguments: &[OsString]) -> Sort {
        let has = |option: &str| arguments.iter().any(|word| word.as_bytes().starts_with(option.as_bytes()));
        // A partial clone wants HEAD, or else one branch and its tags. A lazy fetch wants files.
        let wants_head = || {
            let request = self.bytes().unwrap_or_default();
            repository::head()
                .is_some_and(|head| request.split(|&byte| byte == b'\n').any(|line| line == head.as_bytes()))
        };
        match self.shape {
            Shape { haves: 1.., .. } => Sort::Fetch,
            _ if has("--filter") && !has("--include-tag") && !has("--shallow") && !wants_head() => {
                Sort::LazyFetch
            }
            Shape { shallows: 1.., .. } => Sort::ShallowClone,
            _ => Sort::Clone,
        }
    }

    /// The same for identical requests of one `form` for `repo`.
    pub fn digest(&self, repo: &[u8], form: &[u8]) -> Option<u32> {
        Some(fingerprint(&[repo, form, &self.normalised().ok()?].concat()) as u32)
    }

    /// As the input of a child.
    pub fn as_input(&self) -> io::Result<File> {
        let own = memory_file()?;
        own.write_all_at(&self.bytes()?, 0).map(|()| own)
    }
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("git-throttle-request", MFdFlags::MFD_CLOEXEC)?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_each_part_and_tells_the_hash_by_its_length() {
        let id = "a".repeat(64);
        let request = format!("--shallow {id}\n{id}\n{id}\n--not\n{id}\n\n");
        assert_eq!(Shape::of(request.as_bytes()), Shape { shallows: 1, wants: 2, haves: 1, is_sha256: true });
        assert_eq!(Shape::of(b"aaaa\n--not\n\n"), Shape { wants: 1, ..Shape::default() });
    }
}
