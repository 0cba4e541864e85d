//! A backup turns nobody away, and every write that passes through our binary is held or waited for.

use std::process::Command;

use crate::pause::{around, backup, gate, is_held};
use crate::support::*;

/// The stateless request by which a client pushes `work`'s newest commit to the new branch `name`.
fn push_body(name: &str) -> String {
    format!(
        "line=\"$(printf %040d 0) $(git -C work rev-parse main) refs/heads/{name}\"
        printf '%04x%s0000' $((${{#line}} + 4)) \"$line\"; git -C work pack-objects -q --all --stdout </dev/null"
    )
}

fn http(sandbox: &Sandbox, method: &str, path: &str, script: &str) -> Command {
    let mut command = sandbox.sh(script);
    command.env("REQUEST_METHOD", method).env("PATH_INFO", path).env("GIT_PROJECT_ROOT", sandbox.root());
    command.env("CONTENT_TYPE", "application/x-git-receive-pack-request");
    command.env("GIT_HTTP_EXPORT_ALL", "1").env("REMOTE_USER", "alice");
    command
}

/// Each way to write that takes no ticket for a push. All end by making the branch `name`.
fn writers(sandbox: &Sandbox, name: &str) -> Vec<Command> {
    let branch = format!("git -C $HOME/repo.git branch {name} main");
    sandbox.script(&format!("lfs-{name}"), &branch);
    let lfs = format!(
        "echo \"shell.lfs_transfer = '$HOME/lfs-{name}'\" > lfs-{name}.toml
        SSH_ORIGINAL_COMMAND='git-lfs-transfer repo.git upload' exec $THROTTLE --config lfs-{name}.toml --state-dir state shell"
    );
    let backend = format!("({}) | $THROTTLE cgi -- git http-backend", push_body(name));
    vec![
        sandbox.sh(&lfs),
        sandbox.shimmed(&branch),
        http(sandbox, "POST", "/repo.git/git-receive-pack", &backend),
        http(sandbox, "PUT", "/repo.git/info/lfs/objects/1", &format!("exec $THROTTLE cgi -- {branch}")),
        // A page is taken to read, so its ticket does not cover a write.
        http(sandbox, "GET", "/repo.git/log", &format!("exec $THROTTLE cgi -- $HOME/shims/{branch}")),
        // This pool is off.
        sandbox.sh(&format!("exec $THROTTLE run --pool pack-objects -- {branch}")),
    ]
}

const WAYS_TO_WRITE: usize = 6;

#[test]
fn a_write_that_begins_during_a_backup_is_held() {
    for way in 0..WAYS_TO_WRITE {
        let sandbox = Sandbox::new("").with_repo();
        let mut backup = backup(&sandbox, "copy");
        let mut writer = writers(&sandbox, "new").remove(way).start();
        until("it waits", || {
            assert!(alive(writer.pid()), "writer {way} was not held");
            sandbox.pool("hosting")["waiters"][0]["waiting_for"] == "pause"
        });
        assert_eq!(sandbox.sh("git -C repo.git branch --list new").ok(), "");
        sandbox.open_gate("copy");
        backup.wait().ok();
        writer.wait().ok();
        sandbox.sh("git -C repo.git rev-parse new").ok();
    }
}

#[test]
fn a_write_that_has_begun_is_waited_for() {
    for way in 0..WAYS_TO_WRITE {
        let sandbox = Sandbox::new("").with_repo();
        sandbox.script("repo.git/hooks/reference-transaction", &gate("write"));
        sandbox.throttle(&["run", "--", "true"]).ok();
        let mut writer = writers(&sandbox, "new").remove(way).start();
        sandbox.await_gate("write");
        let mut backup = around(&sandbox, "git -C repo.git branch --list new");
        until("it waits or has not", || backup.err().contains("waiting for") || !alive(backup.pid()));
        sandbox.open_gate("write");
        writer.wait().ok();
        assert_eq!(backup.wait().ok(), "  new\n", "writer {way}");
    }
}

#[test]
fn clones_pages_and_downloads_go_on_during_a_backup_unless_it_holds_all() {
    let sandbox =
        Sandbox::new("shell.lfs_transfer = '/bin/true'\nhosting.timeout = 0\nrefs.timeout = 0").with_repo();
    let reads = "rm -rf x; git clone -q file://$HOME/repo.git x; git -C repo.git bundle create -q $HOME/bundle main
        REQUEST_METHOD=GET $THROTTLE cgi -- true; REQUEST_METHOD=POST PATH_INFO=/repo.git/git-upload-pack $THROTTLE cgi -- true
        SSH_ORIGINAL_COMMAND='git-lfs-transfer repo.git download' $THROTTLE --config config.toml --state-dir state shell";
    let mut backup = backup(&sandbox, "copy");
    sandbox.shimmed(reads).ok();
    has(&sandbox.throttle(&["health"]).ok(), "ready");
    has(&sandbox.throttle(&["status"]).ok(), "writes queue until");

    let mut whole = sandbox.throttle(&["pause", "--all", "--", "sh", "-c", &gate("all")]).start();
    sandbox.await_gate("all");
    has(&sandbox.shimmed(reads).finish().err, "paused for maintenance");
    has(&sandbox.throttle(&["health"]).ok(), "drain");
    sandbox.open_gate("all");
    whole.wait().ok();
    sandbox.shimmed(reads).ok();
    sandbox.open_gate("copy");
    backup.wait().ok();
}

#[test]
fn what_waits_for_a_pause_has_the_time_out_of_hosting_in_every_pool() {
    let sandbox = Sandbox::new(
        "refs.timeout = '10ms'\nrefs.fixed.limit = 1\nrefs.adaptive.headroom = false\n\
        hosting.strategy = 'fixed'\n[pack_objects_limiting]\nmax_queue_wait = '10ms'",
    );
    sandbox.throttle(&["pause"]).ok();
    let mut jobs = ["refs", "refs", "pack-objects"].map(|pool| sandbox.job(pool).start());
    until("all have outwaited their own pools", || {
        assert!(jobs.iter().all(|job| alive(job.pid())), "one has been refused");
        let has_waited =
            |pool: &str, place: usize| sandbox.pool(pool)["waiters"][place]["seconds"].as_f64() > Some(1.0);
        has_waited("refs", 1) && has_waited("pack-objects", 0)
    });
    // The second in `refs` must now wait for the first, which is part of its wait for the pause.
    sandbox.throttle(&["resume"]).ok();
    until("one is in", || jobs[..2].iter().any(Process::is_in));
    jobs.iter_mut().for_each(|job| drop(job.child.stdin.take()));
    jobs.iter_mut().for_each(|job| _ = job.wait().ok());

    sandbox.configure("hosting.timeout = '200ms'\nrefs.timeout = 0");
    sandbox.throttle(&["pause"]).ok();
    has(&sandbox.job("refs").finish().err, "paused for maintenance, and timed out after ");
}

#[test]
fn a_plain_pause_holds_a_new_git_command_that_may_write() {
    let sandbox = Sandbox::new("").with_repo();
    sandbox.throttle(&["pause"]).ok();
    let mut gc = is_held(&sandbox, &mut sandbox.shimmed("git -C repo.git gc -q"));
    sandbox.throttle(&["resume"]).ok();
    gc.wait().ok();
}

#[test]
fn a_backup_names_the_writers_that_it_cannot_hold() {
    let sandbox = Sandbox::new("shell.lfs_authenticate = '/bin/true'");
    for ending in ["-- true", "--wait"] {
        let said = sandbox.sh(&format!("$THROTTLE pause {ending} 2>&1")).ok();
        ["runs the real git", "a hook's daemon", "LFS"].iter().for_each(|part| has(&said, part));
        lacks(&said, "nothing");
    }
}
