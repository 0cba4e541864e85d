//! What the cache saves for the jobs of real CI systems, each on a new commit.

use anyhow::Result;
use git_throttle::load::ci_jobs::{self, ServerCost};
use git_throttle::load::fleet::{CiJob, Site};
use git_throttle::load::{git, sample};
use strum::VariantArray;

use crate::Bench;
use crate::cache::cold;
use crate::report::{self, target};
use crate::run::{Contender, Server};

const MATRIX: usize = 20;
const HISTORY: u32 = 4000;
/// The cache counts as cold for this many commits.
const COLD: usize = 2;
/// Plain git costs much the same for each commit, and takes most of the time.
const PLAIN_EVERY: usize = 4;

/// For one commit. Plain git is left out for most.
#[derive(Clone, Copy)]
struct Run {
    plain: Option<ServerCost>,
    cached: ServerCost,
}

/// The mean CPU seconds with plain git and with the cache.
fn cpu(runs: &[Run]) -> [f64; 2] {
    let mean = |all: Vec<f64>| all.iter().sum::<f64>() / all.len() as f64;
    let plain = runs.iter().filter_map(|run| Some(run.plain?.cpu_seconds));
    [mean(plain.collect()), mean(runs.iter().map(|run| run.cached.cpu_seconds).collect())]
}

fn gain(rows: &[&[Run]]) -> f64 {
    let [plain, cached] = [0, 1].map(|side| rows.iter().map(|runs| cpu(runs)[side]).sum::<f64>());
    plain / cached
}

fn most_bytes(runs: &[Run]) -> f64 {
    runs.iter().filter_map(|run| Some(run.cached.bytes as f64 / run.plain?.bytes as f64)).fold(0.0, f64::max)
}

struct Side<'a> {
    title: &'static str,
    site: Site<'a>,
    cached: Server<'a>,
    /// For each job, in a fresh workspace and in a kept one.
    fresh: Vec<Vec<Run>>,
    kept: Vec<Vec<Run>>,
    /// For each job, the CPU seconds of sending it the very same packs again. No seed can do better.
    repeated: Vec<f64>,
}

pub fn all(bench: &Bench) -> Result<()> {
    let source = match &bench.options.repo {
        Some(own) => std::path::absolute(own)?,
        None => {
            sample::make_project(&bench.rig.git, &bench.rig.path("project.git"), HISTORY)?;
            bench.rig.path("project.git")
        }
    };
    let side = |title: &'static str, name: &str| {
        let site = Site::new(&bench.rig, name, &source, bench.options.commits, false)?;
        let none = vec![Vec::new(); CiJob::VARIANTS.len()];
        anyhow::Ok(Side {
            title,
            site,
            cached: cold(bench)?,
            fresh: none.clone(),
            kept: none,
            repeated: Vec::new(),
        })
    };
    let mut sides = [side("with bitmaps", "tended.git")?, side("with no bitmaps", "untended.git")?];
    git(&bench.rig.git, &sides[0].site.repo, &["repack", "-q", "-a", "-d", "-b"])?;
    let plain = Server::new(bench, &Contender::plain())?;

    for (number, commit) in sides[0].site.commits.clone().iter().enumerate() {
        eprintln!("commit {}", number + 1);
        sides.iter().try_for_each(|side| side.site.move_to(commit))?;
        for (index, &job) in CiJob::VARIANTS.iter().enumerate() {
            for is_kept in [false, true] {
                let jobs = [sides[0].site.record(job, commit, is_kept)?];
                // A kept workspace is a fresh one the first time.
                for side in sides.iter_mut().filter(|_| !is_kept || number > 0) {
                    let serve = |server: &Server| {
                        ci_jobs::serve(&server.access(), &side.site.repo, &jobs, &false.into())
                    };
                    let has_plain = is_kept || number == 0 || number % PLAIN_EVERY == COLD;
                    let run = Run {
                        plain: has_plain.then(|| serve(&plain)).transpose()?,
                        cached: serve(&side.cached)?,
                    };
                    if is_kept { &mut side.kept[index] } else { &mut side.fresh[index] }.push(run);
                }
            }
        }
    }
    let last = sides[0].site.commits[sides[0].site.commits.len() - 1].clone();
    for &job in CiJob::VARIANTS {
        let jobs = [sides[0].site.record(job, &last, false)?];
        for side in &mut sides {
            let serve = |_| {
                Ok(ci_jobs::serve(&side.cached.access(), &side.site.repo, &jobs, &false.into())?.cpu_seconds)
            };
            side.repeated.push(report::median((0..5).map(serve).collect::<Result<Vec<f64>>>()?));
        }
    }
    sides.iter().for_each(print);
    print_matrix(bench, &sides[0].site, &plain)?;
    Ok(())
}

