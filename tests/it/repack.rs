//! `repack` deletes nothing, with every git that is here.

use crate::support::*;

fn with_each_git(test: impl Fn(&Sandbox)) {
    needs!(NEWEST_GIT);
    for git in gits().into_iter().chain([NEWEST_GIT.into()]) {
        test(&Sandbox::with_git("", git).with_repo());
    }
}

fn objects(sandbox: &Sandbox, repo: &str) -> String {
    sandbox.sh(&format!("git -C {repo} cat-file --batch-all-objects --batch-check")).ok()
}

/// Packs a branch that only the server has, and then deletes it.
const DELETED_BRANCH: &str =
    "cd work; git checkout -qb topic; echo topic > topic; git add .; git commit -qm topic
    git push -q ../repo.git topic; cd ..; git -C repo.git repack -qad
    git clone -q --bare --shared repo.git fork.git; git -C repo.git branch -qD topic";

#[test]
fn a_deleted_branch_is_kept_however_old_and_the_fork_that_borrows_it_stays_whole() {
    with_each_git(|sandbox| {
        for earlier in
            ["git -C repo.git gc -q", "find repo.git/objects -type f -exec touch -d 2001-01-01 {} +"]
        {
            if !sandbox.path("fork.git").exists() {
                sandbox.sh(DELETED_BRANCH).ok();
            }
            sandbox.sh(earlier).ok();
            let before = objects(sandbox, "repo.git");
            sandbox.sh("$THROTTLE repack repo.git; ls repo.git/objects/pack/*.bitmap").ok();
            assert_eq!(objects(sandbox, "repo.git"), before);
            sandbox.sh("git -C fork.git fsck").ok();
        }
    });
}

#[test]
fn a_fork_goes_on_borrowing_and_a_partial_clone_keeps_its_promises() {
    with_each_git(|sandbox| {
        let copies = "git -C repo.git config uploadpack.allowFilter true
            git clone -q --bare --shared repo.git fork.git
            git clone -q --bare --filter=blob:none file://$HOME/repo.git partial.git
            cd work; echo own > own; git add .; git commit -qm own";
        sandbox.sh(copies).ok();
        for repo in ["fork.git", "partial.git"] {
            sandbox.sh(&format!("git -C work push -q ../{repo} main")).ok();
            let state = || (objects(sandbox, repo), read(sandbox.path(repo).join("config")));
            let before = state();
            assert_eq!(sandbox.throttle(&["repack", repo]).finish().err, "");
            assert_eq!(state(), before);
            sandbox.sh(&format!("git -C {repo} fsck")).ok();
        }
        has(&sandbox.sh("git -C fork.git count-objects -v").ok(), "in-pack: 3\n");
    });
}

#[test]
fn a_push_in_flight_keeps_the_unreachable_commit_that_it_builds_on() {
    with_each_git(|sandbox| {
        sandbox.sh(DELETED_BRANCH).ok();
        sandbox.script("repo.git/hooks/update", &crate::pause::gate("hook"));
        // The pusher sees the commit under another name, and so sends only what is new.
        let push = "git -C repo.git branch seen $(git -C work rev-parse topic)
            git -C work commit -q --allow-empty -m more; exec git -C work push -q ../repo.git topic";
        let mut push = sandbox.sh(push).start();
        sandbox.await_gate("hook");
        sandbox.sh("git -C repo.git branch -qD seen; $THROTTLE repack repo.git").ok();
        sandbox.open_gate("hook");
        push.wait().ok();
        sandbox.sh("git -C repo.git fsck; git -C repo.git log topic").ok();
    });
}

#[test]
fn old_reflogs_are_kept_and_a_folder_that_is_no_repository_is_refused() {
    with_each_git(|sandbox| {
        let reflog = || sandbox.sh("git -C work reflog").ok();
        let before = reflog();
        sandbox.sh("$THROTTLE repack work; ls work/.git/objects/pack/*.bitmap; mkdir work/folder").ok();
        assert_eq!(reflog(), before);
        let result = sandbox.throttle(&["repack", "work/folder"]).finish();
        assert_ne!(result.code, 0);
        has(&result.err, "not a git repository");
    });
}
