//! Commands that are no service. Those of `run`, `throttle_commands` and `page_commands` take a ticket, as does a forge's
//! upkeep. Any other that may write only waits for a pause.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};

use super::exit::{BUSY, become_or_fail};
use super::{identity, page};
use crate::config::{Config, Places};
use crate::git::command::{is_upkeep, may_write};
use crate::git::invocation::skip_global_options;
use crate::git::repository;
use crate::host::process;
use crate::log::say;
use crate::policy::operation::{Kind, Operation, Stage, Way};
use crate::policy::pool::Pool;
use crate::pool::{Admission, NoPeer, Oversight, Peer, Verdict};
use crate::setup::Setup;
use crate::sys::process::Launch;

/// The client of a forge's walks.
const PAGES: &str = "(pages)";
const UPKEEP: &str = "(upkeep)";

/// Runs any command under a ticket of `pool`. Returns only with an exit status.
pub fn run(command: Vec<OsString>, pool: Pool, places: Places) -> u8 {
    let launch = Launch::of(command);
    let Some(setup) = Setup::for_shim(places) else { return become_or_fail(&launch) };
    let operation = identity::operation(&setup, Kind::Command, "run", Way::Run, None, PathBuf::new());
    // Runs of one program, or of one of git's commands, are taken to be of one size.
    let form = launch.argv.iter().take(2).flat_map(|word| word.as_bytes()).copied().collect();
    under_ticket(&launch, &setup, Operation { named_pool: Some(pool), form, ..operation })
}

/// Runs a git command that is no service, under a ticket if the config lists it. `words` are its arguments from the
/// subcommand on.
pub fn run_git(launch: &Launch, words: &[&[u8]], places: Places) -> u8 {
    let name = words.first().and_then(|name| str::from_utf8(name).ok()).unwrap_or_default();
    let writes = may_write(words);
    // What git starts for itself is part of the command that started it.
    let is_a_new_write = writes && !process::is_git(parent_id());
    let is_a_forges_upkeep = is_upkeep(words) && identity::is_started_by_a_forge();
    if !is_a_new_write && !is_a_forges_upkeep && !Config::mentions(&places.config, &["_commands", name]) {
        return become_or_fail(launch);
    }
    let Some(setup) = &Setup::for_shim(places).filter(|setup| !setup.is_off()) else {
        return become_or_fail(launch);
    };
    let operation = || {
        let operation =
            identity::operation(setup, Kind::Program, name, Way::Run, None, repository_of(&launch.argv));
        Operation { form: name.into(), writes, ..operation }
    };
    if setup.config.general.throttle_commands.iter().any(|listed| listed == name) {
        // A runner's child has no terminal.
        if writes || File::open("/dev/tty").is_ok() {
            under_ticket(launch, setup, operation())
        } else {
            under_runner(
                launch,
                Admission::new(setup, operation()),
                Oversight::HoldsUnlessLocked,
                &mut NoPeer,
            )
        }
    } else if is_a_forges_upkeep {
        let operation =
            identity::operation(setup, Kind::Gc, name, Way::Run, Some(UPKEEP), repository_of(&launch.argv));
        upkeep(launch, setup, Operation { form: name.into(), writes, ..operation })
    } else if !writes && is_a_walk(setup, name) {
        walk(launch, setup, name, words)
    } else if is_a_new_write {
        let exempt = identity::is_under_push() || identity::is_started_by_a_forge();
        after_pauses(launch, setup, Operation { exempt, ..operation() })
    } else {
        become_or_fail(launch)
    }
}

/// Runs the `program` that takes an LFS upload for `repo`. The client has a push open meanwhile, which waits for it.
pub fn run_lfs_upload(
    launch: &Launch,
    program: &str,
    repo: &OsStr,
    client: Option<&str>,
    setup: &Setup,
) -> u8 {
    let repo = repository::find(Path::new(""), repo);
    let service = program.trim_start_matches("git-");
    let operation = identity::operation(setup, Kind::Program, service, Way::ForceCommand, client, repo);
    after_pauses(launch, setup, Operation { writes: true, exempt: true, ..operation })
}