/// From an empty cache: one job for a commit and at once the rest for the next, and then each job for a commit of its own.
fn print_matrix(bench: &Bench, site: &Site, plain: &Server) -> Result<()> {
    let commits = ci_jobs::last_commits(&bench.rig.git, &site.repo, MATRIX)?;
    let cpu = |server: &Server, commits: &[String]| {
        let jobs: Vec<_> = commits.iter().map(ci_jobs::at_depth_1).collect();
        anyhow::Ok(ci_jobs::serve(&server.access(), &site.repo, &jobs, &false.into())?.cpu_seconds)
    };
    let one_pack = cpu(plain, &commits[MATRIX - 1..])?;
    let of_two_commits =
        [&commits[MATRIX - 2..MATRIX - 1], &vec![commits[MATRIX - 1].clone(); MATRIX]].concat();
    println!();
    target("a cold matrix, in plain git's packs", cpu(&cold(bench)?, &of_two_commits)? / one_pack, 0.0..=2.0);
    println!("- the same with a commit for each job: {:.1}", cpu(&cold(bench)?, &commits)? / one_pack);
    Ok(())
}

fn print(side: &Side) {
    let columns = [
        "Job",
        "Plain git, CPU ms",
        "Cache, warm",
        "a hit",
        "Times less: warm",
        "cold",
        "Most bytes, to plain git's",
        "Kept workspace: plain git, ms",
        "cache",
    ];
    report::table(&format!("A fleet on a repository {}", side.title), &columns);
    let (cold, warm): (Vec<&[Run]>, Vec<&[Run]>) = side.fresh.iter().map(|runs| runs.split_at(COLD)).unzip();
    for (index, job) in CiJob::VARIANTS.iter().enumerate() {
        let [plain, cached] = cpu(warm[index]).map(|seconds| format!("{:.0}", seconds * 1e3));
        let [kept_plain, kept] = cpu(&side.kept[index]).map(|seconds| format!("{:.1}", seconds * 1e3));
        let [warm, cold] = [&warm, &cold].map(|runs| format!("{:.1}", gain(&runs[index..=index])));
        let bytes = format!("{:.3}", most_bytes(&side.fresh[index]).max(most_bytes(&side.kept[index])));
        let hit = format!("{:.0}", side.repeated[index] * 1e3);
        report::row([<&str>::from(job).into(), plain, cached, hit, warm, cold, bytes, kept_plain, kept]);
    }
    println!();
    target("the mixed fleet, warm", gain(&warm), 10.0..=f64::INFINITY);
    target("the mixed fleet, on its first two commits", gain(&cold), 1.0..=f64::INFINITY);
    println!(
        "- the mixed fleet, over all commits: {:.1}",
        gain(&side.fresh.iter().map(Vec::as_slice).collect::<Vec<_>>())
    );
    let all = side.fresh.iter().chain(&side.kept);
    target("bytes, to plain git's", all.map(|runs| most_bytes(runs)).fold(0.0, f64::max), 0.0..=1.1);
    let worst_kept = side.kept.iter().map(|runs| 1.0 / gain(&[runs])).fold(0.0, f64::max);
    target("the worst kept workspace, to plain git's CPU", worst_kept, 0.0..=1.5);
}
