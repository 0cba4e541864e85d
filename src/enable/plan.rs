//! The changes that put the shims in front of one server. None of them lets anybody do what they could not do before.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::changes::{
    Changes, OWN_CONFIG, SYSTEM_CACHE, SYSTEM_FOLDERS, SYSTEM_LOGS, add, is_plain, own_config,
};
use super::proof::{Proof, probe};
use super::reload::Reload;
use super::step::{Step, group_members};
use super::{confinement, login, net, service};
use crate::config::{CacheSettings, General};
use crate::control::pausing::NO_BACKUPS;
use crate::git::config::is_the_net;
use crate::host::accounts::Accounts;
use crate::host::keys::Keys;
use crate::host::servers::{Server, Software};
use crate::host::sshd::SshdConfig;
use crate::host::tools::{ensure_installed, output_of, run_as, tool};
use crate::host::{proxies, running, selinux, systemd};
use crate::setup::{SYSTEM_HISTORY, SYSTEM_STATE_DIR, Setup, private_pools};
use crate::sys::trust::ensure_only_root_can_change;
use crate::text;

const GROUP: &str = "git-throttle";

/// The optional changes, which a server does not need in order to be protected.
#[derive(Clone, Copy, Default)]
pub struct Extras {
    pub cache: bool,
    pub observe: bool,
}

/// The group that may use `folder`. A folder that is root's alone has the group root, to which nobody must be added.
fn shared_group(folder: &Path) -> Option<String> {
    let status = folder
        .symlink_metadata()
        .ok()
        .filter(|status| status.gid() != 0 && status.mode() & 0o070 == 0o070)?;
    let line = output_of(tool("getent").args(["group", &status.gid().to_string()])).ok()?;
    line.split(':').next().map(str::to_owned)
}

impl Changes {
    pub fn new(server: Server, shims: &Path, extras: Extras, setup: &Setup) -> Result<Self> {
        ensure_installed(["getent", "runuser"])?;
        let accounts = Accounts::read();
        let name = server.account.clone();
        let account = accounts
            .named(&name)
            .with_context(|| format!("there is no account {name} in /etc/passwd; name one with --account"))?;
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
        let mut changes = Self {
            server,
            shims: shims.into(),
            steps: Vec::new(),
            reloads: Vec::new(),
            left: Vec::new(),
            advice: Vec::new(),
            notices: Vec::new(),
            kept: Vec::new(),
        };
        let general = &setup.config.general;
        if general.state_dir.is_none() {
            changes.share_pool();
        }
        if extras.cache && !general.cache.enabled {
            changes.turn_cache_on(general)?;
        }
        if extras.observe {
            changes.share(own_config(
                "observe",
                "# To start enforcing: git-throttle mode enforce\nmode = \"observe\"",
            ));
            changes.notices.push(NO_BACKUPS.into());
        }
        let keys = Keys::of(&account, SshdConfig::read().as_ref());
        if changes.server.software.is_login()
            || changes.server.software == Software::Gitea && keys.authoriser().is_some()
        {
            login::prepare_sshd(&mut changes, &account)?;
        }
        match changes.server.software {
            Software::Ssh => login::ssh(&mut changes, &account, &keys)?,
            Software::Gitolite => login::gitolite(&mut changes),
            Software::Gitea => service::gitea(&mut changes, setup)?,
            Software::Nginx => service::nginx(&mut changes, setup),
            Software::Apache => service::apache(&mut changes, setup),
        }
        net::spread(&mut changes, &account);
        changes.advice.extend(proxies::too_impatient(&changes.server, setup.longest_wait()));
        service::open_sandbox(&mut changes, setup);
        changes.label_folders()?;
        ensure_installed(changes.steps.iter().flat_map(|(step, _)| step.tools()).copied())?;
        changes.find_reloads();
        Ok(changes)
    }

    fn turn_cache_on(&mut self, general: &General) -> Result<()> {
        let CacheSettings { max_age, seed_max_age, max_size, .. } = general.cache;
        let longest = max_age.max(seed_max_age.unwrap_or_default());
        let mut lines = String::from("[pack_objects_cache]\nenabled = true");
        if general.cache.dir.is_none() {
            lines += &format!("\ndir = \"{SYSTEM_CACHE}\"");
            // Only a fetch removes what has expired, and an idle server has none.
            let clean_up = format!("e {SYSTEM_CACHE} - - - {}s", longest.as_secs());
            self.share(add("/etc/tmpfiles.d/git-throttle-cache.conf", '#', &clean_up));
            if let Some(state_dir) = &general.state_dir
                && !Path::new(SYSTEM_CACHE).exists()
            {
                let own_group = || output_of(tool("id").args(["-gn", "--", &self.server.account]));
                let group = shared_group(state_dir).map_or_else(own_group, Ok)?.trim().to_owned();
                self.share(Step::Folder { path: SYSTEM_CACHE.into(), group, is_kept: false });
            }
        }
        self.share(own_config("cache", &lines));
        self.notices.push(format!(
            "The cache will keep the contents of repositories in {}: up to {}, for {} at most.\n\
             To leave it off, add --no-cache.",
            general.cache.dir.as_deref().unwrap_or(Path::new(SYSTEM_CACHE)).display(),
            text::size(max_size),
            text::duration(longest)
        ));
        Ok(())
    }

