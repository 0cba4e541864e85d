//! `mode`, the ceilings of a pack, and `throttle_commands`.

use crate::cache::{config, files};
use crate::support::*;

#[test]
fn observe_decides_and_records_but_delays_refuses_ends_and_caches_nothing() {
    let strict = "mode = 'observe'\nnice = 7\nhosting.queue.max = 1\nhosting.stall.kill_after = '100ms'\noperation.max_time = '1ms'\n";
    let sandbox = Sandbox::new(&format!("{strict}{}{}", fixed(2), config(""))).with_big_repo();
    let mut holders = [0; 3].map(|_| sandbox.hold("hosting"));
    assert_eq!(sandbox.logged("decision").pop().unwrap()["would"], "wait: limit");
    let status = sandbox.throttle(&["status"]).ok();
    ["OBSERVING only: 1 would have waited", " spared "].iter().for_each(|part| has(&status, part));
    sandbox.clone_to("x").ok();
    assert_eq!(sandbox.logged("decision").pop().unwrap()["would"], "refuse: queue_full");

    has(&sandbox.throttle(&["block", "--repo", "repo.git"]).finish().err, "holds nothing back");
    has(&sandbox.throttle(&["pause"]).finish().err, "holds nothing back");
    sandbox.clone_to("y").ok();
    assert_eq!(sandbox.logged("decision").pop().unwrap()["would"], "refuse: blocked");
    assert_eq!(sandbox.sh("$THROTTLE run -- nice").ok(), sandbox.sh("nice").ok());
    has(&sandbox.throttle(&["metrics"]).ok(), "observed_total{pool=\"hosting\",decision=\"wait\"} 1\n");
    has(&sandbox.throttle(&["doctor"]).finish().out, "OBSERVING");
    assert!(files(&sandbox, "pack").is_empty());
    holders.iter_mut().for_each(|holder| _ = holder.finish().ok());
}

#[test]
fn off_just_runs_git() {
    let sandbox =
        Sandbox::new(&format!("mode = 'off'\nthrottle_commands = ['log']\n{}", config(""))).with_repo();
    sandbox.shimmed("git clone -q file://$HOME/repo.git x; git -C x log; git -C x push -q origin main:new; $THROTTLE run -- true").ok();
    assert!(["state", "cache", "log"].iter().all(|name| !sandbox.path(name).exists()));
    has(&sandbox.throttle(&["status"]).ok(), "OFF: ");
}

#[test]
fn a_change_of_mode_lets_waiters_go() {
    for mode in ["observe", "off"] {
        let sandbox = Sandbox::new(&format!("fetch_ticket = 'pack'\n{}", fixed(1))).with_repo();
        let _holder = sandbox.hold("hosting");
        let (jobs, mut clone) =
            ([0; 4].map(|_| sandbox.waiter()), sandbox.enqueue(&mut sandbox.clone_to("x")));
        sandbox.configure(&format!("mode = '{mode}'\n{}", fixed(1)));
        jobs.iter().for_each(Process::await_in);
        clone.wait().ok();
    }
}

#[test]
fn a_pack_that_meets_a_ceiling_is_ended_and_its_client_reads_which() {
    let cases = [
        (
            "max_memory = '12MiB'",
            "exec \"$@\" --no-reuse-object",
            "more memory than the server allows (max_memory is 12 MiB)",
        ),
        (
            "max_time = '1s'",
            "\"$@\" | head -c 100000; exec sleep 600",
            "more time than the server allows (max_time is 1s)",
        ),
    ];
    let sandbox = Sandbox::new("").with_repo();
    sandbox.sh("git clone -q --bare repo.git small.git; cd work; head -c 30000000 /dev/urandom > big; git add .; git -c core.compression=0 commit -qm big
        git -c pack.compression=0 push -q ../repo.git main; git config --global uploadpack.packObjectsHook $HOME/hook").ok();
    for (ceiling, hook, line) in cases {
        for base in [String::new(), fixed(2), config("")] {
            sandbox.configure(&format!("operation.{ceiling}\n{base}"));
            sandbox.script("hook", hook);
            let result = sandbox.clone_to("x").finish();
            assert_ne!(result.code, 0);
            has(&result.err, line);
            lacks(&result.err, "corrupt");
            sandbox.await_count("hosting", "running", 0);
            assert!(files(&sandbox, "pack").is_empty());
        }
    }
    sandbox.configure("operation = { max_memory = '12MiB', max_time = '1m' }");
    sandbox.script("hook", "exec \"$@\"");
    sandbox.shimmed("git clone -q file://$HOME/small.git small").ok();
}

#[test]
fn watching_a_pack_does_not_hide_its_stall() {
    let sandbox = Sandbox::new("operation.max_memory = '1GiB'\nhosting.stall.after = '1s'").with_big_repo();
    let mut stopped = sandbox.shim("git-upload-pack").arg("repo.git").start_piped();
    stopped.send(sandbox.clone_request());
    sandbox.await_count("hosting", "stalled", 1);
}

#[test]
fn listed_commands_take_a_ticket_and_others_do_not() {
    let sandbox =
        Sandbox::new(&format!("throttle_commands = ['archive', 'bundle']\n{}", fixed(1))).with_repo();
    sandbox.throttle(&["pause"]).ok();
    let scripts =
        ["git -C repo.git archive main | cksum", "git --git-dir=repo.git bundle create -q - main | cksum"];
    let mut waiters = scripts.map(|script| sandbox.enqueue(&mut sandbox.shimmed(script)));
    sandbox.shimmed("git -C work log -- archive; git -C work status").ok();
    let queue = sandbox.pool("hosting")["waiters"].take();
    assert_eq!([&queue[0]["service"], &queue[1]["service"]], ["archive", "bundle"]);
    assert!([0, 1].iter().all(|&index| queue[index]["repo"] == sandbox.path("repo.git").to_str().unwrap()));
    sandbox.throttle(&["resume"]).ok();
    waiters
        .iter_mut()
        .zip(scripts)
        .for_each(|(waiter, script)| assert_eq!(waiter.wait().ok(), sandbox.sh(script).ok()));
    // One that a holder starts rides on its ticket.
    sandbox.shimmed("$THROTTLE run -- git -C repo.git archive main >/dev/null").ok();
    sandbox.configure("throttle_commands = ['daemon']");
    has(
        &sandbox.throttle(&["config"]).finish().err,
        ":1: throttle_commands = [daemon]: what that command serves",
    );
}

#[test]
fn a_flood_of_heavy_archives_queues_while_a_clone_runs() {
    let sandbox =
        Sandbox::new("throttle_commands = ['archive']\nhosting.adaptive.limit = { min = 2, max = 2 }")
            .with_repo();
    sandbox.sh("git config --global tar.slow.command 'while [ -d $HOME ]; do :; done'").ok();
    let _crawlers =
        [0; 12].map(|_| sandbox.shimmed("exec git -C repo.git archive --format=slow main").start());
    until("they have proved heavy, and the rest wait", || {
        let pool = sandbox.pool("hosting");
        pool["waiters"][2]["cost"] == "heavy" && pool["holders"][0]["cost"] == "heavy"
    });
    sandbox.clone_to("x").ok();
}
