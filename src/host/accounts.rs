//! Local accounts, straight from `/etc/passwd`: a static executable cannot load NSS modules.

use std::path::Path;

use super::procfs::slurp;

pub struct Accounts(String);

pub struct Account<'a> {
    pub name: &'a str,
    uid: u32,
    pub home: &'a Path,
    pub shell: &'a Path,
}

impl Accounts {
    pub fn read() -> Self {
        Self(slurp("/etc/passwd").unwrap_or_default())
    }

    /// With no accounts, unless they `are_needed`.
    pub fn read_if(are_needed: bool) -> Self {
        if are_needed { Self::read() } else { Self(String::new()) }
    }

    pub fn iter(&self) -> impl Iterator<Item = Account<'_>> {
        self.0.lines().filter_map(|line| {
            let [name, _, uid, _, _, home, shell] = line.split(':').collect::<Vec<_>>()[..] else {
                return None;
            };
            Some(Account { name, uid: uid.parse().ok()?, home: Path::new(home), shell: Path::new(shell) })
        })
    }

    pub fn name(&self, uid: u32) -> String {
        self.iter()
            .find(|account| account.uid == uid)
            .map_or_else(|| format!("uid {uid}"), |found| found.name.into())
    }

    pub fn home(&self, name: &str) -> Option<&Path> {
        self.iter().find(|account| account.name == name).map(|account| account.home)
    }
}
