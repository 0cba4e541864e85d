//! `cancel`, `block` and `unblock`, also from `top`.

use crate::cache::{cached, follower, is_whole};
use crate::support::*;

#[track_caller]
fn was_cancelled(client: &mut Process) {
    let result = client.wait();
    assert_ne!(result.code, 0);
    has(&result.err, "git-throttle: cancelled by the server's operator");
    lacks(&result.err, "corrupt");
}

#[track_caller]
fn was_blocked(result: Finished) {
    assert_ne!(result.code, 0);
    has(&result.err, "git-throttle: blocked by the server's operator");
}

fn cancel(sandbox: &Sandbox, target: &str) -> String {
    sandbox.sh(&format!("$THROTTLE cancel {target}")).ok()
}

fn push(sandbox: &Sandbox) -> std::process::Command {
    let mut push = sandbox.shimmed("exec git -C work push -q file://$HOME/repo.git main:one main:two");
    push.env("REMOTE_USER", "pusher");
    push
}

#[test]
fn cancel_ends_waiting_and_running_fetches_and_no_others() {
    for ticket in ["connection", "pack"] {
        let sandbox =
            Sandbox::new(&format!("fetch_ticket = '{ticket}'\n{}", fixed(2))).with_repo().with_gate();
        let clone = |name: &str, address: &str| {
            let mut clone = sandbox.clone_to(name);
            clone.env("GATE", name).env("REMOTE_USER", name).env("REMOTE_ADDR", address);
            clone
        };
        let mut running = [clone("a", "10.0.0.1").start(), clone("b", "192.0.2.1").start()];
        ["a", "b"].iter().for_each(|name| sandbox.await_gate(name));
        let mut waiting =
            [sandbox.enqueue(&mut clone("c", "10.0.0.2")), sandbox.enqueue(&mut clone("d", "192.0.2.2"))];
        let id = sandbox.pool("hosting")["waiters"][1]["id"].as_str().unwrap().to_owned();
        has(&cancel(&sandbox, &id), &format!("cancelled {id}, upload-pack for d "));
        was_cancelled(&mut waiting[1]);
        let hook = descendant(running[0].pid(), "/gate git");
        assert_eq!(cancel(&sandbox, "--client 10.0.0.0/8").lines().count(), 2);
        was_cancelled(&mut waiting[0]);
        was_cancelled(&mut running[0]);
        until("its work has ended", || !alive(hook));
        sandbox.open_gate("b");
        running[1].wait().ok();
        has(
            &sandbox.throttle(&["cancel", "--repo", "repo.git"]).finish().err,
            "nothing that runs or waits matches",
        );
    }
}

#[test]
fn a_fetch_is_cancelled_in_mid_pack_and_while_it_is_silent() {
    let sandbox = Sandbox::new("").with_big_repo();
    sandbox.script("hook", "\"$@\" | { head -c 1000000; exec sleep 600; }");
    sandbox.sh("git config --global uploadpack.packObjectsHook $HOME/hook").ok();
    let mut clone = sandbox.clone_to("x").start();
    descendant(clone.pid(), "sleep 600");
    let mut silent = sandbox.shim("git-upload-pack").arg("repo.git").start();
    sandbox.await_count("refs", "running", 1);
    assert_eq!(cancel(&sandbox, "--repo repo").lines().count(), 2);
    was_cancelled(&mut clone);
    assert_ne!(silent.wait().code, 0);
}

#[test]
fn a_cancelled_fetch_leaves_a_shared_pack_to_the_others() {
    let sandbox = cached("");
    let mut first = sandbox.clone_to("first").env("GATE", "g").env("REMOTE_USER", "first").start();
    sandbox.await_gate("g");
    let mut third = sandbox.clone_to("third").env("REMOTE_USER", "third").start();
    until("it follows", || crate::cache::follows(&third));
    let mut second = follower(&sandbox, "second");
    cancel(&sandbox, "--client '[ft]*'");
    [&mut first, &mut third].into_iter().for_each(was_cancelled);
    sandbox.open_gate("g");
    second.wait().ok();
    is_whole(&sandbox, "second");
    assert_eq!(sandbox.packs_built(), 1);
}

