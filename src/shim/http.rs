//! `git-http-backend`. It sends its status before it starts a service. So a request that should be refused with a status
//! of its own takes its ticket here, and any other takes it in the service's shim.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::cgi::{self, parameter, variable};
use super::exit::become_or_fail;
use super::{identity, rehearsal};
use crate::config::Places;
use crate::git::invocation::Service;
use crate::git::repository;
use crate::policy::operation::{Kind, Operation, Way};
use crate::setup::Setup;
use crate::sys::process::Launch;

/// These clients show nothing of a reply with a failing status, but do show a line in git's protocol. The last is how older
/// versions of go-git call themselves.
const AGENTS_DEAF_TO_HTTP: [&str; 4] = ["libgit2", "dulwich", "go-git/", "git/1.0"];

/// `launch` starts its services through the shims, and `bare` does not.
pub fn serve(mut launch: Launch, bare: &Launch, places: Places) -> u8 {
    let path = match variable("GIT_PROJECT_ROOT") {
        root if root.is_empty() => variable("PATH_TRANSLATED"),
        root => [root, variable("PATH_INFO")].concat(),
    };
    if path.ends_with(b"/git-receive-pack") {
        // Given a length, git-http-backend spins for ever on a body that is cut short. Without a length it leaves the
        // body to receive-pack, which knows where a push ends.
        launch.env.push(("CONTENT_LENGTH", None));
    }
    let named_service = if path.ends_with(b"/info/refs") { parameter("service") } else { None };
    let agent = String::from_utf8_lossy(&variable("HTTP_USER_AGENT")).to_lowercase();
    let is_deaf = AGENTS_DEAF_TO_HTTP.iter().any(|name| agent.contains(name));
    // No client shows the body of a POST that has failed.
    if variable("REQUEST_METHOD") == b"POST" || named_service.is_some() && is_deaf {
        return become_or_fail(&launch);
    }
    let repo = repository_at(&path);
    let (kind, service) = match named_service.map(|name| Service::named(name.strip_prefix(b"git-")?)) {
        None if path.ends_with(b".pack") => (Kind::WholeFetch, "dumb-http"),
        None => (Kind::Listing, "dumb-http"),
        Some(Some(Service::ReceivePack)) if repo.is_some() => {
            (Kind::PushListing, Service::ReceivePack.name())
        }
        Some(Some(Service::UploadPack)) if repo.is_some() => (Kind::Listing, Service::UploadPack.name()),
        Some(_) => return become_or_fail(&launch),
    };
    let Some(setup) = Setup::for_shim(places) else { return become_or_fail(bare) };
    rehearsal::try_the_cache(&setup);
    let way = if service == "dumb-http" { Way::Http } else { identity::way(true) };
    let repo = repo.unwrap_or_default();
    // A dumb client that wants the largest pack has next to nothing yet.
    let size = || Some(Path::new(OsStr::from_bytes(&path)).metadata().ok()?.len());
    let is_a_clone =
        kind == Kind::WholeFetch && size().is_some() && size() == repository::pack_sizes(&repo).max();
    let operation = identity::operation(&setup, kind, service, way, None, repo);
    // Protocol 2 lists no refs in its first reply.
    let speaks_protocol_2 = variable("HTTP_GIT_PROTOCOL").ends_with(b"version=2");
    let form = [service.as_bytes(), &[speaks_protocol_2.into()]].concat();
    if service == "dumb-http" {
        cgi::under_runner(bare, &setup, Operation { form, ..operation }, is_a_clone)
    } else {
        cgi::under_ticket(bare, &setup, Operation { form, ..operation })
    }
}

/// The repository that `file` is in. The path may leave out the repository's `.git`.
fn repository_at(file: &[u8]) -> Option<PathBuf> {
    let folders = Path::new(OsStr::from_bytes(file)).ancestors().skip(1).take(3);
    folders
        .map(|folder| repository::find(Path::new(""), folder.as_os_str()))
        .find(|repo| repo.join("HEAD").exists())
}