    fn share_pool(&mut self) {
        let existing = shared_group(Path::new(SYSTEM_STATE_DIR));
        let group = existing.clone().unwrap_or(GROUP.into());
        let members = group_members(&group);
        if members.is_none() {
            self.share(Step::Group { name: group.clone() });
        }
        let is_member = |account: &String| members.as_ref().is_some_and(|members| members.contains(account));
        if !is_member(&self.server.account) {
            self.share(Step::Member { account: self.server.account.clone(), group: group.clone() });
        }
        // Any account can make itself a pool, and a member of the group can pause the server. So the operator must
        // decide who joins.
        for (other, _) in private_pools() {
            if other != self.server.account && other != "root" && !is_member(&other) {
                self.advice.push(format!(
                    "if {other} serves git, run `gpasswd -a {other} {group}` and restart its service; it has had a pool \
                     of its own, and is not throttled until then"
                ));
            }
        }
        if existing.is_none() {
            let folders = [(SYSTEM_HISTORY, true), (SYSTEM_STATE_DIR, false)];
            let lines = folders.map(|(path, _)| format!("d {path} 2770 root {group} -")).join("\n");
            self.share(add("/etc/tmpfiles.d/git-throttle.conf", '#', &lines));
            for (path, is_kept) in folders {
                self.share(Step::Folder { path: path.into(), group: group.clone(), is_kept });
            }
        }
        // A service's sandbox can be opened only for a folder that is there when it starts.
        for (path, is_kept) in [(SYSTEM_CACHE, false), (SYSTEM_LOGS, true)] {
            // A folder that the operator has made stays as it is. One that `disable` has kept is root's alone.
            let is_roots_alone =
                |status: std::fs::Metadata| status.uid() == 0 && status.mode() & 0o777 == 0o700;
            if Path::new(path).symlink_metadata().map_or(true, |status| is_kept && is_roots_alone(status)) {
                self.share(Step::Folder { path: path.into(), group: group.clone(), is_kept });
            }
        }
    }

    /// For a server that SELinux would keep out of the folders that we make. If its domain is not known, the proof fails.
    fn label_folders(&mut self) -> Result<()> {
        let Ok(contexts) = confinement::contexts(&self.server) else { return Ok(()) };
        let all = SYSTEM_FOLDERS.map(PathBuf::from);
        if confinement::obstacle(&contexts, &all)?.is_none() {
            return Ok(());
        }
        let has_our_type = selinux::is_known(confinement::LABEL);
        if !has_our_type {
            self.share(Step::Module {
                name: confinement::MODULE.into(),
                rules: confinement::type_rules(&all),
            });
        }
        if !has_our_type || confinement::denial(&contexts, confinement::LABEL)?.is_some() {
            let name = format!("{}_{}", confinement::MODULE, self.server.software.name());
            self.share(Step::Module { name, rules: confinement::server_rules(&contexts) });
        }
        for path in all {
            if selinux::of_file(&path)? != confinement::LABEL {
                self.share(Step::Label { path });
            }
        }
        Ok(())
    }

    /// Finds the reloads for what the steps change, and for what an earlier run or the operator has changed and left.
    fn find_reloads(&mut self) {
        let server = &self.server;
        let steps = || self.steps.iter().map(|(step, _)| step);
        let is_stale = running::is_stale(server);
        let mut reloads = Vec::new();
        if steps().any(|step| step.is_under(systemd::FOLDER)) {
            reloads.push(Reload::of_systemd());
        }
        if steps().any(|step| step.is_under(SshdConfig::FOLDER))
            || server.software == Software::Ssh && is_stale
        {
            reloads.extend(Reload::of_config(Software::Ssh));
        }
        let is_for_the_service = |step: &Step| {
            let is_for_git = matches!(step, Step::Add { lines, .. } if is_the_net(lines.as_bytes()));
            !step.is_under(OWN_CONFIG) && !step.is_under(SshdConfig::FOLDER) && !is_for_git
        };
        let is_changed = steps().any(is_for_the_service);
        let has_failed =
            || server.leads_to_us && !matches!(probe(server), Proof::Protected(_) | Proof::Observed);
        let is_due = !server.software.is_login() && (is_changed || has_failed());
        let is_ready = self.left.is_empty();
        match server.software {
            Software::Gitea if is_due => reloads.extend(Reload::of_service(server)),
            // A reload would not start the daemon of a CGI module that has just been turned on.
            Software::Apache if is_due && is_ready => reloads.extend(Reload::of_apache(server)),
            Software::Nginx if is_due => {
                if is_changed || !is_stale {
                    reloads.extend(Reload::of_service(server));
                }
                if is_ready {
                    reloads.extend(Reload::of_config(Software::Nginx));
                }
            }
            _ => {}
        }
        if server.software == Software::Gitea && running::worker(server).is_none() {
            self.left.push("start Gitea or Forgejo".into());
        }
        let (by_hand, ours) = reloads.into_iter().partition::<Vec<_>, _>(|reload| reload.command.is_none());
        self.left.extend(by_hand.into_iter().map(|reload| reload.task));
        self.reloads = ours;
    }

    /// Fails if the server would not accept the changes. This runs before the server is told of them.
    pub fn check(&self) -> Result<()> {
        let server = &self.server;
        match server.software {
            Software::Ssh => login::check_path(self),
            Software::Gitolite => {
                output_of(run_as(&server.account, "perl").arg("-c").arg(&server.file)).map(drop)
            }
            Software::Nginx if self.left.is_empty() => service::check_nginx(),
            _ => Ok(()),
        }
    }
}