/// Stops a push of two new branches in `hook`, has `end` try to end it, and checks that all agree on what happened.
fn is_whole_or_nothing(sandbox: &Sandbox, hook: &str, is_cut: bool, ending: &str, end: impl FnOnce()) {
    sandbox.sh("git -C work commit -q --allow-empty -m new; mkfifo hold").ok();
    sandbox.script("repo.git/hooks/post-receive", ": > $HOME/finished");
    // It goes on as another program, which has the client's words among its arguments.
    sandbox.script("wait", ": > $HOME/hook.in; [ -e $HOME/finished ] || cat $HOME/hold; : > $HOME/finished");
    let skip = "case $1 in */index-pack | preparing) exit 0; esac";
    sandbox.script(&format!("repo.git/hooks/{hook}"), &format!("{skip}; exec $HOME/wait \"$@\""));
    let mut push =
        sandbox.shimmed("exec git -C work push -q file://$HOME/repo.git main:index-pack main:pre-receive");
    let mut push = push.env("REMOTE_USER", "pusher").start();
    sandbox.await_gate("hook");
    end();
    if !is_cut {
        sandbox.sh("echo > hold").ok();
    }
    let result = push.wait();
    assert_eq!(
        (result.code != 0, result.err.contains("git-throttle: ")),
        (is_cut, is_cut),
        "{hook}: {result:?}"
    );
    let refs = sandbox.sh("git -C repo.git fsck; git -C repo.git branch --list '*-*'; find repo.git -name '*incoming*' -o -name '*.lock'").ok();
    assert_eq!(refs, if is_cut { "" } else { "  index-pack\n  pre-receive\n" }, "{hook}");
    assert_eq!(sandbox.path("finished").exists(), !is_cut);
    until("it is recorded", || sandbox.json("report")["total"]["operations"] == 1);
    assert_eq!(
        sandbox.logged("operation")[0]["record"]["end"],
        if is_cut { ending } else { "done" },
        "{hook}"
    );
}

const HOOKS: [(&str, bool); 4] =
    [("pre-receive", true), ("update", false), ("reference-transaction", false), ("post-receive", false)];

#[test]
fn a_push_is_cancelled_only_before_it_updates_refs() {
    needs!(NEWEST_GIT);
    for git in ["/usr/bin/git", NEWEST_GIT] {
        for (hook, is_cut) in HOOKS {
            let sandbox = Sandbox::with_git("log = '$HOME/log'", git.into()).with_repo();
            is_whole_or_nothing(&sandbox, hook, is_cut, "cancelled", || {
                has(
                    &cancel(&sandbox, "--client pusher"),
                    if is_cut { "cancelled " } else { "left to finish" },
                );
            });
        }
    }
}

#[test]
fn a_stalled_push_is_ended_only_before_it_updates_refs() {
    for (hook, is_cut) in HOOKS {
        let sandbox = Sandbox::new("log = '$HOME/log'\nhosting.stall.kill_after = '500ms'").with_repo();
        is_whole_or_nothing(&sandbox, hook, is_cut, "stalled", || {
            until("it has been dealt with", || {
                !sandbox.json("status").is_null() && !sandbox.logged("fault").is_empty()
            });
        });
        assert_eq!(sandbox.count("hosting", "killed"), u64::from(is_cut));
    }
}

#[test]
fn a_push_that_only_deletes_is_cancelled_in_its_pre_receive_hook() {
    let sandbox = Sandbox::new("").with_repo();
    sandbox.sh("git -C repo.git branch old").ok();
    sandbox.script("repo.git/hooks/pre-receive", &crate::pause::gate("hook"));
    let mut push = sandbox.shimmed("exec git -C work push -q file://$HOME/repo.git :old").start();
    sandbox.await_gate("hook");
    cancel(&sandbox, "--repo repo");
    was_cancelled(&mut push);
    sandbox.sh("git -C repo.git rev-parse old").ok();
}

#[test]
fn a_block_outlasts_a_reboot_and_the_clean_up_of_var_tmp_until_it_is_lifted() {
    needs!("root", "ip", "systemd-tmpfiles");
    for pool in [":", "rm -r /var/lib/git-throttle", "rm -r /run/git-throttle"] {
        let guest = Guest::new("");
        let is_shared = !pool.contains("/run/");
        let operator = if is_shared { "git-throttle" } else { "runuser -u git -- git-throttle" };
        let request = || guest.sh("REMOTE_USER=eve runuser -u git -- git-throttle run -- true").finish();
        let reboot = || {
            let script = "rm -rf /run/git-throttle/* /dev/shm/*; echo 'e /var/tmp - - - 0' | systemd-tmpfiles --clean -";
            guest.sh(script).ok()
        };
        guest.sh(&format!("{pool}; {operator} block --client eve")).ok();
        reboot();
        has(&guest.sh(&format!("{operator} status")).ok(), "BLOCKED: client eve");
        was_blocked(request());
        reboot();
        guest.sh(&format!("{operator} unblock --client eve")).ok();
        reboot();
        request().ok();
    }
}

