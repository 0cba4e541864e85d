//! One pack for identical fetches, and never a wrong one.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use git_throttle::host::process::cpu_time;

use crate::support::*;

/// Makes a script spin until it has used `$cost` clock ticks.
pub const SPEND: &str = "until read -r _ _ _ _ _ _ _ _ _ _ _ _ _ user system _ < /proc/$$/stat && [ $((user + system)) -ge $cost ]; do :; done";

pub fn config(more: &str) -> String {
    format!(
        "log = '$HOME/log'\n[pack_objects_cache]\nenabled = true\ndir = '$HOME/cache'\nmin_free = 0\n{more}"
    )
}

/// Waits until every seed has been made and every sweep is over. Those are the processes of ours that have no input.
pub fn settle(sandbox: &Sandbox) {
    let is_a_chore = |pid: u32| {
        let link = |name: &str| fs::read_link(format!("/proc/{pid}/{name}")).unwrap_or_default();
        link("cwd").starts_with(sandbox.root())
            && link("exe").ends_with("git-throttle")
            && link("fd/0").ends_with("null")
    };
    until("the chores are done", || !git_throttle::host::process::all().into_iter().any(is_a_chore));
    sandbox.await_count("hosting", "running", 0);
}

/// Each pack costs enough for the accounts to let it be stored.
pub fn cached(more: &str) -> Sandbox {
    let sandbox = Sandbox::new(&config(more)).with_big_repo().with_gate();
    sandbox.script("dear", &format!("cost=40; {SPEND}; exec $HOME/gate \"$@\""));
    sandbox.sh("git config --global uploadpack.packObjectsHook $HOME/dear").ok();
    sandbox
}

pub fn files(sandbox: &Sandbox, ending: &str) -> Vec<PathBuf> {
    let folder = sandbox.path(&format!("cache/{}", nix::unistd::geteuid()));
    let paths = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|found| found == ending)).collect()
}

/// Whether a fetch has joined a pack that is being built.
pub fn follows(fetch: &Process) -> bool {
    let is_part = |fd: fs::DirEntry| {
        fs::read_link(fd.path()).is_ok_and(|file| file.extension() == Some("part".as_ref()))
    };
    let has_part =
        |pid: &u32| fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().any(is_part);
    git_throttle::host::process::family(fetch.pid()).unwrap().iter().any(has_part)
}

/// Starts a clone, and waits until it follows.
pub fn follower(sandbox: &Sandbox, name: &str) -> Process {
    let clone = sandbox.clone_to(name).start();
    until("it follows", || follows(&clone));
    clone
}

pub fn is_whole(sandbox: &Sandbox, clone: &str) {
    sandbox.sh(&format!("git -C {clone} fsck --strict; cmp {clone}/big work/big")).ok();
}

#[test]
fn a_herd_builds_one_pack_and_a_small_fetch_does_not_wait_for_it() {
    let sandbox = cached("");
    sandbox.sh("git init -q behind; git -C behind fetch -q ../work main:old; cd work; git commit -q --allow-empty -m new; git push -q ../repo.git main; rm ../built").ok();
    let mut herd = vec![sandbox.gated_clone("first")];
    sandbox.await_gate("first");
    herd.extend((1..48).map(|number| follower(&sandbox, &format!("c{number}"))));
    assert_eq!((sandbox.count("hosting", "running"), sandbox.count("hosting", "queued")), (1, 0));
    sandbox.shimmed("git -C behind fetch -q file://$HOME/repo.git main").ok();
    sandbox.open_gate("first");
    herd.iter_mut().for_each(|clone| _ = clone.wait().ok());
    sandbox.clone_to("late").ok();
    ["first", "c47", "late"].iter().for_each(|clone| is_whole(&sandbox, clone));
    let report = sandbox.json("cache");
    assert_eq!((sandbox.packs_built(), &report["hits"], &report["entries"]), (2, &48.into(), &1.into()));
    assert!(report["bytes_saved"].as_u64() > Some(48 * 3_000_000));
}

