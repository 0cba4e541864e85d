//! The balance of each client and class that has a budget. The file has a fixed size, and is opened only for work
//! that has a budget.
//!
//! Clients that are known only by an address have half of the file, so that no number of them can push a named client
//! out. In each half, the smallest debt makes way for a new balance. A balance that is used up never makes way.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nix::fcntl::OFlag;

use crate::config::LONGEST_NAME;
use crate::policy::budget::{Amounts, Balance, Budget, Per};
use crate::policy::pattern::Requester;
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;
use crate::sys::lock::flock_within;
use crate::text::{fingerprint, padded, unpadded};

const NAME: &str = "budgets.v1";
const SETS: u64 = 1024;
const WAYS: usize = 8;
/// The lock is held for microseconds, unless its holder has been stopped.
const LOCK_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct StoredBalance {
    key: u64,
    pub balance: Balance,
    /// When all that was used will have been earned back.
    full_at: Moment,
    /// Until when the balance lets no clone in.
    used_up_until: Moment,
    class: [u8; LONGEST_NAME],
    /// Empty for the balance of a whole class.
    client: [u8; 128],
}

impl StoredBalance {
    pub fn class(&self) -> String {
        unpadded(&self.class)
    }

    pub fn client(&self) -> String {
        unpadded(&self.client)
    }
}

/// Whose balance it is.
#[derive(Clone)]
pub struct Payer {
    class: String,
    client: String,
    is_anonymous: bool,
}

impl Payer {
    pub fn of(class: &str, budget: &Budget, requester: &Requester) -> Self {
        let is_own = budget.per == Per::Client;
        let client = if is_own { requester.client.clone() } else { String::new() };
        Self { class: class.into(), client, is_anonymous: is_own && requester.is_anonymous }
    }

    fn key(&self) -> u64 {
        // An operation is charged by the name in its label, which has only the end of a long one.
        let client: [u8; 96] = padded(self.client.as_bytes());
        fingerprint(&[self.class.as_bytes(), &client].join(&0)).max(1)
    }

    fn offset(&self) -> u64 {
        let set = u64::from(self.is_anonymous) * SETS
            + u64::from(crc32fast::hash(&self.key().to_le_bytes())) % SETS;
        set * size_of::<[StoredBalance; WAYS]>() as u64
    }
}

/// The file of balances, locked until this is dropped.
pub struct Balances(File);

impl Balances {
    pub fn open(folder: &Folder) -> io::Result<Self> {
        let file = folder.shared_file(NAME)?;
        // If its holder has been stopped, go on without the lock. To lose a charge is better than to hold up git.
        flock_within(&file, LOCK_PATIENCE)?;
        Ok(Self(file))
    }

    /// For a state folder on disk, after a reboot: the times in a balance are those of one boot.
    pub fn discard(folder: &Folder) {
        folder.remove(NAME);
    }

    fn read_set(&self, payer: &Payer) -> io::Result<[StoredBalance; WAYS]> {
        let mut set = [StoredBalance::zeroed(); WAYS];
        self.0.read_at(bytemuck::bytes_of_mut(&mut set), payer.offset())?;
        Ok(set)
    }

    pub fn get(&self, payer: &Payer) -> io::Result<Balance> {
        let found = self.read_set(payer)?.into_iter().find(|stored| stored.key == payer.key());
        Ok(found.map_or(Balance::zeroed(), |stored| stored.balance))
    }

    pub fn charge(&self, payer: &Payer, budget: &Budget, amounts: Amounts, now: Moment) -> io::Result<()> {
        let set = self.read_set(payer)?;
        let key = payer.key();
        let candidates =
            set.iter().enumerate().filter(|(_, stored)| stored.key == key || stored.used_up_until <= now);
        let Some((way, old)) = candidates.min_by_key(|(_, stored)| (stored.key != key, stored.full_at))
        else {
            return Ok(());
        };
        let mut balance = if old.key == key { old.balance } else { Balance::zeroed() };
        budget.charge(&mut balance, amounts, now);
        let stored = StoredBalance {
            key,
            balance,
            full_at: now.after(budget.time_to_fill(&balance, now)),
            used_up_until: budget
                .overdraft(&balance, true, now)
                .map_or(Moment::NEVER, |overdraft| now.after(overdraft.wait)),
            class: padded(payer.class.as_bytes()),
            client: padded(payer.client.as_bytes()),
        };
        self.0.write_all_at(
            bytemuck::bytes_of(&stored),
            payer.offset() + (way * size_of::<StoredBalance>()) as u64,
        )
    }

    fn read_file(file: &File) -> Vec<StoredBalance> {
        let mut balances = vec![StoredBalance::zeroed(); 2 * SETS as usize * WAYS];
        let _ = file.read_at(bytemuck::cast_slice_mut(&mut balances), 0);
        balances
    }

    /// The balances that are not full.
    pub fn read_all(folder: &Folder, now: Moment) -> Vec<StoredBalance> {
        let mut balances =
            folder.file(NAME, OFlag::O_RDONLY).map(|file| Self::read_file(&file)).unwrap_or_default();
        balances.retain(|stored| stored.full_at > now);
        balances
    }

    /// Returns how many balances it has erased.
    pub fn erase(folder: &Folder, is_theirs: impl Fn(&str) -> bool) -> io::Result<usize> {
        if folder.stat(NAME).is_err() {
            return Ok(0);
        }
        let Self(file) = Self::open(folder)?;
        let mut erased = 0;
        for (index, stored) in Self::read_file(&file).iter().enumerate() {
            if stored.client[0] != 0 && is_theirs(&stored.client()) {
                file.write_all_at(
                    bytemuck::bytes_of(&StoredBalance::zeroed()),
                    (index * size_of::<StoredBalance>()) as u64,
                )?;
                erased += 1;
            }
        }
        Ok(erased)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::budget::Rate;

    #[test]
    fn a_million_addresses_take_bounded_room_and_wash_out_no_known_debt() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = Folder::open_or_make(scratch.path()).unwrap();
        let balances = Balances::open(&folder).unwrap();
        let now = Moment(1);
        let clones = Some(Rate { amount: 5.0, period: Duration::from_secs(3600), written: String::new() });
        let budget = Budget { cpu: None, clones, bytes: None, per: Per::Client };
        let payer =
            |client: &str, is_anonymous| Payer { class: "all".into(), client: client.into(), is_anonymous };
        let known = [(payer("alice", false), 1.0), (payer("192.0.2.1", true), 5.0)];
        for (payer, clones) in &known {
            balances.charge(payer, &budget, [0.0, *clones, 0.0], now).unwrap();
        }
        for number in 0..1_000_000 {
            let clones = if number % 2 == 0 { 1.0 } else { 9.0 };
            balances.charge(&payer(&number.to_string(), true), &budget, [0.0, clones, 0.0], now).unwrap();
        }
        let left = known.map(|(payer, _)| budget.left(&balances.get(&payer).unwrap(), now).next().unwrap().1);
        assert_eq!(left, [4.0, 0.0]);
        assert!(folder.stat(NAME).unwrap().st_size < 4 << 20);
    }
}
