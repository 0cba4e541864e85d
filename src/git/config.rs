//! The part of git's configuration that a repository cannot change.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, ensure};

use super::executable::RealGit;

pub const PACK_HOOK: &str = "uploadpack.packobjectshook";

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

    /// Each value of `uploadpack.packObjectsHook`. The last is the one in force.
    pub fn pack_hooks(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        self.entries().filter_map(|entry| entry.strip_prefix(PACK_HOOK.as_bytes())?.strip_prefix(b"\n"))
    }

    pub fn has_branch_condition(&self) -> bool {
        self.entries().any(|entry| entry.starts_with(b"includeif.onbranch:"))
    }

    /// The settings that shape a pack.
    pub fn about_packs(&self) -> Vec<u8> {
        let shapes = |entry: &&[u8]| {
            ["pack.", "core.compression", "core.bigfile"].iter().any(|key| entry.starts_with(key.as_bytes()))
        };
        self.entries().filter(shapes).collect::<Vec<_>>().join(&0)
    }
}
