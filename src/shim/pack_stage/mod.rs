//! The pack stage: `upload-pack` calls us as its `packObjectsHook`, in place of `git pack-objects`.

mod cached;
mod ending;
mod follower;
mod peers;

use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::os::unix::process::parent_id;
use std::time::Duration;

use self::cached::Cached;
use self::ending::{CLIENT_HAS_GONE, Ending, is_orphaned};
use self::peers::Fetcher;
use super::callback::Handover;
use super::exit::{BUSY, become_or_fail};
use super::{identity, page};
use crate::cache::{Order, Store, Visit};
use crate::config::Places;
use crate::git::interrupt;
use crate::git::pack_request::PackRequest;
use crate::history::{CacheResult, End, RecordKind};
use crate::host::pinned::Pinned;
use crate::host::process::{bytes_written_by_children, cpu_time, upload_pack_above};
use crate::log::ledger::Topic;
use crate::log::say;
use crate::policy::operation::{Kind, Stage, Way};
use crate::pool::{Admission, Oversight, Verdict};
use crate::runner::Runner;
use crate::setup::Setup;
use crate::sys::fd;
use crate::sys::panic::surviving;
use crate::sys::process::{Launch, children_cpu, family_cpu};

/// `command` is `git pack-objects` and its arguments. Returns only with an exit status.
pub fn run(handover: Handover, command: Vec<OsString>, places: Places) -> u8 {
    let setup = Setup::for_shim(places);
    let connection =
        handover.client_fd.map(fd::inherited).filter(|&fd| fd::keep_across_exec(fd, false).is_ok());
    let fetcher = Fetcher { connection, is_quiet: !command.iter().any(|word| word == "--progress") };
    let pack_objects = Launch::of(command.clone());
    let launch = through_hook(handover.operator_hook.clone(), command);
    let Some(setup) = setup.as_ref().filter(|setup| !setup.is_off()) else { return become_or_fail(&launch) };
    page::become_a_runner();

    let ending = surviving("the pack stage", || {
        let request = PackRequest::take_from_stdin()?;
        // It may have gone by the end.
        let upload_pack_before = upload_pack_cpu(handover.from_shim);
        let client = handover.client.as_deref();
        let repo = std::env::current_dir().unwrap_or_default();
        let mut operation = identity::operation(setup, Kind::Fetch, "upload-pack", Way::Hook, client, repo);
        operation.id = handover.operation.unwrap_or(operation.id);
        operation.form = request.shape.form(&pack_objects.argv);
        operation.is_predictable = !request.shape.is_unpredictable(&pack_objects.argv);
        let mut admission = Admission::new(setup, operation);
        admission.oversight =
            if handover.operator_hook.is_some() { Oversight::HoldsUnlessLocked } else { Oversight::Holds };
        let kind = request.kind(&pack_objects.argv);
        admission.continue_from(handover.first_entry, kind);
        admission.record.request = request.digest(&admission.operation.repo, &admission.operation.form);
        let order = Order {
            pack_objects: &pack_objects,
            launch: &launch,
            request: &request,
            kind,
            state_dir: &setup.state_dir,
        };
        if order.can_be_seeded() {
            admission.record.form = Some(admission.operation.cost_key());
        }
        let is_a_clone = matches!(kind, RecordKind::Clone | RecordKind::ShallowClone);
        admission.notes.is_a_partial_clone = (is_a_clone && !admission.operation.is_predictable).into();
        // Work that rides on another operation's ticket is part of that operation's cost.
        let is_its_own = handover.first_entry.is_some() || !handover.from_shim;
        let verdict = if is_its_own { admission.draw(kind) } else { Verdict::Go };
        let ending = if !matches!(verdict, Verdict::Go) {
            verdict.into()
        } else if setup.config.general.cache.enabled && admission.is_enforcing() {
            serve_with_the_cache(order, &mut admission, fetcher)
        } else {
            build(&launch, &mut admission, fetcher)
        };
        if is_its_own {
            let _ = surviving("the record of a fetch", || {
                record(&ending, &mut admission, upload_pack_before.max(upload_pack_cpu(handover.from_shim)));
                Ok(())
            });
        }
        Ok(ending)
    });
    match ending.unwrap_or_else(|error| Verdict::after_error(setup, &error).into()) {
        Ending::Build => become_or_fail(&launch),
        Ending::Exit(status) => status,
        Ending::Abort(reason) => abort(&reason, handover.from_shim, connection),
    }
}

