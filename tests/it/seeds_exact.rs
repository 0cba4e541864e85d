//! A pack from a seed has exactly the objects that plain git sends, each once, for any client.

use crate::seeds::{built, commit, compare, fetch, job, push, site, usual};
use crate::support::*;

const CHANGES: [&str; 19] = [
    "echo $N >> d$((N % 4))/f$((N % 4 + 8)); git commit -qam edit; git push -qf ../repo.git main",
    "echo secret $N > secret; git add secret; git commit -qm secret; git push -qf ../repo.git main",
    "git checkout -q HEAD~9 -- d0; git commit -q --allow-empty -m revert; git push -qf ../repo.git main",
    "git reset -q --hard HEAD~1; git push -qf ../repo.git main",
    "git reset -q --hard HEAD~1; git push -qf ../repo.git main; git -C ../repo.git gc -q --prune=now",
    "git checkout -qB side main~2; echo $N > side$N; git add .; git commit -qm side; git push -qf ../repo.git side; git checkout -q main",
    "git push -q ../repo.git :side || true",
    "git checkout -qB topic main~3; echo $N > topic$N; git add .; git commit -qm topic; git checkout -q main; git merge -q --no-edit topic; git push -qf ../repo.git main",
    "git -C ../repo.git repack -qadb; git -C ../repo.git multi-pack-index write",
    "git -C ../repo.git tag -fam $N v$((N % 2)) main~$((N % 3))",
    "cd ../repo.git; git tag -fam inner inner main~1; git -c advice.nestedTag=false tag -fam outer outer inner; git tag -d inner",
    "git -C ../repo.git tag -fam file file main:d1/f9; git -C ../repo.git tag -fam tree tree main~1:d2",
    "git -C ../repo.git tag -fam in inside main:d2/f10; git -C ../repo.git tag -fam tree tree main:d2; git -C ../repo.git repack -qadb",
    "mkdir -p d3; git mv d3 moved$N; for file in moved$N/*; do echo $N >> $file; done; mkdir d3; cp moved$N/f11 d3; git add .; git commit -qm moved; git push -qf ../repo.git main",
    "git -C ../repo.git repack -qadfb",
    "git -C ../repo.git tag -d v0 v1 file tree inside || true",
    "git -C ../repo.git update-ref refs/hidden/h main; git -C ../repo.git config transfer.hideRefs refs/hidden; git reset -q --hard HEAD~1; git push -qf ../repo.git main",
    "git -C ../repo.git replace -f main main~2",
    "cd ..; mv repo.git parent$N.git; git clone -q --mirror --shared parent$N.git repo.git",
];

pub fn gits_and_the_newest() -> Vec<std::path::PathBuf> {
    gits().into_iter().chain(available(&[NEWEST_GIT]).then(|| NEWEST_GIT.into())).collect()
}

