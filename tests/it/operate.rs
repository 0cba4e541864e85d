//! `status`, `top`, `metrics`, `pause`, `health` and `storm`.

use crate::support::*;

/// One holder and two waiters, one of them with a name that is long, wide and hostile.
fn busy() -> (Sandbox, [Process; 3]) {
    let sandbox = Sandbox::new(&fixed(1)).with_repo();
    let holder = sandbox.shim("git-upload-pack").arg("repo.git").env("GL_USER", "alice").start();
    sandbox.await_count("hosting", "running", 1);
    let hostile = format!("{}\x1b[31m\r", "界".repeat(60));
    let odd = sandbox.enqueue(sandbox.shim("git-receive-pack").arg(&hostile).env("GL_USER", &hostile));
    let waiter = sandbox.waiter();
    (sandbox, [holder, odd, waiter])
}

#[test]
fn status_fits_80_columns_and_shows_names_as_text() {
    let (sandbox, _work) = busy();
    let text = sandbox.throttle(&["status"]).ok();
    for part in ["hosting: limit 1 (fixed)", "1 running, 2 queued", "alice", "repo.git", "\\u{1b}[31m\\r"] {
        has(&text, part);
    }
    assert!(
        text.lines().all(|line| unicode_width::UnicodeWidthStr::width(line) <= 80 && !line.contains('\x1b')),
        "{text}"
    );
    let holder = &sandbox.pool("hosting")["holders"][0];
    assert!(holder["memory_bytes"].as_u64() > Some(0) && holder["cpu_seconds"].is_f64());
}

#[test]
fn views_make_no_state_take_no_ticket_and_are_quiet_on_a_broken_pipe() {
    let sandbox = Sandbox::new("");
    for view in ["status", "metrics", "health", "config", "cache"] {
        let mut reader_gone = sandbox.sh(&format!("read go; exec $THROTTLE {view}")).start_piped();
        reader_gone.child.stdout.take();
        reader_gone.send("\n");
        assert_eq!(reader_gone.wait(), Finished { code: 0, out: String::new(), err: String::new() });
    }
    assert!(!sandbox.path("state").exists());
}

#[test]
fn top_ends_when_its_terminal_hangs_up_in_the_middle_of_a_key() {
    needs!("tmux");
    let (sandbox, _work) = busy();
    let terminal = Terminal::new(&sandbox);
    terminal.enter("$THROTTLE top");
    terminal.shows("STRATEGY");
    let top = descendant(terminal.tmux("display -p '#{pane_pid}'").trim().parse().unwrap(), " top");
    terminal.tmux("send-keys -H 1b 5b");
    let reads_its_terminal = format!("{} 0x0 ", libc::SYS_read);
    until("top waits for the rest", || {
        read_so_far(format!("/proc/{top}/syscall")).starts_with(&reads_its_terminal)
    });
    terminal.tmux("kill-server");
    until("top has ended", || !alive(top));
}

#[test]
fn top_in_a_real_terminal() {
    needs!("tmux");
    let (sandbox, _work) = busy();
    let terminal = Terminal::new(&sandbox);
    terminal.enter("before=$(stty -g); $THROTTLE top; [ $before = $(stty -g) ] && echo re''stored");
    ["alice", "repo.git", "queued 2", "WAITING FOR"].iter().for_each(|part| _ = terminal.shows(part));
    sandbox.configure(&fixed(2));
    terminal.shows("the limit went from 1 to 2");
    for size in ["-x 1 -y 1", "-x 20 -y 5", "-x 200 -y 60", "-x 60 -y 12"] {
        terminal.tmux(&format!("resize-window {size}"));
    }
    sandbox.throttle(&["pause"]).ok();
    terminal.shows("PAUSED");
    terminal.tmux("send-keys q");
    terminal.shows("\nrestored");
    assert_eq!(terminal.tmux("display -p '#{alternate_on}#{cursor_flag}'"), "01\n");

    terminal.enter("clear; $THROTTLE top; echo en''ded");
    terminal.shows("STRATEGY");
    signal(
        descendant(terminal.tmux("display -p '#{pane_pid}'").trim().parse().unwrap(), " top"),
        Signal::SIGTERM,
    );
    terminal.shows("ended");
    assert_eq!(terminal.tmux("display -p '#{alternate_on}'"), "0\n");
}

#[test]
fn status_respects_no_color() {
    needs!("tmux");
    let sandbox = Sandbox::new("");
    let terminal = Terminal::new(&sandbox);
    terminal.enter("NO_COLOR=1 $THROTTLE status");
    lacks(&terminal.shows("refs: limit"), "\x1b[1m");
    terminal.enter("$THROTTLE status; echo do''ne");
    has(&terminal.shows("\ndone"), "\x1b[1mhosting");
}

