//! A server's processes: which of them starts git, and whether it has read its present config.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::accounts::Accounts;
use super::inspect;
use super::procfs::slurp;
use super::servers::{Server, Software, cgi_programs, config_option, web_files};
use super::sshd::{SshdConfig, SshdSettings};
use super::systemd::{self, Unit};
use super::tools::{output_of, tool};
use super::{nginx, process, programs};
use crate::sys::clock::last_written;
use crate::sys::trust::ensure_only_root_can_change;

const APACHE_PID_FILES: [&str; 2] = ["/run/apache2/apache2.pid", "/run/httpd/httpd.pid"];
/// A forge may write to its own config for this long after it has started.
const FORGE_STARTS: Duration = Duration::from_secs(60);
const FCGIWRAP_STARTS: Duration = Duration::from_secs(5);

/// The process that starts git for a service; `None` if it is not running.
pub fn worker(server: &Server) -> Option<u32> {
    let uid = Accounts::read().named(&server.account)?.uid;
    let own = |found: Vec<u32>| found.into_iter().filter(move |&pid| inspect::uid(pid) == Some(uid));
    match server.software {
        Software::Ssh | Software::Gitolite => None,
        Software::Gitea => own(programs::named(&programs::FORGES)).find(|&pid| {
            inspect::listens(pid)
                && config_option(&process::command(pid)).is_none_or(|file| file == server.file)
        }),
        Software::Nginx => own(programs::named(cgi_programs(server.software))).next(),
        // After a reload, its older children only finish their requests.
        Software::Apache => own(programs::named(cgi_programs(server.software))).next_back(),
    }
}

/// Like [`worker`], but if fcgiwrap waits for a first connection before it starts, this makes that connection.
pub fn woken_worker(server: &Server) -> Option<u32> {
    let socket = || nginx::backends().into_iter().find(|backend| backend.file == server.file)?.socket;
    let is_waking = server.software == Software::Nginx
        && worker(server).is_none()
        && socket().is_some_and(|socket| UnixStream::connect(socket).is_ok());
    let started = Instant::now();
    while is_waking && worker(server).is_none() && started.elapsed() < FCGIWRAP_STARTS {
        std::thread::sleep(Duration::from_millis(50));
    }
    worker(server)
}

/// The first process of sshd, nginx or Apache, which root has started.
pub fn master(software: Software) -> Option<u32> {
    let is_roots = |pid: &u32| inspect::uid(*pid) == Some(0);
    match software {
        Software::Nginx => programs::named(&["nginx"]).into_iter().find(is_roots),
        Software::Apache => programs::named(cgi_programs(software)).into_iter().find(is_roots),
        _ => {
            let pid = slurp(sshd_pid_file()?)?.trim().parse().ok().filter(is_roots)?;
            programs::named(&["sshd"]).contains(&pid).then_some(pid)
        }
    }
}

/// The unit in whose sandbox a service starts git.
pub fn unit(server: &Server) -> Option<Unit> {
    let (pid, usual): (Option<u32>, &[&str]) = match server.software {
        Software::Ssh | Software::Gitolite => return None,
        Software::Gitea => (worker(server), &["gitea", "forgejo"]),
        Software::Nginx => (worker(server), &["fcgiwrap"]),
        Software::Apache => (master(Software::Apache), &["apache2", "httpd"]),
    };
    pid.map_or_else(|| Unit::named(usual), Unit::of)
}

/// After a reload, nginx's old workers go on accepting for a moment after the new ones have started.
fn oldest_accepting_nginx() -> Option<u32> {
    let master = master(Software::Nginx)?;
    let is_accepting = |pid: &u32| {
        process::parent(*pid) == Some(master) && !process::command(*pid).join(" ").contains("shutting down")
    };
    programs::named(&["nginx"]).into_iter().find(is_accepting).or(Some(master))
}

fn sshd_pid_file() -> Option<PathBuf> {
    SshdSettings::ask("root").ok()?.pid_file()
}

/// Whether the config of sshd, nginx or Apache has changed since it read that. Each reload leaves a trace: sshd and Apache
/// write their pid files, and nginx starts new workers.
pub fn master_is_stale(software: Software) -> bool {
    let (loaded, changed) = match software {
        Software::Nginx => (oldest_accepting_nginx().and_then(process::start_time), nginx::changed()),
        Software::Apache => (
            master(software).and_then(|_| APACHE_PID_FILES.into_iter().find_map(last_written)),
            web_files(software).iter().filter_map(|(file, _)| last_written(file)).max(),
        ),
        _ => (
            master(software).and_then(|_| last_written(sshd_pid_file()?)),
            SshdConfig::read().and_then(|sshd| sshd.changed),
        ),
    };
    loaded.is_some() && changed > loaded
}

/// Whether the config that says how the server runs git has changed since the running server read it.
pub fn is_stale(server: &Server) -> bool {
    match server.software {
        Software::Gitolite => false,
        Software::Ssh => {
            SshdConfig::read().is_some_and(|sshd| sshd.leads_to_us(&server.account))
                && master_is_stale(Software::Ssh)
        }
        Software::Gitea => {
            let loaded = worker(server).and_then(process::start_time);
            loaded.is_some() && forge_config_changed(&server.file) > loaded
        }
        software => master_is_stale(software),
    }
}

/// The script by which a running forge has been started, on a host that has no systemd.
pub fn init_script_of_forge() -> Option<PathBuf> {
    let runs_it = |script: &PathBuf| {
        ensure_only_root_can_change(script).is_ok() && output_of(tool(script).arg("status")).is_ok()
    };
    let mut scripts = programs::FORGES.into_iter().map(|name| Path::new("/etc/init.d").join(name));
    if systemd::is_running() { None } else { scripts.find(runs_it) }
}

/// The fetches that have yet to call `executable` back for their packs.
pub fn fetches_that_need(executable: &Path) -> Vec<u32> {
    let needs_it = |&pid: &u32| {
        let has_our_hook = process::variable(pid, "GIT_CONFIG_PARAMETERS")
            .is_some_and(|settings| settings.contains(&*executable.to_string_lossy()));
        let is_a_waiter = inspect::executable(pid).is_some_and(|file| file == executable);
        // A meter leaves a child that has ended.
        let is_alone = |family: Vec<u32>| family.into_iter().skip(1).all(process::is_zombie);
        is_a_waiter || has_our_hook && process::family(pid).is_some_and(is_alone)
    };
    process::of_this_host().filter(|&pid| process::is_upload_pack(pid)).filter(needs_it).collect()
}

/// A forge writes into the file, whereas `enable` and most editors put a new file in its place.
fn forge_config_changed(file: &Path) -> Option<SystemTime> {
    let written = last_written(file)?;
    let replaced = file.metadata().ok()?.created().unwrap_or(written - Duration::from_secs(2));
    Some(replaced.max(written - FORGE_STARTS))
}
