//! A record for each finished operation.

use serde_json::Value;

use crate::cache::{cached, follower};
use crate::support::*;

/// Every record, the oldest first.
pub fn records(sandbox: &Sandbox) -> Vec<Value> {
    until("nothing runs", || ["hosting", "refs"].iter().all(|pool| sandbox.count(pool, "running") == 0));
    let folder = sandbox.json("report")["dir"].take();
    let lines = sandbox.sh(&format!("cat {folder}/*.jsonl")).ok();
    let whole = lines.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let mut records: Vec<Value> = whole.map(|line| serde_json::from_str(line).unwrap()).collect();
    records.sort_by(|a, b| a["time"].as_f64().unwrap().total_cmp(&b["time"].as_f64().unwrap()));
    records
}

fn column(records: &[Value], field: &str) -> Vec<String> {
    records.iter().map(|record| record[field].as_str().unwrap_or("-").to_owned()).collect()
}

#[test]
fn each_kind_of_operation_gets_one_record_and_an_unknown_is_left_out() {
    for config in [String::new(), fixed(2)] {
        let sandbox = Sandbox::new(&format!("log = '$HOME/log'\n{config}")).with_repo();
        let script = "URL=file://$HOME/repo.git; git config --global uploadpack.allowFilter true
            git clone -q $URL a; git clone -q --depth 1 $URL b; git clone -qn --filter=blob:none $URL c; git -C c show main:file1
            git -C work commit -q --allow-empty -m new; git -C work push -q $URL main; git -C a fetch -q; git -C a fetch -q
            git archive --remote=$URL main >/dev/null; $THROTTLE run -- true";
        sandbox.shimmed(script).env("REMOTE_USER", "al\x1b[2Jice").ok();
        let all = records(&sandbox);
        let kinds = [
            "clone",
            "shallow_clone",
            "clone",
            "lazy_fetch",
            "push",
            "fetch",
            "listing",
            "archive",
            "command",
        ];
        assert_eq!(column(&all, "kind"), kinds);
        assert_eq!(column(&all, "end"), [["done"; 6].as_slice(), &["unknown", "done", "unknown"]].concat());
        assert!(
            all[..6]
                .iter()
                .all(|record| record["cpu"].as_f64() > Some(0.0) && record["duration"].is_number())
        );
        assert!(
            all[0]["bytes"].as_u64() > Some(300) && all[0]["memory"].as_u64() > Some(1 << 20),
            "{}",
            all[0]
        );
        assert!([&all[6], &all[8]].iter().all(|record| record["cpu"] != 0.0 && record["bytes"].is_null()));
        assert!(all[7]["bytes"].as_u64() > Some(10_000));
        assert_eq!([&all[0]["client"], &all[0]["class"]], ["al\\u{1b}[2Jice", "default"]);
        assert_eq!(all[0]["id"], sandbox.logged("decision")[0]["operation"]);
        assert_eq!(sandbox.logged("operation")[0]["record"], all[0]);
        let report = sandbox.throttle(&["report", "--by", "kind"]).ok();
        has(report.lines().find(|line| line.starts_with("push")).unwrap(), "        ? ");
        assert!(!sandbox.throttle(&["report"]).ok().contains('\x1b'));
    }
}

#[test]
fn a_fetchs_cpu_time_is_the_kernels_own_count() {
    for config in [String::new(), fixed(2)] {
        let sandbox = Sandbox::new(&config).with_repo();
        sandbox.sh("cd work; for n in $(seq 6); do seq $n 100000 | shuf > f$n; done; git add .; git commit -qm big; git push -q ../repo.git main").ok();
        // The first request pays for setting the pool up, and that is not the fetch's.
        sandbox.sh("shims/git-upload-pack --advertise-refs repo.git").ok();
        let script = "TIMEFORMAT='%U %S'; time shims/git-upload-pack repo.git > reply";
        let said = sandbox.command("bash").args(["-c", script]).fed(sandbox.clone_request()).err;
        let kernel: f64 = said.split_whitespace().map(|part| part.parse::<f64>().unwrap()).sum();
        let record = records(&sandbox).remove(1);
        assert!((record["cpu"].as_f64().unwrap() / kernel - 1.0).abs() < 0.15, "{kernel}: {record}");
        let share =
            record["bytes"].as_f64().unwrap() / sandbox.path("reply").metadata().unwrap().len() as f64;
        assert!((0.99..1.0).contains(&share), "{share}");
    }
}

