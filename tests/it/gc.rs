//! The gc that a push starts.

use std::path::PathBuf;

use crate::support::*;

/// Repositories `1.git` and `2.git`, for which the next push makes a gc due. That gc makes `NAME.in` once it has
/// repacked, and stops there until the gate of that name opens.
fn due_for_gc(config: &str, git: PathBuf) -> Sandbox {
    let sandbox = Sandbox::with_git(config, git).with_repo();
    let slow = r#"name=$(basename "$PWD" .git)
        if [ "$1" = repack ]; then
            REAL "$@"; : > $HOME/$name.in
            until [ -e $HOME/$name.go ] || [ ! -d $HOME ]; do sleep 0.02; done
        elif [ "$1" = --exec-path ]; then dirname $0
        else exec REAL "$@"; fi"#;
    let real = sandbox.path("real/bin/git");
    let setup = "mkdir -p real/bin real/libexec; cp -rs $(git --exec-path) real/libexec/git-core; cp $(command -v git) real/bin
        rm real/libexec/git-core/git; ln -s $(dirname $(command -v git))/../lib real/lib
        for n in 1 2; do git clone -q --bare repo.git $n.git; git -C $n.git repack -qad; done
        git config --global receive.unpackLimit 1; git config --global gc.autoPackLimit 1
        git config --global maintenance.strategy gc; git -C work commit -q --allow-empty -m more";
    sandbox.sh(setup).ok();
    sandbox.script("real/libexec/git-core/git", &slow.replace("REAL", real.to_str().unwrap()));
    sandbox
}

fn push(sandbox: &Sandbox, name: &str) {
    let serve = "env -u GIT_EXEC_PATH PATH=$HOME/real/bin:/usr/bin:/bin $HOME/shims/git-receive-pack";
    sandbox.sh(&format!("git -C work push -q --receive-pack='{serve}' $HOME/{name}.git main")).ok();
}

#[test]
fn it_takes_a_ticket_shows_and_is_covered_by_a_pause_while_the_pusher_goes_on() {
    for git in gits() {
        let sandbox = due_for_gc(&fixed(2), git);
        push(&sandbox, "1");
        sandbox.await_gate("1");
        let holder = &sandbox.pool("hosting")["holders"][0];
        assert_eq!(holder["service"], "gc");
        has(holder["repo"].as_str().unwrap(), "/1.git");

        let mut pause = sandbox.throttle(&["pause", "--wait"]).start();
        until("it has paused", || pause.out().contains("paused"));
        sandbox.json("status");
        assert!(alive(pause.pid()));
        sandbox.open_gate("1");
        pause.wait().ok();
        assert_eq!(
            sandbox.sh("ls 1.git/objects/pack/*.pack | wc -l; ls 1.git | grep gc || true").ok(),
            "1\n"
        );
    }
}

#[test]
fn it_queues_and_if_refused_is_left_to_the_next_push() {
    for git in gits() {
        let sandbox = due_for_gc(&fixed(2), git);
        // The pause begins during the push, so only the gc is held up.
        sandbox.script("2.git/hooks/post-receive", "$THROTTLE pause");
        push(&sandbox, "2");
        sandbox.await_count("hosting", "queued", 1);
        assert!(!sandbox.at_gate("2"));
        sandbox.configure("hosting.timeout = 0");
        sandbox.await_count("hosting", "refused", 1);
        until("it has cleaned up", || {
            sandbox.sh("find 2.git -name 'gc.*' -o -name '*.lock'").ok().is_empty()
        });
        assert!(!sandbox.at_gate("2"));

        sandbox
            .sh("$THROTTLE resume; rm 2.git/hooks/post-receive; git -C work commit -q --allow-empty -m next")
            .ok();
        push(&sandbox, "2");
        sandbox.await_gate("2");
    }
}

#[test]
fn a_push_that_needs_none_takes_one_ticket_and_its_hooks_find_gits_helpers() {
    for git in gits() {
        let sandbox = Sandbox::with_git("", git.clone()).with_repo();
        let hook = format!(
            r#"set -e; . "$GIT_EXEC_PATH/git-sh-setup"; . "$({} --exec-path)/git-sh-setup"; git-update-server-info; echo fine"#,
            git.display()
        );
        sandbox.script("repo.git/hooks/post-receive", &hook);
        has(&sandbox.shimmed("git -C work push file://$HOME/repo.git main:new").finish().err, "remote: fine");
        sandbox.await_count("hosting", "running", 0);
        assert_eq!(sandbox.count("hosting", "admitted"), 1);
    }
}

/// A repository for which the next push makes a gc due.
fn overgrown(config: &str, git: &str) -> Sandbox {
    let sandbox = Sandbox::with_git(config, git.into()).with_repo();
    let script = "git -C repo.git repack -qad; git config --global receive.unpackLimit 1
        git config --global gc.autoPackLimit 1; git config --global maintenance.strategy gc";
    sandbox.sh(script).ok();
    sandbox
}

const PUSH: &str =
    "git -C work commit -q --allow-empty -m $(date +%N); git -C work push -q file://$HOME/repo.git main";
const PACKS: &str = "ls repo.git/objects/pack/*.pack | wc -l";

fn three_gits() -> impl Iterator<Item = String> {
    gits().into_iter().map(|git| git.display().to_string()).chain([NEWEST_GIT.into()])
}

#[test]
fn the_pusher_waits_for_it_if_auto_detach_is_false() {
    needs!(NEWEST_GIT);
    for git in three_gits() {
        let sandbox = overgrown("", &git);
        let gate = ": > $HOME/hook.in; until [ -e $HOME/hook.go ] || [ ! -d $HOME ]; do sleep 0.02; done";
        sandbox.script("repo.git/hooks/pre-auto-gc", gate);
        let script = format!("git -C repo.git config gc.autoDetach false; {PUSH}; {PACKS}");
        let mut push = sandbox.shimmed(&script).start();
        sandbox.await_gate("hook");
        descendant(push.pid(), "pre-auto-gc");
        sandbox.open_gate("hook");
        assert_eq!(push.wait().ok(), "1\n", "{git}");
    }
}

#[test]
fn it_waits_out_a_pause_with_no_lock_in_the_repository_and_only_one_waits() {
    needs!(NEWEST_GIT);
    for git in three_gits() {
        // The pushes are exempt, so only their gcs are held up.
        let sandbox = overgrown("[[class]]\nname = 'pushes'\nservice = 'receive-pack'\nexempt = true", &git);
        // The client is not on the server, so its own commands are not held.
        let push =
            PUSH.replace("git -C", "/usr/bin/git -C").replace("push", "push --receive-pack=\"$SERVE\"");
        let serve = "SERVE=\"env -u GIT_EXEC_PATH PATH=$PATH git-receive-pack\"";
        sandbox.shimmed(&format!("$THROTTLE pause; {serve}; for n in 1 2 3; do {push}; done")).ok();
        let locks = sandbox.sh("$THROTTLE pause -- find repo.git -name '*.lock' -o -name 'gc.*'").ok();
        assert_eq!(locks, "", "{git}");
        sandbox.await_count("hosting", "queued", 1);
        assert_eq!(sandbox.sh(PACKS).ok(), "4\n");
        sandbox.throttle(&["resume"]).ok();
        sandbox.await_count("hosting", "queued", 0);
        sandbox.await_count("hosting", "running", 0);
        assert_eq!(
            (sandbox.sh(PACKS).ok(), sandbox.count("hosting", "admitted")),
            ("1\n".into(), 4),
            "{git}"
        );
    }
}
