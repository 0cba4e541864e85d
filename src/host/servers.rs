//! The programs that serve git on this host, found by their files, and whether each leads to our shims.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;
use strum::IntoStaticStr;

use super::accounts::{Account, Accounts};
use super::keys::{self, Keys};
use super::procfs::slurp;
use super::programs;
use super::sshd::SshdConfig;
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
/// Wherever else one of the snippets may have been put.
const OTHER_FILES: [&str; 5] = [
    "/etc/ssh/sshd_config",
    "/etc/ssh/sshd_config.d/*",
    "/etc/gitconfig",
    "/usr/local/etc/gitconfig",
    "/etc/systemd/system/**/*",
];

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, clap::ValueEnum)]
#[strum(serialize_all = "lowercase")]
pub enum Sort {
    Ssh,
    Gitolite,
    #[value(alias = "forgejo")]
    Gitea,
    Nginx,
    Apache,
}

#[derive(Clone, Debug)]
pub struct Server {
    pub sort: Sort,
    /// `None` for a web server.
    pub account: Option<String>,
    /// The file that says how it runs git.
    pub file: PathBuf,
    pub leads_to_us: bool,
}

/// Whether a line that is no comment has `part`.
pub fn mentions(text: &str, part: &str) -> bool {
    text.lines().any(|line| line.contains(part) && !line.trim_start().starts_with(['#', ';']))
}

fn files(patterns: &[&str]) -> Vec<(PathBuf, String)> {
    let paths = patterns.iter().filter_map(|pattern| glob::glob(pattern).ok()).flatten().flatten();
    paths.filter(|path| path.is_file()).filter_map(|path| Some((path.clone(), slurp(path)?))).collect()
}

/// The last value of `key` in `section`, which is empty for the top of the file.
pub fn ini_value<'a>(text: &'a str, section: &str, key: &str) -> Option<&'a str> {
    let (mut present, mut found) = ("", None);
    for line in text.lines().map(str::trim) {
        match (line.strip_prefix('[').and_then(|rest| rest.split(']').next()), line.split_once('=')) {
            (Some(name), _) => present = name,
            (None, Some((name, value))) if (present, name.trim()) == (section, key) => {
                found = Some(value.trim().trim_matches('"'))
            }
            _ => {}
        }
    }
    found.filter(|value| !value.is_empty())
}

/// The file that `-c` or `--config` names in a command line.
fn config_option(words: &[String]) -> Option<PathBuf> {
    let joined = words.iter().find_map(|word| word.strip_prefix("--config="));
    let apart =
        || words.windows(2).find(|pair| pair[0] == "-c" || pair[0] == "--config").map(|pair| &pair[1][..]);
    joined.or_else(apart).map(PathBuf::from).filter(|path| path.is_absolute())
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
    Ok(Server {
        sort: Sort::Gitea,
        account: Some(ini_value(&text, "", "RUN_USER").unwrap_or("git").to_owned()),
        file: file.to_owned(),
        leads_to_us: ini_value(&text, "git", "PATH").is_some_and(|path| path.contains("git-throttle")),
    })
}

pub fn ssh(account: &Account, sshd: &SshdConfig) -> Server {
    let settings =
        ["forcecommand", "setenv"].into_iter().filter_map(|keyword| sshd.value_for(account.name, keyword));
    let mut places = settings.map(str::to_owned).chain([account.shell.display().to_string()]);
    let leads_to_us =
        places.any(|text| mentions(&text, "git-throttle")) || Keys::of(account, Some(sshd)).lead_to_us();
    Server { sort: Sort::Ssh, account: Some(account.name.into()), file: SshdConfig::FILE.into(), leads_to_us }
}

fn of_account(account: &Account, sshd: Option<&SshdConfig>) -> Option<Server> {
    let rc = account.home.join(".gitolite.rc");
    if let Some(text) = account.read(&rc) {
        let leads_to_us = mentions(&text, "git-throttle");
        return Some(Server {
            sort: Sort::Gitolite,
            account: Some(account.name.into()),
            file: rc,
            leads_to_us,
        });
    }
    let server = ssh(account, sshd.filter(|_| Keys::of(account, sshd).authoriser().is_none())?);
    (server.leads_to_us
        || account.shell.ends_with("git-shell")
        || account.name == "git" && account.read(&keys::usual_file(account)).is_some())
    .then_some(server)
}

/// As far as this account can read.
pub fn find() -> Vec<Server> {
    let (accounts, sshd) = (Accounts::read(), SshdConfig::read());
    let mut servers: Vec<Server> =
        accounts.iter().filter_map(|account| of_account(&account, sshd.as_ref())).collect();
    let of_keys = accounts.iter().filter_map(|account| {
        Keys::of(&account, sshd.as_ref()).commands().find(|words| words.contains(&"serv".into()))
    });
    let commands = programs::forges().into_iter().map(|forge| forge.command).chain(of_keys);
    let named = commands.filter_map(|words| config_option(&words)).filter(|file| is_a_forges_config(file));
    for file in named.chain(APP_INIS.map(PathBuf::from)) {
        if servers.iter().all(|known| known.file != file) {
            servers.extend(gitea(&file));
        }
    }
    for (sort, patterns) in [(Sort::Nginx, &NGINX[..]), (Sort::Apache, &APACHE)] {
        let serving = files(patterns).into_iter().filter(|(_, text)| mentions(text, "git-http-backend"));
        servers.extend(serving.map(|(file, text)| Server {
            sort,
            account: None,
            file,
            leads_to_us: mentions(&text, "git-throttle"),
        }));
    }
    servers
}

/// The files that name one of `paths`, and whose server would fail without it.
pub fn files_that_name(paths: &[&Path]) -> Vec<PathBuf> {
    let mut all = files(&[&NGINX[..], &APACHE, &OTHER_FILES, &["/etc/passwd"]].concat());
    for account in Accounts::read().iter() {
        for file in [keys::usual_file(&account), account.home.join(".gitconfig")] {
            all.extend(account.read(&file).map(|text| (file, text)));
        }
    }
    let forges = find().into_iter().filter(|server| server.sort == Sort::Gitea);
    all.extend(forges.filter_map(|server| Some((server.file.clone(), config_text(&server.file).ok()?))));
    let names_one = |text: &str| paths.iter().any(|path| mentions(text, &path.to_string_lossy()));
    all.into_iter().filter(|(_, text)| names_one(text)).map(|(file, _)| file).collect()
}
