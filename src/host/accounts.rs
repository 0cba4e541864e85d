//! Local accounts, straight from `/etc/passwd`: a static executable cannot load NSS modules.

use std::fmt;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::procfs::slurp;
use crate::sys::trust::as_account;
use crate::text::printable;

pub struct Accounts(String);

pub struct Account<'a> {
    pub name: &'a str,
    pub uid: u32,
    gid: u32,
    pub home: &'a Path,
    pub shell: &'a Path,
}

impl Account<'_> {
    /// Runs `look` with this account's rights, so that its links lead root to nothing that it could not read itself.
    pub fn looks<T>(&self, look: impl FnOnce() -> Option<T>) -> Option<T> {
        as_account(self.uid, self.gid, look).ok()?
    }

    /// The text of one of its files.
    pub fn read(&self, file: &Path) -> Option<String> {
        self.looks(|| slurp(file))
    }
}

/// Whoever runs a command.
pub struct Operator {
    pub account: String,
    /// The account that they logged in as, if they have changed to another.
    pub login: Option<String>,
}

impl Operator {
    pub fn this() -> Self {
        let accounts = Accounts::read();
        let account = accounts.name(nix::unistd::geteuid().as_raw());
        // The kernel's record of the login, where it keeps one, cannot be forged as sudo's variable can.
        let audited =
            slurp("/proc/self/loginuid").and_then(|uid| uid.parse().ok()).filter(|&uid| uid != u32::MAX);
        let named = || Some(printable(std::env::var_os("SUDO_USER")?.as_encoded_bytes()));
        let login = audited.map(|uid| accounts.name(uid)).filter(|login| *login != account).or_else(named);
        Self { account, login }
    }
}

impl fmt::Display for Operator {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.login {
            Some(login) => write!(out, "{login} as {}", self.account),
            None => out.write_str(&self.account),
        }
    }
}

impl Accounts {
    pub fn read() -> Self {
        Self(slurp("/etc/passwd").unwrap_or_default())
    }

    /// Reads the accounts only if they `are_needed`. Otherwise the list is empty.
    pub fn read_if(are_needed: bool) -> Self {
        if are_needed { Self::read() } else { Self(String::new()) }
    }

    pub fn iter(&self) -> impl Iterator<Item = Account<'_>> {
        self.0.lines().filter_map(|line| {
            let [name, _, uid, gid, _, home, shell] = line.split(':').collect::<Vec<_>>()[..] else {
                return None;
            };
            Some(Account {
                name,
                uid: uid.parse().ok()?,
                gid: gid.parse().ok()?,
                home: Path::new(home),
                shell: Path::new(shell),
            })
        })
    }

    pub fn name(&self, uid: u32) -> String {
        self.iter()
            .find(|account| account.uid == uid)
            .map_or_else(|| format!("uid {uid}"), |found| found.name.into())
    }

    /// Whether the account `uid` is this process's own, or owns `folder`, or is in its group.
    pub fn can_enter(&self, uid: u32, folder: &Path) -> bool {
        let is_let_in = |status: Metadata| {
            let Some(account) = self.iter().find(|account| account.uid == uid) else { return false };
            let groups = slurp("/etc/group").unwrap_or_default();
            let lists_account = |line: &str| match line.split(':').collect::<Vec<_>>()[..] {
                [_, _, gid, members] => {
                    gid.parse() == Ok(status.gid()) && members.split(',').any(|member| member == account.name)
                }
                _ => false,
            };
            uid == status.uid() || account.gid == status.gid() || groups.lines().any(lists_account)
        };
        uid == nix::unistd::geteuid().as_raw() || folder.metadata().is_ok_and(is_let_in)
    }

    pub fn named(&self, name: &str) -> Option<Account<'_>> {
        self.iter().find(|account| account.name == name)
    }
}
