//! Descriptors: the standard streams, looking without reading, and what survives `exec`.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, SpliceFFlags, fcntl, tee};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::sendfile::sendfile64;
use nix::sys::socket::{MsgFlags, recv};
use nix::sys::stat::{SFlag, fstat};
use nix::unistd::{close, dup2_raw, pipe2, read, write};
use rustix::event::poll;
pub use rustix::event::{PollFd, PollFlags};

/// Descriptors that we hand to git start here: clear of 3 to 9, which shell scripts overwrite, and
/// under 64, past which the kernel must grow the descriptor table.
pub const FIRST_INHERITED: RawFd = 40;
pub const MOST_INHERITED: RawFd = 8;

/// A descriptor that this process inherited and never closes.
pub const fn inherited(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: nothing in this crate owns an inherited descriptor. If it is not open, calls get EBADF.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

/// The descriptors of `file` that an ancestor has handed down.
pub fn handed_down(file: &libc::stat) -> impl Iterator<Item = BorrowedFd<'static>> {
    let descriptors = (FIRST_INHERITED..FIRST_INHERITED + MOST_INHERITED).map(inherited);
    descriptors
        .filter(|&fd| fstat(fd).is_ok_and(|open| (open.st_dev, open.st_ino) == (file.st_dev, file.st_ino)))
}

pub const STDIN: BorrowedFd<'static> = inherited(0);
pub const STDOUT: BorrowedFd<'static> = inherited(1);
pub const STDERR: BorrowedFd<'static> = inherited(2);

/// Fills closed standard streams until `exec`, so that none of our files can land on one.
pub fn plug_closed_streams() {
    for stream in [STDIN, STDOUT, STDERR] {
        if fcntl(stream, FcntlArg::F_GETFD) == Err(Errno::EBADF)
            && let Ok(null) = File::options().read(true).write(true).open("/dev/null")
        {
            let _ = null.into_raw_fd();
        }
    }
}

/// A close-on-exec copy of `fd` at [`FIRST_INHERITED`] or above.
pub fn duplicate_high(fd: impl AsFd) -> io::Result<OwnedFd> {
    let copy = fcntl(fd, FcntlArg::F_DUPFD_CLOEXEC(FIRST_INHERITED))?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

pub fn keep_across_exec(fd: impl AsFd, keep: bool) -> io::Result<()> {
    fcntl(fd, FcntlArg::F_SETFD(if keep { FdFlag::empty() } else { FdFlag::FD_CLOEXEC }))?;
    Ok(())
}

/// Closes a descriptor that came from [`inherited`], in a forked process that has no use for it.
pub fn close_inherited(fd: BorrowedFd<'static>) {
    let _ = close(fd.as_raw_fd());
}

/// Watches `fd` for data, or for the end of it.
pub fn for_input(fd: &impl AsFd) -> PollFd<'_> {
    PollFd::new(fd, PollFlags::IN)
}

pub fn for_output(fd: &impl AsFd) -> PollFd<'_> {
    PollFd::new(fd, PollFlags::OUT)
}

/// Watches `fd` only for its other end to close, which `poll` reports unasked.
pub fn for_hang_up(fd: &impl AsFd) -> PollFd<'_> {
    PollFd::new(fd, PollFlags::empty())
}

/// Waits until something happens on one of `fds`, a signal comes, or `timeout` passes. Returns, for each, whether
/// something did.
pub fn wait(mut fds: Vec<PollFd>, timeout: Duration) -> Vec<bool> {
    if poll(&mut fds, timeout.try_into().ok().as_ref()).is_err_and(|errno| errno != rustix::io::Errno::INTR) {
        // Every caller loops: a poll that keeps failing must not become a spin.
        std::thread::sleep(timeout.min(Duration::from_millis(20)));
    }
    fds.iter().map(|fd| !fd.revents().is_empty()).collect()
}

/// Whether a read would return within `timeout`, with data or with the end of the input.
pub fn readable(fd: BorrowedFd, timeout: Duration) -> bool {
    wait(vec![for_input(&fd)], timeout)[0]
}

pub fn is_socket(fd: BorrowedFd) -> bool {
    fstat(fd).is_ok_and(|status| status.st_mode & libc::S_IFMT == libc::S_IFSOCK)
}

/// Whether the reader of `fd` has gone.
pub fn abandoned(fd: BorrowedFd) -> bool {
    wait(vec![for_hang_up(&fd)], Duration::ZERO)[0]
}

/// Writes a short message if `fd` has room, and drops it otherwise.
pub fn write_if_room(fd: BorrowedFd, bytes: &[u8]) {
    for piece in bytes.chunks(libc::PIPE_BUF) {
        if wait(vec![for_output(&fd)], Duration::ZERO)[0] {
            let _ = write(fd, piece);
        }
    }
}

