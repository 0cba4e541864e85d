//! The one way to end a git: with a line that its client can read, and without harm to the repository.
//!
//! It has two steps. [`Doomed::hold`] makes sure that the work can no longer succeed, or finds that it must be left to
//! finish. Only then is anybody told that it was ended.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::Signal;

use super::invocation::skip_global_options;
use super::pkt_line::{Band, on_band};
use crate::host::pinned::Pinned;
use crate::host::process::{bytes_read, command, executed_name, is_stopped, variable, waits_for_input};
use crate::policy::operation::Kind;
use crate::sys::fd;

/// How long a process may take to pass a line on, to stop or to end.
const PATIENCE: Duration = Duration::from_secs(2);
/// A pipe has 64 KiB at first, and any account may widen it this far.
const WIDER_PIPES: [i32; 2] = [512 << 10, 1 << 20];
/// Git sets this for a push's children until it has accepted the objects, which is before it touches any ref.
pub const QUARANTINE: &str = "GIT_QUARANTINE_PATH";
/// Git sets this for the `pre-receive` and `post-receive` hooks alone.
const PUSH_OPTIONS: &str = "GIT_PUSH_OPTION_COUNT";

/// Work that is certain to be ended.
pub struct Doomed {
    root: Pinned,
    how: How,
}

enum How {
    Fetch,
    Command,
    /// A push, by making this step fail. `receive-pack` then refuses every ref, and removes what it has received.
    FailingStep(Stopped),
    /// A push that has not been sent its commands or its pack.
    Listening(Stopped),
}

/// A process that goes on again when this is dropped.
struct Stopped(Pinned);

impl Stopped {
    fn new(process: Pinned) -> Option<Self> {
        process.send(Signal::SIGSTOP);
        let stopped = Self(process);
        within_patience(|| is_stopped(stopped.0.pid) || stopped.0.has_ended());
        (is_stopped(stopped.0.pid) && !stopped.0.has_ended()).then_some(stopped)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        self.0.send(Signal::SIGCONT);
    }
}

impl Doomed {
    /// `root` is the service or the command. `None` for a push that has ended, or may have begun to update refs.
    pub fn hold(root: Pinned, kind: Kind) -> Option<Self> {
        let how = match kind {
            Kind::Push => {
                let mut how = None;
                within_patience(|| {
                    how = hold_a_check(&root).or_else(|| hold_while_it_listens(&root));
                    how.is_some() || root.has_ended()
                });
                how?
            }
            Kind::Program | Kind::Gc | Kind::Command | Kind::Walk => How::Command,
            Kind::Listing | Kind::PushListing | Kind::Fetch | Kind::WholeFetch => How::Fetch,
        };
        Some(Self { root, how })
    }

    pub fn end(self, line: &str) {
        let root = &self.root;
        match &self.how {
            How::Fetch => {
                // The pack stage is left to end its own children: a builder stops by itself, unless others want its
                // pack.
                let children = root.descendants(Pinned::is_ours);
                let relayed = children.first().and_then(|child| child.pipe(2));
                let connection = if relayed.is_some() { root.pipe(1) } else { None };
                // Behind a slow client, git waits for room. What gets into a wider pipe is read after git has gone.
                let mut sizes = WIDER_PIPES.into_iter();
                let make_room = || {
                    if let Some((pipe, size)) = connection.as_ref().zip(sizes.next()) {
                        let _ = fcntl(pipe, FcntlArg::F_SETPIPE_SZ(size));
                    }
                };
                tell_with(relayed.or_else(|| root.pipe(2)), line, make_room);
                end_fetch(root, &children, connection.map(OwnedFd::from), line);
            }
            How::Command => {
                let family = root.descendants(|_| false);
                tell(family.first().and_then(|process| process.pipe(2)).or_else(|| root.pipe(2)), line);
                end(root, Signal::SIGTERM, &family);
            }
            How::FailingStep(Stopped(step)) => {
                write_line(step.pipe(2).or_else(|| root.pipe(2)), line);
                end(step, Signal::SIGKILL, &step.descendants(|_| false));
                // `receive-pack` may still be waiting for its client.
                if !within_patience(|| root.has_ended()) {
                    end(root, Signal::SIGTERM, &root.descendants(|_| false));
                }
            }
            How::Listening(Stopped(service)) => {
                write_line(service.pipe(2), line);
                end(service, Signal::SIGKILL, &[]);
            }
        }
    }
}

/// For a pack stage, which `upload_pack` has started. `connection` is a copy of the output of `upload_pack`.
pub fn own_fetch(upload_pack: &Pinned, connection: Option<OwnedFd>, line: &str) {
    tell(fd::STDERR.try_clone_to_owned().ok().map(File::from), line);
    end_fetch(upload_pack, &[], connection.or_else(|| upload_pack.pipe(1).map(OwnedFd::from)), line);
}

/// For a step of a push that is in quarantine. `receive-pack` removes what it has received.
pub fn own_push(receive_pack: &Pinned, line: Option<String>) {
    if let Some(line) = line {
        tell(fd::STDERR.try_clone_to_owned().ok().map(File::from), &line);
    }
    end(receive_pack, Signal::SIGTERM, &[]);
}