#[test]
fn the_builder_returns_its_ticket_however_slowly_clients_read_and_readers_are_bounded() {
    let sandbox = cached("");
    sandbox.configure(&(fixed(2) + &config("max_readers = 1")));
    let mut readers = [0; 2].map(|_| sandbox.shim("git-upload-pack").arg("repo.git").start_piped());
    readers[0].send(sandbox.clone_request());
    until("the pack is stored", || files(&sandbox, "pack").len() == 1);
    sandbox.await_count("hosting", "running", 0);
    sandbox.await_count("cache", "running", 1);
    readers[1].send(sandbox.clone_request());
    sandbox.await_count("cache", "queued", 1);
    // Eviction disturbs neither.
    has(&sandbox.throttle(&["cache", "clear"]).ok(), "removed 1 entries ");
    for reader in &mut readers {
        assert!(
            std::io::copy(reader.child.stdout.as_mut().unwrap(), &mut std::io::sink()).unwrap() > 3_000_000
        );
        reader.wait().ok();
    }
    assert_eq!(sandbox.packs_built(), 1);
}

#[test]
fn the_pack_outlives_its_first_client_but_one_that_has_cost_nothing_not_all_of_them() {
    let sandbox = cached("");
    let first = sandbox.gated_clone("first");
    sandbox.await_gate("first");
    let mut second = follower(&sandbox, "second");
    drop(first);
    sandbox.open_gate("first");
    second.wait().ok();
    assert_eq!(sandbox.packs_built(), 1);

    sandbox.throttle(&["cache", "clear"]).ok();
    sandbox.script("gate", ": > $HOME/only.in; while sleep 9; do :; done");
    let only = sandbox.clone_to("only").start();
    sandbox.await_gate("only");
    let work = descendant(only.pid(), "/gate git pack-objects");
    drop(only);
    until("the work stops", || !alive(work) && sandbox.count("hosting", "running") == 0);
    assert!(files(&sandbox, "part").is_empty() && files(&sandbox, "pack").is_empty());
}

#[test]
fn a_heavy_pack_is_ended_when_it_is_cancelled() {
    let sandbox = cached("");
    let clone = sandbox.gated_clone("h");
    sandbox.await_gate("h");
    let work = descendant(clone.pid(), "/gate git pack-objects");
    until("it is heavy", || cpu_time(work) > Some(Duration::from_millis(150)));
    sandbox.throttle(&["cancel", "--repo", "repo"]).ok();
    until("the work stops", || !alive(work));
}

#[test]
fn progress_and_protocol_share_a_pack_and_different_requests_do_not() {
    let sandbox = cached("");
    let clone = |options: &str| {
        sandbox.shimmed(&format!("rm -rf x; {options} file://$HOME/repo.git x; git -C x fsck")).ok();
        sandbox.packs_built()
    };
    assert_eq!(
        ["git clone -q", "git clone --progress", "git -c protocol.version=0 clone"].map(clone),
        [1; 3]
    );
    assert_eq!(["git clone --depth 1", "git clone --depth 2", "git clone --depth 1"].map(clone), [2, 3, 3]);
    sandbox.sh("git -C repo.git update-ref refs/namespaces/n/refs/heads/main main").ok();
    assert_eq!(clone("GIT_NAMESPACE=n git clone -b main"), 4);
}

#[test]
fn a_fetch_sees_a_push_and_tags_that_the_request_does_not_name() {
    let sandbox = cached("");
    let tags = |change: &str| {
        let fetch =
            "rm -rf x; git init -q x; git -C x fetch -q file://$HOME/repo.git main:refs/remotes/o/main
            git -C x cat-file --batch-all-objects --batch-check='%(objecttype)' | grep -c tag || true";
        sandbox.shimmed(&format!("{change}\n{fetch}")).ok()
    };
    assert_eq!(tags(""), "0\n");
    assert_eq!(tags("git --git-dir repo.git tag -am secret v1 main~1"), "1\n");
    assert_eq!(tags("git --git-dir repo.git tag -d v1 >/dev/null"), "0\n");
    tags("git -C work commit -q --allow-empty -m pushed; git -C work push -q file://$HOME/repo.git main");
    assert_eq!(sandbox.sh("git -C x log -1 --format=%s o/main").ok(), "pushed\n");
}

