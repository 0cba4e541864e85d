//! Every git command that is not a service. The config is parsed only if it names the command, if the command may write,
//! or if git is lost.
//!
//! The programs that such a command starts are led through the shims, or `clone file://`, `daemon`,
//! `http-backend` and `shell` would go past them.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::exit::{NOT_FOUND, become_or_fail, no_real_git};
use super::{folder, gc, http};
use crate::config::{Config, Places};
use crate::git::executable::{EXEC_PATH, Program, RealGit, inspect, is_shim_folder};
use crate::git::invocation::skip_global_options;
use crate::log::say;
use crate::sys::process::Launch;

/// `name` is `git`, or that of one of git's helper programs.
pub fn run(name: &[u8], argv: &[OsString]) -> u8 {
    if name == b"git-shell"
        && let Some(forced) = our_forced_command(argv)
    {
        return become_or_fail(&forced);
    }
    let places = Places::new(None, None);
    let configured =
        || RealGit::find(places.git.as_deref(), Config::load(places.config.clone()).general.git.as_deref());
    let Some(git) = RealGit::find(places.git.as_deref(), None).or_else(configured) else {
        return no_real_git();
    };
    let mut launch = git.launch(argv.to_vec());
    let inherited = env::var_os(EXEC_PATH).filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let chosen = inherited.filter(|folder| !is_shim_folder(folder));
    let words: Vec<&[u8]> = match name.strip_prefix(b"git-") {
        Some(helper) => vec![helper],
        None => argv.iter().skip(skip_global_options(argv).0).map(|word| word.as_bytes()).collect(),
    };
    // Git's scripts ask this to find their libraries, which are in the real folder.
    if let [b"--exec-path", ..] = words[..] {
        launch.env.push((EXEC_PATH, chosen.map(OsString::from)));
        return become_or_fail(&launch);
    }
    let real = git.exec_path();
    if name != b"git" {
        let helper = chosen.as_ref().or(real.as_ref()).map(|folder| folder.join(OsStr::from_bytes(name)));
        let Some(helper) = helper.filter(|path| inspect(path).is_some_and(|kind| kind != Program::Shim))
        else {
            say(format_args!("{} has no helper called {}", git.path.display(), name.escape_ascii()));
            return NOT_FOUND;
        };
        launch.program = helper;
    }
    let bare = launch.clone();
    if let (Some(shims), Some(real)) = (folder::in_use(), real) {
        folder::lead_through(&mut launch, &shims, &real);
    }
    match words[..] {
        [b"http-backend", ..] => http::serve(launch, &bare, places),
        _ => gc::run_under_push(launch, &words, places),
    }
}

/// sshd runs a forced command through the login shell, and `git-shell` would refuse ours. Given that shell's
/// arguments, this is the command if it is `git-throttle shell`. sshd sets SSH_ORIGINAL_COMMAND only for a forced
/// command, which tells it from one that the client chose.
fn our_forced_command(argv: &[OsString]) -> Option<Launch> {
    let [_, flag, command] = argv else { return None };
    if env::var_os("SSH_ORIGINAL_COMMAND").is_none() || flag != "-c" {
        return None;
    }
    let words = shlex::split(command.to_str()?)?;
    let (program, mut rest) = words.split_first()?;
    while rest.first()?.starts_with("--") {
        rest = rest.get(if rest[0].contains('=') { 1 } else { 2 }..)?;
    }
    (Path::new(program).ends_with("git-throttle") && rest[0] == "shell")
        .then(|| Launch::of(words.iter().map(OsString::from).collect()))
}
