//! A folder held by descriptor, so that what was checked is what is used.

use std::ffi::CStr;
use std::fs::{File, Metadata};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::NixPath;
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat, renameat};
use nix::sys::stat::{Mode, fstatat, mkdirat};
use nix::unistd::{UnlinkatFlags, geteuid, mkfifoat, unlinkat};

use super::trust::{Place, ensure_no_hard_link, without_umask};

/// What we make inside a folder is open to its group: the folder's own mode decides who gets in.
const SHARED: Mode = Mode::from_bits_truncate(0o660);

/// How far down a tree is walked. None of our trees is nearly as deep.
const MOST_DEPTH: u32 = 16;
/// The least that a file which is not empty takes on disk.
pub const BLOCK: u64 = 4096;

pub struct Folder {
    handle: File,
    path: PathBuf,
    mode: Mode,
}

/// `path`, and then each path that its symlinks lead to.
pub fn symlink_hops(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let next = |path: &PathBuf| Some(path.parent()?.join(path.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), next).take(8)
}

/// Whether an open file has been deleted, or another renamed into its place.
pub fn is_unlinked(file: &File) -> bool {
    file.metadata().is_ok_and(|status| status.nlink() == 0)
}

/// Calls `visit` with each name in the folder `name`, if that is one and no symlink.
fn for_each_inside(parent: &File, name: &(impl NixPath + ?Sized), mut visit: impl FnMut(&File, &CStr)) {
    let flags = OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    let Ok(folder) = openat(parent.as_fd(), name, flags, Mode::empty()).map(File::from) else { return };
    let Ok(mut listing) = Dir::openat(&folder, ".", flags, Mode::empty()) else { return };
    for entry in listing.iter().flatten().filter(|entry| ![c".", c".."].contains(&entry.file_name())) {
        visit(&folder, entry.file_name());
    }
}

fn remove_tree(parent: &File, name: &(impl NixPath + ?Sized), depth: u32) {
    if unlinkat(parent, name, UnlinkatFlags::NoRemoveDir) == Err(Errno::EISDIR) && depth > 0 {
        for_each_inside(parent, name, |folder, name| remove_tree(folder, name, depth - 1));
        let _ = unlinkat(parent, name, UnlinkatFlags::RemoveDir);
    }
}

fn size_of_tree(parent: &File, name: &(impl NixPath + ?Sized), depth: u32) -> u64 {
    let Ok(status) = fstatat(parent, name, AtFlags::AT_SYMLINK_NOFOLLOW) else { return 0 };
    let mut bytes = on_disk(&status);
    if status.st_mode & libc::S_IFMT == libc::S_IFDIR && depth > 0 {
        for_each_inside(parent, name, |folder, name| bytes += size_of_tree(folder, name, depth - 1));
    }
    bytes
}

/// A file with a second name is left out, since another account may have linked it here.
fn set_attribute_in_tree(file: &File, attribute: &str, value: &[u8], depth: u32) -> io::Result<()> {
    let status = file.metadata()?;
    if status.is_dir() || status.nlink() == 1 {
        rustix::fs::fsetxattr(file, attribute, value, rustix::fs::XattrFlags::empty())?;
    }
    let mut result = Ok(());
    if status.is_dir() && depth > 0 {
        for_each_inside(file, ".", |folder, name| {
            let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC;
            if let (Ok(inside), Ok(())) = (openat(folder, name, flags, Mode::empty()), &result) {
                result = set_attribute_in_tree(&inside.into(), attribute, value, depth - 1);
            }
        });
    }
    result
}

pub fn on_disk(status: &libc::stat) -> u64 {
    (status.st_blocks as u64 * 512).max((status.st_size as u64).next_multiple_of(BLOCK))
}

impl Folder {
    /// Opens a folder that nobody else can have prepared, making a private one if it is missing.
    pub fn open_or_make(path: &Path) -> Result<Self> {
        if let Some(folder) = Self::open(path)? {
            return Ok(folder);
        }
        match Place::making(path).and_then(|place| place.make_folder(0o700)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => made.with_context(|| format!("cannot make {}", path.display()))?,
        }
        Self::open(path)?.with_context(|| format!("{} vanished", path.display()))
    }

