//! Packs that start from an earlier one: when a seed is made, used, renewed and dropped.

use std::fs;

use crate::cache::{SPEND, config, files, settle};
use crate::support::*;

/// Stands in for git below `upload-pack`. It notes each pack and each seed, and makes each cost so many clock ticks. It
/// also notes how many wants each listing starts from.
const GIT: &str = r#"case "$*" in
        *pack-objects*--revs*--stdout*) kind=scratch; cost=${COST:-25} ;;
        *pack-objects*--stdout*) kind=remainder; cost=${REMAINDER_COST:-0} ;;
        *pack-objects*) kind=renewal; cost=0 ;;
        *index-pack* | *--use-bitmap-index*) kind=seed; cost=${SEED_COST:-0} ;;
        *rev-list*--objects-edge*) grep -vc '\^' /dev/stdin >> $HOME/listed; exec REAL "$@" ;;
        *) exec REAL "$@" ;;
    esac
    echo $kind >> $HOME/built
    SPEND
    eval "${DURING:-}"
    exec REAL "$@""#;

/// `work` and `repo.git`, with 80 files and then 24 commits that each change one. `serve` is the throttled server.
pub fn site(git: std::path::PathBuf, hash: &str, more: &str) -> Sandbox {
    let sandbox = Sandbox::with_git(&config(more), git.clone());
    sandbox.script("exec/git", &GIT.replace("SPEND", SPEND).replace("REAL", git.to_str().unwrap()));
    sandbox.script("serve", "GIT_EXEC_PATH=$HOME/exec exec $HOME/shims/git-upload-pack \"$@\"");
    sandbox.script("text", "awk \"BEGIN { srand($1); for (i = 0; i < 400; i++) print int(rand() * 1e9) }\"");
    let script = format!(
        "git init -q --object-format={hash} work; cd work; mkdir d0 d1 d2 d3
        for n in $(seq 80); do ../text $n > d$((n % 4))/f$n; done; git add .; git commit -qm 0
        for n in $(seq 24); do echo $n >> d$((n % 3))/f$((n % 3 + 4)); git commit -qam $n; done; git clone -q --bare . ../repo.git
        for setting in uploadpack.allowFilter transfer.fsckObjects; do git config --global $setting true; done
        git config --global fetch.unpackLimit 1; git config --global maintenance.auto false"
    );
    sandbox.sh(&script).ok();
    sandbox
}

pub fn usual(more: &str) -> Sandbox {
    site(find_program("git").unwrap(), "sha1", more)
}

/// From now on, only git can read the objects of a push.
pub fn pack_pushes(sandbox: &Sandbox) {
    sandbox.sh("git -C repo.git repack -qad; git -C repo.git config receive.unpackLimit 1").ok();
}

