//! `storm --shallow` and `storm --fleet`: what the cache would save on CI's fetches.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;

use anyhow::Result;
use strum::VariantArray;

use crate::load::fleet::{CiJob, Site};
use crate::load::{Access, Rig, ci_jobs};
use crate::text;

fn cache_config(rig: &Rig) -> io::Result<PathBuf> {
    let config = rig.path("cache.toml");
    std::fs::write(&config, "pack_objects_cache.enabled = true\n")?;
    Ok(config)
}

pub fn shallow(rig: &Rig, repo: &Path, clients: u32, stop: &AtomicBool, out: &mut impl Write) -> Result<()> {
    let requests: Vec<_> =
        ci_jobs::last_commits(&rig.git, repo, clients as usize)?.iter().map(ci_jobs::at_depth_1).collect();
    let config = cache_config(rig)?;
    let plain = Access::plain(rig);
    let cached = Access { is_throttled: true, config: Some(&config), pool: "storm", ..plain };
    writeln!(out, "{:<24} server CPU       sent", format!("{} fetches at depth 1", requests.len()))?;
    let mut cpu = Vec::new();
    for (name, access) in [("plain git", plain), ("with the cache", cached)] {
        out.flush()?;
        let spent = ci_jobs::serve(&access, repo, &requests, stop)?;
        writeln!(out, "{name:<24} {:>8.1} s {:>10}", spent.cpu_seconds, text::size(spent.bytes))?;
        cpu.push(spent.cpu_seconds);
    }
    Ok(writeln!(
        out,
        "\nEach is of another commit, and the cache starts empty.\nPlain git needs {:.1} times the CPU.",
        cpu[0] / cpu[1]
    )?)
}

pub fn fleet(rig: &Rig, repo: &Path, commits: u32, stop: &AtomicBool, out: &mut impl Write) -> Result<()> {
    let site = Site::new(rig, "fleet.git", repo, commits as usize, true)?;
    let config = cache_config(rig)?;
    let plain = Access::plain(rig);
    let cached = Access { is_throttled: true, config: Some(&config), pool: "storm", ..plain };
    // For each job, the CPU seconds with plain git and with the cache.
    let mut rows = vec![[0.0; 2]; CiJob::VARIANTS.len()];
    for (number, commit) in (1..).zip(&site.commits) {
        writeln!(io::stderr(), "commit {number} of {}", site.commits.len())?;
        site.move_to(commit)?;
        for (&job, row) in CiJob::VARIANTS.iter().zip(&mut rows) {
            let jobs = [site.record(job, commit, false)?];
            for (access, cpu) in [plain, cached].iter().zip(row) {
                *cpu += ci_jobs::serve(access, &site.repo, &jobs, stop)?.cpu_seconds;
            }
        }
    }
    let total = [0, 1].map(|side| rows.iter().map(|row| row[side]).sum::<f64>());
    writeln!(
        out,
        "\n{:<28} plain git  with the cache  times less",
        format!("server CPU, {} commits", site.commits.len())
    )?;
    let names = CiJob::VARIANTS.iter().map(<&str>::from).chain(["the whole fleet"]);
    for (name, [plain, cached]) in names.zip(rows.into_iter().chain([total])) {
        writeln!(out, "{name:<28} {plain:>7.1} s {cached:>13.1} s {:>11.1}", plain / cached)?;
    }
    Ok(writeln!(
        out,
        "\nEach job is on a new commit, in a fresh workspace. The cache starts empty,\nso its gain grows with more commits."
    )?)
}
