//! Single processes and their families, from `/proc`.

use std::fmt::Display;
use std::fs;
use std::num::NonZeroU32;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::{Pid, SysconfVar, getppid, sysconf};

use super::procfs::{field, slurp};
use super::system::boot_id;
use crate::text::fingerprint;

const MAX_GENERATIONS: usize = 256;
const MAX_FAMILY: usize = 4096;

pub(super) struct Stat {
    pub state: char,
    pub parent: u32,
    /// Whether it is one of our processes, which has not become git.
    pub is_ours: bool,
    pub page_faults: u64,
    pub own_ticks: u64,
    pub reaped_ticks: u64,
    pub threads: u32,
    /// In clock ticks since the boot.
    pub started: u64,
}

impl Stat {
    /// The process's own CPU time, to the nanosecond, and that of the children it has waited for, to the clock tick.
    pub fn cpu_time(&self, pid: u32) -> Duration {
        let tick = tick();
        let own = clock_getcpuclockid(Pid::from_raw(pid as i32)).and_then(|clock| clock.now());
        own.map_or(tick * self.own_ticks as u32, Duration::from) + tick * self.reaped_ticks as u32
    }
}

fn tick() -> Duration {
    Duration::from_secs(1) / sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100) as u32
}

/// `process` names a folder in `/proc`.
pub(super) fn stat(process: impl Display) -> Option<Stat> {
    let text = slurp(format!("/proc/{process}/stat"))?;
    // The command name before this may itself hold spaces and brackets.
    let (name, rest) = text.rsplit_once(") ")?;
    let fields: Vec<&str> = rest.split(' ').take(20).collect();
    let sum = |first: usize, second: usize| {
        Some(fields.get(first)?.parse::<u64>().ok()? + fields.get(second)?.parse::<u64>().ok()?)
    };
    Some(Stat {
        state: fields.first()?.chars().next()?,
        parent: fields.get(1)?.parse().ok()?,
        is_ours: name.ends_with("(git-throttle"),
        page_faults: sum(7, 9)?,
        own_ticks: sum(11, 12)?,
        reaped_ticks: sum(13, 14)?,
        threads: fields.get(17)?.parse().ok()?,
        started: fields.get(19)?.parse().ok()?,
    })
}

pub fn started(pid: u32) -> Option<u64> {
    Some(stat(pid)?.started)
}

/// A digest of when a live process started, of this boot and of our PID namespace. With the process id, it names one
/// process for good. `process` is a process id, or `self`.
pub fn birth(process: impl Display) -> Option<NonZeroU32> {
    let started = stat(process).filter(|stat| !matches!(stat.state, 'Z' | 'X'))?.started;
    let boot = boot_id(Path::new("/proc"))?;
    let namespace = fs::metadata("/proc/self/ns/pid").ok()?.ino();
    NonZeroU32::new(fingerprint(format!("{started} {boot} {namespace}").as_bytes()) as u32)
}

pub fn all() -> Vec<u32> {
    numbers_in("/proc")
}

/// The processes that we may look into, but for those in containers.
pub fn of_this_host() -> impl Iterator<Item = u32> {
    let signs = |process: &str| {
        ["root", "ns/pid"].map(|name| {
            fs::metadata(format!("/proc/{process}/{name}")).ok().map(|status| (status.dev(), status.ino()))
        })
    };
    let own = signs("self");
    all().into_iter().filter(move |pid| signs(&pid.to_string()) == own)
}

/// This asks the first thread. For the whole process the kernel visits every thread, and a forge has one for each waiter.
pub fn parent(pid: u32) -> Option<u32> {
    Some(stat(format_args!("{pid}/task/{pid}"))?.parent)
}

/// When the process started, by the wall clock and rounded up to the clock tick.
pub fn start_time(pid: u32) -> Option<SystemTime> {
    let uptime = Duration::from(ClockId::CLOCK_BOOTTIME.now().ok()?);
    Some(SystemTime::now() - uptime.saturating_sub(tick().mul_f64((started(pid)? + 1) as f64)))
}

fn numbers_in(folder: &str) -> Vec<u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// A variable as the process was given it at its last `exec`.
pub fn variable(pid: u32, name: &str) -> Option<String> {
    let all = slurp(format!("/proc/{pid}/environ"))?;
    all.split('\0').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('=')).map(str::to_owned)
}

