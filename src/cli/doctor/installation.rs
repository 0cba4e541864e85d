//! Checks of what is installed: git, the shims and the config file.

use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::findings::Findings;
use crate::cache::Store;
use crate::git::executable::{self, RealGit, is_shim_folder};
use crate::setup::Setup;
use crate::shim::{callback, folder};

/// The oldest git that the test suite has passed on.
const OLDEST_GIT: (u32, u32) = (2, 39);

pub fn git(findings: &mut Findings, git: Option<&RealGit>) {
    let Some(git) = git else {
        return findings
            .problem("no real git was found".into(), "install git, or set `git` in the config file");
    };
    let (said, version) = git.version();
    let text = format!("{} is {said}", git.path.display());
    if version.is_some()
        && let Err(error) = callback::operator_hook(git, &[])
    {
        let text = format!("fetches are charged for their connection and are not cached: {error:#}");
        findings.problem(text, "see `git config --global --list` and `git config --system --list`");
    }
    match version {
        None => findings.problem(
            format!("{} does not run as git", git.path.display()),
            "name a working git in the config file",
        ),
        Some(version) if version < OLDEST_GIT => {
            findings.note(
                text,
                &format!("versions before {}.{} are untested: upgrade git", OLDEST_GIT.0, OLDEST_GIT.1),
            );
        }
        Some(_) => findings.ok(text),
    }
}

pub fn linking(findings: &mut Findings) {
    if !cfg!(target_feature = "crt-static") {
        findings.note(
            "this binary is linked dynamically, so each request starts more slowly than it need".into(),
            "build it in a checkout, with no RUSTFLAGS: `cargo install --git` ignores .cargo/config.toml",
        );
    }
}

pub fn path(findings: &mut Findings, git: Option<&RealGit>) {
    let serving = |folder: &PathBuf| executable::inspect(&folder.join("git-upload-pack")).is_some();
    let folders: Vec<PathBuf> = std::env::split_paths(&executable::search_path()).filter(serving).collect();
    let on_path = folders.iter().position(|folder| is_shim_folder(folder));
    match on_path {
        Some(0) => findings.ok(format!("{} comes first on PATH", folders[0].display())),
        Some(later) => findings.problem(
            format!(
                "{} comes before the shims in {} on PATH",
                folders[0].display(),
                folders[later].display()
            ),
            "put the shim folder first",
        ),
        None => findings.note(
            "no shim folder is on this PATH".into(),
            "none is needed if sshd or the web server names the shims itself: see the ways in, below",
        ),
    }
    let shims = on_path.map(|index| folders[index].clone()).or(folder::in_use());
    if let Some(shims) = shims
        && let Some(missing) = folder::names(git).iter().find(|name| !shims.join(name).exists())
    {
        let text = format!("{} has no {}, which git or a hook may need", shims.display(), missing.display());
        findings.note(text, &format!("git-throttle install-shims {}", shims.display()));
    }
}

/// Whether this account could write `path`, or make it.
pub fn can_write(path: &Path) -> bool {
    path.ancestors()
        .find(|path| path.exists())
        .is_some_and(|nearest| access(nearest, AccessFlags::W_OK).is_ok())
}

pub fn config(findings: &mut Findings, setup: &Setup) {
    let general = &setup.config.general;
    let file = setup.config.path();
    let (plan, settings) = setup.config.explain(&setup.machine());
    for fault in &plan.faults {
        findings.problem(fault.cause_at(file), &fault.suggestion);
    }
    for remark in setup.config.remarks(&settings) {
        findings.note(remark.cause_at(file), &remark.suggestion);
    }
    if plan.faults.is_empty() {
        findings.ok(file.map_or("no file, so the defaults apply".into(), |file| {
            format!("{} has no faults", file.display())
        }));
    }
    if let Some(git) = general.git.as_deref()
        && RealGit::at(git).is_none()
    {
        findings.problem(format!("git = {} is no real git", git.display()), "correct or remove that key");
    }
    if let Some(log) = general.log.as_deref()
        && (!can_write(log) || !log.parent().is_some_and(Path::is_dir))
    {
        findings.problem(
            format!("cannot write the log {}", log.display()),
            "make its folder, writable by every account that serves git",
        );
    }
    if general.cache.enabled {
        let fix = "set pack_objects_cache.dir to a folder that this account can write";
        match (Store::open_existing(&general.cache), Store::path(&general.cache)) {
            (Err(error), _) => findings.problem(format!("the cache is not used: {error:#}"), fix),
            (_, path) if !can_write(&path) => {
                findings.problem(format!("cannot write the cache in {}", path.display()), fix)
            }
            _ => {}
        }
    }
}
