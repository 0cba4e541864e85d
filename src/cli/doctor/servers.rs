//! Checks of each way in, as it is now.

use std::time::{Duration, SystemTime};

use procfs::process::FDTarget;

use super::findings::Findings;
use crate::control::snapshot::Snapshot;
use crate::enable::survey::{self, Tried};
use crate::enable::{Evidence, Gap, Proof};
use crate::host::accounts::Accounts;
use crate::host::keys::Keys;
use crate::host::other_servers::{self, OtherServer};
use crate::host::servers::{self, Server};
use crate::host::sshd::SshdConfig;
use crate::host::systemd::Unit;
use crate::host::{inspect, process, programs, proxies, systemd};
use crate::setup::Setup;
use crate::shim::folder;
use crate::text;

/// For a way in that cannot be tried, a ticket counts for this long.
const RECENT_SECONDS: f64 = 600.0;
/// A shim that is younger than this may have yet to open the pool.
const STARTS_WITHIN: Duration = Duration::from_secs(1);

fn describe(server: &Server) -> String {
    format!("{} as {}", server.software.name(), server.account)
}

fn enable_command(server: &Server) -> String {
    format!("git-throttle enable {} --account {}", server.software.name(), server.account)
}

/// Tries each server that is found.
pub fn try_all(findings: &mut Findings, setup: &Setup) -> Vec<Tried> {
    let evidence = Evidence::gather(setup);
    let tried = survey::try_all(setup, &evidence);
    for Tried { server, proof } in &tried {
        let name = describe(server);
        let fix = enable_command(server);
        match proof {
            Proof::Protected(fate) => findings.ok(format!("{name} is protected: a request has just {fate}")),
            Proof::Observed => findings.ok(format!("{name} is observed: a request has just taken a ticket")),
            Proof::Failed(cause) | Proof::Stale(cause) => {
                findings.problem(format!("{name} is not protected: {cause}"), &fix)
            }
            Proof::InPart(Gap { cause, fix }) => {
                findings.problem(format!("{name} is protected only in part: {cause}"), fix)
            }
            Proof::Untried(keys) => findings.unknown(
                format!("{name} is set up, but it is not known whether {keys} lead to us"),
                "clone once with such a key, and run this again",
            ),
            Proof::Unknown(cause) if server.leads_to_us => findings
                .unknown(format!("{name} was not tried: {cause}"), "run doctor as root, while it is running"),
            Proof::Unknown(_) => findings
                .unknown(format!("{name} may serve git past the shims: see {}", server.file.display()), &fix),
        }
        if server.leads_to_us {
            for task in proxies::too_impatient(server, setup.longest_wait()) {
                findings.problem(task, "make that change, or shorten hosting.timeout");
            }
        }
    }
    let servers: Vec<Server> = tried.iter().map(|tried| tried.server.clone()).collect();
    for Gap { cause, fix } in evidence.gaps_beside(&servers) {
        findings.problem(cause, &fix);
    }
    for OtherServer { name, place, fix, .. } in other_servers::find() {
        findings.unknown(format!("{name} seems to serve git past the shims: see {place}"), fix);
    }
    tried
}

/// Whether small work can take the CPU from heavy work, for each way in.
pub fn priorities(findings: &mut Findings, tried: &[Tried]) {
    let accounts = Accounts::read();
    let sshd = SshdConfig::read();
    for server in tried.iter().filter(|tried| tried.proof.reached_the_pool()).map(|tried| &tried.server) {
        let Some(account) = accounts.named(&server.account) else { continue };
        let name = describe(server);
        let has_logins =
            server.software.is_login() || Keys::of(&account, sshd.as_ref()).authoriser().is_some();
        let is_apart = has_logins && systemd::keeps_logins_apart(account.uid);
        let limit = if has_logins { systemd::cpu_limit_on_logins(account.uid) } else { None };
        let text = format!(
            "CPU priorities do not work for {name}: systemd gives each SSH connection the same weight"
        );
        match (is_apart, limit) {
            (true, None) => findings.note(text, &enable_command(server)),
            (true, Some(limit)) => findings.note(text, &format!("none that would keep the {limit}")),
            (false, Some(limit)) => findings.problem(
                format!("the {limit} has no effect, since DisableControllers=cpu puts that account's logins in one cgroup"),
                &format!("rm {}; systemctl daemon-reload", Unit::of_logins(account.uid).drop_in().display()),
            ),
            (false, None) => match systemd::restart_for_one_cgroup(account.uid).filter(|_| has_logins) {
                Some(task) => findings.note(text, &task),
                None => findings.ok(format!("CPU priorities work for {name}")),
            },
        }
    }
}

