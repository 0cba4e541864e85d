//! How long `report` takes over a long history.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::time::Instant;

use anyhow::{Result, ensure};
use git_throttle::history::{End, Record, RecordKind};
use git_throttle::sys::clock::unix_ms;
use git_throttle::sys::folder::Folder;

use crate::Bench;
use crate::report::{self, target};
use crate::run::{Contender, Server};

pub fn reading(bench: &Bench) -> Result<()> {
    report::table("`report`", &["Records", "Seconds", "Peak MiB"]);
    let [small, large] = [1_000_000, 10_000_000].map(|count| read(bench, count));
    let (small, large) = (small?, large?);
    println!();
    target("a million records, s", small.0, 0.0..=3.0);
    target("a million records, MiB", small.1, 0.0..=100.0);
    target("ten times as many, to that time", large.0 / small.0, 0.0..=10.0);
    target("ten times as many, to that memory", large.1 / small.1, 0.0..=10.0);
    Ok(())
}

/// Returns seconds and MiB. One record in four has a client of its own, as from a crawler.
fn read(bench: &Bench, count: u32) -> Result<(f64, f64)> {
    let server = Server::new(bench, &Contender::with("", ""))?;
    let folder = server.setup().history().path;
    Folder::open_or_make(&folder)?;
    let (mut file, mut random) =
        (BufWriter::new(File::create(folder.join("2000-01-01.jsonl"))?), fastrand::Rng::with_seed(1));
    let start = unix_ms() as f64 / 1e3 - 80_000.0;
    for number in 0..count {
        let client = if number % 4 == 0 {
            std::net::Ipv4Addr::from(number).to_string()
        } else {
            format!("ci-{}", random.u32(..500))
        };
        let record = Record {
            version: Record::VERSION,
            id: format!("{number:012x}").into(),
            time: ((start + 80_000.0 * f64::from(number) / f64::from(count)) * 1e3).round() / 1e3,
            client: client.into(),
            class: "default".into(),
            repo: format!("/srv/git/team/project-{}.git", random.u32(..2000)).into(),
            kind: RecordKind::from_repr(random.u8(..6)).unwrap_or_default(),
            end: End::Done,
            wait: f64::from(random.u32(..1_000_000)) / 1e6,
            duration: Some(f64::from(random.u32(..9000)) / 1e3),
            cpu: Some(f64::from(random.u32(..1_000_000)) / 1e6),
            memory: Some(random.u64(..1 << 28)),
            bytes: Some(random.u64(..1 << 28)),
            request: Some(random.u32(..)),
            ..Record::default()
        };
        serde_json::to_writer(&mut file, &record)?;
        writeln!(file)?;
    }
    file.into_inner()?.sync_all()?;
    let (started, peak) = (Instant::now(), bench.rig.path("peak"));
    let mut time = server.command("/usr/bin/time");
    ensure!(
        time.args(["-f%M", "-o"]).arg(&peak).arg(&bench.binary).arg("report").status()?.success(),
        "report failed"
    );
    let (seconds, mib) =
        (started.elapsed().as_secs_f64(), std::fs::read_to_string(peak)?.trim().parse::<f64>()? / 1024.0);
    std::fs::remove_dir_all(folder)?;
    report::row([count.to_string(), format!("{seconds:.2}"), format!("{mib:.0}")]);
    Ok((seconds, mib))
}
