//! A herd of identical clones, with and without the pack cache.

use std::io::{Read, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use git_throttle::control::snapshot::Observer;
use git_throttle::host::process::{family, usage};

use crate::Bench;
use crate::report::{self, median, spread, target};
use crate::run::{Contender, Server};

/// A server whose cache is empty.
pub fn cold(bench: &Bench) -> Result<Server<'_>> {
    Server::new(bench, &Contender::with("cache", "[pack_objects_cache]\nenabled = true"))
}

pub fn herd(bench: &Bench) -> Result<()> {
    let (repo, request) = (&bench.plain, bench.plain.clone_request());
    let (mut plain, mut cached, mut builds, mut misses) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let all_done = |server: &Server| {
        let tally = server.run(repo, None)?.clones;
        ensure!(tally.failed == 0, "{} clones failed", tally.failed);
        Ok(tally.percentile(1.0))
    };
    let one = |server: &Server| {
        let started = Instant::now();
        server.fetch(repo, &request).then(|| started.elapsed().as_secs_f64()).context("a clone failed")
    };
    for _ in 0..bench.options.repeats {
        plain.push(all_done(&Server::new(bench, &Contender::plain())?)?);
        let server = cold(bench)?;
        cached.push(all_done(&server)?);
        builds.push(Observer::new(server.setup(), false).snapshot()?.cache.misses as f64);
        for _ in 0..5 {
            misses.push(one(&cold(bench)?)? / one(&Server::new(bench, &Contender::plain())?)?);
        }
    }
    let server = cold(bench)?;
    one(&server)?;
    let memory = reader_memory(bench, &server)?.map(|bytes| (bytes / 1024).to_string());

    report::table("Identical clones", &["Measure", "Result"]);
    report::row(["all done with plain git, s", &spread(&plain, 1)]);
    report::row(["all done from a cold cache, s", &spread(&cached, 2)]);
    report::row(["packs built", &spread(&builds, 0)]);
    report::row(["one miss, to one uncached clone", &spread(&misses, 2)]);
    report::row(["a reader's memory after 1, 8 and 32 MiB, KiB", &memory.join(", ")]);
    println!();
    target("times sooner than plain git", median(plain) / median(cached), 12.0..=f64::INFINITY);
    target("a miss, to an uncached clone", median(misses), 0.0..=1.1);
    Ok(())
}

/// The hook's anonymous memory at three points of one replay; 0 where the pack has ended by then.
fn reader_memory(bench: &Bench, server: &Server) -> Result<[u64; 3]> {
    let mut child = server.serve(&bench.plain).spawn()?;
    child.stdin.as_mut().context("no pipe")?.write_all(bench.plain.clone_request().as_bytes())?;
    let mut output = child.stdout.take().context("no pipe")?;
    let memory = [1 << 20, 7 << 20, 24 << 20].map(|bytes| {
        let _ = std::io::copy(&mut (&mut output).take(bytes), &mut std::io::sink());
        family(child.id()).and_then(|family| usage(*family.get(1)?)).map_or(0, |usage| usage.memory_bytes)
    });
    drop(output);
    child.wait()?;
    Ok(memory)
}
