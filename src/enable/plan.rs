//! The changes that put the shims in front of one server. None of them lets anybody do what they could not do before.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::step::{Step, group_members};
use crate::git::executable::RealGit;
use crate::host::accounts::{Account, Accounts};
use crate::host::keys::Keys;
use crate::host::procfs::slurp;
use crate::host::servers::{self, Server, Sort, ini_value};
use crate::host::sshd::{ENOUGH_STARTUPS, SshdConfig};
use crate::host::tools::{output_of, run_as, tool};
use crate::pool::{SYSTEM_HISTORY, SYSTEM_STATE_DIR, Setup, private_pools};
use crate::sys::trust::ensure_only_root_can_change;

const GROUP: &str = "git-throttle";
const NOTE: &str = "Added by `git-throttle enable`, and taken out by `git-throttle disable`.";
const RELOAD_SSHD: &str = "reload sshd: systemctl reload ssh";

/// What is on offer besides.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    pub cache: bool,
    pub observe: bool,
}

pub struct Plan {
    pub server: Server,
    pub account: String,
    pub shims: PathBuf,
    pub steps: Vec<Step>,
    /// What the operator must do afterwards.
    pub left: Vec<String>,
    /// Whether the server takes the shims up only when it has been reloaded or restarted.
    pub is_delayed: bool,
}

fn add(file: impl Into<PathBuf>, comment: char, lines: &str, is_at_top: bool) -> Step {
    Step::Add { file: file.into(), lines: format!("{comment} {NOTE}\n{lines}\n"), is_at_top }
}

impl Plan {
    pub fn new(server: Server, shims: &Path, extras: Extras, setup: &Setup) -> Result<Self> {
        let (accounts, name) = (Accounts::read(), server.account.clone().unwrap_or_default());
        let account = accounts
            .named(&name)
            .with_context(|| format!("there is no account {name} in /etc/passwd; name one with --account"))?;
        let is_plain =
            |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+".contains(&byte));
        ensure!(
            is_plain(&shims.to_string_lossy()) && is_plain(&name),
            "{} or {name} has characters that would need quoting",
            shims.display()
        );
        ensure_only_root_can_change(&shims.join("git")).with_context(|| {
            format!("the shims in {} are not fit for other accounts to run", shims.display())
        })?;
        output_of(run_as(&name, shims.join("git")).arg("--version"))
            .with_context(|| format!("{name} cannot run git through {}", shims.display()))?;
        let mut plan = Self {
            server,
            account: name.clone(),
            shims: shims.into(),
            steps: Vec::new(),
            left: Vec::new(),
            is_delayed: false,
        };
        plan.share_pool(setup);
        if extras.cache && !setup.config.general.cache.enabled {
            plan.configure("cache", "[pack_objects_cache]\nenabled = true");
        }
        if extras.observe {
            plan.configure("observe", "# Remove this file to start enforcing.\nmode = \"observe\"");
        }
        let keys = Keys::of(&account, SshdConfig::read().as_ref());
        if plan.server.sort != Sort::Gitea || keys.authoriser().is_some() {
            plan.raise_startups();
        }
        match plan.server.sort {
            _ if plan.server.leads_to_us => {}
            Sort::Gitolite => {
                let line = format!("$ENV{{PATH}} = \"{}:$ENV{{PATH}}\";", shims.display());
                plan.steps.push(add(&plan.server.file, '#', &line, true));
            }
            Sort::Gitea => plan.gitea(setup)?,
            _ => plan.ssh(&account, &keys)?,
        }
        plan.left.dedup();
        Ok(plan)
    }

    fn configure(&mut self, name: &str, lines: &str) {
        let file = PathBuf::from(format!("/etc/git-throttle/conf.d/{name}.toml"));
        if !file.exists() {
            self.steps.push(add(file, '#', lines, false));
        }
    }

    fn share_pool(&mut self, setup: &Setup) {
        if setup.config.general.state_dir.is_some() {
            return;
        }
        // A folder that is root's alone has the group root, which nobody must be added to.
        let is_shared = |status: &std::fs::Metadata| status.gid() != 0 && status.mode() & 0o070 == 0o070;
        let existing = Path::new(SYSTEM_STATE_DIR).symlink_metadata().ok().filter(is_shared);
        let existing = existing
            .and_then(|status| output_of(tool("getent").args(["group", &status.gid().to_string()])).ok());
        let group = existing.as_deref().and_then(|line| line.split(':').next()).unwrap_or(GROUP).to_owned();
        let members = group_members(&group);
        self.steps.extend(members.is_none().then(|| Step::Group { name: group.clone() }));
        let is_member = |account: &String| members.as_ref().is_some_and(|members| members.contains(account));
        if !is_member(&self.account) {
            self.steps.push(Step::Member { account: self.account.clone(), group: group.clone() });
        }
        // Any account can make itself a pool, and a member can pause the server. So the operator must decide.
        for (other, _) in private_pools() {
            if other != self.account && other != "root" && !is_member(&other) {
                self.left.push(format!(
                    "if {other} serves git, run `gpasswd -a {other} {group}` and restart its service; it has had a pool \
                     of its own, and is not throttled until then"
                ));
            }
        }
        if existing.is_none() {
            let folders = [(SYSTEM_HISTORY, true), (SYSTEM_STATE_DIR, false)];
            let lines = folders.map(|(path, _)| format!("d {path} 2770 root {group} -")).join("\n");
            self.steps.push(add("/etc/tmpfiles.d/git-throttle.conf", '#', &lines, false));
            self.steps.extend(folders.map(|(path, is_kept)| Step::Folder {
                path: path.into(),
                group: group.clone(),
                is_kept,
            }));
        }
    }

