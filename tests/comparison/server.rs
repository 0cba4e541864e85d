//! One side's server: its folders, its config, and the commands that sshd or a web server would run.

use std::ffi::OsString;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tempfile::TempDir;

use super::draw::Draw;
use super::request::AGENT;
use super::{SCRATCH_PREFIX, Setting, git};

const GIT_CONFIG: &str = "[core]\nfsync = none\n[http]\nreceivePack = true\n\
    [uploadpack]\nallowFilter = true\nallowAnySHA1InWant = true\n[uploadarchive]\nallowUnreachable = true\n";

/// Stands for cgit or gitweb. Its query is a commit and a file.
const PAGE_PROGRAM: &str = r#"#!/bin/sh
printf 'Content-Type: text/plain\r\n\r\n'
export GIT_DIR="$GIT_PROJECT_ROOT${PATH_INFO%/*}"
commit=${QUERY_STRING%:*}
case ${PATH_INFO##*/} in
search) exec git log --oneline -S needle "$commit" ;;
log) exec git log --stat -n 300 "$commit" ;;
blame) exec git blame "$commit" -- "${QUERY_STRING#*:}" ;;
esac
"#;

/// The memory that the machine uses for other things.
const OTHER_MEMORY: u64 = 512 << 20;
/// `enable` writes as many as the web server has, and this one has a worker for every request.
const HTTP_WORKERS: usize = 2_000;

pub struct Server {
    folder: TempDir,
    /// For the pools and the fixture of `/proc`, on a memory file system.
    run_folder: TempDir,
    /// Plain git has none.
    binary: Option<PathBuf>,
    /// The shims, or git's own programs.
    programs: PathBuf,
    search_path: OsString,
    has_sessions: bool,
    is_protocol_2: bool,
    available: u64,
}

/// What `report` says that all operations of one kind have used.
#[derive(Deserialize)]
pub struct HistoryRow {
    pub name: String,
    pub cpu_seconds: Option<f64>,
    pub bytes: Option<u64>,
}

/// A client at one of the server's repositories.
pub struct Caller<'a> {
    pub server: &'a Server,
    pub address: Ipv4Addr,
    pub repository: &'a str,
}

impl Server {
    pub fn new(scratch: &Path, binary: Option<&Path>, setting: &Setting, draw: &Draw) -> Result<Self> {
        let folder = tempfile::tempdir_in(scratch)?;
        let run_folder =
            TempDir::with_prefix_in(SCRATCH_PREFIX, "/dev/shm").or_else(|_| TempDir::new_in(scratch))?;
        let programs = match binary {
            Some(_) => folder.path().join("shims"),
            None => git::run(scratch, "--exec-path")?.concat().into(),
        };
        let server = Self {
            folder,
            run_folder,
            binary: binary.map(PathBuf::from),
            programs,
            search_path: search_path()?,
            has_sessions: setting.has_sessions,
            is_protocol_2: draw.is_protocol_2,
            available: draw.available_mib << 20,
        };
        fs::write(server.path(".gitconfig"), GIT_CONFIG)?;
        fs::write(server.path("page.cgi"), PAGE_PROGRAM)?;
        fs::set_permissions(server.path("page.cgi"), PermissionsExt::from_mode(0o755))?;
        server.make_proc()?;
        if let Some(binary) = binary {
            server.configure(setting, draw)?;
            git::output(server.command(binary).arg("install-shims").arg(&server.programs))?;
        }
        Ok(server)
    }

