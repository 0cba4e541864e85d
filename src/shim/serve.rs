//! The path of one operation: classify, admit, exec.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use super::classify::{Invocation, Service};
use super::client::Client;
use super::gate::{Gate, Verdict};
use super::guard::{prepare_process, surviving};
use super::real_git::{self, EXEC_PATH, RealGit, is_shim_folder};
use super::{BUSY, become_or_fail, gc, hook_config, identity, say};
use crate::config::{FetchTicket, Places};
use crate::log::ledger::Topic;
use crate::policy::rules::Pool;
use crate::policy::seat::YIELDS;
use crate::pool::{Setup, Unattended, Way};
use crate::sys::fd::has_room_above_git;
use crate::sys::process::Launch;

/// What the caller knows of a request, beyond its arguments and environment.
#[derive(Default)]
pub struct Origin<'a> {
    pub force_command: bool,
    pub client: Option<&'a str>,
}

/// Runs a git service under a ticket. Returns only with an exit status.
pub fn serve(call: &Invocation, places: Places, origin: &Origin) -> u8 {
    prepare_process();
    let variable = places.git.clone();
    // Without a configuration, `on_error` is its default: allow.
    let setup = surviving("configuration", || Ok(Setup::load(places))).ok();
    let configured = setup.as_ref().and_then(|setup| setup.config.general.git.as_deref());
    let Some(git) = RealGit::find(variable.as_deref(), configured) else { return real_git::missing() };
    let mut launch = as_real_git(call, &git, origin);
    let Some(setup) = &setup else { return become_or_fail(&launch) };
    if let Some(path) = configured.filter(|&path| variable.is_none() && path != git.path) {
        setup
            .log()
            .fault(Topic::Config, &format!("git = {} is no real git; using the one on PATH", path.display()));
    }

    let way = if origin.force_command { Way::ForceCommand } else { identity::way(call.stateless) };
    let repo =
        call.repository.map(|spelling| identity::repository(&call.directory, spelling)).unwrap_or_default();
    let mut client = Client::new(call, !matches!(way, Way::Http | Way::Daemon), &repo);
    let mut gate = Gate::new(setup);
    let verdict = surviving("classification", || {
        let general = &setup.config.general;
        let cheap = client.asks_little();
        let exempt = !cheap && !call.stateless && identity::is_forges_own_work();
        let builds_pack = !cheap && !exempt && call.service == Service::UploadPack;
        let hooked = builds_pack
            && has_room_above_git()
            && general.needs_pack_hook()
            && hook_config::install(&mut launch, call, &git, setup, origin)
                .inspect_err(|error| {
                    setup.log().fault(Topic::Pool, &format!("charging a fetch for its connection: {error:#}"))
                })
                .is_ok();
        if !cheap && call.service == Service::ReceivePack && has_room_above_git() {
            gc::intercept(&mut launch, &git, setup);
        }
        let yields = hooked && general.fetch_ticket == FetchTicket::Pack;
        let pool = if cheap || yields { Pool::Refs } else { Pool::Hosting };
        let mut request = gate.request(pool, call.service.name(), way, origin.client);
        (request.flags, request.exempt) = (if yields { YIELDS } else { 0 }, exempt);
        request.repo = repo.clone().into_os_string().into_vec();
        Ok(gate.pass(&request, &mut client))
    });
    match verdict.unwrap_or_else(|error| gate.on_error(&error)) {
        Verdict::Go(_) => match client.hand_over() {
            Ok(()) => return become_or_fail(&launch),
            Err(error) => setup.log().fault(Topic::Pool, &format!("cannot hand a request to git: {error}")),
        },
        Verdict::Refuse(reason) => client.refuse(&reason),
        Verdict::Left => {}
    }
    BUSY
}

fn as_real_git(call: &Invocation, git: &RealGit, origin: &Origin) -> Launch {
    let mut argv = call.argv.to_vec();
    if call.subcommand == 0 && !git.answers_to(call.service.program()) {
        argv.splice(..1, [git.path.clone().into(), call.service.name().into()]);
    }
    let mut launch = git.launch(argv);
    // Everything below the service rides on its ticket, and has no need of the shims.
    if std::env::var_os(EXEC_PATH).is_some_and(|folder| is_shim_folder(Path::new(&folder))) {
        launch.env.push((EXEC_PATH, None));
    }
    if origin.force_command {
        launch.env.extend(Places::VARIABLES.map(|name| (name, None)));
    }
    launch
}

/// Runs any command under a ticket of `pool`. Returns only with an exit status.
pub fn run_command(command: Vec<OsString>, pool: Pool, places: Places) -> u8 {
    prepare_process();
    let launch = Launch::of(command);
    let Ok(setup) = surviving("configuration", || Ok(Setup::load(places))) else {
        return become_or_fail(&launch);
    };
    let mut gate = Gate::new(&setup);
    let request = gate.request(pool, "run", Way::Run, None);
    match gate.pass(&request, &mut Unattended) {
        Verdict::Go(_) => return become_or_fail(&launch),
        Verdict::Refuse(reason) => say(reason),
        Verdict::Left => {}
    }
    BUSY
}
