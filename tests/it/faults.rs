//! After each fault, git is still served, nothing hangs, and throttling resumes by itself.

use std::fs;

use crate::support::*;

fn one_ticket() -> Sandbox {
    Sandbox::new(&format!("log = '$HOME/log'\n{}", fixed(1)))
}

/// The limit of one holds, and the ticket passes on.
#[track_caller]
pub fn throttles(sandbox: &Sandbox) {
    let mut holder = sandbox.hold("hosting");
    let mut waiter = sandbox.waiter();
    assert!(!waiter.is_in());
    holder.finish();
    waiter.finish().ok();
}

fn in_namespace(sandbox: &Sandbox, flags: &str, script: &str) -> std::process::Command {
    let mut command = sandbox.command("unshare");
    command.args(flags.split(' ')).args(["sh", "-ec", script]);
    command
}

const JOB: &str = "exec $THROTTLE run -- sh -c 'echo in; exec cat'";

#[test]
fn a_zombie_holds_no_ticket() {
    let sandbox = one_ticket();
    let (holder, waiter) = (sandbox.hold("hosting"), sandbox.waiter());
    holder.signal(Signal::SIGKILL);
    waiter.await_in();
    until("it is a zombie", || state_of(holder.pid()) == Some('Z'));
}

#[test]
fn a_reused_pid_holds_no_ticket_and_covers_no_children() {
    needs!("root");
    let sandbox = Sandbox::new(&format!("{}hosting.timeout = 0", fixed(1)));
    // Process 100 holds a ticket and ends. In a later clock tick another gets its pid, and starts work of its own.
    let script = r#"as_100() { echo 99 > /proc/sys/kernel/ns_last_pid; "$@"; }
        mkfifo up; $THROTTLE run --pool refs -- sh -c 'echo > up; exec sleep 600' & read x < up
        as_100 $THROTTLE run -- sh -c 'echo $$'
        read tick x < /proc/uptime; until read now x < /proc/uptime; [ $now != $tick ]; do :; done
        as_100 sh -c 'echo $$; $THROTTLE run -- echo served; true'"#;
    assert_eq!(in_namespace(&sandbox, "-pf --mount-proc", script).ok(), "100\n100\nserved\n");
    assert_eq!(sandbox.count("hosting", "admitted"), 2);
}

#[test]
fn a_killed_or_stopped_watcher_or_waiter_is_passed_over() {
    // The first to wait is the watcher.
    for (fault, victims) in [(Signal::SIGKILL, 1), (Signal::SIGSTOP, 1), (Signal::SIGSTOP, 2)] {
        let sandbox = one_ticket();
        let mut holder = sandbox.hold("hosting");
        let mut waiters = [0; 3].map(|_| sandbox.waiter());
        waiters[..victims].iter().for_each(|victim| victim.signal(fault));
        holder.finish();
        waiters[victims].await_in();
        if fault == Signal::SIGSTOP {
            waiters[0].signal(Signal::SIGCONT);
            until("it has woken, and waits", || waiters[0].err().contains("place"));
            assert!(!waiters[0].is_in());
            waiters[victims].finish();
            waiters[0].await_in();
        }
    }
}

#[test]
fn damaged_state_under_a_live_queue_is_rebuilt_without_losing_the_holder() {
    let damages = [
        ": > state/table.v4; : > state/labels.v4",
        "truncate -s 49264 state/table.v4",
        "head -c 50000 /dev/urandom | dd of=state/table.v4 conv=notrunc",
        "dd if=/dev/zero of=state/table.v4 bs=128 seek=384 count=3 conv=notrunc",
        "printf '\\007' | dd of=state/table.v4 bs=1 seek=8 conv=notrunc",
        "rm state/table.v4 state/sampler",
        "rm state/wake.*",
    ];
    for damage in damages {
        let sandbox = one_ticket();
        let mut holder = sandbox.hold("hosting");
        let mut waiters = [0; 3].map(|_| sandbox.waiter());
        sandbox.sh(damage).ok();
        until(damage, || ["running", "queued"].map(|field| sandbox.count("hosting", field)) == [1, 3]);
        assert!(waiters.iter().all(|waiter| !waiter.is_in()), "{damage}");
        waiters.iter_mut().for_each(|waiter| _ = waiter.child.stdin.take());
        holder.finish();
        waiters.iter_mut().for_each(|waiter| _ = waiter.wait().ok());
        throttles(&sandbox);
        assert_eq!(sandbox.logged("fault").len(), 0, "{damage}");
    }
}

