//! Taking over from the released version, which `tests/run` builds from this project's history.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::Value;

use crate::support::*;

const RELEASED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/release-0d72198/bin/git-throttle");
/// It wrote version 1 of the history, the blocks and `enable`'s journal.
const EARLIER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/release-66be0f7/bin/git-throttle");
const CACHE: &str = "[pack_objects_cache]\nenabled = true\ndir = '$HOME/cache'\nmin_free = 0\n";

/// A sandbox whose shims lead to `bin/git-throttle`, which is the released binary until [`upgrade`].
fn released(config: &str) -> Sandbox {
    let sandbox = Sandbox::new(config).with_repo();
    sandbox
        .sh(&format!("rm -r shims; mkdir bin; cp {RELEASED} bin; bin/git-throttle install-shims shims"))
        .ok();
    sandbox
}

fn upgrade(sandbox: &Sandbox) {
    sandbox
        .sh("cp $THROTTLE bin/new; mv bin/new bin/git-throttle; bin/git-throttle install-shims shims")
        .ok();
}

fn old(sandbox: &Sandbox, arguments: &str) -> Command {
    sandbox.sh(&format!("exec {RELEASED} {arguments}"))
}

fn old_job(sandbox: &Sandbox) -> Process {
    old(sandbox, "run -- sh -c 'echo in; exec cat'").start()
}

fn await_old_queue(sandbox: &Sandbox, length: u64) {
    until("the old version has its waiters", || {
        let status: Value = serde_json::from_str(&old(sandbox, "status --json").ok()).unwrap();
        status["pools"]["hosting"]["queued"] == length
    });
}

#[test]
fn an_upgrade_under_load_keeps_the_limit_and_the_pause_and_removes_the_old_files() {
    needs!(RELEASED);
    let sandbox = released(&fixed(1));
    sandbox.shimmed("git clone -q file://$HOME/repo.git x").ok();
    let mut holder = old_job(&sandbox);
    holder.await_in();
    let mut waiters = vec![old_job(&sandbox), old_job(&sandbox)];
    await_old_queue(&sandbox, 2);
    old(&sandbox, "pause").ok();
    upgrade(&sandbox);

    assert_eq!(sandbox.count("hosting", "running"), 1);
    waiters.extend([sandbox.waiter(), sandbox.waiter()]);
    assert_eq!(sandbox.pool("hosting")["waiters"][0]["waiting_for"], "pause");
    holder.finish();
    sandbox.await_count("hosting", "running", 0);
    assert!(!waiters.iter().any(Process::is_in));

    // One ticket passes through the waiters of both versions.
    sandbox.throttle(&["resume"]).ok();
    while !waiters.is_empty() {
        until("one is let in", || waiters.iter().any(Process::is_in));
        sandbox.await_count("hosting", "running", 1);
        let mut running: Vec<Process> = waiters.extract_if(.., |waiter| waiter.is_in()).collect();
        assert_eq!(running.len(), 1);
        running[0].finish();
    }
    lacks(&sandbox.sh("ls state | grep -v classes.v3").ok(), ".v3");
}

#[test]
fn a_fetch_that_began_before_the_upgrade_gets_its_pack_through_the_operators_hook() {
    needs!(RELEASED);
    let sandbox = released(&format!("fetch_ticket = 'pack'\n{}", fixed(1))).with_gate();
    let mut fetch = sandbox.shim("git-upload-pack").arg("repo.git").env("GATE", "g").start();
    until("git speaks", || fetch.out().contains("refs/heads/main"));
    upgrade(&sandbox);
    fetch.send(sandbox.clone_request());
    sandbox.await_gate("g");
    assert_eq!(["refs", "hosting"].map(|pool| sandbox.count(pool, "running")), [0, 1]);
    sandbox.open_gate("g");
    has(&fetch.wait().ok(), "PACK");
}