pub fn ways_in(findings: &mut Findings, snapshot: &Snapshot, tried: &[Tried], expected: &[String]) {
    let fix = "run `git-throttle enable`, or apply a snippet from shims/ and clone once through it";
    for (name, way) in &snapshot.ways_in {
        findings.ok(format!(
            "{name}: {} tickets, the last {} ago",
            way.admitted,
            text::seconds(way.seconds_ago)
        ));
    }
    for name in expected {
        // A way in that was tried and failed is a problem already.
        let serves = |server: &Server| server.software.ways().iter().any(|way| <&str>::from(way) == name);
        let was_tried =
            tried.iter().any(|tried| serves(&tried.server) && !matches!(tried.proof, Proof::Unknown(_)));
        if was_tried {
            continue;
        }
        match snapshot.ways_in.get(name.as_str()) {
            None => findings.problem(format!("{name} has never taken a ticket"), fix),
            Some(way) if way.seconds_ago > RECENT_SECONDS => findings.problem(
                format!(
                    "{name} cannot be tried, and has taken no ticket for {}",
                    text::seconds(way.seconds_ago)
                ),
                "clone once through it, and run this again",
            ),
            Some(_) => {}
        }
    }
    let is_quiet = snapshot.ways_in.keys().all(|&name| name == "run");
    if expected.is_empty() && is_quiet && !tried.iter().any(|tried| tried.proof.reached_the_pool()) {
        let text =
            "no git request has taken a ticket from this pool, so nothing is known to be protected".into();
        let is_set_up = tried.iter().any(|tried| tried.server.leads_to_us)
            || folder::in_use().is_some_and(|shims| !servers::files_that_name(&[&shims]).is_empty());
        if is_set_up { findings.unknown(text, "clone once") } else { findings.problem(text, fix) }
    }
}

/// Git's services that a client over the network has started, and that have no ticket.
pub fn unthrottled_processes(findings: &mut Findings) {
    let accounts = Accounts::read();
    let forges = programs::forges();
    let is_remote = |pid: u32| {
        let has = |name: &str| process::variable(pid, name).is_some();
        has("SSH_CONNECTION") && !has("SSH_TTY")
            || has("REMOTE_ADDR")
            || process::parent(pid).is_some_and(|parent| forges.contains(&parent))
    };
    let is_settled =
        |pid: u32| process::start_time(pid).is_some_and(|time| time + STARTS_WITHIN < SystemTime::now());
    // A ticket's descriptor stays open in git, and in all that git starts.
    let is_a_ticket = |file: &FDTarget| matches!(file, FDTarget::Path(path) if path.ends_with("tickets") || path.ends_with("tickets (deleted)"));
    let lacks_a_ticket = |pid: u32| {
        let open = inspect::open_files(pid);
        !open.is_empty() && !open.iter().any(is_a_ticket)
    };
    let found: Vec<u32> = process::of_this_host()
        .filter(|&pid| process::is_service(pid) || process::is_upload_archive(pid))
        .filter(|&pid| is_remote(pid) && is_settled(pid) && lacks_a_ticket(pid))
        .collect();
    if let Some(&first) = found.first() {
        findings.problem(
            format!(
                "{} of git's services are running with no ticket, such as process {first} of {}: {}",
                found.len(),
                inspect::uid(first).map(|uid| accounts.name(uid)).unwrap_or_default(),
                process::command(first).join(" ").trim_end()
            ),
            "protect the server that started them; those that began before that will end by themselves",
        );
    }
}
