//! Shallow packs that start from an earlier one, and never differ from plain git's.

use std::fs;

use crate::cache::{config, files};
use crate::support::*;

/// Notes each pack's object folder, and makes every pack from scratch heavy.
const HOOK: &str = r#"echo "${GIT_OBJECT_DIRECTORY:+seeded}" >> $HOME/built
    [ -n "${GIT_OBJECT_DIRECTORY:-}" ] || head -c ${COST:-60000000} /dev/zero | md5sum >/dev/null
    [ -z "${DURING:-}" ] || eval "$DURING"
    exec "$@""#;

/// `work` and `repo.git`, with 40 files and then 8 commits that each change one.
fn site(git: std::path::PathBuf, hash: &str, more: &str) -> Sandbox {
    let sandbox = Sandbox::with_git(&config(more), git);
    sandbox.script("hook", HOOK);
    let script = format!(
        "git init -q --object-format={hash} work; cd work; for n in $(seq 40); do seq $n 3000 > f$n; done; git add .; git commit -qm 0
        for n in $(seq 8); do echo $n >> f$n; git commit -qam $n; done; git clone -q --bare . ../repo.git
        git config --global uploadpack.packObjectsHook $HOME/hook; git config --global uploadpack.allowFilter true"
    );
    sandbox.sh(&script).ok();
    sandbox
}

fn usual(more: &str) -> Sandbox {
    site(find_program("git").unwrap(), "sha1", more)
}

/// A script that fetches `revision` into a new repository `name`, and lists what arrived.
fn fetch(name: &str, options: &str, revision: &str) -> String {
    format!(
        "rm -rf {name}; git init -q --bare --object-format=$(git -C work rev-parse --show-object-format) {name}
        git -C {name} fetch -q {options} file://$HOME/repo.git {revision}:refs/heads/got
        git -C {name} cat-file --batch-all-objects --batch-check; git -C {name} fsck --no-dangling >/dev/null 2>&1"
    )
}

fn commit(sandbox: &Sandbox, back: usize) -> String {
    sandbox.sh(&format!("git -C work rev-parse main~{back}")).ok().trim().to_owned()
}

fn settle(sandbox: &Sandbox) {
    sandbox.await_count("hosting", "running", 0);
}

/// Fetches through the cache, and compares that with plain git's.
#[track_caller]
fn compare(sandbox: &Sandbox, prefix: &str, options: &str, revision: &str) {
    let script = format!("{prefix}\n{}", fetch("x", options, revision));
    let plain = sandbox.sh(&script).env("GIT_CONFIG_GLOBAL", "/dev/null").finish();
    let cached = sandbox.shimmed(&script).finish();
    assert_eq!((cached.code, &cached.out), (plain.code, &plain.out), "{script}\n{}", cached.err);
    settle(sandbox);
}

fn from_scratch(sandbox: &Sandbox) -> usize {
    read(sandbox.path("built")).lines().filter(|line| line.is_empty()).count()
}

#[test]
fn a_cold_herd_of_different_commits_builds_one_pack_from_scratch_and_writes_nothing_to_the_repository() {
    for (git, hash) in gits().into_iter().zip(["sha256", "sha1"].into_iter().cycle()) {
        let sandbox = site(git, hash, "");
        sandbox.configure(&config("").replace("limit = 2", "limit = 8"));
        let state = || sandbox.sh("find repo.git -printf '%p %T@ %s\\n'").ok();
        let before = state();
        let start = |back: usize| {
            sandbox.shimmed(&fetch(&format!("c{back}"), "--depth 1", &commit(&sandbox, back))).start()
        };
        let herd: Vec<Process> = (0..8).map(start).collect();
        herd.into_iter().for_each(|mut job| assert_eq!(job.wait().ok().lines().count(), 42));
        settle(&sandbox);
        let report = sandbox.json("cache");
        assert_eq!((from_scratch(&sandbox), &report["seeded"], state()), (1, &7.into(), before));
        has(&sandbox.throttle(&["metrics"]).ok(), "git_throttle_cache_seeded_total 7\n");
    }
}

