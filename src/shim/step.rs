//! The heavy steps of a push and of an archive. Git starts them through its exec folder, which is ours, and each gets a
//! runner. The operation's first entry makes way for the step's meanwhile.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::parent_id;

use nix::sys::signal::Signal;

use super::callback::{self, FIRST_ENTRY, Handover};
use super::exit::{BUSY, become_or_fail};
use super::{folder, identity, page};
use crate::config::Places;
use crate::git::executable::{EXEC_PATH, RealGit};
use crate::git::{interrupt, repository};
use crate::history::RecordKind;
use crate::host::pinned::Pinned;
use crate::host::process::{bytes_written_by_children, cpu_times, is_receive_pack, is_upload_archive};
use crate::log::say;
use crate::policy::operation::{Kind, Stage, Way};
use crate::pool::{Admission, Connection, Oversight, Peer, Progress, Verdict, recording};
use crate::runner::{Runner, Stop};
use crate::setup::Setup;
use crate::sys::fd::{self, PollFd, STDIN};
use crate::sys::panic::surviving;
use crate::sys::process::Launch;

/// Half of what a pipe holds.
const MUCH_INPUT: u64 = 32 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Unpack,
    /// A push's check of connectivity.
    Check,
    Archive,
}

/// The client, as far as it can be reached through the service above us.
struct Client {
    /// The service's output, if that is a pipe.
    output: Option<File>,
    is_quiet: bool,
}

impl Peer for Client {
    fn poll_fds(&self) -> Vec<PollFd<'_>> {
        match &self.output {
            Some(output) => vec![fd::for_hang_up(output)],
            None if fd::is_socket(STDIN) => vec![fd::for_hang_up(&STDIN)],
            None => Vec::new(),
        }
    }

    fn tell(&mut self, progress: &Progress) {
        if !self.is_quiet {
            say(progress);
        }
    }
}

/// Makes the service that `launch` runs start its commands through the shim, with the same config and pools. Returns
/// whether it will.
pub fn intercept(launch: &mut Launch, git: &RealGit, setup: &Setup) -> bool {
    // A wrapper script would have to be run to learn its exec folder, and may set another anyway.
    let real = if git.is_script { None } else { git.exec_path() };
    let shims = folder::in_use().filter(|shims| shims.join(folder::LIBRARIES[0]).exists());
    let is_led = shims.zip(real).is_some_and(|(shims, real)| folder::lead_through(launch, &shims, &real));
    if is_led {
        launch.env.extend(callback::places_for_descendants(setup));
    }
    is_led
}

/// Runs a git command if it is such a step, and returns its status. `words` are its arguments from the subcommand on.
pub fn run(launch: &Launch, words: &[&[u8]], places: &Places) -> Option<u8> {
    let first_entry = env::var(FIRST_ENTRY).ok()?.parse().ok()?;
    // It is read once: if the service ends, another process becomes the parent.
    let parent = parent_id();
    // Git sets this until it has accepted a push's objects, which is before it locks any ref.
    let is_quarantined = || env::var_os(interrupt::QUARANTINE).is_some() && is_receive_pack(parent);
    let step = match *words.first()? {
        b"index-pack" | b"unpack-objects" if is_quarantined() => Step::Unpack,
        b"rev-list" if is_quarantined() => Step::Check,
        b"upload-archive--writer" if is_upload_archive(parent) => Step::Archive,
        b"gc" | b"maintenance" if is_receive_pack(parent) => {
            record_push(parent, first_entry, places);
            return None;
        }
        _ => return None,
    };
    let setup = Setup::for_shim(places.clone()).filter(|setup| !setup.is_off())?;
    let service = Pinned::find(|| (parent_id() == parent).then_some(parent))?;
    let handover = Handover::from_environment()?;
    let (kind, name) =
        if step == Step::Archive { (Kind::Program, "upload-archive") } else { (Kind::Push, "receive-pack") };
    let spelling = words.get(1).filter(|_| step == Step::Archive).map_or(&b"."[..], |word| word);
    let repo = repository::find(&env::current_dir().unwrap_or_default(), OsStr::from_bytes(spelling));
    let mut operation = identity::operation(&setup, kind, name, Way::Hook, handover.client.as_deref(), repo);
    operation.id = handover.operation.unwrap_or(operation.id);
    operation.writes = false;
    // Nothing in a push says how large it is. There are only hints, by which it differs from those that are held for memory.
    operation.is_predictable = step == Step::Archive;
    if step == Step::Unpack {
        operation.form = form_of_a_pack(words).into();
    }
    let mut admission = Admission::new(&setup, operation);
    admission.oversight = Oversight::Holds;
    if step == Step::Archive {
        admission.continue_from(Some(first_entry), RecordKind::Archive);
    } else {
        admission.step_into(first_entry);
    }
    page::become_a_runner();
    let _ = nix::sys::prctl::set_pdeathsig(Signal::SIGTERM);
    let is_quiet = step == Step::Unpack && words.iter().all(|word| *word != b"--show-resolving-progress");
    let mut client = Client { output: service.pipe(1), is_quiet };
    let verdict = if admission.is_by_use() { admission.enter(Stage::Step, &mut client) } else { Verdict::Go };
    // What the step starts rides on its ticket, and has no need of the shims.
    let mut launch = launch.clone();
    launch.env.push((EXEC_PATH, None));
    let mut runner = Runner::default();
    let outcome = match verdict {
        Verdict::Go => match runner.run(&launch, &mut admission.on_behalf_of(&mut client)) {
            Ok(outcome) => outcome,
            Err(_) => return Some(become_or_fail(&launch)),
        },
        Verdict::Refuse(reason) => Err(Stop::Refused(reason)),
        Verdict::Left => Err(Stop::Abandoned),
    };
    let service_cpu = cpu_times(service.pid).unwrap_or_default();
    if step == Step::Archive {
        admission.record.bytes = bytes_written_by_children();
        page::record(&mut admission, &runner, &outcome, service_cpu[1]);
    } else {
        admission.note_run(&runner, outcome.as_ref().err());
        admission.step_out(service_cpu);
    }
    Some(outcome.unwrap_or_else(|stop| fail(step, stop, &service)))
}

/// About how many objects the pack on our input has, and whether much of it has arrived. `receive-pack` has read its header,
/// and passes that on as `--pack_header=VERSION,OBJECTS`.
fn form_of_a_pack(words: &[&[u8]]) -> [u8; 2] {
    let header = words.iter().find_map(|word| word.strip_prefix(b"--pack_header="));
    [header.map_or(0, |header| header.len() as u8), u8::from(fd::unread(STDIN) >= Some(MUCH_INPUT))]
}

fn fail(step: Step, stop: Stop, service: &Pinned) -> u8 {
    let line = match stop {
        Stop::Refused(line) | Stop::Ceiling(line) => Some(line),
        Stop::Abandoned => None,
    };
    // If the check fails, git tries again for each ref, and may apply some.
    if step == Step::Check {
        interrupt::own_push(service, line.map(|line| format!("git-throttle: {line}")));
    } else if let Some(line) = line {
        say(line);
    }
    BUSY
}

/// `receive-pack` ends by starting a gc. By then the kernel has added the CPU time of its other children to its own.
fn record_push(service: u32, entry: u64, places: &Places) {
    if let Some(cpu) = cpu_times(service)
        && let Some(setup) = Setup::for_shim(places.clone())
    {
        let _ = surviving("the record of a push", || {
            recording::record_push(&mut Connection::open(&setup)?, entry, cpu)
        });
    }
}
