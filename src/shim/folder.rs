//! The shim folder: a link to this executable under each of git's names.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use strum::VariantArray;

use crate::git::executable::{EXEC_PATH, Program, RealGit, inspect, is_shim_folder, search_path};
use crate::git::invocation::{Service, program_name};
use crate::sys::folder::symlink_hops;
use crate::sys::process::{Launch, started_as};
use crate::sys::trust::Place;

/// Shell libraries that hooks load from GIT_EXEC_PATH. Ours are one line each, which loads the real one.
pub const LIBRARIES: [&str; 3] = ["git-sh-setup", "git-sh-i18n", "git-mergetool--lib"];

fn library(name: &OsStr) -> Option<String> {
    let name = LIBRARIES.into_iter().find(|library| name == *library)?;
    Some(format!(". \"$(GIT_EXEC_PATH='' git --exec-path)/{name}\"\n"))
}

/// The shim folder that this process was started through, or else the one that is installed with it.
pub fn in_use() -> Option<PathBuf> {
    let named = env::var_os(EXEC_PATH).filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let start = started_as().and_then(|path| std::path::absolute(path).ok());
    let hops =
        start.iter().flat_map(|path| symlink_hops(path)).filter_map(|hop| Some(hop.parent()?.to_owned()));
    let installed = || Some(env::current_exe().ok()?.parent()?.parent()?.join("libexec/git-throttle"));
    named
        .into_iter()
        .chain(hops)
        .chain(std::iter::once_with(installed).flatten())
        .find(|folder| is_shim_folder(folder))
}

/// Makes `launch` start other git programs through `shims`. Git puts its exec folder first on PATH, so the exec folder
/// must be the shim folder, with the `real` one next on PATH. An exec folder that the user has chosen is left alone.
pub fn lead_through(launch: &mut Launch, shims: &Path, real: &Path) -> bool {
    let is_chosen =
        env::var_os(EXEC_PATH).is_some_and(|folder| !folder.is_empty() && folder != shims && folder != real);
    if is_chosen {
        return false;
    }
    let path = search_path();
    let rest = env::split_paths(&path).filter(|folder| folder != shims && folder != real);
    let path = env::join_paths([shims.to_owned(), real.to_owned()].into_iter().chain(rest));
    let Ok(path) = path else { return false };
    launch.env.extend([(EXEC_PATH, Some(shims.into())), ("PATH", Some(path))]);
    true
}

/// `git`, the services, and the helper programs of `git`, which git looks for in GIT_EXEC_PATH.
/// A link with a helper's name only hands over to that helper, wherever it is by then.
pub fn names(git: Option<&RealGit>) -> Vec<OsString> {
    let mut names: Vec<OsString> = Service::VARIANTS.iter().map(|service| service.program().into()).collect();
    names.extend(LIBRARIES.into_iter().chain(["git"]).map(OsString::from));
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
    let named = |target: PathBuf| program_name(target.as_os_str()) == b"git-throttle";
    let is_library = |text: String| fs::read(path).is_ok_and(|found| found == text.as_bytes());
    path.file_name().and_then(library).is_some_and(is_library)
        || inspect(path) == Some(Program::Shim)
        || fs::read_link(path).is_ok_and(named)
}

/// Safe to repeat, also under load. If a name belongs to another program, nothing is changed.
pub fn install(folder: &Path, target: &Path, git: Option<&RealGit>) -> Result<usize> {
    let names = names(git);
    for path in names.iter().map(|name| folder.join(name)) {
        let free = path.symlink_metadata().is_err() || is_ours(&path);
        ensure!(free, "{} exists and is not a shim; give the shims a folder of their own", path.display());
    }
    for name in &names {
        let place =
            Place::making(&folder.join(name)).with_context(|| format!("cannot make {}", folder.display()))?;
        let linked = match library(name) {
            Some(text) => place
                .replace(text.as_bytes(), |file, _| file.set_permissions(fs::Permissions::from_mode(0o644))),
            None => place.replace_with_link(target),
        };
        linked.with_context(|| format!("cannot write to {}", folder.display()))?;
    }
    Ok(names.len())
}

/// Removes the shims, and the folder if nothing else is in it.
pub fn remove(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name() != "git-throttle" && is_ours(&entry.path()) {
            (Place::of(&entry.path()).and_then(|place| place.remove()))
                .with_context(|| format!("cannot remove {}", entry.path().display()))?;
        }
    }
    let _ = Place::of(folder).and_then(|place| place.remove_folder());
    Ok(())
}
