//! Measures the server from outside: every process below this one, also those that detach. The clients are threads, so
//! nothing that they use is counted.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{Signal, kill};
use nix::sys::time::TimeValLike;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, SysconfVar, getpid, sysconf};

/// The name of each thread that starts the server's programs.
pub const CLIENT_THREAD: &str = "client";
const PAUSE: Duration = Duration::from_millis(10);
/// A look takes a few microseconds for each process, so with this it stays under a tenth of one CPU.
const PAUSE_FOR_EACH_PROCESS: Duration = Duration::from_micros(60);

/// The anonymous memory of the whole server at one time.
pub struct Sample {
    pub at: Duration,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Usage {
    pub cpu_seconds: f64,
    pub memory: Vec<Sample>,
    /// The most memory that one connection's processes held.
    pub largest_job: u64,
    /// Whether the server had to be ended.
    pub is_cut_off: bool,
}

pub struct Clock {
    started: Instant,
    is_over: AtomicBool,
}

impl Clock {
    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// Whether the run has been given up, so that nothing more must be started.
    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }
}

/// The CPU seconds of all processes below this one that have ended and been waited for.
pub fn cpu_of_children() -> Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

/// Runs `clients` on another thread, and watches until they and all of the server's processes have ended. `show` is told
/// the memory in use after each look.
pub fn watch<T: Send>(
    patience: Duration,
    show: impl Fn(u64) -> Result<()>,
    clients: impl FnOnce(&Clock) -> Result<T> + Send,
) -> Result<(T, Usage)> {
    set_child_subreaper(true)?;
    let cpu_before = cpu_of_children()?;
    let clock = Clock { started: Instant::now(), is_over: AtomicBool::new(false) };
    let mut family = Family::new()?;
    let mut usage = Usage::default();
    let result = std::thread::scope(|scope| {
        let clients = scope.spawn(|| {
            // The watcher may have a higher priority, so that a flood does not blind it. The server must not inherit that.
            let _ = rustix::process::setpriority_process(None, 0);
            clients(&clock)
        });
        while !clients.is_finished() || has_orphans()? {
            family.find()?;
            let jobs = family.memory_of_each_job();
            let bytes = jobs.values().sum();
            usage.largest_job = jobs.into_values().fold(usage.largest_job, u64::max);
            usage.memory.push(Sample { at: clock.now(), bytes });
            show(bytes)?;
            reap_orphans()?;
            if clock.now() > patience {
                clock.is_over.store(true, Ordering::Relaxed);
                family.end();
            }
            std::thread::sleep(PAUSE.max(PAUSE_FOR_EACH_PROCESS * family.members().count() as u32));
        }
        clients.join().expect("a client panicked")
    })?;
    usage.cpu_seconds = cpu_of_children()? - cpu_before;
    usage.is_cut_off = clock.is_over();
    Ok((result, usage))
}

/// The kernel gives orphans to a subreaper's first thread, and no client runs on that.
fn orphans() -> Result<Vec<Pid>> {
    let list = fs::read_to_string(format!("/proc/self/task/{}/children", getpid()))?;
    list.split_whitespace().map(|pid| Ok(Pid::from_raw(pid.parse()?))).collect()
}

fn has_orphans() -> Result<bool> {
    Ok(!orphans()?.is_empty())
}

fn reap_orphans() -> Result<()> {
    orphans()?.into_iter().try_for_each(|orphan| Ok(waitpid(orphan, Some(WaitPidFlag::WNOHANG)).map(drop)?))
}

struct Member {
    /// Its ancestor that is a child of this process.
    job: Pid,
    /// Reading an open file again costs far less than opening it.
    statm: File,
}

struct Family {
    /// Every process on the machine, with `None` for one that is not the server's.
    known: HashMap<Pid, Option<Member>>,
    page_bytes: u64,
}

impl Family {
    fn new() -> Result<Self> {
        let page_bytes = sysconf(SysconfVar::PAGE_SIZE)?.context("no page size")? as u64;
        Ok(Self { known: HashMap::new(), page_bytes })
    }

    fn members(&self) -> impl Iterator<Item = (Pid, &Member)> {
        self.known.iter().filter_map(|(&pid, member)| Some((pid, member.as_ref()?)))
    }

    fn find(&mut self) -> Result<()> {
        let entries = fs::read_dir("/proc")?.flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw);
        let mut earlier = std::mem::take(&mut self.known);
        let mut newcomers = Vec::new();
        for pid in pids {
            match earlier.remove(&pid) {
                Some(member) => _ = self.known.insert(pid, member),
                None => newcomers.push(pid),
            }
        }
        for pid in newcomers {
            self.meet(pid);
        }
        Ok(())
    }

    /// A process whose place is not yet clear is left for the next look.
    fn meet(&mut self, pid: Pid) -> Option<()> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, fields) = stat.split_once(" (")?.1.rsplit_once(") ")?;
        let parent = Pid::from_raw(fields.split(' ').nth(1)?.parse().ok()?);
        let job = match parent {
            // Until its `exec`, a client's child shares the memory of this process.
            _ if parent == getpid() && name == CLIENT_THREAD => return None,
            _ if parent == getpid() => Some(pid),
            _ if parent.as_raw() == 0 => None,
            _ => self.known.get(&parent)?.as_ref().map(|parent| parent.job),
        };
        let member = match job {
            Some(job) => Some(Member { job, statm: File::open(format!("/proc/{pid}/statm")).ok()? }),
            None => None,
        };
        self.known.insert(pid, member);
        Some(())
    }

    fn memory_of_each_job(&self) -> HashMap<Pid, u64> {
        let mut jobs = HashMap::new();
        for (_, member) in self.members() {
            *jobs.entry(member.job).or_default() += member.anonymous_pages().unwrap_or(0) * self.page_bytes;
        }
        jobs
    }

    fn end(&self) {
        for (pid, _) in self.members() {
            let _ = kill(pid, Signal::SIGKILL);
        }
    }
}

impl Member {
    fn anonymous_pages(&self) -> Option<u64> {
        let mut buffer = [0; 128];
        let length = self.statm.read_at(&mut buffer, 0).ok()?;
        let mut pages = str::from_utf8(&buffer[..length]).ok()?.split(' ').skip(1).map(str::parse::<u64>);
        let (resident, of_files) = (pages.next()?.ok()?, pages.next()?.ok()?);
        resident.checked_sub(of_files)
    }
}