/// A script that runs git's `commands` in a new repository `name`. It lists the objects of each pack that arrives, and
/// then the bytes of all.
pub fn job(name: &str, commands: &str) -> String {
    format!(
        "rm -rf {name}; git init -q --object-format=$(git -C work rev-parse --show-object-format) {name}; cd {name}
        git remote add origin file://$HOME/${{REPO:-repo.git}}; git config remote.origin.uploadpack \"${{SERVER:-$HOME/serve}}\"
        {commands}
        for index in .git/objects/pack/*.idx; do git show-index < $index | cut -d' ' -f2 | sort | xargs; done | sort
        cat .git/objects/pack/*.pack | wc -c"
    )
}

pub fn fetch(options: &str, revision: &str) -> String {
    format!("git fetch -q {options} origin {revision}:refs/got")
}

pub fn commit(sandbox: &Sandbox, back: usize) -> String {
    sandbox.sh(&format!("git -C work rev-parse main~{back}")).ok().trim().to_owned()
}

/// Runs a job through the cache, and compares what it gets with what plain git sends.
#[track_caller]
pub fn compare(sandbox: &Sandbox, prefix: &str, commands: &str) {
    let script = format!("{prefix}\n{}", job("x", commands));
    let plain = sandbox.sh(&script).env("SERVER", "git upload-pack").finish();
    let cached = sandbox.sh(&script).finish();
    let [(plain_objects, plain_bytes), (objects, bytes)] =
        [&plain, &cached].map(|result| result.out.trim_end().rsplit_once('\n').unwrap_or(("", "0")));
    assert_eq!((cached.code, objects), (plain.code, plain_objects), "{script}\n{}", cached.err);
    let [plain_bytes, bytes] = [plain_bytes, bytes].map(|count| count.parse::<u64>().unwrap());
    assert!(bytes * 10 <= plain_bytes * 11, "{bytes} bytes, and {plain_bytes} from plain git: {script}");
    settle(sandbox);
}

pub fn built(sandbox: &Sandbox, kind: &str) -> usize {
    read_so_far(sandbox.path("built")).lines().filter(|&line| line == kind).count()
}

pub fn heavy(sandbox: &Sandbox) -> usize {
    built(sandbox, "scratch")
}

pub fn push(sandbox: &Sandbox, change: &str, branch: &str) {
    sandbox.sh(&format!("cd work; {change}; git add .; git commit -qm next; git push -qf ../repo.git HEAD:refs/heads/{branch}")).ok();
}

#[test]
fn a_cold_herd_of_different_commits_builds_one_pack_from_scratch_and_writes_nothing_to_the_repository() {
    for (git, hash) in gits().into_iter().zip(["sha256", "sha1"].into_iter().cycle()) {
        let sandbox = site(git, hash, "");
        let state = || sandbox.sh("find repo.git -printf '%p %T@ %s\\n'").ok();
        let before = state();
        let start = |back: usize| {
            sandbox.sh(&job(&format!("c{back}"), &fetch("--depth 1", &commit(&sandbox, back)))).start()
        };
        let herd: Vec<Process> = (0..8).map(start).collect();
        herd.into_iter().for_each(|mut job| assert_eq!(job.wait().ok().split_whitespace().count(), 86 + 1));
        settle(&sandbox);
        assert_eq!((heavy(&sandbox), &sandbox.json("cache")["seeded"]), (1, &7.into()));
        has(&sandbox.throttle(&["metrics"]).ok(), "git_throttle_cache_seeded_total 7\n");
        compare(&sandbox, "", &fetch("", "main"));
        assert_eq!((built(&sandbox, "seed"), state()), (2, before));
    }
}

#[test]
fn the_job_of_each_ci_system_starts_from_a_seed() {
    let all = "origin '+refs/heads/*:refs/remotes/origin/*'";
    let jobs = [
        fetch("--depth 1 --no-tags", "main"),
        fetch("--depth 20", "main"),
        fetch("--depth 1 --tags", "main"),
        format!("git fetch -q --tags {all}"),
        format!("git fetch -q --tags --filter=blob:none {all}; git reset -q --hard origin/main"),
        fetch("--depth 1 --no-tags --filter=tree:0", "main") + "; git reset -q --hard got",
    ];
    let sandbox = usual("");
    sandbox.sh("for n in 3 9 20; do git -C repo.git tag -am $n v$n main~$n; done").ok();
    for round in 0..3 {
        push(&sandbox, &format!("echo {round} >> d0/f4"), "main");
        jobs.iter().for_each(|commands| compare(&sandbox, "", commands));
    }
    assert_eq!(sandbox.logged("fault").len(), 0);
    let report = sandbox.throttle(&["report", "--json", "--by", "kind"]).ok();
    let rows = serde_json::from_str::<serde_json::Value>(&report).unwrap()["rows"].take();
    let count =
        |kind: &str| &rows.as_array().unwrap().iter().find(|row| row["name"] == kind).unwrap()["operations"];
    assert_eq!(["shallow_clone", "clone", "lazy_fetch"].map(count), [3 * 4, 3 * 2, 3 * 3]);
    let records = crate::history::records(&sandbox);
    // No seed can help with a lone commit, and one has the trees of so small a repository too seldom.
    let last_round = records
        .iter()
        .rev()
        .filter(|record| record["extra"].is_null() && record["kind"] != "listing")
        .take(9);
    let unhelped = last_round.filter(|record| record["cache"] != "seeded" && record["cache"] != "hit");
    assert_eq!(unhelped.filter(|record| record["bytes"].as_u64() > Some(10_000)).count(), 0);
}

#[test]
fn a_push_to_another_branch_or_a_new_tag_does_not_throw_the_work_away() {
    let sandbox = usual("");
    sandbox.sh("git -C repo.git repack -qad; git -C repo.git config receive.unpackLimit 1").ok();
    for number in 0..4 {
        compare(&sandbox, "", &fetch("", "main"));
        push(&sandbox, &format!("echo {number} >> d0/f4"), "other");
        compare(&sandbox, "", &fetch("", "main"));
        sandbox.sh(&format!("git -C repo.git tag -am new v{number} main~{number}")).ok();
    }
    assert_eq!(
        (heavy(&sandbox), &sandbox.json("cache")["hits"]),
        (1, &4.into()),
        "{}",
        read(sandbox.path("built"))
    );
}

#[test]
fn forks_share_a_seed_and_none_of_their_own_objects() {
    for options in ["--depth 1", ""] {
        let sandbox = usual("");
        compare(&sandbox, "", &fetch(options, "main"));
        for number in 0..6 {
            let script = format!(
                "git clone -q --bare --shared repo.git fork{number}.git; cd work; git checkout -q --detach main
                echo private {number} > d0/private; git add .; git commit -qm own; git push -q ../fork{number}.git HEAD:main"
            );
            sandbox.sh(&script).ok();
            compare(&sandbox, &format!("REPO=fork{number}.git"), &fetch(options, "main"));
        }
        assert_eq!(heavy(&sandbox), 1);

        // A fork may have another's commit and trees, left behind by a push, and not its file.
        let plant = "git -C fork0.git rev-parse main main^{tree} main:d0 | git -C fork0.git pack-objects --stdout | git -C fork1.git unpack-objects";
        sandbox.sh(plant).ok();
        let planted = sandbox.sh("git -C fork0.git rev-parse main").ok();
        let result = sandbox.sh(&job("x", &fetch(options, planted.trim()))).env("REPO", "fork1.git").finish();
        assert_ne!(result.code, 0);
        assert_ne!(
            sandbox.sh("git -C x cat-file -e $(git -C fork0.git rev-parse main:d0/private)").finish().code,
            0
        );

        settle(&sandbox);
        sandbox.throttle(&["cache", "clear", "fork3"]).ok();
        assert!(files(&sandbox, "seed").is_empty());
    }
}

#[test]
fn branches_that_differ_each_get_a_seed() {
    let sandbox = usual("");
    for back in [1, 0] {
        compare(&sandbox, "", &fetch("--depth 1", &commit(&sandbox, back)));
    }
    for branch in ["a", "b", "c", "d"] {
        push(&sandbox, &format!("for file in d*/*; do echo {branch} >> $file; done"), branch);
        // The second time, a seed has been used again.
        for _ in 0..2 {
            compare(&sandbox, "rm -f cache/*/*.pack", &fetch("--depth 1", branch));
        }
    }
    assert_eq!((heavy(&sandbox), files(&sandbox, "seed").len()), (5, 4));
    for branch in ["a", "b", "c", "d"] {
        compare(&sandbox, "rm -f cache/*/*.pack", &fetch("--depth 1", branch));
    }
    assert_eq!(heavy(&sandbox), 5);
}