#[test]
fn a_block_that_would_not_outlast_a_reboot_is_no_success() {
    let sandbox = Sandbox::new("history.dir = '/proc/nowhere'").with_repo();
    let result = sandbox.throttle(&["block", "--repo", "repo"]).finish();
    assert_eq!(result.code, 1);
    has(&result.err, "a reboot would end it");
    was_blocked(sandbox.clone_to("x").finish());
}

#[test]
fn each_command_that_takes_charge_logs_who_did_what() {
    let sandbox = Sandbox::new("log = '$HOME/log'");
    let _job = sandbox.job("hosting").env("REMOTE_USER", "eve").start();
    sandbox.await_count("hosting", "running", 1);
    let commands =
        ["block --client eve", "cancel --client eve", "unblock --client eve", "pause --for 1h", "resume"];
    commands.iter().for_each(|command| _ = sandbox.sh(&format!("SUDO_USER=alice $THROTTLE {command}")).ok());
    let (lines, account) = (sandbox.logged("command"), sandbox.sh("id -un").ok());
    assert_eq!(lines.len(), commands.len());
    for (line, command) in lines.iter().zip(commands) {
        assert_eq!(
            [&line["command"], &line["account"]],
            [command.split(' ').next().unwrap(), account.trim()]
        );
        assert!(line["login"].is_string());
        assert_eq!(line["message"].as_str().unwrap().contains("eve"), command.contains("eve"));
    }
}

#[test]
fn a_push_that_is_silent_or_still_uploading_is_cancelled() {
    let sandbox = Sandbox::new("").with_repo();
    let command =
        format!("{} {} refs/heads/new\0 report-status side-band-64k", "0".repeat(40), "1".repeat(40));
    for request in [String::new(), format!("{:04x}{command}0000PACK\0\0\0\x02\0\0\0\x05", command.len() + 4)]
    {
        let mut push = sandbox.shim("git-receive-pack").arg("repo.git").start();
        push.send(&request);
        until("it has advertised", || push.out().ends_with("0000"));
        has(&cancel(&sandbox, "--repo repo.git"), "cancelled ");
        push.wait();
        assert_eq!(push.out().contains("cancelled by"), !request.is_empty());
        assert_eq!(sandbox.sh("find repo.git -name '*incoming*'").ok(), "");
    }
}

#[test]
fn a_command_that_ignores_sigterm_is_killed_with_its_children() {
    let sandbox = Sandbox::new("");
    let mut job = sandbox.throttle(&["run", "--", "sh", "-c", "trap '' TERM; sleep 600"]).start();
    let child = descendant(job.pid(), "sleep 600");
    cancel(&sandbox, sandbox.pool("hosting")["holders"][0]["id"].as_str().unwrap());
    assert_eq!(job.wait().code, 128 + 9);
    until("its child has ended", || !alive(child));
    assert_eq!(sandbox.count("hosting", "cancelled"), 1);
}

#[test]
fn cancel_signals_no_process_that_only_has_a_holders_id() {
    needs!("root");
    let sandbox = Sandbox::new("");
    // The holder is process 2 of a namespace of its own, and the bystander process 2 of the one that cancels.
    let inside = |script: &str| {
        sandbox.sh(&format!("exec unshare --pid --fork --kill-child --mount-proc sh -c \"{script}\""))
    };
    let holder = inside("$THROTTLE run -- sh -c 'echo in; exec cat'; :").env("REMOTE_USER", "a").start();
    holder.await_in();
    let result =
        inside("sleep 600 & $THROTTLE cancel --client a; echo \\$?; kill -0 2 && echo unharmed").finish();
    has(&result.out, "out of reach");
    has(&result.out, "\n1\nunharmed\n");
    assert_eq!(sandbox.count("hosting", "running"), 1);
}