    pub fn repositories(&self) -> PathBuf {
        self.path("repositories")
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn proc(&self) -> PathBuf {
        self.run_folder.path().join("proc")
    }

    /// Writes what `enable` writes, with folders of its own.
    fn configure(&self, setting: &Setting, draw: &Draw) -> Result<()> {
        let mut lines = vec![
            format!("proc = {:?}", self.proc()),
            format!("state_dir = {:?}", self.run_folder.path().join("state")),
            format!("history.dir = {:?}", self.path("history")),
            format!("pack_objects_cache.dir = {:?}", self.path("cache")),
            format!("pack_objects_cache.enabled = {}", setting.has_cache),
        ];
        lines.extend(draw.tight_cache.map(|kib| format!("pack_objects_cache.max_size = \"{kib}KiB\"")));
        lines.extend(draw.is_http.then(|| format!("http.workers = {HTTP_WORKERS}")));
        fs::create_dir(self.path("history"))?;
        fs::create_dir(self.path("cache"))?;
        Ok(fs::write(self.path("config.toml"), lines.join("\n"))?)
    }

    /// The real machine's load, with the draw's memory and no cgroup.
    fn make_proc(&self) -> Result<()> {
        fs::create_dir(self.proc())?;
        for name in ["stat", "loadavg", "pressure", "vmstat", "sys"] {
            symlink(Path::new("/proc").join(name), self.proc().join(name))?;
        }
        self.show_memory_in_use(0)
    }

    pub fn show_memory_in_use(&self, bytes: u64) -> Result<()> {
        let (total, available) = (self.available + OTHER_MEMORY, self.available.saturating_sub(bytes));
        let fresh = self.proc().join("meminfo.new");
        fs::write(&fresh, format!("MemTotal: {} kB\nMemAvailable: {} kB\n", total >> 10, available >> 10))?;
        Ok(fs::rename(fresh, self.proc().join("meminfo"))?)
    }

    fn command(&self, program: &Path) -> Command {
        // A `setsid` of our own would make `spawn` fork, and charge the server for a copy of this process.
        let mut command =
            Command::new(if self.has_sessions { Path::new("/usr/bin/setsid") } else { program });
        command.args(self.has_sessions.then_some(program));
        command.env_clear().env("HOME", self.folder.path()).env("PATH", &self.search_path);
        // Not GIT_TRACE2, whose signal handler can deadlock a pack-objects whose client has hung up.
        command.env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_TRACE", self.path("trace"));
        command.env("GIT_THROTTLE_CONFIG", self.path("config.toml"));
        command
    }

    /// How often `pack-objects` has been started to send a pack, by git's own trace. A seed is written to a file.
    pub fn packs_started(&self) -> Result<usize> {
        let trace = fs::read(self.path("trace")).context("git has left no trace")?;
        let sends_a_pack =
            |line: &&str| line.contains("built-in: git pack-objects") && line.contains(" --stdout");
        Ok(String::from_utf8_lossy(&trace).lines().filter(sends_a_pack).count())
    }

    /// What filtered packs have written to that trace, a line for each tree. The kernel counts it among a pack's bytes.
    pub fn bytes_traced_by_packs(&self) -> Result<usize> {
        let trace = fs::read(self.path("trace"))?;
        let trace = String::from_utf8_lossy(&trace);
        Ok(trace
            .split_inclusive('\n')
            .filter(|line| line.contains("Skipping contents of tree"))
            .map(str::len)
            .sum())
    }

    /// Plain git keeps none.
    pub fn history(&self) -> Result<Option<Vec<HistoryRow>>> {
        #[derive(Deserialize)]
        struct Report {
            rows: Vec<HistoryRow>,
        }
        let Some(binary) = &self.binary else { return Ok(None) };
        let json = git::output(self.command(binary).args(["report", "--json", "--by", "kind"]))?;
        Ok(Some(serde_json::from_slice::<Report>(&json)?.rows))
    }
}

/// The folder of the first git on PATH, and the system's. With all of this process's PATH, each search would cost more.
fn search_path() -> Result<OsString> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut folders: Vec<PathBuf> =
        std::env::split_paths(&path).filter(|folder| folder.join("git").is_file()).take(1).collect();
    ensure!(!folders.is_empty(), "there is no git on PATH");
    folders.extend(["/usr/bin".into(), "/bin".into()]);
    Ok(std::env::join_paths(folders)?)
}

impl Caller<'_> {
    pub fn ssh(&self, service: &str) -> Command {
        let server = self.server;
        let mut command = server.command(&server.programs.join(format!("git-{service}")));
        command.arg(server.repositories().join(self.repository));
        command.env("SSH_CONNECTION", format!("{} 50000 192.0.2.2 22", self.address));
        command.envs(self.protocol(service).map(|protocol| ("GIT_PROTOCOL", protocol)));
        command
    }

    pub fn get_refs(&self, service: &str) -> Command {
        let mut command = self.backend(service, "GET", "info/refs");
        command.env("QUERY_STRING", format!("service=git-{service}"));
        command
    }

    /// A request with no `length` is chunked, as git's large ones are.
    pub fn post(&self, service: &str, length: Option<usize>) -> Command {
        let mut command = self.backend(service, "POST", &format!("git-{service}"));
        command.env("CONTENT_TYPE", format!("application/x-git-{service}-request"));
        command.envs(length.map(|length| ("CONTENT_LENGTH", length.to_string())));
        command
    }

    pub fn page(&self, page: &str, query: &str) -> Command {
        let program = self.server.path("page.cgi");
        let mut command = self.cgi(self.server.binary.as_ref().unwrap_or(&program), "GET", page);
        if self.server.binary.is_some() {
            command.args(["cgi", "--"]).arg(program);
        }
        command.env("QUERY_STRING", query);
        command
    }

    fn backend(&self, service: &str, method: &str, file: &str) -> Command {
        let mut command = self.cgi(&self.server.programs.join("git-http-backend"), method, file);
        command.env("GIT_HTTP_EXPORT_ALL", "").env("HTTP_USER_AGENT", AGENT);
        command.envs(self.protocol(service).map(|protocol| ("HTTP_GIT_PROTOCOL", protocol)));
        command
    }

    fn cgi(&self, program: &Path, method: &str, file: &str) -> Command {
        let mut command = self.server.command(program);
        command.env("GIT_PROJECT_ROOT", self.server.repositories());
        command.env("PATH_INFO", format!("/{}/{file}", self.repository));
        command.env("REQUEST_METHOD", method).env("REMOTE_ADDR", self.address.to_string());
        command
    }

    fn protocol(&self, service: &str) -> Option<&str> {
        (self.server.is_protocol_2 && service == "upload-pack").then_some("version=2")
    }
}
