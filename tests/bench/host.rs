//! The kinds of host, which differ in how they share the CPU between connections. Each is imitated with the kernel's
//! autogroups and no cgroup, and the benchmark then runs as an ordinary account.

use std::fs;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

const SWITCH: &str = "/proc/sys/kernel/sched_autogroup_enabled";

#[derive(Clone, Copy, PartialEq, ValueEnum, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Host {
    /// Each session is a group, whose weight we may lower
    Autogroups,
    /// A forge, a web server or a container: only niceness counts
    OneGroup,
    /// sshd under systemd: each connection has the same weight, whatever we do
    GroupPerConnection,
}

impl Host {
    /// For this process and all that it starts. It must have no other thread yet.
    pub fn imitate(self) -> Result<()> {
        ensure!(
            fs::read_to_string(SWITCH).is_ok_and(|text| text.trim() == "1"),
            "the kernel's autogroups are off"
        );
        if self != Self::Autogroups {
            hide_autogroups().context("only root can imitate this host")?;
        }
        if self == Self::OneGroup {
            nix::unistd::setsid().ok();
            disable_setsid()?;
        }
        Ok(())
    }
}

fn hide_autogroups() -> Result<()> {
    let off = tempfile::NamedTempFile::new()?;
    fs::write(&off, "0\n")?;
    fs::set_permissions(&off, std::os::unix::fs::PermissionsExt::from_mode(0o444))?;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
    Ok(mount(Some(off.path()), SWITCH, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
}

/// It then succeeds, and does nothing.
#[allow(unsafe_code)]
fn disable_setsid() -> Result<()> {
    let step = |code: u32, jf: u8, k: u32| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_setsid as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the kernel copies the program, which is alive for the call.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}
