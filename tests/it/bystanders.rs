//! Failures of real servers, in each of which somebody was worse off than with plain git. The flood in each never ends,
//! so whoever is served has not waited for it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use git_throttle::host::process::{cpu_time, family};

use crate::by_use::Server;
use crate::history::records;
use crate::support::*;

fn server(config: &str) -> Server {
    Server::new(65536, config)
}

/// Two packs of `repo.git` that never end. Any other pack needs some tenths of a second.
fn long_clones(server: &Server) -> [Process; 2] {
    server.script("hook", &format!("{BURN}; [ -z \"${{LONG:-}}\" ] || {SPIN}; exec \"$@\""));
    server.sh("git config --global uploadpack.packObjectsHook $HOME/hook").ok();
    let clones =
        ["a", "b"].map(|name| server.clone_to(name).env("LONG", "1").env("REMOTE_USER", name).start());
    until("both have proved heavy", || {
        let holders = server.pool("hosting")["holders"].take();
        holders
            .as_array()
            .unwrap()
            .iter()
            .filter(|holder| holder["service"] == "pack-objects" && holder["cost"] == "heavy")
            .count()
            == 2
    });
    clones
}

/// Connections that have been let in, and say nothing. `words` name the client and the repository, by `$n`.
fn silent(server: &Server, count: u64, words: &str) -> Vec<Process> {
    let batch = if count > 1000 { 50 } else { 10 };
    let open = |first: u64| {
        let script = format!(
            "exec 3<&0; for n in $(seq {first} {}); do {words} <&3 >/dev/null & done; wait",
            first + batch - 1
        );
        let connections = server.shimmed(&script).start();
        server.await_count("refs", "admitted", first + batch);
        connections
    };
    (0..count).step_by(batch as usize).map(open).collect()
}

#[test]
fn a_clone_of_some_tenths_of_a_second_does_not_wait_for_two_long_ones() {
    let server = server("");
    let _long = long_clones(&server);
    for (client, repo) in [("alice", "tiny"), ("alice", "tiny"), ("bob", "repo")] {
        server.shimmed(&format!("git clone -q file://$HOME/{repo}.git c$$")).env("REMOTE_USER", client).ok();
    }
}

#[test]
fn a_push_with_a_slow_hook_does_not_wait_for_long_clones_or_pushes() {
    let server = server("");
    let _long = long_clones(&server);
    server.sh("git init -q --bare other.git").ok();
    server.script("other.git/hooks/pre-receive", &format!("{BURN}; {SPIN}"));
    let _endless =
        server.shimmed("git -C mine push -q file://$HOME/other.git main").env("REMOTE_USER", "c").start();
    let _upload = crate::stalls::half_a_push(&server);
    until("it has proved heavy", || {
        let holders = server.pool("hosting")["holders"].take();
        holders.as_array().unwrap().iter().any(|holder| holder["client"] == "c" && holder["cost"] == "heavy")
    });
    for (branch, hook) in [("a", "sleep 0.3"), ("b", BURN), ("c", BURN)] {
        server.script("tiny.git/hooks/pre-receive", hook);
        server.push(branch).ok();
    }
}

#[test]
fn two_thousand_leaked_connections_keep_nobody_out_of_a_large_host() {
    let server = server("cpus = 32");
    server.sh("for n in $(seq 0 199); do git init -q --bare --template= r$n.git; done").ok();
    let _leaked = silent(&server, 2000, "REMOTE_USER=leaky git-upload-pack r$((n % 200)).git");
    server.clone_to("clone").ok();
    server.push("branch").ok();
}

#[test]
fn pollers_that_have_listed_very_many_refs_and_stay_connected_keep_no_listing_out() {
    let server = server("");
    let many =
        "seq -f \"$(git -C tiny.git rev-parse main) refs/tags/%08.0f\" 200000 > refs; cp -a tiny.git many.git
        (echo '# pack-refs with: peeled fully-peeled sorted '; cat refs) > many.git/packed-refs";
    server.sh(many).ok();
    let _pollers = silent(&server, 90, "REMOTE_USER=poller$((n % 2)) git-upload-pack many.git");
    has(&server.shimmed("git ls-remote file://$HOME/tiny.git").ok(), "refs/heads/main");
}

#[test]
fn a_site_behind_one_address_is_served_beside_its_own_idle_connections() {
    let server = server("");
    let _idle = silent(&server, 140, "REMOTE_ADDR=192.0.2.1 git-upload-pack repo.git");
    server.clone_to("clone").env("REMOTE_ADDR", "192.0.2.1").ok();
}

#[test]
fn a_fetch_does_not_wait_for_clones_on_slow_links() {
    let server = server("");
    write(server.path("request"), server.clone_request());
    let slowly =
        "git-upload-pack repo.git <request | while [ -d $HOME ]; do head -c 3200 >/dev/null; sleep 1; done";
    let _slow: Vec<Process> = (0..24).map(|_| server.shimmed(slowly).start()).collect();
    server.await_count("hosting", "idle", 24);
    server.clone_to("clone").ok();
    assert!(server.count("hosting", "running") >= 24);
}

#[test]
fn a_clone_does_not_wait_for_an_identical_one_that_is_stuck() {
    let sandbox = Sandbox::new(&format!("hosting.timeout = 3\n{}", crate::by_use::CACHE)).with_big_repo();
    sandbox.script("hook", "while [ -n \"${STUCK:-}\" ] && [ -d $HOME ]; do sleep 1; done; exec \"$@\"");
    sandbox.sh("git config --global uploadpack.packObjectsHook $HOME/hook").ok();
    let stuck = sandbox.clone_to("stuck").env("STUCK", "1").start();
    descendant(stuck.pid(), "sleep 1");
    sandbox.clone_to("next").ok();
}