#[test]
fn metrics_pass_promtool_and_carry_no_names() {
    needs!("promtool");
    let (sandbox, _work) = busy();
    sandbox.configure(&format!("{}hosting.queue.max = 2", fixed(1)));
    sandbox.job("hosting").finish().was_refused();
    sandbox.sh("umask 077; $THROTTLE metrics --output git.prom; promtool check metrics < git.prom; [ $(stat -c %a git.prom) = 644 ]").ok();
    let text = read(sandbox.path("git.prom"));
    let lines = [
        "queued{pool=\"hosting\"} 2",
        "refused_total{pool=\"hosting\",reason=\"queue_full\"} 1",
        "wait_seconds_bucket{pool=\"hosting\",le=\"300\"} 1",
    ];
    lines.iter().for_each(|line| has(&text, &format!("\ngit_throttle_{line}\n")));
    lacks(&text, "alice");

    let rules = read(project("contrib/prometheus/alerts.yml"));
    for name in rules
        .split(|character: char| !character.is_alphanumeric() && character != '_')
        .filter(|word| word.starts_with("git_throttle_"))
    {
        has(&text, &format!("# TYPE {name} "));
    }
    sandbox
        .command("promtool")
        .args(["test", "rules"])
        .arg(project("contrib/prometheus/alerts.test.yml"))
        .ok();
}

#[test]
fn metrics_still_say_that_an_unusable_pool_lets_work_through() {
    let sandbox = Sandbox::new("log = '$HOME/log'");
    let result =
        sandbox.sh("mkdir -m 777 state; $THROTTLE run -- true; $THROTTLE metrics --output git.prom").finish();
    assert_eq!(result.code, 1);
    for line in ["\ngit_throttle_pool_usable 0\n", "\ngit_throttle_unthrottled_total 1\n"] {
        has(&read(sandbox.path("git.prom")), line);
    }
}

#[test]
fn haproxy_moves_traffic_away_from_a_full_and_from_a_paused_server() {
    needs!("root", "ip", "haproxy", "socat");
    let guest = Guest::new(&fixed(1));
    let script = r#"cd /usr/local/share/git-throttle/haproxy
        port=$(sed -n 's/^ListenStream=//p' *.socket) agent=$(sed -n 's/^ExecStart=//p' *.service)
        for n in 1 2; do
            GIT_THROTTLE_STATE_DIR=/run/pool$n socat TCP-LISTEN:$port,bind=127.0.0.$n,fork,reuseaddr "EXEC:$agent" &
            socat TCP-LISTEN:22,bind=127.0.0.$n,fork,reuseaddr "EXEC:echo $n" &
        done
        printf '%s\n' global ' stats socket /run/admin level admin' defaults ' timeout connect 5s' ' timeout client 5s' \
            'frontend in' ' bind 127.0.0.1:2222' ' default_backend git' > /etc/haproxy/test.cfg
        sed 's/git\([12]\).example.com/127.0.0.\1/' haproxy.cfg >> /etc/haproxy/test.cfg
        exec haproxy -f /etc/haproxy/test.cfg"#;
    let _haproxy = guest.serve(script, 2222);
    let share_of_first = |what: &str, wanted: std::ops::RangeInclusive<usize>| {
        until(what, || {
            let answers = guest.sh("for n in $(seq 20); do socat -u TCP:127.0.0.1:2222 -; done").ok();
            answers.lines().count() == 20 && wanted.contains(&answers.matches('1').count())
        });
    };
    share_of_first("both get traffic", 8..=12);
    let mut holder = guest.sh("exec git-throttle --state-dir /run/pool1 run -- cat").start();
    share_of_first("the full one gets next to none", 0..=1);
    holder.finish();
    guest.sh("git-throttle --state-dir /run/pool2 pause").ok();
    share_of_first("the paused one gets none", 20..=20);
    guest.sh("git-throttle --state-dir /run/pool2 resume").ok();
    share_of_first("both get traffic again", 8..=12);

    let order = |line: &str| guest.sh(&format!("echo '{line}' | socat - /run/admin")).ok();
    let server =
        order("show servers state git").lines().nth(2).unwrap().split(' ').nth(3).unwrap().to_owned();
    order(&format!("set server git/{server} state drain"));
    let _holder = guest.sh("exec git-throttle --state-dir /run/pool1 run -- cat").start();
    until("it has heard from the agent again", || {
        !order(&format!("get weight git/{server}")).starts_with("100 ")
    });
    has(&order("show stat"), "DRAIN");
}