#[test]
fn each_earlier_versions_history_and_blocks_are_still_read_and_its_packs_removed() {
    needs!(RELEASED, EARLIER);
    for binary in [RELEASED, EARLIER] {
        let sandbox = released(CACHE).with_gate();
        sandbox.sh(&format!("cp {binary} bin")).ok();
        let old = |arguments: &str| sandbox.sh(&format!("exec {binary} {arguments}"));
        sandbox.clone_to("before").ok();
        old("block --client eve").ok();
        until("the builder has ended", || old("status").ok().matches("0 running").count() == 3);
        let report =
            |mut command: Command| serde_json::from_str::<Value>(&command.ok()).unwrap()["rows"].take();
        let before = report(old("report --json"));
        upgrade(&sandbox);
        assert_eq!(report(sandbox.throttle(&["report", "--json"])), before);
        sandbox.sh("cp -a cache old; touch -d '6 minutes ago' cache/*/*").ok();
        sandbox.clone_to("after").ok();
        until("the old pack has gone", || crate::cache::files(&sandbox, "pack").len() == 1);
        sandbox.await_count("hosting", "running", 0);
        sandbox.sh("rm -r cache; mv old cache").ok();
        // The block is on disk by now.
        let after_a_reboot = sandbox.sh("mv state gone; REMOTE_USER=eve $THROTTLE run -- true").finish();
        has(&after_a_reboot.err, "blocked");
        has(&sandbox.throttle(&["cache", "clear", "re*"]).finish().out, "removed 1 entries");
    }
}

#[test]
fn what_each_earlier_version_has_enabled_is_disabled() {
    needs!(RELEASED, EARLIER, "root", "sshd", "ip");
    for binary in [RELEASED, EARLIER] {
        let guest = Guest::with_program("", binary.as_ref());
        crate::hosts::enable::unshared(&guest);
        let _sshd = crate::hosts::ssh::sshd(&guest, "");
        let before = crate::hosts::enable::state(&guest);
        let install = "/mnt/project/install.sh --binary";
        let enable = format!(
            "{install} /mnt/git-throttle; git-throttle enable ssh --yes --cache; {install} /mnt/binary"
        );
        for disable in ["git-throttle disable", "git-throttle disable ssh"] {
            has(&guest.sh(&format!("{enable}; git-throttle disable gitea")).ok(), "has changed nothing");
            guest.sh(disable).ok();
            assert_eq!(crate::hosts::enable::state(&guest), before);
        }
    }
}

#[test]
fn a_server_is_upgraded_under_load_with_its_history_blocks_pause_and_journal_and_no_clone_fails() {
    needs!(RELEASED, "root", "sshd", "ip");
    let guest = Guest::with_program("", RELEASED.as_ref());
    crate::hosts::enable::unshared(&guest);
    let sshd = crate::hosts::ssh::sshd(&guest, "");
    let untouched = crate::hosts::enable::state(&guest);
    let install = "/mnt/project/install.sh --binary";
    guest.sh(&format!("{install} /mnt/git-throttle; git-throttle enable ssh --yes --cache; git-throttle block --client eve")).ok();
    until("sshd is back", || sshd.err().matches("Server listening").count() == 2);
    let url = crate::hosts::ssh::URL;
    let mut runners = [1, 2, 3].map(|number| {
        guest
            .sh(&format!(
                "until [ -e stop ]; do rm -rf c{number}; git clone -q {url} c{number}; echo >> done; done"
            ))
            .start()
    });
    let clones = || guest.sh("cat done 2>/dev/null | wc -l").ok().trim().parse::<u64>().unwrap();
    until("some are done", || clones() >= 3);
    guest.sh("git-throttle pause").ok();
    until("all wait", || guest.status()["pools"]["refs"]["queued"] == 3);
    let before = clones();

    guest.sh(&format!("{install} /mnt/binary")).ok();
    let status = guest.status();
    assert!(!status["paused"].is_null() && status["blocks"][0]["pattern"] == "eve", "{status}");
    guest.sh("git-throttle resume").ok();
    until("both versions have served them", || clones() >= before + 6);
    guest.sh("touch stop").ok();
    for runner in &mut runners {
        runner.wait().ok();
    }
    until("each is in the history", || {
        let report: Value =
            serde_json::from_str(&guest.sh("git-throttle report --json --by kind").ok()).unwrap();
        // One that has met both versions adds its costs, and is not counted.
        report["total"]["operations"].as_u64() >= Some(clones() - runners.len() as u64)
    });
    guest.sh("git-throttle disable").ok();
    assert_eq!(crate::hosts::enable::state(&guest), untouched);
}

