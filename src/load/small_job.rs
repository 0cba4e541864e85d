//! What a developer does with a tiny repository, timed.

use std::fs;
use std::os::fd::AsFd;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use strum::{IntoStaticStr, VariantArray};

use super::access::Access;
use super::herd::end_family;
use super::rig::Rig;
use crate::sys::{fd, process};

/// A job that takes longer is given up.
pub const PATIENCE: Duration = Duration::from_secs(8);
/// `blame` fetches one version of the file at a time.
const VERSIONS: u32 = 10;

#[derive(Clone, Copy, PartialEq, IntoStaticStr, VariantArray)]
pub enum SmallJob {
    #[strum(serialize = "one-commit push")]
    Push,
    #[strum(serialize = "ls-remote")]
    LsRemote,
    #[strum(serialize = "one-commit fetch")]
    Fetch,
    #[strum(serialize = "clone")]
    Clone,
    #[strum(serialize = "blobless blame")]
    Blame,
}

/// Runs plain git, untimed.
fn prepare(rig: &Rig, line: &str) -> Result<()> {
    let mut git = Access::plain(rig).git(0);
    // The user's own config may ask for signatures or hooks.
    git.env("GIT_CONFIG_GLOBAL", "/dev/null").args([
        "-c",
        "user.name=Sample",
        "-c",
        "user.email=sample@example.com",
    ]);
    let output = git.args(line.split(' ')).output()?;
    ensure!(output.status.success(), "git {line} failed: {}", output.stderr.trim_ascii().escape_ascii());
    Ok(())
}

fn commit(rig: &Rig) -> Result<()> {
    let file = rig.path("work/file");
    fs::write(&file, [fs::read(&file)?, b"one more line\n".to_vec()].concat())?;
    prepare(rig, "-C work commit -a -m Change")
}

impl SmallJob {
    /// Makes the repositories that the jobs use, unless the rig has them.
    pub fn set_up(rig: &Rig) -> Result<()> {
        if rig.path("work").exists() {
            return Ok(());
        }
        prepare(rig, "init -b main work")?;
        fs::write(rig.path("work/file"), "")?;
        prepare(rig, "-C work add file")?;
        for _ in 0..VERSIONS {
            commit(rig)?;
        }
        for line in [
            "clone --bare work small.git",
            "-C small.git config uploadpack.allowFilter true",
            "clone --bare work pushed.git",
            "-C work remote add origin ../pushed.git",
            "clone work follower",
            "clone --bare small.git poller.git",
        ] {
            prepare(rig, line)?;
        }
        Ok(())
    }

    /// The seconds that the job takes; infinite if it fails or is given up.
    pub fn time(self, access: &Access) -> Result<f64> {
        let rig = access.rig;
        let _ = fs::remove_dir_all(rig.path("copy"));
        match self {
            Self::Push | Self::Fetch => commit(rig)?,
            Self::Blame => prepare(rig, "clone --no-local --no-checkout --filter=blob:none small.git copy")?,
            Self::LsRemote | Self::Clone => {}
        }
        let line = match self {
            Self::Push => "-C work push origin main",
            Self::LsRemote => "-C poller.git ls-remote origin",
            Self::Fetch => "-C follower fetch origin",
            Self::Clone => "small.git copy",
            Self::Blame => "-C copy blame HEAD -- file",
        };
        let mut git = if self == Self::Clone { access.git_clone(0) } else { access.git(0) };
        let started = Instant::now();
        let mut child = git.args(line.split(' ')).stderr(Stdio::null()).spawn()?;
        if process::pidfd(child.id()).is_ok_and(|ended| !fd::readable(ended.as_fd(), PATIENCE)) {
            end_family(child.id());
        }
        Ok(if child.wait()?.success() { started.elapsed().as_secs_f64() } else { f64::INFINITY })
    }
}
