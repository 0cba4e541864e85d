//! What a class is worth to a person, and what many classes and blocks cost everybody.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use git_throttle::load::sample;

use crate::cost::{as_installed, race, timed};
use crate::report::{self, median, spread, target};
use crate::run::{Contender, Server};
use crate::{Bench, client};

const RUNNERS: u32 = 24;
/// The person is client 0, at 127.1.0.0.
const RUNNERS_ARE_LOW: &str =
    "[[class]]\nname = 'people'\nclient = '127.1.0.0'\n[[class]]\nname = 'ci'\npriority = 'low'";

pub fn all(bench: &Bench) -> Result<()> {
    many(bench)?;
    report::table("A person's heavy clone while 24 runners clone, s", &["", "Idle", "In the storm"]);
    in_a_storm(bench, &Contender::with("no classes", ""))?;
    let ratio = in_a_storm(bench, &Contender::with("runners at low priority", RUNNERS_ARE_LOW))?;
    println!();
    target("to its idle time", ratio, 0.0..=2.0);
    Ok(())
}

fn in_a_storm(bench: &Bench, contender: &Contender) -> Result<f64> {
    let (server, is_over) = (Server::new(bench, contender)?, AtomicBool::new(false));
    let clone = |number: u32| {
        let (mut command, started) = (server.access().upload_pack(number), Instant::now());
        let piped = std::process::Stdio::piped;
        let mut child = command.arg(&bench.plain.path).stdin(piped()).stdout(piped()).spawn()?;
        let is_served = client::fetch(&mut child, &bench.plain.clone_request()) & child.wait()?.success();
        ensure!(is_served || is_over.load(Ordering::Relaxed), "a clone failed");
        Ok(started.elapsed().as_secs_f64())
    };
    let five = || (0..5).map(|_| clone(0)).collect::<Result<Vec<f64>>>();
    let idle = five()?;
    let stormy = std::thread::scope(|scope| {
        for number in 1..=RUNNERS {
            let (clone, is_over) = (&clone, &is_over);
            scope.spawn(move || while !is_over.load(Ordering::Relaxed) && clone(number).is_ok() {});
        }
        std::thread::sleep(Duration::from_secs(4));
        let times = five();
        is_over.store(true, Ordering::Relaxed);
        let _ = server.throttle().args(["cancel", "--client", "*"]).status();
        times
    })?;
    report::row([contender.name.clone(), spread(&idle, 1), spread(&stormy, 1)]);
    Ok(median(stormy) / median(idle))
}

fn many(bench: &Bench) -> Result<()> {
    let tiny = bench.rig.path("tiny-classed.git");
    sample::make(&bench.rig.git, &tiny, 6)?;
    let class = |n: u32| {
        format!(
            "[[class]]\nname = 'team-{n}'\nclient = ['team-{n}-*', '10.{n}.0.0/16']\npriority = 'low'\nmax = '2*cpu'\n"
        )
    };
    let none = Server::new(bench, &Contender::with("", "nice = 0"))?;
    let many = Server::new(
        bench,
        &Contender::with("", &format!("nice = 0\n{}", (0..100).map(class).collect::<String>())),
    )?;
    for number in 0..1000 {
        let target = match number % 3 {
            0 => ["--client".into(), format!("172.{}.{}.0/24", 16 + number / 256, number % 256)],
            1 => ["--client".into(), format!("crawler-{number}")],
            _ => ["--repo".into(), format!("/srv/git/project-{number}.git")],
        };
        timed(many.throttle().arg("block").args(target))?;
    }
    let shim = |server: &Server| {
        let mut shim = as_installed(bench, server.command(bench.rig.shim()), true)?;
        shim.env("SSH_CONNECTION", "192.0.2.1 1 ::1 22").arg("--advertise-refs").arg(&tiny);
        anyhow::Ok(shim)
    };
    let commands =
        vec![("none", shim(&none)?), ("100 classes and 1,000 blocks, none matching", shim(&many)?)];
    let ratios = race("One ref advertisement through the shim", commands, 2000, Path::new("/dev/null"))?;
    target("to the shim with none", ratios[1], 0.0..=1.1);
    Ok(())
}