#[test]
fn a_repository_made_anew_shares_nothing_and_access_checks_still_run() {
    let sandbox = cached("");
    sandbox.clone_to("one").ok();
    sandbox.sh("rm -rf repo.git; git clone -q --bare work repo.git").ok();
    sandbox.clone_to("two").ok();
    assert_eq!(sandbox.packs_built(), 2);

    let request = sandbox.clone_request();
    has(&sandbox.shim("git-upload-pack").arg("repo.git").fed(&request).ok(), "PACK");
    sandbox.sh("git -C repo.git update-ref refs/heads/main main~1").ok();
    let denied = sandbox.shim("git-upload-pack").arg("repo.git").fed(&request);
    has(&denied.out, "not our ref");
    lacks(&denied.out, "PACK");
}

#[test]
fn entries_are_private_unless_shared_on_purpose() {
    let sandbox = cached("");
    sandbox.shimmed("umask 0; git clone -q file://$HOME/repo.git one").ok();
    let entry = &files(&sandbox, "pack")[0];
    assert_eq!(
        [entry, entry.parent().unwrap()].map(|path| path.metadata().unwrap().mode() & 0o777),
        [0o600, 0o700]
    );
    sandbox.configure(&config("shared = true"));
    sandbox.shimmed("umask 077; git clone -q file://$HOME/repo.git two").ok();
    assert_eq!(sandbox.sh("stat -c %a cache/*.pack").ok(), "660\n");
}

#[test]
fn max_age_min_occurrences_and_max_size_hold() {
    let sandbox = cached("min_occurrences = 1\nmax_size = '4MB'");
    let clone = |options: &str| {
        sandbox.shimmed(&format!("rm -rf x; git clone -q {options} file://$HOME/repo.git x")).ok();
        settle(&sandbox);
        (sandbox.packs_built(), files(&sandbox, "pack").len())
    };
    assert_eq!(["", "", ""].map(clone), [(1, 0), (2, 1), (2, 1)]);
    assert_eq!(["--depth 1", "--depth 1", "--depth 1"].map(clone), [(3, 1), (4, 1), (4, 1)]);
    sandbox.sh("touch -d '6 minutes ago' cache/*/*").ok();
    assert_eq!(clone("--depth 1"), (5, 1));
    sandbox.configure(&config("max_age = '1ms'"));
    assert_eq!(sandbox.json("cache")["entries"], 0);
}

#[test]
fn one_repositorys_entries_can_be_cleared() {
    let sandbox = cached("");
    sandbox.shimmed("git clone -q file://$HOME/repo.git a; git clone -q file://$HOME/work b").ok();
    has(&sandbox.throttle(&["cache", "clear", "repo"]).ok(), "removed 1 entries ");
    sandbox.shimmed("git clone -q file://$HOME/work c").ok();
    has(&sandbox.throttle(&["cache"]).ok(), "entries  1\nhits     1 ");
}

#[test]
fn a_refused_builder_gets_its_clients_a_readable_refusal() {
    let sandbox = Sandbox::new(&format!("hosting.timeout = '200ms'\n{}{}", fixed(2), config(""))).with_repo();
    let _holders = [sandbox.hold("hosting"), sandbox.hold("hosting")];
    let mut clones = ["a", "b", "c"].map(|name| sandbox.clone_to(name).start());
    clones.iter_mut().for_each(|clone| clone.wait().was_refused());
}