#[test]
fn seeds_follow_a_repository_as_it_moves_and_branches() {
    let sandbox = usual("");
    let rewrite = |branch: &str| {
        let script = format!(
            "cd work; git checkout -qB {branch}; for n in $(seq 40); do echo {branch} >> f$n; done; git commit -qam all
            git push -q ../repo.git {branch}"
        );
        sandbox.sh(&script).ok();
    };
    compare(&sandbox, "", "--depth 1", "main");
    for branch in ["a", "b", "c", "d"] {
        rewrite(branch);
        compare(&sandbox, "", "--depth 1", branch);
    }
    assert_eq!((from_scratch(&sandbox), files(&sandbox, "seed").len()), (5, 4));
    sandbox.sh("rm cache/*/*.pack").ok();
    ["a", "b", "c", "d"].iter().for_each(|branch| compare(&sandbox, "", "--depth 1", branch));
    assert_eq!(from_scratch(&sandbox), 5);

    // One that has drifted is used once more, and renewed if that was heavy.
    sandbox.sh("cd work; for n in $(seq 9); do echo >> f$n; done; git commit -qam some; git push -q ../repo.git d").ok();
    compare(&sandbox, "export DURING='head -c 60000000 /dev/zero | md5sum >/dev/null'", "--depth 1", "d");
    assert_eq!((from_scratch(&sandbox), &sandbox.json("cache")["seeds_made"]), (5, &6.into()));
}

#[test]
fn a_seed_is_moved_on_once_that_pays_and_never_back_or_into_the_place_of_another_branchs() {
    for git in gits() {
        let sandbox = site(git, "sha1", "");
        sandbox.configure(&config("").replace("/cache'", "/odd:\"cache'"));
        sandbox.sh("cd work; git checkout -qb far; sed -i 1d f*; git commit -qam far; git push -q ../repo.git far; git checkout -q main").ok();
        ["far", "main"].iter().for_each(|branch| compare(&sandbox, "", "--depth 1", branch));
        let made = || sandbox.json("cache")["seeds_made"].as_u64().unwrap();
        for number in 1..=22 {
            let script = format!(
                "cd work; echo {number} >> f1; GIT_COMMITTER_DATE='{} +0000' git commit -qam next; git push -q ../repo.git main",
                1_700_000_000 + number
            );
            sandbox.sh(&script).ok();
            compare(&sandbox, "", "--depth 1", "main");
            assert_eq!(made(), 2 + number / 7);
        }
        (4..14).for_each(|back| {
            compare(&sandbox, "rm -f *cache/*/*.pack", "--depth 1", &commit(&sandbox, back))
        });
        compare(&sandbox, "rm -f *cache/*/*.pack", "--depth 1", "far");
        assert_eq!((made(), from_scratch(&sandbox), &sandbox.json("cache")["seeds"]), (5, 2, &3.into()));
    }
}

#[test]
fn new_files_that_are_alike_are_still_sent_as_deltas() {
    let sandbox = usual("");
    compare(&sandbox, "", "--depth 1", "main");
    sandbox.sh("cd work; head -c 500000 /dev/urandom > a; echo | cat a - > b; git add .; git commit -qm twins; git push -q ../repo.git main").ok();
    compare(&sandbox, "", "--depth 1", "main");
    let largest = files(&sandbox, "pack").iter().map(|entry| entry.metadata().unwrap().len()).max();
    assert!(from_scratch(&sandbox) == 1 && largest < Some(600_000), "{largest:?}");
}

#[test]
fn only_a_heavy_shallow_pack_leaves_a_seed() {
    let sandbox = usual("");
    compare(&sandbox, "", "", "main");
    compare(&sandbox, "export COST=0", "--depth 1", "main");
    sandbox.configure(&config("seed_max_age = 'off'"));
    compare(&sandbox, "", "--depth 1", &commit(&sandbox, 1));
    assert!(files(&sandbox, "seed").is_empty());
}

#[test]
fn a_damaged_half_written_or_vanishing_seed_costs_only_time() {
    let damages = [
        "echo rot | dd of=$(echo $S/pack/*.pack) bs=1 seek=900 conv=notrunc",
        "echo rot | dd of=$(echo $S/pack/*.idx) bs=1 seek=1100 conv=notrunc",
        "truncate -s 1300 $S/pack/multi-pack-index",
        "truncate -s 500 $S/pack/*.pack",
        "truncate -s 9 $S/manifest.json",
        "rm -r $S",
    ];
    let sandbox = usual("");
    compare(&sandbox, "", "--depth 1", "main");
    for damage in damages {
        let damage = format!("for S in $HOME/cache/*/*.seed; do {damage}; done 2>/dev/null || true");
        for prefix in
            [format!("[ -n \"$GIT_CONFIG_GLOBAL\" ] || {{ {damage}; }}"), format!("export DURING='{damage}'")]
        {
            sandbox.sh("rm cache/*/*.pack").ok();
            compare(&sandbox, &prefix, "--depth 1", "main");
            assert_eq!(read(sandbox.path("x/refs/heads/got")).trim(), commit(&sandbox, 0));
        }
        sandbox.throttle(&["cache", "clear"]).ok();
        compare(&sandbox, "", "--depth 1", "main");
    }
    assert_eq!(sandbox.logged("fault").len(), 0);
}

