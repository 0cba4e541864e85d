//! `max_size` bounds what the cache takes on disk, also while slow clients keep its files open.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;

use git_throttle::host::process::family;

use crate::cache::{config, files};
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
        let sandbox = Sandbox::new(&config(&settings).replace("limit = 2", "limit = 8")).with_big_repo();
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
    sandbox.await_count("hosting", "running", 0);
    assert_eq!(files(&sandbox, "seed").len(), 1);
    sandbox.configure(&config("max_age = '1ms'\nseed_max_age = '1ms'"));
    let report = sandbox.json("cache");
    assert_eq!((&report["entries"], &report["seeds"]), (&0.into(), &0.into()));
    assert!(sandbox.sh("od -An -tu8 cache/*/size").ok().trim().parse::<u64>().unwrap() > 3_000_000);
    finish(clone);
    assert!(on_disk(&sandbox, &[]) < 100_000);
}
