//! Who is asking, and by which way in.

use std::env::var_os;
use std::net::{IpAddr, Ipv6Addr};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::parent_id;
use std::path::PathBuf;

use crate::host::process::{command, program_behind_git_client};
use crate::policy::operation::{Kind, Operation, OperationId, Way};
use crate::setup::Setup;
use crate::sys::clock::Moment;
use crate::text::fingerprint;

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
        uid: nix::unistd::getuid().as_raw(),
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

/// The value of the first of `variables` that is set, or else nothing; and whether the client is anonymous.
fn named_client(variables: &[String]) -> (Vec<u8>, bool) {
    let named =
        variables.iter().find_map(|name| Some((name, var_os(name).filter(|value| !value.is_empty())?)));
    let Some((name, value)) = named else { return (Vec::new(), true) };
    let address = match address_in(name) {
        None => return (value.into_vec(), is_meant_for_an_address(name)),
        Some(IpAddr::V4(address)) => address.to_string(),
        // A single host may use all of an IPv6 /64.
        Some(IpAddr::V6(address)) => {
            format!("{}/64", Ipv6Addr::from_bits(address.to_bits() & !u128::from(u64::MAX)))
        }
    };
    (address.into(), true)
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
