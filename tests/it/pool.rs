//! Tickets and the queue.

use crate::support::*;

#[test]
fn serves_in_order_of_arrival_and_never_over_the_limit() {
    let sandbox = Sandbox::new(&fixed(2));
    let mut jobs = vec![sandbox.hold("hosting"), sandbox.hold("hosting")];
    jobs.extend((0..5).map(|_| sandbox.waiter()));
    for next in 2..jobs.len() {
        assert!(jobs[next..].iter().all(|job| !job.is_in()));
        jobs[next - 2].finish().ok();
        jobs[next].await_in();
        assert_eq!(sandbox.count("hosting", "running"), 2);
    }
}

#[test]
fn a_lower_limit_stops_nothing_and_a_higher_one_lets_waiters_in() {
    let sandbox = Sandbox::new(&fixed(2));
    let (mut first, second) = (sandbox.hold("hosting"), sandbox.hold("hosting"));
    let waiters = [sandbox.waiter(), sandbox.waiter()];
    sandbox.configure(&fixed(1));
    first.finish().ok();
    let pool = sandbox.pool("hosting");
    assert_eq!((&pool["limit"], &pool["running"], &pool["queued"]), (&1.into(), &1.into(), &2.into()));
    sandbox.configure(&fixed(3));
    waiters.iter().for_each(Process::await_in);
    assert!(alive(second.pid()));
}

#[test]
fn the_end_of_a_holder_is_an_event_and_wakes_only_the_next_waiter() {
    needs!("strace");
    // An end that comes while the watcher is awake for its tick is found with no event. So this may take another round.
    until("a holder ends while its watcher sleeps", || {
        let sandbox = Sandbox::new(&fixed(1));
        let holder = sandbox.hold("hosting");
        let traced = |file: &str| {
            sandbox.sh(&format!(
                "exec strace -y -e trace=poll,ppoll -o {file} $THROTTLE run -- sh -c 'echo in; exec cat'"
            ))
        };
        let first = sandbox.enqueue(&mut traced("first"));
        let _others = [sandbox.enqueue(&mut traced("second")), sandbox.waiter()];
        holder.signal(Signal::SIGKILL);
        first.await_in();
        lacks(&read(sandbox.path("second")), "revents=POLLIN");
        read(sandbox.path("first"))
            .lines()
            .any(|poll| poll.contains("pidfd") && poll.contains("revents=POLLIN"))
    });
}

#[test]
fn an_arrival_that_lets_the_watcher_in_takes_over_the_watch_at_once() {
    needs!("strace");
    let sandbox = Sandbox::new(&fixed(1));
    let (_holder, watcher) = (sandbox.hold("hosting"), sandbox.waiter());
    // This arrival has a higher limit, so it is the one that grants the watcher's ticket.
    write(sandbox.path("two.toml"), fixed(2));
    let _arrival = sandbox
        .sh("exec strace -y -e trace=poll,ppoll -e signal=none -o trace $THROTTLE --config two.toml run -- true")
        .start();
    watcher.await_in();
    until("it has slept once", || read_so_far(sandbox.path("trace")).contains('\n'));
    has(read(sandbox.path("trace")).lines().next().unwrap(), "pidfd");
}

/// The kernel may take the CPU from a process that asks for its CPU time.
#[test]
fn nobody_asks_for_a_cpu_time_under_the_lock_of_the_table() {
    needs!("strace");
    let sandbox = Sandbox::new("").with_repo();
    sandbox.shimmed("strace -ffyo trace -e trace=flock,getrusage git clone -q file://$HOME/repo.git x").ok();
    let under_the_lock = sandbox.sh("sed -n '/table.*LOCK_EX/,/table.*LOCK_UN/p' trace.*").ok();
    has(&under_the_lock, "flock");
    lacks(&under_the_lock, "getrusage");
}

#[test]
fn a_script_that_reuses_low_descriptors_keeps_its_ticket() {
    let sandbox = Sandbox::new(&fixed(1));
    let job = sandbox
        .throttle(&["run", "--", "sh", "-c", "exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-; echo in; cat"])
        .start();
    job.await_in();
    assert_eq!(sandbox.count("hosting", "running"), 1);
    // Only a holder that still has its lock can be cancelled.
    sandbox.throttle(&["cancel", "--client", "*"]).ok();
}

/// It closes the ticket's descriptor, as `sudo` and `ssh` do.
const CLOSE_ALL: &str = r#"for fd in $(seq 3 64); do eval "exec $fd>&-"; done"#;

#[test]
fn a_command_that_closes_its_descriptors_keeps_its_ticket_to_its_end() {
    for command in ["run", "cgi"] {
        let sandbox = Sandbox::new(&fixed(1));
        let script = format!("{CLOSE_ALL}; $THROTTLE run -- echo nested >&2; echo in; cat");
        let mut job = sandbox.throttle(&[command, "--", "bash", "-c", &script]).start();
        job.await_in();
        assert_eq!((sandbox.count("hosting", "running"), job.err().as_str()), (1, "nested\n"));
        assert_eq!(sandbox.count("hosting", "admitted"), 1);
        // A page's runner still has the lock.
        if command == "run" {
            let cancel = sandbox.throttle(&["cancel", "--client", "*"]).finish();
            assert_eq!(cancel.code, 1);
            has(&cancel.out, "out of reach");
        }
        let waiter = sandbox.waiter();
        assert!(!waiter.is_in());
        job.finish();
        waiter.await_in();
    }
}

