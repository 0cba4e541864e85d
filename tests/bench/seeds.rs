//! What the cache saves when each fetch wants another commit, and what it costs where it cannot help.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use git_throttle::load::ci_jobs::{self, Connections, ServerCost, at_depth_1, last_commits, request};
use git_throttle::load::git;
use git_throttle::load::sample::{self, Style};

use crate::Bench;
use crate::cache::cold;
use crate::report::{self, median, target};
use crate::run::{Contender, Server};

/// New commits are pushed, and then fetched, this many at a time.
const BATCH: usize = 4;
const SMALL_FETCHES: usize = 200;

/// A server's repository that lacks the last commits of its source.
struct Site<'a> {
    bench: &'a Bench,
    source: PathBuf,
    repo: PathBuf,
    commits: Vec<String>,
}

impl<'a> Site<'a> {
    fn new(bench: &'a Bench, style: Style) -> Result<Self> {
        let (source, repo) =
            (bench.rig.path(&format!("source-{style:?}.git")), bench.rig.path(&format!("ci-{style:?}.git")));
        let count = 2 * bench.options.clients;
        let source = match &bench.options.repo {
            Some(own) => {
                git(
                    &bench.rig.git,
                    &bench.rig.path(""),
                    &[
                        "clone",
                        "-q",
                        "--bare",
                        "--single-branch",
                        "--no-tags",
                        "--no-local",
                        &own.to_string_lossy(),
                        &repo.to_string_lossy(),
                    ],
                )?;
                std::path::absolute(own)?
            }
            None => {
                sample::make_pushed(&bench.rig.git, &source, &repo, style, count as u32).map(|()| source)?
            }
        };
        Ok(Self { commits: last_commits(&bench.rig.git, &source, count)?, bench, source, repo })
    }

    fn push(&self, commit: &str) -> Result<()> {
        let (repo, refspec) = (self.repo.to_string_lossy(), format!("+{commit}:refs/heads/ci"));
        git(&self.bench.rig.git, &self.source, &["push", "-q", &repo, &refspec]).map(drop)
    }
}

fn serve(server: &Server, repo: &Path, requests: &[Connections]) -> Result<ServerCost> {
    ci_jobs::serve(&server.access(), repo, requests, &false.into())
}

/// Plain git, and then `cached`.
fn both(bench: &Bench, cached: &Server, repo: &Path, requests: &[Connections]) -> Result<[ServerCost; 2]> {
    let plain = Server::new(bench, &Contender::plain())?;
    Ok([serve(&plain, repo, requests)?, serve(cached, repo, requests)?])
}

/// Prints a row, and returns the two ratios in it.
fn row(name: &str, runs: &[[ServerCost; 2]]) -> (f64, f64) {
    let sum = |figure: fn(&ServerCost) -> f64| {
        [0, 1].map(|side| runs.iter().map(|run| figure(&run[side])).sum::<f64>())
    };
    let (cpu, bytes) = (sum(|spent| spent.cpu_seconds), sum(|spent| spent.bytes as f64));
    let (gain, size) = (cpu[0] / cpu[1], bytes[1] / bytes[0]);
    report::row([
        name.into(),
        format!("{:.1}", cpu[0]),
        format!("{:.1}", cpu[1]),
        format!("{gain:.1}"),
        format!("{size:.3}"),
    ]);
    (gain, size)
}

