//! What the shim and the queue cost, beside plain git, `flock -F` and GNU `sem`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use git_throttle::control::snapshot::Observer;
use git_throttle::load::{git, sample};
use git_throttle::sys::process::children_cpu;

use crate::Bench;
use crate::client::Repo;
use crate::report::{self, median, spread, target};
use crate::run::{Contender, Server};

const ROUNDS: usize = 3000;
const SEM: &str = "GNU `sem`";
/// `sem` is so slow that it joins only one round in this many.
const SEM_EVERY: usize = 100;
const AT_REST: Duration = Duration::from_secs(10);
const ONE_TICKET: &str =
    "[hosting]\nstrategy = 'fixed'\nfixed.limit = 1\nqueue.max = 4000\nstall.after = 'off'";
/// Heavy work has one ticket, and the default strategy lets small work pass it.
const QUEUE_BESIDE_SMALL_WORK: &str =
    "[hosting]\nqueue.max = 5000\nstall.after = 'off'\n[[class]]\nname = 'queue'\nservice = 'run'\nmax = 1";
const CLONES: u32 = 500;

fn has_sem() -> bool {
    let has_sem = Command::new("sem").arg("--version").output().is_ok();
    if !has_sem {
        eprintln!("GNU sem is missing (Debian: parallel), so it is left out");
    }
    has_sem
}

pub fn queue(bench: &Bench) -> Result<()> {
    handover(bench, has_sem())?;
    long_queue(bench)?;
    beside_a_queue(bench)
}

pub fn timed(command: &mut Command) -> Result<f64> {
    let started = Instant::now();
    ensure!(command.status()?.success(), "{command:?} failed");
    Ok(started.elapsed().as_secs_f64())
}

fn with_flock(bench: &Bench, server: &Server) -> Command {
    let mut flock = server.command("/usr/bin/flock");
    flock.arg("--no-fork").arg(bench.rig.state_dir("flock"));
    flock
}

fn with_sem(bench: &Bench, server: &Server) -> Command {
    let mut sem = server.command("sem");
    sem.env("HOME", bench.rig.path("")).args(["--will-cite", "--id", "bench", "--fg"]);
    sem
}

fn with_run(server: &Server) -> Command {
    let mut run = server.throttle();
    run.args(["run", "--"]);
    run
}

/// The least that anything in front of git can cost: a static program that only calls `exec`.
fn empty_wrapper(bench: &Bench) -> Result<PathBuf> {
    let (source, program) = (bench.rig.path("wrapper.c"), bench.rig.path("wrapper"));
    fs::write(&source, "#include <unistd.h>\nint main(int n, char **v) { return execv(v[1], v + 1); }\n")?;
    timed(Command::new("cc").args(["-O2", "-static", "-o"]).arg(program.with_extension("new")).arg(source))?;
    fs::copy(program.with_extension("new"), &program)?;
    Ok(program)
}

/// As an operator has it: git is looked for on PATH, and so is a config file that is not there.
pub fn as_installed(bench: &Bench, mut command: Command, has_config: bool) -> Result<Command> {
    let folders =
        [bench.rig.path("shims"), bench.rig.git.with_file_name(""), "/usr/bin".into(), "/bin".into()];
    command.env_remove("GIT_THROTTLE_GIT").env("PATH", std::env::join_paths(folders)?);
    if !has_config {
        command.env_remove("GIT_THROTTLE_CONFIG");
    }
    Ok(command)
}

