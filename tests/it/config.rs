//! Config files as people save them, and as they get them wrong.

use serde_json::{Value, json};

use crate::support::*;

const HOSTING: &str = "throttle.resource.scm-hosting";

fn load(name: &str, content: impl AsRef<[u8]>) -> Finished {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path().join(name), content);
    // Far more memory than any real file needs, and far less than a runaway would take.
    let script = format!("ulimit -v 400000; exec {BINARY} --config {name} config --json");
    std::process::Command::new("sh").args(["-c", &script]).current_dir(folder.path()).finish()
}

fn values(name: &str, content: impl AsRef<[u8]>) -> Value {
    let report: Value = serde_json::from_str(&load(name, content).ok()).unwrap();
    report["settings"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, setting)| (key.clone(), setting["value"].clone()))
        .collect()
}

#[test]
fn the_defaults_are_bitbuckets_and_need_no_file() {
    let found = values("a.toml", "cpus = 4");
    let expected = json!({
        "strategy": "adaptive", "timeout": 300, "interval": 5, "queue.max": 1024, "fixed.limit": 6,
        "adaptive.limit.min": 4, "adaptive.limit.max": 48, "adaptive.cpu.target": 0.75, "stall.after": 10,
        "adaptive.memory.per_ticket": "256MiB", "aimd.limit.initial": 8, "per_client.max": null,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&found[format!("hosting.{key}")], value, "{key}");
    }
    assert_eq!((&found["refs.fixed.limit"], &found["refs.timeout"]), (&json!(64), &json!(60)));
    let sandbox = Sandbox::new("");
    has(&sandbox.throttle(&["config"]).env_remove("GIT_THROTTLE_CONFIG").ok(), "hosting.timeout = 300 ");
    write(sandbox.path(".config/git-throttle/config.toml"), "\nhosting.timeout = '1m30s'");
    let text = sandbox.throttle(&["config"]).env_remove("GIT_THROTTLE_CONFIG").ok();
    has(&text, "hosting.timeout = 90 ");
    has(&text, "# line 2: 1m30s");
}

