//! Making `upload-pack` call us when it builds a pack, and finding the hook that it would have called.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{PathBuf, absolute};

use anyhow::{Context, Result, ensure};

use crate::git::config::{PACK_HOOK, TrustedConfig};
use crate::git::executable::RealGit;
use crate::git::invocation::{Invocation, program_name};
use crate::policy::operation::OperationId;
use crate::pool::Setup;
use crate::sys::fd;
use crate::sys::process::{Launch, started_as};
use crate::text::quote;

/// As a first argument, makes a copy with a shim's name act as `git-throttle`.
pub const AS_COMMAND: &str = "--as-git-throttle";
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
    operation: OperationId,
    client: Option<&str>,
) -> Result<()> {
    let executable = own_executable().context("cannot find this executable")?;
    let state_dir = absolute(&setup.state_dir)?;
    let mut own_hook = OsString::from("--operator-hook=");
    own_hook.extend(operator_hook(git, &call.argv[..call.subcommand])?);
    let renamed = !program_name(executable.as_os_str()).starts_with(b"git-throttle");
    let mut words: Vec<OsString> = vec![executable.into()];
    words.extend(renamed.then(|| AS_COMMAND.into()));
    words.extend(["--state-dir".into(), state_dir.into()]);
    if let Some(config) = setup.config.path().and_then(|path| absolute(path).ok()) {
        words.extend(["--config".into(), config.into()]);
    }
    words.extend([COMMAND.into(), FROM_SHIM.into(), format!("--operation={operation}").into(), own_hook]);
    words.extend(client.map(|name| format!("--client={name}").into()));
    // The hook's own stdout leads only to upload-pack. On this copy it can see the client hang up.
    words.extend(fd::pass_on(fd::STDOUT).ok().map(|copy| format!("--client-fd={copy}").into()));
    let mut setting = format!("{PACK_HOOK}=exec").into_bytes();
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
    let depends_on_repository = config.has_branch_condition() && git.version().1 < Some((2, 47));
    ensure!(
        !depends_on_repository,
        "before git 2.47, an `onbranch` include may name another pack hook in each repository"
    );
    Ok(config.pack_hooks().rfind(|hook| after(hook, FROM_SHIM).is_none()).and_then(without_ours))
}

/// What follows `word` in `text`.
fn after<'a>(text: &'a [u8], word: &str) -> Option<&'a [u8]> {
    Some(&text[text.windows(word.len()).position(|at| at == word.as_bytes())? + word.len()..])
}

/// Where the operator has named our hook, their own is whatever follows it.
fn without_ours(hook: &[u8]) -> Option<OsString> {
    let padded = [hook, b" "].concat();
    let own = after(&padded, &format!(" {COMMAND} ")).unwrap_or(&padded).trim_ascii();
    (!own.is_empty()).then(|| OsString::from_vec(own.to_vec()))
}
