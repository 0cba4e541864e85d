//! Builders that die, entries that are damaged, and disks that fill.

use std::fs;

use crate::cache::{cached, config, files, follower, follows, is_whole};
use crate::support::*;

fn builder(sandbox: &Sandbox) -> u32 {
    sandbox.pool("hosting")["holders"][0]["pid"].as_u64().unwrap() as u32
}

/// The first pack stops after a megabyte until the gate `half` opens, and then ends by `ending`.
fn halting(sandbox: &Sandbox, ending: &str) {
    let body = format!(
        r#"echo >> $HOME/built
        mkdir $HOME/once 2>/dev/null || exec "$@" ${{LATER:-}}
        "$@" > $HOME/whole
        head -c 1000000 $HOME/whole
        : > $HOME/half.in
        until [ -e $HOME/half.go ] || [ ! -d $HOME ]; do sleep 0.02; done
        {ending}"#
    );
    sandbox.script("gate", &body);
}

#[test]
fn followers_take_over_from_a_builder_that_is_killed_or_stopped() {
    for fault in [Signal::SIGKILL, Signal::SIGSTOP] {
        let sandbox = cached("");
        let mut first = sandbox.gated_clone("first");
        sandbox.await_gate("first");
        let mut clones = [follower(&sandbox, "second"), follower(&sandbox, "third")];
        let victim = builder(&sandbox);
        signal(victim, fault);
        sandbox.open_gate("first");
        clones.iter_mut().for_each(|clone| _ = clone.wait().ok());
        is_whole(&sandbox, "third");
        assert_eq!(sandbox.packs_built(), 2);
        // Its own client fares as it would if git's `pack-objects` had met the same.
        if fault == Signal::SIGSTOP {
            signal(victim, Signal::SIGCONT);
        }
        assert_eq!(first.wait().code == 0, fault == Signal::SIGSTOP);
    }
}

#[test]
fn a_builder_killed_in_mid_pack_fails_its_client_and_stores_nothing() {
    let sandbox = cached("");
    halting(&sandbox, "");
    let mut clone = sandbox.clone_to("x").start();
    descendant(clone.pid(), "index-pack");
    sandbox.await_gate("half");
    signal(builder(&sandbox), Signal::SIGKILL);
    assert_ne!(clone.wait().code, 0);
    assert!(files(&sandbox, "pack").is_empty());
}

#[test]
fn a_failing_pack_objects_fails_its_own_client_only_and_is_not_stored() {
    let sandbox = cached("");
    halting(&sandbox, "echo out of memory >&2; exit 1");
    let mut first = sandbox.clone_to("first").start();
    sandbox.await_gate("half");
    let mut second = follower(&sandbox, "second");
    sandbox.open_gate("half");
    let failed = first.wait();
    assert_ne!(failed.code, 0);
    has(&failed.err, "remote: out of memory");
    second.wait().ok();
    sandbox.clone_to("third").ok();
    ["second", "third"].iter().for_each(|clone| is_whole(&sandbox, clone));
}

#[test]
fn a_damaged_or_half_written_entry_is_never_served() {
    let sandbox = cached("");
    sandbox.clone_to("0").ok();
    let entry = files(&sandbox, "pack").remove(0);
    let whole = fs::read(&entry).unwrap();
    let mut flipped = whole.clone();
    flipped[2_000_000] ^= 1;
    let damages = [
        (&flipped[..], "pack"),
        (&whole[..whole.len() - 8], "pack"),
        (&[0; 64], "pack"),
        (&[], "pack"),
        (&whole[..500_000], "part"),
    ];
    for (number, (bytes, ending)) in damages.into_iter().enumerate() {
        fs::remove_file(&entry).unwrap();
        write(entry.with_extension(ending), bytes);
        for name in [format!("a{number}"), format!("b{number}")] {
            sandbox.clone_to(&name).ok();
            is_whole(&sandbox, &name);
        }
        assert_eq!(sandbox.packs_built(), number + 2);
    }
}

#[test]
fn a_pack_that_does_not_fit_still_reaches_every_follower() {
    for bound in [config("max_size = '1MB'"), config("").replace("min_free = 0", "min_free = '1000TiB'")] {
        let sandbox = Sandbox::new(&bound).with_big_repo().with_gate();
        let first = sandbox.gated_clone("first");
        sandbox.await_gate("first");
        let mut clones = [first, follower(&sandbox, "second")];
        sandbox.open_gate("first");
        clones.iter_mut().for_each(|clone| _ = clone.wait().ok());
        is_whole(&sandbox, "second");
        crate::cache::settle(&sandbox);
        assert_eq!(
            (sandbox.packs_built(), files(&sandbox, "pack").len(), files(&sandbox, "part").len()),
            (2, 0, 0)
        );
    }
}

