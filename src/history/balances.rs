//! The balance of each client and class that has a budget. The file has a fixed size, and is opened only for work
//! that has a budget.
//!
//! Clients that are known only by an address have half of the file, so that no number of them can push a named client
//! out. In each half, the smallest debt makes way for a new balance. A balance that is used up never makes way: clients that
//! find no place share one balance.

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
/// How long after a partial clone its client may fetch the files for its checkout, whatever its balance.
const GRACE: Duration = Duration::from_secs(60);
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

    /// Never 0.
    pub fn short_key(&self) -> u32 {
        (self.key() as u32).max(1)
    }

    /// For the clients of its class that have found no place.
    fn shared(&self) -> Self {
        Self { class: self.class.clone(), client: "(others)".into(), is_anonymous: false }
    }

    /// A grace is stored as a balance of no class, which lasts until it is full.
    fn for_grace(&self) -> Self {
        Self { class: String::new(), ..self.clone() }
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

    /// Where the balance of `payer` is or can be put, and what it is; `None` if there is no place for it.
    fn find(&self, payer: &Payer, now: Moment) -> io::Result<Option<(u64, StoredBalance)>> {
        let key = payer.key();
        let set = self.read_set(payer)?.into_iter().enumerate();
        let places = set.filter(|(_, stored)| stored.key == key || stored.used_up_until <= now);
        Ok(places.min_by_key(|(_, stored)| (stored.key != key, stored.full_at)).map(|(way, stored)| {
            let (class, client) = (padded(payer.class.as_bytes()), padded(payer.client.as_bytes()));
            let own = if stored.key == key {
                stored
            } else {
                StoredBalance { key, class, client, ..Zeroable::zeroed() }
            };
            (payer.offset() + (way * size_of::<StoredBalance>()) as u64, own)
        }))
    }

    pub fn get(&self, payer: &Payer, now: Moment) -> io::Result<Balance> {
        let found = match self.find(payer, now)? {
            None => self.find(&payer.shared(), now)?,
            own => own,
        };
        Ok(found.map_or(Balance::zeroed(), |(_, stored)| stored.balance))
    }

    /// Returns whether `payer` has a balance of its own.
    pub fn charge(&self, payer: &Payer, budget: &Budget, amounts: Amounts, now: Moment) -> io::Result<bool> {
        let own = self.find(payer, now)?;
        let found = if own.is_some() { own } else { self.find(&payer.shared(), now)? };
        if let Some((offset, mut stored)) = found {
            budget.charge(&mut stored.balance, amounts, now);
            stored.full_at = now.after(budget.time_to_fill(&stored.balance, now));
            let overdraft = budget.overdraft(&stored.balance, true, now);
            stored.used_up_until = overdraft.map_or(Moment::NEVER, |overdraft| now.after(overdraft.wait));
            self.0.write_all_at(bytemuck::bytes_of(&stored), offset)?;
        }
        Ok(own.is_some())
    }

    pub fn give_grace(&self, payer: &Payer, now: Moment) -> io::Result<()> {
        let Some((offset, stored)) = self.find(&payer.for_grace(), now)? else { return Ok(()) };
        self.0
            .write_all_at(bytemuck::bytes_of(&StoredBalance { full_at: now.after(GRACE), ..stored }), offset)
    }

    pub fn has_grace(&self, payer: &Payer, now: Moment) -> io::Result<bool> {
        Ok(self.find(&payer.for_grace(), now)?.is_some_and(|(_, stored)| stored.full_at > now))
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
        balances.retain(|stored| stored.full_at > now && stored.class[0] != 0);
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
        let left =
            known.map(|(payer, _)| budget.left(&balances.get(&payer, now).unwrap(), now).next().unwrap().1);
        assert_eq!(left, [4.0, 0.0]);
        let newcomer = payer("192.0.2.2", true);
        assert!(!balances.charge(&newcomer, &budget, [0.0, 5.0, 0.0], now).unwrap(), "it has no place");
        assert!(budget.overdraft(&balances.get(&newcomer, now).unwrap(), true, now).is_some());
        assert!(folder.stat(NAME).unwrap().st_size < 4 << 20);
    }
}
