//! A heavy clone beside an unrelated program that fills the CPUs, where any loss of priority would show.

use std::process::{Child, Command};

use anyhow::{Result, ensure};
use git_throttle::load::end_family;
use git_throttle::sys::process::in_own_session;

use crate::Bench;
use crate::report::{self, median, spread, target};
use crate::run::{Contender, Server};

/// Ends by itself if the benchmark is killed.
struct Hog(Child);

impl Hog {
    fn start(threads: u32) -> Result<Self> {
        let mut hog = Command::new("sh");
        hog.arg("-c").arg("timeout 300 sh -c 'while :; do :; done' & ".repeat(threads as usize) + "wait");
        in_own_session(&mut hog);
        Ok(Self(hog.spawn()?))
    }
}

impl Drop for Hog {
    fn drop(&mut self) {
        end_family(self.0.id());
        let _ = self.0.wait();
    }
}

pub fn clone_beside_it(bench: &Bench) -> Result<()> {
    report::table("One heavy clone beside a CPU hog, s", &["", "Plain git", "Default"]);
    let servers = [Server::new(bench, &Contender::plain())?, Server::new(bench, &Contender::with("", ""))?];
    let clone = |server: &Server| {
        let started = std::time::Instant::now();
        ensure!(server.fetch(&bench.plain, &bench.plain.clone_request()), "a clone failed");
        Ok(started.elapsed().as_secs_f64())
    };
    // So that its kind is known to be heavy.
    std::thread::scope(|scope| {
        let clones: Vec<_> = (0..2 * bench.cpus).map(|_| scope.spawn(|| clone(&servers[1]))).collect();
        clones.into_iter().try_for_each(|clone| clone.join().expect("a client panicked").map(drop))
    })?;
    let mut worst = f64::NAN;
    for (name, programs, threads) in [("one program", 1, 2 * bench.cpus), ("one for each CPU", bench.cpus, 1)]
    {
        let _hogs = (0..programs).map(|_| Hog::start(threads)).collect::<Result<Vec<Hog>>>()?;
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..3 {
            for (server, times) in servers.iter().zip(&mut times) {
                times.push(clone(server)?);
            }
        }
        report::row([name.to_owned(), spread(&times[0], 1), spread(&times[1], 1)]);
        let [plain, ours] = times.map(median);
        worst = worst.max(ours / plain);
    }
    println!();
    target("the worse of the two, to plain git", worst, 0.0..=1.2);
    Ok(())
}