/// Times the commands in shuffled order and prints a table. Returns each one's median, to the first's.
pub fn race(
    title: &str,
    mut commands: Vec<(&str, Command)>,
    rounds: usize,
    input: &Path,
) -> Result<Vec<f64>> {
    let mut times = vec![Vec::new(); commands.len()];
    let mut order: Vec<usize> = (0..commands.len()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for round in 0..rounds {
        random.shuffle(&mut order);
        for &index in &order {
            let (name, command) = &mut commands[index];
            if *name != SEM || round % SEM_EVERY == 0 {
                times[index].push(timed(command.stdin(fs::File::open(input)?))?);
            }
        }
    }
    let medians: Vec<f64> = times.into_iter().map(median).collect();
    report::table(title, &["", "Median, ms", "To the first"]);
    for ((name, _), time) in commands.iter().zip(&medians) {
        report::row([name.to_string(), format!("{:.3}", time * 1e3), format!("{:.2}", time / medians[0])]);
    }
    println!();
    Ok(medians.iter().map(|time| time / medians[0]).collect())
}

pub fn uncontended(bench: &Bench) -> Result<()> {
    let tiny = bench.rig.path("tiny.git");
    sample::make(&bench.rig.git, &tiny, 6)?;
    let plain = Server::new(bench, &Contender::plain())?;
    let configured = Server::new(bench, &Contender::with("", ONE_TICKET))?;
    let real = plain.upload_pack();
    let around_git = |mut wrapper: Command| {
        wrapper.arg(&real);
        as_installed(bench, wrapper, false)
    };
    let both = || {
        anyhow::Ok(vec![
            ("plain git", as_installed(bench, plain.command(&real), false)?),
            ("shim", as_installed(bench, plain.command(bench.rig.shim()), false)?),
        ])
    };
    let mut commands = both()?;
    commands.extend([
        ("shim, with a config file", as_installed(bench, configured.command(bench.rig.shim()), true)?),
        ("`flock -F`", around_git(with_flock(bench, &plain))?),
        ("an empty static wrapper", around_git(plain.command(empty_wrapper(bench)?))?),
    ]);
    if has_sem() {
        commands.push((SEM, around_git(with_sem(bench, &plain))?));
    }
    commands.iter_mut().for_each(|(_, command)| _ = command.arg("--advertise-refs").arg(&tiny));
    let ratios = race("One uncontended ref advertisement", commands, ROUNDS, Path::new("/dev/null"))?;
    target("shim, to flock -F", ratios[1] / ratios[3], 0.0..=1.05);

    let (request, mut commands) = (bench.rig.path("request"), both()?);
    fs::write(&request, Repo::at(&bench.rig, tiny.clone())?.clone_request())?;
    commands.iter_mut().for_each(|(_, command)| _ = command.arg("--stateless-rpc").arg(&tiny));
    let ratios = race("One uncontended tiny fetch, with its pack", commands, ROUNDS / 3, &request)?;
    target("shim, to plain git", ratios[1], 0.0..=1.5);
    Ok(())
}

fn start_all(command: &mut Command, count: usize) -> Result<Vec<Child>> {
    (0..count).map(|_| Ok(command.spawn()?)).collect()
}

fn wait_all(children: Vec<Child>) -> Result<()> {
    children.into_iter().try_for_each(|mut child| {
        ensure!(child.wait()?.success(), "a job failed");
        Ok(())
    })
}

fn handover(bench: &Bench, has_sem: bool) -> Result<()> {
    const JOB: [&str; 2] = ["/bin/sleep", "0.01"];
    let server = Server::new(bench, &Contender::with("", ONE_TICKET))?;
    let together = |mut wrapper: Command| {
        let started = Instant::now();
        wait_all(start_all(wrapper.args(JOB), 200)?).map(|()| started.elapsed().as_secs_f64())
    };
    let mut ratios = [Vec::new(), Vec::new(), Vec::new()];
    for repeat in 0..bench.options.repeats {
        let in_a_row: f64 =
            (0..200).map(|_| timed(server.command(JOB[0]).arg(JOB[1]))).sum::<Result<f64>>()?;
        ratios[0].push(together(with_run(&server))? / in_a_row);
        ratios[1].push(together(with_flock(bench, &server))? / in_a_row);
        if has_sem && repeat == 0 {
            // Started together, two hundred polling Perl processes take minutes. This is its best case.
            let queued: Result<f64> = (0..200).map(|_| timed(with_sem(bench, &server).args(JOB))).sum();
            ratios[2].push(queued? / in_a_row);
        }
    }
    report::table("200 jobs of 10 ms through one ticket", &["", "To running them in a row"]);
    for (name, ratios) in
        ["`git-throttle run`", "`flock -F`", "GNU `sem`, started one by one"].iter().zip(&ratios)
    {
        if !ratios.is_empty() {
            report::row([name.to_string(), spread(ratios, 2)]);
        }
    }
    println!();
    target("through one ticket, to in a row", median(ratios[0].clone()), 0.0..=1.1);
    Ok(())
}

fn proc_sum(waiters: &[Child], file: &str, figure: impl Fn(&str) -> Option<u64>) -> Vec<u64> {
    waiters
        .iter()
        .filter_map(|child| figure(&fs::read_to_string(format!("/proc/{}/{file}", child.id())).ok()?))
        .collect()
}

/// The share of a core that `waiters` use in all, and the most private memory of any, in KiB.
fn at_rest(waiters: &[Child]) -> (f64, f64) {
    let nanoseconds =
        || proc_sum(waiters, "schedstat", |text| text.split(' ').next()?.parse().ok()).iter().sum::<u64>();
    // Each has its first notice to give, after two seconds.
    std::thread::sleep(Duration::from_secs(3));
    let (before, started) = (nanoseconds(), Instant::now());
    std::thread::sleep(AT_REST);
    let elapsed = started.elapsed();
    let share = (nanoseconds() - before) as f64 / elapsed.as_nanos() as f64;
    let private = proc_sum(waiters, "smaps_rollup", |text| {
        text.lines()
            .filter(|line| line.starts_with("Private_"))
            .map(|line| line.split_whitespace().nth(1)?.parse::<u64>().ok())
            .sum()
    });
    (share, private.into_iter().max().unwrap_or(0) as f64)
}

/// A holder that ends with its input, and `count` waiters behind it.
fn fill_the_queue(server: &Server, count: usize) -> Result<(Child, Vec<Child>)> {
    let mut observer = Observer::new(server.setup(), false);
    let mut await_seats = |count: usize| -> Result<()> {
        let started = Instant::now();
        while observer.snapshot()?.pools.values().map(|pool| pool.running + pool.queued).sum::<usize>()
            < count
        {
            ensure!(started.elapsed() < Duration::from_secs(60), "the queue did not fill");
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    };
    let holder = with_run(server).arg("cat").stdin(Stdio::piped()).spawn()?;
    await_seats(1)?;
    let waiters = start_all(with_run(server).arg("/bin/true"), count)?;
    await_seats(count + 1)?;
    Ok((holder, waiters))
}

/// The CPU time of one clone over HTTP in protocol 2, which is three requests, as the mean of many.
fn tiny_http_clones(bench: &Bench, server: &Server, backend: &Path, repo: &Repo) -> Result<f64> {
    let bodies = [String::new(), "0014command=ls-refs\n0000".into(), repo.clone_request_in_protocol_2()];
    let mut requests = Vec::new();
    for (number, body) in bodies.iter().enumerate() {
        let (mut request, input) = (server.command(backend), bench.rig.path(&format!("body{number}")));
        fs::write(&input, body)?;
        let (method, path) =
            if body.is_empty() { ("GET", "/info/refs") } else { ("POST", "/git-upload-pack") };
        request.env("GIT_PROJECT_ROOT", &repo.path).env("CONTENT_LENGTH", body.len().to_string()).envs([
            ("REQUEST_METHOD", method),
            ("PATH_INFO", path),
            ("QUERY_STRING", "service=git-upload-pack"),
            ("CONTENT_TYPE", "application/x-git-upload-pack-request"),
            ("HTTP_GIT_PROTOCOL", "version=2"),
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REMOTE_ADDR", "192.0.2.1"),
        ]);
        requests.push((request, input));
    }
    let before = children_cpu();
    for _ in 0..CLONES {
        for (request, input) in &mut requests {
            timed(request.stdin(fs::File::open(input)?))?;
        }
    }
    Ok((children_cpu() - before).as_secs_f64() / f64::from(CLONES))
}

/// The time under the lock is that of all processes, less what the queue takes at rest in as long.
fn beside_a_queue(bench: &Bench) -> Result<()> {
    let tiny = bench.rig.path("tiny-http.git");
    sample::make(&bench.rig.git, &tiny, 6)?;
    let repo = Repo::at(&bench.rig, tiny)?;
    let gits_own = Path::new(&git(&bench.rig.git, &repo.path, &["--exec-path"])?).join("git-http-backend");
    let plain = tiny_http_clones(bench, &Server::new(bench, &Contender::plain())?, &gits_own, &repo)?;
    let backend = bench.rig.path("shims/git-http-backend");
    std::os::unix::fs::symlink(&bench.binary, &backend)?;
    let mut figures = Vec::new();
    report::table("A tiny clone over HTTP", &["Waiters", "CPU, ms", "Under the lock, ms"]);
    report::row(["plain git", &format!("{:.2}", plain * 1e3), ""]);
    for count in [0, 4000] {
        let server = Server::new(bench, &Contender::with("", QUEUE_BESIDE_SMALL_WORK))?;
        let (mut holder, waiters) = fill_the_queue(&server, count)?;
        // Each waiter has its first notice to give, after two seconds.
        std::thread::sleep(Duration::from_secs(if count == 0 { 0 } else { 8 }));
        let mut observer = Observer::new(server.setup(), false);
        let (at_first, started) = (observer.snapshot()?.locked_seconds, Instant::now());
        let cpu = tiny_http_clones(bench, &server, &backend, &repo)?;
        let (at_last, taken) = (observer.snapshot()?.locked_seconds, started.elapsed());
        std::thread::sleep(taken);
        let at_rest = observer.snapshot()?.locked_seconds - at_last;
        let locked = (at_last - at_first - at_rest) / f64::from(CLONES);
        report::row([count.to_string(), format!("{:.2}", cpu * 1e3), format!("{:.3}", locked * 1e3)]);
        figures.push((cpu, locked));
        holder.wait()?;
        wait_all(waiters)?;
    }
    println!();
    let [(cpu, locked), (cpu_beside, locked_beside)] = [figures[0], figures[1]];
    target("under the lock with 4,000 waiters, to none", locked_beside / locked, 0.0..=1.5);
    target("plain git's CPU time, to that under the lock", plain / locked, 64.0..=f64::INFINITY);
    target("CPU time with 4,000 waiters, to none", cpu_beside / cpu, 0.0..=1.1);
    Ok(())
}

fn long_queue(bench: &Bench) -> Result<()> {
    let (mut rest, mut views, mut drains) = ((f64::NAN, f64::NAN), Vec::new(), [Vec::new(), Vec::new()]);
    // The short drain takes a tenth of a second, and so needs more runs than the workloads do.
    for repeat in 0..3 * bench.options.repeats {
        for (count, drains) in [200, 2000].into_iter().zip(&mut drains) {
            let server = Server::new(bench, &Contender::with("", ONE_TICKET))?;
            let (mut holder, waiters) = fill_the_queue(&server, count)?;
            if count == 2000 && repeat == 0 {
                rest = at_rest(&waiters);
                for view in ["status", "metrics", "health"] {
                    views.push(format!("{:.0}", timed(server.throttle().arg(view))? * 1e3));
                }
            }
            let started = Instant::now();
            holder.wait()?;
            wait_all(waiters)?;
            drains.push(started.elapsed().as_secs_f64());
        }
    }
    report::table("A long queue", &["Measure", "Result"]);
    report::row(["draining 200 waiters, s", &spread(&drains[0], 3)]);
    report::row(["draining 2,000 waiters, s", &spread(&drains[1], 3)]);
    report::row(["`status`, `metrics`, `health` with 2,000 waiters, ms", &views.join(", ")]);
    println!();
    let [short, long] = drains.map(median);
    target("draining 2,000, to 200", long / short, 0.0..=11.0);
    target("2,000 waiters at rest, % of a core", rest.0 * 100.0, 0.0..=2.0);
    target("the most private memory of a waiter, KiB", rest.1, 0.0..=512.0);
    Ok(())
}