fn serve_with_the_cache(order: Order, admission: &mut Admission, fetcher: Fetcher) -> Ending {
    let setup = admission.setup;
    let log = |error: &anyhow::Error| {
        setup.log().fault(Topic::Cache, &format!("serving without the cache: {error:#}"))
    };
    let bypass = |admission: &mut Admission| {
        admission.record.cache = Some(CacheResult::Bypass);
        build(order.launch, admission, fetcher)
    };
    let (digest, form) = (admission.record.request.unwrap_or(0), admission.operation.cost_key());
    let store = Store::open(&setup.config.general.cache).inspect_err(log).ok();
    let Some(visit) =
        store.as_ref().and_then(|store| Visit::begin(store, order, digest, form).inspect_err(log).ok())
    else {
        return bypass(admission);
    };
    let mut cached = Cached { admission, visit, fetcher };
    let ending = cached.serve().inspect_err(log).unwrap_or(None).unwrap_or_else(|| {
        let before = children_cpu();
        let ending = bypass(cached.admission);
        if let Ending::Exit(0) = ending {
            cached.visit.note_price(children_cpu() - before, cached.admission.record.bytes.unwrap_or(0));
        }
        ending
    });
    cached.start_chores(());
    cached.admission.record.saved = (cached.visit.saved != 0).then(|| cached.visit.saved as f64 / 1e6);
    ending
}

fn build(launch: &Launch, admission: &mut Admission, mut fetcher: Fetcher) -> Ending {
    let verdict = admission.enter(Stage::BuildPack, &mut fetcher);
    if !matches!(verdict, Verdict::Go) {
        return verdict.into();
    }
    let mut runner = Runner::default();
    let before = bytes_written_by_children();
    let Ok(outcome) = runner.run(launch, &mut admission.on_behalf_of(&mut fetcher)) else {
        return Ending::Build;
    };
    admission.record.bytes = bytes_written_by_children().zip(before).map(|(after, before)| after - before);
    admission.note_run(&runner, outcome.as_ref().err());
    outcome.map_or_else(Ending::from, Ending::Exit)
}

fn upload_pack_cpu(from_shim: bool) -> Duration {
    let parent = parent_id();
    let upload_pack =
        if from_shim && !is_orphaned() { Some(parent) } else { upload_pack_above(std::process::id()) };
    upload_pack.and_then(cpu_time).unwrap_or_default()
}

fn record(ending: &Ending, admission: &mut Admission, upload_pack_cpu: Duration) {
    admission.note_end(match ending {
        Ending::Build => return,
        Ending::Exit(0) => End::Done,
        _ if is_orphaned() => End::Left,
        Ending::Abort(reason) if reason == CLIENT_HAS_GONE => End::Left,
        Ending::Exit(_) | Ending::Abort(_) => End::Failed,
    });
    admission.finish(Some(family_cpu() + upload_pack_cpu));
}

/// Git runs a hook through the shell, with the command as its arguments.
pub(super) fn through_hook(hook: Option<OsString>, command: Vec<OsString>) -> Launch {
    let Some(hook) = hook else { return Launch::of(command) };
    let mut script = hook.clone();
    script.push(" \"$@\"");
    Launch::of(["/bin/sh".into(), "-c".into(), script, hook].into_iter().chain(command).collect())
}

/// If its hook fails, `upload-pack` tells the client that the repository may be corrupt. So `upload-pack` is ended
/// first, as soon as it has passed our line on.
fn abort(reason: &str, from_shim: bool, connection: Option<BorrowedFd>) -> u8 {
    let parent = from_shim.then(parent_id);
    let upload_pack = Pinned::find(|| upload_pack_above(std::process::id()).or(parent));
    match upload_pack {
        Some(upload_pack) if !is_orphaned() => {
            let connection = connection.and_then(|fd| fd.try_clone_to_owned().ok());
            interrupt::own_fetch(&upload_pack, connection, &format!("git-throttle: {reason}"));
        }
        _ => say(reason),
    }
    BUSY
}
