//! The pack stage: `upload-pack` calls us as its `packObjectsHook`, in place of `git pack-objects`.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::callback::Handover;
use super::exit::{BUSY, become_or_fail};
use super::identity;
use crate::cache::{Ending, Fetch, Fetcher};
use crate::config::Places;
use crate::git::ceilings::Watch;
use crate::git::pack_request::PackRequest;
use crate::git::pkt_line::{Band, on_band};
use crate::git::{supervisor, trial};
use crate::host::process::upload_pack_above;
use crate::policy::operation::{Kind, Stage, Way};
use crate::pool::{Admission, Setup, Verdict};
use crate::sys::fd::{self, Raw, STDERR, STDOUT};
use crate::sys::panic::surviving;
use crate::sys::process::{Launch, send};

/// `command` is `git pack-objects` and its arguments. Returns only with an exit status.
pub fn run(handover: Handover, command: Vec<OsString>, places: Places) -> u8 {
    let setup = Setup::for_shim(places);
    let connection =
        handover.client_fd.map(fd::inherited).filter(|&fd| fd::keep_across_exec(fd, false).is_ok());
    let mut fetcher = Fetcher { connection, is_quiet: !command.iter().any(|word| word == "--progress") };
    let pack_objects = Launch::of(command.clone());
    let launch = through_hook(handover.operator_hook.clone(), command);
    let Some(setup) = setup.as_ref().filter(|setup| !setup.is_off()) else { return become_or_fail(&launch) };
    // By this name, its waking up is known not to be work.
    let _ = nix::sys::prctl::set_name(c"git-throttle");

    let ending = surviving("the pack stage", || {
        let request = PackRequest::take_from_stdin()?;
        let (client, repo) = (handover.client.as_deref(), std::env::current_dir().unwrap_or_default());
        let mut operation = identity::operation(setup, Kind::Fetch, "upload-pack", Way::Hook, client, repo);
        operation.id = handover.operation.unwrap_or(operation.id);
        operation.form = request.shape.form(&pack_objects.argv);
        let mut admission = Admission::new(setup, operation);
        admission.is_unpredictable = request.shape.is_unpredictable(&pack_objects.argv);
        let is_cached = setup.config.general.cache.enabled && admission.is_enforcing();
        let fetch = Fetch {
            admission: &mut admission,
            fetcher,
            pack_objects: &pack_objects,
            launch: &launch,
            request: &request,
        };
        if let Some(ending) = is_cached.then(|| fetch.serve()).flatten() {
            return Ok(ending);
        }
        let trial = || trial::run(&pack_objects, &request);
        Ok(match admission.enter_with_trial(Stage::BuildPack, &mut fetcher, trial) {
            // An operator's hook must build the pack that is sent, so for that the trial was only a measurement.
            (_, Some(pack)) if handover.operator_hook.is_none() => Ending::Exit(pack.send()),
            (Verdict::Go, _) => build(&launch, &admission),
            (verdict, _) => verdict.into(),
        })
    });
    match ending.unwrap_or_else(|error| Verdict::after_error(setup, &error).into()) {
        Ending::Build => become_or_fail(&launch),
        Ending::Exit(status) => status,
        Ending::Abort(reason) => abort(&reason, handover.from_shim, connection),
    }
}

fn build(launch: &Launch, admission: &Admission) -> Ending {
    let mut watch = Watch::new(admission.ceilings());
    match (supervisor::run(launch, &mut watch), watch.breach) {
        (_, Some(breach)) => Ending::Abort(breach),
        (status, None) => status.map_or(Ending::Build, Ending::Exit),
    }
}

/// Git runs a hook through the shell, with the command as its arguments.
fn through_hook(hook: Option<OsString>, command: Vec<OsString>) -> Launch {
    let Some(hook) = hook else { return Launch::of(command) };
    let mut script = hook.clone();
    script.push(" \"$@\"");
    Launch::of(["/bin/sh".into(), "-c".into(), script, hook].into_iter().chain(command).collect())
}

/// If its hook fails, `upload-pack` tells the client that the repository may be corrupt. So it is
/// ended first, as soon as it has passed our line on.
fn abort(reason: &str, from_shim: bool, connection: Option<BorrowedFd>) -> u8 {
    let parent = from_shim.then(std::os::unix::process::parent_id);
    let upload_pack = upload_pack_above(std::process::id()).or(parent);
    let line = format!("git-throttle: {reason}\n");
    let _ = Raw(STDERR).write_all(line.as_bytes());
    let Some(upload_pack) = upload_pack.filter(|_| !fd::abandoned(STDOUT)) else { return BUSY };
    // It reads stdout only once all of stderr has been sent, and always holds the last byte back.
    let _ = Raw(STDOUT).write_all(b"P");
    wait_until(Duration::from_secs(5), || fd::unread(STDOUT).is_none_or(|bytes| bytes == 0));
    // libgit2 shows only the progress band, and JGit and dulwich only the error band.
    let path = format!("/proc/{upload_pack}/fd/1");
    let reopened =
        || File::options().append(true).custom_flags(libc::O_NONBLOCK).open(path).map(OwnedFd::from);
    if let Ok(connection) = connection.map_or_else(reopened, |fd| fd.try_clone_to_owned()) {
        fd::write_if_room(connection.as_fd(), on_band(Band::Error, &line).as_bytes());
    }
    // Of SIGPIPE, git's own servers make no report.
    for signal in [Signal::SIGPIPE, Signal::SIGKILL] {
        if !fd::abandoned(STDOUT) && send(upload_pack, signal) {
            wait_until(Duration::from_secs(1), || fd::abandoned(STDOUT));
        }
    }
    BUSY
}

fn wait_until(patience: Duration, done: impl Fn() -> bool) {
    let deadline = Instant::now() + patience;
    while !done() && Instant::now() < deadline {
        if fd::wait(vec![fd::for_hang_up(&STDOUT)], Duration::from_millis(2))[0] {
            return;
        }
    }
}