/// The name of the file that the process last executed, cut to 15 bytes. For a script, that is the script's name and not
/// the interpreter's.
pub fn executed_name(pid: u32) -> Option<String> {
    Some(slurp(format!("/proc/{pid}/comm"))?.trim_end().to_owned())
}

/// This process and its ancestors, nearest first, and whether the line could be followed to its top.
pub fn ancestors() -> (Vec<u32>, bool) {
    let mut line = vec![std::process::id()];
    let mut pid = getppid().as_raw() as u32;
    while pid != 0 && line.len() < MAX_GENERATIONS {
        line.push(pid);
        match parent(pid) {
            Some(parent) => pid = parent,
            None => return (line, false),
        }
    }
    (line, true)
}

/// The `upload-pack` whose hook `pid` is; a shell or a wrapper script may stand between them.
pub fn upload_pack_above(pid: u32) -> Option<u32> {
    let ancestors = std::iter::successors(Some(pid), |&pid| parent(pid));
    ancestors.skip(1).take(4).find(|&pid| is_upload_pack(pid))
}

/// The words of a process's command line, the first without its folder.
pub fn command(pid: u32) -> Vec<String> {
    let line = slurp(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let (program, arguments) = line.split_once('\0').unwrap_or((&line, ""));
    program.rsplit('/').take(1).chain(arguments.split('\0')).map(str::to_owned).collect()
}

/// This goes by the command line, so a shim that has yet to become git counts too.
fn runs(command: &[String], service: &str) -> bool {
    command[0].strip_prefix("git-") == Some(service)
        || command[0] == "git" && command.iter().any(|word| word == service)
}

pub fn is_upload_pack(pid: u32) -> bool {
    runs(&command(pid), "upload-pack")
}

pub fn is_receive_pack(pid: u32) -> bool {
    runs(&command(pid), "receive-pack")
}

pub fn is_upload_archive(pid: u32) -> bool {
    runs(&command(pid), "upload-archive")
}

pub fn is_service(pid: u32) -> bool {
    let command = command(pid);
    runs(&command, "upload-pack") || runs(&command, "receive-pack")
}

/// Whether the process is git, or one of its helper programs.
pub fn is_git(pid: u32) -> bool {
    let program = command(pid).swap_remove(0);
    program == "git" || program.starts_with("git-") && !program.starts_with("git-throttle")
}

/// Whether the process is git, other than `receive-pack`. That one runs the operator's hooks, which may start anything.
pub(super) fn is_git_worker(pid: u32) -> bool {
    is_git(pid) && !is_receive_pack(pid) && !is_ours(pid)
}

/// Whether `pid` is one of our processes that stays on beside git.
pub(super) fn is_ours(pid: u32) -> bool {
    stat(pid).is_some_and(|stat| stat.is_ours)
}

/// If this process was started by a git client such as `git push`, the program that started that client.
pub fn program_behind_git_client() -> Option<String> {
    let ancestors = std::iter::successors(Some(getppid().as_raw() as u32), |&pid| parent(pid));
    let mut programs = ancestors.map(|pid| command(pid).swap_remove(0)).filter(|name| name != "sh");
    if programs.next()? != "git" {
        return None;
    }
    programs.find(|name| name != "git")
}

pub fn is_stopped(pid: u32) -> bool {
    stat(pid).is_some_and(|stat| matches!(stat.state, 'T' | 't'))
}

/// Whether the process is a runner that holds its child.
pub fn holds_a_child(pid: u32) -> bool {
    !is_stopped(pid) && children(pid).is_some_and(|children| children.into_iter().any(is_stopped))
}

pub fn is_zombie(pid: u32) -> bool {
    stat(pid).is_some_and(|stat| stat.state == 'Z')
}

pub fn cpu_time(pid: u32) -> Option<Duration> {
    Some(stat(pid)?.cpu_time(pid))
}

/// The CPU time of the process alone, and with the children that it has waited for.
pub fn cpu_times(pid: u32) -> Option<[Duration; 2]> {
    let stat = stat(pid)?;
    let all = stat.cpu_time(pid);
    Some([all - tick() * stat.reaped_ticks as u32, all])
}

/// The bytes written by the children that this process has waited for, and by theirs. It must have started no thread.
pub fn bytes_written_by_children() -> Option<u64> {
    let [all, own] =
        ["self", "thread-self"].map(|whose| field(&slurp(format!("/proc/{whose}/io"))?, "wchar"));
    all?.checked_sub(own?)
}

/// Whether the process has a lock of the kernel's, or has a lock file open, or cannot be looked into. What it has inherited
/// from this process does not count.
pub fn holds_a_lock(pid: u32) -> bool {
    let is_a_lock = |number: u32| {
        let [theirs, ours] = [pid.to_string(), "self".into()]
            .map(|whose| fs::read_link(format!("/proc/{whose}/fd/{number}")).ok());
        let is_locked =
            || slurp(format!("/proc/{pid}/fdinfo/{number}")).is_some_and(|text| text.contains("\nlock:"));
        theirs != ours
            && (theirs.is_some_and(|file| file.extension().is_some_and(|end| end == "lock")) || is_locked())
    };
    fs::read_dir(format!("/proc/{pid}/fd")).is_err() && stat(pid).is_some_and(|stat| stat.state != 'Z')
        || numbers_in(&format!("/proc/{pid}/fd")).into_iter().any(is_a_lock)
}

pub fn bytes_read(pid: u32) -> Option<u64> {
    field(&slurp(format!("/proc/{pid}/io"))?, "rchar")
}

/// Whether the process sleeps in a read of its input, as far as the kernel says.
pub fn waits_for_input(pid: u32) -> bool {
    if let Some(call) = slurp(format!("/proc/{pid}/syscall")) {
        return call.starts_with(&format!("{} 0x0 ", libc::SYS_read));
    }
    // Reading `syscall` needs the right to trace the process. Only a read sleeps in these kernel functions.
    let places = ["pipe_read", "unix_stream_read", "unix_stream_data_wait", "sk_wait_data"];
    slurp(format!("/proc/{pid}/wchan")).is_some_and(|found| places.iter().any(|place| found.contains(place)))
}

pub(super) fn threads(pid: u32) -> Vec<u32> {
    numbers_in(&format!("/proc/{pid}/task"))
}

pub(super) fn thread_state(pid: u32, thread: u32) -> Option<char> {
    Some(stat(format_args!("{pid}/task/{thread}"))?.state)
}

/// `None` if the kernel does not list children. It lists them by the thread that started them.
pub(super) fn children(pid: u32) -> Option<Vec<u32>> {
    let lists =
        threads(pid).into_iter().filter_map(|thread| slurp(format!("/proc/{pid}/task/{thread}/children")));
    Some(lists.reduce(|a, b| a + &b)?.split_whitespace().filter_map(|child| child.parse().ok()).collect())
}

/// `root` and its descendants; `None` if the kernel does not list children.
pub fn family(root: u32) -> Option<Vec<u32>> {
    let mut family = vec![root];
    family.extend(children(root)?);
    let mut next = 1;
    while next < family.len().min(MAX_FAMILY) {
        family.extend(children(family[next]).unwrap_or_default());
        next += 1;
    }
    Some(family)
}

/// What a process and its descendants have used.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub processes: usize,
    pub cpu_seconds: f64,
    /// Anonymous memory: mapped packs are page cache, and shared besides.
    pub memory_bytes: u64,
    /// Whether the first thread of one of them is running, or waiting for a CPU.
    pub is_runnable: bool,
}

/// From the text of a `status` file.
pub(super) fn anonymous_memory(status: &str) -> u64 {
    field(status, "RssAnon").unwrap_or(0) * 1024
}

pub fn usage(root: u32) -> Option<Usage> {
    let family = family(root)?;
    let statuses: Vec<String> =
        family.iter().filter_map(|pid| slurp(format!("/proc/{pid}/status"))).collect();
    Some(Usage {
        processes: family.len(),
        cpu_seconds: family.iter().filter_map(|&pid| Some(cpu_time(pid)?.as_secs_f64())).sum(),
        memory_bytes: statuses.iter().map(|status| anonymous_memory(status)).sum(),
        is_runnable: statuses.iter().any(|status| status.contains("\nState:\tR")),
    })
}