#[test]
fn the_ticket_returns_when_pack_objects_is_killed() {
    let sandbox = Sandbox::new(&fixed(1)).with_big_repo();
    let mut victim = sandbox.shim("git-upload-pack").arg("repo.git").start_piped();
    victim.send(sandbox.clone_request());
    let pack_objects = descendant(victim.pid(), "pack-objects");
    let mut next = sandbox.enqueue(&mut sandbox.clone_to("next"));
    signal(pack_objects, Signal::SIGKILL);
    std::io::copy(victim.child.stdout.as_mut().unwrap(), &mut std::io::sink()).unwrap();
    assert_ne!(victim.wait().code, 0);
    next.wait().ok();
}

#[test]
fn a_daemon_started_under_git_keeps_no_ticket() {
    let sandbox = Sandbox::new(&fixed(1)).with_repo();
    sandbox.script(
        "repo.git/hooks/post-receive",
        "sleep 600 </dev/null >/dev/null 2>&1 &\necho $! > $HOME/sleeper",
    );
    // Once detached, auto-gc runs `git repack`, which this git makes last as a long one would.
    let slow = format!(
        "[ \"$1\" = repack ] || exec {} \"$@\"\necho $$ > $HOME/gc; until [ ! -d $HOME ]; do sleep 0.05; done",
        sandbox.real_git.display()
    );
    sandbox.script("slow/git", &slow);
    sandbox.script("serve", "GIT_EXEC_PATH=$HOME/slow exec $HOME/shims/git-receive-pack \"$@\"");
    sandbox.sh("git -C repo.git repack -qad; git config --global receive.unpackLimit 1; git config --global gc.autoPackLimit 1").ok();
    let push = "cd work; git commit -q --allow-empty -m more; git push -q --receive-pack=$HOME/serve file://$HOME/repo.git main";
    let mut push = sandbox.shimmed(push).start();
    push.finish().ok();
    until("auto-gc has detached", || read_so_far(sandbox.path("gc")).ends_with('\n'));
    sandbox.clone_to("after").ok();
    for daemon in ["sleeper", "gc"] {
        assert!(alive(read(sandbox.path(daemon)).trim().parse().unwrap()), "{daemon}");
    }
    assert_eq!(sandbox.count("hosting", "running"), 0);
}

#[test]
fn a_hook_that_pushes_and_fetches_rides_on_its_ancestors_ticket() {
    for mode in [
        "",
        "fetch_ticket = 'pack'",
        "[pack_objects_limiting]\nmax_concurrency = 1",
        "[pack_objects_cache]\nenabled = true\ndir = '$HOME/cache'\nseed_max_age = 'off'",
    ] {
        let sandbox = Sandbox::new(&format!("{}refs.fixed.limit = 1\n{mode}", fixed(1))).with_repo();
        let hook = "set -e; unset GIT_DIR; $HOME/shims/git push -q file://$HOME/mirror.git main
            $HOME/shims/git clone -q file://$HOME/mirror.git $HOME/copy";
        sandbox.script("repo.git/hooks/post-receive", hook);
        sandbox.shimmed("git init -q --bare mirror.git; cd work; git commit -q --allow-empty -m new; git push -q file://$HOME/repo.git main").ok();
        assert_eq!(sandbox.sh("git -C copy log -1 --format=%s").ok(), "new\n", "{mode}");
        assert_eq!(sandbox.count("hosting", "admitted"), 1);
    }
}

#[test]
fn nesting_goes_by_ancestry_and_not_by_the_environment() {
    let sandbox = Sandbox::new(&format!("{}hosting.timeout = 0", fixed(1)));
    let scrubbed =
        "exec 40>&-; env -i $THROTTLE --config config.toml --state-dir state run -- echo nested; true";
    assert_eq!(sandbox.throttle(&["run", "--", "bash", "-c", &format!("({scrubbed})")]).ok(), "nested\n");

    let holder = sandbox.hold("hosting");
    let stolen = read(format!("/proc/{}/environ", holder.pid()));
    let variables = stolen.split('\0').filter_map(|pair| pair.split_once('='));
    assert_eq!(sandbox.throttle(&["run", "--", "true"]).envs(variables).finish().code, 75);
}

#[test]
fn a_ticket_survives_passing_through_a_second_shim() {
    let sandbox = Sandbox::new(&fixed(1)).with_repo();
    let twice = sandbox.throttle(&["run", "--", "shims/git", "upload-pack", "repo.git"]).start();
    until("git speaks", || twice.out().contains("refs/heads/main"));
    assert_eq!((sandbox.count("hosting", "running"), sandbox.count("hosting", "admitted")), (1, 1));
}

