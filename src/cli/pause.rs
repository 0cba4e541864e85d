//! `pause` and `resume`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use signal_hook::iterator::Signals;

use super::common::{FAILED, length, open_or_make_pool, warn, warn_unless_enforcing};
use crate::control::pausing::{self, OwnPause};
use crate::host::servers::{self, Software};
use crate::policy::operation::Way;
use crate::setup::Setup;
use crate::shim::exit::cannot_run;
use crate::sys::process::{Launch, send, shell_status};
use crate::sys::signal::{is_ignored, keep_children};
use crate::text;

const LOOK_EVERY: Duration = Duration::from_millis(50);
const SAY_EVERY: Duration = Duration::from_secs(5);
/// The default `timeout` of the clients that queue meanwhile.
const USUAL_TIMEOUT: Duration = Duration::from_secs(300);
/// Readers that have done nothing for this long are not waited for.
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// These signals go on to the command, since the pause must outlast whatever the command does about them. A signal that
/// was ignored, as under `nohup`, stays ignored.
const PASSED_ON: [libc::c_int; 4] = [libc::SIGTERM, libc::SIGHUP, libc::SIGINT, libc::SIGQUIT];
const MOST_NAMED: usize = 5;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("waits").multiple(true))]
pub struct Arguments {
    /// Return only when running work has finished
    #[arg(long, group = "waits")]
    wait: bool,
    /// Hold clones and fetches too while COMMAND runs; a pause with no command always does
    #[arg(long)]
    all: bool,
    /// End the pause after this long, such as 90s or 10m
    #[arg(long = "for", value_name = "DURATION", value_parser = length)]
    length: Option<Duration>,
    /// Give up the wait, and this pause, after this long [default: that of --for, or else 5m]
    #[arg(long, value_name = "DURATION", value_parser = length, requires = "waits")]
    timeout: Option<Duration>,
    /// Hold only what may write, run this once the writes have ended, and end the pause with it
    #[arg(last = true, group = "waits", value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub fn pause(arguments: &Arguments, setup: &Setup, out: &mut impl Write) -> Result<u8> {
    let has_command = !arguments.command.is_empty();
    if has_command || arguments.wait {
        pausing::ensure_enforced(setup)?;
    }
    warn_unless_enforcing(setup, "a pause");
    let holds_only_writes = has_command && !arguments.all;
    let (mut pause, is_kept) =
        OwnPause::begin(open_or_make_pool(setup)?, arguments.length, has_command, holds_only_writes)?;
    if let Err(error) = is_kept {
        warn(format_args!("this pause ends if {} is removed: {error:#}", setup.state_dir.display()));
    }
    // A command's standard output is its own: it may be the backup.
    let out: &mut dyn Write = if has_command { &mut io::stderr() } else { out };
    say(out, &pause.describe());
    if !has_command && !arguments.wait {
        return Ok(0);
    }
    let mut wait = Wait {
        out,
        timeout: arguments.timeout.or(arguments.length).unwrap_or(USUAL_TIMEOUT),
        started: Instant::now(),
        said: None,
    };
    let outcome = wait.until_drained(&mut pause, !has_command).context("writes are not held");
    if outcome.is_ok() && !has_command {
        return Ok(0);
    }
    let status = outcome.and_then(|()| run(&arguments.command, &mut pause));
    let ended = pause.end();
    let status = status?;
    ended.map(|()| status)
}

/// Ignores errors: a closed output must not end the pause, nor keep the command from running.
fn say(out: &mut dyn Write, line: &str) {
    let _ = writeln!(out, "{}", text::printable(line.as_bytes())).and_then(|()| out.flush());
}

struct Wait<'a> {
    out: &'a mut dyn Write,
    timeout: Duration,
    started: Instant,
    said: Option<Instant>,
}

