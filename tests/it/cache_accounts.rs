//! The cache spends only what it has earned, and nobody waits for its bets.

use crate::cache::{cached, config, files, settle};
use crate::seeds::{built, commit, compare, fetch, heavy, job, push, usual};
use crate::support::*;

/// For `DURING`: work of this kind makes `gate.in`, and then spins until the gate is open.
fn gate(kind: &str) -> String {
    format!(
        "[ $kind != {kind} ] || {{ : > $HOME/gate.in; until [ -e $HOME/gate.go ] || [ ! -d $HOME ]; do :; done; }}"
    )
}

fn shallow_job(sandbox: &Sandbox, name: usize, back: usize) -> std::process::Command {
    sandbox.sh(&job(&format!("c{name}"), &fetch("--depth 1", &commit(sandbox, back))))
}

#[test]
fn a_cold_matrix_waits_for_one_seed_with_no_ticket_and_builds_nothing_from_scratch() {
    let sandbox = usual("");
    let mut jobs = vec![shallow_job(&sandbox, 0, 1).env("DURING", gate("scratch")).start()];
    sandbox.await_gate("gate");
    jobs.extend((1..=20).map(|name| shallow_job(&sandbox, name, 0).start()));
    until("all wait, and only the first has a ticket", || {
        sandbox.count("cache", "queued") == 20 && sandbox.count("hosting", "running") == 1
    });
    sandbox.open_gate("gate");
    jobs.iter_mut().for_each(|job| _ = job.wait().ok());
    assert_eq!(["scratch", "remainder"].map(|kind| built(&sandbox, kind)), [1, 1]);
}

#[test]
fn a_seed_that_finds_no_room_lets_nobody_past_the_limit() {
    let sandbox = usual("");
    sandbox.configure(&(fixed(2) + &config("max_size = '350KiB'")));
    let count = "[ $kind != scratch ] || { : > $HOME/at.$$; ls $HOME/at.* | wc -l >> $HOME/counts
        until [ -e $HOME/rest.go ] || [ ! -d $HOME ]; do sleep 0.02; done; rm $HOME/at.$$; }";
    let mut jobs = vec![shallow_job(&sandbox, 0, 0).env("DURING", gate("scratch")).start()];
    sandbox.await_gate("gate");
    jobs.extend((1..16).map(|back| shallow_job(&sandbox, back, back).env("DURING", count).start()));
    sandbox.await_count("cache", "queued", 15);
    sandbox.open_gate("gate");
    until("two build, and the rest wait for a ticket", || {
        sandbox.sh("ls | grep -c ^at || :").ok() == "2\n" && sandbox.count("hosting", "queued") == 13
    });
    sandbox.open_gate("rest");
    jobs.into_iter().for_each(|mut job| _ = job.wait().ok());
    settle(&sandbox);
    assert_eq!((heavy(&sandbox), files(&sandbox, "seed").len()), (16, 0));
    assert_eq!(sandbox.sh("sort -n counts | tail -1").ok(), "2\n");
}

#[test]
fn the_first_client_has_its_whole_pack_before_the_seed_is_made() {
    for options in ["--depth 1", ""] {
        let sandbox = usual("");
        sandbox.sh(&job("x", &fetch(options, "main"))).env("DURING", gate("seed")).ok();
        sandbox.await_gate("gate");
        assert!(files(&sandbox, "seed").is_empty());
        sandbox.open_gate("gate");
        settle(&sandbox);
        assert_eq!((files(&sandbox, "seed").len(), heavy(&sandbox)), (1, 1));
    }
}

#[test]
fn many_quiet_repositories_get_only_the_seeds_that_a_fifth_of_gits_time_pays_for() {
    let sandbox = usual("");
    for number in 0..16 {
        let script =
            format!("cp -r repo.git r{number}.git; REPO=r{number}.git; {}", job("x", &fetch("", "main")));
        sandbox.sh(&script).env("COST", "15").env("SEED_COST", "15").ok();
        settle(&sandbox);
    }
    assert!((1..=4).contains(&built(&sandbox, "seed")), "{}", read(sandbox.path("built")));
}

#[test]
fn a_mirror_whose_pull_request_is_force_pushed_goes_back_to_git_and_the_loss_is_shown() {
    let sandbox = usual("");
    let mirror = "git fetch -q origin '+refs/*:refs/mirror/*'";
    for round in 0..10 {
        let pull = format!(
            "cd work; git push -qf ../repo.git $(git commit-tree -m {round} -p main main^{{tree}}):refs/pull/1/head"
        );
        sandbox.sh(&pull).ok();
        compare(&sandbox, "export COST=10 SEED_COST=10", mirror);
    }
    assert_eq!(["scratch", "seed", "remainder"].map(|kind| built(&sandbox, kind)), [10, 1, 0]);
    let accounts = sandbox.json("cache")["accounts"].take();
    assert!(accounts["saved_seconds"].as_f64() < Some(0.0), "{accounts}");
    assert_eq!(accounts, sandbox.json("report")["cache"]);
}

