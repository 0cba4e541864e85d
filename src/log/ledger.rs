//! What must be remembered even when the pool is unusable: when each kind of fault was last logged,
//! and how often `on_error` let work through.
//!
//! Each account has one small file, in the state folder if it can, else in a temporary folder.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nix::fcntl::OFlag;
use nix::unistd::geteuid;

use crate::sys::clock::Moment;
use crate::sys::folder::Folder;
use crate::sys::lock;
use crate::sys::trust::Place;
use crate::text::fingerprint;

const FALLBACKS: [&str; 2] = ["/dev/shm", "/tmp"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Config,
    Pool,
    Refusal,
    Cache,
    Stall,
    Log,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Page {
    let_through: u64,
    logged: [Moment; 6],
    withheld: [u64; 6],
}

pub struct Ledger<'a> {
    state_dir: &'a Path,
    /// What the name of every account's file starts with.
    prefix: String,
}

fn read(file: &File) -> Page {
    let mut page = Page::zeroed();
    let _ = file.read_at(bytemuck::bytes_of_mut(&mut page), 0);
    page
}

fn open(path: &Path, write: bool) -> Option<File> {
    let flags = if write { OFlag::O_RDWR | OFlag::O_CREAT } else { OFlag::O_RDONLY };
    Place::of(path).and_then(|place| place.open(flags, 0o644)).ok()
}

impl<'a> Ledger<'a> {
    pub fn of(state_dir: &'a Path) -> Self {
        let prefix = format!("git-throttle.faults.{:016x}.", fingerprint(state_dir.as_os_str().as_bytes()));
        Self { state_dir, prefix }
    }

    fn folders(&self) -> impl Iterator<Item = PathBuf> {
        let trusted = Folder::open(self.state_dir).ok().flatten().map(|folder| folder.path().to_owned());
        trusted.into_iter().chain(FALLBACKS.map(PathBuf::from))
    }

    fn update<T>(&self, change: impl Fn(&mut Page) -> T) -> Option<T> {
        let uid = geteuid().as_raw();
        self.folders().find_map(|folder| {
            let file = open(&folder.join(format!("{}{uid}", self.prefix)), true)?;
            let status = file.metadata().ok()?;
            if !status.is_file() || status.uid() != uid || status.nlink() != 1 {
                return None;
            }
            // Without the lock, the worst is a count that is one short.
            let _ = lock::flock_within(&file, Duration::from_millis(50));
            let mut page = read(&file);
            let result = change(&mut page);
            file.write_all_at(bytemuck::bytes_of(&page), 0).ok()?;
            Some(result)
        })
    }

    /// If a message on `topic` may go out now, how many were withheld before it.
    pub fn may_log(&self, topic: Topic) -> Option<u64> {
        let quiet = Duration::from_secs(if topic == Topic::Refusal { 5 } else { 60 });
        let decide = |page: &mut Page| {
            let now = Moment::now();
            let topic = topic as usize;
            if now.since(page.logged[topic]) < quiet {
                page.withheld[topic] = page.withheld[topic].saturating_add(1);
                return None;
            }
            page.logged[topic] = now;
            Some(std::mem::take(&mut page.withheld[topic]))
        };
        self.update(decide).unwrap_or(Some(0))
    }

    pub fn count_let_through(&self) {
        self.update(|page| page.let_through = page.let_through.saturating_add(1));
    }

    /// How often `on_error` has let work through, over all accounts.
    pub fn let_through(&self) -> u64 {
        let entries = self.folders().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
        let ours = entries.filter(|entry| entry.file_name().as_bytes().starts_with(self.prefix.as_bytes()));
        ours.filter_map(|entry| open(&entry.path(), false))
            .fold(0_u64, |sum, file| sum.wrapping_add(read(&file).let_through))
    }
}
