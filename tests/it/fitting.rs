//! Small hosts, hardened hosts, and the defaults of git 3.0.

use crate::by_use::{CACHE, Server};
use crate::support::*;

/// The `pack.*` settings that a clone's pack is built with.
fn settings_of_a_pack(server: &Server) -> String {
    server.sh("rm -rf x").ok();
    server
        .clone_to("x")
        .env("GIT_TRACE2", server.path("traced"))
        .env("GIT_TRACE2_CONFIG_PARAMS", "pack.*")
        .ok();
    let of_the_pack = "sed -n '/start .*git pack-objects/,/atexit/p' traced | grep -io 'pack[.].*=[0-9m]*' | sort -u | xargs; rm traced";
    server.sh(of_the_pack).ok().trim().to_lowercase()
}

#[test]
fn a_pack_is_fitted_to_a_small_host_unless_the_operator_has_chosen() {
    for config in ["", &format!("{CACHE}\nmax_size = 1")] {
        lacks(&settings_of_a_pack(&Server::new(65536, config)), "windowmemory");
        let small = Server::new(288, config);
        has(&settings_of_a_pack(&small), &format!("pack.windowmemory={}", 96 << 20));
        small.sh("git config --global pack.threads 3; git -C repo.git config pack.windowMemory 9m").ok();
        assert_eq!(settings_of_a_pack(&small), "pack.threads=3 pack.windowmemory=9m");
    }
}

#[test]
fn a_probe_finds_a_host_that_forbids_fifos() {
    needs!("strace");
    let sandbox = Sandbox::new(CACHE).with_repo();
    let probe = |strace: &str| {
        let script = format!("GIT_THROTTLE_PROBE=1 {strace} shims/git-upload-pack --advertise-refs repo.git");
        sandbox.sh(&script).finish().err
    };
    let forbidden = probe("strace -o trace -e inject=mknodat:error=EACCES");
    has(&forbidden, "probe: the pool is unusable: no request can queue");
    has(&forbidden, "probe of the cache: cannot make a FIFO in");
    assert_eq!(probe(""), "git-throttle: probe: enforced\n");
    assert_eq!(sandbox.sh("find state cache -type p -o -name '*.part'").ok(), "");
}

/// The newest git, with what are to be the defaults of git 3.0.
fn next_git(config: &str) -> Sandbox {
    let sandbox = Sandbox::with_next_git(config).with_repo();
    let more = "[ -d repo.git/reftable ]; git config --global uploadpack.allowFilter true";
    sandbox.sh(more).ok();
    sandbox
}

#[test]
fn with_reftable_a_blobless_clone_is_a_clone() {
    needs!(NEWEST_GIT);
    let sandbox = next_git("[[class]]\nname = 'all'\nbudget.clones = '1/h'");
    let clone = |name: &str| {
        sandbox.shimmed(&format!("git clone -q --filter=blob:none file://$HOME/repo.git {name}")).finish()
    };
    clone("first").ok();
    has(&clone("second").err, "over the budget for clones");
}

#[test]
fn wherever_the_refs_are_a_stored_pack_outlasts_a_branch_and_not_a_tag() {
    needs!(NEWEST_GIT);
    let elsewhere = "rm -rf repo.git; mkdir refs
        GIT_REFERENCE_BACKEND=files://$HOME/refs git init -q --bare repo.git; git -C work push -q ../repo.git main
        git --git-dir repo.git config extensions.refStorage | grep -q ://";
    for setup in [":", elsewhere] {
        let sandbox = next_git(&format!("{CACHE}\nseed_max_age = 'off'"));
        sandbox.sh(&format!("{setup}; git --git-dir repo.git tag -am one v1 main")).ok();
        let tags_after = |change: &str| {
            let clone = "rm -rf x; git clone -q --single-branch file://$HOME/repo.git x; git -C x cat-file --batch-all-objects --batch-check";
            sandbox.sh(&format!("git --git-dir repo.git {change}")).ok();
            sandbox.shimmed(clone).ok().matches(" tag ").count()
        };
        until("it is stored", || tags_after("tag") == 1 && sandbox.json("cache")["hits"] != 0);
        let hits = sandbox.json("cache")["hits"].as_u64().unwrap();
        assert_eq!(tags_after("branch other main~1"), 1);
        assert_eq!(sandbox.json("cache")["hits"], hits + 1);
        assert_eq!(tags_after("tag -d v1"), 0);
    }
}

#[test]
fn storm_and_repack_work_where_a_bare_repository_must_be_named() {
    needs!(NEWEST_GIT);
    let sandbox = next_git("");
    sandbox.throttle(&["repack", "repo.git"]).ok();
    for more in [&[][..], &["--shallow"], &["--fleet"]] {
        sandbox.throttle(&[&["storm", "repo.git", "--clients", "2"], more].concat()).ok();
    }
}
