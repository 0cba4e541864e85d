//! An account's SSH keys, and the commands that they are bound to.

use std::path::{Path, PathBuf};

use super::accounts::Account;
use super::procfs::slurp;
use super::sshd::SshdConfig;

const USUAL_FILES: [&str; 2] = [".ssh/authorized_keys", ".ssh/authorized_keys2"];

/// Hosting software that decides what each key may do.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Authoriser {
    Gitolite,
    Gitea,
}

/// The lines of every file in which sshd may find the account's keys or principals.
pub struct Keys {
    pub text: String,
    /// Whether sshd asks a forge for more keys.
    come_from_a_forge: bool,
}

pub fn usual_file(account: &Account) -> PathBuf {
    account.home.join(USUAL_FILES[0])
}

impl Keys {
    pub fn of(account: &Account, sshd: Option<&SshdConfig>) -> Self {
        let read = || Some(Self::read(account.name, account.uid, account.home, sshd));
        account.looks(read).unwrap_or(Self { text: String::new(), come_from_a_forge: false })
    }

    /// Reads the files with this process's own rights, whereas [`Keys::of`] uses the account's.
    pub fn read(name: &str, uid: u32, home: &Path, sshd: Option<&SshdConfig>) -> Self {
        let setting = |keyword: &str| -> Vec<Vec<String>> {
            sshd.into_iter()
                .flat_map(|sshd| sshd.possible_values(name, keyword))
                .filter_map(shlex::split)
                .collect()
        };
        let expand = |pattern: &str| {
            let expanded = pattern
                .replace("%h", &home.to_string_lossy())
                .replace("%u", name)
                .replace("%U", &uid.to_string());
            home.join(expanded)
        };
        let named = [setting("authorizedkeysfile"), setting("authorizedprincipalsfile")].concat().concat();
        let mut files: Vec<PathBuf> =
            USUAL_FILES.into_iter().chain(named.iter().map(String::as_str)).map(expand).collect();
        files.sort();
        files.dedup();
        let texts: Vec<String> = files.into_iter().filter_map(slurp).collect();
        let come_from_a_forge =
            setting("authorizedkeyscommand").iter().any(|words| asks_a_forge(words, name));
        Self { text: texts.join("\n"), come_from_a_forge }
    }

    /// The words of each key's `command=`.
    pub fn commands(&self) -> impl Iterator<Item = Vec<String>> {
        const OPTION: &str = "command=\"";
        let lines = self.text.lines().filter(|line| !line.trim_start().starts_with('#'));
        lines.filter_map(|line| {
            let start = line.to_ascii_lowercase().find(OPTION)? + OPTION.len();
            let command = line[start..].replace("\\\"", "'");
            let command = command.split('"').next()?;
            Some(shlex::split(command).unwrap_or_else(|| vec![command.to_owned()]))
        })
    }

    pub fn authoriser(&self) -> Option<Authoriser> {
        if self.come_from_a_forge {
            return Some(Authoriser::Gitea);
        }
        self.commands().find_map(|words| {
            if words.iter().any(|word| word.ends_with("gitolite-shell")) {
                Some(Authoriser::Gitolite)
            } else {
                words.iter().any(|word| word == "serv").then_some(Authoriser::Gitea)
            }
        })
    }

    /// The first command of a key that runs git-throttle.
    pub fn our_command(&self) -> Option<Vec<String>> {
        self.commands().find(|words| is_ours(words))
    }

    pub fn lead_to_us(&self) -> bool {
        self.our_command().is_some()
    }

    /// Whether a key is bound to a command that a ForceCommand would override.
    pub fn have_other_commands(&self) -> bool {
        self.commands().any(|words| !is_ours(&words))
    }
}

fn is_ours(words: &[String]) -> bool {
    words.iter().any(|word| word.contains("git-throttle"))
}

/// `gitea keys` answers for one account, which is `git` unless it is told another.
fn asks_a_forge(command: &[String], account: &str) -> bool {
    let is_forge = |word: &String| ["gitea", "forgejo"].iter().any(|name| word.contains(name));
    let mut options = command.windows(2).filter(|pair| pair[0] == "-e" || pair[0] == "--expected");
    let joined = || command.iter().find_map(|word| word.strip_prefix("--expected="));
    let expected = options.next().map(|pair| &pair[1][..]).or_else(joined).unwrap_or("git");
    command.iter().any(is_forge) && (expected == account || expected == "%u")
}