fn encodings(text: &str) -> Vec<Vec<u8>> {
    let utf16 =
        |text: &str, order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect::<Vec<u8>>();
    let (windows, marked) = (text.replace('\n', "\r\n"), format!("\u{feff}{text}"));
    vec![
        utf16(&format!("\u{feff}{windows}"), u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(text, u16::to_le_bytes),
        [b"# r\xe9glages\n", text.as_bytes()].concat(),
        text.replace('\n', "  \t\n").into(),
        text.trim_end().into(),
        windows.into(),
        marked.into(),
    ]
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let toml = "cpus = 4\n[hosting]\nstrategy = 'fixed'\nfixed.limit = '1.5*cpu+1'\nadaptive.cpu.target = 0.5\ntimeout = 90\n";
    let properties = format!(
        "scaling.concurrency=4\n{HOSTING}.strategy=fixed\n{HOSTING}.fixed.limit=1.5*${{scaling.concurrency}}+1\n\
         {HOSTING}.adaptive.cpu.target=0.5\n{HOSTING}.timeout=90\n"
    );
    let clean = values("a.toml", toml);
    assert_eq!(clean["hosting.fixed.limit"], 7);
    let shared = [
        ("fixed'", "FIXED'"),
        ("=fixed", "=Fixed"),
        ("90", "\"90\""),
        ("0.5", "\"50%\""),
        ("90", "\"1M30S\""),
    ];
    for (name, text) in [("a.toml", toml), ("a.properties", &properties)] {
        let respelt = shared.iter().map(|(from, to)| text.replace(from, to).into_bytes());
        for variant in encodings(text).into_iter().chain(respelt) {
            assert_eq!(values(name, &variant), clean, "{}", variant.escape_ascii());
        }
    }
    let repeated = format!("{HOSTING}.timeout=1\n! a comment \\\n{properties}");
    let respelt = [
        ("=", ":"),
        ("=", " "),
        ("=", " = "),
        ("1.5*", "1.5 \\\n    * "),
        ("0.5", "50%"),
        (".timeout", ".time\\\n  out"),
    ];
    for variant in respelt.iter().map(|(from, to)| properties.replace(from, to)).chain([repeated]) {
        assert_eq!(values("a.properties", &variant), clean, "{variant}");
    }
}

#[test]
fn counts_are_expressions_rounded_down_to_at_least_one() {
    for (text, count) in
        [("(cpu + 1) / 2", 2), ("2+3*4", 14), ("cpu-9", 1), ("0.1*30", 3), ("10-2-3", 5), ("CPU*-(-2)", 8)]
    {
        assert_eq!(
            values("a.toml", format!("cpus = 4\nhosting.fixed.limit = '{text}'"))["hosting.fixed.limit"],
            count,
            "{text}"
        );
    }
}

#[test]
fn a_fault_exits_2_with_file_line_cause_and_suggestion() {
    let deep = format!("hosting.fixed.limit = '{}1'", "(".repeat(100_000));
    let nested = format!("x = {}", "[".repeat(100_000));
    let cases = [
        ("a.properties", "throttle.resource.scm-hosting.adaptive.cpu.target=0,75", "ambiguous; use a point"),
        ("a.properties", "throttle.resource.scm-hosting.fixed.limit=8/0", "division by zero; divide"),
        ("a.properties", "throttle.resource.scm-hosting.timeuot=3", "did you mean `hosting.timeout`"),
        (
            "a.properties",
            "throttle.resource.scm-hostng.timeout=3",
            "did you mean `throttle.resource.scm-hosting`",
        ),
        ("a.properties", "throttle.resource.scm-hosting.fixed.limit=4 # four", "a comment follows"),
        ("a.toml", "hosting.adaptive.cpu.target = 0,75", "a point in decimals"),
        ("a.toml", "hosting.adaptive.cpu.target = 75", "0.75 or 75%"),
        ("a.toml", "hosting.on_error = 'allow'", "did you mean `on_error`"),
        ("a.toml", "hosting.strategy = 'fast'", "write adaptive, aimd or fixed"),
        ("a.toml", "hosting.timeout = -1", "expected a time"),
        ("a.toml", "hosting.queue.max = 99999", "at most 16384"),
        ("a.toml", "nice\u{a0}= 1", "a no-break space"),
        ("a.toml", "pack_objects_cache.max_size = '184467440737095516155.2'", "too many digits"),
        ("a.toml", "state_dir = 'here'", "not absolute"),
        ("a.toml", "[[concurrency]]\nrpc = 'x'\nmax_per_repo = 20", "per_repo.max"),
        ("a.toml", &deep, "more than 32 deep"),
        ("a.toml", &nested, "not valid TOML"),
    ];
    for (name, line, expected) in cases {
        let result = load(name, format!("# a comment\n{line}\n"));
        assert_eq!(result.code, 2, "{result:?}");
        has(&result.err, &format!("{name}:2: "));
        has(&result.err, expected);
    }
    has(&load("a.toml", "#".repeat(2 << 20)).err, "larger than 1 MiB");
    let sandbox = Sandbox::new("");
    for (path, cause) in [("/dev/zero", "larger than 1 MiB"), ("missing.toml", "cannot read the file")] {
        has(&sandbox.throttle(&["--config", path, "config"]).finish().err, cause);
    }
}

#[test]
fn a_whole_bitbucket_file_works_and_its_other_lines_are_never_printed() {
    let others =
        "jdbc.password=hunter2\nthrottle.resource.scm-command=50\nbad\\u12=hunter2\nlogging.level=hunter2\n";
    let whole = format!(
        "{others}throttle.resource.scm-refs=7\n{HOSTING}.adaptive.interval=9\n{HOSTING}.adaptive.growth.max=1.0\n"
    );
    assert_eq!(values("bitbucket.properties", &whole)["hosting.interval"], 9);
    let joined = [format!("{HOSTING}.timeout=3\\\n{others}"), format!("{HOSTING}.x\\\nhunter2\n")];
    for (name, text) in [
        ("a.properties", &whole),
        ("a.properties", &joined[0]),
        ("a.properties", &joined[1]),
        ("a.toml", &whole),
    ] {
        let result = load(name, text);
        lacks(&(result.out + &result.err), "hunter2");
    }
}

#[test]
fn a_broken_file_never_stops_git_is_not_described_to_clients_and_its_good_lines_hold() {
    let sandbox =
        Sandbox::new(&format!("log = '$HOME/log'\nwhat is this\n{}hosting.timeout = 0\nnise = 3", fixed(1)))
            .with_repo();
    for name in ["one", "two"] {
        assert_eq!(
            sandbox.clone_to(name).finish(),
            Finished { code: 0, out: String::new(), err: String::new() }
        );
    }
    let _holder = sandbox.hold("hosting");
    let refused = sandbox.clone_to("three").finish();
    refused.was_refused();
    lacks(&refused.err, "config");
    let faults = sandbox.logged("fault");
    assert_eq!(faults.len(), 1);
    has(faults[0]["message"].as_str().unwrap(), "config.toml:2: not valid TOML");
}

#[test]
fn gitalys_keys_have_gitalys_meanings() {
    let pool = |lines: &str| {
        let sandbox = Sandbox::new(&format!("[pack_objects_limiting]\n{lines}"));
        let pool = sandbox.pool("pack-objects");
        (
            json!([pool["strategy"], pool["basis"], pool["limit"], pool["queue_max"]]),
            sandbox.throttle(&["config"]).finish().code,
        )
    };
    let adaptive = "// Backward compatible with the static one\nmax_concurrency = 15\nadaptive = true\ninitial_limit = 15\n\
        max_limit = 100\nmin_limit = 1\nmax_queue_length = 15\nmax_queue_wait = \"30s\"";
    assert_eq!(pool(adaptive), (json!(["aimd", "explicit", 15, 15]), 0));
    assert_eq!(pool(""), (json!(["fixed", "max_concurrency", 200, 200]), 0));
    assert_eq!(
        pool("max_concurrency = 0\nmax_queue_length = 0"),
        (json!(["fixed", "max_concurrency", 0, 200]), 0)
    );
    assert_eq!(pool("max_concurrency = 'cpu/1000'"), (json!(["fixed", "max_concurrency", 1, 200]), 0));
    assert_eq!(pool("max_queue_size = 3"), (json!(["fixed", "max_concurrency", 200, 3]), 0));
    let with_minimum = |line: &str| pool(&adaptive.replace("min_limit = 1", line));
    assert_eq!(with_minimum("min_limit = 16"), (json!(["fixed", "invalid_range", 15, 15]), 2));
    for none in ["min_limit = 0", ""] {
        assert_eq!(with_minimum(none), (json!(["aimd", "explicit", 15, 15]), 0));
    }
    assert!(Sandbox::new("").pool("pack-objects").is_null());
}

#[test]
fn a_count_of_0_that_means_1_is_pointed_out_but_is_no_fault() {
    for key in
        ["hosting.per_client.max", "refs.queue.max", "hosting.fixed.limit", "pack_objects_limiting.min_limit"]
    {
        let sandbox = Sandbox::new(&format!("{key} = 0"));
        assert_eq!(sandbox.json("config")["settings"][key]["value"], 1);
        let note = format!("config.toml:1: {key} = 0 counts as 1");
        has(&sandbox.throttle(&["config"]).finish().err, &note);
        has(&sandbox.throttle(&["doctor", "--json"]).finish().out, &note);
    }
    assert_eq!(Sandbox::new("hosting.timeout = 0\nnice = 0").throttle(&["config"]).finish().err, "");
}

#[test]
fn drop_ins_apply_in_order_and_each_value_and_fault_names_its_file() {
    let sandbox = Sandbox::new("nice = 1\nhosting.timeout = 5\n[[class]]\nname = 'first'\nclient = 'a'");
    write(
        sandbox.path("conf.d/20-b.toml"),
        "nice = 3\nnise = 4\n\n[[class]]\nname = 'rest'\n[[class]]\nmax = 1",
    );
    write(sandbox.path("conf.d/10-a.toml"), "\nnice = 2\nrefs.timeout = 7");
    write(sandbox.path("conf.d/30-c.toml.bak"), "nice = 9");
    let report = sandbox.throttle(&["config"]).finish();
    let origin = |key: &str| {
        report.out.lines().find(|line| line.starts_with(key)).unwrap().split("# ").nth(1).unwrap()
    };
    assert_eq!(
        ["nice = 3", "hosting.timeout = 5", "refs.timeout = 7"].map(origin),
        ["conf.d/20-b.toml, line 1", "line 2", "conf.d/10-a.toml, line 3"]
    );
    ["conf.d/20-b.toml:2: unknown key", "conf.d/20-b.toml:6: a class has no name"]
        .iter()
        .for_each(|fault| has(&report.err, fault));
    has(&sandbox.throttle(&["config", "--client", "b"]).finish().out, "class rest");

    sandbox.sh("rm config.toml conf.d/20*").ok();
    write(sandbox.path("conf.d/limit.toml"), fixed(1));
    let (_holder, waiter) = (sandbox.hold("hosting"), sandbox.waiter());
    write(sandbox.path("conf.d/more.toml"), fixed(2));
    waiter.await_in();
}

#[test]
fn the_shipped_files_work_together_and_only_http_is_held_to_its_workers() {
    let sandbox = Sandbox::new(&fixed(1));
    ["shims/http.toml", "contrib/busy-ci.toml"]
        .iter()
        .for_each(|file| _ = sandbox.sh(&format!("install -Dt conf.d {}", project(file).display())).ok());
    assert_eq!(sandbox.json("config")["settings"]["http.workers"]["value"], 100);
    write(sandbox.path("conf.d/small.toml"), "http.workers = 8");
    let over_http = |client: &str| {
        let mut job = sandbox.job("hosting");
        job.env("REQUEST_METHOD", "POST").env("REMOTE_USER", client);
        job
    };
    let _holder = sandbox.hold("hosting");
    let mut flood = [0; 6].map(|_| sandbox.enqueue(&mut over_http("flood")));
    over_http("flood").finish().was_refused();
    let _others = (sandbox.waiter(), over_http("other").start());
    flood[5].wait().was_refused();
}
