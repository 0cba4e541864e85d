//! The programs that serve git on this host, found by their files, and whether each leads to our shims.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use super::accounts::{Account, Accounts};
use super::inspect;
use super::keys::{self, Keys};
use super::procfs::slurp;
use super::sshd::SshdConfig;
use super::{nginx, process, programs};
use crate::policy::operation::Way;
use crate::sys::trust::Place;

const APP_INIS: [&str; 7] = [
    "/etc/gitea/app.ini",
    "/etc/forgejo/app.ini",
    "/var/lib/gitea/custom/conf/app.ini",
    "/var/lib/forgejo/custom/conf/app.ini",
    "/data/gitea/conf/app.ini",
    "/home/git/gitea/custom/conf/app.ini",
    "/usr/local/etc/gitea/app.ini",
];
const NGINX: [&str; 1] = ["/etc/nginx/**/*"];
const APACHE: [&str; 2] = ["/etc/apache2/**/*", "/etc/httpd/conf*/*"];
/// Debian's package links `~/.gitolite.rc` to this.
const PACKAGED_GITOLITE_RC: &str = "/etc/gitolite3/gitolite.rc";
/// The accounts that web servers run as. Their names can be trusted, since only root can give an account its name.
pub const WEB_ACCOUNTS: [&str; 4] = ["www-data", "nginx", "apache", "http"];
/// The name of each file that `enable` makes for a web server's config to include starts with this.
pub const SNIPPET: &str = "git-throttle";
/// Wherever else one of the snippets may have been put.
const OTHER_FILES: [&str; 5] = [
    "/etc/ssh/sshd_config",
    "/etc/ssh/sshd_config.d/*",
    "/etc/gitconfig",
    "/usr/local/etc/gitconfig",
    "/etc/systemd/system/**/*",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[derive(IntoStaticStr, clap::ValueEnum, Serialize, Deserialize)]
#[strum(serialize_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum Software {
    Ssh,
    Gitolite,
    #[value(alias = "forgejo")]
    Gitea,
    Nginx,
    Apache,
}

impl Software {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// The ways in by which its requests reach us.
    pub fn ways(self) -> &'static [Way] {
        match self {
            Self::Ssh => &[Way::Ssh, Way::ForceCommand],
            Self::Gitolite => &[Way::Gitolite],
            Self::Gitea => &[Way::Gitea],
            Self::Nginx | Self::Apache => &[Way::Http],
        }
    }

    pub fn is_web(self) -> bool {
        matches!(self, Self::Nginx | Self::Apache)
    }

    /// Whether sshd starts git for it, and not a service of its own.
    pub fn is_login(self) -> bool {
        matches!(self, Self::Ssh | Self::Gitolite)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Server {
    pub software: Software,
    /// The account that runs git.
    pub account: String,
    /// The file that says how it runs git.
    pub file: PathBuf,
    /// What that file has a service run; empty for a login.
    pub program: PathBuf,
    /// Whether its files say that it runs our shims. Only a request shows whether it really does.
    pub leads_to_us: bool,
}

impl Server {
    /// A host may have several forges. A web server's file changes with `enable`'s advice.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.software == other.software
            && if self.software == Software::Gitea {
                self.file == other.file
            } else {
                self.account == other.account
            }
    }
}

/// Whether a line that is no comment has `part`.
pub fn mentions(text: &str, part: &str) -> bool {
    text.lines().any(|line| line.contains(part) && !line.trim_start().starts_with(['#', ';']))
}

pub fn files(patterns: &[&str]) -> Vec<(PathBuf, String)> {
    let paths = patterns.iter().filter_map(|pattern| glob::glob(pattern).ok()).flatten().flatten();
    paths.filter(|path| path.is_file()).filter_map(|path| Some((path.clone(), slurp(path)?))).collect()
}

/// The last value of `key` in `section`, which is empty for the top of the file.
pub fn ini_value<'a>(text: &'a str, section: &str, key: &str) -> Option<&'a str> {
    let mut current_section = "";
    let mut found = None;
    for line in text.lines().map(str::trim) {
        match (line.strip_prefix('[').and_then(|rest| rest.split(']').next()), line.split_once('=')) {
            (Some(name), _) => current_section = name,
            (None, Some((name, value))) if current_section == section && name.trim() == key => {
                found = Some(value.trim().trim_matches('"'))
            }
            _ => {}
        }
    }
    found.filter(|value| !value.is_empty())
}

