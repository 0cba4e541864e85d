//! The log, in syslog and in a file.

use crate::support::*;

#[test]
fn syslog_gets_faults_and_refusals_but_not_a_line_for_each() {
    needs!("root", "ip", "socat");
    let guest = Guest::new(&format!("nonsense = 1\n{}hosting.timeout = 0", fixed(1)));
    guest.sh("mkdir /mnt/dev /mnt/dev/shm; cp -a /dev/null /dev/urandom /mnt/dev; chmod 1777 /mnt/dev/shm; mount --bind /mnt/dev /dev").ok();
    let syslog = guest.sh("exec socat -u UNIX-RECV:/dev/log -").start();
    until("syslog listens", || guest.sh("[ -S /dev/log ]").finish().code == 0);
    let _holder = guest.hold();
    guest.sh("for n in $(seq 20); do REMOTE_USER=$(printf 'eve\\n<0>forged') git-throttle run -- true || true; done; logger last").ok();
    until("all has arrived", || syslog.out().contains("last"));
    assert_eq!(syslog.out().matches("config.toml:1: unknown key").count(), 1);
    assert!((1..10).contains(&syslog.out().matches("<28>git-throttle[").count()), "{}", syslog.out());
    has(&syslog.out(), "eve\\n<0>forged");
}

#[test]
fn lines_are_whole_under_concurrency_and_follow_logrotate() {
    needs!("logrotate");
    let sandbox = Sandbox::new(&format!("log = '$HOME/log'\n{}", fixed(4))).with_repo();
    let burst = "for n in $(seq 40); do REMOTE_USER=$(printf 'a\"\\n\\033[2J') git-upload-pack --advertise-refs repo.git & done; wait";
    sandbox.shimmed(burst).ok();
    let lines = sandbox.logged("decision");
    assert_eq!(lines.len(), 40);
    let line = &lines[39];
    assert_eq!(
        [&line["client"], &line["service"], &line["outcome"]],
        ["a\"\\n\\u{1b}[2J", "upload-pack", "admitted"]
    );
    assert!(line["wait"].is_f64() && line["repository"].as_str().unwrap().ends_with("/repo.git"));

    let (mut holders, mut waiter) = ([0; 4].map(|_| sandbox.hold("hosting")), sandbox.waiter());
    write(
        sandbox.path("rotate"),
        read(project("contrib/logrotate.conf"))
            .replace("su nobody git-throttle", "")
            .replace("/var/log/git-throttle/log.jsonl", sandbox.path("log").to_str().unwrap()),
    );
    sandbox.sh("chmod 644 rotate; logrotate --force --state rotated rotate").ok();
    holders[0].finish();
    waiter.finish();
    assert_eq!(sandbox.logged("decision").len(), 1);
}

#[test]
fn simulate_replays_the_log_exactly_and_against_another_config() {
    let machine = Machine::new();
    let sandbox = Sandbox::new(&format!("{}log = '$HOME/log'\nhosting.interval = '100ms'", machine.config()));
    sandbox.throttle(&["run", "--", "true"]).ok();
    sandbox.await_count("hosting", "limit", 24);
    machine.cpu(100);
    sandbox.await_count("hosting", "limit", 2);
    let limits =
        |lines: Vec<serde_json::Value>| lines.iter().map(|line| line["limit"].clone()).collect::<Vec<_>>();
    let replay = || {
        limits(
            sandbox
                .sh("$THROTTLE simulate < log")
                .ok()
                .lines()
                .map(|line| serde_json::from_str(line).unwrap())
                .collect(),
        )
    };
    let recorded =
        limits(sandbox.logged("sample").into_iter().filter(|line| line["pool"] == "hosting").collect());
    assert_eq!(replay(), recorded);
    sandbox.configure(&fixed(5));
    assert_eq!(replay(), vec![5; recorded.len()]);
}

#[test]
fn a_log_that_would_be_the_clients_stream_is_a_fault_and_reaches_no_client() {
    let sandbox = Sandbox::new("").with_repo();
    sandbox.sh("ln -s /dev/stderr linked.log").ok();
    for path in
        ["/dev/stdout", "/dev/stderr", "/dev/fd/1", "/proc/self/fd/41", "/dev/tty", "$HOME/linked.log"]
    {
        sandbox.configure(&format!("log = '{path}'\nfetch_ticket = 'pack'"));
        let served = sandbox.shimmed("git clone -q file://$HOME/repo.git x; rm -r x").finish();
        assert_eq!(served, Finished { code: 0, out: String::new(), err: String::new() }, "{path}");
        has(&sandbox.throttle(&["config"]).finish().err, "/proc/1/fd/1");
    }
    // Another process's output is fine, as the first process's is in a container.
    let collector = sandbox.command("cat").start();
    sandbox.configure(&format!("log = '/proc/{}/fd/1'", collector.pid()));
    sandbox.clone_to("x").ok();
    has(&collector.out(), "\"outcome\":\"admitted\"");
}

#[test]
fn one_id_joins_the_stages_of_an_operation_in_the_log_and_in_status() {
    let sandbox = crate::cache::cached("");
    let mut first = sandbox.shim("git-upload-pack").arg("repo.git").env("GATE", "first").start_piped();
    first.send(sandbox.clone_request());
    sandbox.await_gate("first");
    let id = sandbox.pool("hosting")["holders"][0]["id"].take();
    sandbox.open_gate("first");
    sandbox.await_count("cache", "running", 1);
    std::io::copy(first.child.stdout.as_mut().unwrap(), &mut std::io::sink()).unwrap();
    sandbox.shim("git-upload-pack").arg("repo.git").fed(sandbox.clone_request()).ok();
    let lines = sandbox.logged("decision");
    let pools: Vec<_> =
        lines.iter().filter(|line| line["operation"] == id).map(|line| &line["pool"]).collect();
    assert_eq!(
        (pools, lines.len()),
        (["refs", "hosting", "cache"].map(serde_json::Value::from).iter().collect(), 5)
    );
}
