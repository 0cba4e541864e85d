//! The settings that mean the same on any machine.

use std::path::{Path, PathBuf};
use std::time::Duration;

use strum::{EnumString, IntoStaticStr};

use super::document::Invalid;
use super::reader::Reader;
use super::value::{self, Choice};
use crate::policy::class::Rule;
use crate::policy::operation::Charging;
use crate::policy::pool::Pool;
use crate::sys::folder::symlink_hops;
use crate::sys::trust::ensure_only_root_can_change;

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum OnError {
    Allow,
    Refuse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    Enforce,
    /// Decide and record, but delay, refuse, end and cache nothing.
    Observe,
    Off,
}

/// What one fetch's pack may take.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ceilings {
    pub max_memory: Option<u64>,
    pub max_time: Option<Duration>,
}

/// When a fetch is charged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum FetchTicket {
    Auto,
    Connection,
    Pack,
}

impl Choice for Mode {}
impl Choice for OnError {}
impl Choice for FetchTicket {}

const CLIENT_VARIABLES: [&str; 8] = [
    "GL_USER",
    "GITEA_PUSHER_NAME",
    "GOGS_AUTH_USER_NAME",
    "SOFT_SERVE_USERNAME",
    "REMOTE_USER",
    "SSH_USER_AUTH",
    "REMOTE_ADDR",
    "SSH_CONNECTION",
];

#[derive(Clone, Debug)]
pub struct CacheSettings {
    pub enabled: bool,
    /// Whether the config sets `enabled`, either way.
    pub is_decided: bool,
    pub dir: Option<PathBuf>,
    pub shared: bool,
    pub max_age: Duration,
    /// `None` if there are to be no seeds.
    pub seed_max_age: Option<Duration>,
    pub min_occurrences: u32,
    pub max_size: u64,
    pub min_free: u64,
}

#[derive(Clone, Debug)]
pub struct HistorySettings {
    pub enabled: bool,
    pub dir: Option<PathBuf>,
    pub max_size: u64,
    pub max_age: Duration,
}

#[derive(Clone, Debug)]
pub struct General {
    pub history: HistorySettings,
    pub mode: Mode,
    /// The git commands, other than the services, that take a ticket.
    pub throttle_commands: Vec<String>,
    /// The git commands that wait their turn when a forge starts them.
    pub page_commands: Vec<String>,
    pub ceilings: Ceilings,
    /// How many requests the web server can give to git at once.
    pub http_workers: Option<u32>,
    pub git: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub on_error: OnError,
    pub fetch_ticket: FetchTicket,
    pub nice: i32,
    /// `None` is syslog.
    pub log: Option<PathBuf>,
    /// The variables that name a client, the most telling first.
    pub client_from: Vec<String>,
    /// The cgroup to watch; `None` is that of whichever process takes the sample.
    pub cgroup: Option<PathBuf>,
    /// Where the machine's load is read; `None` is `/proc`.
    pub proc: Option<PathBuf>,
    pub lfs_authenticate: Option<PathBuf>,
    pub lfs_transfer: Option<PathBuf>,
    pub pack_objects_limiting: bool,
    /// Gitaly's limits for clients with no name, as a class.
    pub unauthenticated: Option<Rule>,
    pub cache: CacheSettings,
}