/// Ends `child` and all that it has started. The child must not have been waited for yet.
pub fn own_child(child: u32) {
    if let Some(child) = Pinned::find(|| Some(child)) {
        end(&child, Signal::SIGTERM, &child.descendants(|_| false));
    }
}

/// Ends all that this process has started.
pub fn own_descendants() {
    let family = Pinned::find(|| Some(std::process::id())).map(|own| own.descendants(|_| false));
    if let Some([first, rest @ ..]) = family.as_deref() {
        end(first, Signal::SIGTERM, rest);
    }
}

fn within_patience(mut is_done: impl FnMut() -> bool) -> bool {
    let started = Instant::now();
    while !is_done() {
        if started.elapsed() > PATIENCE {
            return false;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    true
}

fn write_line(stderr: Option<File>, line: &str) {
    if let Some(mut pipe) = stderr {
        let _ = pipe.write(format!("{line}\n").as_bytes());
    }
}

fn write_on(band: Band, connection: &OwnedFd, line: &str) {
    fd::write_if_room(connection.as_fd(), on_band(band, &format!("{line}\n")).as_bytes());
}

/// Git relays its children's stderr to the client. It reads again only once it has passed on what it read before.
fn tell(stderr: Option<File>, line: &str) {
    tell_with(stderr, line, || {});
}

fn tell_with(stderr: Option<File>, line: &str, mut after_each_part: impl FnMut()) {
    let Some(mut pipe) = stderr else { return };
    for part in [line, "\n"] {
        let is_taken = |pipe: &File| fd::unread(pipe).is_none_or(|bytes| bytes == 0);
        let written = pipe.write_all(part.as_bytes());
        after_each_part();
        if written.is_err() || !within_patience(|| is_taken(&pipe)) {
            return;
        }
    }
    std::thread::sleep(Duration::from_millis(20));
}

/// Git removes its locks and temporary files on SIGTERM. Whatever is still there after that is killed.
fn end(first: &Pinned, signal: Signal, others: &[Pinned]) {
    end_all_but(first, signal, others, |_| false)
}

/// Those that `may_go_on` are asked like the rest, but not killed.
fn end_all_but(first: &Pinned, signal: Signal, others: &[Pinned], may_go_on: impl Fn(&Pinned) -> bool) {
    first.send(signal);
    for other in others {
        other.send(Signal::SIGTERM);
    }
    let all = || others.iter().chain([first]);
    for process in all() {
        process.send(Signal::SIGCONT);
    }
    if !within_patience(|| all().all(Pinned::has_ended)) {
        for process in all().filter(|process| !may_go_on(process)) {
            process.send(Signal::SIGKILL);
        }
    }
}

/// Ends `upload-pack` before its children, or it would report corruption.
fn end_fetch(upload_pack: &Pinned, children: &[Pinned], connection: Option<OwnedFd>, line: &str) {
    // libgit2 shows only the progress band, and JGit and dulwich only the error band.
    if let Some(connection) = connection {
        for writer in children.iter().chain([upload_pack]) {
            writer.send(Signal::SIGSTOP);
        }
        write_on(Band::Error, &connection, line);
    }
    // Git's own servers do not report a child that dies of SIGPIPE.
    end_all_but(upload_pack, Signal::SIGPIPE, children, Pinned::is_ours);
}

/// Whether the push is refused whole if `child` fails. A client chooses words of a hook's command line, such as a
/// branch's name, so those are never looked at.
fn is_a_check(push: &Pinned, child: &Pinned) -> bool {
    let quarantine = variable(child.pid, QUARANTINE);
    let is_quarantined = quarantine.is_some() && quarantine != variable(push.pid, QUARANTINE);
    // A push that only deletes has no quarantine.
    if executed_name(child.pid).as_deref() == Some("pre-receive") {
        return true;
    }
    if variable(child.pid, PUSH_OPTIONS).is_some() && variable(push.pid, PUSH_OPTIONS).is_none() {
        return is_quarantined;
    }
    // If the check of connectivity fails, git tries again for each ref, and may apply some.
    let words: Vec<OsString> = command(child.pid).into_iter().map(OsString::from).collect();
    let subcommand = words.get(skip_global_options(&words).0);
    is_quarantined && subcommand.is_some_and(|name| name == "index-pack" || name == "unpack-objects")
}

fn hold_a_check(push: &Pinned) -> Option<How> {
    let step = push.children().into_iter().find(|child| is_a_check(push, child))?;
    // Once stopped, the step cannot succeed while the client is being told that it will not.
    Stopped::new(step).map(How::FailingStep)
}

fn hold_while_it_listens(push: &Pinned) -> Option<How> {
    let before = bytes_read(push.pid)?;
    if !push.is_childless() || !waits_for_input(push.pid) {
        return None;
    }
    let stopped = Stopped::new(Pinned::find(|| (!push.has_ended()).then_some(push.pid))?)?;
    (bytes_read(push.pid) == Some(before) && push.is_childless()).then_some(How::Listening(stopped))
}
