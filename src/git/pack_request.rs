//! What `upload-pack` asks of `pack-objects` on its standard input: wanted objects, `--not`, and objects that the
//! client has.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use super::loose;
use super::pack_file::{Hash, Id};
use super::refs;
use crate::history::RecordKind;
use crate::sys::fd::{self, Raw, STDIN};
use crate::sys::process::{Launch, feed_stdin};
use crate::text::fingerprint;

/// The arguments of `pack-objects` whose effect on a pack we know.
const USUAL_ARGUMENTS: [&str; 10] = [
    "git",
    "--shallow-file",
    "",
    "pack-objects",
    "--revs",
    "--thin",
    "--stdout",
    "--shallow",
    "--delta-base-offset",
    "--include-tag",
];

pub struct PackRequest {
    /// A copy of the request in memory, which is also our standard input from now on.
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
    pub hash: Hash,
}

/// All `arguments` but those that only say whether to show progress.
pub fn shaping(arguments: &[OsString]) -> impl Iterator<Item = &OsString> {
    arguments.iter().filter(|&word| word != "--progress" && word != "--quiet")
}

pub fn has(arguments: &[OsString], option: &str) -> bool {
    arguments.iter().any(|word| word == option)
}

pub fn filter(arguments: &[OsString]) -> Option<&str> {
    arguments.iter().find_map(|word| word.to_str()?.strip_prefix("--filter="))
}

impl Shape {
    /// What tells this kind of pack from others, given the `arguments` of `pack-objects`.
    pub fn form(&self, arguments: &[OsString]) -> Vec<u8> {
        let counts = [self.wants.max(1).ilog2() as u8, (self.haves > 0).into(), (self.shallows > 0).into()];
        let words = shaping(arguments).map(|word| word.as_bytes());
        words.chain([&counts[..]]).collect::<Vec<_>>().join(&0)
    }

    /// Whether another request of the same form may cost a thousand times more or less. A fetch that has something
    /// may lack one commit or all but one, and a filter may ask for one blob or for every tree.
    pub fn is_unpredictable(&self, arguments: &[OsString]) -> bool {
        self.haves > 0 || arguments.iter().any(|word| word.as_bytes().starts_with(b"--filter"))
    }

    /// Whether its pack can be joined from an earlier one and a remainder.
    pub fn can_be_seeded(&self, arguments: &[OsString]) -> bool {
        let is_known = |word: &OsString| {
            word.to_str().is_some_and(|word| USUAL_ARGUMENTS.contains(&word) || word.starts_with("--filter="))
        };
        // Two parts of a history add up to the whole only if the filter judges each object by itself.
        let judges_each_object =
            |filter: &str| ["blob:none", "tree:0"].contains(&filter) || filter.starts_with("blob:limit=");
        self.haves == 0
            && self.wants > 0
            && shaping(arguments).all(is_known)
            && has(arguments, "--delta-base-offset")
            && (has(arguments, "--shallow-file")
                || self.shallows == 0 && filter(arguments).is_none_or(judges_each_object))
    }

    fn of(request: &[u8]) -> Self {
        let mut shape = Self::default();
        let mut is_negated = false;
        for line in request.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
            match line {
                b"--not" => is_negated = true,
                _ if line.starts_with(b"--shallow ") => shape.shallows += 1,
                _ if is_negated => shape.haves += 1,
                _ => {
                    shape.wants += 1;
                    shape.hash =
                        if line.len() == 2 * Hash::Sha256.bytes() { Hash::Sha256 } else { Hash::Sha1 };
                }
            }
        }
        shape
    }
}

impl PackRequest {
    /// Reads the request, and puts it back for whichever program we become.
    pub fn take_from_stdin() -> io::Result<Self> {
        let copy = fd::file_with(&[])?;
        let mut request = Vec::new();
        Raw(STDIN).read_to_end(&mut request)?;
        if let Err(error) = copy.write_all_at(&request, 0) {
            // The write can fail, as under `ulimit -f`. The next program must still get the request.
            return feed_stdin(&request[..]).and(Err(error));
        }
        nix::unistd::dup2_stdin(&copy)?;
        Ok(Self { copy, length: request.len(), shape: Shape::of(&request) })
    }

