//! `report`: each finding comes of its cause, and goes with its fix. And the dashboard.

use serde_json::Value;

use crate::history::records;
use crate::support::*;

pub fn finding(sandbox: &Sandbox, topic: &str) -> Option<Value> {
    let report = sandbox.json("report");
    report["findings"].as_array().unwrap().iter().find(|finding| finding["topic"] == topic).cloned()
}

/// So that only what happens from now on is reported.
fn forget(sandbox: &Sandbox) {
    sandbox.sh(&format!("rm {}/*", sandbox.json("report")["dir"])).ok();
}

/// A repository of loose text, whose packs are heavy.
fn loose(config: &str) -> Sandbox {
    let sandbox = Sandbox::new(config).with_repo();
    sandbox.sh("cd work; for n in $(seq 12); do seq $n 200000 | shuf > f$n; done; git add .; git commit -qm big; git push -q ../repo.git main").ok();
    sandbox
}

fn fetch(sandbox: &Sandbox, repo: &str, times: usize) {
    let request = sandbox.clone_request();
    (0..times).for_each(|_| {
        _ = sandbox.sh("shims/git-upload-pack \"$0\" > /dev/null").arg(repo).fed(&request).ok()
    });
}

#[test]
fn a_repository_that_needs_a_repack_is_named_with_the_command_that_mends_it() {
    let sandbox = loose("");
    sandbox.sh("cp -a repo.git \"it's \\$(x).git\"").ok();
    until("its clones have been heavy", || {
        fetch(&sandbox, "it's $(x).git", 1);
        finding(&sandbox, "repack").is_some()
    });
    let found = finding(&sandbox, "repack").unwrap();
    has(found["evidence"].as_str().unwrap(), "It has no bitmap");
    sandbox.sh(&found["command"].as_str().unwrap().replace("git-throttle", "$THROTTLE")).ok();
    assert_eq!(finding(&sandbox, "repack"), None);
}

#[test]
fn the_cache_is_recommended_until_it_is_on_and_then_says_what_it_saved() {
    let sandbox = loose("");
    until("clones have been repeated", || {
        fetch(&sandbox, "repo.git", 1);
        finding(&sandbox, "cache_would_save").is_some()
    });
    sandbox.configure(&crate::cache::config(""));
    assert_eq!((finding(&sandbox, "cache_would_save"), finding(&sandbox, "cache_saved")), (None, None));
    until("it has saved as much", || {
        fetch(&sandbox, "repo.git", 1);
        finding(&sandbox, "cache_saved").is_some()
    });
}

