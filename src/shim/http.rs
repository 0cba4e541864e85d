//! `git-http-backend`. The services that it starts have shims of their own; this is for what it does itself.

use std::env;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::exit::{BUSY, become_or_fail};
use super::identity;
use crate::config::Places;
use crate::git::repository;
use crate::policy::operation::{Kind, Stage, Way};
use crate::pool::{Admission, Peer, Setup, Verdict};
use crate::sys::fd::{self, PollFd, Raw, STDOUT};
use crate::sys::process::Launch;

fn variable(name: &str) -> Vec<u8> {
    env::var_os(name).unwrap_or_default().into_vec()
}

pub fn serve(mut launch: Launch, places: Places) -> u8 {
    let path = match variable("GIT_PROJECT_ROOT") {
        root if root.is_empty() => variable("PATH_TRANSLATED"),
        root => [root, variable("PATH_INFO")].concat(),
    };
    if path.ends_with(b"/git-receive-pack") {
        // Given a length, git-http-backend spins for ever on a body that is cut short. Without one it lets
        // receive-pack read the body, which knows where a push ends.
        launch.env.push(("CONTENT_LENGTH", None));
    }
    let names_service =
        variable("QUERY_STRING").split(|&byte| byte == b'&').any(|pair| pair.starts_with(b"service="));
    if variable("REQUEST_METHOD") == b"POST" || names_service && path.ends_with(b"/info/refs") {
        return become_or_fail(&launch);
    }
    send_file(&launch, &path, places)
}

/// The dumb protocol: the backend sends one of the repository's files.
fn send_file(launch: &Launch, path: &[u8], places: Places) -> u8 {
    let Some(setup) = Setup::for_shim(places) else { return become_or_fail(launch) };
    let kind = if path.ends_with(b".pack") { Kind::WholeFetch } else { Kind::Listing };
    let mut folders = Path::new(OsStr::from_bytes(path)).ancestors().skip(1).take(3);
    let repo = folders.find(|folder| folder.join("HEAD").exists());
    let repo = repo.map(|repo| repository::find(Path::new(""), repo.as_os_str())).unwrap_or_default();
    let operation = identity::operation(&setup, kind, "dumb-http", Way::Http, None, repo);
    match Admission::new(&setup, operation).enter(Stage::Connect, &mut WebClient) {
        Verdict::Go => return become_or_fail(launch),
        Verdict::Refuse(reason) => {
            let head =
                "Status: 503 Service Unavailable\r\nContent-Type: text/plain\r\nCache-Control: no-store";
            let _ = Raw(STDOUT).write_all(format!("{head}\r\n\r\ngit-throttle: {reason}\n").as_bytes());
        }
        Verdict::Left => {}
    }
    BUSY
}

/// Nothing can be sent to it before the reply's status.
struct WebClient;

impl Peer for WebClient {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        vec![fd::for_hang_up(&STDOUT)]
    }
}
