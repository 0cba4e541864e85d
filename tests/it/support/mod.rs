mod guest;
mod machine;
mod process;
mod sandbox;
mod terminal;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use guest::Guest;
pub use machine::Machine;
pub use nix::sys::signal::Signal;
pub use process::{Finished, Process, Run, alive, descendant, signal, state_of};
pub use sandbox::{Sandbox, fixed, gits};
pub use terminal::Terminal;

pub const BINARY: &str = env!("CARGO_BIN_EXE_git-throttle");
/// Always runnable, and yet no burden to other tests.
pub const SPIN: &str = "exec nice -n 19 sh -c 'until [ ! -d $HOME ] || [ -e $HOME/stop ]; do :; done'";
/// Some tenths of a second of CPU time.
pub const BURN: &str = "head -c 100000000 /dev/zero | sha256sum >/dev/null";
/// Debian's launcher lacks some of its own libraries.
pub const JGIT: &str = "JGIT_CLASSPATH=$(printf '/usr/share/java/%s.jar:' org.eclipse.jgit.lfs org.eclipse.jgit.http.apache \
    httpclient httpcore commons-logging) jgit";
pub const NEWEST_GIT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/newest-git/bin/git");
pub const NEWEST_SSHD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/newest-ssh/bin/sshd");
const PATIENCE: Duration = Duration::from_secs(60);

pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

#[track_caller]
pub fn read(path: impl AsRef<Path>) -> String {
    assert!(path.as_ref().exists(), "{} is missing", path.as_ref().display());
    read_so_far(path)
}

/// For a file that may be yet to come, or may have gone with its process.
pub fn read_so_far(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Makes the folders above it too.
pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn has(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}

#[track_caller]
pub fn lacks(text: &str, part: &str) {
    assert!(!text.contains(part), "did not expect {part:?} in:\n{text}");
}

pub fn search_path() -> String {
    format!(
        "{}:/usr/sbin:/sbin:{}",
        std::env::var("PATH").unwrap(),
        project("target/tools/usr/bin").display()
    )
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&search_path()).map(|folder| folder.join(name)).find(|path| path.is_file())
}

/// Whether the kernel shares the CPU out by session here, so that there is a group to lower.
fn has_autogroups() -> bool {
    let script = "[ $(cat /proc/sys/kernel/sched_autogroup_enabled) = 1 ]; [ ! -e /sys/fs/cgroup/cpu.weight ]
        ! grep -qs cpu /sys/fs/cgroup/cgroup.subtree_control && ! grep -qE ':cpu(,cpuacct)?:/.' /proc/self/cgroup";
    std::process::Command::new("sh").args(["-ec", script]).finish().code == 0
}

/// Whether all `needs` are met; each is a program, `root` or `autogroups`. In CI they must be.
pub fn available(needs: &[&str]) -> bool {
    let met = |need: &str| match need {
        "root" => nix::unistd::geteuid().is_root(),
        "autogroups" => has_autogroups(),
        program => find_program(program).is_some(),
    };
    let Some(lacking) = needs.iter().find(|need| !met(need)) else { return true };
    let message =
        format!("{} needs {lacking}; run tests/run as root", std::thread::current().name().unwrap());
    assert!(std::env::var_os("CI").is_none(), "{message}");
    // Past the test harness, which hides what a passing test prints.
    let _ = writeln!(std::io::stderr(), "\n*** SKIPPED: {message} ***");
    false
}

macro_rules! needs {
    ($($need:expr),*) => {
        if !crate::support::available(&[$($need),*]) {
            return;
        }
    };
}