/// Runs what may write and takes no ticket. It makes no pool, since any account may have the shims on its PATH.
fn after_pauses(launch: &Launch, setup: &Setup, operation: Operation) -> u8 {
    if setup.is_off() || !setup.state_dir.exists() {
        return become_or_fail(launch);
    }
    obey(Admission::new(setup, operation).wait_for_pauses(&mut NoPeer), launch)
}

/// A command that looks at a push in quarantine is part of that push, which is waiting for it.
fn is_a_walk(setup: &Setup, name: &str) -> bool {
    setup.config.general.page_commands.iter().any(|listed| listed == name)
        && std::env::var_os("GIT_QUARANTINE_PATH").is_none()
        && identity::is_started_by_a_forge()
}

fn walk(launch: &Launch, setup: &Setup, name: &str, words: &[&[u8]]) -> u8 {
    let repo = repository_of(&launch.argv);
    let operation = identity::operation(setup, Kind::Walk, name, Way::Run, Some(PAGES), repo);
    // The options tell one page from another, and their values do not.
    let options = words
        .iter()
        .filter(|word| word.starts_with(b"-"))
        .filter_map(|word| word.split(|&byte| byte == b'=').next());
    let form = [name.as_bytes()].into_iter().chain(options).collect::<Vec<_>>().join(&0);
    let mut admission = Admission::new(setup, Operation { form, ..operation });
    // Where a sleeping ticket counts, a page could wait for a push or another page that is waiting for it.
    if admission.is_by_use() {
        admission.oversight = Oversight::HoldsUnlessLocked;
        admission.enter(Stage::Connect, &mut Forge);
    }
    match admission.refusal {
        Some(refusal) => Err(refusal.to_string()),
        None => page::run(launch, &mut admission, &mut Forge),
    }
    .unwrap_or_else(|reason| obey(Verdict::Refuse(reason), launch))
}

/// It is counted and lowered, but waits only for a backup: the forge gives each command a time-out, and reports one that passes.
fn upkeep(launch: &Launch, setup: &Setup, operation: Operation) -> u8 {
    let mut admission = Admission::new(setup, Operation { exempt: true, ..operation });
    // Where every ticket counts alike, a person would wait for this one.
    if !admission.is_by_use() {
        let operation = admission.operation;
        return if operation.writes {
            after_pauses(launch, setup, operation)
        } else {
            become_or_fail(launch)
        };
    }
    under_runner(launch, admission, Oversight::Counts, &mut Forge)
}

/// A forge takes whatever a command says on stderr for a failure, and ends the command if its own client leaves.
struct Forge;

impl Peer for Forge {}

fn repository_of(argv: &[OsString]) -> PathBuf {
    let (end, directory) = skip_global_options(argv);
    let mut options = argv.iter().take(end).map(|word| word.as_bytes());
    let mut named = std::env::var_os("GIT_DIR").unwrap_or_default();
    while let Some(option) = options.next() {
        let folder = if option == b"--git-dir" { options.next() } else { option.strip_prefix(b"--git-dir=") };
        if let Some(folder) = folder {
            named = OsStr::from_bytes(folder).to_owned();
        }
    }
    repository::find(&std::env::current_dir().unwrap_or_default().join(directory), &named)
}

fn under_ticket(launch: &Launch, setup: &Setup, operation: Operation) -> u8 {
    obey(Admission::new(setup, operation).enter(Stage::Connect, &mut NoPeer), launch)
}

fn under_runner(launch: &Launch, mut admission: Admission, oversight: Oversight, peer: &mut dyn Peer) -> u8 {
    admission.oversight = oversight;
    match admission.enter(Stage::Connect, peer) {
        Verdict::Go => page::run(launch, &mut admission, peer)
            .unwrap_or_else(|reason| obey(Verdict::Refuse(reason), launch)),
        verdict => obey(verdict, launch),
    }
}

fn obey(verdict: Verdict, launch: &Launch) -> u8 {
    match verdict {
        Verdict::Go => return become_or_fail(launch),
        Verdict::Refuse(reason) => say(reason),
        Verdict::Left => {}
    }
    BUSY
}
