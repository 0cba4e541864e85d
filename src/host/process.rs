//! Single processes and their families, from `/proc`.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;

use nix::unistd::{SysconfVar, getppid, sysconf};

use super::{field, slurp};
use crate::sys::fd;
use crate::text::fingerprint;

const MAX_GENERATIONS: usize = 256;
const MAX_FAMILY: usize = 4096;

struct Stat {
    state: char,
    parent: u32,
    /// Its own and its reaped children's.
    cpu_ticks: u64,
}

fn stat(pid: u32) -> Option<Stat> {
    let text = slurp(format!("/proc/{pid}/stat"))?;
    // The command name before this may itself hold spaces and brackets.
    let fields: Vec<&str> = text.rsplit_once(") ")?.1.split(' ').take(15).collect();
    Some(Stat {
        state: fields.first()?.chars().next()?,
        parent: fields.get(1)?.parse().ok()?,
        cpu_ticks: fields.get(11..15)?.iter().filter_map(|ticks| ticks.parse::<u64>().ok()).sum(),
    })
}

/// This process and its ancestors, nearest first, and whether the line could be followed to its top.
pub fn lineage() -> (Vec<u32>, bool) {
    let mut line = vec![std::process::id()];
    let mut pid = getppid().as_raw() as u32;
    while pid != 0 && line.len() < MAX_GENERATIONS {
        line.push(pid);
        match stat(pid) {
            Some(stat) => pid = stat.parent,
            None => return (line, false),
        }
    }
    (line, true)
}

/// The `upload-pack` whose hook `pid` is; a shell or a wrapper script may stand between them.
pub fn upload_pack_above(pid: u32) -> Option<u32> {
    let ancestors = std::iter::successors(Some(pid), |&pid| Some(stat(pid)?.parent));
    ancestors.skip(1).take(4).find(|&pid| is_upload_pack(pid))
}

/// By its command line, so a shim that has yet to become git counts too.
pub fn is_upload_pack(pid: u32) -> bool {
    let command = slurp(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    match command.split('\0').next().and_then(|path| path.rsplit('/').next()) {
        Some("git") => command.split('\0').any(|word| word == "upload-pack"),
        program => program == Some("git-upload-pack"),
    }
}

pub fn is_stopped(pid: u32) -> bool {
    stat(pid).is_some_and(|stat| matches!(stat.state, 'T' | 't'))
}

/// `root` and its descendants; `None` if the kernel does not list children.
pub fn family(root: u32) -> Option<Vec<u32>> {
    let children = |pid: u32| {
        let list = slurp(format!("/proc/{pid}/task/{pid}/children"))?;
        Some(list.split_whitespace().filter_map(|child| child.parse().ok()).collect::<Vec<u32>>())
    };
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
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub cpu_seconds: f64,
    /// Anonymous memory: mapped packs are page cache, and shared besides.
    pub memory_bytes: u64,
}

fn anonymous_memory(pid: u32) -> Option<u64> {
    Some(field(&slurp(format!("/proc/{pid}/status"))?, "RssAnon")? * 1024)
}

pub fn usage(root: u32) -> Option<Usage> {
    let ticks_per_second = sysconf(SysconfVar::CLK_TCK).ok()?? as f64;
    let family = family(root)?;
    let ticks: u64 = family.iter().filter_map(|&pid| Some(stat(pid)?.cpu_ticks)).sum();
    let memory_bytes = family.iter().filter_map(|&pid| anonymous_memory(pid)).sum();
    Some(Usage { cpu_seconds: ticks as f64 / ticks_per_second, memory_bytes })
}

/// Tells whether families of processes have done anything.
#[derive(Default)]
pub struct MotionSensor {
    /// The kernel's TCP table, read at most once.
    sockets: Option<String>,
}

impl MotionSensor {
    /// A digest that changes whenever the family runs, moves a byte, or has a byte taken from it.
    pub fn motion(&mut self, root: u32) -> Option<u32> {
        let mut signs: Vec<u64> = vec![self.backlog(root).unwrap_or(0)];
        for pid in family(root)? {
            let Some(stat) = stat(pid) else { continue };
            // Byte counts are private to the account; switches are not, and no byte moves without one.
            let text = ["io", "status"]
                .map(|file| slurp(format!("/proc/{pid}/{file}")).unwrap_or_default())
                .concat();
            let counts =
                ["rchar", "wchar", "voluntary_ctxt_switches"].map(|name| field(&text, name).unwrap_or(0));
            signs.extend([u64::from(pid), stat.cpu_ticks].into_iter().chain(counts));
        }
        Some(fingerprint(bytemuck::cast_slice(&signs)) as u32)
    }

    /// Output that the client has yet to take. A slow reader lowers it long before the writer wakes.
    fn backlog(&mut self, pid: u32) -> Option<u64> {
        let path = format!("/proc/{pid}/fd/1");
        let target = fs::read_link(&path).ok()?.into_os_string().into_string().ok()?;
        if target.starts_with("pipe:") {
            let pipe = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()?;
            return Some(fd::unread(pipe)? as u64);
        }
        let inode = target.strip_prefix("socket:[")?.strip_suffix(']')?;
        let read =
            || ["/proc/net/tcp", "/proc/net/tcp6"].map(|file| slurp(file).unwrap_or_default()).concat();
        let mut sockets = self.sockets.get_or_insert_with(read).lines();
        let socket = sockets.find(|line| line.split_whitespace().nth(9) == Some(inode))?;
        u64::from_str_radix(socket.split_whitespace().nth(4)?.split(':').next()?, 16).ok()
    }
}
