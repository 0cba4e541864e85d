//! The last fetch of each account that came by no shim. Each is a file in the state folder, with the way in and the program
//! that started git.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use nix::unistd::geteuid;

use crate::policy::operation::Way;
use crate::sys::clock::{file_age, modified};
use crate::sys::folder::Folder;
use crate::text::printable;

const PREFIX: &str = "round.";
/// A way round that nobody has taken for this long is taken to be closed.
const REMEMBERED: Duration = Duration::from_secs(86400);

#[derive(Clone)]
pub struct WayRound {
    pub uid: u32,
    pub way: String,
    pub starter: String,
    pub seen: SystemTime,
    pub file: PathBuf,
}

pub fn note(folder: &Folder, way: Way, starter: &str) {
    let line = format!("{} {starter}", <&str>::from(way));
    let _ = folder.replace(&format!("{PREFIX}{}", geteuid()), line.as_bytes(), |_| Ok(()));
}

pub fn all(folder: &Folder) -> Vec<WayRound> {
    let read = |name: String| {
        let status = folder.stat(&name).ok()?;
        let line = printable(&folder.read(&name));
        let (way, starter) = line.split_once(' ')?;
        let (seen, file) = (modified(&status), folder.path().join(name));
        Some(WayRound { uid: status.st_uid, way: way.into(), starter: starter.into(), seen, file })
    };
    let names = folder.names().unwrap_or_default().into_iter().filter(|name| name.starts_with(PREFIX));
    names.filter_map(read).filter(|round| file_age(round.seen) < REMEMBERED).collect()
}