#[test]
fn a_deleted_state_folder_forgets_its_holders_but_not_its_waiters() {
    for damage in ["mv state gone; rm -r gone", "rm state/tickets"] {
        let sandbox = one_ticket().with_repo();
        let _holder = sandbox.shim("git-upload-pack").arg("repo.git").start_piped();
        sandbox.await_count("hosting", "running", 1);
        let mut waiters = [0; 3].map(|_| sandbox.waiter());
        sandbox.sh(damage).ok();
        until(damage, || {
            waiters.iter().filter(|waiter| waiter.is_in()).count() == 1
                && sandbox.count("hosting", "queued") == 2
        });
        waiters.iter_mut().for_each(|waiter| _ = waiter.child.stdin.take());
        waiters.iter_mut().for_each(|waiter| _ = waiter.wait().ok());
        throttles(&sandbox);
    }
}

#[test]
fn a_full_or_read_only_state_folder_lets_git_run_until_it_is_mended() {
    needs!("root");
    let cases = [
        ("size=64k", "cat /dev/zero > state/filler || true", "rm state/filler"),
        ("ro", "", "mount -o remount,rw state"),
    ];
    for (options, fault, mend) in cases {
        let sandbox = one_ticket().with_repo();
        let script = format!(
            "mkdir state; mount -t tmpfs -o mode=700,{options} state state; {fault}
            shims/git clone -q file://$HOME/repo.git x; {mend}
            shims/git clone -q file://$HOME/repo.git y"
        );
        in_namespace(&sandbox, "-m", &script).ok();
        let outcomes: Vec<_> =
            sandbox.logged("decision").iter().map(|line| line["outcome"].clone()).collect();
        assert_eq!(
            outcomes.split_last(),
            Some((&"admitted".into(), &vec!["error".into(); outcomes.len().max(2) - 1][..]))
        );
    }
}

#[test]
fn state_from_before_a_reboot_holds_no_tickets_and_no_pause() {
    let machine = Machine::new();
    machine.set("sys/kernel/random/boot_id", "one");
    let sandbox = Sandbox::new(&format!("{}{}hosting.interval = '100ms'", machine.config(), fixed(1)));
    let before = (sandbox.hold("hosting"), sandbox.waiter());
    sandbox.throttle(&["pause"]).ok();
    drop(before);
    machine.set("sys/kernel/random/boot_id", "two");
    throttles(&sandbox);
}

#[test]
fn a_clock_that_leaps_forward_and_back_breaks_no_limit() {
    needs!("root");
    let sandbox = one_ticket();
    let from_the_future = || in_namespace(&sandbox, "-Tf --monotonic 86400", JOB);
    let mut holder = from_the_future().start();
    holder.await_in();
    let mut waiters = vec![sandbox.waiter(), sandbox.enqueue(&mut from_the_future()), sandbox.waiter()];
    holder.finish();
    // With two clocks at once the order may suffer, but not the limit.
    while !waiters.is_empty() {
        until("one is let in", || waiters.iter().any(Process::is_in));
        let mut running: Vec<Process> = waiters.extract_if(.., |waiter| waiter.is_in()).collect();
        assert_eq!(running.len(), 1);
        running[0].finish();
    }
    throttles(&sandbox);
}

#[test]
fn without_pidfd_or_timers_the_queue_still_moves() {
    needs!("strace");
    let sandbox = one_ticket();
    let mut holder = sandbox.hold("hosting");
    // A timer is made only by a process that finds the table locked.
    let mut locker =
        sandbox.sh("exec flock $(ls state/table.* | tail -n 1) sh -c 'echo in; exec cat'").start();
    locker.await_in();
    let crippled =
        JOB.replace("exec $", "exec strace -o trace -e inject=pidfd_open,timer_create:error=ENOSYS $");
    let waiter = sandbox.sh(&crippled).start();
    let has_failed = |call: &str| {
        read_so_far(sandbox.path("trace"))
            .lines()
            .any(|line| line.starts_with(call) && line.ends_with("(INJECTED)"))
    };
    until("it has no timer", || has_failed("timer_create"));
    locker.finish();
    until("it has no pidfd", || has_failed("pidfd_open"));
    assert!(!waiter.is_in());
    holder.finish();
    waiter.await_in();
    assert_eq!(sandbox.logged("fault").len(), 0);
}