#[test]
fn a_seed_is_replaced_once_a_join_costs_more_than_the_mean_of_its_packs() {
    let successors = [("--depth 1", [1, 1]), ("", [2, 0]), ("--filter=blob:none", [2, 0])];
    for (git, (options, builds)) in Vec::from_iter(gits()).into_iter().cycle().zip(successors) {
        let sandbox = site(git, "sha1", "");
        pack_pushes(&sandbox);
        sandbox.configure(&config("").replace("/cache'", "/odd:\"cache'"));
        compare(&sandbox, "export COST=80", &fetch(options, "main"));
        let builds_after = |remainder_cost: u32| {
            sandbox.sh("cd work; git commit -q --allow-empty -m next; git push -q ../repo.git main").ok();
            compare(&sandbox, &format!("export REMAINDER_COST={remainder_cost}"), &fetch(options, "main"));
            ["scratch", "renewal"].map(|kind| built(&sandbox, kind))
        };
        assert_eq!([0, 0, 70, 0].map(builds_after), [[1, 0], [1, 0], [1, 0], builds], "{options}");
        assert_eq!(sandbox.logged("fault").len(), 0);
    }
}

#[test]
fn new_files_that_are_alike_are_still_sent_as_deltas() {
    let sandbox = usual("");
    compare(&sandbox, "", &fetch("--depth 1", "main"));
    push(&sandbox, "head -c 500000 /dev/urandom > a; echo | cat a - > b", "main");
    compare(&sandbox, "", &fetch("--depth 1", "main"));
    assert_eq!(built(&sandbox, "scratch"), 1);
}

