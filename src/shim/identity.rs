//! Who is asking, for which repository, and by which way in.

use std::env::var_os;
use std::ffi::OsStr;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use crate::host::accounts::Accounts;
use crate::host::process::program_behind_git_client;
use crate::pool::Way;

/// The value of the first of `variables` that is set; empty if none is.
pub fn client(variables: &[String]) -> Vec<u8> {
    let named =
        variables.iter().find_map(|name| Some((name, var_os(name).filter(|value| !value.is_empty())?)));
    let Some((name, value)) = named else { return Vec::new() };
    let is_address = name.ends_with("_ADDR") || name == "SSH_CONNECTION" || name == "SSH_CLIENT";
    value
        .to_str()
        .filter(|_| is_address)
        .and_then(address)
        .map_or_else(|| value.into_vec(), String::into_bytes)
}

/// An IPv4 address, or the /64 of an IPv6 one: a single host may use all of that.
fn address(text: &str) -> Option<String> {
    let bare = text.split(' ').next()?.trim_matches(['[', ']']).split('%').next()?;
    Some(match bare.parse::<IpAddr>().ok()?.to_canonical() {
        IpAddr::V4(address) => address.to_string(),
        IpAddr::V6(address) => {
            format!("{}/64", Ipv6Addr::from_bits(address.to_bits() & !u128::from(u64::MAX)))
        }
    })
}

/// Gitea and gitolite set SSH variables over HTTP too, so the hosting software is asked first.
pub fn way(stateless: bool) -> Way {
    let signs = [
        ("GL_USER", Way::Gitolite),
        ("GITEA_REPO_NAME", Way::Gitea),
        ("SOFT_SERVE_REPO_NAME", Way::SoftServe),
        ("REQUEST_METHOD", Way::Http),
        ("REMOTE_PORT", Way::Daemon),
        ("SSH_CONNECTION", Way::Ssh),
    ];
    let found = signs.into_iter().find(|(name, _)| var_os(name).is_some());
    found.map_or(if stateless { Way::Http } else { Way::Local }, |(_, way)| way)
}

/// Whether Gitea, or a fork of it, is fetching or pushing for itself. A client's push can cause such work and
/// then wait for it, and yet it is no descendant of that push.
pub fn is_forges_own_work() -> bool {
    let is_forge =
        |program: String| ["gitea", "forgejo", "gogs"].iter().any(|name| program.starts_with(name));
    var_os("GITEA_INTERNAL_PUSH").is_some_and(|value| value == "true")
        || program_behind_git_client().is_some_and(is_forge)
}

/// The one name of the repository that git would open for `spelling`: its git folder, with no symlinks.
pub fn repository(directory: &Path, spelling: &OsStr) -> PathBuf {
    let given: PathBuf = directory.join(expand_home(spelling)).components().collect();
    let found = ["/.git", "", ".git/.git", ".git"].into_iter().find_map(|suffix| {
        let mut candidate = given.clone().into_os_string();
        candidate.push(suffix);
        git_folder(candidate.into())
    });
    found.and_then(|folder| fs::canonicalize(folder).ok()).unwrap_or(given)
}

fn git_folder(candidate: PathBuf) -> Option<PathBuf> {
    let status = fs::metadata(&candidate).ok()?;
    if status.is_dir() {
        return candidate.join("HEAD").symlink_metadata().is_ok().then_some(candidate);
    }
    // A work tree may have a file that points to its git folder.
    let pointer = fs::read((status.is_file() && status.len() < 4096).then_some(&candidate)?).ok()?;
    Some(candidate.parent()?.join(OsStr::from_bytes(pointer.strip_prefix(b"gitdir: ")?.trim_ascii_end())))
}

fn expand_home(spelling: &OsStr) -> PathBuf {
    let expanded = spelling.as_bytes().strip_prefix(b"~").and_then(|path| {
        let (user, rest) = path.split_at(path.iter().position(|&byte| byte == b'/').unwrap_or(path.len()));
        let mut home = match user {
            [] => var_os("HOME")?,
            _ => Accounts::read().home(str::from_utf8(user).ok()?)?.as_os_str().to_owned(),
        };
        home.push(OsStr::from_bytes(rest));
        Some(home)
    });
    expanded.unwrap_or_else(|| spelling.to_owned()).into()
}
