//! What a seed spares git besides copying: compressing the last remainder again, and listing what it knows.

use crate::seeds::{compare, fetch, heavy, job, pack_pushes, push, settle, usual};
use crate::support::*;

/// The numbers that the stand-in for git has noted in `file` since the last call.
fn noted(sandbox: &Sandbox, file: &str) -> Vec<usize> {
    let text = sandbox.sh(&format!("touch {file}; cat {file}; rm {file}")).ok();
    text.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn git_compresses_each_new_object_once() {
    // A commit brings two trees and a file.
    for (options, objects) in [("--depth 1", 4), ("--depth 9", 4), ("", 4), ("--filter=blob:none", 3)] {
        let sandbox = usual("");
        pack_pushes(&sandbox);
        compare(&sandbox, "", &fetch(options, "main"));
        for number in 1..4 {
            push(&sandbox, &format!("echo new >> d{number}/f{number}"), "main");
            compare(&sandbox, "", &fetch(options, "main"));
        }
        assert_eq!((noted(&sandbox, "compressed"), heavy(&sandbox)), (vec![objects; 3], 1), "{options}");
    }
}

#[test]
fn git_is_started_only_for_new_objects_that_are_packed_large_or_damaged() {
    let sandbox = usual("");
    sandbox.sh("git -C repo.git repack -qad").ok();
    let compressed_after = |change: &str| {
        push(&sandbox, change, "main");
        compare(&sandbox, "", &fetch("--depth 1", "main"));
        noted(&sandbox, "compressed")
    };
    compressed_after("echo >> d0/f4");
    assert_eq!(compressed_after("echo >> d0/f4"), [0; 0]);
    assert_eq!(compressed_after("yes | head -c 2000000 > zeros"), [1]);

    // The loose file has another file's content, and git finds the right one in a pack.
    push(&sandbox, "echo one > y; echo two > z", "main");
    let swap = "cd repo.git; git rev-parse main:z | git pack-objects -q objects/pack/pack; cd objects
        cp -f $(git rev-parse main:y main:z | sed 's,..,&/,')";
    sandbox.sh(swap).ok();
    compare(&sandbox, "", &fetch("--depth 1", "main"));
    assert_eq!((noted(&sandbox, "compressed"), heavy(&sandbox)), (vec![1], 1));
}

#[test]
fn nothing_of_the_last_remainder_reaches_a_client_that_does_not_want_it() {
    for options in ["--depth 1", "--depth 5", ""] {
        let sandbox = usual("");
        let check = || compare(&sandbox, "", &fetch(options, "main"));
        check();
        push(&sandbox, "echo first >> d0/f4", "main");
        sandbox.sh("git -C repo.git tag -am secret secret main").ok();
        check();
        // The second is a delta against the first, whose batch goes with the tag.
        push(&sandbox, "echo second >> d0/f4", "main");
        check();
        sandbox.sh("git -C repo.git tag -d secret").ok();
        push(&sandbox, "git checkout -q HEAD~1 -- d0; echo secret > secret", "main");
        check();
        push(&sandbox, "git reset -q --hard HEAD~1; echo third >> d0/f4", "main");
        check();
        assert_eq!(
            (&sandbox.json("cache")["seeded"], sandbox.logged("fault").len()),
            (&4.into(), 0),
            "{options}"
        );
    }
}

#[test]
fn a_damaged_remainder_is_built_again_and_none_outlives_a_repair() {
    let sandbox = usual("");
    pack_pushes(&sandbox);
    compare(&sandbox, "", &fetch("", "main"));
    push(&sandbox, "../text 99 > new", "main");
    let run = |script: &str| {
        sandbox.sh(&format!("PACK=$(ls -S repo.git/objects/pack/*.pack | tail -n 1); {script}")).ok()
    };
    run("chmod u+w $PACK; cp $PACK sound; echo rot | dd of=$PACK bs=1 seek=1500 conv=notrunc");
    assert_ne!(sandbox.sh(&job("x", &fetch("", "main"))).finish().code, 0);
    settle(&sandbox);
    run("cp sound $PACK");
    compare(&sandbox, "", &fetch("", "main"));

    run("rm cache/*/*.pack; echo rot | dd of=$(echo cache/*/*.seed/remainder) bs=1 seek=1500 conv=notrunc");
    compare(&sandbox, "", &fetch("", "main"));
    assert_eq!((noted(&sandbox, "compressed"), heavy(&sandbox)), (vec![3; 3], 1));
}

#[test]
fn a_remainder_without_its_deltas_is_no_base_for_a_thin_one() {
    let sandbox = usual("");
    let long_message =
        "(echo long; for n in $(seq 9); do ../text $n; done) | git commit -q --allow-empty -F -";
    push(&sandbox, &format!("{long_message}; echo > tiny"), "main");
    compare(&sandbox, "", &fetch("--no-tags --filter=blob:none", "main"));
    // A request that names a file cannot have a thin remainder.
    sandbox.sh("git -C repo.git tag file main:tiny").ok();
    for options in ["--tags", "--no-tags"] {
        push(&sandbox, "echo more >> d0/f4", "main");
        compare(&sandbox, "", &fetch(&format!("{options} --filter=blob:none"), "main"));
    }
    assert_eq!(noted(&sandbox, "compressed"), [3 + 3]);
}

#[test]
fn a_remainder_is_not_kept_with_a_seed_that_has_taken_the_place_of_its_own() {
    let sandbox = usual("");
    compare(&sandbox, "", &fetch("", "main"));
    push(&sandbox, "echo more >> d0/f4", "main");
    let replace = "for S in $HOME/cache/*/*.seed; do cp -a $S $HOME/copy; rm -r $S; mv $HOME/copy $S; done";
    compare(&sandbox, &format!("export DURING='{replace}'"), &fetch("", "main"));
    assert_eq!(
        (noted(&sandbox, "compressed"), sandbox.sh("find cache -name 'remainder*'").ok()),
        (vec![4], "".into())
    );
}

#[test]
fn a_kept_remainder_counts_toward_max_size() {
    let sandbox = usual("");
    compare(&sandbox, "", &fetch("", "main"));
    let number = |script: &str| sandbox.sh(script).ok().trim().parse::<u64>().unwrap();
    let counted = || number("od -An -tu8 cache/*/size");
    let before = counted();
    push(&sandbox, "head -c 1000000 /dev/urandom > new", "main");
    compare(&sandbox, "", &fetch("", "main"));
    // The new file is in the stored pack, and in the remainder.
    assert!(number("cat cache/*/*.seed/remainder | wc -c") > 1_000_000);
    assert!(counted() - before > 2_000_000);
}

#[test]
fn git_does_not_list_the_same_tags_again() {
    let sandbox = usual("");
    sandbox.sh("for n in 3 9 20; do git -C repo.git tag -am $n v$n main~$n; done").ok();
    let wants_listed = |change: &str, depth: u32| {
        sandbox.sh(&format!("cd repo.git; {change}")).ok();
        push(&sandbox, "echo more >> d0/f4", "main");
        compare(&sandbox, "", &fetch(&format!("--tags --depth {depth}"), "main"));
        noted(&sandbox, "listed")[0]
    };
    assert_eq!([wants_listed(":", 2), wants_listed(":", 2)], [4, 1]);
    assert_eq!(wants_listed("git tag -am new v0 main", 2), 2);
    // At another depth, the tags lead to other commits.
    assert_eq!(wants_listed(":", 3), 5);
    assert_eq!(wants_listed("git tag -d v20", 2), 4);
    assert_eq!(sandbox.logged("fault").len(), 0);
}

#[test]
fn git_does_not_list_the_same_files_again_and_no_fork_gets_anothers() {
    let sandbox = usual("");
    let checkout = fetch("--filter=blob:none", "main") + "; git reset -q --hard got";
    sandbox
        .sh("git clone -q --bare --shared repo.git fork.git; git clone -q --bare --shared repo.git other.git")
        .ok();
    let own = "cd work; echo $0 > private; git add .; git commit -qm own; git push -q ../fork.git main";
    for (text, wants) in [("first", 81), ("second", 1)] {
        sandbox.sh(&own.replace("$0", text)).ok();
        compare(&sandbox, "REPO=fork.git", &checkout);
        assert_eq!(noted(&sandbox, "listed").pop(), Some(wants));
    }
    let files = "$(git -C ../work ls-tree -r main~1 | cut -f1 | cut -d' ' -f3)";
    let lazy = format!(
        "git -c fetch.negotiationAlgorithm=noop fetch -q --no-tags --filter=blob:none origin {files}"
    );
    let fetched =
        |repo: &str| sandbox.sh(&job("x", &lazy)).env("REPO", repo).finish().out.split_whitespace().count();
    assert_eq!([fetched("fork.git"), fetched("other.git")], [81 + 1, 0]);
}
