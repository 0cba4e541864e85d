//! `pause`, and backups.

use crate::support::*;

/// Makes `NAME.in`, and waits for [`Sandbox::open_gate`].
pub fn gate(name: &str) -> String {
    format!(": > $HOME/{name}.in; until [ -e $HOME/{name}.go ] || [ ! -d $HOME ]; do sleep 0.02; done")
}

pub fn around(sandbox: &Sandbox, script: &str) -> Process {
    sandbox.throttle(&["pause", "--", "sh", "-ec", script]).start()
}

/// A `pause -- COMMAND` whose command has begun, and stands at the gate `name`.
pub fn backup(sandbox: &Sandbox, name: &str) -> Process {
    let backup = around(sandbox, &gate(name));
    sandbox.await_gate(name);
    backup
}

fn push(sandbox: &Sandbox, branch: &str) -> std::process::Command {
    sandbox.shimmed(&format!("exec git -C work push -q file://$HOME/repo.git main:{branch}"))
}

fn is_paused(sandbox: &Sandbox) -> bool {
    !sandbox.json("status")["paused"].is_null()
}

#[track_caller]
pub fn is_held(sandbox: &Sandbox, command: &mut std::process::Command) -> Process {
    let process = sandbox.enqueue(command);
    assert_eq!(sandbox.pool("hosting")["waiters"][0]["waiting_for"], "pause");
    process
}

#[test]
fn a_pause_lets_running_work_finish_queues_the_rest_and_shows_everywhere() {
    let sandbox = Sandbox::new("[pack_objects_limiting]").with_repo();
    let mut running = sandbox.shim("git-upload-pack").arg("repo.git").start();
    sandbox.await_count("refs", "running", 1);
    let mut job = sandbox.hold("hosting");
    let mut pause = sandbox.throttle(&["pause", "--wait"]).start();
    until("it says what it waits for", || pause.out().contains(", run for "));
    let mut new = sandbox.clone_to("new").start();
    sandbox.await_count("refs", "queued", 1);
    for (view, sign) in [
        ("status", "PAUSED"),
        ("metrics", "git_throttle_paused 1"),
        ("health", "drain"),
        ("doctor", "PAUSED"),
    ] {
        has(&sandbox.throttle(&[view]).finish().out, sign);
    }
    // Its pack stage begins after the pause, and is not held up.
    running.send(sandbox.clone_request());
    has(&running.wait().ok(), "PACK");
    assert!(alive(pause.pid()));
    job.finish();
    pause.wait().ok();
    assert_eq!(sandbox.pool("refs")["waiters"][0]["waiting_for"], "pause");
    sandbox.throttle(&["resume"]).ok();
    new.wait().ok();
}

#[test]
fn a_pause_with_a_length_ends_by_itself() {
    let sandbox = Sandbox::new("log = '$HOME/log'");
    sandbox.sh("$THROTTLE pause --for 3s; $THROTTLE run -- true").ok();
    assert!(sandbox.logged("decision")[0]["wait"].as_f64() > Some(0.5) && !is_paused(&sandbox));
}

#[test]
fn a_command_runs_once_pushes_have_drained_and_its_status_and_output_are_its_own() {
    let sandbox = Sandbox::new("").with_repo();
    sandbox.script("repo.git/hooks/update", &gate("hook"));
    let mut early = push(&sandbox, "early").start();
    sandbox.await_gate("hook");
    let mut backup =
        around(&sandbox, &format!("git -C repo.git branch --list early late; {}; exit 7", gate("copy")));
    until("it waits for the push", || backup.err().contains("receive-pack for "));
    let mut late = is_held(&sandbox, &mut push(&sandbox, "late"));
    assert!(!sandbox.at_gate("copy"));
    sandbox.open_gate("hook");
    early.wait().ok();
    sandbox.await_gate("copy");
    assert_eq!(sandbox.count("hosting", "queued"), 1);
    sandbox.open_gate("copy");
    let result = backup.wait();
    assert_eq!((result.code, &result.out[..]), (7, "  early\n"));
    late.wait().ok();
    assert_eq!(sandbox.throttle(&["pause", "--", "/nowhere"]).finish().code, 127);
    assert!(!is_paused(&sandbox));
}