impl Wait<'_> {
    fn until_drained(&mut self, pause: &mut OwnPause, with_readers: bool) -> Result<()> {
        pause.ensure_it_holds()?;
        if let Some((account, _)) = pause.setup().other_pools().first()
            && !pause.has_seen_git()
        {
            bail!("git has not used this account's pool; run this as {account}");
        }
        while let Some(writers) = pause.seal()? {
            self.sleep_for(&writers)?;
            pause.ensure_it_holds()?;
        }
        if with_readers {
            self.until_readers_rest(pause)?;
        }
        pause.ensure_it_holds()?;
        say(self.out, "the writes that pass through this pool have ended, and new ones are held");
        for writer in out_of_reach(pause) {
            say(self.out, &format!("not held: {writer}"));
        }
        Ok(())
    }

    /// Whoever drains a server wants its clones to finish, but a reader is never a reason to fail.
    fn until_readers_rest(&mut self, pause: &mut OwnPause) -> Result<()> {
        let mut readers = pause.readers()?;
        let mut moved = Instant::now();
        while !readers.descriptions.is_empty() && moved.elapsed() < IDLE_AFTER {
            if self.sleep_for(&readers.descriptions).is_err() {
                break;
            }
            pause.ensure_it_holds()?;
            let activity = readers.activity;
            readers = pause.readers()?;
            if readers.activity != activity {
                moved = Instant::now();
            }
        }
        if !readers.descriptions.is_empty() {
            say(self.out, &format!("still connected, and only reading: {}", list(&readers.descriptions)));
        }
        Ok(())
    }

    fn sleep_for(&mut self, work: &[String]) -> Result<()> {
        if self.started.elapsed() >= self.timeout {
            bail!("gave up after {} of waiting for {}", text::duration(self.timeout), list(work));
        }
        if self.said.is_none_or(|said| said.elapsed() >= SAY_EVERY) {
            say(self.out, &format!("waiting for {}", list(work)));
            self.said = Some(Instant::now());
        }
        std::thread::sleep(LOOK_EVERY);
        Ok(())
    }
}

fn list(work: &[String]) -> String {
    match work.len() {
        0 => "a process that this account cannot see".into(),
        1..=MOST_NAMED => work.join("; "),
        count => format!("{}; and {} more", work[..MOST_NAMED].join("; "), count - MOST_NAMED),
    }
}

/// What may change repositories here without asking us.
fn out_of_reach(pause: &OwnPause) -> Vec<String> {
    let mut writers = vec![
        "a program that runs the real git by its path, or writes files itself, as a cron job, a hook's daemon or an LFS \
         server may"
            .into(),
    ];
    let servers = servers::find();
    for server in servers.iter().filter(|server| !server.leads_to_us) {
        let name = server.software.name();
        writers.push(format!("{name}, which may serve git past git-throttle: see {}", server.file.display()));
    }
    for (account, _) in pause.setup().other_pools() {
        writers.push(format!("the work of {account}, which has a pool of its own"));
    }
    if pause.setup().is_private_by_default() && !pause.has_seen_git() {
        writers.push(
            "perhaps any git, since no request has come through this pool; does this account serve git?"
                .into(),
        );
    }
    let has_gitea = servers.iter().any(|server| server.software == Software::Gitea);
    if has_gitea || pause.has_seen(Way::Gitea) || pause.has_seen(Way::SoftServe) {
        writers.push("a forge changes its database, stores LFS uploads, and renames or deletes repositories, without git".into());
    }
    writers
}

/// Returns the command's status, unless it succeeded although the pause did not hold.
fn run(command: &[OsString], pause: &mut OwnPause) -> Result<u8> {
    keep_children();
    let mut signals = Signals::new(PASSED_ON.into_iter().filter(|&number| !is_ignored(number)))?;
    let launch = Launch::of(command.to_vec());
    let mut child = match launch.child().spawn() {
        Ok(child) => child,
        Err(error) => return Ok(cannot_run(&launch, &error)),
    };
    let mut has_held = true;
    loop {
        let status = look_after(&mut child, &mut signals)?;
        let holds = pause.ensure_it_holds();
        if has_held && let Err(error) = holds {
            warn(format_args!(
                "writes are no longer held, so the command's result cannot be relied on: {error:#}"
            ));
            has_held = false;
        }
        if let Some(status) = status {
            return Ok(if status.success() && !has_held { FAILED } else { shell_status(status) });
        }
        std::thread::sleep(LOOK_EVERY);
    }
}

fn look_after(child: &mut Child, signals: &mut Signals) -> io::Result<Option<ExitStatus>> {
    for signal in signals.pending().filter_map(|number| Signal::try_from(number).ok()) {
        send(child.id(), signal);
    }
    child.try_wait()
}

pub fn resume(setup: &Setup, out: &mut impl Write) -> Result<()> {
    let (ended, owners) = pausing::resume(setup)?;
    let pids: Vec<String> = owners.iter().map(|owner| owner.pid.to_string()).collect();
    ensure!(
        pids.is_empty(),
        "the server stays paused until a `pause -- COMMAND` ends; to end that now: kill {}",
        pids.join(" ")
    );
    let said = if ended > 0 { "resumed" } else { "there was no pause in" };
    Ok(writeln!(out, "{said} {}", setup.state_dir.display())?)
}