#[test]
fn haproxy_sends_one_repository_to_one_server_while_that_has_room() {
    needs!("root", "ip", "haproxy", "socat", "curl");
    let guest = Guest::new(&fixed(1));
    let script = r#"cd /usr/local/share/git-throttle/haproxy
        for n in 1 2; do
            GIT_THROTTLE_STATE_DIR=/run/pool$n socat TCP-LISTEN:9419,bind=127.0.0.$n,fork,reuseaddr "EXEC:git-throttle health" &
            mkdir -p /srv/$n; for repo in $(seq 12); do mkdir -p /srv/$n/$repo.git/info /srv/$n/$repo; echo $n | tee /srv/$n/$repo.git/info/refs > /srv/$n/$repo/git-upload-pack; done
            /usr/bin/python3 -m http.server --bind 127.0.0.$n --directory /srv/$n 80 2>/dev/null &
        done
        printf '%s\n' defaults ' timeout connect 5s' ' timeout client 5s' 'frontend in' ' mode http' ' bind 127.0.0.1:8080' ' default_backend git-http' > /etc/haproxy/test.cfg
        sed 's/git\([12]\).example.com/127.0.0.\1/' haproxy.cfg >> /etc/haproxy/test.cfg
        exec haproxy -f /etc/haproxy/test.cfg"#;
    let _haproxy = guest.serve(script, 8080);
    let servers =
        |path: &str| guest.sh(&format!("curl -s '127.0.0.1:8080/[1-12]{path}'")).ok().replace('\n', "");
    let is_spread = |found: &str| found.len() == 12 && found.contains('1') && found.contains('2');
    until("both servers are up", || is_spread(&servers(".git/info/refs")));
    let usual = servers(".git/info/refs?service=git-upload-pack");
    assert_eq!(servers("/git-upload-pack"), usual);
    let mut holder = guest.sh("exec git-throttle --state-dir /run/pool1 run -- cat").start();
    until("the full one gets next to none", || servers("/git-upload-pack").matches('2').count() >= 11);
    holder.finish();
    until("each is back where its packs are", || servers("/git-upload-pack") == usual);
}

#[test]
fn storm_compares_real_clones_and_a_small_fetch_in_a_scratch_pool() {
    // A fetch that waits for its pack is connected to a real git all the same.
    let sandbox = Sandbox::new(&format!("fetch_ticket = 'pack'\n{}", fixed(1))).with_big_repo().with_gate();
    sandbox.script("only-big", "case $PWD in */repo.git) exec $HOME/gate \"$@\"; esac; exec \"$@\"");
    sandbox.sh("git config --global uploadpack.packObjectsHook $HOME/only-big").ok();
    let mut storm = sandbox
        .throttle(&["storm", "repo.git", "--clients", "3"])
        .env("GATE", "g")
        .env("TMPDIR", sandbox.root())
        .start();
    until("it shows progress", || storm.err().contains("3 packs being built"));
    sandbox.open_gate("g");
    let table = storm.wait().ok();
    // The median, since one look can see both a pack that ends and the next one.
    let packs = |row: &str| {
        table.lines().find_map(|line| line.strip_prefix(row)?.split_whitespace().nth(4)?.parse::<u32>().ok())
    };
    assert!(packs("throttled").is_some_and(|packs| packs <= 1), "{table}");
    has(table.lines().find(|line| line.starts_with("plain git")).unwrap(), "(most 3)");
    assert_eq!(sandbox.packs_built(), 6);
    has(&table, "small fetch\n");
    assert!(table.lines().any(|line| line.starts_with("plain git") && line.ends_with(" ms")), "{table}");
    lacks(&sandbox.sh("ls").ok().replace("git-throttle.storm", "state"), "state");
    has(&sandbox.throttle(&["storm", "missing"]).finish().err, "not a git repository");
}

#[test]
fn storm_leaves_the_servers_log_and_cache_alone() {
    let sandbox = Sandbox::new(&crate::cache::config("")).with_repo();
    // Only a pack that costs something is shared.
    let spend = format!("case $PWD in */repo.git) cost=40; {};; esac", crate::cache::SPEND);
    sandbox.script("hook", &format!("echo $PWD >> $HOME/built; {spend}; exec \"$@\""));
    sandbox.sh("git config --global uploadpack.packObjectsHook $HOME/hook").ok();
    sandbox.throttle(&["storm", "repo.git", "--clients", "6"]).ok();
    // Plain git builds six. The small fetch may have taken an empty cache's one bet, so the first clone need not be shared.
    let built = read(sandbox.path("built")).matches("/repo.git\n").count();
    assert!((7..12).contains(&built), "{built} packs were built");
    assert!(!sandbox.path("log").exists() && !sandbox.path("cache").exists());
}