#[test]
fn a_block_refuses_new_and_waiting_work_until_it_is_lifted_and_shows_in_every_view() {
    let sandbox = Sandbox::new(&fixed(1)).with_repo();
    let from = |address: &str| {
        sandbox
            .shimmed("git ls-remote file://$HOME/repo.git")
            .env("REMOTE_USER", "bob")
            .env("REMOTE_ADDR", address)
            .finish()
    };
    let mut holder = sandbox.hold("hosting");
    let mut waiter = sandbox.enqueue(push(&sandbox).env("REMOTE_ADDR", "10.1.2.3"));
    sandbox.throttle(&["block", "--client", "10.0.0.0/8"]).ok();
    was_blocked(waiter.wait());
    holder.finish();
    // A block outlasts the table, and damage to another line.
    sandbox.sh("rm state/table.*; printf '\\377\\n' >>state/blocks").ok();
    was_blocked(from("10.9.9.9"));
    from("192.0.2.1").ok();

    has(&sandbox.throttle(&["status"]).ok(), "BLOCKED: client 10.0.0.0/8 until");
    has(&sandbox.throttle(&["doctor"]).finish().out, "BLOCKED: client 10.0.0.0/8");
    ["git_throttle_blocks 1\n", "blocked_total{pool=\"hosting\"} 1\n"]
        .iter()
        .for_each(|line| has(&sandbox.throttle(&["metrics"]).ok(), line));
    assert_eq!(sandbox.json("status")["blocks"][0]["pattern"], "10.0.0.0/8");

    assert_eq!(sandbox.throttle(&["unblock", "--client", "bob"]).finish().code, 1);
    sandbox.throttle(&["unblock", "--client", "10.0.0.0/8"]).ok();
    from("10.9.9.9").ok();
}

#[test]
fn a_block_of_a_repository_covers_each_spelling_and_can_end_by_itself() {
    let sandbox = Sandbox::new("").with_repo();
    sandbox.sh("ln -s repo.git link; $THROTTLE block --repo link --for 59m50s").ok();
    has(&sandbox.clone_to("x").finish().err, "operator; retry in 59m");
    was_blocked(push(&sandbox).finish());
    sandbox.shimmed("git clone -q file://$HOME/work other").ok();
    sandbox.throttle(&["block", "--repo", "repo.git", "--for", "300ms"]).ok();
    until("the block has ended", || sandbox.clone_to("x").finish().code == 0);
    lacks(&sandbox.throttle(&["status"]).ok(), "BLOCKED");
    for bad in [
        &["block"][..],
        &["block", "--client", "10.0.0.0/40"],
        &["cancel", "zz"],
        &["block", "--client", "a", "--repo", "b"],
    ] {
        assert_eq!(sandbox.throttle(bad).finish().code, 2);
    }
}

#[test]
fn top_cancels_or_blocks_the_selected_row_after_asking() {
    needs!("tmux");
    let sandbox = Sandbox::new(&format!("{}[[class]]\nname = 'stars'\nclient = '[*]'", fixed(9)));
    let job = |client: &str| sandbox.job("hosting").env("REMOTE_USER", client).start();
    let mut jobs = ["alice", "alice", "*"].map(job);
    jobs.iter().for_each(Process::await_in);
    let terminal = Terminal::new(&sandbox);
    terminal.enter("$THROTTLE top");
    terminal.shows("stars");
    terminal.tmux("send-keys c");
    terminal.shows("cancel these 2 operations of alice?");
    terminal.tmux("send-keys n Down b");
    terminal.shows("client *?");
    terminal.tmux("send-keys y");
    terminal.shows("BLOCKED: client [*]");
    terminal.tmux("send-keys c y");
    terminal.shows("1 cancelled");
    assert_ne!(jobs[2].wait().code, 0);
    was_blocked(job("*").finish());
    job("bob").finish().ok();
    jobs[0].finish().ok();
}

#[test]
fn a_push_that_was_found_in_a_rebuilt_table_is_left_whole_too() {
    let sandbox = Sandbox::new("log = '$HOME/log'\nhosting.stall.kill_after = '500ms'").with_repo();
    sandbox.sh("mkfifo hold").ok();
    sandbox.script(
        "repo.git/hooks/update",
        "case $1 in */two) rm $HOME/state/table.*; exec cat $HOME/hold; esac",
    );
    let mut push = push(&sandbox).start();
    until("it has been dealt with", || {
        !sandbox.json("status").is_null() && !sandbox.logged("fault").is_empty()
    });
    has(sandbox.logged("fault")[0]["message"].as_str().unwrap(), "left to finish");
    sandbox.sh("echo > hold").ok();
    push.wait().ok();
}
