//! The commands that an SSH client may send. Nothing here involves a shell.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::invocation::Service;

/// Far above any real command: a path has at most 4096 bytes, and quoting at most quadruples it.
const MAX_BYTES: usize = 32 * 1024;
pub const LFS_PROGRAMS: [&str; 2] = ["git-lfs-authenticate", "git-lfs-transfer"];

#[derive(Debug, PartialEq, Eq)]
pub enum SshCommand {
    Git(Service, OsString),
    /// One of [`LFS_PROGRAMS`], and its arguments.
    Lfs(&'static str, Vec<OsString>),
}

/// Accepts for the three services exactly what `git-shell` does. The error is fit for the client.
pub fn parse(command: &[u8]) -> Result<SshCommand, &'static str> {
    if command.len() > MAX_BYTES {
        return Err("the command is longer than 32 KiB");
    }
    let unknown = "only git fetch, push and archive are served here";
    let bad_argument = "expected one quoted repository path that does not start with a dash";
    // Git's idea of white space has no form feed or vertical tab.
    let [b'g', b'i', b't', b'-' | b' ' | b'\t' | b'\n' | b'\r', rest @ ..] = command else {
        return Err(unknown);
    };
    let space = rest.iter().position(|&byte| byte == b' ').unwrap_or(rest.len());
    let (name, argument) = (&rest[..space], rest.get(space + 1..).unwrap_or_default());
    if let Some(service) = Service::named(name) {
        return Ok(SshCommand::Git(service, path(dequote(argument)).ok_or(bad_argument)?));
    }
    let program = LFS_PROGRAMS
        .into_iter()
        .find(|program| program.as_bytes() == &command[..4 + space])
        .ok_or(unknown)?;
    Ok(SshCommand::Lfs(
        program,
        lfs_arguments(argument).ok_or("expected a repository path, then upload or download")?,
    ))
}

fn path(bytes: Option<Vec<u8>>) -> Option<OsString> {
    bytes.filter(|path| !path.starts_with(b"-") && !path.contains(&0)).map(OsString::from_vec)
}

/// One word in single quotes, in which `'` and `!` are written `'\''` and `'\!'`.
fn dequote(word: &[u8]) -> Option<Vec<u8>> {
    let mut rest = word.strip_prefix(b"'")?;
    let mut plain = Vec::new();
    loop {
        rest = match rest {
            [b'\''] => return Some(plain),
            [b'\'', b'\\', byte @ (b'\'' | b'!'), b'\'', more @ ..]
            | [byte @ ..=b'&', more @ ..]
            | [byte @ b'('..=255, more @ ..] => {
                plain.push(*byte);
                more
            }
            _ => return None,
        };
    }
}

/// `PATH OPERATION`. git-lfs does not quote the path, though other clients do.
fn lfs_arguments(text: &[u8]) -> Option<Vec<OsString>> {
    let (repository, operation) = ["upload", "download"].into_iter().find_map(|operation| {
        Some((text.strip_suffix(operation.as_bytes())?.strip_suffix(b" ")?, operation))
    })?;
    let repository =
        if repository.starts_with(b"'") { dequote(repository) } else { Some(repository.to_vec()) };
    Some(vec![path(repository).filter(|path| !path.is_empty())?, operation.into()])
}
