//! 100,000 real admissions with random kills and limit changes. Outside CI:
//! `cargo test --release --test it -- --ignored soak`.

use std::fs::File;
use std::sync::RwLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::support::*;

const ADMISSIONS: u64 = 100_000;
const WORKERS: u64 = 16;
const MOST: u32 = 6;

/// The judge is the kernel: a job locks one of `$1` files, and fails if all are locked already. It goes
/// round three times, since the lock of a job that has just ended may outlast its ticket by a moment.
const JOB: &str = r#"for round in 1 2 3; do n=0; while [ $n -lt $1 ]; do
    exec 9> slot$n
    if flock -n 9; then echo >> served; exec sleep 0.002; fi
    n=$((n + 1))
done; done; exit 9"#;

#[test]
#[ignore = "takes minutes"]
fn soak() {
    let sandbox = Sandbox::new("");
    let configure = |limit: u32| sandbox.configure(&format!("{}hosting.timeout = 60", fixed(limit)));
    configure(1);
    // Jobs hold this for reading, so that the bound falls only once those who knew a higher one are gone.
    let bound = RwLock::new(1);
    let (kills, changes, started) = (AtomicU64::new(0), AtomicU64::new(0), Instant::now());
    File::create(sandbox.path("served")).unwrap();
    let served = || sandbox.path("served").metadata().unwrap().len();
    let going = || served() < ADMISSIONS && started.elapsed() < Duration::from_secs(1800);
    std::thread::scope(|scope| {
        let worker = |seed: u64| {
            let mut random = fastrand::Rng::with_seed(seed);
            while going() {
                let limit = bound.read().unwrap();
                let mut job = sandbox.throttle(&["run", "--", "sh", "-c", JOB, "sh", &limit.to_string()]);
                let mut child =
                    std::os::unix::process::CommandExt::process_group(&mut job, 0).spawn().unwrap();
                let doomed = random.u32(..10) == 0;
                if doomed {
                    std::thread::sleep(Duration::from_micros(random.u64(..30_000)));
                    let _ = nix::sys::signal::killpg(
                        nix::unistd::Pid::from_raw(child.id() as i32),
                        Signal::SIGKILL,
                    );
                }
                match child.wait().unwrap().code() {
                    Some(0) => {}
                    None if doomed => _ = kills.fetch_add(1, Relaxed),
                    code => panic!("a job ended with {code:?}: 9 is one too many, 75 a lost ticket"),
                }
            }
        };
        let workers: Vec<_> = (0..WORKERS).map(|seed| scope.spawn(move || worker(seed))).collect();
        let mut random = fastrand::Rng::with_seed(WORKERS);
        while workers.iter().any(|worker| !worker.is_finished()) {
            // A new bound, then limits up to it while the queue is live.
            let most = random.u32(1..=MOST);
            let mut exclusive = bound.write().unwrap();
            *exclusive = most;
            configure(most);
            drop(exclusive);
            for limit in [random.u32(1..=most), most, most] {
                std::thread::sleep(Duration::from_millis(random.u64(100..600)));
                configure(limit);
            }
            changes.fetch_add(3, Relaxed);
        }
    });
    assert!(served() >= ADMISSIONS);
    // No ticket was lost: all of them can be held at once.
    configure(MOST);
    let _all: Vec<Process> = (0..MOST).map(|_| sandbox.hold("hosting")).collect();
    let status = sandbox.json("status");
    assert_eq!((&status["unthrottled"], &status["pools"]["hosting"]["refused"]), (&0.into(), &0.into()));
    let summary = format!(
        "{} admissions, {kills:?} kills, {changes:?} limit changes in {:?}\n",
        served(),
        started.elapsed()
    );
    std::io::Write::write_all(&mut std::io::stderr(), summary.as_bytes()).unwrap();
}
