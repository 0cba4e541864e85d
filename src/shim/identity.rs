//! Who is asking, and by which way in.

use std::env::var_os;
use std::net::{IpAddr, Ipv6Addr};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use crate::host::process::program_behind_git_client;
use crate::policy::operation::{Kind, Operation, OperationId, Way};
use crate::pool::Setup;
use crate::sys::clock::Moment;
use crate::text::fingerprint;

/// A new operation on `repo`. Unless its `client` is known, that is whoever the environment names.
pub fn operation(
    setup: &Setup,
    kind: Kind,
    service: &'static str,
    way: Way,
    client: Option<&str>,
    repo: PathBuf,
) -> Operation {
    let unique = [Moment::now().0, std::process::id().into()];
    Operation {
        id: OperationId(fingerprint(bytemuck::bytes_of(&unique)) >> 16),
        kind,
        service,
        way,
        client: client.map_or_else(|| named_client(&setup.config.general.client_from), Vec::from),
        uid: nix::unistd::getuid().as_raw(),
        repo: repo.into_os_string().into_vec(),
        form: Vec::new(),
        named_pool: None,
        exempt: false,
    }
}

/// The value of the first of `variables` that is set; empty if none is.
fn named_client(variables: &[String]) -> Vec<u8> {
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