#[test]
fn a_pause_ends_with_its_command_however_either_is_killed() {
    for (victim, signal_sent) in [(0, Signal::SIGKILL), (0, Signal::SIGTERM), (1, Signal::SIGKILL)] {
        let sandbox = Sandbox::new("");
        let mut backup = backup(&sandbox, "copy");
        let pids = [backup.pid(), git_throttle::host::process::family(backup.pid()).unwrap()[1]];
        let waiter = is_held(&sandbox, &mut sandbox.job("hosting"));
        signal(pids[victim], signal_sent);
        assert_eq!(backup.wait().code, 128 + signal_sent as i32);
        waiter.await_in();
        until("the command has gone too", || !alive(pids[1]));
    }
}

#[test]
fn pauses_add_up() {
    let sandbox = Sandbox::new("");
    sandbox.sh("$THROTTLE pause --for 1h; $THROTTLE pause --for 1ms; $THROTTLE pause -- true").ok();
    assert!(sandbox.json("status")["paused"]["remaining_seconds"].as_f64() > Some(3000.0));
    let mut backups = ["a", "b"].map(|name| backup(&sandbox, name));
    let waiter = is_held(&sandbox, &mut sandbox.job("hosting"));
    let resumed = sandbox.throttle(&["resume"]).finish();
    assert_eq!(resumed.code, 1);
    has(&resumed.err, &backups[0].pid().to_string());
    sandbox.open_gate("a");
    backups[0].wait().ok();
    assert!(is_paused(&sandbox) && !waiter.is_in());
    sandbox.open_gate("b");
    backups[1].wait().ok();
    waiter.await_in();
}

#[test]
fn run_and_git_work_inside_the_command_even_with_a_clean_environment() {
    let sandbox = Sandbox::new("hosting.timeout = 0\nrefs.timeout = 0").with_repo();
    let script =
        "env -i $THROTTLE --config config.toml --state-dir state run -- /usr/bin/git -C repo.git repack -qad
        shims/git clone -q --mirror file://$HOME/repo.git copy.git";
    around(&sandbox, script).finish().ok();
    assert_eq!(sandbox.sh("ls repo.git/objects/pack/*.pack copy.git/HEAD | wc -l").ok(), "2\n");
}

#[test]
fn the_wait_is_not_held_up_by_what_can_only_read() {
    for config in [String::new(), fixed(4)] {
        let sandbox = Sandbox::new(&config).with_big_repo();
        let silent = sandbox.shim("git-upload-pack").arg("repo.git").start();
        let mut stuck = sandbox.shim("git-upload-pack").arg("repo.git").start_piped();
        stuck.send(sandbox.clone_request());
        until("both are served", || !silent.out().is_empty() && sandbox.count("hosting", "running") > 0);
        sandbox.throttle(&["pause", "--", "true"]).ok();
        has(&sandbox.throttle(&["pause", "--wait"]).ok(), "only reading");
        assert!(alive(silent.pid()) && alive(stuck.pid()));
    }
}

#[test]
fn a_wait_with_no_command_lets_a_clone_that_is_moving_finish() {
    let sandbox = Sandbox::new("").with_repo().with_gate();
    let mut clone = sandbox.gated_clone("g");
    sandbox.await_gate("g");
    let mut pause = sandbox.throttle(&["pause", "--wait"]).start();
    until("it waits for the clone", || pause.out().contains("upload-pack for "));
    sandbox.open_gate("g");
    clone.wait().ok();
    pause.wait().ok();
}

