//! Root's one rule: never run, follow or write through what another account could have prepared.
//!
//! A path is walked one name at a time, each folder held by descriptor, so what was checked is what is used. Other
//! accounts have no rights to lose to a planted link, and follow any.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, openat, readlinkat, renameat};
use nix::sys::stat::{FileStat, Mode, SFlag, fstatat, mkdirat, umask};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};
use nix::unistd::{Gid, Uid, UnlinkatFlags, geteuid, setegid, seteuid, setgroups, symlinkat, unlinkat};

use super::clock::Moment;

/// The kernel follows this many symlinks in one path.
const MOST_LINKS: u32 = 40;
const TO_SEARCH: OFlag = OFlag::O_PATH.union(OFlag::O_DIRECTORY).union(OFlag::O_CLOEXEC);

/// A name in a folder that is held open. There need be no file of that name.
pub struct Place {
    folder: File,
    name: OsString,
    /// For messages.
    path: PathBuf,
    /// The first file or folder on the way that an account other than root can change.
    foreign: Option<PathBuf>,
    links: u32,
}

/// Runs `make` with the mode that it asks for, then puts the caller's umask back.
pub fn without_umask<T>(make: impl FnOnce() -> T) -> T {
    let saved = umask(Mode::empty());
    let made = make();
    umask(saved);
    made
}

fn is_a(status: &FileStat, kind: SFlag) -> bool {
    SFlag::from_bits_truncate(status.st_mode) & SFlag::S_IFMT == kind
}

/// The group's write bit counts even for root's group, since an ACL shows in that bit. The write bits of a sticky folder
/// such as `/tmp` do not count, since each file in it answers for itself. Nor do those of a device, since what is written
/// to a device does not change it.
fn others_can_change(status: &FileStat) -> bool {
    let is_sticky = is_a(status, SFlag::S_IFDIR) && status.st_mode & libc::S_ISVTX != 0;
    let is_writable = status.st_mode & 0o022 != 0;
    let has_content = !is_a(status, SFlag::S_IFLNK) && !is_a(status, SFlag::S_IFCHR);
    status.st_uid != 0 || is_writable && has_content && !is_sticky
}

fn distrust(text: String) -> io::Error {
    io::Error::new(io::ErrorKind::PermissionDenied, text)
}

/// Fails for root if another account can change `path`, or any folder or link on the way to it.
pub fn ensure_only_root_can_change(path: &Path) -> io::Result<()> {
    if !geteuid().is_root() {
        return Ok(());
    }
    let mut place = Place::top()?;
    match place.walk(&std::path::absolute(path)?, false).and_then(|()| place.follow()) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    place.note_if_foreign();
    match place.foreign {
        Some(foreign) => {
            Err(distrust(format!("an account other than root can change {}", foreign.display())))
        }
        None => Ok(()),
    }
}

/// Refuses, for root, to write to a file that has a second name. Another account may have made `path` a link to it.
pub fn ensure_no_hard_link(file: &File, path: &Path) -> io::Result<()> {
    if geteuid().is_root() && file.metadata()?.nlink() > 1 {
        return Err(distrust(format!("{} is a hard link, so root does not write to it", path.display())));
    }
    Ok(())
}

/// Runs `work` with no more rights to files than the account `uid` has, if this is root.
pub fn as_account<T>(uid: u32, gid: u32, work: impl FnOnce() -> T) -> io::Result<T> {
    if !geteuid().is_root() || uid == 0 {
        return Ok(work());
    }
    let own_group = nix::unistd::getegid();
    let own_groups = nix::unistd::getgroups()?;
    let lowered =
        setgroups(&[]).and_then(|()| setegid(Gid::from_raw(gid))).and_then(|()| seteuid(Uid::from_raw(uid)));
    let result = lowered.map(|()| work());
    seteuid(Uid::from_raw(0))?;
    setegid(own_group)?;
    setgroups(&own_groups)?;
    Ok(result?)
}

impl Place {
    /// The last name of `path` itself, even if that is a symlink.
    pub fn of(path: &Path) -> io::Result<Self> {
        Self::find(path, false)
    }

    /// Like [`Place::of`], but makes any missing folders above `path`, which all accounts may enter.
    pub fn making(path: &Path) -> io::Result<Self> {
        Self::find(path, true)
    }

    /// Wherever `path` leads.
    pub fn behind(path: &Path) -> io::Result<Self> {
        let mut place = Self::of(path)?;
        place.follow()?;
        Ok(place)
    }

    fn find(path: &Path, makes_folders: bool) -> io::Result<Self> {
        if !geteuid().is_root()
            && let Some(parent) = path.parent()
            && let Some(name) = path.file_name()
        {
            // This also works below a folder that the account may not search.
            match nix::fcntl::open(&Path::new(".").join(parent), TO_SEARCH, Mode::empty()) {
                Err(Errno::ENOENT) if makes_folders => {}
                folder => return Ok(Self::at(folder?.into(), name, path)),
            }
        }
        let mut place = Self::top()?;
        place.walk(&std::path::absolute(path)?, makes_folders)?;
        Ok(place)
    }

    fn at(folder: File, name: &OsStr, path: &Path) -> Self {
        Self { folder, name: name.into(), path: path.into(), foreign: None, links: 0 }
    }

