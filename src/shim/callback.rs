//! Making `upload-pack` call us when it builds a pack, and finding the hook that it would have called.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, ensure};

use crate::config::Places;
use crate::git::config::{self, PACK_HOOK, PARAMETERS, TrustedConfig};
use crate::git::executable::{Program, RealGit, inspect};
use crate::git::invocation::Invocation;
use crate::policy::operation::OperationId;
use crate::setup::Setup;
use crate::sys::fd;
use crate::sys::process::{Launch, started_as};
use crate::text::quote;

pub const COMMAND: &str = "pack-objects-hook";
/// Git runs a hook that is a bare path without a shell, so what the hook must know goes in its environment.
const VARIABLES: [&str; 4] =
    ["GIT_THROTTLE_OPERATION", "GIT_THROTTLE_OPERATOR_HOOK", "GIT_THROTTLE_CLIENT", "GIT_THROTTLE_CLIENT_FD"];

/// The id of the entry that an operation's shim has made, for what git starts below it.
pub const FIRST_ENTRY: &str = "GIT_THROTTLE_ENTRY";

/// What the shim tells a later stage. None of it is known if the operator has named our hook in git's config.
#[derive(Default)]
pub struct Handover {
    pub from_shim: bool,
    pub operation: Option<OperationId>,
    /// `None` also if the operation rides on another's ticket.
    pub first_entry: Option<u64>,
    /// The hook that ours hides, and must run.
    pub operator_hook: Option<OsString>,
    pub client: Option<String>,
    /// A copy of upload-pack's stdout.
    pub client_fd: Option<i32>,
}

impl Handover {
    /// `None` unless git has run this process as the hook that [`install`] set.
    pub fn receive(argv: &[OsString]) -> Option<Self> {
        if argv.get(1)? != "git" || !argv.iter().any(|word| word == "pack-objects") {
            return None;
        }
        Self::from_environment()
    }

    pub fn from_environment() -> Option<Self> {
        let [operation, operator_hook, client, client_fd] = VARIABLES.map(env::var_os);
        let text = |value: Option<OsString>| value?.into_string().ok();
        Some(Self {
            from_shim: true,
            operation: Some(text(operation)?.parse().ok()?),
            first_entry: text(env::var_os(FIRST_ENTRY)).and_then(|id| id.parse().ok()),
            operator_hook,
            client: text(client),
            client_fd: text(client_fd).and_then(|number| number.parse().ok()),
        })
    }
}

/// The file to call back. After an upgrade that is the new executable, under the old one's name.
fn own_executable() -> Option<PathBuf> {
    env::current_exe().ok().filter(|path| path.exists()).or_else(|| absolute(started_as()?).ok())
}

/// Names our hook in the environment of `launch`, which outranks git's config files. That hides the operator's own
/// hook, so theirs is looked up first. If the look-up fails, nothing is changed and git finds their hook by itself.
pub fn install(
    launch: &mut Launch,
    call: &Invocation,
    git: &RealGit,
    setup: &Setup,
    operation: OperationId,
    client: Option<&str>,
) -> Result<()> {
    let executable = own_executable().context("cannot find this executable")?;
    let options = &call.argv[..call.subcommand];
    let may_have_hook = config::may_name_pack_hook(git, options, &setup.state_dir);
    let hidden_hook = if may_have_hook { operator_hook(git, options)? } else { None };
    // The hook's own stdout leads only to upload-pack. On this copy of upload-pack's stdout, the hook can see the
    // client hang up.
    let client_fd = fd::pass_on(fd::STDOUT).ok().map(|copy| copy.to_string().into());
    let values = [Some(operation.to_string().into()), hidden_hook, client.map(OsString::from), client_fd];
    launch.env.extend(VARIABLES.into_iter().zip(values));
    launch.env.extend(places_for_descendants(setup));

    let path = executable.as_os_str().as_bytes();
    let is_bare = path.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte));
    let hook = if is_bare { path.to_vec() } else { [b"exec ", &quote(path)[..]].concat() };
    let setting = [PACK_HOOK.as_bytes(), b"=", &hook].concat();
    if call.subcommand > 1 {
        // Git's options may name a hook, also through an include, and only a later `-c` outranks them.
        launch.argv.splice(call.subcommand..call.subcommand, ["-c".into(), OsString::from_vec(setting)]);
    } else {
        launch.env.push((PARAMETERS, Some(config::with_parameters(&[setting]))));
    }
    Ok(())
}

/// Tells the steps that `launch` starts whose they are.
pub fn name_the_operation(launch: &mut Launch, operation: OperationId, client: Option<&str>) {
    let values = [Some(operation.to_string().into()), None, client.map(OsString::from), None];
    launch.env.extend(VARIABLES.into_iter().zip(values));
}

/// Variables that lead whatever git starts to the config and the pools that flags or variables gave this process.
pub fn places_for_descendants(setup: &Setup) -> [(&'static str, Option<OsString>); 2] {
    let [config, state_dir, ..] = Places::VARIABLES;
    let state_dir_path = setup.places.state_dir.as_deref();
    [(config, setup.config.path()), (state_dir, state_dir_path)]
        .map(|(name, path)| (name, path.and_then(|path| Some(absolute(path).ok()?.into()))))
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
    Ok(operators_among(config.pack_hooks()))
}

/// The one of `hooks` that would be in force without ours.
pub fn operators_among<'a>(mut hooks: impl DoubleEndedIterator<Item = &'a [u8]>) -> Option<OsString> {
    hooks.rfind(|hook| !config::is_the_net(hook) && !is_from_a_shim(hook)).and_then(without_ours)
}

/// Whether an earlier shim has set `hook`, as happens when a wrapper script leads from one shim to another.
fn is_from_a_shim(hook: &[u8]) -> bool {
    let words = shlex::bytes::split(hook.strip_prefix(b"exec ").unwrap_or(hook)).unwrap_or_default();
    let is_shim = |path: &[u8]| inspect(Path::new(OsStr::from_bytes(path))) == Some(Program::Shim);
    matches!(&words[..], [path] if is_shim(path))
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
