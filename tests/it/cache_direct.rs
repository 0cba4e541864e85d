//! With protocol 2, a whole pack goes from the cache straight to the client, past `upload-pack`.

use std::fs::{self, File};

use crate::cache::{cached, config, is_whole};
use crate::history::records;
use crate::seeds_exact::gits_and_the_newest;
use crate::support::*;

/// A clone whose link stops in mid-pack while `gate` is locked, and its pack stage.
fn halted_clone(sandbox: &Sandbox, gate: &File) -> (Process, u32) {
    gate.lock().unwrap();
    let link = "dd bs=4096 count=100 status=none; touch $HOME/halted; flock -s $HOME/gate true; exec cat";
    sandbox.script("slow", &format!("$HOME/shims/git-upload-pack \"$@\" | ({link})"));
    let clone =
        sandbox.sh("rm -f halted; exec git clone -q -u $HOME/slow file://$HOME/repo.git slowly").start();
    let stage = descendant(clone.pid(), "git pack-objects");
    let is_direct = || fs::read_link(format!("/proc/{stage}/fd/1")).unwrap().ends_with("null");
    until("it is stuck in mid-pack", || sandbox.path("halted").exists() && is_direct());
    (clone, stage)
}

fn warm(sandbox: &Sandbox) -> File {
    sandbox.clone_to("first").ok();
    sandbox.await_count("hosting", "running", 0);
    File::create(sandbox.path("gate")).unwrap()
}

#[test]
fn no_keepalive_gets_into_a_pack_that_is_read_slowly() {
    for git in gits_and_the_newest() {
        let sandbox = Sandbox::with_git(&config(""), git).with_big_repo();
        sandbox.sh("git config --global uploadpack.keepAlive 1").ok();
        let gate = warm(&sandbox);
        let (mut clone, _) = halted_clone(&sandbox, &gate);
        until("a keepalive is overdue", || {
            sandbox.pool("cache")["holders"][0]["seconds"].as_f64() > Some(2.0)
        });
        gate.unlock().unwrap();
        clone.wait().ok();
        is_whole(&sandbox, "slowly");
    }
}

#[test]
fn the_sending_ends_with_its_client_or_with_upload_pack() {
    let sandbox = cached("");
    let gate = warm(&sandbox);
    let parent = |pid: u32| git_throttle::host::process::parent(pid).unwrap();
    for (is_the_link_cut, count) in [(true, 1), (false, 2)] {
        let (mut clone, stage) = halted_clone(&sandbox, &gate);
        let link = parent(descendant(clone.pid(), "flock -s"));
        signal(if is_the_link_cut { link } else { parent(stage) }, Signal::SIGKILL);
        if is_the_link_cut {
            gate.unlock().unwrap();
        }
        until("the pack stage ends", || !alive(stage));
        gate.unlock().unwrap();
        let ended = clone.wait();
        assert_ne!(ended.code, 0);
        lacks(&ended.err, "corruption");
        let hits: Vec<_> = records(&sandbox).into_iter().filter(|record| record["cache"] == "hit").collect();
        assert_eq!((hits.len(), hits.last().unwrap()["end"].as_str()), (count, Some("left")));
        sandbox.await_count("cache", "running", 0);
    }
}

#[test]
fn a_client_that_is_being_sent_a_pack_hears_that_it_was_cancelled() {
    let sandbox = cached("");
    let gate = warm(&sandbox);
    let (mut clone, stage) = halted_clone(&sandbox, &gate);
    let mut cancel = sandbox.throttle(&["cancel", "--repo", "repo"]).start();
    let stderr = File::open(format!("/proc/{stage}/fd/2")).unwrap();
    until("the line is on its way", || rustix::io::ioctl_fionread(&stderr).unwrap() > 0);
    gate.unlock().unwrap();
    cancel.wait();
    has(&clone.wait().err, "cancelled by the server's operator");
}
