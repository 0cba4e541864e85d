//! Seeing a robot, stopping it, and seeing whether that helps.

use serde_json::Value;

use crate::history::records;
use crate::report::finding;
use crate::support::*;

/// Clones from the addresses `prefix`1 to `prefix`12. `agent` may use `$n`.
fn crawl(sandbox: &Sandbox, prefix: &str, agent: &str) {
    write(sandbox.path("request"), sandbox.clone_request());
    let script = format!(
        "for round in 1 2 3; do for n in $(seq 12); do
            REMOTE_ADDR={prefix}$n HTTP_USER_AGENT=\"{agent}\" shims/git-upload-pack repo.git < request > /dev/null
        done; done"
    );
    sandbox.sh(&script).ok();
}

fn apply(sandbox: &Sandbox, finding: &Value) {
    sandbox.sh(&finding["command"].as_str().unwrap().replace("git-throttle", "$THROTTLE")).ok();
}

/// Records that arrived `ago` seconds ago, with more fields.
fn write_history(sandbox: &Sandbox, records: impl IntoIterator<Item = (u64, String)>) {
    let now = git_throttle::sys::clock::unix_ms() / 1000;
    let line = |(ago, more): (u64, String)| {
        format!(
            r#"{{"version":1,"id":"1","time":{},"class":"default","end":"done","wait":0,{more}}}"#,
            now - ago
        ) + "\n"
    };
    let day = sandbox.sh("date -u +%F").ok();
    write(
        sandbox.path(&format!("history/{}.jsonl", day.trim())),
        records.into_iter().map(line).collect::<String>(),
    );
}

#[test]
fn one_agent_behind_many_addresses_is_named_with_its_range_until_it_is_blocked() {
    let sandbox = Sandbox::new("").with_repo();
    crawl(&sandbox, "192.0.2.", "Bot/1 (it's \\$(x) [y]*)");
    let found = finding(&sandbox, "robot").unwrap();
    assert_eq!(
        found["evidence"],
        "36 clones and pages came from 12 addresses in 192.0.2.0/24, all with the user agent Bot/1 (it's $(x) [y]*)."
    );
    has(&sandbox.throttle(&["report", "--by", "agent"]).ok(), "Bot/1 (it's");
    apply(&sandbox, &found);
    assert_eq!(finding(&sandbox, "robot"), None);
    has(&sandbox.throttle(&["status"]).ok(), ": crawler");

    let refused = sandbox.clone_to("x").env("HTTP_USER_AGENT", "Bot/1 (it's $(x) [y]*)").finish();
    has(&refused.err, "blocked by the server's operator");
    lacks(&refused.err, "crawler");
    sandbox.clone_to("x").env("HTTP_USER_AGENT", "Bot/1 (it's $(x) y)").ok();
}

#[test]
fn one_range_behind_many_agents_is_named_and_a_few_ordinary_clients_are_not() {
    let sandbox = Sandbox::new("").with_repo();
    sandbox.clone_to("x").env("REMOTE_ADDR", "198.51.100.1").ok();
    assert_eq!(finding(&sandbox, "robot"), None);
    crawl(&sandbox, "192.0.2.", "Mozilla/$n");
    let found = finding(&sandbox, "robot").unwrap();
    has(found["command"].as_str().unwrap(), "--client=192.0.2.0/24");
    sandbox.throttle(&["block", "--client", "192.0.2.1"]).ok();
    assert!(finding(&sandbox, "robot").is_some());
    apply(&sandbox, &found);
    assert_eq!(finding(&sandbox, "robot"), None);
}

