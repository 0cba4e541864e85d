//! Becoming another program, forking, and hearing that a process has ended.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::OnceLock;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::Signal;
use nix::sys::time::TimeValLike;
use nix::unistd::{ForkResult, Gid, Pid, Uid};

use super::{fd, signal};

/// A program, ready to replace this process or to run as its child.
#[derive(Clone, Debug)]
pub struct Launch {
    pub program: PathBuf,
    /// Starts with the name that the program is called by.
    pub argv: Vec<OsString>,
    /// Changes to our own environment; `None` removes a variable.
    pub env: Vec<(&'static str, Option<OsString>)>,
}

impl Launch {
    /// `argv[0]` is looked up on PATH. `argv` must not be empty.
    pub fn of(argv: Vec<OsString>) -> Self {
        Self { program: PathBuf::from(&argv[0]), argv, env: Vec::new() }
    }

    /// Returns only on failure. Unlike `Command::exec`, it leaves signals as they were inherited.
    pub fn exec(&self) -> io::Error {
        let c_string = |text: &OsStr| CString::new(text.as_bytes());
        let argv: Result<Vec<CString>, _> = self.argv.iter().map(|word| c_string(word)).collect();
        let (Ok(program), Ok(argv)) = (c_string(self.program.as_os_str()), argv) else {
            return io::ErrorKind::InvalidInput.into();
        };
        for (name, value) in &self.env {
            match value {
                // SAFETY: a process that is about to exec has started no thread.
                Some(value) => unsafe { std::env::set_var(name, value) },
                // SAFETY: as above.
                None => unsafe { std::env::remove_var(name) },
            }
        }
        signal::unshield();
        let Err(errno) = nix::unistd::execvp(&program, &argv);
        signal::shield();
        errno.into()
    }

    /// The same program as a child that is killed if this process dies first.
    pub fn child(&self) -> Command {
        self.child_that_gets(Signal::SIGKILL)
    }

    /// The same program as a child that gets `signal` if this process dies first.
    pub fn child_that_gets(&self, signal: Signal) -> Command {
        let mut command = self.independent_child();
        // SAFETY: the closure makes one system call, and does not allocate.
        unsafe { command.pre_exec(move || Ok(nix::sys::prctl::set_pdeathsig(signal)?)) };
        command
    }

    /// The same program as a child that may outlive this process.
    pub fn independent_child(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.arg0(&self.argv[0]).args(&self.argv[1..]);
        for (name, value) in &self.env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        let prepare = || {
            signal::unshield();
            Ok(())
        };
        // SAFETY: the closure makes only async-signal-safe system calls, and does not allocate.
        unsafe { command.pre_exec(prepare) };
        command
    }
}

/// The exit status as a shell would report it.
pub fn shell_status(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).map_or(1, |code| code as u8)
}

/// Makes `command` start a process session of its own, or at least a process group where a sandbox allows no more.
pub fn in_own_session(command: &mut Command) {
    let prepare = || {
        let _ = nix::unistd::setsid();
        let _ = nix::unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0));
        Ok(())
    };
    // SAFETY: the closure makes only system calls, and does not allocate.
    unsafe { command.pre_exec(prepare) };
}

/// Makes a write fail that would take any one file of `command` past `bytes`. [`limit_file_size`] can change that.
pub fn with_file_size_limit(command: &mut Command, bytes: u64) {
    let prepare = move || {
        limit_file_size(0, bytes);
        signal::shield();
        Ok(())
    };
    // SAFETY: the closure makes only async-signal-safe system calls, and does not allocate.
    unsafe { command.pre_exec(prepare) };
}

/// Sets the file size limit of the child `pid`, or of this process if `pid` is 0.
pub fn limit_file_size(pid: u32, bytes: u64) {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};
    let maximum = getrlimit(Resource::Fsize).maximum;
    let current = Some(maximum.map_or(bytes, |maximum| bytes.min(maximum)));
    let _ = prlimit(Pid::from_raw(pid as i32), Resource::Fsize, Rlimit { current, maximum });
}

/// For root: starts `command` with another process's `mounts`, account and groups. That account may have chosen the
/// mounts, so nothing in them is run before the change of account, and no setuid program counts after it.
pub fn in_place_of(command: &mut Command, mounts: File, uid: Uid, gid: Gid, groups: Vec<Gid>) {
    let enter = move || {
        nix::sched::setns(&mounts, nix::sched::CloneFlags::CLONE_NEWNS)?;
        nix::sys::prctl::set_no_new_privs()?;
        nix::unistd::setgroups(&groups)?;
        nix::unistd::setgid(gid)?;
        Ok(nix::unistd::setuid(uid)?)
    };
    // SAFETY: the closure makes only system calls, and does not allocate.
    unsafe { command.pre_exec(enter) };
}