#[test]
fn one_clients_cap_holds_up_no_other_who_wants_the_same_pack() {
    let capped = format!("hosting.per_client.max = 1\n{}", config(""));
    let sandbox = Sandbox::new(&capped).with_big_repo();
    let mut holder = sandbox.job("hosting").env("REMOTE_USER", "alice").start();
    holder.await_in();
    let mut alice = sandbox.enqueue(sandbox.clone_to("alice").env("REMOTE_USER", "alice"));
    sandbox.clone_to("bob").env("REMOTE_USER", "bob").ok();
    holder.finish();
    alice.wait().ok();
    ["alice", "bob"].iter().for_each(|clone| is_whole(&sandbox, clone));
}

#[test]
fn a_filter_that_names_a_ref_follows_that_ref() {
    let sandbox = cached("");
    sandbox.sh("git -C repo.git config uploadpack.allowFilter true; git -C repo.git branch stable main").ok();
    for file in ["file1", "file2"] {
        let script = format!(
            "cd work; echo {file} > spec; git add spec; git commit -qm spec; git push -q ../repo.git main; cd ..
            git clone -qn --single-branch -b stable --filter=sparse:oid=main:spec file://$HOME/repo.git {file}
            git -C {file} cat-file --batch-all-objects --batch-check; git -C work rev-parse main:{file}"
        );
        let listing = sandbox.shimmed(&script).ok();
        has(&listing, &format!("{} blob", listing.lines().last().unwrap()));
    }
}

#[test]
fn clients_who_are_all_at_their_caps_still_share_one_pack() {
    let sandbox = cached("");
    sandbox.configure(&format!("hosting.per_client.max = 1\n{}", config("")));
    let names = ["a", "b", "c", "d", "e"];
    let mut holders = names.map(|name| sandbox.job("hosting").env("REMOTE_USER", name).start());
    holders.iter().for_each(Process::await_in);
    let mut clones = names.map(|name| {
        let script = format!("exec git clone --progress file://$HOME/repo.git {name}");
        sandbox.shimmed(&script).env("REMOTE_USER", name).start()
    });
    sandbox.await_count("hosting", "queued", 5);
    holders[3].finish();
    clones.iter_mut().for_each(|clone| _ = clone.wait().ok());
    assert_eq!(sandbox.packs_built(), 1);
}

#[test]
fn a_client_keeps_its_own_place_though_another_has_asked_for_the_same_pack() {
    let sandbox = cached("");
    sandbox.configure(&(fixed(1) + &config("")));
    let mut holder = sandbox.hold("hosting");
    let backlog = [0; 3].map(|_| sandbox.enqueue(sandbox.job("hosting").env("REMOTE_USER", "flood")));
    let mut flood = sandbox.enqueue(sandbox.clone_to("flood").env("REMOTE_USER", "flood"));
    let mut alice = sandbox.enqueue(sandbox.clone_to("alice").env("REMOTE_USER", "alice"));
    holder.finish();
    let [mut first, _second, _third] = backlog;
    first.finish();
    alice.wait().ok();
    flood.wait().ok();
    assert_eq!(sandbox.packs_built(), 1);
}

#[test]
fn the_tags_are_listed_for_a_key_only_where_they_are_no_plain_files() {
    let sandbox = cached("");
    let fetch = |change: &str| {
        let script = format!(
            "{change}; rm -rf x; GIT_TRACE=$HOME/trace git clone -q --single-branch file://$HOME/repo.git x"
        );
        sandbox.shimmed(&script).ok();
        sandbox.packs_built()
    };
    let changes = [
        ":",
        ":",
        "git --git-dir repo.git tag -am a deep/er/v1",
        "git --git-dir repo.git tag -fam b deep/er/v1",
        ":",
    ];
    assert_eq!(changes.map(fetch), [1, 1, 2, 3, 3]);
    let is_reftable = sandbox.path("repo.git/reftable").exists();
    let changes = ["git --git-dir repo.git pack-refs --all", "git --git-dir repo.git tag -d deep/er/v1"];
    // A list of the tags shows that they are again as they were for the first pack.
    assert_eq!(changes.map(fetch), if is_reftable { [3, 3] } else { [4, 5] });
    assert_eq!(read(sandbox.path("trace")).contains("for-each-ref"), is_reftable);
}