#[test]
fn no_remainder_is_begun_when_large_deltas_have_lost_their_bases() {
    let sandbox = usual("");
    pack_pushes(&sandbox);
    push(&sandbox, "head -c 500000 /dev/urandom > delta; echo more | cat delta - > base", "main");
    compare(&sandbox, "", &fetch("--depth 1", "main"));
    push(&sandbox, "rm base", "main");
    compare(&sandbox, "", &fetch("--depth 1", "main"));
    assert_eq!(["renewal", "remainder", "scratch"].map(|kind| built(&sandbox, kind)), [1, 0, 1]);
}

#[test]
fn no_remainder_is_begun_when_many_files_are_new() {
    let sandbox = usual("");
    pack_pushes(&sandbox);
    compare(&sandbox, "", &fetch("--depth 1", "main"));
    push(&sandbox, "for n in $(seq 101 120); do ../text $n > d0/f$n; done", "main");
    compare(&sandbox, "", &fetch("--depth 1", "main"));
    assert_eq!(["renewal", "remainder", "scratch"].map(|kind| built(&sandbox, kind)), [1, 0, 1]);
}

#[test]
fn no_seed_is_left_when_they_are_off_or_under_an_operators_hook() {
    let sandbox = usual("");
    sandbox.configure(&config("seed_max_age = 'off'"));
    compare(&sandbox, "", &fetch("", "main"));
    sandbox.configure(&config(""));
    compare(&sandbox, "git config --global uploadpack.packObjectsHook env", &fetch("--depth 2", "main"));
    assert!(files(&sandbox, "seed").is_empty());
}

#[test]
fn a_damaged_half_written_or_vanishing_seed_costs_only_time() {
    let damages = [
        "echo rot | dd of=$(echo $S/pack/*.pack) bs=1 seek=90000 conv=notrunc",
        "echo rot | dd of=$(echo $S/pack/*.idx $S/pack/ids | xargs ls 2>/dev/null) bs=1 seek=1100 conv=notrunc",
        "truncate -s 500 $S/pack/*.pack",
        "truncate -s 9 $S/manifest",
        "rm -r $S",
    ];
    for options in ["--depth 1", ""] {
        let sandbox = usual("");
        for damage in damages {
            let damage = format!("for S in $HOME/cache/*/*.seed; do {damage}; done 2>/dev/null || true");
            let before = format!("[ -n \"$SERVER\" ] || {{ {damage}; }}");
            // Under an entry that points into it, before a build, and during one.
            for (prefix, back) in [(&before, 1), (&before, 0), (&format!("export DURING='{damage}'"), 0)] {
                sandbox.sh("rm -rf cache").ok();
                compare(&sandbox, "", &fetch(options, &commit(&sandbox, 1)));
                compare(&sandbox, prefix, &fetch(options, &commit(&sandbox, back)));
                assert_eq!(read(sandbox.path("x/.git/refs/got")).trim(), commit(&sandbox, back));
            }
        }
    }
}

#[test]
fn no_seed_carries_a_repositorys_damage_past_the_repair() {
    for options in ["--depth 1", ""] {
        let sandbox = usual("");
        let run =
            |script: &str| sandbox.sh(&format!("PACK=$(echo repo.git/objects/pack/*.pack); {script}")).ok();
        sandbox.sh("git -C repo.git repack -qad").ok();
        run("chmod u+w $PACK; cp $PACK sound; echo rot | dd of=$PACK bs=1 seek=90000 conv=notrunc");
        assert_ne!(sandbox.sh(&job("x", &fetch(options, "main"))).finish().code, 0);
        settle(&sandbox);
        run("cp sound $PACK");
        sandbox.sh(&job("x", &fetch(options, "main"))).ok();
    }
}

