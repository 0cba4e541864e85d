//! What a seed spares git besides copying: listing what it knows.

use crate::seeds::{compare, fetch, job, push, usual};
use crate::support::*;

/// The numbers that the stand-in for git has noted in `file` since the last call.
fn noted(sandbox: &Sandbox, file: &str) -> Vec<usize> {
    let text = sandbox.sh(&format!("touch {file}; cat {file}; rm {file}")).ok();
    text.lines().map(|line| line.parse().unwrap()).collect()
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
    assert_eq!([wants_listed(":", 2), wants_listed(":", 2)], [3, 1]);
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
    for (text, wants) in [("first", None), ("second", Some(1))] {
        sandbox.sh(&own.replace("$0", text)).ok();
        compare(&sandbox, "REPO=fork.git", &checkout);
        assert_eq!(noted(&sandbox, "listed").pop(), wants);
    }
    let files = "$(git -C ../work ls-tree -r main~1 | cut -f1 | cut -d' ' -f3)";
    let lazy = format!(
        "git -c fetch.negotiationAlgorithm=noop fetch -q --no-tags --filter=blob:none origin {files}"
    );
    let fetched =
        |repo: &str| sandbox.sh(&job("x", &lazy)).env("REPO", repo).finish().out.split_whitespace().count();
    assert_eq!([fetched("fork.git"), fetched("other.git")], [81 + 1, 0]);
}
