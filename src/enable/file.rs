//! A server's config file, which may be in another account's folder. It is found once, and then read and replaced there.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::fcntl::OFlag;
use rustix::fs::{XattrFlags, fgetxattr, flistxattr, fremovexattr, fsetxattr};

use crate::sys::trust::Place;

/// The kernel's bound on a list of attributes, and on each value.
const LONGEST_ATTRIBUTE: usize = 1 << 16;
/// These attributes are not copied: they sign the old content, and the kernel makes them anew.
const SIGNATURES: [&[u8]; 2] = [b"security.ima", b"security.evm"];

pub struct EditableFile {
    place: Place,
    old: Option<File>,
    /// `None` if the file is missing.
    pub content: Option<Vec<u8>>,
}

impl EditableFile {
    /// Makes the folders above `path`, if need be.
    pub fn open(path: &Path) -> Result<Self> {
        let unreadable = || format!("cannot read {}", path.display());
        let place = Place::making(path).with_context(unreadable)?;
        ensure!(!place.is_symlink(), "{} is a symlink; edit its target by hand", path.display());
        let mut old = match place.open(OFlag::O_RDONLY, 0) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Ok(Self { place, old: None, content: None });
            }
            old => old.with_context(unreadable)?,
        };
        let status = old.metadata()?;
        ensure!(
            status.is_file() && status.nlink() == 1,
            "{} is a hard link, or no plain file; edit it by hand",
            path.display()
        );
        let mut content = Vec::new();
        old.read_to_end(&mut content).with_context(unreadable)?;
        Ok(Self { place, old: Some(old), content: Some(content) })
    }

    /// Replaces the file in one step, once `check` has accepted the new one. A file that was missing gets `mode`.
    pub fn replace(&self, content: &[u8], mode: u32, check: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        Ok(self.place.replace(content, |new, path| {
            match &self.old {
                Some(old) => copy_access(old, new)?,
                None => new.set_permissions(Permissions::from_mode(mode))?,
            }
            new.sync_all()?;
            check(path).map_err(io::Error::other)
        })?)
    }

    pub fn remove(&self) -> io::Result<()> {
        self.place.remove()
    }
}

fn attribute_names(file: &File) -> io::Result<Vec<Vec<u8>>> {
    let mut list = vec![0; LONGEST_ATTRIBUTE];
    let length = match flistxattr(file, &mut list[..]) {
        Err(rustix::io::Errno::NOTSUP) => 0,
        length => length?,
    };
    let names = list[..length].split(|&byte| byte == 0);
    Ok(names.filter(|name| !name.is_empty() && !SIGNATURES.contains(name)).map(Vec::from).collect())
}

/// Copies the owner, the mode and the extended attributes, among which are the ACL and the security label.
fn copy_access(old: &File, new: &File) -> io::Result<()> {
    let status = old.metadata()?;
    let names = attribute_names(old)?;
    // A folder's default ACL gives the new file an ACL that the old file may not have had.
    for name in attribute_names(new)?.iter().filter(|name| !names.contains(name)) {
        fremovexattr(new, &name[..])?;
    }
    let mut value = vec![0; LONGEST_ATTRIBUTE];
    for name in names {
        let length = fgetxattr(old, &name[..], &mut value[..])?;
        fsetxattr(new, &name[..], &value[..length], XattrFlags::empty())?;
    }
    fchown(new, Some(status.uid()), Some(status.gid()))?;
    new.set_permissions(Permissions::from_mode(status.mode() & 0o777))
}
