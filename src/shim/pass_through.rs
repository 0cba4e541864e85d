//! Every git command that is not a service: no ticket, no state, and no config unless git is lost.
//!
//! Git puts its exec folder first on PATH, which would lead `clone file://`, `daemon`, `http-backend`
//! and `shell` past the shims. So the shim folder becomes the exec folder, and the real one comes next.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::real_git::{self, EXEC_PATH, Program, RealGit, is_shim_folder};
use super::{become_or_fail, classify, say};
use crate::config::{Config, Places};
use crate::sys::process::{Launch, started_as};

/// `name` is `git`, or that of one of git's helper programs.
pub fn run(name: &[u8], argv: &[OsString]) -> u8 {
    let places = Places::new(None, None);
    let configured =
        || RealGit::find(places.git.as_deref(), Config::load(places.config.clone()).general.git.as_deref());
    let Some(git) = RealGit::find(places.git.as_deref(), None).or_else(configured) else {
        return real_git::missing();
    };
    let mut launch = git.launch(argv.to_vec());
    let inherited = env::var_os(EXEC_PATH).filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let (shims, chosen) = match inherited {
        Some(folder) if is_shim_folder(&folder) => (Some(folder), None),
        chosen => (own_folder(), chosen),
    };
    // Git's scripts ask this to find their libraries, which are in the real folder.
    if name == b"git"
        && argv.get(classify::skip_global_options(argv).0).is_some_and(|word| word == "--exec-path")
    {
        launch.env.push((EXEC_PATH, chosen.map(OsString::from)));
        return become_or_fail(&launch);
    }
    let real = git.exec_path();
    if name != b"git" {
        let helper = chosen.as_ref().or(real.as_ref()).map(|folder| folder.join(OsStr::from_bytes(name)));
        let Some(helper) =
            helper.filter(|path| real_git::inspect(path).is_some_and(|kind| kind != Program::Shim))
        else {
            say(format_args!("{} has no helper called {}", git.path.display(), name.escape_ascii()));
            return super::NOT_FOUND;
        };
        launch.program = helper;
    }
    // An exec folder that the user has chosen is left alone.
    if let (Some(shims), Some(real)) = (shims, real)
        && chosen.is_none_or(|chosen| chosen == real)
    {
        lead_through(&mut launch, &shims, &real);
    }
    become_or_fail(&launch)
}

fn lead_through(launch: &mut Launch, shims: &Path, real: &Path) {
    let path = real_git::search_path();
    let rest = env::split_paths(&path).filter(|folder| folder != shims && folder != real);
    if let Ok(path) = env::join_paths([shims.to_owned(), real.to_owned()].into_iter().chain(rest)) {
        launch.env.extend([(EXEC_PATH, Some(shims.into())), ("PATH", Some(path))]);
    }
}

/// The shim folder that we were started from, directly or through symlinks.
fn own_folder() -> Option<PathBuf> {
    let start = std::path::absolute(started_as()?).ok()?;
    let hops =
        std::iter::successors(Some(start), |path| Some(path.parent()?.join(fs::read_link(path).ok()?)));
    hops.take(8).filter_map(|path| path.parent().map(Path::to_owned)).find(|folder| is_shim_folder(folder))
}
