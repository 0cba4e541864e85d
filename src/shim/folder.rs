//! The shim folder: a link to this executable under each of git's names.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::classify::{Service, program_name};
use super::real_git::{Program, RealGit, inspect};
use crate::sys::folder::make_public;

/// `git`, the services, and the helper programs of `git`, which git looks for in GIT_EXEC_PATH.
/// A link with a helper's name only hands over to that helper, wherever it is by then.
pub fn names(git: Option<&RealGit>) -> Vec<OsString> {
    let mut names: Vec<OsString> = Service::ALL.iter().map(|service| service.program().into()).collect();
    names.push("git".into());
    if let Some(folder) = git.and_then(RealGit::exec_path) {
        let size = |path: &Path| fs::metadata(path).map(|status| status.len()).ok();
        let built_in = size(&folder.join("git"));
        let helpers = fs::read_dir(&folder).into_iter().flatten().flatten().filter(|entry| {
            let is_program = inspect(&entry.path()).is_some_and(|kind| kind != Program::Shim);
            entry.file_name().as_bytes().starts_with(b"git-") && is_program && size(&entry.path()) != built_in
        });
        names.extend(helpers.map(|entry| entry.file_name()));
    }
    names.sort();
    names.dedup();
    names
}

/// A shim, or a link to one that has been removed or is yet to be installed.
fn is_ours(path: &Path) -> bool {
    let named = |target: std::path::PathBuf| program_name(target.as_os_str()) == b"git-throttle";
    inspect(path) == Some(Program::Shim) || fs::read_link(path).is_ok_and(named)
}

/// Safe to repeat, also under load. If a name belongs to another program, nothing is changed.
pub fn install(folder: &Path, target: &Path, git: Option<&RealGit>) -> Result<usize> {
    let names = names(git);
    for path in names.iter().map(|name| folder.join(name)) {
        let free = path.symlink_metadata().is_err() || is_ours(&path);
        ensure!(free, "{} exists and is not a shim; give the shims a folder of their own", path.display());
    }
    make_public(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let fresh = folder.join(format!(".new-shim-{}", std::process::id()));
    for name in &names {
        let linked = symlink(target, &fresh).and_then(|()| fs::rename(&fresh, folder.join(name)));
        linked.with_context(|| format!("cannot write to {}", folder.display()))?;
    }
    Ok(names.len())
}

/// Removes the shims, and the folder if nothing else is in it.
pub fn remove(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name() != "git-throttle" && is_ours(&entry.path()) {
            fs::remove_file(entry.path())
                .with_context(|| format!("cannot remove {}", entry.path().display()))?;
        }
    }
    let _ = fs::remove_dir(folder);
    Ok(())
}
