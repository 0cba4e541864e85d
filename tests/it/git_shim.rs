//! The shim called `git`, and the shim folder as PATH and as GIT_EXEC_PATH.

use crate::support::*;

#[test]
fn services_are_throttled_after_any_global_options() {
    let sandbox = Sandbox::new("").with_repo();
    let options = [
        "",
        "-c a.b=upload-pack -C .",
        "--git-dir repo.git --bare",
        "--namespace=n --no-pager",
        "--config-env a.b=HOME --work-tree .",
    ];
    for (before, options) in options.iter().enumerate() {
        sandbox.shimmed(&format!("git {options} upload-pack repo.git")).fed("0000").ok();
        assert_eq!(sandbox.count("refs", "admitted"), before as u64 + 1, "{options}");
    }
}

#[test]
fn commands_that_only_read_touch_no_state() {
    needs!("strace");
    let sandbox = Sandbox::new("").with_repo();
    sandbox.sh("mkdir upload-pack").ok();
    for command in [
        "-C upload-pack version",
        "-C work log -- upload-pack",
        "--exec-path",
        "-C work rev-parse nonsense",
        "--version upload-pack",
        "",
    ] {
        let shimmed = sandbox.shimmed(&format!("strace -f -o trace -e trace=%file git {command}")).finish();
        assert_eq!(shimmed, sandbox.sh(&format!("git {command}")).finish());
        lacks(&read(sandbox.path("trace")), "/state");
    }
}

#[test]
fn submodules_mergetool_hooks_aliases_and_remote_helpers_work_as_before() {
    let script = r#"git config --global protocol.allow always; git config --global alias.hello '!git log -1 --format=%s'
        $GIT clone -q file://$HOME/repo.git top; cd top
        $GIT submodule -q add file://$HOME/repo.git sub; $GIT submodule foreach -q git hello
        printf '#!/bin/sh\n. "$(git --exec-path)/git-sh-setup"; echo hook' > .git/hooks/pre-commit; chmod +x .git/hooks/pre-commit
        $GIT commit -qm sub 2>&1; $GIT hello
        $GIT checkout -qb side; echo a > file1; $GIT commit -qnam a; $GIT checkout -q main; echo b > file1; $GIT commit -qnam b
        $GIT merge side >/dev/null || $GIT -c mergetool.t.trustExitCode -c mergetool.t.cmd='echo merged > $MERGED' mergetool -y -t t >/dev/null; cat file1
        $GIT mergetool --tool-help | grep -c 'vimdiff3'
        $GIT ls-remote "ext::git %s $HOME/repo.git" main
        $GIT ls-remote http://127.0.0.1:0/ 2>&1 | grep -c 'unable to access'"#;
    let run = |setting: &str| {
        let sandbox = Sandbox::new("").with_repo();
        (sandbox.sh(&format!("GIT=git; {setting}\n{script}")).ok(), sandbox.count("hosting", "admitted"))
    };
    let (expected, _) = run("");
    has(&expected, "3\nhook\nsub\nmerged\n");
    for setting in ["PATH=$HOME/shims:$PATH", "export GIT_EXEC_PATH=$HOME/shims; GIT=$(command -v git)"] {
        assert_eq!(run(setting), (expected.clone(), 2), "{setting}");
    }
}

#[test]
fn the_folder_follows_a_git_that_has_moved_and_gained_a_helper() {
    let sandbox = Sandbox::new("").with_repo();
    let upgrade = r#"mkdir -p new/bin new/libexec; cp -rs "$(git --exec-path)" new/libexec/git-core; cp "$(command -v git)" new/bin/git"#;
    sandbox.sh(upgrade).ok();
    sandbox.sh("cd new/libexec/git-core; rm git git-submodule; ln ../../bin/git git").ok();
    sandbox.script("new/libexec/git-core/git-novel", "echo novel");
    sandbox.script("new/libexec/git-core/git-submodule", "echo upgraded");
    let script = "PATH=$HOME/shims:$HOME/new/bin:$PATH; git novel; git submodule; git clone -q file://$HOME/repo.git x";
    assert_eq!(sandbox.sh(script).ok(), "novel\nupgraded\n");
    assert_eq!(sandbox.count("hosting", "admitted"), 1);
}

#[test]
fn http_backend_and_git_shell_are_caught_by_path_and_by_exec_path() {
    let sandbox = Sandbox::new("").with_repo();
    let cgi = "GIT_PROJECT_ROOT=$HOME GIT_HTTP_EXPORT_ALL=1 REQUEST_METHOD=GET PATH_INFO=/repo.git/info/refs QUERY_STRING=service=git-upload-pack";
    let script = format!(
        "real=$(git --exec-path); {cgi} shims/git http-backend; {cgi} GIT_EXEC_PATH=$HOME/shims $real/git-http-backend
        echo 0000 | GIT_EXEC_PATH=$HOME/shims $real/git-shell -c \"git-upload-pack 'repo.git'\""
    );
    assert_eq!(sandbox.sh(&script).ok().matches(" refs/heads/main\n").count(), 3);
    assert_eq!((sandbox.count("refs", "admitted"), sandbox.count("hosting", "admitted")), (3, 0));
}
