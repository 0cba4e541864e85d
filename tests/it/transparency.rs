//! The same scenarios on plain git and through the shims must give the same output, exit status and
//! repositories. They run on every git on PATH, and on those in `TEST_GITS` (paths, with colons between).

use crate::support::*;

const PREPARE: &str = r#"git -C work tag -am one v1 main~1; git -C work push -q ../repo.git v1
    for key in uploadpack.allowFilter uploadpack.allowAnySHA1InWant receive.advertisePushOptions; do git -C repo.git config $key true; done
    git -C repo.git update-ref refs/namespaces/n/refs/heads/inner main~1
    printf '#!/bin/sh\necho "option $GIT_PUSH_OPTION_0"; ! grep -q forbidden' > repo.git/hooks/pre-receive; chmod +x repo.git/hooks/pre-receive
    git clone -q --bare repo.git "odd 'name' é;\$x!.git"; git clone -q --bare repo.git ./-dash.git
    git init -q --object-format=sha256 long; git -C long commit -q --allow-empty -m long"#;

/// Each runs in an empty folder. `$URL` is the repository, and `$TO` a fresh copy to push to.
const SCENARIOS: [&str; 17] = [
    "git -c protocol.version=0 clone $URL x",
    "git -c protocol.version=1 clone $URL x",
    "git -c protocol.version=2 clone $URL x; git -C x fetch; git ls-remote --symref $URL",
    "git clone --depth 1 $URL x; git -C x log --oneline; git -C x fetch --deepen 1; git -C x log --oneline; git -C x fetch --unshallow",
    "git clone -q --filter=blob:none -n $URL x; git -C x rev-list --objects --missing=print main; git -C x show main:file1",
    "git clone file://$HOME/long x; git -C x rev-parse --show-object-format",
    "GIT_NAMESPACE=n git clone -b inner $URL x",
    "git init -q x; git -C x fetch $URL refs/tags/v1:refs/tags/old; git -C x fetch $URL main:new",
    "git -C ../work push --atomic -o hello $TO main:a main~1:refs/heads/b",
    "git -C ../work push --atomic $TO main:a main~2:main",
    "git -C ../work push $TO main:forbidden",
    "git clone file://$HOME/missing.git x",
    "git -C ../work push file://$HOME/missing.git main",
    r#"git clone "file://$HOME/odd 'name' é;\$x!.git" x; git clone file://$HOME/-dash y"#,
    "git archive --remote=$URL main | cksum; git archive --remote=$URL nothing 2>unordered || echo $?; sort unordered",
    "git upload-pack ../repo.git <&- || echo $?; git upload-pack --advertise-refs ../repo.git >&- 2>&-; git receive-pack ../repo.git <&- 2>&-",
    "git upload-pack || echo $?; git-receive-pack --nonsense",
];

const STATE: &str = "git() { command git -c safe.bareRepository=all \"$@\"; }
    for repo in x y to.git; do [ ! -d $repo ] || { cd $repo; git for-each-ref; git cat-file --batch-all-objects --batch-check; git fsck 2>&1; cd ..; }; done";

fn play(sandbox: &Sandbox, scenario: &str, shimmed: bool) -> (Finished, String) {
    sandbox.sh("rm -rf here; mkdir here; cp -a repo.git here/to.git").ok();
    let script = format!("cd here; URL=file://$HOME/repo.git TO=file://$HOME/here/to.git; {scenario}");
    let result = if shimmed { sandbox.shimmed(&script) } else { sandbox.sh(&script) }.finish();
    (result, sandbox.sh(&format!("cd here; {STATE}")).ok())
}

fn compare(config: &str, passes: usize, check: impl Fn(&Sandbox)) {
    compare_beside(config, passes, |_| None, check);
}

fn compare_beside(
    config: &str,
    passes: usize,
    holder: fn(&Sandbox) -> Option<Process>,
    check: impl Fn(&Sandbox),
) {
    for git in gits() {
        let sandbox = Sandbox::with_git(config, git).with_repo();
        sandbox.sh(PREPARE).ok();
        let _holder = holder(&sandbox);
        play_all(&sandbox, passes);
        check(&sandbox);
    }
}

fn play_all(sandbox: &Sandbox, passes: usize) {
    let git = sandbox.real_git.display();
    let mut failing = Vec::new();
    for (number, scenario) in SCENARIOS.into_iter().enumerate() {
        let expected = play(sandbox, scenario, false);
        failing.extend((expected.0.code != 0).then_some(number));
        for _ in 0..passes {
            assert_eq!(play(sandbox, scenario, true), expected, "{git}: {scenario}");
        }
    }
    assert_eq!(failing, [9, 10, 11, 12, 15, 16], "{git}");
    assert_eq!(sandbox.json("status")["unthrottled"], 0);
}

#[test]
fn with_the_cache_and_the_defaults_of_git_3() {
    needs!(NEWEST_GIT);
    let sandbox = Sandbox::with_next_git(&format!("log = '$HOME/log'\n{}", crate::by_use::CACHE)).with_repo();
    sandbox.sh(PREPARE).ok();
    play_all(&sandbox, 2);
    assert_eq!(sandbox.logged("fault").len(), 0);
    assert!(sandbox.json("cache")["hits"].as_u64() > Some(0));
}

#[test]
fn with_a_ticket_for_the_connection() {
    compare("fetch_ticket = 'connection'", 1, |sandbox| assert!(sandbox.count("hosting", "admitted") >= 25));
}

#[test]
fn with_a_ticket_for_the_pack() {
    compare("fetch_ticket = 'pack'\n[pack_objects_limiting]", 1, |sandbox| {
        assert!(sandbox.count("pack-objects", "admitted") >= 14)
    });
}

#[test]
fn with_the_cache_cold_and_warm() {
    compare("[pack_objects_cache]\nenabled = true\ndir = '$HOME/cache'\nmin_free = 0", 2, |sandbox| {
        let report = sandbox.json("cache");
        assert!(["hits", "misses"].iter().all(|count| report[count].as_u64() > Some(0)), "{report}");
    });
}

#[test]
fn with_every_heavy_pack_built_from_a_seed() {
    let config = "[pack_objects_cache]\nenabled = true\ndir = '$HOME/cache'\nmin_free = 0\nmax_age = 0";
    let make_packs_heavy = |sandbox: &Sandbox| {
        // Text of four letters is slow to compress well.
        let mut random = fastrand::Rng::with_seed(0);
        write(sandbox.path("work/slow"), (0..300_000).map(|_| random.u8(b'a'..=b'd')).collect::<Vec<_>>());
        let script = "git config --global pack.compression 9; git config --global core.looseCompression 0
            cd work; git add slow; git commit -qm slow; git push -q ../repo.git main";
        sandbox.sh(script).ok();
        None
    };
    compare_beside(config, 2, make_packs_heavy, |sandbox| {
        assert!(sandbox.json("cache")["seeded"].as_u64() > Some(0))
    });
}

#[test]
fn with_no_config() {
    compare("", 1, |sandbox| assert!(sandbox.count("hosting", "admitted") >= 14));
}

#[test]
fn with_every_pack_built_beside_heavy_work() {
    let config =
        "hosting.adaptive.limit = { min = 1, max = 1 }\nhosting.stall.after = 'off'\nlog = '$HOME/log'";
    compare_beside(
        config,
        1,
        |sandbox| Some(sandbox.hold("hosting")),
        |sandbox| assert_eq!(sandbox.logged("fault").len(), 0),
    );
}
