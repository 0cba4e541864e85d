//! The pack stage: `upload-pack` calls us as its `packObjectsHook`, in place of `git pack-objects`.

use std::ffi::OsString;
use std::io::Write;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::gate::{Gate, Verdict};
use super::guard::{prepare_process, surviving};
use super::hook_config::TrustedConfig;
use super::{BUSY, become_or_fail, cached, say};
use crate::cache::Wants;
use crate::config::Places;
use crate::host::process::upload_pack_above;
use crate::policy::rules::Pool;
use crate::policy::seat::{INCREMENTAL, RELAYED};
use crate::pool::{Presence, Progress, Request, Setup, Standing, Way};
use crate::sys::fd::{self, Raw, STDERR, STDOUT, Watch};
use crate::sys::process::{Launch, send};

pub struct Options {
    /// Set by the shim, whose setting hides the operator's own hook: we must run that one.
    pub from_shim: bool,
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
    pub config: Option<TrustedConfig>,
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
    let wants_config =
        options.from_shim || setup.as_ref().is_some_and(|setup| setup.config.general.cache.enabled);
    let config = wants_config.then(TrustedConfig::read).transpose();
    let operator_hook =
        config.iter().flatten().filter(|_| options.from_shim).find_map(TrustedConfig::operator_hook);
    let launch = through_hook(operator_hook, options.command);
    let Some(setup) = &setup else { return become_or_fail(&launch) };

    let ending = surviving("the pack stage", || {
        let mut gate = Gate::new(setup);
        let pool = if setup.config.general.pack_objects_limiting { Pool::PackObjects } else { Pool::Hosting };
        let mut request = gate.request(pool, "pack-objects", Way::Hook, options.client.as_deref());
        let wants = Wants::take_from_stdin()?;
        request.repo = std::env::current_dir().unwrap_or_default().into_os_string().into_vec();
        request.pack_stage = true;
        request.flags = RELAYED | if wants.incremental { INCREMENTAL } else { 0 };
        let standing = gate.pools()?.begin_pack_stage()?;
        gate.owes_nice = standing.under.is_none();
        let mut job =
            Job { gate, fetcher, request, standing, launch: launch.clone(), wants, config: config? };
        let served = if setup.config.general.cache.enabled { cached::serve(&mut job) } else { None };
        Ok(served.unwrap_or_else(|| job.admit()))
    });
    match ending.unwrap_or_else(|error| Ending::of(Gate::new(setup).on_error(&error))) {
        Ending::Build => become_or_fail(&launch),
        Ending::Exit(status) => status,
        Ending::Abort(reason) => abort(&reason, options.from_shim),
    }
}

impl Job<'_> {
    /// Whether a ticket further up, such as the connection's, already pays for building.
    pub fn is_covered(&self) -> bool {
        self.standing.under >= Some(self.request.pool)
    }

    pub fn admit(&mut self) -> Ending {
        if self.is_covered() {
            Ending::Build
        } else {
            Ending::of(self.gate.pass(&self.request, &mut self.fetcher))
        }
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
fn abort(reason: &str, from_shim: bool) -> u8 {
    let parent = from_shim.then(std::os::unix::process::parent_id);
    let upload_pack = upload_pack_above(std::process::id()).or(parent);
    let _ = Raw(STDERR).write_all(format!("git-throttle: {reason}\n").as_bytes());
    let Some(upload_pack) = upload_pack.filter(|_| !fd::abandoned(STDOUT)) else { return BUSY };
    // It reads stdout only once all of stderr has been sent, and always holds the last byte back.
    let _ = Raw(STDOUT).write_all(b"P");
    wait_until(Duration::from_secs(5), || fd::unread(STDOUT).is_none_or(|bytes| bytes == 0));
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