#[test]
fn joins_that_cost_more_than_gits_own_pack_are_given_up() {
    let sandbox = usual("");
    for round in 0..6 {
        push(&sandbox, &format!("echo {round} >> d0/f4"), "main");
        compare(&sandbox, "export COST=10 REMAINDER_COST=40", &fetch("", "main"));
    }
    assert_eq!(["scratch", "remainder"].map(|kind| built(&sandbox, kind)), [5, 1]);
}

#[test]
fn what_was_saved_is_shown_for_each_repository() {
    let sandbox = usual("");
    sandbox.sh("cp -r repo.git other.git").ok();
    for repo in ["repo.git", "repo.git", "repo.git", "other.git"] {
        compare(&sandbox, &format!("REPO={repo}"), &fetch("", "main"));
    }
    let accounts = sandbox.json("cache")["accounts"].take();
    let [first, second] = [0, 1].map(|row| &accounts["repos"][row]);
    has(first["repo"].as_str().unwrap(), "/repo.git");
    assert!(
        first["saved_seconds"].as_f64() > Some(0.0) && second["saved_seconds"].as_f64() < Some(0.0),
        "{accounts}"
    );
    for command in ["cache", "report"] {
        ["SAVED", "/repo.git", "/other.git"]
            .iter()
            .for_each(|part| has(&sandbox.throttle(&[command]).ok(), part));
    }
}

#[test]
fn a_repository_that_is_larger_than_the_cache_goes_past_it_and_evicts_no_seed() {
    let sandbox = usual("max_size = '2MB'");
    compare(&sandbox, "", &fetch("", "main"));
    push(&sandbox, "head -c 3000000 /dev/urandom > big", "big");
    sandbox.sh("git clone -q --bare --no-local repo.git large.git").ok();
    for _ in 0..3 {
        compare(&sandbox, "REPO=large.git", &fetch("", "big"));
    }
    assert_eq!((files(&sandbox, "seed").len(), &sandbox.json("cache")["bypasses"]), (1, &2.into()));
}

#[test]
fn an_untried_seed_evicts_none_that_pays() {
    let sandbox = usual("max_size = '900KiB'");
    for back in [1, 0] {
        compare(&sandbox, "", &fetch("--depth 1", &commit(&sandbox, back)));
    }
    let paying = files(&sandbox, "seed").remove(0);
    for number in 0..5 {
        compare(
            &sandbox,
            &format!("cp -r repo.git r{number}.git; REPO=r{number}.git"),
            &fetch("--depth 1", "main"),
        );
    }
    assert!(paying.exists() && files(&sandbox, "seed").len() < built(&sandbox, "seed"));
}

#[test]
fn a_revert_that_makes_git_touch_a_pack_leaves_what_is_stored() {
    let sandbox = usual("");
    sandbox.sh("git -C repo.git repack -qad").ok();
    compare(&sandbox, "", &fetch("", "main"));
    let stamp = || sandbox.sh("stat -c %z repo.git/objects/pack/*.pack").ok();
    let before = stamp();
    push(&sandbox, "git checkout -q HEAD~9 -- d0", "other");
    assert_ne!(stamp(), before);
    compare(&sandbox, "", &fetch("", "main"));
    compare(&sandbox, "", &fetch("", "other"));
    assert_eq!((heavy(&sandbox), &sandbox.json("cache")["hits"]), (1, &1.into()));
}

#[test]
fn no_client_waits_for_the_sweep_and_it_removes_the_files_of_the_last_release() {
    needs!("strace");
    let sandbox = cached("");
    sandbox.clone_to("first").ok();
    settle(&sandbox);
    let folder = files(&sandbox, "pack")[0].parent().unwrap().to_owned();
    let old = [folder.join("tally"), files(&sandbox, "pack")[0].with_extension("big")];
    old.iter().for_each(|file| write(file, "old"));
    let stop = format!("-P {} -e inject=getdents64:signal=STOP:when=1", folder.display());
    let clone = "git clone -q file://$HOME/repo.git second; : > cloned.in";
    let _strace =
        sandbox.shimmed(&format!("rm cache/*/swept; exec strace -fo trace {stop} sh -ec '{clone}'")).start();
    until("the sweep is stopped", || read_so_far(sandbox.path("trace")).contains("stopped by SIGSTOP"));
    sandbox.await_gate("cloned");
    sandbox.sh("kill -CONT $(grep 'stopped by SIGSTOP' trace | cut -d' ' -f1)").ok();
    until("the old files have gone", || !old.iter().any(|file| file.exists()));
}
