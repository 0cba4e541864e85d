//! Making `upload-pack` call us when it builds a pack, and finding the hook that it would have called.

use std::env;
use std::ffi::OsString;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{PathBuf, absolute};

use anyhow::{Result, ensure};

use super::classify::{Invocation, program_name};
use super::serve::Origin;
use crate::pool::Setup;
use crate::sys::fd;
use crate::sys::process::{Launch, started_as};
use crate::text::quote;

const KEY: &str = "uploadpack.packobjectshook";
const PARAMETERS: &str = "GIT_CONFIG_PARAMETERS";
const COMMAND: &str = "pack-objects-hook";
const FROM_SHIM: &str = "--from-shim";

/// The file to call back. After an upgrade that is the new one, under the old one's name.
fn own_executable() -> Option<PathBuf> {
    env::current_exe().ok().filter(|path| path.exists()).or_else(|| absolute(started_as()?).ok())
}

/// Names our hook in the environment of `launch`, which outranks git's config files. Returns whether it could.
pub fn install(launch: &mut Launch, call: &Invocation, setup: &Setup, origin: &Origin) -> bool {
    let (Some(executable), Ok(state_dir)) = (own_executable(), absolute(&setup.state_dir)) else {
        return false;
    };
    let renamed = !program_name(executable.as_os_str()).starts_with(b"git-throttle");
    let mut words: Vec<OsString> = vec![executable.into()];
    words.extend(renamed.then(|| super::AS_COMMAND.into()));
    words.extend(["--state-dir".into(), state_dir.into()]);
    if let Some(config) = setup.config.path().and_then(|path| absolute(path).ok()) {
        words.extend(["--config".into(), config.into()]);
    }
    words.extend([COMMAND.into(), FROM_SHIM.into()]);
    words.extend(origin.client.map(|name| format!("--client={name}").into()));
    // The hook's own stdout leads only to upload-pack. On this copy it can see the client hang up.
    if let Ok(copy) = fd::duplicate_high(fd::STDOUT)
        && fd::keep_across_exec(&copy, true).is_ok()
    {
        words.push(format!("--client-fd={}", copy.as_raw_fd()).into());
        let _ = copy.into_raw_fd();
    }
    let mut setting = format!("{KEY}=exec").into_bytes();
    words.iter().for_each(|word| setting.extend([b" ".to_vec(), quote(word.as_bytes())].concat()));

    if call.subcommand > 1 {
        // Git's options may name a hook, also through an include, and only a later `-c` outranks them.
        launch.argv.splice(call.subcommand..call.subcommand, ["-c".into(), OsString::from_vec(setting)]);
    } else {
        let earlier = env::var_os(PARAMETERS).filter(|text| !text.is_empty()).map(OsString::into_vec);
        let all: Vec<Vec<u8>> = earlier.into_iter().chain([quote(&setting)]).collect();
        launch.env.push((PARAMETERS, Some(OsString::from_vec(all.join(&b' ')))));
    }
    true
}

/// The settings that git trusts: system, global and command line, never a repository's own.
pub struct TrustedConfig(Vec<u8>);

impl TrustedConfig {
    pub fn read() -> Result<Self> {
        let mut git = Launch::of(["git", "config", "--null", "--list"].map(OsString::from).into()).child();
        // With no repository to be found, git cannot read a repository's config.
        let output = git.env("GIT_DIR", "/dev/null/none").env_remove("GIT_CONFIG").output()?;
        ensure!(output.status.success(), "git config failed: {}", output.stderr.trim_ascii().escape_ascii());
        Ok(Self(output.stdout))
    }

    fn entries(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.0.split(|&byte| byte == 0)
    }

    /// The operator's own hook. Where the operator has named ours, it is whatever follows that.
    pub fn operator_hook(&self) -> Option<OsString> {
        let after = |text: &[u8], word: &str| {
            Some(text.windows(word.len()).position(|at| at == word.as_bytes())? + word.len())
        };
        let mut hooks =
            self.entries().filter_map(|entry| entry.strip_prefix(KEY.as_bytes())?.strip_prefix(b"\n"));
        let hook = hooks.rfind(|hook| after(hook, FROM_SHIM).is_none())?;
        let hook = hook[after(hook, &format!(" {COMMAND} ")).unwrap_or(0)..].trim_ascii();
        let is_ours = hook.ends_with(format!(" {COMMAND}").as_bytes());
        (!hook.is_empty() && !is_ours).then(|| OsString::from_vec(hook.to_vec()))
    }

    /// The settings that shape a pack.
    pub fn about_packs(&self) -> Vec<u8> {
        let shapes = |entry: &&[u8]| {
            ["pack.", "core.compression", "core.bigfile"].iter().any(|key| entry.starts_with(key.as_bytes()))
        };
        self.entries().filter(shapes).collect::<Vec<_>>().join(&0)
    }
}
