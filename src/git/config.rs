//! Git's configuration: the part that a repository cannot change, and our additions to it.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind::NotFound;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Result, ensure};

use super::executable::RealGit;
use super::repository::common_folder;
use crate::sys::trust::Place;
use crate::text::{fingerprint, quote};

pub const PARAMETERS: &str = "GIT_CONFIG_PARAMETERS";
pub const PACK_HOOK: &str = "uploadpack.packobjectshook";
/// The variable that is set by the pack hook which `enable` puts in git's config. That hook is never the operator's.
pub const NET: &str = "GIT_THROTTLE_NET";

fn has(text: &[u8], word: &str) -> bool {
    text.windows(word.len()).any(|window| window.eq_ignore_ascii_case(word.as_bytes()))
}

pub fn is_the_net(hook: &[u8]) -> bool {
    has(hook, NET)
}

/// Whether a pack hook may be set anywhere that `git` trusts, given its global `options`.
pub fn may_name_pack_hook(git: &RealGit, options: &[OsString], state_dir: &Path) -> bool {
    may_mention(&["packobjectshook"], git, options, state_dir)
}

/// The trusted settings that shape a pack.
pub fn about_packs(git: &RealGit, state_dir: &Path) -> Result<Vec<u8>> {
    if !may_mention(&["[pack", "'pack.", "compression", "bigfile"], git, &[], state_dir) {
        return Ok(Vec::new());
    }
    let shapes = |entry: &&[u8]| {
        ["pack.", "core.compression", "core.bigfile"].iter().any(|key| entry.starts_with(key.as_bytes()))
    };
    Ok(TrustedConfig::read(git, &[])?.entries().filter(shapes).collect::<Vec<_>>().join(&0))
}

/// A value for [`PARAMETERS`] with those of `settings` added that the operator has not made, for the repository in the
/// current folder. `None` if there are no such settings.
pub fn with_defaults(mut settings: Vec<(&str, u64)>, state_dir: &Path) -> Option<OsString> {
    let words: Vec<&str> = settings.iter().filter_map(|(key, _)| key.rsplit('.').next()).collect();
    let git = (!words.is_empty()).then(RealGit::on_path)??;
    let own = fs::read(common_folder().join("config")).unwrap_or_default();
    if words.iter().chain(&["include"]).any(|word| has(&own, word))
        || may_mention(&words, &git, &[], state_dir)
    {
        let question = ["git", "config", "--name-only", "--list"].map(OsString::from).into();
        let made = git.launch(question).child().output().ok()?.stdout;
        settings.retain(|(key, _)| !made.split(|&byte| byte == b'\n').any(|line| line == key.as_bytes()));
    }
    let added: Vec<Vec<u8>> =
        settings.iter().map(|(key, value)| format!("{key}={value}").into_bytes()).collect();
    (!added.is_empty()).then(|| with_parameters(&added))
}

/// The present value of [`PARAMETERS`], and then `settings`.
pub fn with_parameters(settings: &[Vec<u8>]) -> OsString {
    let earlier = env::var_os(PARAMETERS).filter(|text| !text.is_empty()).map(OsString::into_vec);
    let all: Vec<Vec<u8>> =
        earlier.into_iter().chain(settings.iter().map(|setting| quote(setting))).collect();
    OsString::from_vec(all.join(&b' '))
}