#[test]
fn over_random_histories_a_fetch_holds_exactly_what_plain_git_sends() {
    let namespace =
        "git -C repo.git update-ref refs/namespaces/n/refs/heads/main main~1; export GIT_NAMESPACE=n";
    let all =
        |options: &str| format!("git fetch -q --tags {options} origin '+refs/heads/*:refs/remotes/origin/*'");
    let checkout = "; git reset -q --hard got";
    let jobs = [
        ("", fetch("--depth 1", "main")),
        ("", fetch("--depth 7", "main")),
        ("", fetch("--depth 1 --tags", "main")),
        ("", fetch("--depth 3 --filter=tree:2", "main")),
        ("", fetch("--depth 1 --no-tags --filter=tree:0", "main") + checkout),
        ("", fetch("", "main")),
        ("", fetch("--filter=blob:limit=3950", "main")),
        ("", all("")),
        ("", all("--filter=blob:none")),
        ("", all("--filter=tree:0")),
        (namespace, fetch("", "main")),
        (namespace, fetch("--depth 1", "main")),
    ];
    let first_seed = std::env::var("TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    for (seed, (git, hash)) in
        (first_seed..).zip(gits_and_the_newest().into_iter().zip(["sha1", "sha256"].into_iter().cycle()))
    {
        let (sandbox, mut random) = (site(git, hash, ""), fastrand::Rng::with_seed(seed));
        if *sandbox.real_git == *NEWEST_GIT {
            sandbox.sh("git config --global init.defaultRefFormat reftable; rm -r repo.git; git clone -q --bare work repo.git; [ -d repo.git/reftable ]").ok();
        }
        let mut order = CHANGES;
        random.shuffle(&mut order);
        // A few jobs keep coming back, so that they find their seeds.
        let jobs = random.choose_multiple(jobs.iter(), 5);
        for (number, change) in order.into_iter().enumerate() {
            let unpack = format!("git config --global receive.unpackLimit {}", [1, 100, 100][number % 3]);
            sandbox.sh(&format!("{unpack}; N={number}; cd work; {change}")).ok();
            for (prefix, commands) in random.choose_multiple(jobs.iter(), 3) {
                compare(&sandbox, prefix, commands);
            }
        }
        assert!(
            sandbox.json("cache")["seeded"].as_u64() >= Some(5),
            "seed {seed}: {}",
            sandbox.json("cache")
        );
        assert_eq!(sandbox.logged("fault"), Vec::<serde_json::Value>::new(), "seed {seed}");
    }
}

#[test]
fn a_file_that_a_revert_brings_back_is_sent_once_and_tags_of_old_commits_are_sent() {
    for git in gits_and_the_newest() {
        let sandbox = site(git, "sha1", "");
        sandbox
            .sh("cd work; echo > tiny; git add tiny; git commit -qm tiny; git push -q ../repo.git main")
            .ok();
        // A filter does not take out a file that is asked for by a tag.
        for change in [":", "git -C repo.git tag -am file file main:tiny"] {
            compare(
                &sandbox,
                &format!("[ -z \"$SERVER\" ] || {change}"),
                &fetch("--tags --filter=blob:none", "main"),
            );
        }
        for change in [":", CHANGES[2], CHANGES[9], CHANGES[10]] {
            sandbox.sh(&format!("N=2; cd work; {change}")).ok();
            compare(&sandbox, "", &fetch("", "main"));
        }
        assert_eq!([built(&sandbox, "seed"), built(&sandbox, "scratch")], [2, 2]);
    }
}

#[test]
fn jgit_libgit2_and_dulwich_take_a_joined_pack() {
    needs!("jgit", "dulwich", "socat", "/usr/bin/python3");
    let sandbox = usual("");
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let greeting =
        "length=$(dd bs=1 count=4 status=none); dd bs=1 count=$((0x$length - 4)) of=/dev/null status=none";
    sandbox.script("daemon", &format!("{greeting}; exec $HOME/serve $HOME/repo.git"));
    let _daemon = sandbox
        .sh(&format!("exec socat TCP-LISTEN:{port},bind=127.0.0.1,reuseaddr,fork EXEC:$HOME/daemon,nofork"))
        .start();
    let url = format!("git://127.0.0.1:{port}/repo.git");
    until("it serves", || sandbox.sh(&format!("git ls-remote {url}")).finish().code == 0);
    let clients = [
        format!("{JGIT} clone {url} x"),
        format!("/usr/bin/python3 -c 'import pygit2; pygit2.clone_repository(\"{url}\", \"x\")'"),
        format!("dulwich clone --depth 3 {url} x"),
    ];
    let seeded = || sandbox.json("cache")["seeded"].as_u64().unwrap();
    for client in clients {
        sandbox.sh(&format!("rm -rf x; {client}")).ok();
        sandbox.sh("cd work; echo more >> d0/f4; git commit -qam more; git push -q ../repo.git main").ok();
        let before = seeded();
        sandbox.sh(&format!("rm -rf x; {client}; git -C x fsck --strict; cmp x/d0/f4 work/d0/f4")).ok();
        assert_eq!(seeded(), before + 1, "{client}");
    }
    // These two are too old to ask for a shallow clone, so JGit is handed one.
    sandbox.sh(&job("x", &fetch("--depth 2", &commit(&sandbox, 2)))).ok();
    sandbox.sh(&job("x", &fetch("--depth 2", "main"))).ok();
    let index = format!("git init -q y; cd y; cat ../x/.git/objects/pack/*.pack | {JGIT} index-pack");
    sandbox.sh(&format!("{index}; git cat-file -e $(git -C ../work rev-parse main:d0/f4)")).ok();
}

#[test]
fn nothing_of_an_earlier_join_reaches_a_client_that_does_not_want_it() {
    for options in ["--depth 1", "--depth 5", ""] {
        let sandbox = usual("");
        let check = || compare(&sandbox, "", &fetch(options, "main"));
        check();
        push(&sandbox, "echo first >> d0/f4", "main");
        sandbox.sh("git -C repo.git tag -am secret secret main").ok();
        check();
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
fn a_tagged_file_in_a_tagged_tree_passes_a_filter_as_it_does_with_bitmaps() {
    let sandbox = usual("");
    sandbox
        .sh("cd repo.git; git tag -am tree a main:d1; git tag -am file b main:d1/f9; git repack -qadb")
        .ok();
    for _ in 0..2 {
        compare(&sandbox, "", &fetch("--tags --filter=blob:none", "main"));
        push(&sandbox, "echo more >> d0/f4", "main");
    }
}

#[test]
fn a_folder_that_was_moved_and_edited_is_not_sent_twice() {
    let sandbox = usual("");
    push(&sandbox, "mkdir new; git mv d? new; for file in new/*/*; do echo edit >> $file; done", "main");
    sandbox.sh("git -C repo.git repack -qadf").ok();
    compare(&sandbox, "", &fetch("", &commit(&sandbox, 1)));
    compare(&sandbox, "", &fetch("", "main"));
}