#[test]
fn seeds_are_private_bounded_and_cleared() {
    let sandbox = usual("");
    compare(&sandbox, "umask 0", "--depth 1", "main");
    assert_eq!(sandbox.sh("find cache/*/ -perm /077").ok(), "");
    has(&sandbox.throttle(&["cache"]).ok(), "seeds    1, ");
    has(&sandbox.throttle(&["metrics"]).ok(), "git_throttle_cache_seeds 1\n");
    has(&sandbox.throttle(&["cache", "clear", "repo.git"]).ok(), "removed 1 entries and 1 seeds");

    for bound in ["seed_max_age = '1ms'", "max_size = '20KiB'"] {
        sandbox.configure(&config(""));
        sandbox.throttle(&["cache", "clear"]).ok();
        compare(&sandbox, "", "--depth 1", "main");
        assert_eq!(files(&sandbox, "seed").len(), 1);
        sandbox.configure(&config(bound));
        assert_eq!((&sandbox.json("cache")["seeds"], files(&sandbox, "seed").len()), (&0.into(), 0));
    }
    sandbox.configure(&config("shared = true"));
    compare(&sandbox, "umask 077", "--depth 1", "main");
    assert_eq!(sandbox.sh("find cache/*.seed ! -perm -060 -o -perm /007").ok(), "");
}

#[test]
fn nobody_waits_for_the_seed_of_a_build_that_sleeps_or_of_another_tree() {
    let sandbox = usual("");
    sandbox.sh("cd work; git checkout -q --orphan site; git rm -qrf .; echo > page; git add .; git commit -qm page; git push -q ../repo.git site; git checkout -q main").ok();
    for (wait, other) in [("sleep 0.2", commit(&sandbox, 1)), (":", "site".into())] {
        sandbox.throttle(&["cache", "clear"]).ok();
        let during = format!(": > $HOME/slow.in; while [ -e $HOME/slow.in ]; do {wait}; done");
        let mut slow = sandbox.shimmed(&fetch("slow", "--depth 1", "main")).env("DURING", during).start();
        sandbox.await_gate("slow");
        sandbox.shimmed(&fetch("x", "--depth 1", &other)).ok();
        fs::remove_file(sandbox.path("slow.in")).unwrap();
        slow.wait().ok();
        settle(&sandbox);
    }
}

#[test]
fn over_random_histories_a_fetch_holds_exactly_what_plain_git_sends() {
    let changes = [
        "echo $N >> f$((N % 40 + 1)); git commit -qam edit; git push -qf ../repo.git main",
        "echo secret $N > secret; git add secret; git commit -qm secret; git push -qf ../repo.git main",
        "git revert --no-edit HEAD; git push -qf ../repo.git main",
        "git reset -q --hard HEAD~1; git push -qf ../repo.git main; git -C ../repo.git gc -q --prune=now",
        "git -C ../repo.git repack -qadb; git -C ../repo.git multi-pack-index write",
        "git -C ../repo.git tag -fam $N v$((N % 2)) main",
        "git -C ../repo.git tag -d v0 v1 || true",
        "git -C ../repo.git update-ref refs/hidden/h main~1; git -C ../repo.git config transfer.hideRefs refs/hidden",
        "git -C ../repo.git replace -f main main~2",
        "cd ..; rm -rf new.git; mv repo.git parent$N.git; git clone -q --mirror --shared parent$N.git repo.git",
    ];
    let namespace =
        "git -C repo.git update-ref refs/namespaces/n/refs/heads/main main~1; export GIT_NAMESPACE=n";
    let requests = [
        ("", "--depth 1"),
        ("", "--depth 1"),
        ("", "--depth 1 --no-tags"),
        ("", "--depth 2"),
        (namespace, "--depth 1"),
    ];
    for (seed, git) in (0..).zip(gits()) {
        let (sandbox, mut random) = (site(git, "sha1", ""), fastrand::Rng::with_seed(seed));
        let mut order = [changes, changes].concat();
        random.shuffle(&mut order);
        for (number, change) in order.into_iter().enumerate() {
            sandbox.sh(&format!("N={number}; cd work; {change}")).ok();
            let (prefix, options) = random.choice(requests).unwrap();
            compare(&sandbox, prefix, options, "main");
        }
        assert!(sandbox.json("cache")["seeded"].as_u64() >= Some(5), "seed {seed}");
    }
}

#[test]
fn storm_shows_what_seeds_save() {
    let sandbox = usual("");
    let shown = sandbox.throttle(&["storm", "--shallow", "--clients", "4", "repo.git"]).ok();
    ["4 fetches at depth 1", "with the cache", "times the CPU"].iter().for_each(|part| has(&shown, part));
    assert_eq!(from_scratch(&sandbox), 4 + 1);
}
