//! A real Gitea under crawlers, and what a signed-in user feels meanwhile.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use git_throttle::load::{end_family, git, sample};

use crate::Bench;
use crate::report::{self, median, target};
use crate::run::{Contender, Server};

const GITEA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/usr/bin/gitea");
const CRAWLERS: u64 = 24;
const WARM_UP: Duration = Duration::from_secs(6);
const TIMED_FOR: Duration = Duration::from_secs(20);
const JOBS: [&str; 4] = ["Push", "Fetch", "Page", "Page of the crawled repository"];
/// What `enable gitea --no-cache` sets.
const ENABLED: &str =
    "throttle_commands = ['archive', 'bundle']\npage_commands = ['blame', 'diff', 'grep', 'log', 'rev-list']";

struct Forge<'a> {
    bench: &'a Bench,
    home: PathBuf,
    address: SocketAddr,
    token: String,
    /// Recent commits and the files of the crawled repository.
    commits: Vec<String>,
    files: Vec<String>,
}

/// Gitea, and all that it has started, end when this is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        end_family(self.0.id());
        // It would wait for the crawlers.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.stdout(Stdio::piped()).stderr(Stdio::piped()).output()?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

impl<'a> Forge<'a> {
    fn new(bench: &'a Bench) -> Result<Self> {
        ensure!(Path::new(GITEA).exists(), "there is no Gitea; run tests/run --prepare");
        let list = |arguments: &[&str]| {
            anyhow::Ok(git(&bench.rig.git, &bench.plain.path, arguments)?.lines().map(String::from).collect())
        };
        let mut forge = Self {
            bench,
            home: bench.rig.path("gitea"),
            address: TcpListener::bind("127.0.0.1:0")?.local_addr()?,
            token: String::new(),
            commits: list(&["rev-list", "-1000", "--first-parent", "HEAD"])?,
            files: list(&["ls-tree", "-r", "--name-only", "HEAD~1000"])?,
        };
        let plain = Server::new(bench, &Contender::plain())?;
        fs::create_dir(&forge.home)?;
        forge.configure(&bench.rig.git, false)?;
        output(forge.gitea(&plain).arg("migrate"))?;
        let user = "admin user create --username alice --password secret-123 --email a@example.com --must-change-password=false";
        output(forge.gitea(&plain).args(user.split(' ')))?;
        let token = "admin user generate-access-token --username alice --scopes all --raw";
        forge.token = output(forge.gitea(&plain).args(token.split(' ')))?;

        let _running = forge.start(&plain)?;
        sample::make(&bench.rig.git, &forge.home.join("own.git"), 50)?;
        for (name, source) in [("crawled", &bench.plain.path), ("own", &forge.home.join("own.git"))] {
            let login = format!("alice:{}", forge.token);
            forge.curl("api/v1/user/repos", &["-u", &login, "-d", &format!("name={name}")])?;
            git(&bench.rig.git, source, &["push", "-q", &forge.remote(name), "HEAD:refs/heads/main"])?;
        }
        for workspace in ["pusher", "fetcher"] {
            git(&bench.rig.git, &forge.home, &["clone", "-q", &forge.remote("own"), workspace])?;
        }
        for name in ["crawled", "own"] {
            // Gitea takes a push in after it has answered.
            while forge.curl(&format!("alice/{name}/commits/branch/main"), &[]).is_err() {
                std::thread::sleep(Duration::from_millis(100));
            }
        }
        Ok(forge)
    }

    fn configure(&self, git: &Path, has_qos: bool) -> io::Result<()> {
        let (home, git, port) = (self.home.display(), git.display(), self.address.port());
        let text = format!(
            "WORK_PATH = {home}\n[server]\nHTTP_ADDR = 127.0.0.1\nHTTP_PORT = {port}\nDISABLE_SSH = true\nOFFLINE_MODE = true\n\
             [database]\nDB_TYPE = sqlite3\nSQLITE_JOURNAL_MODE = WAL\n[security]\nINSTALL_LOCK = true\n[log]\nLEVEL = Fatal\n\
             [cron.update_checker]\nENABLED = false\n[git]\nPATH = {git}\n[qos]\nENABLED = {has_qos}\n"
        );
        fs::write(self.home.join("app.ini"), text)
    }