#[test]
fn max_size_counts_blocks_and_a_miss_does_not_list_the_folder() {
    needs!("strace");
    let sandbox = Sandbox::new(&config("max_size = '1MiB'")).with_repo();
    sandbox.clone_to("first").ok();
    settle(&sandbox);
    sandbox.configure(&config("max_size = '1MiB'\nseed_max_age = 'off'"));
    let folder = files(&sandbox, "pack")[0].with_file_name("");
    (0..1000).for_each(|number| write(folder.join(format!("{:016}-{number:040}.pack", 0)), "x"));
    sandbox
        .shimmed("strace -fyo trace -e trace=getdents64 git clone -q --depth 1 file://$HOME/repo.git second")
        .ok();
    lacks(&read(sandbox.path("trace")), &format!("{}>", folder.components().as_path().display()));
    sandbox.json("cache");
    assert!(sandbox.sh("du -sB1 cache/* | cut -f1").ok().trim().parse::<u64>().unwrap() <= 1 << 20);
    assert!(files(&sandbox, "pack").len() > 100);
}

#[test]
fn a_pack_that_is_larger_than_max_size_is_not_tried_again() {
    let sandbox = cached("max_size = '2MB'");
    ["a", "b"].iter().for_each(|name| _ = sandbox.clone_to(name).ok());
    sandbox.await_count("hosting", "running", 0);
    assert_eq!((files(&sandbox, "pack").len(), &sandbox.json("cache")["bypasses"]), (0, &1.into()));
}

#[test]
fn max_size_also_bounds_the_packs_in_the_making() {
    let sandbox = cached("max_size = '4MB'");
    // Each stops just before its end, until the gate opens.
    let hook = r#""$@" > $HOME/$GATE.whole; head -c 2900000 $HOME/$GATE.whole; : > $HOME/$GATE.in
        until [ -e $HOME/go ] || [ ! -d $HOME ]; do sleep 0.02; done; tail -c +2900001 $HOME/$GATE.whole"#;
    sandbox.script("gate", hook);
    let mut clones = [1, 2].map(|depth| {
        let script = format!("git clone -q --depth {depth} file://$HOME/repo.git c{depth}");
        sandbox.shimmed(&script).env("GATE", depth.to_string()).start()
    });
    ["1", "2"].iter().for_each(|gate| sandbox.await_gate(gate));
    assert!(sandbox.sh("du -sB1 cache | cut -f1").ok().trim().parse::<u64>().unwrap() <= 4_000_000);
    write(sandbox.path("go"), "");
    clones.iter_mut().for_each(|clone| _ = clone.wait().ok());
}

#[test]
fn a_builder_needs_no_descriptor_for_each_follower() {
    let sandbox = cached("");
    let mut first = sandbox.shimmed("ulimit -n 64; exec git-upload-pack repo.git").env("GATE", "g").start();
    first.send(sandbox.clone_request());
    sandbox.await_gate("g");
    let descriptors = || {
        let builder = sandbox.pool("hosting")["holders"][0]["pid"].take();
        fs::read_dir(format!("/proc/{builder}/fd")).unwrap().count()
    };
    let (before, request) = (descriptors(), sandbox.clone_request());
    let mut herd = [0; 80].map(|_| sandbox.shim("git-upload-pack").arg("repo.git").start());
    herd.iter_mut().for_each(|fetch| fetch.send(&request));
    until("all follow", || herd.iter().all(follows));
    assert_eq!(descriptors(), before);
    sandbox.open_gate("g");
    herd.iter_mut().chain([&mut first]).for_each(|fetch| _ = fetch.wait().ok());
    assert_eq!(sandbox.packs_built(), 1);
}