#[test]
fn the_wait_can_be_bounded_and_then_fails_and_lifts_its_pause() {
    let sandbox = Sandbox::new("");
    let _job = sandbox.hold("hosting");
    for ending in ["--wait", "-- touch ran"] {
        let result = sandbox.sh(&format!("$THROTTLE pause --timeout 100ms {ending}")).finish();
        assert_eq!(result.code, 1);
        has(&result.err, "gave up after 100ms of waiting for ");
        assert!(!is_paused(&sandbox) && !sandbox.path("ran").exists());
    }
}

#[test]
fn it_fails_if_writes_cannot_be_held() {
    for mode in ["observe", "off"] {
        let sandbox = Sandbox::new(&format!("mode = '{mode}'"));
        for ending in ["--wait", "-- touch ran"] {
            let result = sandbox.sh(&format!("$THROTTLE pause {ending}")).finish();
            assert_eq!((result.code, sandbox.path("ran").exists()), (1, false));
            has(&result.err, "holds nothing back");
        }
    }
    let sandbox = Sandbox::new("mode = 'observe'");
    let result = sandbox.sh("$THROTTLE run -- true; $THROTTLE --config /dev/null pause --wait").finish();
    has(&result.err, "clients read another config file");

    for (flags, event) in [
        ("", "echo \"mode = 'observe'\" > config.toml"),
        ("--for 1s", "while $THROTTLE status | grep -q PAUSED; do :; done"),
    ] {
        let result =
            Sandbox::new("").sh(&format!("$THROTTLE pause {flags} -- sh -c \"$0\"")).arg(event).finish();
        assert_eq!(result.code, 1, "{event}");
        has(&result.err, "writes are no longer held");
    }
}

#[test]
fn a_push_that_has_begun_finishes_though_its_hook_reads_over_a_new_connection() {
    for config in [String::new(), fixed(4)] {
        let sandbox = Sandbox::new(&config).with_repo();
        sandbox.sh("mkfifo asked done").ok();
        sandbox.script(
            "repo.git/hooks/pre-receive",
            &format!("{}; echo > $HOME/asked; cat $HOME/done", gate("hook")),
        );
        let mut reader =
            sandbox.shimmed("cat asked; git clone -q file://$HOME/repo.git read; echo > done").start();
        let mut push = push(&sandbox, "new").start();
        sandbox.await_gate("hook");
        let mut backup = around(&sandbox, "git -C repo.git rev-parse new");
        until("it has paused", || is_paused(&sandbox));
        sandbox.open_gate("hook");
        [&mut reader, &mut push, &mut backup].into_iter().for_each(|process| _ = process.wait().ok());
    }
}

#[test]
fn a_hooks_background_job_is_waited_for_or_else_held() {
    let sandbox = Sandbox::new("").with_repo();
    // The second closes its descriptors, as a daemon does.
    let jobs = format!(
        "({}; git update-ref refs/heads/first main) >/dev/null 2>&1 &
        bash -c 'exec 40>&- 41>&- 42>&-; {}; git update-ref refs/heads/second main' >/dev/null 2>&1 &",
        gate("first"),
        gate("second")
    );
    sandbox.script("repo.git/hooks/post-receive", &jobs);
    let mut push = push(&sandbox, "new").start();
    push.wait().ok();
    sandbox.await_gate("second");
    let branches = "git -C repo.git branch --list first second";
    let mut backup = around(&sandbox, &format!("{branches}; {}; {branches}", gate("copy")));
    until("it names the job", || backup.err().contains("hooks/post-receive"));
    sandbox.open_gate("first");
    sandbox.await_gate("copy");
    sandbox.open_gate("second");
    sandbox.await_count("hosting", "queued", 1);
    sandbox.open_gate("copy");
    assert_eq!(backup.wait().ok(), "  first\n  first\n");
    until("the second job goes on", || sandbox.sh(branches).ok().contains("second"));
}

