//! An account's SSH keys, and the commands that they are bound to.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::accounts::Account;
use super::key::{Key, fingerprint};
use super::procfs::slurp;
use super::sshd::SshdConfig;
use crate::policy::pattern::range;
use crate::sys::clock::last_written;

const USUAL_FILES: [&str; 2] = [".ssh/authorized_keys", ".ssh/authorized_keys2"];

/// Hosting software that decides what each key may do.
#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Authoriser {
    Gitolite,
    Gitea,
}

/// The lines of every file in which sshd may find the account's keys or principals.
#[derive(Default)]
pub struct Keys {
    pub text: String,
    /// When the newest of those files was written.
    pub changed: Option<SystemTime>,
    /// Whether sshd asks a program for more keys or principals.
    pub come_from_a_program: bool,
    /// Whether sshd asks a forge for more keys.
    come_from_a_forge: bool,
}

pub fn usual_file(account: &Account) -> PathBuf {
    account.home.join(USUAL_FILES[0])
}

impl Keys {
    pub fn of(account: &Account, sshd: Option<&SshdConfig>) -> Self {
        let read = || Some(Self::read(account.name, account.uid, account.home, sshd));
        account.looks(read).unwrap_or_default()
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
        let texts: Vec<String> = files.iter().filter_map(slurp).collect();
        let programs = [setting("authorizedkeyscommand"), setting("authorizedprincipalscommand")].concat();
        Self {
            text: texts.join("\n"),
            changed: files.iter().filter_map(last_written).max(),
            come_from_a_program: programs.iter().any(|words| *words != ["none"]),
            come_from_a_forge: programs.iter().any(|words| asks_a_forge(words, name)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Key<'_>> {
        self.text.lines().filter_map(Key::parse)
    }

    /// The words of each key's `command=`.
    pub fn commands(&self) -> impl Iterator<Item = Vec<String>> {
        self.iter().filter(|key| key.command.is_some()).map(|key| key.words())
    }

    /// The name of the client who has logged in with the key `blob`: its comment, or else its fingerprint. Nobody can take
    /// an earlier key's name, or pass for an address.
    pub fn name_of(&self, blob: &str) -> Option<String> {
        let comment = self.iter().find(|key| key.blob == blob).map_or("", |key| key.comment);
        let is_its_own =
            || self.iter().find(|key| key.comment == comment).is_some_and(|key| key.blob == blob);
        let is_usable = !comment.is_empty() && range(comment).is_none() && is_its_own();
        if is_usable { Some(comment.into()) } else { fingerprint(blob) }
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

    pub fn lead_to_us(&self) -> bool {
        self.commands().any(|words| is_ours(&words))
    }

    pub fn all_lead_to_us(&self) -> bool {
        self.lead_to_us() && !self.come_from_a_program && self.iter().all(|key| is_ours(&key.words()))
    }

    /// Whether a key is bound to a command that a ForceCommand would override.
    pub fn have_other_commands(&self) -> bool {
        self.commands().any(|words| !is_ours(&words))
    }
}

/// Whether a command is one of git's own programs that serve, or our `shell`, and nothing more.
pub fn only_serves_git(command: &str) -> bool {
    let words = shlex::split(command).unwrap_or_default();
    let program = words.first().and_then(|word| word.rsplit('/').next()).unwrap_or_default();
    let serves = ["git-shell", "git-upload-pack", "git-receive-pack"].contains(&program)
        || program == "git-throttle" && words.contains(&"shell".into());
    serves && !command.contains([';', '&', '|', '<', '>', '`', '('])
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
