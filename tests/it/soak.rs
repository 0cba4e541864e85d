//! A million real admissions, through every stage, with random kills and changes of config. Outside CI:
//! `cargo test --release --test it -- --ignored soak`. `SOAK_ADMISSIONS` sets another number.

use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::support::*;

const WORKERS: u64 = 16;
const MOST: u32 = 8;
const POOLS: [&str; 3] = ["hosting", "refs", "cache"];

/// A request to a shim, and what plain git answers.
struct Exchange {
    service: &'static str,
    request: String,
    reply: Vec<u8>,
}

struct Soak {
    sandbox: Sandbox,
    exchanges: [Exchange; 2],
    /// The most jobs that may run. They hold it for reading, so that it falls only once those who knew a higher one are gone.
    bound: RwLock<u32>,
    running: AtomicU32,
    kills: AtomicU64,
    is_over: AtomicBool,
}

fn start(command: &mut Command, input: &str) -> Child {
    let mut child = command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
    child
}

impl Soak {
    fn new() -> Self {
        let sandbox = Sandbox::new("").with_repo();
        let tip = sandbox.sh("git -C repo.git repack -qad; git -C repo.git rev-parse main").ok();
        let requests = [
            ("git-upload-pack", format!("003ewant {} no-progress\n00000009done\n", tip.trim())),
            ("git-receive-pack", "0000".into()),
        ];
        let exchanges = requests.map(|(service, request)| {
            let plain = start(sandbox.command("git").args([&service[4..], "repo.git"]), &request);
            Exchange { service, request, reply: plain.wait_with_output().unwrap().stdout }
        });
        let (running, kills, is_over) = Default::default();
        Self { sandbox, exchanges, bound: RwLock::new(u32::MAX), running, kills, is_over }
    }

    fn configure(&self, limit: u32, by_use: bool, has_cache: bool) {
        let strategy = if by_use {
            format!("hosting.adaptive.limit = {{ min = 1, max = {limit} }}\n")
        } else {
            fixed(limit)
        };
        self.sandbox.configure(&format!(
            "fetch_ticket = 'pack'\n{strategy}hosting.timeout = 60
            [pack_objects_cache]\nenabled = {has_cache}\ndir = '$HOME/cache'\nmin_free = 0\nmax_age = '100ms'"
        ));
    }

    /// One operation. A job is judged while it is known to hold its ticket, and a service by its answer.
    fn operate(&self, random: &mut fastrand::Rng) {
        let bound = self.bound.read().unwrap();
        let exchange = match random.u32(..100) {
            ..10 => Some(&self.exchanges[0]),
            10..13 => Some(&self.exchanges[1]),
            13 if random.u32(..10) == 0 => return self.page(random),
            _ => None,
        };
        let mut child = match exchange {
            Some(exchange) => start(self.sandbox.shim(exchange.service).arg("repo.git"), &exchange.request),
            None => start(&mut self.sandbox.throttle(&["run", "--", "/bin/cat"]), "."),
        };
        if random.u32(..20) == 0 {
            std::thread::sleep(Duration::from_micros(random.u64(..30_000)));
            nix::sys::signal::killpg(nix::unistd::Pid::from_raw(child.id() as i32), Signal::SIGKILL).unwrap();
            self.kills.fetch_add(child.wait().unwrap().code().is_none().into(), SeqCst);
            return;
        }
        if exchange.is_none() {
            child.stdout.as_mut().unwrap().read_exact(&mut [0]).expect("a job gets its ticket");
            let running = self.running.fetch_add(1, SeqCst) + 1;
            std::thread::sleep(Duration::from_micros(random.u64(..1000)));
            self.running.fetch_sub(1, SeqCst);
            assert!(running <= *bound, "{running} jobs ran under a limit of {bound}");
        }
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success(), "{}", output.status);
        assert_eq!(output.stdout, exchange.map_or(&[][..], |exchange| &exchange.reply));
    }

    /// A page that outgrows its level, and so may be held. Whether or not its runner is killed, it must come to an end.
    fn page(&self, random: &mut fastrand::Rng) {
        let script = "head -c 20000000 /dev/zero | sha256sum >/dev/null; echo whole";
        let mut command = self.sandbox.throttle(&["cgi", "--", "sh", "-c", script]);
        let mut child =
            start(command.env("PATH_INFO", random.u32(..).to_string()).stderr(Stdio::piped()), "");
        let is_killed = random.bool();
        if is_killed {
            std::thread::sleep(Duration::from_millis(random.u64(..300)));
            child.kill().unwrap();
        }
        // A process that stayed stopped would keep stderr open.
        let output = child.wait_with_output().unwrap();
        assert!(is_killed || output.stdout == b"whole\n", "{output:?}");
    }

    /// A new bound, then limits up to it while the queue is live. The default has no bound for idle jobs.
    fn change_config(&self, random: &mut fastrand::Rng) {
        let (most, by_use, has_cache) = (random.u32(1..=MOST), random.bool(), random.bool());
        let mut bound = self.bound.write().unwrap();
        *bound = if by_use { u32::MAX } else { most };
        self.configure(most, by_use, has_cache);
        drop(bound);
        for limit in [random.u32(1..=most), most, most] {
            std::thread::sleep(Duration::from_millis(random.u64(100..900)));
            self.configure(limit, by_use, has_cache);
        }
    }

    fn count(&self, field: &str) -> [u64; 3] {
        let status = self.sandbox.json("status");
        POOLS.map(|pool| status["pools"][pool][field].as_u64().unwrap_or(0))
    }
}

#[test]
#[ignore = "takes half an hour"]
fn soak() {
    let wanted = std::env::var("SOAK_ADMISSIONS").map_or(1_000_000, |number| number.parse().unwrap());
    let (soak, started, mut changes) = (&Soak::new(), Instant::now(), 0);
    std::thread::scope(|scope| {
        let work = |mut random: fastrand::Rng| {
            while !soak.is_over.load(SeqCst) && started.elapsed() < Duration::from_secs(7200) {
                soak.operate(&mut random);
            }
        };
        let workers: Vec<_> =
            (0..WORKERS).map(|seed| scope.spawn(move || work(fastrand::Rng::with_seed(seed)))).collect();
        let mut random = fastrand::Rng::with_seed(WORKERS);
        while !workers.iter().any(|worker| worker.is_finished())
            && soak.count("admitted").iter().sum::<u64>() < wanted
        {
            soak.change_config(&mut random);
            changes += 4;
        }
        soak.is_over.store(true, SeqCst);
    });
    soak.configure(MOST, false, true);
    let (admitted, sandbox) = (soak.count("admitted"), &soak.sandbox);
    assert!(admitted.iter().sum::<u64>() >= wanted && !admitted.contains(&0), "{admitted:?}");
    until("every ticket is back", || [soak.count("running"), soak.count("queued")] == [[0; 3]; 2]);
    let _all: Vec<Process> = (0..MOST).map(|_| sandbox.hold("hosting")).collect();
    assert_eq!((&sandbox.json("status")["unthrottled"], soak.count("refused")), (&0.into(), [0; 3]));
    let (kills, time) = (&soak.kills, started.elapsed());
    writeln!(
        std::io::stderr(),
        "{POOLS:?} admitted {admitted:?}; {kills:?} kills, {changes} changes of config in {time:?}"
    )
    .unwrap();
}
