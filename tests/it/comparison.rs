//! The comparison with plain git, on a few small draws. Only counts are checked here, and never a speed.

#[path = "../comparison/mod.rs"]
mod rig;

use std::process::Command;
use std::time::Duration;

use rig::draw::Draw;
use rig::promises::{self, Promise, Verdict};
use rig::{Rig, Setting, account, print};

use crate::support::BINARY;

const WORK: f64 = 2.0;
const COUNTS: [Promise; 6] = [
    Promise::Objects,
    Promise::Bytes,
    Promise::HistoryCpu,
    Promise::HistoryBytes,
    Promise::Failed,
    Promise::PacksStarted,
];
/// Is set in the process that runs one test alone.
const ALONE: &str = "GIT_THROTTLE_TEST_ALONE";

/// The rig measures every child of its process, so the test starts itself again, with no other beside it.
fn keeps_its_counts(seed: u64, has_cache: bool) {
    if std::env::var_os(ALONE).is_some() {
        return compare(seed, has_cache).unwrap();
    }
    let mut alone = Command::new(std::env::current_exe().unwrap());
    alone.args(["--exact", std::thread::current().name().unwrap()]).env(ALONE, "1");
    let output = alone.output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("1 passed"), "{said}");
}

fn compare(seed: u64, has_cache: bool) -> anyhow::Result<()> {
    // An ordinary account may not be able to enter the checkout.
    let installed = tempfile::tempdir()?;
    let binary = installed.path().join("git-throttle");
    std::fs::copy(BINARY, &binary)?;
    std::env::set_current_dir(installed.path())?;
    account::become_ordinary(&[installed.path()])?;

    let patience = Duration::from_secs(300);
    let mut rig = Rig::new(Setting { binary: Some(binary), has_cache, has_sessions: false, patience })?;
    let draw = Draw::new(seed, WORK);
    let comparison = rig.compare(&draw)?;
    let verdicts = promises::judge(&draw, &comparison);
    let broken: Vec<&Verdict> =
        verdicts.iter().filter(|verdict| COUNTS.contains(&verdict.promise) && !verdict.is_kept()).collect();
    let options = if has_cache { "" } else { " --no-cache" };
    assert!(broken.is_empty(), "\n{}", print::report(&draw, &comparison, &broken, options));
    Ok(())
}

// Each name says what its seed draws. A change to `draw.rs` or to the estimates in `job.rs` calls for other seeds.

#[test]
fn a_burst_of_shallow_fetches_with_no_cache_is_served_once_and_recorded() {
    keeps_its_counts(18, false);
}

#[test]
fn a_warm_and_tight_cache_serves_the_same_objects_after_force_pushes() {
    keeps_its_counts(14, true);
}

#[test]
fn slow_and_leaving_clients_of_a_cold_cache_are_served_and_recorded() {
    keeps_its_counts(26, true);
}

#[test]
fn pushes_archives_and_pages_with_little_memory_are_served_and_recorded() {
    keeps_its_counts(35, true);
}