#[test]
fn a_full_or_read_only_disk_does_not_fail_the_fetch() {
    needs!("root");
    let sandbox = cached("");
    // The first fills up behind the builder's back, after it has checked for room.
    sandbox.script("gate", "head -c 7000000 /dev/zero 2>/dev/null > $HOME/cache/filler; exec \"$@\"");
    for options in ["size=7500k", "size=4k", "ro"] {
        let script = format!(
            "mkdir -p cache; mount -t tmpfs -o {options} disk cache; rm -rf x; shims/git clone -q file://$HOME/repo.git x"
        );
        assert_eq!(sandbox.command("unshare").args(["-m", "sh", "-ec", &script]).finish().err, "");
        is_whole(&sandbox, "x");
    }
    has(sandbox.logged("fault")[0]["message"].as_str().unwrap(), "a pack was not cached");
}

#[test]
fn with_no_room_a_client_that_stops_reading_holds_nobody_up_and_loses_nothing() {
    for stopped in 0..2 {
        let sandbox = cached("max_size = '1MB'");
        let mut readers = [0; 2].map(|_| {
            let mut reader = sandbox.shim("git-upload-pack").arg("repo.git").env("GATE", "g").start_piped();
            reader.send(sandbox.clone_request());
            sandbox.await_gate("g");
            until("it follows", || follows(&reader));
            reader
        });
        sandbox.open_gate("g");
        for index in [1 - stopped, stopped] {
            let pack = readers[index].child.stdout.as_mut().unwrap();
            assert!(std::io::copy(pack, &mut std::io::sink()).unwrap() > 3_000_000);
            readers[index].wait().ok();
        }
        assert_eq!(sandbox.packs_built(), 2);
    }
}

#[test]
fn a_follower_loses_nothing_when_a_rebuilt_pack_comes_out_differently() {
    let sandbox = cached("");
    halting(&sandbox, "");
    let _first = sandbox.clone_to("first").env("LATER", "--no-reuse-object --compression=0").start();
    sandbox.await_gate("half");
    let mut second = sandbox.clone_to("second").env("LATER", "--no-reuse-object --compression=0").start();
    until("it follows", || follows(&second));
    signal(builder(&sandbox), Signal::SIGKILL);
    second.wait().ok();
    is_whole(&sandbox, "second");
}

#[test]
fn a_pack_objects_that_hangs_keeps_only_its_own_client() {
    let sandbox = cached("");
    sandbox.configure(&format!("{}hosting.stall.after = '11s'\n{}", fixed(1), config("")));
    sandbox.script(
        "gate",
        "mkdir $HOME/once 2>/dev/null && { : > $HOME/hung.in; exec sleep 120; }; exec \"$@\"",
    );
    let first = sandbox.clone_to("first").start();
    sandbox.await_gate("hung");
    follower(&sandbox, "second").wait().ok();
    is_whole(&sandbox, "second");
    assert!(alive(first.pid()));
}

#[test]
fn a_request_that_cannot_be_copied_is_still_served() {
    let sandbox = cached("");
    sandbox.sh("cd work; for n in $(seq 40); do git commit -q --allow-empty -m $n; git branch b$n; done; git push -q --all ../repo.git").ok();
    sandbox.script("hook", "ulimit -f 1; exec $THROTTLE pack-objects-hook \"$@\"");
    sandbox
        .sh("git config --global uploadpack.packObjectsHook $HOME/hook; git clone -q file://$HOME/repo.git x")
        .ok();
    is_whole(&sandbox, "x");
}

#[test]
fn a_builder_that_spills_to_a_client_who_has_stopped_is_set_aside() {
    let sandbox = cached("");
    sandbox.configure(&format!("{}hosting.stall.after = '1500ms'\n{}", fixed(1), config("max_size = '1MB'")));
    let mut stopped = sandbox.shim("git-upload-pack").arg("repo.git").start_piped();
    stopped.send(sandbox.clone_request());
    sandbox.await_count("hosting", "stalled", 1);
}

#[test]
fn a_pack_that_a_hook_has_cut_or_garbled_is_not_kept() {
    for hook in ["\"$@\" | head -c 1000000", "\"$@\" | tr a b", "true"] {
        let sandbox = cached("");
        sandbox.script("gate", hook);
        assert_ne!(sandbox.clone_to("x").finish().code, 0);
        sandbox.script("gate", "exec \"$@\"");
        sandbox.clone_to("x").ok();
        is_whole(&sandbox, "x");
    }
}

#[test]
fn a_pack_of_a_damaged_repository_is_not_served_after_the_repair() {
    let repairs = ["cp sound $PACK", "cp sound new; mv new $PACK; git -C repo.git repack -qad"];
    for (repair, store) in
        repairs.into_iter().flat_map(|repair| [(repair, "repo.git"), (repair, "parent.git")])
    {
        let sandbox = cached("");
        if store != "repo.git" {
            sandbox.sh("mv repo.git parent.git; git clone -q --bare --shared parent.git repo.git").ok();
        }
        let run =
            |script: &str| sandbox.sh(&format!("PACK=$(echo {store}/objects/pack/*.pack); {script}")).ok();
        run("chmod u+w $PACK; cp $PACK sound; echo rot | dd of=$PACK bs=1 seek=1500000 conv=notrunc");
        assert_ne!(sandbox.clone_to("x").finish().code, 0);
        until("the damaged pack is stored", || files(&sandbox, "pack").len() == 1);
        run(repair);
        sandbox.clone_to("x").ok();
        is_whole(&sandbox, "x");
    }
}
