//! Checks of the running system: load signals, traffic, and the web server's workers.

use std::time::Duration;

use super::findings::{Findings, Severity};
use crate::cli::view;
use crate::control::pausing::NO_BACKUPS;
use crate::control::snapshot::Snapshot;
use crate::host::{nginx, programs};
use crate::policy::pool::Pool;
use crate::setup::Setup;
use crate::text;

pub fn signals(findings: &mut Findings, setup: &Setup) {
    let host = setup.host();
    let before = host.read();
    std::thread::sleep(Duration::from_millis(100));
    let reading = host.read();
    let sample = reading.since(&before.counters);
    for (name, share) in [("cpu use", sample.cpu), ("memory use", sample.memory)] {
        match share {
            Some(share) => findings.ok(format!("{name} is {}", text::percent(share))),
            None => findings.problem(
                format!("{name} cannot be read"),
                "let this account read /proc/stat and /proc/meminfo; for a service with ProcSubset=pid, `enable` does",
            ),
        }
    }
    if sample.cpu_pressure.is_none() {
        findings
            .note("pressure (PSI) cannot be read, so aimd goes by CPU saturation".into(), "boot with psi=1");
    }
    if !host.finds_cgroup() {
        findings.problem(
            "the cgroup named in the config file does not exist".into(),
            "name it as /proc/PID/cgroup does",
        );
    } else if let Some(cgroup) = reading.cgroup {
        findings.ok(format!("watching the cgroup {}", cgroup.display()));
    }
}

pub fn pool(findings: &mut Findings, snapshot: &Snapshot) {
    if let Some(alarm) = view::pause(snapshot) {
        findings.problem(alarm, "git-throttle resume");
    }
    if let Some(alarm) = view::mode(snapshot) {
        let severity = if snapshot.mode == "off" { Severity::Problem } else { Severity::Note };
        findings.add(severity, format!("{alarm}. {NO_BACKUPS}"), Some("git-throttle mode enforce"));
    }
    for alarm in view::blocks(snapshot) {
        findings.note(alarm, "git-throttle unblock");
    }
    if snapshot.unthrottled > 0 {
        let text =
            format!("{} operations have run unthrottled because the pool was unusable", snapshot.unthrottled);
        let fix = "the log has the cause; once that is mended, reset the count by removing the files called \
                   git-throttle.faults.* from the state folder, /dev/shm and /tmp";
        findings.problem(text, fix);
    }
}

/// A waiter occupies a CGI worker. With too few workers, cheap requests queue in the web server, out of sight.
pub fn cgi_workers(findings: &mut Findings, snapshot: &Snapshot, setup: &Setup, has_nginx: bool) {
    if !has_nginx && !snapshot.ways_in.contains_key("http") {
        return;
    }
    let heavy =
        [Pool::Hosting, Pool::PackObjects].into_iter().filter_map(|pool| snapshot.pools.get(pool.name()));
    let needed: usize = heavy.map(|pool| (pool.max + pool.queue_max) as usize).sum::<usize>() + 1;
    let needed = setup.config.general.http_workers.map_or(needed, |workers| workers as usize);
    for (pid, workers) in programs::cgi_workers() {
        if workers >= needed {
            findings.ok(format!("fcgiwrap (pid {pid}) has {workers} workers"));
        } else {
            let text = format!(
                "fcgiwrap (pid {pid}) has {workers} workers, and running and waiting work can use them all"
            );
            findings.problem(
                text,
                &format!("start it with -c {needed} or more, or set http.workers = {workers}"),
            );
        }
    }
}

pub fn nginx(findings: &mut Findings) {
    for file in nginx::files_open_to_any_push() {
        findings.problem(
            format!(
                "anybody can push over HTTP: in {}, git is given $remote_user, as by `include fastcgi_params`, and no \
                 password is checked",
                file.display()
            ),
            "use the present shims/nginx.conf with auth_basic in the server block, and look for pushes that you do not \
             know: grep 'POST .*git-receive-pack' /var/log/nginx/access.log",
        );
    }
}