    fn gitea(&self, server: &Server) -> Command {
        let mut gitea = server.command(GITEA);
        gitea.current_dir(&self.home).env("USER", "git").arg("-c").arg(self.home.join("app.ini"));
        gitea
    }

    /// With Alice signed in.
    fn start(&self, server: &Server) -> Result<Running> {
        let (running, started) = (Running(self.gitea(server).arg("web").spawn()?), Instant::now());
        while self.curl("user/login", &["-d", "user_name=alice&password=secret-123"]).is_err() {
            ensure!(started.elapsed() < Duration::from_secs(60), "Gitea does not start");
            std::thread::sleep(Duration::from_millis(100));
        }
        self.curl("user/settings", &["--max-redirs", "0", "-L"]).context("Alice is not signed in")?;
        Ok(running)
    }

    fn curl(&self, path: &str, options: &[&str]) -> Result<()> {
        let mut curl = Command::new("curl");
        curl.current_dir(&self.home).args([
            "-fsS",
            "--noproxy",
            "*",
            "-o",
            "/dev/null",
            "-b",
            "jar",
            "-c",
            "jar",
        ]);
        output(curl.args(options).arg(format!("http://{}/{path}", self.address))).map(drop)
    }

    fn remote(&self, name: &str) -> String {
        format!("http://alice:{}@{}/alice/{name}.git", self.token, self.address)
    }

    /// The seconds that each of [`JOBS`] takes. One that fails counts as endless.
    fn time_jobs(&self) -> Result<[f64; 4]> {
        let git_in = |folder: &str, arguments: &[&str]| {
            git(&self.bench.rig.git, &self.home.join(folder), arguments).map(drop)
        };
        git_in(
            "pusher",
            &["-c", "user.name=A", "-c", "user.email=a@example.com", "commit", "--allow-empty", "-qm", "new"],
        )?;
        let jobs: [&dyn Fn() -> Result<()>; 4] = [
            &|| git_in("pusher", &["push", "-q"]),
            &|| git_in("fetcher", &["-c", "maintenance.auto=false", "fetch", "-q"]),
            &|| self.curl("alice/own/commits/branch/main", &[]),
            &|| self.curl("alice/crawled/commits/branch/main", &[]),
        ];
        Ok(jobs.map(|job| {
            std::thread::sleep(Duration::from_millis(100));
            let started = Instant::now();
            match job() {
                Ok(()) => started.elapsed().as_secs_f64(),
                Err(error) => {
                    eprintln!("{}", error.to_string().lines().last().unwrap_or_default());
                    f64::INFINITY
                }
            }
        }))
    }

    fn medians(&self, least: Duration) -> Result<[f64; 4]> {
        let (mut rounds, started) = (Vec::new(), Instant::now());
        while rounds.len() < 3 || started.elapsed() < least {
            rounds.push(self.time_jobs()?);
        }
        Ok(std::array::from_fn(|job| median(rounds.iter().map(|round| round[job]))))
    }

