//! `max_size` bounds what the cache takes on disk, also while slow clients keep its files open.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use git_throttle::host::process::family;
use nix::sys::signal::Signal;

use crate::cache::{cached, config, files, settle};
use crate::support::*;

/// A clone of `repo` whose client stops reading in mid-pack.
fn stuck_clone(sandbox: &Sandbox, repo: &str) -> Process {
    let mut clone = sandbox.shim("git-upload-pack").arg(repo).start_piped();
    clone.send(sandbox.clone_request());
    clone.child.stdout.as_mut().unwrap().read_exact(&mut [0; 100_000]).unwrap();
    clone
}

fn finish(mut clone: Process) {
    assert!(io::copy(clone.child.stdout.as_mut().unwrap(), &mut io::sink()).unwrap() > 2_900_000);
    clone.wait().ok();
}

/// The bytes of the cache's packs and seeds, with the removed ones that the `clones` have open.
fn on_disk(sandbox: &Sandbox, clones: &[Process]) -> u64 {
    let processes = clones.iter().flat_map(|clone| family(clone.pid()).unwrap());
    let descriptors = processes.flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten());
    let removed: BTreeMap<u64, u64> = descriptors
        .filter_map(|descriptor| {
            let path = descriptor.ok()?.path();
            let status = path.metadata().ok()?;
            let is_cached = fs::read_link(path).ok()?.starts_with(sandbox.path("cache"));
            (is_cached && status.nlink() == 0).then(|| (status.ino(), status.len()))
        })
        .collect();
    let listed = sandbox.sh("du -csB1 cache/*/*.* | tail -1 | cut -f1").ok().trim().parse::<u64>().unwrap();
    listed + removed.values().sum::<u64>()
}

#[test]
fn packs_that_are_being_sent_stay_within_max_size() {
    // They make way for others, expire, or find no room.
    for (most, more) in [(4_000_000, ""), (4_000_000, "max_age = '1ms'"), (2_000_000, "")] {
        let settings = format!("max_size = {most}\nseed_max_age = 'off'\n{more}");
        let sandbox = Sandbox::new(&config(&settings)).with_big_repo();
        sandbox.sh("for n in 1 2 3; do cp -r repo.git $n.git; done").ok();
        let clones = ["1.git", "2.git", "3.git"].map(|repo| stuck_clone(&sandbox, repo));
        let bytes = on_disk(&sandbox, &clones);
        assert!((most / 2..=most).contains(&bytes), "{bytes} bytes with {settings}");
        clones.into_iter().for_each(finish);
        until("the last reader has removed what was retired", || files(&sandbox, "part").is_empty());
    }
}

#[test]
fn a_seed_that_expires_while_it_is_sent_is_counted_until_its_reader_has_finished() {
    let sandbox = Sandbox::new(&config("")).with_big_repo();
    sandbox
        .sh("cd work; seq 1500000 > text; git add .; git commit -qm text; git push -q ../repo.git main")
        .ok();
    let clone = stuck_clone(&sandbox, "repo.git");
    until("a seed is made", || files(&sandbox, "seed").len() == 1);
    settle(&sandbox);
    sandbox.configure(&config("max_age = '1ms'\nseed_max_age = '1ms'"));
    let report = sandbox.json("cache");
    assert_eq!((&report["entries"], &report["seeds"]), (&0.into(), &0.into()));
    assert!(counted(&sandbox) > 3_000_000);
    finish(clone);
    assert!(on_disk(&sandbox, &[]) < 100_000);
}

/// What the cache believes that it takes on disk.
fn counted(sandbox: &Sandbox) -> u64 {
    sandbox.sh("od -An -tu8 cache/*/size").ok().trim().parse().unwrap()
}

#[test]
fn a_pack_that_is_renamed_during_a_sweep_is_still_counted() {
    needs!("strace");
    // It is finished, or it fails and is retired.
    for end in ["tail -c +2900001 $HOME/whole", "exit 1"] {
        let sandbox = cached("");
        let hook = format!(
            r#""$@" > $HOME/whole; head -c 2900000 $HOME/whole
            until [ -e $HOME/go ] || [ ! -d $HOME ]; do sleep 0.02; done; {end}"#
        );
        sandbox.script("gate", &hook);
        let _clone = stuck_clone(&sandbox, "repo.git");
        let is_written = |part: &PathBuf| part.metadata().unwrap().len() > 2_900_000;
        until("most of the pack is written", || files(&sandbox, "part").iter().any(is_written));
        let part = files(&sandbox, "part").remove(0);

        let stop = format!("-P {} -e inject=getdents64:signal=STOP:when=2", part.parent().unwrap().display());
        let mut sweep = sandbox.sh(&format!("exec strace -o trace {stop} $THROTTLE cache")).start();
        until("the sweep has read the names", || {
            read_so_far(sandbox.path("trace")).contains("stopped by SIGSTOP")
        });
        write(sandbox.path("go"), "");
        until("the part is renamed", || !part.exists());
        sweep.signal_group(Signal::SIGCONT);
        sweep.wait().ok();
        assert!(counted(&sandbox) > 2_900_000, "{} bytes after `{end}`", counted(&sandbox));
    }
}

#[test]
fn a_frame_that_is_counted_before_a_sweep_and_written_after_it_stays_counted() {
    needs!("strace");
    let sandbox = cached("");
    sandbox.script("gate", r#""$@" > $HOME/whole; until [ -e $HOME/go ] || [ ! -d $HOME ]; do sleep 0.02; done; cat $HOME/whole"#);
    let mut clone = sandbox.clone_to("clone").start();
    until("the pack is built", || sandbox.path("whole").exists());
    let (part, builder) = (files(&sandbox, "part").remove(0), &sandbox.pool("hosting")["holders"][0]["pid"]);
    // The write is put off by the signal, and made again afterwards.
    let stop = format!("-P {} -e inject=write:error=EINTR:signal=STOP:when=3", part.display());
    let strace = sandbox.sh(&format!("exec strace -o trace {stop} -p {builder} 2> attached")).start();
    until("strace has attached", || read_so_far(sandbox.path("attached")).contains("attached"));
    write(sandbox.path("go"), "");
    until("the builder is about to write", || {
        read_so_far(sandbox.path("trace")).contains("stopped by SIGSTOP")
    });
    sandbox.json("cache");
    sandbox.sh(&format!("kill -CONT {builder} || true")).ok();
    clone.wait().ok();
    drop(strace);
    let taken: u64 = sandbox.sh("du -sB1 cache/* | cut -f1").ok().trim().parse().unwrap();
    assert!(counted(&sandbox) >= taken, "{} of {taken} bytes are counted", counted(&sandbox));
}