/// Only looks for `words`, which spares nearly every fetch a run of `git config`. A variable is read after a quote, as a
/// key stands in GIT_CONFIG_PARAMETERS.
fn may_mention(words: &[&str], git: &RealGit, options: &[OsString], state_dir: &Path) -> bool {
    let Some(system) = known_system_file(git, state_dir) else { return true };
    let mentions = |text: &[u8]| {
        let mentions_one = |line: &[u8]| words.iter().chain(&["include"]).any(|word| has(line, word));
        text.split(|&byte| byte == b'\n').any(|line| mentions_one(line) && !is_the_net(line))
    };
    let path =
        |name: &str, rest: &str| Some(PathBuf::from([env::var_os(name)?, rest.into()].join(OsStr::new(""))));
    let files = [
        path("GIT_CONFIG_SYSTEM", "").or(Some(system)),
        path("GIT_CONFIG_GLOBAL", ""),
        path("HOME", "/.gitconfig"),
        path("HOME", "/.config/git/config"),
        path("XDG_CONFIG_HOME", "/git/config"),
    ];
    let is_set =
        |name: &str| env::var_os(name).is_some_and(|value| mentions(&[b"'", value.as_bytes()].concat()));
    let counted = env::var("GIT_CONFIG_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(0_u16);
    options.iter().any(|option| mentions(option.as_bytes()))
        || is_set(PARAMETERS)
        || (0..counted).any(|index| is_set(&format!("GIT_CONFIG_KEY_{index}")))
        || files
            .iter()
            .flatten()
            .any(|file| fs::read(file).map_or_else(|error| error.kind() != NotFound, |text| mentions(&text)))
}

/// Where `git` has its system config file. Git is asked once, and the answer is kept as a link in `state_dir`.
fn known_system_file(git: &RealGit, state_dir: &Path) -> Option<PathBuf> {
    // A wrapper script may choose any config.
    if git.is_script {
        return None;
    }
    let status = git.path.metadata().ok()?;
    let uid = nix::unistd::geteuid().as_raw();
    let identity = [status.dev(), status.ino(), status.ctime() as u64, uid.into()];
    let link = state_dir.join(format!("gitconfig.{:016x}", fingerprint(bytemuck::bytes_of(&identity))));
    // In a shared folder, another account could have made the link.
    if link.symlink_metadata().is_ok_and(|link| link.uid() == uid) {
        return link.read_link().ok();
    }
    let path = system_file(git)?;
    let _ = Place::of(&link).and_then(|place| place.replace_with_link(&path));
    Some(path)
}

/// The system file's path is fixed when git is built, and git tells it only to an editor.
pub fn system_file(git: &RealGit) -> Option<PathBuf> {
    let mut command = git.launch(["git", "config", "--system", "--edit"].map(OsString::from).into()).child();
    let output = command
        .current_dir("/")
        .env("GIT_EDITOR", "printf %s")
        .env_remove("GIT_CONFIG_SYSTEM")
        .output()
        .ok()?;
    let path = PathBuf::from(OsString::from_vec(output.stdout));
    (output.status.success() && path.is_absolute()).then_some(path)
}

/// The settings that git trusts: system, global and command line, never a repository's own.
pub struct TrustedConfig(Vec<u8>);

impl TrustedConfig {
    /// Of git's global `options`, those that set configuration apply.
    pub fn read(git: &RealGit, options: &[OsString]) -> Result<Self> {
        let mut argv: Vec<OsString> = vec!["git".into()];
        let mut options = options.iter();
        while let Some(option) = options.next() {
            match option.as_bytes() {
                b"-c" | b"--config-env" => {
                    argv.push(option.clone());
                    argv.extend(options.next().cloned());
                }
                word if word.starts_with(b"--config-env=") => argv.push(option.clone()),
                _ => {}
            }
        }
        argv.extend(["config", "--null", "--list"].map(OsString::from));
        // Git reads these settings with no repository in view, so that no `gitdir` condition holds.
        let mut command = git.launch(argv).child();
        command.current_dir("/dev").env("GIT_CEILING_DIRECTORIES", "/");
        for name in ["GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE", "GIT_CONFIG"] {
            command.env_remove(name);
        }
        let output = command.output()?;
        ensure!(output.status.success(), "git config failed: {}", output.stderr.trim_ascii().escape_ascii());
        Ok(Self(output.stdout))
    }

    fn entries(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.0.split(|&byte| byte == 0)
    }

    /// Each value of `uploadpack.packObjectsHook`. The last is the one in force.
    pub fn pack_hooks(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.entries().filter_map(|entry| entry.strip_prefix(PACK_HOOK.as_bytes())?.strip_prefix(b"\n"))
    }

    pub fn has_branch_condition(&self) -> bool {
        self.entries().any(|entry| entry.starts_with(b"includeif.onbranch:"))
    }
}