/// The value of an option in a command line.
fn option<'a>(words: &'a [String], short: &str, long: &str) -> Option<&'a str> {
    let joined = words.iter().find_map(|word| word.strip_prefix(long)?.strip_prefix('='));
    let apart = || words.windows(2).find(|pair| pair[0] == short || pair[0] == long).map(|pair| &pair[1][..]);
    joined.or_else(apart)
}

/// The file that `-c` or `--config` names in a command line.
pub fn config_option(words: &[String]) -> Option<PathBuf> {
    option(words, "-c", "--config").map(PathBuf::from).filter(|path| path.is_absolute())
}

/// The config file of a running forge, found as the forge finds it. A package may have built another default in.
fn config_of_forge(pid: u32) -> Option<PathBuf> {
    let words = process::command(pid);
    let working_folder = inspect::process(pid).and_then(|process| process.cwd().ok());
    if let Some(file) = option(&words, "-c", "--config") {
        return Some(working_folder.clone().unwrap_or_default().join(file)).filter(|file| file.is_absolute());
    }
    let folder = |short: &str, long: &str, variable: &str| {
        let set = || {
            ["FORGEJO", "GITEA"]
                .iter()
                .find_map(|forge| process::variable(pid, &format!("{forge}_{variable}")))
        };
        option(&words, short, long).map(String::from).or_else(set).map(PathBuf::from)
    };
    let work = folder("-w", "--work-path", "WORK_DIR")
        .or_else(|| Some(inspect::executable(pid)?.parent()?.to_owned()))?;
    let custom = folder("-C", "--custom-path", "CUSTOM").unwrap_or("custom".into());
    Some(work.join(custom).join("conf/app.ini"))
}

/// The text of a server's config file, which may be another account's.
pub fn config_text(file: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    Place::behind(file)?.open(OFlag::O_RDONLY, 0)?.take(16 << 20).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Any account can start a program called gitea, and name any file as its config.
fn is_a_forges_config(file: &Path) -> bool {
    config_text(file).is_ok_and(|text| {
        ini_value(&text, "", "RUN_USER").or(ini_value(&text, "security", "INSTALL_LOCK")).is_some()
    })
}

pub fn gitea(file: &Path) -> io::Result<Server> {
    let text = config_text(file)?;
    let program = ini_value(&text, "git", "PATH").unwrap_or("git");
    Ok(Server {
        software: Software::Gitea,
        account: ini_value(&text, "", "RUN_USER").unwrap_or("git").to_owned(),
        file: file.to_owned(),
        program: program.into(),
        leads_to_us: program.contains("git-throttle"),
    })
}

pub fn ssh(account: &Account, sshd: &SshdConfig) -> Server {
    let leads_to_us = sshd.leads_to_us(account.name)
        || account.shell.to_string_lossy().contains("git-throttle")
        || Keys::of(account, Some(sshd)).lead_to_us();
    let file = SshdConfig::file_to_edit().into();
    Server {
        software: Software::Ssh,
        account: account.name.into(),
        file,
        program: PathBuf::new(),
        leads_to_us,
    }
}

fn gitolite(account: &Account) -> Option<Server> {
    let rc = account.home.join(".gitolite.rc");
    let text = account.read(&rc)?;
    // The account could point its link anywhere, so root takes no other path from it.
    let is_packaged =
        account.looks(|| rc.read_link().ok()).is_some_and(|to| to == Path::new(PACKAGED_GITOLITE_RC));
    let last_path = text.lines().rfind(|line| mentions(line, "$ENV{PATH}"));
    Some(Server {
        software: Software::Gitolite,
        account: account.name.into(),
        file: if is_packaged { PACKAGED_GITOLITE_RC.into() } else { rc },
        program: PathBuf::new(),
        leads_to_us: last_path.is_some_and(|line| line.contains("git-throttle")),
    })
}

/// The names of the processes that start git for a web server.
pub fn cgi_programs(software: Software) -> &'static [&'static str] {
    if software == Software::Nginx { &["fcgiwrap"] } else { &["apache2", "httpd"] }
}

