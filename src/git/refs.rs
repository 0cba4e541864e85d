//! The refs of the repository in the current folder. To spare a fetch one more process, they are read directly if they are plain
//! files in the usual place. Otherwise git is asked.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{env, fs};

use super::repository::common_folder;
use crate::sys::clock::file_age;
use crate::sys::process::Launch;

/// The longest step of the clock that stamps files.
const CLOCK_TICK: Duration = Duration::from_millis(10);

fn are_in_files() -> bool {
    let config = fs::read(common_folder().join("config")).unwrap_or_default();
    env::var_os("GIT_REFERENCE_BACKEND").is_none()
        && !String::from_utf8_lossy(&config).to_lowercase().contains("refstorage")
}

fn ask(arguments: &[&str]) -> Option<String> {
    let mut git = Launch::of(["git"].iter().chain(arguments).map(Into::into).collect()).child();
    String::from_utf8(git.output().ok().filter(|output| output.status.success())?.stdout).ok()
}

/// The commit at HEAD.
pub fn head() -> Option<String> {
    if !are_in_files() {
        return Some(ask(&["rev-parse", "--verify", "--quiet", "HEAD"])?.trim_end().to_owned());
    }
    let head = fs::read_to_string("HEAD").ok()?;
    let common = common_folder();
    let Some(name) = head.trim_end().strip_prefix("ref: ") else { return Some(head.trim_end().to_owned()) };
    fs::read_to_string(common.join(name)).map(|id| id.trim_end().to_owned()).ok().or_else(|| {
        let mut lines =
            BufReader::new(fs::File::open(common.join("packed-refs")).ok()?).lines().map_while(Result::ok);
        lines.find_map(|line| Some(line.strip_suffix(name)?.strip_suffix(' ')?.to_owned()))
    })
}

fn changed(status: &fs::Metadata) -> SystemTime {
    UNIX_EPOCH + Duration::new(status.ctime() as u64, status.ctime_nsec() as u32)
}

/// A text that changes whenever a tag does; `None` if there is no telling.
pub fn tags_version() -> Option<String> {
    if are_in_files() {
        return stamps_of_tags();
    }
    ask(&["for-each-ref", "--format=%(objectname)", "refs/tags"])
}

/// Git writes a ref by renaming a file, which changes that file's folder. This returns only once no further change could
/// get the same time stamp; `None` if the file system's stamps are too coarse to wait for that.
fn stamps_of_tags() -> Option<String> {
    let common = common_folder();
    let mut paths = ["packed-refs", "refs/tags"].map(|name| common.join(name)).to_vec();
    let mut stamps = Vec::new();
    while let Some(path) = paths.pop() {
        let Ok(status) = fs::metadata(&path) else { continue };
        let age = file_age(changed(&status));
        if status.ctime_nsec() == 0 && age <= Duration::from_secs(2) {
            return None;
        }
        std::thread::sleep(CLOCK_TICK.saturating_sub(age));
        stamps.push((status.ino(), status.len(), changed(&status)));
        // A folder with two links has no folders in it.
        if status.is_dir() && status.nlink() != 2 {
            let entries = fs::read_dir(path).ok()?.flatten();
            paths.extend(
                entries
                    .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                    .map(|entry| entry.path()),
            );
        }
    }
    Some(format!("{stamps:?}"))
}
