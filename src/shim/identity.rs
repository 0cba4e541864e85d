//! Who is asking, and by which way in.

use std::env::{var, var_os};
use std::net::{IpAddr, Ipv6Addr};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};

use nix::unistd::getuid;

use crate::host::keys::Keys;
use crate::host::process::{command, program_behind_git_client};
use crate::host::procfs::slurp;
use crate::host::sshd::SshdConfig;
use crate::policy::operation::{Kind, Operation, OperationId, Way};
use crate::setup::Setup;
use crate::sys::clock::Moment;
use crate::text::fingerprint;

/// Set for everything that a push starts.
pub const UNDER_PUSH: &str = "GIT_THROTTLE_PUSH";

pub fn is_under_push() -> bool {
    var_os(UNDER_PUSH).is_some()
}

/// A new operation on `repo`. Unless its `client` is known, that is whoever the environment names.
pub fn operation(
    setup: &Setup,
    kind: Kind,
    service: &str,
    way: Way,
    client: Option<&str>,
    repo: PathBuf,
) -> Operation {
    let unique = [Moment::now().0, std::process::id().into()];
    let [agent, forwarded] =
        ["HTTP_USER_AGENT", "HTTP_X_FORWARDED_FOR"].map(|name| var_os(name).unwrap_or_default().into_vec());
    let (client, is_anonymous) =
        client.map_or_else(|| named_client(&setup.config.general.client_from), |name| (name.into(), false));
    Operation {
        id: OperationId(fingerprint(bytemuck::bytes_of(&unique)) >> 16),
        kind,
        service: service.into(),
        way,
        client,
        is_anonymous,
        uid: getuid().as_raw(),
        address: client_address(&setup.config.general.client_from),
        via: if agent.is_empty() && forwarded.is_empty() {
            0
        } else {
            fingerprint(&[&agent[..], &forwarded].concat()) as u32
        },
        agent,
        is_cgi: var_os("REQUEST_METHOD").is_some(),
        backend_micros: 0,
        repo: repo.into_os_string().into_vec(),
        form: Vec::new(),
        is_predictable: true,
        named_pool: None,
        exempt: false,
        writes: kind.may_write(),
    }
}

/// The client in the first of `variables` that has one, or else nothing; and whether the client is anonymous.
fn named_client(variables: &[String]) -> (Vec<u8>, bool) {
    let named = variables.iter().find_map(|name| Some((name, client_in(name)?)));
    let Some((name, value)) = named else { return (Vec::new(), true) };
    let address = match address_in(name) {
        None => return (value, is_meant_for_an_address(name)),
        Some(IpAddr::V4(address)) => address.to_string(),
        // A single host may use all of an IPv6 /64.
        Some(IpAddr::V6(address)) => {
            format!("{}/64", Ipv6Addr::from_bits(address.to_bits() & !u128::from(u64::MAX)))
        }
    };
    (address.into(), true)
}

/// Most variables hold a name as it is.
fn client_in(variable: &str) -> Option<Vec<u8>> {
    let value = var_os(variable).filter(|value| !value.is_empty())?;
    let is_a_deploy_key = || var_os("GITEA_DEPLOY_KEY_ID").is_some_and(|id| !id.is_empty() && id != "0");
    match variable {
        "SSH_USER_AUTH" => name_of_key(value.as_ref()).map(String::into_bytes),
        // Gitea gives the name of the repository's owner.
        "GITEA_PUSHER_NAME" if is_a_deploy_key() => {
            Some([b"(deploy key ", &var_os("GITEA_KEY_ID").unwrap_or_default().into_vec()[..], b")"].concat())
        }
        _ => Some(value.into_vec()),
    }
}

/// With `ExposeAuthInfo`, sshd writes a line such as `publickey ssh-ed25519 AAAA` to `file` for each proof that it took.
fn name_of_key(file: &Path) -> Option<String> {
    let proofs = slurp(file)?;
    let blob = proofs.lines().find_map(|line| line.strip_prefix("publickey ")?.split(' ').nth(1))?;
    let (account, home) = (var("USER").unwrap_or_default(), var_os("HOME").unwrap_or_default());
    Keys::read(&account, getuid().as_raw(), home.as_ref(), SshdConfig::read().as_ref()).name_of(blob)
}

/// The address in the first variable that has one. Those that name clients are tried first, and then the usual ones.
fn client_address(variables: &[String]) -> Option<IpAddr> {
    variables.iter().map(String::as_str).chain(["REMOTE_ADDR", "SSH_CONNECTION"]).find_map(address_in)
}

/// A user may be able to choose a name that looks like an address, so only a variable that is meant for one counts.
fn is_meant_for_an_address(variable: &str) -> bool {
    ["_ADDR", "_IP", "SSH_CONNECTION", "SSH_CLIENT"].iter().any(|end| variable.ends_with(end))
}

fn address_in(variable: &str) -> Option<IpAddr> {
    if !is_meant_for_an_address(variable) {
        return None;
    }
    let text = var_os(variable)?.into_string().ok()?;
    let bare = text.split(' ').next()?.trim_matches(['[', ']']).split('%').next()?;
    Some(bare.parse::<IpAddr>().ok()?.to_canonical())
}

/// Gitea and gitolite set SSH variables over HTTP too, so the hosting software is asked first.
pub fn way(stateless: bool) -> Way {
    let signs = [
        ("GL_USER", Way::Gitolite),
        ("GITEA_REPO_NAME", Way::Gitea),
        // An anonymous request has only this one.
        ("GITEA_REPO_ID", Way::Gitea),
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
    var_os("GITEA_INTERNAL_PUSH").is_some_and(|value| value == "true")
        || program_behind_git_client().is_some_and(|program| is_forge(&program))
}

pub fn is_started_by_a_forge() -> bool {
    is_forge(&command(parent_id())[0])
}

fn is_forge(program: &str) -> bool {
    ["gitea", "forgejo", "gogs"].iter().any(|name| program.starts_with(name))
}
