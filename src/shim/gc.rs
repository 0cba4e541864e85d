//! The gc that git starts after a push.
//!
//! Git decides whether to run it, as always. We only lead the push's children through the `git` shim, which
//! starts the gc under a supervisor and lets the pusher go. A gc that finds work to do starts other git commands.
//! Each of those asks the supervisor first, and so waits until the supervisor has a ticket for the whole gc.

use std::env;
use std::io::Read;
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use anyhow::Result;
use nix::sys::signal::Signal;
use nix::sys::socket::{MsgFlags, recv};
use nix::sys::wait::{WaitStatus, wait};

use super::{callback, command, folder, identity, push_meter};
use crate::config::Places;
use crate::git::executable::RealGit;
use crate::history::End;
use crate::host::process::family;
use crate::policy::operation::{Kind, Stage, Way};
use crate::pool::{Admission, NoPeer, Setup, Verdict};
use crate::sys::fd;
use crate::sys::panic::prepare_process;
use crate::sys::process::{Launch, children_peak_memory, family_cpu, fork_session, send};
use crate::sys::signal::keep_children;

/// Set for everything that a push starts.
const UNDER_PUSH: &str = "GIT_THROTTLE_PUSH";
/// Set for everything that a gc starts: the descriptor of a socket to its supervisor.
const SUPERVISOR: &str = "GIT_THROTTLE_GC_FD";
/// Not the pusher, whose next push would then wait for this gc under `per_client.max`.
const CLIENT: &str = "(gc)";

/// Makes the `receive-pack` that `launch` runs start its gc through the shim, with the same config and pools.
pub fn intercept(launch: &mut Launch, git: &RealGit, setup: &Setup) {
    // A wrapper script would have to be run to learn its exec folder, and may set another anyway.
    let Some(real) = Some(git).filter(|git| !git.is_script).and_then(RealGit::exec_path) else { return };
    let Some(shims) = folder::in_use().filter(|shims| shims.join(folder::LIBRARIES[0]).exists()) else {
        return;
    };
    if folder::lead_through(launch, &shims, &real) {
        launch.env.extend(callback::places_for_descendants(setup));
        launch.env.push((UNDER_PUSH, Some("1".into())));
    }
}

/// Runs any git command. `words` are its arguments from the subcommand on.
pub fn run_under_push(mut launch: Launch, words: &[&[u8]], places: Places) -> u8 {
    push_meter::look(words, &places);
    if let Some(socket) = env::var(SUPERVISOR).ok().and_then(|number| number.parse().ok()) {
        // The supervisor answers by closing its end, so one that has died holds nothing up.
        if nix::sys::socket::send(socket, &[1], MsgFlags::MSG_NOSIGNAL).is_ok() {
            let _ = recv(socket, &mut [0], MsgFlags::empty());
        }
        launch.env.push((SUPERVISOR, None));
    } else if matches!(words, [b"gc" | b"maintenance", rest @ ..] if rest.contains(&&b"--auto"[..]))
        && env::var_os(UNDER_PUSH).is_some()
    {
        prepare_process();
        launch.env.push((UNDER_PUSH, None));
        if fork_session((), || _ = supervise(launch.clone(), places.clone())).is_ok() {
            return 0;
        }
    }
    command::run_git(&launch, words.first().copied().unwrap_or_default(), places)
}

fn supervise(mut launch: Launch, places: Places) -> Result<()> {
    fd::let_go(&[fd::STDIN, fd::STDOUT, fd::STDERR]);
    keep_children();
    // A gc that detaches itself stays our descendant.
    let _ = nix::sys::prctl::set_child_subreaper(true);
    let (mut ours, theirs) = UnixStream::pair()?;
    let inherited = fd::duplicate_high(&theirs)?;
    fd::keep_across_exec(&inherited, true)?;
    launch.env.push((SUPERVISOR, Some(inherited.as_raw_fd().to_string().into())));
    launch.independent_child().spawn()?;
    drop((theirs, inherited));

    let has_work = ours.read(&mut [0])? > 0;
    let setup = has_work.then(|| Setup::load(places));
    let mut admission = setup.as_ref().map(|setup| {
        let repo = env::current_dir().unwrap_or_default();
        Admission::new(setup, identity::operation(setup, Kind::Gc, "gc", Way::Run, Some(CLIENT), repo))
    });
    if admission
        .take_if(|admission| !matches!(admission.enter(Stage::Connect, &mut NoPeer), Verdict::Go))
        .is_some()
    {
        // Git removes its locks on SIGTERM, and the next push tries again. A failed step would instead be written to
        // gc.log, which stops every gc for a day.
        family(std::process::id())
            .into_iter()
            .flatten()
            .skip(1)
            .for_each(|pid| _ = send(pid, Signal::SIGTERM));
    }
    ours.shutdown(Shutdown::Write)?;
    let mut end = End::Done;
    while let Ok(status) = wait() {
        end = if matches!(status, WaitStatus::Exited(_, 0)) { end } else { End::Failed };
    }
    if let Some(admission) = admission.as_mut().filter(|admission| admission.entry().is_some()) {
        admission.note_end(end);
        (admission.spent.cpu, admission.spent.memory) = (Some(family_cpu()), children_peak_memory());
        admission.finish();
    }
    Ok(())
}