#[test]
fn a_heavy_push_shows_as_heavy_on_an_idle_server_and_so_does_its_gc() {
    for (autogc, is_exact) in [("true", true), ("false", false)] {
        let sandbox = Sandbox::new("").with_repo();
        let script = format!(
            "git -C repo.git config receive.autogc {autogc}; git -C repo.git repack -qd; git -C repo.git config gc.autoPackLimit 1
            cd work; for n in $(seq 120); do seq $n 40000 > f$n; done; git add .; git commit -qm big; git push -q file://$HOME/repo.git main"
        );
        sandbox.shimmed(&script).ok();
        until("all is recorded", || records(&sandbox).len() == 1 + usize::from(is_exact));
        let all = records(&sandbox);
        assert_eq!(column(&all, "kind"), ["push", "gc"][..all.len()]);
        assert!(all.iter().all(|record| record["cpu"].as_f64() > Some(0.02)), "{all:?}");
        assert_eq!(all[0]["at_least"].is_null(), is_exact);
    }
}

#[test]
fn a_shared_pack_is_counted_once() {
    let sandbox = cached("");
    sandbox.script(
        "gate",
        &read(sandbox.path("gate"))
            .replace("exec ", "head -c 200000000 /dev/zero | md5sum >/dev/null; exec "),
    );
    let first = sandbox.gated_clone("first");
    sandbox.await_gate("first");
    let mut clones = [first, follower(&sandbox, "b"), follower(&sandbox, "c")];
    sandbox.open_gate("first");
    clones.iter_mut().for_each(|clone| _ = clone.wait().ok());
    let all = records(&sandbox);
    let mut results = column(&all, "cache");
    results.sort();
    assert_eq!(results, ["hit", "hit", "miss"]);
    let built = all.iter().find(|record| record["cache"] == "miss").unwrap();
    assert_eq!(
        all.iter()
            .filter(|record| record["cpu"].as_f64() > built["cpu"].as_f64().map(|cpu| cpu / 2.0))
            .count(),
        1
    );
    assert_eq!(sandbox.json("report")["total"]["operations"], 3);
}

#[test]
fn a_record_says_how_its_operation_ended() {
    for base in
        [format!("fetch_ticket = 'pack'\n{}", fixed(2)), fixed(2), fixed(2) + &crate::cache::config("")]
    {
        let sandbox = Sandbox::new(&base).with_repo().with_gate();
        let count = |records: Vec<Value>| {
            records.into_iter().filter(|record| record["extra"].is_null()).collect::<Vec<_>>()
        };
        let holders = [sandbox.hold("hosting"), sandbox.hold("hosting")];
        let mut waiter = sandbox.enqueue(&mut sandbox.clone_to("waits"));
        until("it has waited", || sandbox.pool("hosting")["waiters"][0]["seconds"].as_f64() > Some(0.3));
        sandbox.configure(&format!("hosting.timeout = 0\n{base}"));
        waiter.wait().was_refused();
        drop(holders);
        sandbox.configure(&base);

        let mut cancelled = sandbox.gated_clone("cancelled");
        sandbox.await_gate("cancelled");
        sandbox.throttle(&["cancel", "--repo", "repo"]).ok();
        cancelled.wait();
        sandbox.await_count("hosting", "running", 0);
        sandbox.configure(&format!("operation.max_time = '100ms'\n{base}"));
        sandbox.gated_clone("slow").wait();
        sandbox.script("gate", "exit 1");
        sandbox.clone_to("x").finish();
        sandbox.throttle(&["block", "--repo", "repo"]).ok();
        sandbox.clone_to("x").finish();
        let all = count(records(&sandbox));
        assert_eq!(
            column(&all[2..], "end"),
            ["timeout", "cancelled", "ceiling", "failed", "blocked"],
            "{base}"
        );
        assert!(all[2]["wait"].as_f64() > Some(0.3) && all[2]["waited_for"] == "limit", "{}", all[2]);
    }
}