    fn raise_startups(&mut self) {
        if SshdConfig::read().is_some_and(|sshd| sshd.max_startups() < ENOUGH_STARTUPS) {
            // The first value wins.
            self.steps.push(add(SshdConfig::FILE, '#', "MaxStartups 500:30:1000", true));
            self.left.push(RELOAD_SSHD.into());
        }
    }

    /// It never sets a ForceCommand, which would override each key's own command.
    fn ssh(&mut self, account: &Account, keys: &Keys) -> Result<()> {
        let name = account.name;
        if let Some(sort) = keys.authoriser() {
            bail!("{name}'s keys are authorised by {0}; run `git-throttle enable {0}`", <&str>::from(sort));
        }
        ensure!(
            !account.shell.ends_with("nologin") && !account.shell.ends_with("false"),
            "{name} cannot log in, so it serves no git over SSH"
        );
        if account.shell.ends_with("git-shell") {
            let to = self.shims.join("git-shell");
            if slurp("/etc/shells")
                .is_some_and(|shells| shells.lines().any(|shell| Path::new(shell) == account.shell))
            {
                self.steps.push(add("/etc/shells", '#', &to.to_string_lossy(), false));
            }
            self.steps.push(Step::Shell { account: name.into(), from: account.shell.into(), to });
            return Ok(());
        }
        // Our SetEnv takes the place of any that applies now.
        let present = sshd_environment(name)?;
        let (paths, others): (Vec<&String>, Vec<&String>) =
            present.iter().partition(|setting| setting.starts_with("PATH="));
        let system = slurp("/etc/environment").unwrap_or_default();
        let path = paths
            .first()
            .map(|setting| &setting[5..])
            .or(ini_value(&system, "", "PATH"))
            .unwrap_or("/usr/local/bin:/usr/bin:/bin");
        let settings =
            [format!("PATH={}:{path}", self.shims.display())].into_iter().chain(others.into_iter().cloned());
        let quoted: Vec<String> = settings
            .map(|setting| format!("\"{}\"", setting.replace('\\', "\\\\").replace('"', "\\\"")))
            .collect();
        self.steps.push(add(
            SshdConfig::FILE,
            '#',
            &format!("Match User {name}\n    SetEnv {}", quoted.join(" ")),
            false,
        ));
        self.left.push(RELOAD_SSHD.into());
        self.is_delayed = true;
        Ok(())
    }

    fn gitea(&mut self, setup: &Setup) -> Result<()> {
        let text = servers::config_text(&self.server.file)?;
        // The forge's account wrote that path, and our config says what root and every other account run.
        if let Some(own) = ini_value(&text, "git", "PATH").filter(|path| path.starts_with('/')) {
            let usual = RealGit::on_path().and_then(|git| git.path.canonicalize().ok());
            ensure!(
                setup.config.general.git.is_some() || Path::new(own).canonicalize().ok() == usual,
                "{} names a git of its own, {own}. If every account and root may run that, set `git` to it in \
                 /etc/git-throttle/config.toml; otherwise remove that line. Then run this again",
                self.server.file.display()
            );
        }
        if setup.config.general.throttle_commands.is_empty() {
            self.configure("gitea", "throttle_commands = [\"archive\", \"bundle\"]");
        }
        self.steps.push(add(
            &self.server.file,
            ';',
            &format!("[git]\nPATH = {}/git", self.shims.display()),
            false,
        ));
        self.left.push("restart Gitea or Forgejo".into());
        self.is_delayed = true;
        Ok(())
    }

    /// Whether the changes, once made, have the effect that they should.
    pub fn check(&self) -> Result<()> {
        let name = &self.account;
        match self.server.sort {
            Sort::Ssh if self.is_delayed => {
                let wanted = format!("PATH={}:", self.shims.display());
                let applies = sshd_environment(name)?.iter().any(|setting| setting.starts_with(&wanted));
                ensure!(
                    applies,
                    "an earlier Match block sets {name}'s environment; put {} first in its PATH",
                    self.shims.display()
                );
            }
            Sort::Gitolite => _ = output_of(run_as(name, "perl").arg("-c").arg(&self.server.file))?,
            Sort::Gitea => ensure!(
                servers::gitea(&self.server.file).is_ok_and(|server| server.leads_to_us),
                "app.ini does not name the shim"
            ),
            _ => {}
        }
        Ok(())
    }
}

/// What sshd would set for `account`.
fn sshd_environment(account: &str) -> Result<Vec<String>> {
    let settings =
        output_of(tool("sshd").args(["-T", "-C", &format!("user={account},host=localhost,addr=127.0.0.1")]))?;
    Ok(settings.lines().filter_map(|line| line.strip_prefix("setenv ")).map(str::to_owned).collect())
}
