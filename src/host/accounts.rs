//! Local accounts, straight from `/etc/passwd`: a static executable cannot load NSS modules.

use std::path::PathBuf;

use super::slurp;

pub struct Accounts(String);

impl Accounts {
    pub fn read() -> Self {
        Self(slurp("/etc/passwd").unwrap_or_default())
    }

    fn lookup(&self, known: usize, value: &str, wanted: usize) -> Option<&str> {
        self.0.lines().find(|line| line.split(':').nth(known) == Some(value))?.split(':').nth(wanted)
    }

    pub fn name(&self, uid: u32) -> String {
        self.lookup(2, &uid.to_string(), 0).map_or_else(|| format!("uid {uid}"), str::to_owned)
    }

    pub fn home(&self, name: &str) -> Option<PathBuf> {
        self.lookup(0, name, 5).map(PathBuf::from)
    }
}
