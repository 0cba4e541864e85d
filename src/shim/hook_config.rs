//! Making `upload-pack` call us when it builds a pack, and finding the hook that it would have called.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{PathBuf, absolute};

use anyhow::{Context, Result, ensure};

use super::classify::{Invocation, program_name};
use super::real_git::RealGit;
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

/// Names our hook in the environment of `launch`, which outranks git's config files. That hides the operator's
/// own hook, so it is looked up first: if that fails, nothing is changed and git finds it by itself.
pub fn install(
    launch: &mut Launch,
    call: &Invocation,
    git: &RealGit,
    setup: &Setup,
    origin: &Origin,
) -> Result<()> {
    let executable = own_executable().context("cannot find this executable")?;
    let state_dir = absolute(&setup.state_dir)?;
    let mut own_hook = OsString::from("--operator-hook=");
    own_hook.extend(operator_hook(git, &call.argv[..call.subcommand])?);
    let renamed = !program_name(executable.as_os_str()).starts_with(b"git-throttle");
    let mut words: Vec<OsString> = vec![executable.into()];
    words.extend(renamed.then(|| super::AS_COMMAND.into()));
    words.extend(["--state-dir".into(), state_dir.into()]);
    if let Some(config) = setup.config.path().and_then(|path| absolute(path).ok()) {
        words.extend(["--config".into(), config.into()]);
    }
    words.extend([COMMAND.into(), FROM_SHIM.into(), own_hook]);
    words.extend(origin.client.map(|name| format!("--client={name}").into()));
    // The hook's own stdout leads only to upload-pack. On this copy it can see the client hang up.
    words.extend(fd::pass_on(fd::STDOUT).ok().map(|copy| format!("--client-fd={copy}").into()));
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
    Ok(())
}

/// The hook that `git`, with the global `options`, would run for a pack.
pub fn operator_hook(git: &RealGit, options: &[OsString]) -> Result<Option<OsString>> {
    let config = TrustedConfig::read(git, options)?;
    // Later versions ignore these conditions here, as they do those on the git folder.
    let depends_on_repository = config.entries().any(|entry| entry.starts_with(b"includeif.onbranch:"))
        && git.version().1 < Some((2, 47));
    ensure!(
        !depends_on_repository,
        "before git 2.47, an `onbranch` include may name another pack hook in each repository"
    );
    Ok(config.operator_hook())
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
                b"-c" | b"--config-env" => argv.extend([option].into_iter().chain(options.next()).cloned()),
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

    /// The operator's own hook. Where the operator has named ours, it is whatever follows that.
    fn operator_hook(&self) -> Option<OsString> {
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