/// An inherited descriptor as an unbuffered reader or writer.
pub struct Raw(pub BorrowedFd<'static>);

impl io::Read for Raw {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(read(self.0, buffer)?)
    }
}

impl io::Write for Raw {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(write(self.0, bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes a `part` of `file` to `output`, with no copy if that is a pipe. On an error, `part` is what is left.
pub fn send_file(file: &File, part: &mut std::ops::Range<u64>, output: BorrowedFd) -> io::Result<()> {
    while !part.is_empty() {
        match sendfile64(output, file, Some(&mut (part.start as i64)), (part.end - part.start) as usize)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            sent => part.start += sent as u64,
        }
    }
    Ok(())
}

/// Until this is dropped, a write to an inherited pipe takes only what there is room for.
pub struct WithoutWaiting(BorrowedFd<'static>, OFlag);

impl WithoutWaiting {
    pub fn on(fd: BorrowedFd<'static>) -> io::Result<Self> {
        let flags = OFlag::from_bits_retain(fcntl(fd, FcntlArg::F_GETFL)?);
        fcntl(fd, FcntlArg::F_SETFL(flags | OFlag::O_NONBLOCK))?;
        Ok(Self(fd, flags))
    }
}

impl Drop for WithoutWaiting {
    fn drop(&mut self) {
        let _ = fcntl(self.0, FcntlArg::F_SETFL(self.1));
    }
}

/// The content of a file that is written only once. The caller must check it against a checksum.
pub fn map(file: &File) -> io::Result<memmap2::Mmap> {
    // SAFETY: if the file is changed all the same, the checksum shows that. If it is cut short, the process dies.
    let bytes = unsafe { memmap2::Mmap::map(file) }?;
    // Since Linux 5.14, this makes a part that cannot be read an error. It would otherwise be a signal.
    match bytes.advise(memmap2::Advice::PopulateRead) {
        Err(error) if error.kind() != io::ErrorKind::InvalidInput => Err(error),
        _ => Ok(bytes),
    }
}

/// The bytes that wait in a pipe or socket.
pub fn unread(fd: impl AsFd) -> Option<u64> {
    rustix::io::ioctl_fionread(fd).ok()
}

/// Copies what has arrived on a pipe, socket or file, and leaves it there to be read.
pub fn peek(fd: BorrowedFd, buffer: &mut [u8]) -> io::Result<usize> {
    match SFlag::from_bits_truncate(fstat(fd)?.st_mode) & SFlag::S_IFMT {
        SFlag::S_IFIFO => {
            let (copy, sink) = pipe2(OFlag::O_CLOEXEC)?;
            let count = tee(fd, &sink, buffer.len(), SpliceFFlags::SPLICE_F_NONBLOCK)?;
            Ok(if count == 0 { 0 } else { read(&copy, buffer)? })
        }
        SFlag::S_IFSOCK => Ok(recv(fd.as_raw_fd(), buffer, MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT)?),
        _ => {
            let mut file = File::from(fd.try_clone_to_owned()?);
            let offset = file.stream_position()?;
            std::os::unix::fs::FileExt::read_at(&file, buffer, offset)
        }
    }
}

/// Points `streams` at `/dev/null`, in a forked process that must not keep them open.
pub fn let_go(streams: &[BorrowedFd<'static>]) {
    let Ok(null) = File::options().read(true).write(true).open("/dev/null") else { return };
    for stream in streams {
        // SAFETY: no `OwnedFd` holds an inherited descriptor, so none is left pointing at another file.
        let _ = unsafe { dup2_raw(&null, stream.as_raw_fd()) }.map(IntoRawFd::into_raw_fd);
    }
}

/// Whether the limit on descriptors leaves room for ours, above those that git needs.
pub fn has_room_above_git() -> bool {
    getrlimit(Resource::RLIMIT_NOFILE)
        .is_ok_and(|(soft, _)| soft >= (FIRST_INHERITED + MOST_INHERITED) as u64)
}

/// A copy of `fd` for the programs that this process runs, which is never closed.
pub fn pass_on(fd: impl AsFd) -> io::Result<RawFd> {
    let copy = duplicate_high(fd)?;
    keep_across_exec(&copy, true)?;
    Ok(copy.into_raw_fd())
}

/// A file in memory with `content`, to be read from its start.
pub fn file_with(content: &[u8]) -> io::Result<File> {
    let file = File::from(memfd_create("git-throttle", MFdFlags::MFD_CLOEXEC)?);
    std::os::unix::fs::FileExt::write_all_at(&file, content, 0)?;
    Ok(file)
}
