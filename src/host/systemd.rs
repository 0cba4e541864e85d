//! Asking systemd about its units.

use std::path::{Path, PathBuf};

use super::inspect;
use super::process;
use super::procfs::slurp;
use super::tools::{output_of, tool};

/// Where the operator's own units and drop-ins are.
pub const FOLDER: &str = "/etc/systemd/system";

pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

pub struct Unit(pub String);

impl Unit {
    /// The service that exists to run `pid`. Any account can start a process inside cron's or sshd's service, so `pid` must
    /// be the main process, or its child under the same account.
    pub fn of(pid: u32) -> Option<Self> {
        let groups = inspect::process(pid)?.cgroups().ok()?.0;
        if !is_running() {
            return None;
        }
        let path = groups.iter().find_map(|group| group.pathname.strip_prefix("/system.slice/"))?;
        let unit = Self(path.split('/').find(|name| name.ends_with(".service"))?.to_owned());
        let main: u32 = unit.property("MainPID").parse().ok()?;
        let is_its_wrapper = process::parent(pid) == Some(main) && inspect::uid(main) == inspect::uid(pid);
        (main == pid || is_its_wrapper).then_some(unit)
    }

    /// The first of `names` that this host has.
    pub fn named(names: &[&str]) -> Option<Self> {
        let mut units = names.iter().map(|name| Self(format!("{name}.service")));
        units.find(|unit| is_running() && unit.property("LoadState") == "loaded")
    }

    /// The slice that has all of an account's logins.
    pub fn of_logins(uid: u32) -> Self {
        Self(format!("user-{uid}.slice"))
    }

    /// Empty if the unit has no such property.
    pub fn property(&self, name: &str) -> String {
        let shown = output_of(tool("systemctl").args(["show", "--value", "--property", name, "--", &self.0]));
        shown.unwrap_or_default().trim().to_owned()
    }

    /// The file in which we add to the unit. Such files apply in the order of their names, and ours must be last.
    pub fn drop_in(&self) -> PathBuf {
        format!("{FOLDER}/{}.d/zz-git-throttle.conf", self.0).into()
    }
}

/// Whether each of an account's SSH connections is a cgroup of equal weight, between which niceness does nothing.
pub fn keeps_logins_apart(uid: u32) -> bool {
    is_running() && !Unit::of_logins(uid).property("DisableControllers").split(' ').any(|name| name == "cpu")
}

/// What must happen before a change of that takes hold. The account's own service manager keeps the CPU controller for as
/// long as it runs.
pub fn restart_for_one_cgroup(uid: u32) -> Option<String> {
    let controllers =
        slurp(format!("/sys/fs/cgroup/user.slice/{}/cgroup.subtree_control", Unit::of_logins(uid).0))?;
    let task = format!(
        "run `systemctl restart user@{uid}.service`, or wait until that account has had no login for 10 s"
    );
    controllers.split_whitespace().any(|name| name == "cpu").then_some(task)
}

/// A limit of the operator's on the CPU of an account's logins, such as "CPUQuota of user-1001.slice". To put those logins
/// in one cgroup takes the CPU controller from their slice, and so from each such limit.
pub fn cpu_limit_on_logins(uid: u32) -> Option<String> {
    const LIMITS: [(&str, &str); 3] =
        [("CPUQuota", "CPUQuotaPerSecUSec"), ("CPUWeight", "CPUWeight"), ("CPUShares", "CPUShares")];
    // Any session will do to see what the drop-ins for all sessions say.
    let units = [Unit::of_logins(uid), Unit(format!("user@{uid}.service")), Unit("session-0.scope".into())];
    units.iter().filter(|_| is_running()).find_map(|unit| {
        let is_set =
            |property: &str| !["", "infinity", "[not set]"].contains(&unit.property(property).as_str());
        let (name, _) = LIMITS.into_iter().find(|(_, property)| is_set(property))?;
        Some(format!("{name} of {}", unit.0))
    })
}