/// A web server that runs `program`, as `file` says.
pub fn web(software: Software, file: PathBuf, program: PathBuf) -> Server {
    let accounts = Accounts::read();
    let owners = programs::named(cgi_programs(software)).into_iter().filter_map(inspect::uid);
    let running = owners.filter(|&uid| uid != 0).map(|uid| accounts.name(uid));
    let installed = WEB_ACCOUNTS.into_iter().find(|name| accounts.named(name).is_some());
    let account = running.min_by_key(|name| !WEB_ACCOUNTS.contains(&name.as_str()));
    Server {
        software,
        account: account.unwrap_or_else(|| installed.unwrap_or(WEB_ACCOUNTS[0]).into()),
        file,
        leads_to_us: program.to_string_lossy().contains("git-throttle"),
        program,
    }
}

/// The files of a web server that are in force, as far as their names tell.
pub fn web_files(software: Software) -> Vec<(PathBuf, String)> {
    let mut all = files(if software == Software::Nginx { &NGINX } else { &APACHE });
    all.retain(|(file, _)| !file.to_string_lossy().contains("-available/"));
    all
}

/// The file of a web server that includes `snippet`.
pub fn includer(software: Software, snippet: &Path) -> Option<PathBuf> {
    let name = snippet.file_name()?.to_str()?;
    web_files(software).into_iter().find(|(_, text)| mentions(text, name)).map(|(file, _)| file)
}

fn apache() -> Vec<Server> {
    let mut servers = Vec::new();
    for (file, text) in web_files(Software::Apache) {
        let is_a_snippet = file.file_stem().is_some_and(|name| name == SNIPPET);
        let mut words = text.lines().filter(|line| mentions(line, "Alias")).flat_map(str::split_whitespace);
        let program = words.find_map(|word| {
            let (folder, _) = word.trim_start_matches('"').split_once("/git-http-backend")?;
            Some(Path::new(folder).join("git-http-backend"))
        });
        if let Some(program) = program
            && (!is_a_snippet || includer(Software::Apache, &file).is_some())
        {
            servers.push(web(Software::Apache, file, program));
        }
    }
    servers
}

fn of_account(account: &Account, sshd: Option<&SshdConfig>) -> Option<Server> {
    if let Some(server) = gitolite(account) {
        return Some(server);
    }
    let sshd = sshd?;
    let keys = Keys::of(account, Some(sshd));
    if keys.authoriser().is_some() {
        return None;
    }
    let server = ssh(account, sshd);
    let serves_git = server.leads_to_us
        || account.shell.ends_with("git-shell")
        || keys.iter().filter_map(|key| key.command).any(|command| keys::only_serves_git(&command))
        || account.name == "git" && account.read(&keys::usual_file(account)).is_some();
    serves_git.then_some(server)
}

/// The servers on this host, as far as this account can read their files.
pub fn find() -> Vec<Server> {
    let accounts = Accounts::read();
    let sshd = SshdConfig::read();
    let mut servers: Vec<Server> =
        accounts.iter().filter_map(|account| of_account(&account, sshd.as_ref())).collect();
    let of_keys = accounts.iter().filter_map(|account| {
        Keys::of(&account, sshd.as_ref()).commands().find(|words| words.contains(&"serv".into()))
    });
    let running = programs::forges().into_iter().filter_map(config_of_forge);
    let named = running
        .chain(of_keys.filter_map(|words| config_option(&words)))
        .filter(|file| is_a_forges_config(file));
    for file in named.chain(APP_INIS.map(PathBuf::from)) {
        if servers.iter().all(|known| known.file != file)
            && let Ok(server) = gitea(&file)
        {
            servers.push(server);
        }
    }
    servers
        .extend(nginx::backends().into_iter().map(|found| web(Software::Nginx, found.file, found.program)));
    servers.extend(apache());
    servers
}

/// The files that name one of `paths`, and whose server would fail without it.
pub fn files_that_name(paths: &[&Path]) -> Vec<PathBuf> {
    let mut all = files(&[&NGINX[..], &APACHE, &OTHER_FILES, &["/etc/passwd"]].concat());
    for account in Accounts::read().iter() {
        for file in [keys::usual_file(&account), account.home.join(".gitconfig")] {
            if let Some(text) = account.read(&file) {
                all.push((file, text));
            }
        }
    }
    let forges = find().into_iter().filter(|server| server.software == Software::Gitea);
    all.extend(forges.filter_map(|server| Some((server.file.clone(), config_text(&server.file).ok()?))));
    let names_one = |text: &str| paths.iter().any(|path| mentions(text, &path.to_string_lossy()));
    all.into_iter().filter(|(_, text)| names_one(text)).map(|(file, _)| file).collect()
}
