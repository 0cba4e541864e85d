//! A folder held by descriptor, so that what was checked is what is used.

use std::fs::{DirBuilder, File, Metadata};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat, renameat};
use nix::sys::stat::{Mode, fstatat, mkdirat, umask};
use nix::unistd::{UnlinkatFlags, geteuid, mkdir, mkfifoat, unlinkat};

/// What we make inside a folder is open to its group: the folder's own mode decides who gets in.
const SHARED: Mode = Mode::from_bits_truncate(0o660);

pub struct Folder {
    handle: File,
    path: PathBuf,
    mode: Mode,
}

/// Runs `make` with the mode that it asks for, then puts the caller's umask back.
pub fn without_umask<T>(make: impl FnOnce() -> T) -> T {
    let saved = umask(Mode::empty());
    let made = make();
    umask(saved);
    made
}

/// Makes a folder, and those above it, that every account may enter whatever the umask.
pub fn make_public(path: &Path) -> io::Result<()> {
    without_umask(|| DirBuilder::new().recursive(true).mode(0o755).create(path))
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

impl Folder {
    /// Opens a folder that nobody else can have prepared, making a private one if it is missing.
    pub fn open_or_make(path: &Path) -> Result<Self> {
        if let Some(folder) = Self::open(path)? {
            return Ok(folder);
        }
        let make = || match without_umask(|| mkdir(path, Mode::S_IRWXU)) {
            Err(Errno::EEXIST) => Ok(()),
            made => made.map_err(io::Error::from),
        };
        match (make(), path.parent()) {
            (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
                make_public(parent).and_then(|()| make())
            }
            (made, _) => made,
        }
        .with_context(|| format!("cannot make {}", path.display()))?;
        Self::open(path)?.with_context(|| format!("{} vanished", path.display()))
    }

    /// Opens a folder that is no symlink, belongs to this account or root, and is not open to all.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        // A trailing slash would make the kernel follow a symlink in spite of O_NOFOLLOW.
        let path: PathBuf = path.components().collect();
        let flags = OFlag::O_RDONLY | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let handle = match nix::fcntl::open(&path, flags, Mode::empty()) {
            Ok(fd) => File::from(fd),
            Err(Errno::ENOENT) => return Ok(None),
            Err(_) if path.is_symlink() => bail!("{} is a symlink, so it is not trusted", path.display()),
            Err(errno) => bail!("cannot open {}: {}", path.display(), errno.desc()),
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

    /// Insists that no other account can look inside, and keeps what it makes to this one.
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

    /// Opens `name` without following a symlink or waiting on a FIFO.
    pub fn file(&self, name: &str, flags: OFlag) -> io::Result<File> {
        let flags = flags | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let open = || openat(&self.handle, name, flags, self.mode);
        Ok(if flags.contains(OFlag::O_CREAT) { without_umask(open) } else { open() }?.into())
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
        if unlinkat(&self.handle, name, UnlinkatFlags::NoRemoveDir).is_err() {
            let _ = std::fs::remove_dir_all(self.path.join(name));
        }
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
