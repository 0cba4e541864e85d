//! Every git command that is not a service: no ticket, no state, and no config unless git is lost.
//!
//! The programs that such a command starts are led through the shims, or `clone file://`, `daemon`,
//! `http-backend` and `shell` would go past them.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::real_git::{self, EXEC_PATH, Program, RealGit, is_shim_folder};
use super::{become_or_fail, classify, folder, gc, http, say, ssh};
use crate::config::{Config, Places};

/// `name` is `git`, or that of one of git's helper programs.
pub fn run(name: &[u8], argv: &[OsString]) -> u8 {
    if name == b"git-shell"
        && let Some(forced) = ssh::our_forced_command(argv)
    {
        return become_or_fail(&forced);
    }
    let places = Places::new(None, None);
    let configured =
        || RealGit::find(places.git.as_deref(), Config::load(places.config.clone()).general.git.as_deref());
    let Some(git) = RealGit::find(places.git.as_deref(), None).or_else(configured) else {
        return real_git::missing();
    };
    let mut launch = git.launch(argv.to_vec());
    let inherited = env::var_os(EXEC_PATH).filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let chosen = inherited.filter(|folder| !is_shim_folder(folder));
    let words: Vec<&[u8]> = match name.strip_prefix(b"git-") {
        Some(helper) => vec![helper],
        None => argv.iter().skip(classify::skip_global_options(argv).0).map(|word| word.as_bytes()).collect(),
    };
    // Git's scripts ask this to find their libraries, which are in the real folder.
    if let [b"--exec-path", ..] = words[..] {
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
    if let (Some(shims), Some(real)) = (folder::in_use(), real) {
        folder::lead_through(&mut launch, &shims, &real);
    }
    match words[..] {
        [b"http-backend", ..] => http::serve(launch, places),
        _ => gc::run_under_push(launch, &words, places),
    }
}