#[test]
fn people_all_over_the_world_with_one_version_of_git_are_no_robot() {
    let sandbox = Sandbox::new("history.dir = '$HOME/history'");
    let clone = |number: u64| {
        (
            60,
            format!(r#""client":"{}.0.0.1","agent":"git/2.47.3","repo":"r","kind":"clone""#, number % 20 + 1),
        )
    };
    write_history(&sandbox, (0..100).map(clone));
    assert_eq!(finding(&sandbox, "robot"), None);
}

#[test]
fn cgi_knows_the_repository_in_each_form_of_address() {
    let sandbox = Sandbox::new("");
    sandbox.throttle(&["block", "--repo", "team/app"]).ok();
    let reply = |variable: &str, value: &str| {
        sandbox.throttle(&["cgi", "--", "true"]).env(variable, value).finish().out
    };
    has(&reply("PATH_INFO", "/team/app.git/log/"), "Status: 429");
    for query in ["p=team%2Fapp.git;a=log", "r=team/app.git&p=log", "url=team/app.git/log"] {
        has(&reply("QUERY_STRING", query), "Status: 429");
    }
    assert_eq!(reply("QUERY_STRING", "r=other.git&p=team/app.git"), "");
}

#[test]
fn an_agent_and_a_reason_stay_text() {
    let sandbox = Sandbox::new("log = '$HOME/log'").with_repo();
    sandbox.clone_to("x").env("HTTP_USER_AGENT", "a\x1b[2J\n\"b").ok();
    assert_eq!(records(&sandbox)[0]["agent"], "a\\u{1b}[2J\\n\"b");
    sandbox.throttle(&["block", "--agent", "a*", "--reason", "one\n0 client *\ttwo\x1b"]).ok();
    for command in [&["status"][..], &["report", "--by", "agent"]] {
        lacks(&sandbox.throttle(command).ok(), "\x1b");
    }
    assert_eq!(sandbox.json("status")["blocks"].as_array().unwrap().len(), 1);
    sandbox.clone_to("y").ok();
    sandbox.throttle(&["unblock", "--agent", "a*"]).ok();
    sandbox.clone_to("z").env("HTTP_USER_AGENT", "a").ok();
}

#[test]
fn block_warns_of_a_pattern_that_can_match_nobody_here() {
    let sandbox = Sandbox::new("").with_repo();
    let warning = |target: [&str; 2]| sandbox.throttle(&["block", target[0], target[1]]).finish().err;
    sandbox.clone_to("x").ok();
    for target in
        [["--client", "10.0.0.0/8"], ["--client", "ci-*"], ["--agent", "Bot"], ["--repo", "/no/such"]]
    {
        has(&warning(target), "match nobody");
    }
    let variables = [("REMOTE_ADDR", "192.0.2.1"), ("REMOTE_USER", "alice"), ("HTTP_USER_AGENT", "git/2")];
    sandbox.clone_to("y").envs(variables).ok();
    let repo = sandbox.path("repo.git");
    for target in [
        ["--client", "10.0.0.0/8"],
        ["--client", "ci-*"],
        ["--agent", "Bot"],
        ["--repo", repo.to_str().unwrap()],
    ] {
        assert_eq!(warning(target), "");
    }
}

#[test]
fn a_report_is_narrowed_to_a_client_a_repository_and_a_period() {
    let sandbox = Sandbox::new("history.dir = '$HOME/history'");
    let record = |ago: u64, client: &str, repo: &str| {
        (ago, format!(r#""client":"{client}","repo":"/srv/{repo}.git","kind":"fetch""#))
    };
    write_history(
        &sandbox,
        [record(9000, "ci-1", "a"), record(5000, "10.1.2.3", "b"), record(60, "ci-2", "b")],
    );
    let operations = |flags: &str| {
        let report: Value =
            serde_json::from_str(&sandbox.sh(&format!("$THROTTLE report --json {flags}")).ok()).unwrap();
        report["total"]["operations"].as_u64().unwrap()
    };
    let cases = [
        "",
        "--client 'ci-*'",
        "--client 10.0.0.0/8",
        "--repo b",
        "--repo b --client ci-2",
        "--until 1h",
        "--since 2h --until 1h",
    ];
    assert_eq!(cases.map(operations), [3, 2, 1, 2, 1, 2, 1]);
    assert_eq!(operations("--until $(date -u -d '2 hours ago' +%FT%H:%M)"), 1);
    has(
        &sandbox.throttle(&["report", "--since", "1h", "--until", "2h"]).finish().err,
        "must start before it ends",
    );
}

#[test]
fn a_report_shows_how_long_each_kind_took_in_quiet_minutes_and_in_busy_ones() {
    let sandbox = Sandbox::new("cpus = 2\nhistory.dir = '$HOME/history'");
    let push = |ago: u64, seconds: u64| {
        (ago, format!(r#""client":"alice","repo":"r","kind":"push","duration":{seconds}"#))
    };
    let storm = (3600, r#""client":"ci","repo":"r","kind":"clone","duration":0,"cpu":100"#.to_owned());
    let quiet = (0..20).map(|number| push(7200, if number < 18 { 1 } else { 5 }));
    write_history(&sandbox, quiet.chain([storm, push(3600, 30)]));
    // The storm is another client's, and makes the minute a busy one all the same.
    let report: Value =
        serde_json::from_str(&sandbox.throttle(&["report", "--json", "--client", "alice"]).ok()).unwrap();
    let felt = &report["felt"][0];
    let figures =
        [&felt["quiet"]["median_seconds"], &felt["quiet"]["p95_seconds"], &felt["busy"]["median_seconds"]];
    for (figure, seconds) in figures.into_iter().zip([1.0, 5.0, 30.0]) {
        assert!((figure.as_f64().unwrap() / seconds - 1.0).abs() < 0.04, "{felt}");
    }
    has(&sandbox.throttle(&["report"]).ok(), "QUIET: COUNT  MEDIAN");
}

#[test]
fn the_cpu_time_of_polls_is_counted_on_an_idle_server() {
    let sandbox = Sandbox::new("").with_repo();
    // Beside other tests a meter may wait for a CPU, so each poll must outlast that.
    sandbox.sh("cd repo.git; seq -f \"$(git rev-parse main) refs/tags/t%06g\" 500000 >> packed-refs; sed -i 1d packed-refs").ok();
    // The shell's own count for its children, of which git is nearly all.
    let polls =
        "for n in $(seq 30); do shims/git-upload-pack --advertise-refs repo.git > /dev/null; done; times";
    let times = sandbox.sh(polls).ok();
    let children = times.lines().nth(1).unwrap().split(' ');
    let used: f64 = children.map(|time| time["0m".len()..time.len() - 1].parse::<f64>().unwrap()).sum();
    until("the polls are counted", || sandbox.json("report")["total"]["operations"] == 30);
    let counted = sandbox.json("report")["total"]["cpu_seconds"].as_f64().unwrap();
    assert!(counted > used / 3.0 && counted < used * 2.0, "{counted} of {used}");
}

#[test]
fn a_measured_poll_over_http_includes_the_service_that_the_backend_starts() {
    let sandbox = Sandbox::new("log = '$HOME/log'").with_repo();
    let poll = "REQUEST_METHOD=GET GIT_PROJECT_ROOT=$HOME GIT_HTTP_EXPORT_ALL=1 PATH_INFO=/repo.git/info/refs \
        QUERY_STRING=service=git-upload-pack git http-backend";
    let expected = sandbox.sh(poll).ok();
    for _ in 0..2 {
        assert_eq!(sandbox.shimmed(poll).ok(), expected);
    }
    // Only a parent learns the whole time of a child, and how it has ended.
    let measured = sandbox.logged("operation")[0]["record"].take();
    assert!(measured["end"] == "done" && measured["cpu"].as_f64() > Some(0.0), "{measured}");
    let total = sandbox.json("report")["total"].take();
    assert_eq!(total["operations"], 2);
    assert!(total["cpu_seconds"].as_f64() >= measured["cpu"].as_f64().map(|cpu| 2.0 * cpu), "{total}");
}

#[test]
fn a_few_seconds_of_full_cpus_make_a_minute_busy() {
    let sandbox = Sandbox::new("cpus = 2\nhistory.dir = '$HOME/history'");
    let mid_minute = 630 + git_throttle::sys::clock::unix_ms() / 1000 % 60;
    let clone = (mid_minute, r#""client":"ci","repo":"r","kind":"clone","duration":6,"cpu":2"#.to_owned());
    write_history(&sandbox, vec![clone.clone(); 6].into_iter().chain([(3600, clone.1)]));
    let felt = sandbox.json("report")["felt"][0].take();
    assert_eq!([&felt["busy"]["operations"], &felt["quiet"]["operations"]], [6, 1]);
}

#[test]
fn the_advice_blocks_a_robot_with_a_very_long_agent_and_never_all_of_jgit() {
    let long = format!("Bot/1 ({})", "x".repeat(300));
    for (agent, option) in [(&long[..], "--agent='*"), ("JGit/6.7.0", "--client=192.0.2.0/24")] {
        let sandbox = Sandbox::new("").with_repo();
        crawl(&sandbox, "192.0.2.", agent);
        let found = finding(&sandbox, "robot").unwrap();
        has(found["command"].as_str().unwrap(), option);
        apply(&sandbox, &found);
        let mut clone = sandbox.clone_to("x");
        has(&clone.env("HTTP_USER_AGENT", agent).env("REMOTE_ADDR", "192.0.2.1").finish().err, "blocked");
    }
}

#[test]
fn large_clones_of_a_server_that_allows_no_filter_are_a_finding_until_it_does() {
    let sandbox = Sandbox::new("history.dir = '$HOME/history'").with_repo();
    let repo = sandbox.path("repo.git");
    let clone = format!(r#""client":"ci","repo":{repo:?},"kind":"clone","cpu":0.1,"bytes":70000000"#);
    write_history(&sandbox, vec![(60, clone); 3]);
    has(finding(&sandbox, "no_filter").unwrap()["command"].as_str().unwrap(), "uploadpack.allowFilter");
    sandbox.sh("git -C repo.git config uploadpack.allowFilter true").ok();
    assert_eq!(finding(&sandbox, "no_filter"), None);
}

#[test]
fn a_class_can_be_blocked_and_every_view_counts_the_same_refusals() {
    let sandbox = Sandbox::new("[[class]]\nname = 'ci'\nclient = 'runner-*'").with_repo();
    let clone = |client: &str| sandbox.clone_to(client).env("REMOTE_USER", client).finish();
    has(&sandbox.throttle(&["block", "--client", "ci"]).finish().err, "for the class, use --class");
    has(&sandbox.throttle(&["block", "--class", "cj"]).finish().err, "no class of that name");
    sandbox.throttle(&["block", "--class", "ci"]).ok();
    has(&clone("runner-1").err, "blocked by the server's operator");
    clone("alice").ok();
    sandbox.throttle(&["unblock", "--class", "ci"]).ok();
    clone("runner-2").ok();

    has(&sandbox.throttle(&["status"]).ok(), "1 refused");
    has(&sandbox.throttle(&["report"]).ok(), "1 refused");
    has(&sandbox.throttle(&["metrics"]).ok(), "refused_total{pool=\"refs\",reason=\"blocked\"} 1");
    let list = sandbox.throttle(&["report", "--list", "--client", "runner-*"]).ok();
    let outcomes: Vec<&str> =
        list.lines().skip(1).filter_map(|line| Some(line.split_once("repo.git: ")?.1)).collect();
    assert_eq!(outcomes, ["refused: blocked", "done"]);
    has(list.lines().find(|line| line.contains("blocked")).unwrap(), "runner-1");
}