#[test]
fn git_is_served_with_hardly_any_descriptors() {
    let cache = "[pack_objects_cache]\nenabled = true\ndir = '$HOME/cache'\nmin_free = 0";
    for mode in ["", "fetch_ticket = 'pack'", cache] {
        let sandbox = Sandbox::new(&format!("{}{mode}", fixed(1))).with_repo();
        let mut results = std::collections::BTreeSet::new();
        for limit in (4..16).chain(40..46) {
            let works = |git: &str| {
                let serve = format!("ulimit -n {limit}; exec {git}");
                let name = format!("{limit}-{}", git.len());
                let clone = format!("git clone -q -u '{serve} upload-pack' file://$HOME/repo.git {name}");
                let push =
                    format!("git -C work push -q --exec='{serve} receive-pack' $HOME/repo.git main:{name}");
                // With too few even for a clone, plain git can hang in a push.
                [clone, push].iter().take_while(|script| sandbox.sh(script).finish().code == 0).count()
            };
            let plain = works("git");
            assert_eq!(works("$HOME/shims/git"), plain, "{limit} descriptors; {mode}");
            results.insert(plain);
        }
        assert!(results.contains(&0) && results.contains(&2));
        throttles(&sandbox);
    }
}

#[test]
fn without_proc_the_limit_holds_and_nested_work_still_rides() {
    needs!("root");
    let sandbox = Sandbox::new("hosting.adaptive.limit = { min = 1, max = 1 }").with_big_repo();
    let blind = |script: &str| in_namespace(&sandbox, "-m", &format!("mount -t tmpfs none /proc; {script}"));
    let holder = blind(&format!("exec $THROTTLE run -- sh -c \"echo in; {SPIN}\"")).start();
    holder.await_in();
    let mut next = sandbox.enqueue(&mut blind(JOB));
    blind("shims/git clone -q file://$HOME/repo.git x").ok();
    assert!(!next.is_in());
    drop(holder);
    next.finish().ok();
    blind("$THROTTLE run -- sh -c '(shims/git clone -q file://$HOME/repo.git y; true); true'").ok();
    assert!(sandbox.path("y/file3").exists());
}

#[test]
fn holders_and_waiters_in_other_pid_namespaces_share_the_limit() {
    needs!("root");
    let sandbox = one_ticket();
    let contained = || in_namespace(&sandbox, "-pf --mount-proc", JOB);
    let mut jobs = vec![contained().start()];
    jobs[0].await_in();
    jobs.extend([sandbox.enqueue(&mut contained()), sandbox.waiter(), sandbox.enqueue(&mut contained())]);
    for next in 1..4 {
        assert!(!jobs[next].is_in());
        jobs[next - 1].finish();
        jobs[next].await_in();
    }
}

#[test]
#[cfg_attr(not(debug_assertions), ignore = "only a debug build can be made to panic")]
fn a_panic_before_exec_follows_on_error() {
    for step in ["configuration", "classification", "admission", "the pack stage"] {
        let sandbox = Sandbox::new("log = '$HOME/log'\nfetch_ticket = 'pack'").with_repo();
        let served = sandbox.clone_to("x").env("GIT_THROTTLE_TEST_PANIC", step).finish();
        assert_eq!((served.code, served.err.as_str()), (0, ""), "{step}");
        if step != "configuration" {
            has(sandbox.logged("fault")[0]["message"].as_str().unwrap(), &format!("panic during {step}"));
            sandbox.configure("on_error = 'refuse'\nfetch_ticket = 'pack'");
            sandbox.clone_to("y").env("GIT_THROTTLE_TEST_PANIC", step).finish().was_refused();
        }
    }
}

#[test]
fn a_config_file_that_is_rewritten_in_place_stops_nothing() {
    let sandbox = one_ticket().with_repo();
    let text = read(sandbox.path("config.toml"));
    let mut clones = ["a", "b", "c", "d"].map(|name| sandbox.clone_to(name).start());
    until("the clones are done", || {
        for length in [0, text.len() - 4, text.len()] {
            fs::write(sandbox.path("config.toml"), &text[..length]).unwrap();
        }
        clones.iter().all(|clone| !alive(clone.pid()))
    });
    clones.iter_mut().for_each(|clone| assert_eq!(clone.wait().code, 0));
    throttles(&sandbox);
}

#[test]
fn a_folder_that_a_stranger_could_have_prepared_is_not_used() {
    needs!("root");
    for (plant, cause) in [
        ("mkdir real; ln -s real state", "symlink"),
        ("mkdir state; chown nobody state", "another account"),
        ("mkdir -m 777 state", "everyone"),
    ] {
        let sandbox = one_ticket().with_repo();
        sandbox.sh(plant).ok();
        sandbox.clone_to("x").env("GIT_THROTTLE_STATE_DIR", sandbox.path("state/")).ok();
        assert_eq!(sandbox.sh("ls state/").ok(), "");
        has(sandbox.logged("fault")[0]["message"].as_str().unwrap(), cause);
    }
}
