//! The sampler lease, which lets one process at a time read the machine and check for stalls.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt as _;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use fs2::FileExt;
use nix::fcntl::OFlag;

use crate::config::Config;
use crate::sys::clock::Moment;
use crate::sys::folder::Folder;

const NAME: &str = "sampler";
/// A lease is held for about a millisecond. One this old belongs to a stopped process.
pub const LAPSES: Duration = Duration::from_secs(1);

/// What the file says of its last holder.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Stamp {
    taken: Moment,
    config: u64,
}

fn stamp(file: &File) -> Option<Stamp> {
    let mut stamp = Stamp::zeroed();
    file.read_exact_at(bytemuck::bytes_of_mut(&mut stamp), 0).ok().map(|()| stamp)
}

/// Never waits. The lease lasts until the file is closed: by drop, `exec` or death.
pub fn take(folder: &Folder, now: Moment, config: &Config) -> io::Result<Option<File>> {
    for _ in 0..2 {
        let file = folder.shared_file(NAME)?;
        if FileExt::try_lock_exclusive(&file).is_ok() {
            file.write_all_at(bytemuck::bytes_of(&Stamp { taken: now, config: config.identity() }), 0)?;
            return Ok(Some(file));
        }
        if stamp(&file).is_some_and(|stamp| now.since(stamp.taken) < LAPSES) {
            break;
        }
        // If the lease's holder was only slow, two processes take a reading, and the table accepts the first.
        folder.remove(NAME);
    }
    Ok(None)
}

/// Whether `config` is the file that the lease's last holder read; `None` if nobody has held it.
pub fn was_taken_with(folder: &Folder, config: &Config) -> Option<bool> {
    Some(stamp(&folder.file(NAME, OFlag::O_RDONLY).ok()?)?.config == config.identity())
}
