//! The programs that serve git on this host, found by their files, and whether each leads to our shims.

use std::path::{Path, PathBuf};

use strum::IntoStaticStr;

use super::accounts::{Account, Accounts};
use super::procfs::slurp;
use super::programs;
use super::sshd::SshdConfig;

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

pub fn keys_file(account: &Account) -> PathBuf {
    account.home.join(".ssh/authorized_keys")
}

/// Empty if there is none. The file is the account's, and root must not wait on a FIFO in its place.
pub fn keys(account: &Account) -> String {
    Some(keys_file(account)).filter(|file| file.is_file()).and_then(slurp).unwrap_or_default()
}

/// The words of each key's `command=`.
pub fn key_commands(keys: &str) -> impl Iterator<Item = Vec<String>> {
    let lines = keys.lines().filter(|line| !line.starts_with('#'));
    lines.filter_map(|line| shlex::split(line.split_once("command=\"")?.1.split('"').next()?))
}

/// The hosting software whose commands authorise the account's keys.
pub fn authoriser(account: &Account) -> Option<Sort> {
    key_commands(&keys(account)).find_map(|words| match () {
        () if words.iter().any(|word| word.ends_with("gitolite-shell")) => Some(Sort::Gitolite),
        () if words.iter().any(|word| word == "serv") => Some(Sort::Gitea),
        () => None,
    })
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

pub fn gitea(file: &Path) -> Option<Server> {
    let text = file.is_file().then(|| slurp(file))??;
    Some(Server {
        sort: Sort::Gitea,
        account: Some(ini_value(&text, "", "RUN_USER").unwrap_or("git").to_owned()),
        file: file.to_owned(),
        leads_to_us: ini_value(&text, "git", "PATH").is_some_and(|path| path.contains("git-throttle")),
    })
}

pub fn ssh(account: &Account, sshd: &SshdConfig) -> Server {
    let settings =
        ["forcecommand", "setenv"].into_iter().filter_map(|keyword| sshd.value_for(account.name, keyword));
    let mut places = settings.map(str::to_owned).chain([account.shell.display().to_string(), keys(account)]);
    let leads_to_us = places.any(|text| mentions(&text, "git-throttle"));
    Server { sort: Sort::Ssh, account: Some(account.name.into()), file: SshdConfig::FILE.into(), leads_to_us }
}

fn of_account(account: &Account, sshd: Option<&SshdConfig>) -> Option<Server> {
    let rc = account.home.join(".gitolite.rc");
    if rc.is_file() {
        let leads_to_us = slurp(&rc).is_some_and(|text| mentions(&text, "git-throttle"));
        return Some(Server {
            sort: Sort::Gitolite,
            account: Some(account.name.into()),
            file: rc,
            leads_to_us,
        });
    }
    let server = ssh(account, sshd.filter(|_| authoriser(account).is_none())?);
    (server.leads_to_us
        || account.shell.ends_with("git-shell")
        || account.name == "git" && keys_file(account).exists())
    .then_some(server)
}

/// As far as this account can read.
pub fn find() -> Vec<Server> {
    let (accounts, sshd) = (Accounts::read(), SshdConfig::read());
    let mut servers: Vec<Server> =
        accounts.iter().filter_map(|account| of_account(&account, sshd.as_ref())).collect();
    let of_keys = accounts.iter().flat_map(|account| {
        key_commands(&keys(&account))
            .filter(|words| words.contains(&"serv".into()))
            .take(1)
            .collect::<Vec<_>>()
    });
    let commands = programs::forges().into_iter().map(|forge| forge.command).chain(of_keys);
    for file in commands.filter_map(|words| config_option(&words)).chain(APP_INIS.map(PathBuf::from)) {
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
        all.push((keys_file(&account), keys(&account)));
        all.extend(files(&[&glob::Pattern::escape(&account.home.join(".gitconfig").to_string_lossy())]));
    }
    let forges = find().into_iter().filter(|server| server.sort == Sort::Gitea);
    all.extend(forges.filter_map(|server| Some((server.file.clone(), slurp(server.file)?))));
    let names_one = |text: &str| paths.iter().any(|path| mentions(text, &path.to_string_lossy()));
    all.into_iter().filter(|(_, text)| names_one(text)).map(|(file, _)| file).collect()
}