#[test]
fn an_exempt_class_reads_but_does_not_push_during_a_backup() {
    let sandbox = Sandbox::new("[[class]]\nname = 'all'\nexempt = true").with_repo();
    let mut backup = backup(&sandbox, "copy");
    sandbox.clone_to("x").ok();
    let mut push = is_held(&sandbox, &mut push(&sandbox, "new"));
    sandbox.open_gate("copy");
    [&mut backup, &mut push].into_iter().for_each(|process| _ = process.wait().ok());
}

#[test]
fn a_pause_outlasts_a_damaged_table_and_the_removal_of_the_state_folder() {
    for damage in
        ["head -c 9000 /dev/urandom | tee state/table.* > state/pauses", "mv state gone; rm -r gone"]
    {
        let sandbox = Sandbox::new("");
        sandbox.sh(&format!("$THROTTLE pause; {damage}")).ok();
        assert!(is_paused(&sandbox));
        let mut waiter = is_held(&sandbox, &mut sandbox.job("hosting"));
        sandbox.throttle(&["resume"]).ok();
        waiter.finish().ok();

        let mut backup = backup(&sandbox, "copy");
        sandbox.sh(damage).ok();
        let waiter = is_held(&sandbox, &mut sandbox.job("hosting"));
        sandbox.open_gate("copy");
        backup.wait().ok();
        waiter.await_in();
    }
}

#[test]
fn a_backup_fails_if_the_command_of_another_pause_writes_meanwhile() {
    let sandbox = Sandbox::new("");
    let mut backup = backup(&sandbox, "copy");
    around(&sandbox, "$THROTTLE run -- true").finish().ok();
    sandbox.open_gate("copy");
    let result = backup.wait();
    assert_eq!(result.code, 1);
    has(&result.err, "the command of another pause");
}

#[test]
fn a_hooks_background_job_can_read_over_a_new_connection() {
    let sandbox = Sandbox::new("").with_repo();
    sandbox.sh("mkfifo done").ok();
    sandbox.script("repo.git/hooks/post-receive", "cat $HOME/done >/dev/null 2>&1 &");
    let mut push = push(&sandbox, "new").start();
    push.wait().ok();
    let mut backup = around(&sandbox, "true");
    until("it names the job", || backup.err().contains("/done"));
    sandbox.shimmed("git clone -q file://$HOME/repo.git read; echo > done").ok();
    backup.wait().ok();
}

#[test]
fn the_command_runs_with_nobody_reading_and_keeps_an_ignored_signal_ignored() {
    let sandbox = Sandbox::new("");
    let script = "read go; exec nohup $THROTTLE pause -- sh -c 'kill -HUP $PPID $$; : > ran' 2>&1";
    let mut backup = sandbox.sh(script).start_piped();
    backup.child.stdout.take();
    backup.send("\n");
    backup.wait().ok();
    assert!(sandbox.path("ran").exists());
}

#[test]
fn a_backup_by_an_account_that_does_not_serve_git_fails() {
    needs!("root", "ip");
    let guest = Guest::new("");
    guest.sh("rm -r /run/git-throttle; runuser -u git -- git-throttle run -- true").ok();
    let result = guest.sh("runuser -u www-data -- git-throttle pause -- true").finish();
    assert_eq!(result.code, 1);
    has(&result.err, "run this as git");
}

#[test]
fn a_backup_waits_for_a_command_that_has_closed_its_descriptors() {
    let sandbox = Sandbox::new("");
    let script = format!("exec 40>&- 41>&- 42>&-; {}; echo written > file", gate("command"));
    let _command = sandbox.throttle(&["run", "--", "bash", "-c", &script]).start();
    sandbox.await_gate("command");
    let mut backup = around(&sandbox, "cat file");
    until("it waits or has not", || {
        backup.err().contains("waiting for") || backup.err().contains("nothing is")
    });
    sandbox.open_gate("command");
    assert_eq!(backup.wait().ok(), "written\n");
}