/// `tests/it/stored/` has config files and a log of format version 1, from 65b1c26.
#[test]
fn the_first_releases_config_files_and_log_are_still_read() {
    let sandbox = Sandbox::new("cpus = 2\nhosting.interval = '100ms'");
    let log = read(project("tests/it/stored/log.jsonl"));
    let limits = |text: &str| -> Vec<Value> {
        let lines = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines
            .filter(|line| line["limit"].is_u64() && line["pool"] != "refs")
            .map(|line| line["limit"].clone())
            .collect()
    };
    assert!(limits(&log).len() > 2);
    assert_eq!(limits(&sandbox.throttle(&["simulate"]).fed(&log).ok()), limits(&log));
    for name in ["config.toml", "busy-ci.toml", "http.toml"] {
        let text = read(project("tests/it/stored").join(name));
        sandbox.configure(&text);
        let settings = sandbox.json("config")["settings"].take();
        let written = settings.as_object().unwrap().values().filter(|setting| setting["source"] == "file");
        assert_eq!(written.count(), text.lines().filter(|line| line.contains(" = ")).count(), "{name}");
    }
}

/// The path of each field in `value`.
fn fields(path: &str, value: &Value, found: &mut BTreeSet<String>) {
    found.insert(path.to_owned());
    match value {
        Value::Object(map) => {
            map.iter().for_each(|(key, inner)| fields(&format!("{path}.{key}"), inner, found))
        }
        Value::Array(items) => items.iter().for_each(|inner| fields(&format!("{path}[]"), inner, found)),
        _ => {}
    }
}

/// Every command, flag, JSON field, config key and metric that `binary` shows with a holder and a waiter.
fn interface(binary: &str) -> BTreeSet<String> {
    let sandbox = Sandbox::new(&format!(
        "log = '$HOME/log'\nhosting.interval = '10ms'\n{}{CACHE}[pack_objects_limiting]",
        fixed(1)
    ));
    let command = |arguments: &str| sandbox.sh(&format!("exec {binary} {arguments}"));
    let out = |arguments: &str| command(arguments).finish().out;
    let mut found = BTreeSet::new();
    let help = out("--help");
    let listed = help.lines().filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let names = listed.filter(|word| word.starts_with(char::is_alphabetic) && *word != "help");
    for name in names.chain(["", "cache clear"]) {
        let words = out(&format!("help {name}"));
        let flags = words.split([' ', ',', '\n']).filter(|word| word.starts_with('-') || word.is_empty());
        found.extend(flags.map(|flag| format!("{name} {flag}")));
    }
    let holder = command("run -- sh -c 'echo in; exec cat'").start();
    holder.await_in();
    let _waiter = command("run -- true").start();
    until("it has a waiter and a sample", || {
        out("status").contains("1 queued") && !sandbox.logged("sample").is_empty()
    });
    out("pause --for 1h");
    for view in ["status --json", "config --json", "doctor --json", "cache --json", "cache --json clear"] {
        fields(view, &serde_json::from_str(&out(view)).unwrap(), &mut found);
    }
    ["decision", "sample"].iter().for_each(|event| fields(event, &sandbox.logged(event)[0], &mut found));
    let metrics = out("metrics");
    let series = metrics.lines().filter(|line| !line.starts_with("# HELP") && !line.contains("_ratio "));
    found.extend(series.map(|line| line.rsplit_once(' ').unwrap().0.to_owned()));
    found.extend(metrics.lines().filter(|line| line.starts_with("# TYPE")).map(str::to_owned));
    found
}

#[test]
fn every_released_command_flag_field_and_metric_still_exists() {
    needs!(RELEASED);
    let (before, now) = (interface(RELEASED), interface(BINARY));
    assert!(
        before.contains("pause --wait")
            && before.contains("status --json.pools.hosting.waiters[].waiting_for")
    );
    assert_eq!(before.difference(&now).collect::<Vec<_>>(), [""; 0]);
}
