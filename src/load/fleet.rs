//! A fleet of CI systems on a branch that moves. Each job is its real git commands. What they send is recorded, so that
//! it can be replayed to any server with no client's work in the way.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use strum::{IntoStaticStr, VariantArray};

use super::ci_jobs::{Connections, last_commits};
use super::git::{git, git_with_input};
use super::rig::Rig;
use crate::text::quote;

#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr, VariantArray)]
pub enum CiJob {
    #[strum(serialize = "depth 1")]
    Actions,
    #[strum(serialize = "depth 20")]
    GitLab,
    #[strum(serialize = "depth 1 with tags")]
    Azure,
    #[strum(serialize = "full")]
    Jenkins,
    #[strum(serialize = "blobless, and its checkout")]
    CircleCi,
    #[strum(serialize = "treeless, and its checkout")]
    Woodpecker,
}

impl CiJob {
    /// Its git commands, in a repository that has the remote `origin`.
    fn commands(self, branch: &str, commit: &str) -> Vec<String> {
        let tracking = "refs/remotes/origin";
        let fetch = match self {
            Self::Actions => format!("--no-tags --prune --depth=1 origin +{commit}:{tracking}/ci"),
            Self::GitLab => {
                format!("--prune --depth=20 origin +{commit}:refs/pipelines/1 +{branch}:{tracking}/ci")
            }
            Self::Azure => {
                format!("--force --tags --prune --prune-tags --depth=1 origin +{commit}:{tracking}/ci")
            }
            Self::Jenkins => format!("--force --tags origin +refs/heads/*:{tracking}/*"),
            Self::CircleCi => format!("--force --tags --filter=blob:none origin +refs/heads/*:{tracking}/*"),
            Self::Woodpecker => format!("--no-tags --depth=1 --filter=tree:0 origin +{branch}:"),
        };
        let mut commands = vec![format!("fetch -q {fetch}")];
        if self.fetches_again_to_check_out() {
            commands.push(format!("reset -q --hard {commit}"));
        }
        commands
    }

    fn fetches_again_to_check_out(self) -> bool {
        matches!(self, Self::CircleCi | Self::Woodpecker)
    }
}

/// A scratch repository that is some commits behind its source, and catches up one at a time.
pub struct Site<'a> {
    rig: &'a Rig,
    source: PathBuf,
    pub repo: PathBuf,
    branch: String,
    hash: String,
    /// The oldest first.
    pub commits: Vec<String>,
}

impl<'a> Site<'a> {
    /// If it `borrows` the source's objects, nothing is copied.
    pub fn new(rig: &'a Rig, name: &str, source: &Path, count: usize, borrows: bool) -> Result<Self> {
        let ask = |arguments: &[&str]| git(&rig.git, source, arguments);
        let mut commits = last_commits(&rig.git, source, count + 1)?;
        ensure!(commits.len() > 1, "{} has too few commits", source.display());
        let start = commits.remove(0);
        let repo = rig.path(name);
        let branch = ask(&["symbolic-ref", "HEAD"])?;
        let hash = format!("--object-format={}", ask(&["rev-parse", "--show-object-format"])?);
        git(&rig.git, &rig.path(""), &["init", "-q", "--bare", &hash, name])?;

        let format = "--format=create %(refname) %(objectname)";
        let others = ask(&["for-each-ref", format, "--no-contains", &commits[0], "refs/heads", "refs/tags"])?;
        let refs = format!("{others}\ncreate {branch} {start}\n").trim_start().to_owned();
        if borrows {
            let objects = source.join(ask(&["rev-parse", "--git-path", "objects"])?);
            fs::write(repo.join("objects/info/alternates"), objects.as_os_str().as_bytes())?;
        } else {
            let tips: Vec<&str> = refs.lines().filter_map(|line| line.rsplit(' ').next()).collect();
            let pack = repo.join("objects/pack/pack");
            let arguments = ["pack-objects", "-q", "--revs", "--delta-base-offset", &pack.to_string_lossy()];
            git_with_input(&rig.git, source, &arguments, &tips.join("\n"))?;
        }
        git_with_input(&rig.git, &repo, &["update-ref", "--stdin"], &refs)?;
        for line in ["pack-refs --all", "config uploadpack.allowFilter true", "config maintenance.auto false"]
        {
            git(&rig.git, &repo, &line.split(' ').collect::<Vec<_>>())?;
        }
        git(&rig.git, &repo, &["symbolic-ref", "HEAD", &branch])?;
        Ok(Self { rig, source: source.into(), repo, branch, hash, commits })
    }

    /// The objects arrive as those of a push would.
    pub fn move_to(&self, commit: &str) -> Result<()> {
        let refspec = format!("+{commit}:{}", self.branch);
        git(
            &self.rig.git,
            &self.repo,
            &["fetch", "-q", "--no-tags", &self.source.to_string_lossy(), &refspec],
        )
        .map(drop)
    }

    /// Runs `job` against plain git, and returns what it has sent. If its workspace `is_kept`, the next such job finds it.
    pub fn record(&self, job: CiJob, commit: &str, is_kept: bool) -> Result<Connections> {
        let tapes = tempfile::tempdir_in(self.rig.path(""))?;
        let workspace =
            if is_kept { self.rig.path(&format!("kept-{job:?}")) } else { tapes.path().join("work") };
        if !workspace.exists() {
            git(&self.rig.git, tapes.path(), &["init", "-q", &self.hash, &workspace.to_string_lossy()])?;
            git(
                &self.rig.git,
                &workspace,
                &["remote", "add", "origin", &format!("file://{}", self.repo.display())],
            )?;
        }
        // No pack need be built, unless a later command of the client uses it.
        let needs_its_pack = is_kept || job.fetches_again_to_check_out();
        let hook = if needs_its_pack { "" } else { "-c uploadpack.packObjectsHook=false" };
        let quoted = |path: &Path| String::from_utf8_lossy(&quote(path.as_os_str().as_bytes())).into_owned();
        let folder = quoted(tapes.path());
        let program = quoted(&self.rig.git);
        let recorder = format!(
            "remote.origin.uploadpack=tape={folder}/$(($(ls {folder} | grep -c '[0-9]') + 1)); \
             mkfifo {folder}/fifo; exec 3<&0; tee \"$tape\" <&3 >{folder}/fifo & \
             exec <{folder}/fifo; rm {folder}/fifo; exec {program} {hook} upload-pack"
        );
        for line in job.commands(&self.branch, commit) {
            let mut client = Command::new(&self.rig.git);
            client.args(["-c", &recorder, "-c", "protocol.version=2", "-c", "maintenance.auto=false"]);
            let output =
                client.args(line.split(' ')).current_dir(&workspace).stdin(Stdio::null()).output()?;
            ensure!(
                output.status.success() || !needs_its_pack,
                "git {line}: {}",
                output.stderr.escape_ascii()
            );
        }
        let connections: Connections =
            (1..).map_while(|number| fs::read(tapes.path().join(number.to_string())).ok()).collect();
        ensure!(!connections.is_empty(), "the job has sent nothing");
        Ok(connections)
    }
}
