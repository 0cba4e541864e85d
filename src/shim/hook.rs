//! The pack stage: `upload-pack` calls us as its `packObjectsHook`, in place of `git pack-objects`.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::gate::{Gate, Verdict};
use super::guard::{prepare_process, surviving};
use super::packets::{Band, on_band};
use super::real_git::RealGit;
use super::{BUSY, become_or_fail, cached, hook_config, say};
use crate::cache::Wants;
use crate::config::Places;
use crate::host::process::upload_pack_above;
use crate::policy::seat::{INCREMENTAL, RELAYED};
use crate::pool::{Presence, Progress, Request, Setup, Standing, Way};
use crate::sys::fd::{self, Raw, STDERR, STDOUT, Watch};
use crate::sys::process::{Launch, send};

pub struct Options {
    /// Set by the shim, whose setting hides the operator's own hook: we must run that one.
    pub from_shim: bool,
    /// Empty if there is none. A shim of version 0.1 leaves it to us to look that up.
    pub operator_hook: Option<OsString>,
    pub client: Option<String>,
    /// A copy of upload-pack's stdout.
    pub client_fd: Option<i32>,
    /// `git pack-objects` and its arguments.
    pub command: Vec<OsString>,
}

/// The client, as far as it can be reached through `upload-pack`.
pub(super) struct Fetcher {
    pub connection: Option<BorrowedFd<'static>>,
    pub quiet: bool,
}

impl Fetcher {
    /// Shows as a `remote:` line.
    pub fn note(&self, message: impl std::fmt::Display) {
        if !self.quiet {
            say(message);
        }
    }
}

impl Presence for Fetcher {
    fn watches(&self) -> Vec<Watch> {
        [STDOUT].into_iter().chain(self.connection).map(|fd| Watch::new(fd, 0)).collect()
    }

    fn has_left(&mut self, _: &[Watch]) -> bool {
        true
    }

    fn tell(&mut self, progress: &Progress) {
        self.note(progress);
    }
}

/// One pack that has been asked for.
pub(super) struct Job<'a> {
    pub gate: Gate<'a>,
    pub fetcher: Fetcher,
    pub request: Request,
    pub standing: Standing,
    pub launch: Launch,
    pub wants: Wants,
}

/// How a pack stage ends.
pub(super) enum Ending {
    /// Become `git pack-objects`.
    Build,
    Exit(u8),
    /// End the fetch, with this line for the client.
    Abort(String),
}

impl Ending {
    pub fn of(verdict: Verdict) -> Self {
        match verdict {
            Verdict::Go(_) => Self::Build,
            Verdict::Refuse(reason) => Self::Abort(reason),
            Verdict::Left => Self::Abort("the client has gone".into()),
        }
    }
}

/// Returns only with an exit status.
pub fn run(options: Options, places: Places) -> u8 {
    prepare_process();
    let connection =
        options.client_fd.map(fd::inherited).filter(|&fd| fd::keep_across_exec(fd, false).is_ok());
    let fetcher = Fetcher { connection, quiet: !options.command.iter().any(|word| word == "--progress") };
    let setup = surviving("configuration", || Ok(Setup::load(places))).ok();
    let looked_up =
        || hook_config::operator_hook(&RealGit::on_path().filter(|_| options.from_shim)?, &[]).ok()?;
    let operator_hook = options.operator_hook.or_else(looked_up).filter(|hook| !hook.is_empty());
    let launch = through_hook(operator_hook, options.command);
    let Some(setup) = &setup else { return become_or_fail(&launch) };

    let ending = surviving("the pack stage", || {
        let mut gate = Gate::new(setup);
        let pool = setup.config.general.pack_pools()[0];
        let mut request = gate.request(pool, "pack-objects", Way::Hook, options.client.as_deref());
        let wants = Wants::take_from_stdin()?;
        request.repo = std::env::current_dir().unwrap_or_default().into_os_string().into_vec();
        request.pack_stage = true;
        request.flags = RELAYED | if wants.incremental { INCREMENTAL } else { 0 };
        let standing = gate.pools()?.begin_pack_stage()?;
        gate.owes_nice = standing.under.is_none();
        let mut job = Job { gate, fetcher, request, standing, launch: launch.clone(), wants };
        let served = if setup.config.general.cache.enabled { cached::serve(&mut job) } else { None };
        Ok(served.unwrap_or_else(|| job.admit()))
    });
    match ending.unwrap_or_else(|error| Ending::of(Gate::new(setup).on_error(&error))) {
        Ending::Build => become_or_fail(&launch),
        Ending::Exit(status) => status,
        Ending::Abort(reason) => abort(&reason, options.from_shim, connection),
    }
}

impl Job<'_> {
    /// Whether the request holds a ticket that a builder may need, such as the connection's.
    pub fn is_covered(&self) -> bool {
        self.standing.under >= Some(self.request.pool)
    }

    pub fn admit(&mut self) -> Ending {
        Ending::of(pass_pack_pools(&mut self.gate, &self.request, self.standing, &mut self.fetcher))
    }
}

/// Takes each ticket that building a pack needs, and that no ticket further up pays for.
pub(super) fn pass_pack_pools(
    gate: &mut Gate,
    request: &Request,
    standing: Standing,
    presence: &mut dyn Presence,
) -> Verdict {
    let pools = gate.setup.config.general.pack_pools().iter().filter(|&&pool| standing.under < Some(pool));
    let mut verdicts = pools.map(|&pool| gate.pass(&Request { pool, ..request.clone() }, presence));
    verdicts.find(|verdict| !matches!(verdict, Verdict::Go(_))).unwrap_or(Verdict::Go(None))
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
        fd::wait(&mut [Watch::new(STDOUT, 0)], Duration::from_millis(2));
        if fd::abandoned(STDOUT) {
            return;
        }
    }
}
