//! Repositories whose pack needs a given CPU time on this machine.

use std::fs;
use std::time::Instant;

use anyhow::{Result, ensure};
use git_throttle::load::{Access, git};

use crate::Bench;
use crate::client::{self, Repo};

/// Text of four letters, which is slow to compress well.
const FILE_BYTES: usize = 16 << 10;
const FILES_TO_CALIBRATE: usize = 32;

fn make(bench: &Bench, name: &str, files: usize) -> Result<Repo> {
    let (work, mut random) = (bench.rig.path(name), fastrand::Rng::with_seed(1));
    let run = |line: &str| git(&bench.rig.git, &work, &line.split(' ').collect::<Vec<_>>());
    fs::create_dir(&work)?;
    for file in 0..files {
        let text: Vec<u8> = (0..FILE_BYTES).map(|_| random.u8(b'a'..=b'd')).collect();
        fs::write(work.join(file.to_string()), text)?;
    }
    for line in [
        "init -q",
        "config core.looseCompression 0",
        "config pack.compression 9",
        "config pack.window 0",
        "add .",
    ] {
        run(line)?;
    }
    run("-c user.name=Sample -c user.email=sample@example.com -c gc.auto=0 commit -q -m Files")?;
    Repo::at(&bench.rig, work.join(".git"))
}

/// The seconds that a clone takes, by a client that costs next to nothing; infinite if it fails.
pub fn time_clone(access: &Access, repo: &Repo) -> Result<f64> {
    let started = Instant::now();
    let mut server = client::serve(access, 0, repo).spawn()?;
    let is_whole = client::fetch(&mut server, &repo.clone_request()) & server.wait()?.success();
    Ok(if is_whole { started.elapsed().as_secs_f64() } else { f64::INFINITY })
}

/// One for each name, with the seconds that it is to need.
pub fn make_all<const N: usize>(bench: &Bench, wanted: [(&str, f64); N]) -> Result<[Repo; N]> {
    let seconds = time_clone(&Access::plain(&bench.rig), &make(bench, "calibration", FILES_TO_CALIBRATE)?)?;
    fs::remove_dir_all(bench.rig.path("calibration"))?;
    ensure!(seconds.is_finite(), "a clone failed");
    let files = |wanted: f64| (wanted / seconds * FILES_TO_CALIBRATE as f64).round() as usize;
    let repos = wanted
        .iter()
        .map(|&(name, seconds)| make(bench, name, files(seconds)))
        .collect::<Result<Vec<_>>>()?;
    Ok(repos.try_into().unwrap_or_else(|_| unreachable!()))
}