    /// Opens a folder that is no symlink, belongs to this account or root, and is not open to all.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let path: PathBuf = path.components().collect();
        let handle = match Place::of(&path).and_then(|place| place.open(OFlag::O_DIRECTORY, 0)) {
            Ok(handle) => handle,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(_) if path.is_symlink() => bail!("{} is a symlink, so it is not trusted", path.display()),
            Err(error) => bail!("cannot open {}: {error}", path.display()),
        };
        let status = handle.metadata()?;
        if status.uid() != 0 && status.uid() != geteuid().as_raw() {
            bail!(
                "{} belongs to another account (uid {}), so it is not trusted",
                path.display(),
                status.uid()
            );
        }
        if status.mode() & 0o002 != 0 {
            bail!("{} is writable by everyone, so it is not trusted", path.display());
        }
        Ok(Some(Self { handle, path, mode: SHARED }))
    }

    /// A folder of any account's, in which root is only to look and to remove.
    pub fn visit(handle: File, path: PathBuf) -> Self {
        Self { handle, path, mode: SHARED }
    }

    /// Visits the folder `name` in this one, as [`Folder::visit`] does. New files there are as open as those here.
    pub fn folder(&self, name: &str) -> Option<Self> {
        let handle = self.file(name, OFlag::O_DIRECTORY).ok()?;
        Some(Self { handle, path: self.path.join(name), mode: self.mode })
    }

    /// The folders in this one that are called `prefix`, their owner's number and `suffix`, and that we can enter.
    pub fn accounts_folders(&self, prefix: &str, suffix: &str) -> Vec<Self> {
        let open = |name: String| {
            let uid: u32 = name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok()?;
            self.folder(&name).filter(|folder| folder.metadata().is_ok_and(|status| status.uid() == uid))
        };
        self.names().unwrap_or_default().into_iter().filter_map(open).collect()
    }

    /// The device and the inode, which are the same by whichever path the folder was reached.
    pub fn identity(&self) -> Option<(u64, u64)> {
        self.metadata().ok().map(|status| (status.dev(), status.ino()))
    }

    /// Insists that no other account can look inside, and makes new files private to this account.
    pub fn private(self) -> Result<Self> {
        let status = self.metadata()?;
        if status.uid() != geteuid().as_raw() || status.mode() & 0o077 != 0 {
            bail!("{} is open to other accounts; make it mode 700", self.path.display());
        }
        Ok(Self { mode: Mode::S_IRUSR | Mode::S_IWUSR, ..self })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        self.handle.metadata()
    }

    /// Opens `name` without following a symlink or waiting on a FIFO. To empty it, use [`File::set_len`]: `O_TRUNC`
    /// would act before the check.
    pub fn file(&self, name: &str, flags: OFlag) -> io::Result<File> {
        let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let open = || openat(&self.handle, name, flags, self.mode);
        let file = File::from(if flags.contains(OFlag::O_CREAT) { without_umask(open) } else { open() }?);
        if flags.intersects(OFlag::O_WRONLY | OFlag::O_RDWR) {
            ensure_no_hard_link(&file, &self.path.join(name))?;
        }
        Ok(file)
    }

    /// The content of the file `name`; empty if it cannot be read.
    pub fn read(&self, name: &str) -> Vec<u8> {
        let mut bytes = Vec::new();
        let _ = self.file(name, OFlag::O_RDONLY).and_then(|mut file| file.read_to_end(&mut bytes));
        bytes
    }

    /// Puts a file with `content` in the place of `name`, in one step. `prepare` sees the new file first.
    pub fn replace(
        &self,
        name: &str,
        content: &[u8],
        prepare: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        let fresh = format!("{name}.{}.{}", std::process::id(), super::clock::Moment::now().0);
        let mut file = self.file(&fresh, OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL)?;
        let replaced =
            file.write_all(content).and_then(|()| prepare(&file)).and_then(|()| self.rename(&fresh, name));
        if replaced.is_err() {
            self.remove(&fresh);
        }
        replaced
    }

    /// Opens `name` for reading and writing, and makes it if need be.
    pub fn shared_file(&self, name: &str) -> io::Result<File> {
        match self.file(name, OFlag::O_RDWR) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.file(name, OFlag::O_RDWR | OFlag::O_CREAT)
            }
            other => other,
        }
    }

    pub fn make_fifo(&self, name: &str) -> io::Result<()> {
        Ok(without_umask(|| mkfifoat(&self.handle, name, self.mode))?)
    }

    pub fn stat(&self, name: &str) -> io::Result<libc::stat> {
        Ok(fstatat(&self.handle, name, AtFlags::AT_SYMLINK_NOFOLLOW)?)
    }

    /// Whether `name` still leads to `file`.
    pub fn holds(&self, name: &str, file: &File) -> bool {
        matches!((self.stat(name), file.metadata()), (Ok(named), Ok(open)) if named.st_ino == open.ino())
    }

    /// Whether another open file has an exclusive `flock` on `name`.
    pub fn is_flocked(&self, name: &str) -> bool {
        self.file(name, OFlag::O_RDONLY).is_ok_and(|file| super::lock::is_flocked(&file))
    }

    /// Removes `name` if it can; a leftover is harmless to every caller.
    pub fn remove(&self, name: &str) {
        let _ = unlinkat(&self.handle, name, UnlinkatFlags::NoRemoveDir);
    }

    /// Removes `name` unless another file has taken its place.
    pub fn remove_if_same(&self, name: &str, file: &File) {
        if self.holds(name, file) {
            self.remove(name);
        }
    }

    /// Removes a file, or a folder with all that is in it.
    pub fn remove_tree(&self, name: &str) {
        remove_tree(&self.handle, name, MOST_DEPTH);
    }

    /// What a file, or a folder with all that is in it, takes on disk.
    pub fn size_of_tree(&self, name: &str) -> u64 {
        size_of_tree(&self.handle, name, MOST_DEPTH)
    }

    /// Sets an extended attribute on this folder and on all that is in it. It follows no link.
    pub fn set_attribute_throughout(&self, attribute: &str, value: &[u8]) -> io::Result<()> {
        set_attribute_in_tree(&self.handle, attribute, value, MOST_DEPTH)
    }

    /// Makes a folder that is as open as the files here are.
    pub fn make_folder(&self, name: &str) -> io::Result<PathBuf> {
        let mode = Mode::from_bits_truncate(self.mode.bits() | (self.mode.bits() & 0o444) >> 2);
        without_umask(|| mkdirat(&self.handle, name, mode))?;
        Ok(self.path.join(name))
    }

    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        Ok(renameat(&self.handle, from, &self.handle, to)?)
    }

    /// Makes the renames so far outlast a crash.
    pub fn sync(&self) -> io::Result<()> {
        self.handle.sync_all()
    }

    pub fn names(&self) -> io::Result<Vec<String>> {
        let mut dir = Dir::openat(&self.handle, ".", OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?;
        Ok(dir
            .iter()
            .flatten()
            .filter_map(|entry| Some(entry.file_name().to_str().ok()?.to_owned()))
            .collect())
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        let disk = nix::sys::statvfs::fstatvfs(&self.handle)?;
        Ok(disk.blocks_available().saturating_mul(disk.fragment_size()))
    }
}
