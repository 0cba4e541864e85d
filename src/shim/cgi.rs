//! A ticket for a whole CGI request, and a refusal in HTTP. `cgi` runs a program such as cgit or gitweb under one.

use std::cell::Cell;
use std::env;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::Signal;

use super::exit::{BUSY, become_or_fail};
use super::{identity, page};
use crate::config::Places;
use crate::history::RecordKind;
use crate::log::say;
use crate::policy::operation::{CGI_SERVICE, Kind, Operation, Stage, Way};
use crate::policy::table::RefuseReason;
use crate::pool::{Admission, Meter, Oversight, Peer, Refusal, Verdict};
use crate::setup::Setup;
use crate::sys::fd::{self, PollFd, Raw, STDOUT};
use crate::sys::panic::surviving;
use crate::sys::process::{Launch, shell_status};
use crate::sys::signal::keep_children;

/// The `Retry-After` for a block with no end, and for a fault of ours.
const RETRY_A_BLOCK: Duration = Duration::from_secs(3600);
const RETRY_A_FAULT: Duration = Duration::from_secs(60);

pub(super) fn variable(name: &str) -> Vec<u8> {
    env::var_os(name).unwrap_or_default().into_vec()
}

/// The value of `name` in the query. Gitweb separates its pairs with semicolons.
pub(super) fn parameter(name: &str) -> Option<Vec<u8>> {
    let query = variable("QUERY_STRING");
    let mut pairs = query.split(|byte| b"&;".contains(byte));
    let value = pairs.find_map(|pair| pair.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
    Some(percent_encoding::percent_decode(value).collect())
}

/// Returns only with an exit status.
pub fn run(command: Vec<OsString>, places: Places) -> u8 {
    let launch = Launch::of(command);
    let Some(setup) = Setup::for_shim(places) else { return become_or_fail(&launch) };
    let (repo, page) = repository_and_page();
    let operation = identity::operation(&setup, Kind::Program, CGI_SERVICE, Way::Run, None, repo);
    under_runner(&launch, &setup, Operation { form: page, writes: may_write(), ..operation }, false)
}

/// The program is unknown, so HTTP's own rule decides, but for the reads that git and LFS send as a POST.
fn may_write() -> bool {
    let path = variable("PATH_INFO");
    let is_a_read = ["/git-upload-pack", "/git-upload-archive", "/objects/batch"]
        .iter()
        .any(|end| path.ends_with(end.as_bytes()));
    !is_a_read && !matches!(&variable("REQUEST_METHOD")[..], b"" | b"GET" | b"HEAD" | b"OPTIONS")
}

/// The repository and the page, as cgit and gitweb name them. Only the program knows where the repository is, so here
/// it goes by its name in the URL.
fn repository_and_page() -> (PathBuf, Vec<u8>) {
    let path_info = variable("PATH_INFO");
    // To cgit `p` is the page, and to gitweb it is the project.
    let project = if path_info.len() <= 1 { parameter("p") } else { None };
    let path = parameter("url").or(parameter("r")).or(project).unwrap_or(path_info);
    let parts: Vec<&[u8]> = path.split(|&byte| byte == b'/').filter(|part| !part.is_empty()).collect();
    let length =
        parts.iter().position(|part| part.ends_with(b".git")).map_or(1, |last| last + 1).min(parts.len());
    let repo = if parts.is_empty() {
        PathBuf::new()
    } else {
        PathBuf::from("/").join(OsStr::from_bytes(&parts[..length].join(&b'/')))
    };
    let page = parameter("a").or(parts.get(length).map(|page| page.to_vec())).unwrap_or_default();
    (repo, page)
}

/// For a request for refs, which is not worth a runner.
pub(super) fn under_ticket(launch: &Launch, setup: &Setup, operation: Operation) -> u8 {
    let mut admission = Admission::new(setup, operation);
    admission.meter = Meter::Itself;
    match admission.enter(Stage::Connect, &mut WebClient) {
        Verdict::Go if admission.is_metered => as_the_meter(launch, &mut admission),
        Verdict::Go => become_or_fail(launch),
        verdict => refuse(verdict, &admission),
    }
}

fn as_the_meter(launch: &Launch, admission: &mut Admission) -> u8 {
    keep_children();
    let Ok(mut child) = launch.child_that_gets(Signal::SIGTERM).spawn() else {
        return become_or_fail(launch);
    };
    let status = child.wait().map_or(1, shell_status);
    let _ = surviving("the record of a poll", || {
        admission.finish_as_the_meter(status == 0);
        Ok(())
    });
    status
}

pub(super) fn under_runner(launch: &Launch, setup: &Setup, operation: Operation, is_a_clone: bool) -> u8 {
    let writes = operation.writes;
    let mut admission = Admission::new(setup, operation);
    admission.oversight = if writes { Oversight::Counts } else { Oversight::HoldsUnlessLocked };
    let mut verdict = admission.enter(Stage::Connect, &mut WebClient);
    if is_a_clone && admission.entry().is_some() {
        admission.continue_from(None, RecordKind::Clone);
        verdict = admission.draw(RecordKind::Clone);
        if !matches!(verdict, Verdict::Go) {
            admission.finish(None);
        }
    }
    if !matches!(verdict, Verdict::Go) {
        return refuse(verdict, &admission);
    }
    let sent = Cell::new(0);
    let mut client = Reader { sent: &sent, may_leave: !writes };
    let outcome = if admission.operation.service == CGI_SERVICE {
        page::relay(launch, &mut admission, &mut client, &sent)
    } else {
        page::run(launch, &mut admission, &mut client)
    };
    outcome.unwrap_or_else(|reason| {
        if admission.record.bytes == Some(0) {
            return refuse(Verdict::Refuse(reason), &admission);
        }
        say(format_args!("a reply is cut short: {reason}"));
        BUSY
    })
}

fn refuse(verdict: Verdict, admission: &Admission) -> u8 {
    if let Verdict::Refuse(reason) = verdict {
        let _ = Raw(STDOUT).write_all(reply(&reason, admission.refusal).as_bytes());
    }
    BUSY
}

/// Git shows the body, and JGit the words after the status. Git tries again by itself only after 429.
fn reply(reason: &str, refusal: Option<Refusal>) -> String {
    let (status, retry_after) = match refusal {
        None => (503, RETRY_A_FAULT),
        Some(Refusal { retry_after: Duration::MAX, .. }) => (429, RETRY_A_BLOCK),
        Some(refusal)
            if refusal.paused
                || matches!(refusal.reason, RefuseReason::Timeout | RefuseReason::Cancelled) =>
        {
            (503, refusal.retry_after)
        }
        Some(refusal) => (429, refusal.retry_after),
    };
    let line = format!("git-throttle: {reason}");
    let seconds = retry_after.as_secs_f64().ceil();
    format!(
        "Status: {status} {line}\r\nRetry-After: {seconds}\r\nContent-Type: text/plain\r\nCache-Control: no-store\r\n\r\n{line}\n"
    )
}

/// A web client hears no progress, because nothing can be sent to it before the reply's status.
struct WebClient;

impl Peer for WebClient {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        vec![fd::for_hang_up(&STDOUT)]
    }
}

/// The same client, once its program runs.
struct Reader<'a> {
    /// What it has been sent of a reply whose length it is not told.
    sent: &'a Cell<u64>,
    /// What may write is left to finish without its client.
    may_leave: bool,
}

impl Peer for Reader<'_> {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        if self.may_leave { WebClient.poll_fds() } else { Vec::new() }
    }

    fn can_be_refused(&self) -> bool {
        self.sent.get() == 0
    }
}