#[test]
fn a_ticket_survives_passing_through_a_pool_that_is_off() {
    let sandbox = Sandbox::new(&fixed(1));
    let job = sandbox
        .sh("exec $THROTTLE run -- $THROTTLE run --pool pack-objects -- sh -c 'echo in; exec cat'")
        .start();
    job.await_in();
    assert_eq!(sandbox.count("hosting", "running"), 1);
}

#[test]
fn turning_a_pool_off_lets_its_waiters_go() {
    let sandbox = Sandbox::new(&format!("{}[pack_objects_limiting]\nmax_concurrency = 1", fixed(1)));
    let _others = [sandbox.hold("hosting"), sandbox.waiter(), sandbox.hold("pack-objects")];
    let waiter = sandbox.job("pack-objects").start();
    sandbox.await_count("pack-objects", "queued", 1);
    sandbox.configure(&fixed(1));
    waiter.await_in();
}

#[test]
fn a_full_queue_refuses_and_waiters_that_hang_up_never_start_git() {
    let sandbox = Sandbox::new(&format!("git = '$HOME/fake'\n{}hosting.queue.max = 3", fixed(1)));
    sandbox.script("fake", "echo ran >> $HOME/ran");
    let mut holder = sandbox.hold("hosting");
    let mut waiters: Vec<Process> =
        (0..3).map(|_| sandbox.shim("git-upload-pack").arg("x").start_piped()).collect();
    sandbox.await_count("hosting", "queued", 3);

    let refused = sandbox.shim("git-upload-pack").arg("x").start().wait();
    assert_eq!(refused.code, 75);
    assert_eq!(usize::from_str_radix(&refused.out[..4], 16), Ok(refused.out.len()));
    has(&refused.out, "ERR git-throttle: the server is busy (the queue is full); retry in ");

    waiters[0].child.stdout.take();
    waiters[1].child.stdin.take();
    waiters[2].signal(Signal::SIGKILL);
    waiters.iter_mut().for_each(|waiter| assert_ne!(waiter.wait().code, 0));
    let fresh = [sandbox.waiter(), sandbox.waiter(), sandbox.waiter()];
    holder.finish();
    fresh[0].await_in();
    assert!(!sandbox.path("ran").exists());
    assert_eq!((sandbox.count("hosting", "departed"), sandbox.count("hosting", "refused")), (3, 1));
}

#[test]
fn a_request_that_was_sent_whole_is_not_taken_for_a_hang_up() {
    let sandbox = Sandbox::new(&fixed(1)).with_repo();
    let mut holder = sandbox.hold("hosting");
    let mut client = sandbox.enqueue(sandbox.shim("git-upload-pack").arg("repo.git"));
    client.send(sandbox.clone_request());
    client.child.stdin.take();
    until("it is still there after two seconds", || client.err().contains("place 1"));
    holder.finish();
    has(&client.wait().ok(), "PACK");
}

#[test]
fn a_time_out_is_readable_in_every_client() {
    let sandbox = Sandbox::new(&format!("{}hosting.timeout = '50ms'", fixed(1))).with_repo();
    let _holder = sandbox.hold("hosting");
    for protocol in [0, 2] {
        for command in [
            "clone file://$HOME/repo.git x",
            "-C work push file://$HOME/repo.git main:x",
            "archive --remote=repo.git main",
        ] {
            let client = sandbox.shimmed(&format!("git -c protocol.version={protocol} {command}")).finish();
            client.was_refused();
            has(&client.err, "remote error: git-throttle: the server is busy (timed out after ");
        }
    }
    let run = sandbox.throttle(&["run", "--", "true"]).finish();
    run.was_refused();
    assert_eq!((run.code, run.out.as_str()), (75, ""));
}

#[test]
fn a_waiter_is_told_its_place_and_then_told_again() {
    let sandbox = Sandbox::new(&fixed(1)).with_repo();
    let (mut holder, _first) = (sandbox.hold("hosting"), sandbox.waiter());
    let second = sandbox.enqueue(&mut sandbox.clone_to("second"));
    until("it is told", || second.err().contains("place 2 of 2 in the queue"));
    holder.finish();
    until("it is told again", || second.err().contains("place 1 of 1 in the queue"));
}

#[test]
fn on_error_decides_when_the_pool_is_unusable() {
    let sandbox = Sandbox::new("log = '$HOME/log'").with_repo();
    write(sandbox.path("state"), "not a folder");
    let allowed = sandbox.clone_to("one").finish();
    assert_eq!((allowed.code, allowed.err.as_str()), (0, ""));
    has(sandbox.logged("fault")[0]["message"].as_str().unwrap(), "running unthrottled: cannot open");

    sandbox.configure("on_error = 'refuse'");
    let refused = sandbox.clone_to("two").finish();
    refused.was_refused();
    lacks(&refused.err, "state");
    std::fs::remove_file(sandbox.path("state")).unwrap();
    has(&sandbox.throttle(&["metrics"]).ok(), "git_throttle_unthrottled_total 1\n");
}
