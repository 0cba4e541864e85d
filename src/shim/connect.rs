//! The first stage of an operation: work out what is asked, take a ticket, and become the real git.

use std::os::unix::process::parent_id;
use std::path::Path;

use super::client::Client;
use super::exit::{BUSY, become_or_fail, no_real_git};
use super::{callback, gc, identity, rehearsal, step};
use crate::config::Places;
use crate::git::executable::{EXEC_PATH, RealGit, is_shim_folder};
use crate::git::invocation::{Invocation, Service, speaks_protocol_2};
use crate::git::repository;
use crate::host::process::{cpu_time, is_git};
use crate::log::ledger::Topic;
use crate::policy::operation::{Kind, Operation, Stage, Way};
use crate::pool::{Admission, Verdict};
use crate::setup::Setup;
use crate::sys::panic::surviving;
use crate::sys::process::Launch;

/// What `git-throttle shell` knows of a request.
pub struct Forced<'a> {
    pub client: Option<&'a str>,
}

/// Runs a git service under a ticket. Returns only with an exit status.
pub fn serve(call: &Invocation, places: Places, forced: Option<Forced>) -> u8 {
    let variable = places.git.clone();
    let setup = Setup::for_shim(places);
    let configured = setup.as_ref().and_then(|setup| setup.config.general.git.as_deref());
    let Some(git) = RealGit::find(variable.as_deref(), configured) else { return no_real_git() };
    let mut launch = as_real_git(call, &git, forced.is_some());
    let Some(setup) = setup.as_ref().filter(|setup| !setup.is_off()) else { return become_or_fail(&launch) };
    if let Some(path) = configured
        && variable.is_none()
        && path != git.path
    {
        setup
            .log()
            .fault(Topic::Config, &format!("git = {} is no real git; using the one on PATH", path.display()));
    }

    rehearsal::try_the_cache(setup);
    let way = if forced.is_some() { Way::ForceCommand } else { identity::way(call.stateless) };
    let repo =
        call.repository.map(|spelling| repository::find(&call.directory, spelling)).unwrap_or_default();
    let mut client = Client::new(call, !matches!(way, Way::Http | Way::Daemon), &git, &repo);
    let verdict = surviving("classification", || {
        let asks_little = client.asks_little();
        let kind = match call.service {
            Service::ReceivePack if asks_little => Kind::PushListing,
            Service::ReceivePack => Kind::Push,
            _ if asks_little => Kind::Listing,
            Service::UploadPack => Kind::WholeFetch,
            Service::UploadArchive => Kind::Program,
        };
        let name = forced.and_then(|forced| forced.client);
        let mut operation = identity::operation(setup, kind, call.service.name(), way, name, repo);
        operation.exempt = !asks_little && !call.stateless && identity::is_forges_own_work();
        let parent = parent_id();
        if operation.is_cgi && is_git(parent) {
            operation.backend_micros = cpu_time(parent).map_or(0, |cpu| cpu.as_micros() as u32);
        }
        // Protocol 2 lists only the refs that are asked for, and none in its first reply.
        operation.form = [call.stateless, call.advertises, speaks_protocol_2()].map(u8::from).into();
        let mut admission = Admission::new(setup, operation);
        // Only the pack stage sees what a fetch costs. A wrapper script is not run just to measure a fetch.
        let is_measured =
            setup.config.general.history.enabled && !git.is_script || setup.config.has_budgets();
        // If the pools are unusable, git is left to itself.
        if !asks_little
            && admission
                .plan()
                .is_ok_and(|plan| plan.charging.needs_hook || is_measured || kind != Kind::WholeFetch)
        {
            arrange_later_work(&mut launch, &mut admission.operation, call, &git, setup, name);
        }
        let verdict = admission.enter(Stage::Connect, &mut client);
        if matches!(admission.operation.kind, Kind::Fetch | Kind::Push | Kind::Program) {
            launch.env.push((callback::FIRST_ENTRY, admission.entry().map(|id| id.to_string().into())));
        }
        Ok(verdict)
    });
    match verdict.unwrap_or_else(|error| Verdict::after_error(setup, &error)) {
        Verdict::Go => match client.hand_over() {
            Ok(()) => return become_or_fail(&launch),
            Err(error) => setup.log().fault(Topic::Pool, &format!("cannot hand a request to git: {error}")),
        },
        Verdict::Refuse(reason) => {
            client.refuse(&reason);
            // Gitea throws away a listing whose git has failed, and with it our reason.
            if way == Way::Gitea && call.advertises {
                return 0;
            }
        }
        Verdict::Left => {}
    }
    BUSY
}

/// Has git come back to us for a fetch's pack, for the steps of a push or an archive, and for a push's gc.
fn arrange_later_work(
    launch: &mut Launch,
    operation: &mut Operation,
    call: &Invocation,
    git: &RealGit,
    setup: &Setup,
    client: Option<&str>,
) {
    match operation.kind {
        Kind::Push => {
            gc::intercept(launch, git, setup);
            callback::name_the_operation(launch, operation.id, client);
        }
        Kind::Program => {
            step::intercept(launch, git, setup);
            callback::name_the_operation(launch, operation.id, client);
        }
        Kind::WholeFetch if !operation.exempt => {
            match callback::install(launch, call, git, setup, operation.id, client) {
                Ok(()) => operation.kind = Kind::Fetch,
                Err(error) => {
                    setup.log().fault(Topic::Pool, &format!("charging a fetch for its connection: {error:#}"))
                }
            }
        }
        _ => {}
    }
}

fn as_real_git(call: &Invocation, git: &RealGit, is_forced: bool) -> Launch {
    let mut argv = call.argv.to_vec();
    if call.subcommand == 0 && !git.answers_to(&call.service.program()) {
        argv.splice(..1, [git.path.clone().into(), call.service.name().into()]);
    }
    let mut launch = git.launch(argv);
    // Everything below the service rides on its ticket, and has no need of the shims.
    if std::env::var_os(EXEC_PATH).is_some_and(|folder| is_shim_folder(Path::new(&folder))) {
        launch.env.push((EXEC_PATH, None));
    }
    if is_forced {
        launch.env.extend(Places::VARIABLES.map(|name| (name, None)));
    }
    launch
}
