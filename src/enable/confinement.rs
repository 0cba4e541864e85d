//! A server that SELinux confines. No request of ours can run in its domain, so we ask the policy what that may do. If it
//! may not use our folders, they get a type of their own, and the domain may then use that type and read the load.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::git::executable::RealGit;
use crate::host::servers::Server;
use crate::host::tools::{output_of, tool};
use crate::host::{running, selinux};

pub const MODULE: &str = "git_throttle";
pub const LABEL: &str = "system_u:object_r:git_throttle_t:s0";
/// What a request does in our folders, for each class of object.
const NEEDS: [(&str, &str); 4] = [
    ("dir", "getattr search open read write add_name remove_name create rename rmdir setattr lock ioctl"),
    ("file", "getattr open read write append create link unlink rename setattr lock map ioctl"),
    ("fifo_file", "getattr open read write create unlink lock ioctl"),
    ("lnk_file", "getattr read create unlink rename"),
];
/// The types of the files that have the machine's load and limits.
const LOAD: [&str; 3] = ["proc_t", "proc_psi_t", "cgroup_t"];
/// These make our folders at boot, and clean up in them.
const CARETAKERS: [&str; 2] = ["systemd_tmpfiles_t", "logrotate_t"];

/// The contexts in which our binary runs for `server`: as the shim, and again below git. None unless SELinux is enforcing.
pub fn contexts(server: &Server) -> Result<BTreeSet<String>> {
    if !selinux::is_enforcing() {
        return Ok(BTreeSet::new());
    }
    let starter = if server.software.is_login() {
        let groups = output_of(tool("id").args(["-Gn", "--", &server.account]))?;
        selinux::of_login(&server.account, &Vec::from_iter(groups.split_whitespace()))
    } else {
        running::woken_worker(server).and_then(selinux::of_process)
    };
    let starter =
        starter.with_context(|| format!("the SELinux domain of {} is not known", server.software.name()))?;
    let shim = selinux::after_exec(&starter, &std::env::current_exe()?)?;
    let git = RealGit::on_path().context("there is no git")?;
    let backend =
        git.exec_path().filter(|_| server.software.is_web()).map(|folder| folder.join("git-http-backend"));
    let below = selinux::after_exec(&shim, &backend.unwrap_or(git.path))?;
    Ok([shim, below].into())
}

/// What the policy denies one of `contexts` in a folder with the `label`, in words.
pub fn denial(contexts: &BTreeSet<String>, label: &str) -> Result<Option<String>> {
    for context in contexts {
        for (class, permissions) in NEEDS {
            if let Some(permission) = selinux::first_denied(context, label, class, permissions)? {
                let (domain, kind) = (selinux::type_of(context), selinux::type_of(label));
                return Ok(Some(format!(
                    "SELinux denies {domain} `{permission}` on a {class} of type {kind}"
                )));
            }
        }
    }
    Ok(None)
}

/// Why one of `contexts` cannot use one of `folders`, if SELinux stands in its way.
pub fn obstacle<'a>(
    contexts: &BTreeSet<String>,
    folders: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<Option<String>> {
    for folder in folders.into_iter().filter(|_| !contexts.is_empty()) {
        if let Some(denial) = denial(contexts, &selinux::of_file(folder)?)? {
            return Ok(Some(format!("{denial}, in {}", folder.display())));
        }
    }
    Ok(None)
}

fn allow(domain: &str, more: &str) -> String {
    let kind = selinux::type_of(LABEL);
    NEEDS
        .map(|(class, permissions)| format!("(allow {domain} {kind} ({class} ({permissions}{more})))"))
        .join("\n")
}

/// The module that has our type, in CIL.
pub fn type_rules(folders: &[PathBuf]) -> String {
    let kind = selinux::type_of(LABEL);
    let mut rules = vec![format!("(type {kind})"), format!("(roletype object_r {kind})")];
    for attribute in ["file_type", "non_security_file_type", "non_auth_file_type"] {
        rules.push(format!("(typeattributeset {attribute} ({kind}))"));
    }
    // Older policies look for /run under /var/run.
    let aliases =
        folders.iter().filter(|path| path.starts_with("/run")).map(|path| format!("/var{}", path.display()));
    for path in folders.iter().map(|path| path.display().to_string()).chain(aliases) {
        rules.push(format!("(filecon \"{path}(/.*)?\" any (system_u object_r {kind} ((s0) (s0))))"));
    }
    for domain in CARETAKERS {
        rules.push(format!("(optional {MODULE}_{domain}\n{})", allow(domain, " relabelfrom relabelto")));
    }
    rules.join("\n")
}

/// The module that lets `contexts` use our type and read the load, in CIL. Other domains' processes stay hidden from them,
/// and looking for those fills no log.
pub fn server_rules(contexts: &BTreeSet<String>) -> String {
    let mut rules = Vec::new();
    for domain in BTreeSet::from_iter(contexts.iter().map(|context| selinux::type_of(context))) {
        rules.push(allow(domain, ""));
        for kind in LOAD {
            let reading = format!(
                "(allow {domain} {kind} (dir (search))) (allow {domain} {kind} (file (getattr open read)))"
            );
            rules.push(format!("(optional {domain}_{kind} {reading})"));
        }
        rules.push(format!("(dontaudit {domain} domain (dir (getattr search)))"));
    }
    rules.join("\n")
}

pub fn install(module: &str, rules: &str) -> Result<()> {
    // semodule is confined too, and may read little else. It names a module after its file.
    let folder = tempfile::tempdir_in("/tmp")?;
    let file = folder.path().join(format!("{module}.cil"));
    std::fs::write(&file, rules)?;
    output_of(tool("semodule").arg("--install").arg(file)).map(drop)
}

pub fn remove(module: &str) -> Result<()> {
    let installed = output_of(tool("semodule").arg("--list-modules"))?;
    if installed.lines().any(|line| line.split_whitespace().next() == Some(module)) {
        output_of(tool("semodule").args(["--remove", module]))?;
    }
    Ok(())
}