#[test]
fn history_is_private_bounded_and_outlives_the_pool() {
    let sandbox = Sandbox::new("").with_repo();
    sandbox.shimmed("umask 0; git clone -q file://$HOME/repo.git x; rm -r state").ok();
    let report = sandbox.json("report");
    assert_eq!(report["total"]["operations"], 1);
    assert_eq!(sandbox.sh(&format!("stat -c %a {}", report["dir"])).ok(), "700\n");
    assert_eq!(Sandbox::new("").json("report")["total"]["operations"], 0);

    sandbox.configure("history = { dir = '$HOME/history', max_size = '16KiB', max_age = '2d' }");
    sandbox.sh("mkdir -m 700 history; echo > history/notes.jsonl; echo > history/2020-01-01.jsonl; touch -d '3 days ago' history/*").ok();
    sandbox.sh("for n in $(seq 200); do REMOTE_USER=$n $THROTTLE run -- true; done").ok();
    let rows = sandbox.json("report")["rows"].to_string();
    assert!(rows.contains("\"200\"") && !rows.contains("\"1\""), "{rows}");
    let size: u64 = sandbox
        .sh("[ ! -e history/2020-01-01.jsonl ]; rm history/notes.jsonl; cat history/* | wc -c")
        .ok()
        .trim()
        .parse()
        .unwrap();
    assert!((8 << 10..=16 << 10).contains(&size), "{size}");

    sandbox.configure("history = { dir = '$HOME/none', enabled = false }");
    sandbox.clone_to("y").ok();
    assert!(!sandbox.path("none").exists());
    has(&sandbox.throttle(&["report"]).finish().err, "history.enabled is false");
}

#[test]
fn a_torn_line_costs_one_record_and_an_unusable_disk_no_clone() {
    needs!("root");
    let sandbox = Sandbox::new("history.dir = '$HOME/history'\nlog = '$HOME/log'").with_repo();
    sandbox.shimmed("git clone -q file://$HOME/repo.git a; truncate -s -20 history/*; git clone -q file://$HOME/repo.git b").ok();
    let report = sandbox.json("report");
    assert_eq!([&report["total"]["operations"], &report["damaged_lines"]], [1, 1]);
    for options in ["size=4k", "ro"] {
        let script = format!(
            "mount -t tmpfs -o {options},mode=700 disk history; head -c 9000 /dev/zero 2>/dev/null >history/fill || :; rm -rf x; shims/git clone -q file://$HOME/repo.git x 2>&1"
        );
        assert_eq!(sandbox.command("unshare").args(["-m", "sh", "-ec", &script]).ok(), "");
    }
    has(sandbox.logged("fault")[0]["message"].as_str().unwrap(), "no history is kept");
}

#[test]
fn a_finished_clone_teaches_the_scheduler_its_cost() {
    let sandbox = Sandbox::new("hosting.adaptive.limit = { min = 1, max = 1 }\nhosting.stall.after = 'off'")
        .with_repo();
    sandbox.script("hook", "head -c 100000000 /dev/zero | sha256sum >/dev/null; exec \"$@\"");
    sandbox.sh("git config --global uploadpack.packObjectsHook $HOME/hook").ok();
    sandbox.clone_to("first").ok();
    let _holders = ["one", "two"].map(|name| sandbox.spin_as(name));
    let admitted = sandbox.count("hosting", "admitted");
    let _second = sandbox.enqueue(&mut sandbox.clone_to("second"));
    assert_eq!(sandbox.count("hosting", "admitted"), admitted, "it was not started");
}

#[test]
fn a_flood_of_refusals_displaces_no_other_record_and_the_report_says_what_it_lacks() {
    let sandbox = Sandbox::new("history = { dir = '$HOME/history', max_size = '32KiB' }");
    let people = "for n in $(seq 40); do REMOTE_USER=alice $THROTTLE run -- true; done; $THROTTLE report";
    sandbox.sh(people).ok();
    let flood = "$THROTTLE block --client bot; for n in $(seq 400); do REMOTE_USER=bot $THROTTLE run -- true || true; done";
    sandbox.sh(flood).ok();
    assert!(sandbox.sh("cat history/*.jsonl").ok().len() <= 32 << 10);
    let report = |flags: &str| {
        sandbox.sh(&format!("$THROTTLE report --since 7d {flags} | xargs -0 echo | tr -s '\\n ' '  '")).ok()
    };
    has(&report("--client alice"), "40 operations");
    has(&report(""), "The history begins at ");
    has(&report(""), "Refusals before ");
    let json = sandbox.json("report");
    assert!(
        json["begins"].as_f64() <= json["refusals_begin"].as_f64()
            && json["total"]["refused"].as_u64() > Some(10)
    );

    let old = r#"{"version":1,"id":"1","time":1,"client":"a","class":"default","repo":"","kind":"clone","end":"done","wait":0}"#;
    write(sandbox.path("history/2001-01-01.jsonl"), format!("{old}\n"));
    lacks(&report(""), "The history begins at ");
    has(&sandbox.sh("$THROTTLE report --since 60d").ok(), "The history begins at ");
}