#[test]
fn a_saving_is_promised_only_where_the_cache_would_make_one_and_a_cache_that_makes_none_is_named() {
    let sandbox = Sandbox::new("history.dir = '$HOME/history'");
    let now = git_throttle::sys::clock::unix_ms() / 1000;
    let topics = |more: &dyn Fn(u64) -> String| {
        let line = |number: u64| {
            format!(
                r#"{{"version":1,"id":"1","time":{},"client":"a","class":"default","repo":"r","kind":"shallow_clone","end":"done","wait":0,"cpu":1,{}}}"#,
                now - 100 + number,
                more(number)
            ) + "\n"
        };
        let day = sandbox.sh("date -u +%F").ok();
        write(sandbox.path(&format!("history/{}.jsonl", day.trim())), (0..30).map(line).collect::<String>());
        ["cache_would_save", "cache_not_paying"].map(|topic| finding(&sandbox, topic).is_some())
    };
    assert_eq!(topics(&|number| format!(r#""request":{number},"form":7"#)), [true, false]);
    // No seed can help these, and sending these is all that they cost.
    assert_eq!(topics(&|number| format!(r#""request":{number}"#)), [false, false]);
    assert_eq!(topics(&|_| r#""request":1,"form":7,"bytes":1000000000"#.into()), [false, false]);
    sandbox.configure("history.dir = '$HOME/history'\npack_objects_cache.enabled = true");
    assert_eq!(topics(&|number| format!(r#""request":{number},"cache":"bypass""#)), [false, true]);
}

#[test]
fn a_client_that_polls_or_clones_far_more_than_the_rest_is_named_until_it_is_dealt_with() {
    let sandbox = Sandbox::new("").with_repo();
    let script = "poll() { REMOTE_USER=$1 git ls-remote file://$HOME/repo.git >/dev/null; }
        for name in a b c; do poll $name; done; for n in $(seq 25); do poll '-x*'; done";
    sandbox.shimmed(script).ok();
    let found = finding(&sandbox, "outlier").unwrap();
    assert_eq!(found["evidence"], "-x* polled 25 times, and the median client 1.");
    sandbox.sh(&found["command"].as_str().unwrap().replace("git-throttle", "$THROTTLE")).ok();
    assert_eq!(finding(&sandbox, "outlier"), None);

    sandbox
        .shimmed("for n in $(seq 20); do REMOTE_USER=ci git clone -q file://$HOME/repo.git c$n; done")
        .ok();
    has(&sandbox.throttle(&["report"]).ok(), "* ci cloned 20 times");
    sandbox.configure("[[class]]\nname = 'ci'\nclient = 'ci'\npriority = 'low'");
    assert_eq!(finding(&sandbox, "outlier"), None);
}

#[test]
fn many_clients_behind_one_address_are_noticed_until_they_are_told_apart() {
    let sandbox = Sandbox::new("").with_repo();
    let script = "for n in $(seq 24); do REMOTE_ADDR=10.0.0.1 HTTP_X_REAL_IP=192.0.2.$n HTTP_X_FORWARDED_FOR=192.0.2.$n shims/git-upload-pack --advertise-refs repo.git; done";
    sandbox.sh(script).ok();
    has(&finding(&sandbox, "shared_address").unwrap().to_string(), "10.0.0.1 looks like many clients");
    sandbox.configure("client_from = ['HTTP_X_REAL_IP']");
    sandbox.sh(script).ok();
    assert_eq!(sandbox.json("report")["findings"], serde_json::json!([]));
}

#[test]
fn an_hour_of_queueing_on_full_cpus_says_that_the_machine_is_too_small() {
    let sandbox = Sandbox::new("").with_repo();
    let machine = Machine::new();
    for (cpu, is_found) in [(1.0, true), (0.2, false)] {
        sandbox.configure(&format!(
            "{}{}hosting.interval = '10ms'\nhosting.timeout = 0",
            machine.config(),
            fixed(1)
        ));
        let _holder = sandbox.hold("hosting");
        machine.cpu((cpu * 100.0) as u64);
        until("the load has been read", || {
            sandbox.json("status")["machine"]["cpu"].as_f64().is_some_and(|seen| (seen - cpu).abs() < 0.05)
        });
        (0..24).for_each(|_| sandbox.clone_to("x").finish().was_refused());
        assert_eq!(finding(&sandbox, "too_small").is_some(), is_found);
        forget(&sandbox);
    }
}

#[test]
fn under_observe_it_says_what_enforcing_would_have_changed_on_one_screen() {
    let sandbox =
        Sandbox::new(&format!("mode = 'observe'\noperation.max_time = '1ms'\n{}", fixed(1))).with_repo();
    let holder = sandbox.hold("hosting");
    sandbox
        .shimmed(
            "for n in $(seq 9); do REMOTE_USER=$n$(printf %099d 0) git ls-remote file://$HOME/repo.git; done",
        )
        .ok();
    drop(holder);
    // A tiny pack can end before it is first looked at.
    sandbox.script("hook", &format!("cost=10; {}; exec \"$@\"", crate::cache::SPEND));
    sandbox.sh("git config --global uploadpack.packObjectsHook $HOME/hook").ok();
    sandbox.clone_to("x").ok();
    let text = sandbox.throttle(&["report", "--since", "1h"]).ok();
    has(&text, "Enforcing would have made 9 operations wait, refused 0 and ended 1.");
    has(&text, "▁│ peak");
    let table = text.split("\n* ").next().unwrap();
    assert!(text.lines().count() <= 24 && table.lines().all(|line| line.chars().count() <= 80), "{text}");
    let rows = sandbox.json("report")["rows"].take();
    assert!(
        rows[0]["cpu_seconds"].as_f64() > rows[1]["cpu_seconds"].as_f64() && rows[0]["operations"] == 2,
        "{rows}"
    );
    assert_eq!(sandbox.throttle(&["report", "--since", "0"]).finish().code, 2);
}

#[test]
fn every_query_of_the_dashboard_has_an_answer_after_a_real_storm() {
    needs!("prometheus", "curl", "/usr/bin/python3");
    let sandbox =
        loose(&format!("hosting.queue.max = 4\nhosting.interval = '50ms'\n{}", crate::cache::config("")));
    let unit = read(project("contrib/prometheus/git-throttle-metrics.service"));
    let export = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")).unwrap();
    let export = export
        .replace("/usr/local/bin/git-throttle", "$THROTTLE")
        .replace("/var/lib/prometheus/node-exporter/git-throttle.prom", "metrics.txt");
    has(&read(project("contrib/prometheus/git-throttle-metrics.timer")), "OnUnitActiveSec=");
    let [files, queries] = [0; 2]
        .map(|_| std::net::TcpListener::bind("127.0.0.1:0").unwrap())
        .map(|socket| socket.local_addr().unwrap());
    let scrape = format!(
        "global: {{scrape_interval: 200ms}}\nscrape_configs: [{{job_name: node, metrics_path: /metrics.txt, static_configs: [{{targets: ['{files}']}}]}}]"
    );
    write(sandbox.path("prometheus.yml"), scrape);
    let _servers = [
        format!("while sleep 0.1; do {export}; done"),
        format!("exec /usr/bin/python3 -m http.server --bind 127.0.0.1 {} 2>/dev/null", files.port()),
        format!("exec prometheus --config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address={queries} --log.level=error"),
    ]
    .map(|script| sandbox.sh(&script).start());
    let answer = |query: &str| {
        let mut curl = sandbox.command("curl");
        let reply = curl
            .args([
                "-s",
                "--data-urlencode",
                &format!("query={query}"),
                &format!("http://{queries}/api/v1/query"),
            ])
            .finish();
        let reply: Value = serde_json::from_str(&reply.out).unwrap_or_default();
        assert_ne!(reply["errorType"], "bad_data", "{query}: {reply}");
        reply["data"]["result"].as_array().map_or(0, Vec::len)
    };
    until("Prometheus scrapes", || answer("git_throttle_limit") > 0);
    for round in 0..2 {
        let clone = |number: u32| {
            sandbox
                .shimmed(&format!(
                    "git clone -qn --depth {} file://$HOME/repo.git c{round}-{number}",
                    number % 3 + 1
                ))
                .start()
        };
        (0..8).map(clone).collect::<Vec<_>>().iter_mut().for_each(|clone| _ = clone.wait());
        assert!(!records(&sandbox).is_empty());
        until("the storm has been scraped", || answer("git_throttle_cpu_seconds_total") > 0);
    }
    let dashboard: Value = serde_json::from_str(&read(project("contrib/prometheus/dashboard.json"))).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<&str> = targets.map(|target| target["expr"].as_str().unwrap()).collect();
    assert!(queries.len() > 10);
    for query in queries {
        let query = query.replace("$__rate_interval", "5m").replace("$instance", ".*");
        until(&query, || answer(&query) > 0);
    }
    until("it shows the CPU", || answer("sum(rate(git_throttle_cpu_seconds_total[5m])) > 0") > 0);
}

#[test]
fn refused_counts_blocked_requests_and_a_peak_is_a_peak() {
    let sandbox = Sandbox::new(&format!("cpus = 2\nhistory.dir = '$HOME/history'\n{}", fixed(1))).with_repo();
    sandbox
        .shimmed(
            "$THROTTLE block --repo repo; for n in 1 2 3; do ! git ls-remote file://$HOME/repo.git; done",
        )
        .ok();
    // Five waited together for five seconds, and then each had a fifth of a CPU for ten.
    let record = r#"{"version":1,"id":"1","time":%s,"client":"a","class":"default","repo":"r","kind":"fetch","end":"done","wait":5,"waited_for":"limit","duration":15,"cpu":2}\n"#;
    let script = format!(
        "at=$(($(date +%s) - 20)); printf '{record}' $at $at $at $at $at >> history/$(date -u +%F).jsonl"
    );
    sandbox.sh(&script).ok();
    let text = sandbox.throttle(&["report"]).ok();
    [", 3 refused", "peak 1.0 of ", "peak 5 waiting", "peak 3 in 30m"]
        .iter()
        .for_each(|part| has(&text, part));
}