pub fn all(bench: &Bench) -> Result<()> {
    let site = Site::new(bench, Style::Usual)?;
    let (old, new) = site.commits.split_at(site.commits.len() / 2);
    let requests = |commits: &[String]| commits.iter().map(at_depth_1).collect::<Vec<_>>();
    site.push(&old[old.len() - 1])?;
    report::table(
        "Fetches of different commits",
        &["", "Plain git, CPU s", "Cache, CPU s", "Times less", "Bytes, to plain git's"],
    );
    let server = cold(bench)?;
    let (cold_gain, cold_size) = row("depth 1, cold", &[both(bench, &server, &site.repo, &requests(old))?]);
    let batches = new.chunks(BATCH).map(|batch| {
        batch.iter().try_for_each(|commit| site.push(commit))?;
        both(bench, &server, &site.repo, &requests(batch))
    });
    let (warm_gain, warm_size) =
        row("depth 1, warm, as commits arrive", &batches.collect::<Result<Vec<_>>>()?);

    let few = |site: &Site, name: &str, lines: &[&str]| {
        site.push(&site.commits[site.commits.len() - 1])?;
        git(&bench.rig.git, &site.repo, &["config", "uploadpack.allowFilter", "true"])?;
        let ask = |commit: &String| {
            request(
                &lines.iter().map(|&line| line.into()).chain([format!("want {commit}")]).collect::<Vec<_>>(),
            )
        };
        let requests: Vec<Connections> = site.commits.iter().rev().take(12).map(ask).collect();
        anyhow::Ok(row(&format!("12 cold, {name}"), &[both(bench, &cold(bench)?, &site.repo, &requests)?]))
    };
    few(&site, "depth 1", &["deepen 1"])?;
    few(&site, "depth 50", &["deepen 50"])?;
    few(&site, "depth 1, `blob:limit=8k`", &["deepen 1", "filter blob:limit=8k"])?;
    few(&site, "depth 1, `blob:none`", &["deepen 1", "filter blob:none"])?;
    if bench.options.repo.is_none() {
        few(&Site::new(bench, Style::Sha256)?, "depth 1, SHA-256", &["deepen 1"])?;
        few(&Site::new(bench, Style::Dense)?, "depth 1, dense text", &["deepen 1"])?;
    }
    println!();
    target("cold: times less CPU", cold_gain, 10.0..=f64::INFINITY);
    target("warm: times less CPU", warm_gain, 15.0..=f64::INFINITY);
    target("bytes, to plain git's", cold_size.max(warm_size), 0.0..=1.05);
    Ok(())
}

/// The median CPU time of one-commit fetches that all miss, for each of `servers` in turn. At depth 1 they are stored.
fn one_commit<const N: usize>(
    bench: &Bench,
    repo: &Path,
    is_shallow: bool,
    servers: [&Server; N],
) -> Result<[f64; N]> {
    let mut times = [(); N].map(|()| Vec::new());
    for pair in last_commits(&bench.rig.git, repo, SMALL_FETCHES + 1)?.windows(2) {
        let request = [request(&[
            format!("want {}", pair[1]),
            if is_shallow { "deepen 1".into() } else { format!("have {}", pair[0]) },
        ])];
        for (server, times) in servers.iter().zip(&mut times) {
            times.push(serve(server, repo, &request)?.cpu_seconds);
        }
    }
    Ok(times.map(median))
}

pub fn overhead(bench: &Bench) -> Result<()> {
    let repo = bench.rig.path("tagged.git");
    sample::make(&bench.rig.git, &repo, SMALL_FETCHES as u32 + 1)?;
    let (plain, empty, full) = (Server::new(bench, &Contender::plain())?, cold(bench)?, cold(bench)?);
    let folder = git_throttle::cache::Store::path(&full.setup().config.general.cache);
    git_throttle::sys::folder::Folder::open_or_make(&folder)?;
    (0..40_000)
        .try_for_each(|number| fs::write(folder.join(format!("{:016}-{number:040}.pack", 0)), "entry"))?;
    let [bare_shallow, alone, crowded] = one_commit(bench, &repo, true, [&plain, &empty, &full])?;
    let [bare, untagged] = one_commit(bench, &repo, false, [&plain, &cold(bench)?])?;
    let tip = git(&bench.rig.git, &repo, &["rev-parse", "HEAD"])?;
    let tags: String = (0..50_000).map(|number| format!("{tip} refs/tags/v{number:05}\n")).collect();
    fs::write(repo.join("packed-refs"), format!("# pack-refs with: peeled fully-peeled sorted \n{tags}"))?;
    let [bare_tagged, tagged] = one_commit(bench, &repo, false, [&plain, &cold(bench)?])?;

    report::table("A one-commit fetch that misses", &["", "Plain git, CPU ms", "Cache, CPU ms"]);
    for (name, times) in [
        ("no tags", [bare, untagged]),
        ("50,000 tags", [bare_tagged, tagged]),
        ("at depth 1, with an empty cache", [bare_shallow, alone]),
        ("at depth 1, with 40,000 entries", [bare_shallow, crowded]),
    ] {
        report::row([name.into()].into_iter().chain(times.map(|time| format!("{:.1}", time * 1e3))));
    }
    println!();
    target("no tags, to plain git", untagged / bare, 0.0..=1.4);
    target("50,000 tags, to plain git", tagged / bare_tagged, 0.0..=1.5);
    target("40,000 entries, to none", crowded / alone, 0.0..=1.2);
    Ok(())
}