/// The path by which this process was started, before any symlink was followed.
pub fn started_as() -> Option<&'static Path> {
    // SAFETY: getauxval has no preconditions.
    let address = unsafe { libc::getauxval(libc::AT_EXECFN) } as *const libc::c_char;
    // SAFETY: the kernel puts a C string there, which lasts as long as the process.
    let path = (!address.is_null()).then(|| unsafe { CStr::from_ptr(address) })?;
    Some(Path::new(OsStr::from_bytes(path.to_bytes())))
}

/// Runs `work` in a copy of this process, which leads a session of its own and ends when `work` does.
/// The caller must have started no thread. The copy drops `ours` first; we get it back, with the copy's process id.
pub fn fork_session<T>(ours: T, work: impl FnOnce()) -> io::Result<(T, u32)> {
    // SAFETY: with one thread, no lock is held by anybody who would be missing from the child.
    if let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }? {
        return Ok((ours, child.as_raw() as u32));
    }
    drop(ours);
    let _ = nix::unistd::setsid();
    let status = i32::from(catch_unwind(AssertUnwindSafe(work)).is_err());
    // SAFETY: `_exit` has no preconditions, and keeps the child out of its parent's code.
    unsafe { libc::_exit(status) }
}

/// Runs `work` in a copy of this process that is not its child, and has none of its descriptors. So `work` must open
/// whatever it uses. Returns a child that ends at once, for which a caller that is soon gone need not wait.
pub fn detach(work: impl FnOnce()) -> io::Result<Pid> {
    let ((), child) = fork_session((), || {
        fd::let_go(&[fd::STDIN, fd::STDOUT, fd::STDERR]);
        let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let numbers: Vec<i32> = open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        for number in numbers.into_iter().filter(|&number| number > 2) {
            // Their owners are in the parent's frames, which this copy never returns to.
            let _ = nix::unistd::close(number);
        }
        let _ = fork_session((), work);
    })?;
    Ok(Pid::from_raw(child as i32))
}

/// Replaces standard input with a pipe, which a forked process fills from `source`.
pub fn feed_stdin(mut source: impl io::Read) -> io::Result<()> {
    let (output, mut input) = io::pipe()?;
    let (output, _) = fork_session(output, || {
        fd::let_go(&[fd::STDOUT, fd::STDERR]);
        let _ = io::copy(&mut source, &mut input);
    })?;
    Ok(nix::unistd::dup2_stdin(output)?)
}

/// A descriptor that becomes readable when `pid` has ended (Linux 5.3).
pub fn pidfd(pid: u32) -> io::Result<OwnedFd> {
    let pid = rustix::process::Pid::from_raw(pid as i32).ok_or(io::ErrorKind::InvalidInput)?;
    Ok(rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())?)
}

/// Sends `signal` to one process, never to a group.
pub fn send(pid: u32, signal: Signal) -> bool {
    i32::try_from(pid).is_ok_and(|pid| pid > 1 && nix::sys::signal::kill(Pid::from_raw(pid), signal).is_ok())
}

pub fn may_signal(pid: u32) -> bool {
    nix::sys::signal::kill(Pid::from_raw(pid as i32), None) != Err(nix::errno::Errno::EPERM)
}

/// Sends `signal` to the process that `pidfd` names.
pub fn send_through(pidfd: &OwnedFd, signal: Signal) {
    if let Some(signal) = rustix::process::Signal::from_named_raw(signal as i32) {
        let _ = rustix::process::pidfd_send_signal(pidfd, signal);
    }
}

fn cpu_of(who: UsageWho) -> Duration {
    let micros =
        getrusage(who).map_or(0, |usage| (usage.user_time() + usage.system_time()).num_microseconds());
    Duration::from_micros(micros as u64)
}

/// The CPU time of the children that this process has waited for, and of theirs.
pub fn children_cpu() -> Duration {
    cpu_of(UsageWho::RUSAGE_CHILDREN)
}

/// The kernel takes this call as its chance to preempt a process whose time slice has run out. So never make it under a lock.
pub fn own_cpu() -> Duration {
    cpu_of(UsageWho::RUSAGE_SELF)
}

/// What it took to start this process. The first call settles it.
pub fn cpu_to_start() -> Duration {
    static AT_FIRST: OnceLock<Duration> = OnceLock::new();
    *AT_FIRST.get_or_init(own_cpu)
}

pub fn family_cpu() -> Duration {
    own_cpu() + children_cpu()
}

/// The most resident memory of any one child that this process has waited for; `None` if there were none.
pub fn children_peak_memory() -> Option<u64> {
    Some(getrusage(UsageWho::RUSAGE_CHILDREN).ok()?.max_rss() as u64 * 1024).filter(|&bytes| bytes > 0)
}
