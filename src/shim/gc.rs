//! The gc that git starts after a push.
//!
//! Git decides whether to run it, as always. We only lead the push's children through the `git` shim, which
//! starts the gc under a supervisor and lets the pusher go. A gc that finds work to do starts other git commands.
//! Each of those asks the supervisor first. If there is no ticket to be had at once, the gc is ended, since it holds locks
//! in the repository, and is started again when there is one.

use std::env;
use std::ffi::OsString;
use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use fs2::FileExt;
use nix::sys::socket::{MsgFlags, recv};
use nix::sys::wait::{WaitStatus, wait};

use super::identity::{UNDER_PUSH, is_under_push};
use super::{command, identity, page, step};
use crate::config::Places;
use crate::git::executable::RealGit;
use crate::git::interrupt;
use crate::history::End;
use crate::host::priority::renice_family;
use crate::policy::operation::{Kind, Stage, Way};
use crate::pool::{Admission, Connection, NoPeer, Verdict};
use crate::setup::Setup;
use crate::sys::fd;
use crate::sys::panic::prepare_process;
use crate::sys::process::{Launch, family_cpu, fork_session, in_own_session};
use crate::sys::signal::keep_children;
use crate::text::fingerprint;

/// Set for everything that a gc starts: the descriptor of a socket to its supervisor.
const SUPERVISOR: &str = "GIT_THROTTLE_GC_FD";
/// A gc's client is not the pusher, whose next push would then wait for this gc under `per_client.max`.
const CLIENT: &str = "(gc)";

/// Makes the `receive-pack` that `launch` runs start its gc through the shim.
pub fn intercept(launch: &mut Launch, git: &RealGit, setup: &Setup) {
    if step::intercept(launch, git, setup) {
        launch.env.push((UNDER_PUSH, Some("1".into())));
    }
}

/// Runs any git command. `words` are its arguments from the subcommand on.
pub fn run_under_push(mut launch: Launch, words: &[&[u8]], places: Places) -> u8 {
    if let Some(status) = step::run(&launch, words, &places) {
        return status;
    }
    if let Some(socket) = env::var(SUPERVISOR).ok().and_then(|number| number.parse().ok()) {
        // The supervisor answers by closing its end, so one that has died holds nothing up.
        if nix::sys::socket::send(socket, &[1], MsgFlags::MSG_NOSIGNAL).is_ok() {
            let _ = recv(socket, &mut [0], MsgFlags::empty());
        }
        launch.env.push((SUPERVISOR, None));
    } else if matches!(words, [b"gc" | b"maintenance", rest @ ..] if rest.contains(&&b"--auto"[..]))
        && is_under_push()
        && may_detach(&launch, words)
    {
        prepare_process();
        launch.env.push((UNDER_PUSH, None));
        if fork_session((), || _ = supervise(&launch, places.clone())).is_ok() {
            return 0;
        }
    }
    command::run_git(&launch, words, places)
}

/// A gc that may not detach is part of the push, and runs under the push's ticket. Since 2.47, git says in the
/// arguments whether it may.
fn may_detach(launch: &Launch, words: &[&[u8]]) -> bool {
    if let Some(choice) = words.iter().rfind(|word| matches!(**word, b"--detach" | b"--no-detach")) {
        return *choice == b"--detach";
    }
    let question = ["git", "config", "--type=bool", "gc.autoDetach"].map(OsString::from).into();
    let answer = Launch { argv: question, ..launch.clone() }.child().output();
    !answer.is_ok_and(|answer| answer.stdout == b"false\n")
}

fn supervise(launch: &Launch, places: Places) -> Result<()> {
    fd::let_go(&[fd::STDIN, fd::STDOUT, fd::STDERR]);
    keep_children();
    // A gc that detaches itself stays our descendant.
    let _ = nix::sys::prctl::set_child_subreaper(true);
    page::become_a_runner();
    let mut socket = start_asking(launch.clone())?;
    let has_work = socket.read(&mut [0])? > 0;
    if !has_work {
        wait_for_all();
        return Ok(());
    }
    let setup = Setup::load(places);
    let operation = identity::operation(&setup, Kind::Gc, "gc", Way::Run, Some(CLIENT), env::current_dir()?);
    let mut admission = Admission::new(&setup, operation);
    match admission.try_enter(Stage::Connect) {
        Verdict::Go => socket.shutdown(Shutdown::Write)?,
        verdict => {
            // The next push tries again. A step that failed instead would be written to gc.log, which stops every gc for a
            // day.
            interrupt::own_descendants();
            wait_for_all();
            if !matches!(verdict, Verdict::Left) || !queue(&mut admission)? {
                return Ok(());
            }
            start(launch)?;
        }
    }
    renice_family(std::process::id(), 0, admission.terms().niceness);
    let end = wait_for_all();
    if admission.entry().is_some() {
        admission.note_end(end);
        admission.finish(Some(family_cpu()));
    }
    Ok(())
}

/// Starts the gc in a session of its own, so that its priority can be lowered.
fn start(launch: &Launch) -> io::Result<()> {
    let mut command = launch.independent_child();
    in_own_session(&mut command);
    command.spawn().map(drop)
}

/// Starts the gc, and returns the socket on which its commands ask whether they may run.
fn start_asking(mut launch: Launch) -> io::Result<UnixStream> {
    let (ours, theirs) = UnixStream::pair()?;
    let inherited = fd::duplicate_high(&theirs)?;
    fd::keep_across_exec(&inherited, true)?;
    launch.env.push((SUPERVISOR, Some(inherited.as_raw_fd().to_string().into())));
    start(&launch)?;
    Ok(ours)
}

/// Waits for a ticket, unless another gc of this repository is waiting already. Returns whether it has one.
fn queue(admission: &mut Admission) -> Result<bool> {
    let connection = Connection::open(admission.setup)?;
    connection.stop_counting_as_writer();
    let name = format!("gc.{:016x}", fingerprint(&admission.operation.repo));
    let place = connection.folder().shared_file(&name)?;
    if FileExt::try_lock_exclusive(&place).is_err() {
        return Ok(false);
    }
    let verdict = admission.enter(Stage::Connect, &mut NoPeer);
    connection.folder().remove_if_same(&name, &place);
    Ok(matches!(verdict, Verdict::Go))
}

fn wait_for_all() -> End {
    let mut end = End::Done;
    while let Ok(status) = wait() {
        if !matches!(status, WaitStatus::Exited(_, 0)) {
            end = End::Failed;
        }
    }
    end
}