    /// Leaves the file's position alone, because forked processes share it.
    fn bytes(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.length];
        self.copy.read_exact_at(&mut bytes, 0)?;
        Ok(bytes)
    }

    /// The request with the lines of each part sorted, since transports send them in different orders.
    pub fn normalised(&self) -> io::Result<Vec<u8>> {
        let bytes = self.bytes()?;
        let mut lines: Vec<&[u8]> = bytes.split(|&byte| byte == b'\n').collect();
        for part in lines.split_mut(|line| line.is_empty() || *line == b"--not") {
            part.sort_unstable();
        }
        lines.dedup_by(|a, b| a == b && *a != b"--not");
        Ok(lines.join(&b'\n'))
    }

    pub fn wants_and_shallows(&self) -> io::Result<(Vec<String>, Vec<String>)> {
        let (mut wants, mut shallows) = (Vec::new(), Vec::new());
        for line in String::from_utf8_lossy(&self.bytes()?).lines().take_while(|&line| line != "--not") {
            match line.strip_prefix("--shallow ") {
                Some(id) => shallows.push(id.to_owned()),
                None => wants.push(line.to_owned()),
            }
        }
        Ok((wants, shallows))
    }

    /// Whether the history is cut off right at an object that the request wants. Annotated tags may come before it.
    pub fn is_at_depth_1(&self) -> bool {
        self.shape.shallows > 0
            && self.wants_and_shallows().is_ok_and(|(wants, shallows)| {
                let cuts: HashSet<String> = shallows.into_iter().collect();
                wants.iter().any(|want| cuts.contains(want))
            })
    }

    /// What kind of fetch this is, given the `arguments` of `pack-objects`.
    pub fn kind(&self, arguments: &[OsString]) -> RecordKind {
        match self.shape {
            Shape { haves: 1.., .. } => RecordKind::Fetch,
            _ if filter(arguments) == Some("blob:none")
                && !has(arguments, "--include-tag")
                && self.wants_files() =>
            {
                RecordKind::LazyFetch
            }
            Shape { shallows: 1.., .. } => RecordKind::ShallowClone,
            _ => RecordKind::Clone,
        }
    }

    /// Tells a lazy fetch from a partial clone. Lazy fetches are many and tiny, so git is asked only as a last resort.
    fn wants_files(&self) -> bool {
        let Ok((wants, shallows)) = self.wants_and_shallows() else { return false };
        let Some(first) = wants.first().filter(|first| !shallows.contains(first)) else { return false };
        if shallows.is_empty() {
            return refs::head().is_none_or(|head| !wants.contains(&head));
        }
        if let Some(kind) = Id::parse(first).and_then(loose::kind) {
            return matches!(&kind[..], "blob" | "tree");
        }
        let mut git = Launch::of(["git", "cat-file", "-t", first].map(Into::into).into()).child();
        git.output().is_ok_and(|output| matches!(output.stdout.trim_ascii(), b"blob" | b"tree"))
    }

    /// The same for identical requests of one `form` for `repo`.
    pub fn digest(&self, repo: &[u8], form: &[u8]) -> Option<u32> {
        Some(fingerprint(&[repo, form, &self.normalised().ok()?].concat()) as u32)
    }

    /// A copy of the request, to be the input of a child.
    pub fn as_input(&self) -> io::Result<File> {
        fd::file_with(&self.bytes()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_each_part_and_tells_the_hash_by_its_length() {
        let id = "a".repeat(64);
        let request = format!("--shallow {id}\n{id}\n{id}\n--not\n{id}\n\n");
        assert_eq!(
            Shape::of(request.as_bytes()),
            Shape { shallows: 1, wants: 2, haves: 1, hash: Hash::Sha256 }
        );
        assert_eq!(Shape::of(b"aaaa\n--not\n\n"), Shape { wants: 1, ..Shape::default() });
    }
}