    /// One request of a crawler, and whether it was served.
    fn crawl(&self, kind: u64, random: &mut fastrand::Rng) -> io::Result<bool> {
        let commit = &self.commits[random.usize(..self.commits.len())];
        let file = &self.files[random.usize(..self.files.len())];
        let get = |page: String| format!("GET /alice/crawled/{page} HTTP/1.0\r\n\r\n");
        let body = self.bench.plain.clone_request();
        let request = match kind % 4 {
            0 => get(format!("blame/commit/{commit}/{file}")),
            1 => get(format!("commits/commit/{commit}/{file}")),
            2 => get(format!("archive/{commit}.tar.gz")),
            _ => format!(
                "POST /alice/crawled.git/git-upload-pack HTTP/1.0\r\nContent-Length: {}\r\n\
                 Content-Type: application/x-git-upload-pack-request\r\n\r\n{body}",
                body.len()
            ),
        };
        let mut stream = TcpStream::connect(self.address)?;
        stream.write_all(request.as_bytes())?;
        let mut status = [0; 12];
        stream.read_exact(&mut status)?;
        io::copy(&mut stream, &mut io::sink())?;
        Ok(status.ends_with(b"200"))
    }

    /// The medians when idle and under the crawlers, and the crawlers' requests that were served each second.
    fn run(&self, contender: &Contender, has_qos: bool) -> Result<([f64; 4], [f64; 4], f64)> {
        let server = Server::new(self.bench, contender)?;
        let git = if contender.config.is_some() {
            self.bench.rig.path("shims/git")
        } else {
            self.bench.rig.git.clone()
        };
        self.configure(&git, has_qos)?;
        // Archives that an earlier run has asked for.
        let _ = fs::remove_dir_all(self.home.join("data/queues"));
        let running = self.start(&server)?;
        let idle = self.medians(Duration::from_secs(6))?;
        let (is_over, served, started) = (AtomicBool::new(false), AtomicU32::new(0), Instant::now());
        std::thread::scope(|scope| {
            for kind in 0..CRAWLERS {
                let (is_over, served) = (&is_over, &served);
                // Another seed for each run, since Gitea keeps the archives that it has made.
                let mut random = fastrand::Rng::with_seed(
                    kind * 4 + u64::from(has_qos) * 2 + u64::from(contender.config.is_some()),
                );
                scope.spawn(move || {
                    while !is_over.load(Ordering::Relaxed) {
                        match self.crawl(kind, &mut random) {
                            Ok(true) => _ = served.fetch_add(1, Ordering::Relaxed),
                            _ => std::thread::sleep(Duration::from_millis(100)),
                        }
                    }
                });
            }
            std::thread::sleep(WARM_UP);
            let crawled = self.medians(TIMED_FOR);
            let rate = f64::from(served.load(Ordering::Relaxed)) / started.elapsed().as_secs_f64();
            is_over.store(true, Ordering::Relaxed);
            drop(running);
            Ok((idle, crawled?, rate))
        })
    }
}

pub fn crawled(bench: &Bench) -> Result<()> {
    let forge = Forge::new(bench)?;
    let columns = [&[""][..], &JOBS, &["Crawlers served a second"]].concat();
    report::table("Gitea under crawlers: seconds, and times as long as when idle", &columns);
    let ways = [
        (Contender::plain(), false),
        (Contender { name: "Gitea's QoS".into(), config: None }, true),
        (Contender::with("git-throttle", ENABLED), false),
        (Contender::with("both", ENABLED), true),
    ];
    let mut results = Vec::new();
    for (contender, has_qos) in ways.iter().filter(|(contender, _)| bench.options.wants(&contender.name)) {
        let (idle, crawled, rate) = forge.run(contender, *has_qos)?;
        let cells =
            crawled.iter().zip(idle).map(|(crawled, idle)| format!("{crawled:.3}; {:.1}", crawled / idle));
        report::row([contender.name.clone()].into_iter().chain(cells).chain([format!("{rate:.1}")]));
        results.push((idle, crawled));
    }
    println!();
    if let [_, (_, with_qos), (idle, with_us), _] = results[..] {
        for (job, name) in JOBS.iter().enumerate().take(3) {
            target(&format!("{name}, to idle"), with_us[job] / idle[job], 0.0..=2.0);
            target(&format!("{name}, to Gitea's QoS"), with_us[job] / with_qos[job], 0.0..=1.0);
        }
    }
    Ok(())
}
