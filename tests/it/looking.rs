//! The operator's commands reach the pools in use, and change nothing by a config of their own.

use crate::support::*;

const LOOKS: [&str; 8] =
    ["status", "metrics", "health", "cache", "report", "pause --for 0.001", "resume", "config"];

fn look_with(sandbox: &Sandbox, config: &str) {
    write(sandbox.path("other.toml"), config.replace("$HOME", sandbox.root().to_str().unwrap()));
    for command in LOOKS {
        sandbox.sh(&format!("$THROTTLE --config other.toml {command}")).ok();
    }
    // It fails on a server that only `run` has used.
    has(&sandbox.sh("$THROTTLE --config other.toml doctor").finish().out, "is usable");
}

#[test]
fn another_config_takes_no_record_away_from_the_history() {
    let sandbox = Sandbox::new("history.dir = '$HOME/history'");
    sandbox.throttle(&["run", "--", "true"]).ok();
    look_with(&sandbox, "history.dir = '$HOME/other'");
    assert_eq!(sandbox.json("report")["total"]["operations"], 1);
}

#[test]
fn another_config_grants_nothing_even_while_the_watcher_is_silent() {
    let sandbox = Sandbox::new(&fixed(1));
    let (_holder, waiter) = (sandbox.hold("hosting"), sandbox.waiter());
    waiter.signal(Signal::SIGSTOP);
    until("the watcher has been silent for long", || {
        look_with(&sandbox, &format!("{}hosting.interval = '10ms'", fixed(5)));
        let pool = sandbox.pool("hosting");
        assert_eq!((&pool["running"], &pool["queued"]), (&1.into(), &1.into()));
        pool["waiters"][0]["seconds"].as_f64() > Some(2.0)
    });
}

#[test]
fn another_config_ends_nothing() {
    let sandbox = Sandbox::new(&fixed(1));
    let holder = sandbox.hold("hosting");
    until("it has been idle for long", || {
        look_with(&sandbox, "hosting.stall.after = '10ms'\nhosting.stall.kill_after = '10ms'");
        assert!(alive(holder.pid()) && sandbox.count("hosting", "running") == 1);
        sandbox.pool("hosting")["holders"][0]["seconds"].as_f64() > Some(1.0)
    });
}

#[test]
fn another_config_keeps_the_learnt_limit_and_the_cache() {
    let machine = Machine::new();
    let cache = "[pack_objects_cache]\nenabled = true\ndir = '$HOME/cache'\nmin_free = 0\n";
    let sandbox =
        Sandbox::new(&format!("{}hosting.interval = '50ms'\n{cache}", machine.config())).with_repo();
    sandbox.clone_to("x").ok();
    sandbox.await_count("hosting", "limit", 24);
    sandbox.configure(&format!("{}hosting.interval = '1h'\n{cache}", machine.config()));
    look_with(
        &sandbox,
        &format!("{}{}hosting.interval = '10ms'\n{cache}max_age = 0", machine.config(), fixed(5)),
    );
    assert_eq!(sandbox.count("hosting", "limit"), 24);
    assert_eq!(sandbox.json("cache")["entries"], 1);
    has(&sandbox.sh("$THROTTLE --config other.toml status").ok(), "Clients read another config file");
}

#[test]
fn roots_commands_fail_rather_than_miss_the_pool_in_use() {
    needs!("root", "ip");
    let guest = Guest::new("");
    guest.sh("mv /run/git-throttle /run/shared").ok();
    // Before any request, the pool that git will use cannot be known either.
    has(&guest.sh("git-throttle pause").finish().err, "as the account that serves git");
    guest.sh("runuser -u git -- git-throttle run -- true").ok();
    for command in ["pause --wait", "resume", "status", "metrics", "health", "cache", "doctor"] {
        let result = guest.sh(&format!("git-throttle {command}")).finish();
        assert_eq!(result.code, 1, "{command}");
        has(&(result.out.replace("\n                 ", "") + &result.err), "sudo -u git");
        lacks(&result.out, "git_throttle_running");
    }
    guest.sh("git-throttle --state-dir /dev/shm/git-throttle-0 pause").ok();

    guest.sh("mv /run/shared /run/git-throttle").ok();
    for command in ["status", "pause --wait", "doctor"] {
        let result = guest.sh(&format!("git-throttle {command}")).finish();
        lacks(&(result.out + &result.err), "/dev/shm");
    }
}