    fn top() -> io::Result<Self> {
        Ok(Self::at(nix::fcntl::open("/", TO_SEARCH, Mode::empty())?.into(), ".".as_ref(), Path::new("/")))
    }

    fn walk(&mut self, path: &Path, makes_folders: bool) -> io::Result<()> {
        for component in path.components() {
            if component == Component::RootDir {
                *self = Self { foreign: self.foreign.take(), links: self.links, ..Self::top()? };
                continue;
            }
            if makes_folders && self.status().is_none() {
                match without_umask(|| mkdirat(&self.folder, &*self.name, Mode::from_bits_truncate(0o755))) {
                    Ok(()) | Err(Errno::EEXIST) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
            self.enter()?;
            self.name = component.as_os_str().into();
            self.path.push(component);
        }
        Ok(())
    }

    /// Goes into the folder that the present name stands for.
    fn enter(&mut self) -> io::Result<()> {
        self.follow()?;
        let folder = openat(&self.folder, &*self.name, TO_SEARCH | self.link_flag(), Mode::empty())?;
        self.folder = folder.into();
        self.name = ".".into();
        self.note_if_foreign();
        Ok(())
    }

    fn note_if_foreign(&mut self) {
        if self.foreign.is_none() && self.status().is_some_and(|status| others_can_change(&status)) {
            self.foreign = Some(self.path.clone());
        }
    }

    fn follow(&mut self) -> io::Result<()> {
        while let Some(link) = self.status().filter(|status| is_a(status, SFlag::S_IFLNK)) {
            self.note_if_foreign();
            if geteuid().is_root() && (self.foreign.is_some() || link.st_nlink > 1) {
                let path = self.path.display();
                return Err(distrust(format!("{path} is a symlink that another account could have made")));
            }
            if self.is_in_proc() {
                break;
            }
            self.links += 1;
            if self.links > MOST_LINKS {
                return Err(Errno::ELOOP.into());
            }
            let target = readlinkat(&self.folder, &*self.name)?;
            self.name = ".".into();
            self.path.pop();
            self.walk(Path::new(&target), false)?;
        }
        Ok(())
    }

    /// Links such as `/proc/1/fd/1` have no path for a target, so only the kernel can follow them.
    fn is_in_proc(&self) -> bool {
        fstatfs(&self.folder).is_ok_and(|system| system.filesystem_type() == PROC_SUPER_MAGIC)
    }

    fn link_flag(&self) -> OFlag {
        let is_trusted = self.foreign.is_none() || !geteuid().is_root();
        if is_trusted && self.is_in_proc() { OFlag::empty() } else { OFlag::O_NOFOLLOW }
    }

    pub fn status(&self) -> Option<FileStat> {
        fstatat(&self.folder, &*self.name, AtFlags::AT_SYMLINK_NOFOLLOW).ok()
    }

    pub fn is_symlink(&self) -> bool {
        self.status().is_some_and(|status| is_a(&status, SFlag::S_IFLNK))
    }

    /// Never waits on a FIFO. `mode` is for a file that `flags` make.
    pub fn open(&self, flags: OFlag, mode: u32) -> io::Result<File> {
        let all = flags | self.link_flag() | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK | OFlag::O_NOCTTY;
        let open = || openat(&self.folder, &*self.name, all, Mode::from_bits_truncate(mode));
        let file = File::from(if flags.contains(OFlag::O_CREAT) { without_umask(open) } else { open() }?);
        if flags.intersects(OFlag::O_WRONLY | OFlag::O_RDWR) {
            ensure_no_hard_link(&file, &self.path)?;
        }
        Ok(file)
    }

    pub fn make_folder(&self, mode: u32) -> io::Result<()> {
        Ok(without_umask(|| mkdirat(&self.folder, &*self.name, Mode::from_bits_truncate(mode)))?)
    }

    pub fn remove(&self) -> io::Result<()> {
        Ok(unlinkat(&self.folder, &*self.name, UnlinkatFlags::NoRemoveDir)?)
    }

    /// Fails unless the folder is empty.
    pub fn remove_folder(&self) -> io::Result<()> {
        Ok(unlinkat(&self.folder, &*self.name, UnlinkatFlags::RemoveDir)?)
    }

    /// Puts a new file here in one step. It is private until `prepare`, which also gets its temporary path, has run.
    pub fn replace(
        &self,
        content: &[u8],
        prepare: impl FnOnce(&File, &Path) -> io::Result<()>,
    ) -> io::Result<()> {
        self.put(|fresh| {
            let mut file = fresh.open(OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL, 0o600)?;
            file.write_all(content)?;
            prepare(&file, &fresh.path)
        })
    }

    /// Puts a symlink to `target` here in one step.
    pub fn replace_with_link(&self, target: &Path) -> io::Result<()> {
        self.put(|fresh| Ok(symlinkat(target, &fresh.folder, &*fresh.name)?))
    }

    fn put(&self, make: impl FnOnce(&Self) -> io::Result<()>) -> io::Result<()> {
        let name = format!(".tmp{}-{}", std::process::id(), Moment::now().0);
        let fresh = Self::at(self.folder.try_clone()?, name.as_ref(), &self.path.with_file_name(&name));
        let result =
            make(&fresh).and_then(|()| Ok(renameat(&self.folder, &*name, &self.folder, &*self.name)?));
        if result.is_err() {
            let _ = fresh.remove();
        }
        result
    }
}
