//! Where a pack stage sends its pack: through `upload-pack`, or straight to the client.
//!
//! `upload-pack` copies each byte twice, which is most of the cost of a stored pack. Once its hook has closed both
//! outputs, it only waits for the hook to end, and writes nothing, not even a keepalive. So the hook can then write the
//! packets itself.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::{dup2_stderr, dup2_stdout, pipe2, read};

use super::invocation::speaks_protocol_2;
use super::pkt_line::{Band, MOST_ON_A_BAND, data_header, on_band};
use crate::host::process::upload_pack_above;
use crate::sys::fd::{self, Raw, STDERR, STDOUT};
use crate::sys::signal::close_with_parent;

const FIRST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(100);

/// The `upload-pack` that this process has gone past.
static PASSED: OnceLock<u32> = OnceLock::new();

#[derive(Clone, Copy)]
pub enum Outlet {
    Relayed,
    /// `messages` has what is written to our stderr, such as the line of `cancel`.
    Direct {
        connection: BorrowedFd<'static>,
        messages: BorrowedFd<'static>,
    },
}

/// Whether this pack stage has given up its own stdout and stderr.
pub fn is_direct() -> bool {
    PASSED.get().is_some()
}

/// Whether the `upload-pack` that started this pack stage has gone.
pub fn is_orphaned() -> bool {
    PASSED.get().map_or_else(|| fd::abandoned(STDOUT), |&upload_pack| parent_id() != upload_pack)
}

/// The device and inode of what `path` leads to, if that is a pipe or a socket.
fn stream(path: impl AsRef<Path>) -> Option<(u64, u64)> {
    let status = fs::metadata(path).ok()?;
    (status.file_type().is_fifo() || status.file_type().is_socket()).then(|| (status.dev(), status.ino()))
}

fn own_stream(fd: BorrowedFd) -> Option<(u64, u64)> {
    stream(format!("/proc/self/fd/{}", fd.as_raw_fd()))
}

/// The descriptors by which `upload_pack` reads our outputs. `None` unless it has just those two, and writes to
/// `connection`.
fn relays(upload_pack: u32, connection: BorrowedFd) -> Option<[PathBuf; 2]> {
    let folder = PathBuf::from(format!("/proc/{upload_pack}/fd"));
    if stream(folder.join("1"))? != own_stream(connection)? {
        return None;
    }
    let ours = [own_stream(STDOUT)?, own_stream(STDERR)?];
    let descriptors = fs::read_dir(folder).ok()?.filter_map(|entry| Some(entry.ok()?.path()));
    let relays: Vec<PathBuf> =
        descriptors.filter(|path| stream(path).is_some_and(|stream| ours.contains(&stream))).collect();
    relays.try_into().ok()
}

impl Outlet {
    /// Goes past `upload-pack` if that is safe. Nothing must have been written to stdout, and no other process may have
    /// our stdout or stderr. Only with protocol 2 is it known which packets the client expects.
    pub fn take_over(connection: BorrowedFd<'static>) -> Self {
        let parent = parent_id();
        let unfit = OFlag::O_NONBLOCK | OFlag::O_APPEND;
        let suits_sendfile =
            fcntl(connection, FcntlArg::F_GETFL).is_ok_and(|flags| flags & unfit.bits() == 0);
        if !suits_sendfile || !speaks_protocol_2() || upload_pack_above(std::process::id()) != Some(parent) {
            return Self::Relayed;
        }
        let Some(relays) = relays(parent, connection) else { return Self::Relayed };
        let (Ok(null), Ok((messages, stderr))) =
            (File::options().write(true).open("/dev/null"), pipe2(OFlag::O_CLOEXEC | OFlag::O_NONBLOCK))
        else {
            return Self::Relayed;
        };
        // Whoever ends `upload-pack` means to end the fetch.
        if close_with_parent(connection).is_err() || parent_id() != parent {
            return Self::Relayed;
        }
        let _ = PASSED.set(parent);
        let _ = (dup2_stdout(null), dup2_stderr(stderr));
        let mut nap = FIRST_NAP;
        while relays.iter().any(|path| stream(path).is_some()) {
            std::thread::sleep(nap);
            nap = (nap * 2).min(LONGEST_NAP);
        }
        Self::Direct { connection, messages: fd::inherited(messages.into_raw_fd()) }
    }

    pub fn fd(self) -> BorrowedFd<'static> {
        match self {
            Self::Relayed => STDOUT,
            Self::Direct { connection, .. } => connection,
        }
    }

    pub fn send_file(self, file: &File, part: Range<u64>) -> io::Result<()> {
        let Self::Direct { connection, messages } = self else { return fd::send_file(file, part, STDOUT) };
        for start in part.clone().step_by(MOST_ON_A_BAND) {
            let mut message = [0; 256];
            if let Ok(length @ 1..) = read(messages, &mut message) {
                let packet = on_band(Band::Progress, &String::from_utf8_lossy(&message[..length]));
                Raw(connection).write_all(packet.as_bytes())?;
            }
            let end = part.end.min(start + MOST_ON_A_BAND as u64);
            Raw(connection).write_all(data_header((end - start) as usize).as_bytes())?;
            fd::send_file(file, start..end, connection)?;
        }
        Ok(())
    }
}

impl Write for Outlet {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Self::Direct { connection, .. } = *self else { return Raw(STDOUT).write(bytes) };
        let data = &bytes[..bytes.len().min(MOST_ON_A_BAND)];
        Raw(connection).write_all(&[data_header(data.len()).as_bytes(), data].concat())?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
