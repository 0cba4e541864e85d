use std::fs::File;
use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};

use git_throttle::host::process::family;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use super::{has, lacks, read, read_so_far, until};

/// A process in a group of its own. The group is killed when this is dropped.
pub struct Process {
    pub child: Child,
    name: String,
    out: NamedTempFile,
    err: NamedTempFile,
}

#[derive(Debug, PartialEq)]
pub struct Finished {
    /// 128 and up for a signal.
    pub code: i32,
    pub out: String,
    pub err: String,
}

pub trait Run {
    /// With a pipe for input, and files for output.
    fn start(&mut self) -> Process;
    /// With a pipe for output too, which nobody reads unless the test does.
    fn start_piped(&mut self) -> Process;

    #[track_caller]
    fn finish(&mut self) -> Finished {
        self.start().finish()
    }

    /// Its output; it must succeed.
    #[track_caller]
    fn ok(&mut self) -> String {
        self.finish().ok()
    }

    #[track_caller]
    fn fed(&mut self, input: impl AsRef<[u8]>) -> Finished {
        let mut process = self.start();
        let _ = process.child.stdin.as_mut().unwrap().write_all(input.as_ref());
        process.finish()
    }
}

fn start(command: &mut Command, piped: bool) -> Process {
    let (out, err) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
    let file = |file: &NamedTempFile| Stdio::from(File::options().append(true).open(file.path()).unwrap());
    command.process_group(0).stdin(Stdio::piped()).stderr(file(&err));
    command.stdout(if piped { Stdio::piped() } else { file(&out) });
    let name = format!("{:?} {:?}", command.get_program(), command.get_args().take(8).collect::<Vec<_>>());
    Process { child: command.spawn().expect(&name), name, out, err }
}

impl Run for Command {
    fn start(&mut self) -> Process {
        start(self, false)
    }

    fn start_piped(&mut self) -> Process {
        start(self, true)
    }
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn out(&self) -> String {
        read(self.out.path())
    }

    pub fn err(&self) -> String {
        read(self.err.path())
    }

    pub fn send(&mut self, input: impl AsRef<[u8]>) {
        self.child.stdin.as_mut().unwrap().write_all(input.as_ref()).unwrap();
    }

    /// Whether a job of [`super::Sandbox::job`] has got its ticket.
    pub fn is_in(&self) -> bool {
        self.out().starts_with("in")
    }

    #[track_caller]
    pub fn await_in(&self) {
        until("a job gets its ticket", || self.is_in());
    }

    pub fn signal(&self, number: Signal) {
        signal(self.pid(), number);
    }

    pub fn signal_group(&self, number: Signal) {
        killpg(Pid::from_raw(self.pid() as i32), number).unwrap();
    }

    /// Closes its input, and waits for it.
    #[track_caller]
    pub fn finish(&mut self) -> Finished {
        self.child.stdin.take();
        self.wait()
    }

    #[track_caller]
    pub fn wait(&mut self) -> Finished {
        // It stays a zombie until the drop, so that its group's id cannot be reused before the kill.
        let flags = nix::sys::wait::WaitPidFlag::WEXITED | nix::sys::wait::WaitPidFlag::WNOWAIT;
        until(&format!("{} ends", self.name), || !alive(self.pid()));
        let code =
            match nix::sys::wait::waitid(nix::sys::wait::Id::Pid(Pid::from_raw(self.pid() as i32)), flags) {
                Ok(nix::sys::wait::WaitStatus::Exited(_, code)) => code,
                Ok(nix::sys::wait::WaitStatus::Signaled(_, number, _)) => 128 + number as i32,
                _ => self.child.wait().unwrap().into_raw(),
            };
        Finished { code, out: self.out(), err: self.err() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.pid() as i32), Signal::SIGKILL);
        let _ = self.child.wait();
        if std::thread::panicking() && !self.err().is_empty() {
            let _ = writeln!(std::io::stderr(), "{} said:\n{}", self.name, self.err());
        }
    }
}

impl Finished {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:#?}");
        self.out
    }

    /// A git client has failed, and its user can read why.
    #[track_caller]
    pub fn was_refused(&self) {
        assert_ne!(self.code, 0, "{self:#?}");
        has(&self.err, "the server is busy (");
        has(&self.err, "; retry in ");
        lacks(&self.err, "corrupt");
    }
}

pub fn signal(pid: u32, number: Signal) {
    kill(Pid::from_raw(pid as i32), number).unwrap();
}

pub fn state_of(pid: u32) -> Option<char> {
    read_so_far(format!("/proc/{pid}/stat")).rsplit_once(") ")?.1.chars().next()
}

pub fn alive(pid: u32) -> bool {
    state_of(pid).is_some_and(|state| state != 'Z' && state != 'X')
}

/// Waits for a process below `root` whose command line, with spaces between its words, has `part`.
/// Of several, it is the deepest.
#[track_caller]
pub fn descendant(root: u32, part: &str) -> u32 {
    let mut found = None;
    until(&format!("{part} starts"), || {
        let mut below = family(root).unwrap_or_default().into_iter().skip(1);
        found =
            below.rfind(|pid| read_so_far(format!("/proc/{pid}/cmdline")).replace('\0', " ").contains(part));
        found.is_some()
    });
    found.unwrap()
}