#[test]
fn a_wait_for_anothers_pack_is_shown_told_recorded_and_bounded_by_the_time_out() {
    let sandbox = Sandbox::new(&format!("hosting.timeout = 4\n{}", crate::by_use::CACHE)).with_big_repo();
    sandbox.script("hook", &format!("[ -z \"${{LONG:-}}\" ] || ({SPIN}); exec \"$@\""));
    sandbox.sh("git config --global uploadpack.packObjectsHook $HOME/hook").ok();
    let mut first = sandbox.clone_to("first").env("LONG", "1").start();
    descendant(first.pid(), "until");
    let mut second = sandbox.shimmed("git clone --progress file://$HOME/repo.git second").start();
    until("it is shown", || sandbox.pool("cache")["waiters"][0]["waiting_for"] == "pack");
    has(&second.wait().err, "git-throttle: waiting for");
    second.wait().ok();
    write(sandbox.path("stop"), "");
    first.wait().ok();
    let records = records(&sandbox);
    assert!(records.iter().any(|record| record["wait"].as_f64() >= Some(4.0)), "{records:?}");
}

#[test]
fn the_time_out_is_for_all_the_waits_of_an_operation() {
    let config =
        format!("log = '$HOME/log'\nfetch_ticket = 'pack'\nrefs = 1\nhosting.timeout = 5\n{}", fixed(1));
    let sandbox = Sandbox::new(&config).with_repo();
    let (mut in_refs, _in_hosting) = (sandbox.hold("refs"), sandbox.hold("hosting"));
    let mut clone = sandbox.clone_to("x").start();
    until("it has waited", || sandbox.pool("refs")["waiters"][0]["seconds"].as_f64() > Some(3.0));
    in_refs.finish();
    clone.wait().was_refused();
    let last = sandbox.logged("decision").pop().unwrap();
    assert!(last["outcome"] == "timeout" && last["wait"].as_f64() < Some(5.0), "{last}");
}

#[test]
fn a_push_is_not_billed_for_the_work_that_it_did_as_the_watcher() {
    let sandbox = Sandbox::new("hosting.interval = '10ms'").with_repo();
    sandbox.throttle(&["pause"]).ok();
    let mut push = sandbox.enqueue(&mut sandbox.shimmed("git -C work push -q file://$HOME/repo.git main:a"));
    let watcher = sandbox.pool("hosting")["waiters"][0]["pid"].as_u64().unwrap() as u32;
    until("it has used a heavy job's time", || cpu_time(watcher).unwrap().as_millis() > 200);
    sandbox.throttle(&["resume"]).ok();
    push.wait().ok();
    let record = records(&sandbox).pop().unwrap();
    assert!(record["cpu"].as_f64() < Some(0.2), "{record}");

    sandbox.throttle(&["pause"]).ok();
    let _next = sandbox.enqueue(&mut sandbox.shimmed("git -C work push -q file://$HOME/repo.git main:b"));
    assert_ne!(sandbox.pool("hosting")["waiters"][0]["cost"], "heavy");
}

/// The disk space of the nameless files that the processes of a push have in `empty.git`.
fn spooled(push: &Process) -> u64 {
    let descriptors = |pid: u32| fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let is_spool = |fd: &fs::DirEntry| {
        fs::read_link(fd.path()).is_ok_and(|file| file.to_string_lossy().contains("empty.git/#"))
    };
    let files = family(push.pid()).unwrap().into_iter().flat_map(descriptors).filter(is_spool);
    files.filter_map(|fd| fs::metadata(fd.path()).ok()).map(|file| file.blocks() * 512).max().unwrap_or(0)
}

#[test]
fn a_waiting_push_is_spooled_no_further_than_git_would_read_and_not_kept_beside_gits_copy() {
    let sandbox = Sandbox::new(&fixed(1)).with_big_repo();
    let pack =
        "git init -q --bare empty.git; echo main | git -C repo.git pack-objects -q --revs --stdout > pack
        git -C repo.git rev-parse main";
    let command =
        format!("{} {} refs/heads/main\0report-status", "0".repeat(40), sandbox.sh(pack).ok().trim());
    write(sandbox.path("commands"), git_throttle::git::pkt_line::packet(&command) + "0000");
    sandbox.script("empty.git/hooks/pre-receive", "exec sleep 600");
    let push_behind_a_holder = |max_input_size: &str| {
        sandbox.sh(&format!("git -C empty.git config receive.maxInputSize {max_input_size}")).ok();
        let mut holder = sandbox.hold("hosting");
        let push = sandbox
            .enqueue(&mut sandbox.shimmed("cat commands pack | git receive-pack --stateless-rpc empty.git"));
        until("it has waited", || sandbox.pool("hosting")["waiters"][0]["seconds"].as_f64() > Some(1.0));
        until("it has spooled", || spooled(&push) > 1 << 20);
        let bytes = spooled(&push);
        holder.finish();
        (push, bytes)
    };

    let (mut push, bytes) = push_behind_a_holder("1m");
    assert!(bytes < 3 << 19, "{bytes}");
    has(&push.wait().err, "exceeds maximum allowed size");

    let (push, _) = push_behind_a_holder("0");
    descendant(push.pid(), "sleep 600");
    until("git's copy is the only one", || spooled(&push) == 0);
}