impl General {
    pub(super) fn read(reader: &mut Reader) -> Self {
        reader.section = "pack_objects_cache.";
        let cache = CacheSettings {
            enabled: reader.get("enabled", false, value::switch),
            dir: reader.get("dir", None, value::path_or("auto")),
            is_decided: reader.line("enabled").is_some(),
            shared: reader.get("shared", false, value::switch),
            max_age: reader.get("max_age", Duration::from_secs(300), value::time),
            seed_max_age: reader.get("seed_max_age", Some(Duration::from_secs(86400)), value::time_or_off),
            min_occurrences: reader.get("min_occurrences", 0, |text| value::whole(text, 1.0)),
            max_size: reader.get("max_size", 4 << 30, value::size),
            min_free: reader.get("min_free", 1 << 30, value::size),
        };
        reader.section = "history.";
        let history = HistorySettings {
            enabled: reader.get("enabled", true, value::switch),
            dir: reader.get("dir", None, value::path_or("auto")),
            max_size: reader.get("max_size", 512 << 20, value::size),
            max_age: reader.get("max_age", Duration::from_secs(30 * 86400), value::time),
        };
        reader.section = "pack_objects_limiting.";
        let pack_objects_limiting = reader.has_section();
        let unauthenticated = super::unauthenticated::class(reader);
        reader.section = "";
        Self {
            mode: reader.get("mode", Mode::Enforce, value::choice("write enforce, observe or off")),
            throttle_commands: reader
                .get("throttle_commands", Vec::new(), |text| value::words(text).map(command).collect()),
            page_commands: reader
                .get("page_commands", Vec::new(), |text| value::words(text).map(command).collect()),
            ceilings: Ceilings {
                max_memory: reader
                    .get("operation.max_memory", None, value::optional(value::size))
                    .filter(|&bytes| bytes > 0),
                max_time: reader.get("operation.max_time", None, value::time_or_off),
            },
            http_workers: reader.get("http.workers", None, value::optional(workers)),
            git: reader.get("git", None, program("auto")),
            state_dir: reader.get("state_dir", None, value::path_or("auto")),
            on_error: reader.get("on_error", OnError::Allow, value::choice("write allow or refuse")),
            fetch_ticket: reader.get(
                "fetch_ticket",
                FetchTicket::Auto,
                value::choice("write auto, connection or pack"),
            ),
            nice: reader.get("nice", 0, niceness),
            log: reader.get("log", None, log_file),
            client_from: reader.get("client_from", CLIENT_VARIABLES.map(str::to_owned).into(), value::names),
            cgroup: reader.get("cgroup", None, value::path_or("auto")),
            proc: reader.get("proc", None, value::path_or("auto")),
            lfs_authenticate: reader.get("shell.lfs_authenticate", None, program("off")),
            lfs_transfer: reader.get("shell.lfs_transfer", None, program("off")),
            pack_objects_limiting,
            unauthenticated,
            cache,
            history,
        }
    }

    /// Where fetches are charged. `by_use` says whether `hosting` admits work by what it uses.
    pub fn charging(&self, by_use: bool) -> Charging {
        let is_auto = self.fetch_ticket == FetchTicket::Auto;
        let by_pack = self.fetch_ticket == FetchTicket::Pack || is_auto && (by_use || self.cache.enabled);
        Charging {
            connect: if by_pack { Pool::Refs } else { Pool::Hosting },
            // Gitaly's limit is meant for each client, and is far too high for a whole host. So it replaces
            // `hosting` only for an operator who has chosen a `fetch_ticket`.
            pack: match (self.pack_objects_limiting, is_auto) {
                (false, _) => &[Pool::Hosting],
                (true, true) => &[Pool::Hosting, Pool::PackObjects],
                (true, false) => &[Pool::PackObjects],
            },
            needs_hook: by_pack
                || self.pack_objects_limiting
                || self.cache.enabled
                || self.ceilings != Ceilings::default(),
        }
    }
}

fn program(default: &'static str) -> impl Fn(&str) -> Result<Option<PathBuf>, Invalid> {
    move |text| match value::path_or(default)(text)? {
        Some(path) if ensure_only_root_can_change(&path).is_err() => Err(Invalid::new(
            "another account can change that program, so root does not run it",
            "give it and its folders to root, or remove this line",
        )),
        path => Ok(path),
    }
}

/// A shim's own descriptors lead to its client, so the log must not be one of them.
fn log_file(text: &str) -> Result<Option<PathBuf>, Invalid> {
    let own_process = Path::new("/proc").join(std::process::id().to_string());
    let is_own = |hop: PathBuf| {
        let folder = hop.parent().and_then(|folder| folder.canonicalize().ok());
        hop == Path::new("/dev/tty") || folder.is_some_and(|folder| folder.starts_with(&own_process))
    };
    match value::path_or("syslog")(text)? {
        Some(path) if symlink_hops(&path).any(is_own) => Err(Invalid::new(
            "that is the connection to a git client",
            "name a file or, for a container's output, /proc/1/fd/1",
        )),
        path => Ok(path),
    }
}

fn command(word: &str) -> Result<String, Invalid> {
    let name = word.strip_prefix("git-").unwrap_or(word);
    if ["daemon", "http-backend", "shell", "upload-pack", "receive-pack", "upload-archive"].contains(&name) {
        return Err(Invalid::new(
            "what that command serves takes tickets already",
            "take it out of the list",
        ));
    }
    let is_name =
        !name.starts_with('-') && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
    is_name
        .then(|| name.to_owned())
        .ok_or(Invalid::new("expected git's commands", "write a list such as [\"archive\", \"bundle\"]"))
}

fn workers(text: &str) -> Result<u32, Invalid> {
    text.parse()
        .ok()
        .filter(|&count| count >= 8)
        .ok_or(Invalid::new("expected 8 or more", "write the web server's own number"))
}

fn niceness(text: &str) -> Result<i32, Invalid> {
    let wrong = Invalid::new("expected a niceness from 0 to 19", "write a whole number such as 10");
    text.parse().ok().filter(|nice| (0..=19).contains(nice)).ok_or(wrong)
}
