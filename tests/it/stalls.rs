//! Holders that stop moving.

use std::io::Read;
use std::time::{Duration, Instant};

use crate::support::*;

fn impatient(more: &str) -> Sandbox {
    Sandbox::new(&format!("{more}\n{}hosting.stall.after = '400ms'", fixed(1)))
}

#[test]
fn others_pass_a_stopped_client_which_finishes_later() {
    for mode in ["", "fetch_ticket = 'pack'"] {
        let sandbox = impatient(mode).with_big_repo().with_gate();
        let mut stopped = sandbox
            .shimmed("exec git clone --progress file://$HOME/repo.git stopped")
            .env("GATE", "g")
            .start();
        sandbox.await_gate("g");
        stopped.signal(Signal::SIGSTOP);
        sandbox.open_gate("g");
        sandbox.clone_to("other").ok();
        assert_eq!(sandbox.pool("hosting")["holders"][0]["state"], "stalled");
        stopped.signal(Signal::SIGCONT);
        stopped.wait().ok();
        sandbox.sh("git -C stopped fsck").ok();
    }
}

#[test]
fn a_clone_gets_past_silent_connections_with_the_default_strategy() {
    let sandbox = Sandbox::new("[hosting]\nadaptive.limit = { min = 2, max = 2 }\nstall.after = '400ms'")
        .with_big_repo();
    let silent = [0; 3].map(|_| sandbox.shim("git-receive-pack").arg("repo.git").start());
    sandbox.await_count("hosting", "admitted", 3);
    sandbox.clone_to("real").ok();
    assert!(silent.iter().all(|connection| alive(connection.pid())));
}

#[test]
fn silent_connections_do_not_use_up_the_refs_pool_that_fetches_enter_by() {
    let sandbox = impatient("fetch_ticket = 'pack'\nrefs.fixed.limit = 1").with_repo();
    let _silent = [0; 2].map(|_| sandbox.shim("git-upload-pack").arg("repo.git").start());
    sandbox.await_count("refs", "admitted", 2);
    sandbox.clone_to("real").ok();
}

pub fn half_a_push(sandbox: &Sandbox) -> Process {
    let tip = sandbox.sh("git init -q --bare empty.git; echo main | git -C repo.git pack-objects -q --revs --stdout > pack; git -C repo.git rev-parse main").ok();
    let command = format!("{} {} refs/heads/main\0report-status", "0".repeat(40), tip.trim());
    let mut push = sandbox.shim("git-receive-pack").arg("empty.git").start();
    push.send(format!("{:04x}{command}0000", command.len() + 4));
    push.send(&std::fs::read(sandbox.path("pack")).unwrap()[..1_000_000]);
    push
}

#[test]
fn others_pass_a_wedged_push_which_counts_again_when_it_moves() {
    let sandbox = impatient("").with_big_repo();
    let mut push = half_a_push(&sandbox);
    sandbox.clone_to("other").ok();
    sandbox.sh("git -C empty.git fsck").ok();
    let pack = std::fs::read(sandbox.path("pack")).unwrap();
    let mut rest = pack[1_000_000..].iter();
    until("it counts again", || {
        push.send([*rest.next().unwrap()]);
        sandbox.count("hosting", "running") == 1
    });
    push.send(rest.as_slice());
    has(&push.wait().ok(), "ok refs/heads/main");
}

#[test]
fn kill_after_ends_a_wedged_push_and_leaves_the_repository_clean() {
    let sandbox = impatient("hosting.stall.kill_after = '1s'").with_big_repo();
    let mut push = half_a_push(&sandbox);
    sandbox.await_count("hosting", "killed", 1);
    has(&push.wait().out, "ng refs/heads/main");
    assert_eq!(sandbox.sh("git -C empty.git fsck; ls empty.git/objects").ok(), "info\npack\n");
}

#[test]
fn only_so_many_are_set_aside() {
    let sandbox = impatient("hosting.stall.max = 2");
    let _idle = [0; 3].map(|_| sandbox.hold("hosting"));
    let fourth = sandbox.waiter();
    until("it has waited five times stall.after", || fourth.err().contains("place 1"));
    assert_eq!(["stalled", "running", "queued"].map(|field| sandbox.count("hosting", field)), [2, 1, 1]);
}

#[test]
fn a_trickle_is_not_a_stall() {
    for mode in ["", "fetch_ticket = 'pack'"] {
        let sandbox =
            Sandbox::new(&format!("{mode}\n{}hosting.stall.after = '1s'", fixed(1))).with_big_repo();
        let mut reader = sandbox.shim("git-upload-pack").arg("repo.git").start_piped();
        reader.send(sandbox.clone_request());
        sandbox.await_count("hosting", "running", 1);
        let (waiter, started) = (sandbox.waiter(), Instant::now());
        until("it has trickled for three times stall.after", || {
            reader.child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            started.elapsed() > Duration::from_secs(3)
        });
        assert!(!waiter.is_in());
        waiter.await_in();
    }
}

#[test]
fn a_busy_child_of_any_thread_is_movement() {
    needs!("/usr/bin/python3");
    let sandbox = impatient("hosting.stall.kill_after = '400ms'");
    let program = "import subprocess, threading
threading.Thread(target=subprocess.run, args=(['sh', '-c', 'echo in; while :; do sleep 0.01; done'],)).start()";
    let holder = sandbox.throttle(&["run", "--", "/usr/bin/python3", "-c", program]).start();
    holder.await_in();
    let waiter = sandbox.waiter();
    until("it has waited five times stall.after", || waiter.is_in() || waiter.err().contains("place 1"));
    assert!(alive(holder.pid()) && !waiter.is_in());
}

#[test]
fn gits_keepalives_are_not_movement() {
    let sandbox = Sandbox::new(&format!("{}hosting.stall.kill_after = '2500ms'", fixed(2))).with_repo();
    let hang = sandbox.script("repo.git/hooks/pre-receive", "exec sleep 600");
    let config =
        format!("receive.keepAlive 1;uploadpack.keepAlive 1;uploadpack.packObjectsHook {}", hang.display());
    config.split(';').for_each(|line| _ = sandbox.sh(&format!("git config --global {line}")).ok());
    let mut hung = [
        sandbox.shimmed("git -C work push file://$HOME/repo.git main:new").start(),
        sandbox.clone_to("x").start(),
    ];
    sandbox.await_count("hosting", "killed", 2);
    has(&hung[0].wait().err, "pre-receive hook declined");
}
