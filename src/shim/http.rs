//! `git-http-backend`. The services that it starts have shims of their own; this is for what it does itself.

use std::env;
use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use super::gate::{Gate, Verdict};
use super::guard::{prepare_process, surviving};
use super::{BUSY, become_or_fail, identity};
use crate::config::Places;
use crate::policy::rules::Pool;
use crate::pool::{Presence, Progress, Setup, Way};
use crate::sys::fd::{Raw, STDOUT, Watch};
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
    prepare_process();
    let Ok(setup) = surviving("configuration", || Ok(Setup::load(places))) else {
        return become_or_fail(launch);
    };
    let mut gate = Gate::new(&setup);
    let pool = if path.ends_with(b".pack") { Pool::Hosting } else { Pool::Refs };
    let mut request = gate.request(pool, "dumb-http", Way::Http, None);
    let mut folders = Path::new(OsStr::from_bytes(path)).ancestors().skip(1).take(3);
    let repo = folders.find(|folder| !folder.ends_with("objects") && folder.join("HEAD").exists());
    request.repo = repo
        .map(|repo| identity::repository(Path::new(""), repo.as_os_str()))
        .unwrap_or_default()
        .into_os_string()
        .into_vec();
    match gate.pass(&request, &mut WebClient) {
        Verdict::Go(_) => return become_or_fail(launch),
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

impl Presence for WebClient {
    fn watches(&self) -> Vec<Watch> {
        vec![Watch::new(STDOUT, 0)]
    }

    fn has_left(&mut self, _: &[Watch]) -> bool {
        true
    }

    fn tell(&mut self, _: &Progress) {}
}