#[test]
fn seeds_are_private_bounded_and_cleared() {
    let sandbox = usual("");
    let fill = |prefix: &str| compare(&sandbox, prefix, &fetch("--depth 1", "main"));
    fill("umask 0");
    assert_eq!(sandbox.sh("find cache/*/ -perm /077").ok(), "");
    has(&sandbox.throttle(&["cache"]).ok(), "seeds    1, ");
    has(&sandbox.throttle(&["metrics"]).ok(), "git_throttle_cache_seeds 1\n");
    has(&sandbox.throttle(&["cache", "clear", "repo.git"]).ok(), "removed 1 entries and 1 seeds");

    for bound in ["seed_max_age = '1ms'", "max_size = '100KiB'"] {
        sandbox.configure(&config(""));
        fill("rm -rf cache");
        assert_eq!(files(&sandbox, "seed").len(), 1);
        sandbox.configure(&config(bound));
        assert_eq!((&sandbox.json("cache")["seeds"], files(&sandbox, "seed").len()), (&0.into(), 0));
    }
    sandbox.configure(&config("shared = true"));
    fill("umask 077");
    assert_eq!(sandbox.sh("find cache/*.seed ! -perm -060 -o -perm /007").ok(), "");
}

#[test]
fn a_pack_that_is_cleared_while_it_is_built_leaves_no_seed() {
    let sandbox = usual("");
    let clear = "export DURING='[ $kind != seed ] || $THROTTLE cache clear >/dev/null'";
    compare(&sandbox, clear, &fetch("--depth 1", "main"));
    assert_eq!(sandbox.sh("find cache -name '*.pack'").ok(), "");
}

#[test]
fn nobody_waits_for_the_seed_of_a_build_that_sleeps_or_of_another_tree() {
    let sandbox = usual("");
    sandbox.sh("cd work; git checkout -q --orphan site; git rm -qrf .; echo > page; git add .; git commit -qm page; git push -q ../repo.git site; git checkout -q main").ok();
    for options in ["--depth 1", ""] {
        for (wait, other) in [("sleep 0.2", commit(&sandbox, 1)), (":", "site".into())] {
            sandbox.sh("rm -rf cache").ok();
            let during = format!(
                "[ $kind != scratch ] || {{ : > $HOME/slow.in; while [ -e $HOME/slow.in ]; do {wait}; done; }}"
            );
            let mut slow = sandbox.sh(&job("slow", &fetch(options, "main"))).env("DURING", during).start();
            sandbox.await_gate("slow");
            sandbox.sh(&job("x", &fetch(options, &other))).ok();
            fs::remove_file(sandbox.path("slow.in")).unwrap();
            slow.wait().ok();
            settle(&sandbox);
        }
    }
}

#[test]
fn storm_shows_what_seeds_save() {
    let sandbox = usual("");
    sandbox.sh("git -C repo.git tag -am old v1 main~9").ok();
    let state = || sandbox.sh("find repo.git -printf '%p %T@ %s\\n'").ok();
    let before = state();
    let shown = sandbox.throttle(&["storm", "--shallow", "--clients", "4", "repo.git"]).ok();
    ["4 fetches at depth 1", "with the cache", "times the CPU"].iter().for_each(|part| has(&shown, part));
    let shown = sandbox.throttle(&["storm", "--fleet", "--clients", "2", "repo.git"]).ok();
    ["server CPU, 2 commits", "treeless, and its checkout", "the whole fleet"]
        .iter()
        .for_each(|part| has(&shown, part));
    assert_eq!(state(), before);
}

#[test]
fn a_history_that_grafts_cut_short_is_not_sent_whole_from_a_seed() {
    let sandbox = usual("");
    let graft =
        "cd repo.git; git repack -qadb; git config pack.useBitmaps false; git rev-parse main~5 > info/grafts";
    sandbox.sh(graft).ok();
    // The client would miss the parents, so it only counts what it is sent.
    write(sandbox.path("request"), sandbox.clone_request().replace("side-band-64k", "             "));
    let objects = |server: &str| {
        let pack = format!(
            "{server} --stateless-rpc repo.git < request 2>/dev/null | tail -c +9 | head -c 12 | od -An -tx1"
        );
        sandbox.sh(&pack).ok()
    };
    for _ in 0..2 {
        assert_eq!(objects("./serve"), objects("git upload-pack"));
        settle(&sandbox);
    }
}
