//! The changes for a server that is a service of its own: a forge or a web server.

use std::path::Path;

use anyhow::{Result, ensure};

use super::changes::{Changes, SYSTEM_FOLDERS, add, is_plain, own_config};
use super::proof::dead_end;
use crate::git::executable::RealGit;
use crate::host::procfs::slurp;
use crate::host::servers::{self, SNIPPET, Server, Software, includer, ini_value, mentions};
use crate::host::tools::{output_of, tool};
use crate::host::{programs, running, var_tmp};
use crate::setup::Setup;

const USUAL_SHIMS: &str = "/usr/local/libexec/git-throttle";
const NGINX_SNIPPETS: &str = "/etc/nginx/snippets";
const BACKEND: &str = "git-http-backend";
const FCGIWRAP_OPTIONS: &str = "/etc/default/fcgiwrap";
/// Enough for the default maximum and a queue, and never fewer than the snippets have.
const WORKERS_PER_CPU: f64 = 24.0;
const LEAST_WORKERS: usize = 100;
/// What a location of the operator's own needs besides our program, so that a client can queue in it.
const FOR_QUEUEING: [&str; 4] = [
    "fastcgi_param NO_BUFFERING \"\";",
    "fastcgi_buffering off;",
    "fastcgi_read_timeout 930s;",
    "fastcgi_send_timeout 930s;",
];

/// What Gitea runs for its pages at a cost that grows with the history or the tree. Its `cat-file --batch` and
/// `check-attr --stdin` live for a whole request, and wait for it most of the time.
const GITEAS_WALKS: [&str; 5] = ["blame", "diff", "grep", "log", "rev-list"];

pub fn gitea(changes: &mut Changes, setup: &Setup) -> Result<()> {
    if setup.config.general.page_commands.is_empty() {
        changes.push(own_config("gitea-pages", &format!("page_commands = {GITEAS_WALKS:?}")));
    }
    if changes.server.leads_to_us {
        return Ok(());
    }
    // The forge's account chose its path to git. We must not copy that into our config, which says what root and every
    // other account run.
    let own = &changes.server.program;
    let usual = RealGit::on_path().and_then(|git| git.path.canonicalize().ok());
    ensure!(
        own.is_relative() || setup.config.general.git.is_some() || own.canonicalize().ok() == usual,
        "{} names a git of its own, {}. If every account and root may run that, set `git` to it in \
         /etc/git-throttle/config.toml; otherwise remove that line. Then run this again",
        changes.server.file.display(),
        own.display()
    );
    if setup.config.general.throttle_commands.is_empty() {
        changes.push(own_config("gitea", "throttle_commands = [\"archive\", \"bundle\"]"));
    }
    changes.push(add(&changes.server.file, ';', &format!("[git]\nPATH = {}/git", changes.shims.display())));
    Ok(())
}

pub fn nginx(changes: &mut Changes, setup: &Setup) {
    let running = programs::cgi_workers().into_values().max().unwrap_or_default();
    let wanted = LEAST_WORKERS.max((setup.machine().cpus * WORKERS_PER_CPU) as usize);
    let workers = setup.config.general.http_workers.map_or(wanted.max(running), |workers| workers as usize);
    if running < workers {
        add_fcgiwrap_workers(changes, workers);
    }
    bound_workers(changes, setup, workers);
    changes.left.extend(dead_end(&changes.server));
    if changes.server.leads_to_us {
        return;
    }
    let [whole, part] = ["", "-backend"].map(|ending| format!("{NGINX_SNIPPETS}/{SNIPPET}{ending}.conf"));
    // A location of the operator's own keeps its rules of access.
    let has_own_location = changes.server.program.is_absolute();
    let location_file = if has_own_location {
        Some(changes.server.file.clone())
    } else {
        includer(Software::Nginx, Path::new(&part))
    };
    match location_file {
        Some(file) => {
            let text = slurp(&file).unwrap_or_default();
            let is_missing = |line: &&str| !mentions(&text, line.rsplit_once(' ').unwrap_or_default().0);
            let program = script_line(&changes.shims.join(BACKEND));
            let lines: Vec<&str> =
                [&program[..]].into_iter().chain(FOR_QUEUEING.into_iter().filter(is_missing)).collect();
            let task = replacement(&file, &format!("include {part};"), &script_line(&changes.server.program));
            offer_snippet(changes, &part, &lines.join("\n"), task);
        }
        None => {
            let task =
                format!("add `include {whole};` to a server block; that file says what it then serves");
            offer_snippet(changes, &whole, include_str!("../../shims/nginx.conf"), task);
        }
    }
}

/// We set fcgiwrap's options only if none of the operator's would be lost: `-c` and `-p` are both limits.
fn add_fcgiwrap_workers(changes: &mut Changes, workers: usize) {
    let text = slurp(FCGIWRAP_OPTIONS).unwrap_or_default();
    let options = ini_value(&text, "", "DAEMON_OPTS").unwrap_or_default();
    let has_no_others = ["", "-f"].contains(&options);
    let is_read = running::unit(&changes.server)
        .is_some_and(|unit| unit.property("EnvironmentFiles").contains(FCGIWRAP_OPTIONS));
    if has_no_others && is_read {
        // Debian's unit passes the options as a single argument.
        changes.push(add(FCGIWRAP_OPTIONS, '#', &format!("DAEMON_OPTS=\"-fc{workers}\"")));
    } else {
        changes.left.push(format!(
            "start fcgiwrap with -c {workers}, or set http.workers to its number if that is 8 or more"
        ));
    }
}

pub fn apache(changes: &mut Changes, setup: &Setup) {
    const USUAL_WORKERS: usize = 150;
    let files = servers::web_files(Software::Apache);
    let lines = files.iter().flat_map(|(_, text)| text.lines());
    let all =
        lines.filter_map(|line| line.trim().strip_prefix("MaxRequestWorkers")?.trim().parse().ok()).min();
    // The last third of Apache's workers is left to its other sites.
    bound_workers(changes, setup, (all.unwrap_or(USUAL_WORKERS) * 2 / 3).max(8));
    if changes.server.leads_to_us {
        return;
    }
    match changes.server.program.parent().filter(|folder| folder.is_absolute()) {
        // The operator's rules of access may be bound to that folder.
        Some(folder) => {
            let task = replacement(
                &changes.server.file,
                &changes.shims.to_string_lossy(),
                &folder.to_string_lossy(),
            );
            changes.left.push(format!("{task} everywhere, and let CGIDScriptTimeout be at least 930"));
        }
        None => {
            let folder = if Path::new("/etc/httpd").is_dir() { "/etc/httpd/conf" } else { "/etc/apache2" };
            let snippet = format!("{folder}/{SNIPPET}.conf");
            let task = format!(
                "add `Include {snippet}` to a virtual host; that file says what it needs and then serves"
            );
            offer_snippet(changes, &snippet, include_str!("../../shims/apache.conf"), task);
        }
    }
}

/// nginx takes a reload as done even if it has refused its config.
pub fn check_nginx() -> Result<()> {
    output_of(tool("nginx").arg("-t")).map(drop)
}

fn script_line(program: &Path) -> String {
    format!("fastcgi_param SCRIPT_FILENAME {};", program.display())
}

fn replacement(file: &Path, new: &str, old: &str) -> String {
    format!("in {}, put `{new}` in place of `{old}`", file.display())
}

/// The edit that undoes the one that `enable` has asked for, if that is yet to be made. `before` is the web server as
/// `enable` first found it.
pub fn edit_to_undo(before: &Server, shims: &Path) -> Option<String> {
    let had_its_own = before.program.is_absolute() && !before.leads_to_us;
    let gits_own = || Some(RealGit::on_path()?.exec_path()?.join(BACKEND));
    let original =
        if had_its_own { Some(before.program.clone()) } else { gits_own() }.unwrap_or(BACKEND.into());
    let includer_of = |name: &str| includer(before.software, Path::new(name));
    if let Some(file) = includer_of(&format!("{SNIPPET}.conf")) {
        return Some(format!(
            "take the line that includes {SNIPPET}.conf out of {}, or serve git there in your own way",
            file.display()
        ));
    }
    let text = slurp(&before.file).unwrap_or_default();
    if before.software == Software::Apache {
        let (ours, theirs) = (shims.to_string_lossy(), original.parent()?.to_string_lossy());
        let task = replacement(&before.file, &theirs, &ours);
        return (had_its_own && mentions(&text, &ours)).then(|| format!("{task} everywhere"));
    }
    let part = format!("{NGINX_SNIPPETS}/{SNIPPET}-backend.conf");
    if let Some(file) = includer_of(&part) {
        return Some(replacement(&file, &script_line(&original), &format!("include {part};")));
    }
    let runs_nothing = had_its_own && mentions(&text, "GIT_PROJECT_ROOT") && !mentions(&text, BACKEND);
    runs_nothing.then(|| {
        format!(
            "give git's location in {} its line back: `{}`",
            before.file.display(),
            script_line(&original)
        )
    })
}

fn bound_workers(changes: &mut Changes, setup: &Setup, workers: usize) {
    if setup.config.general.http_workers.is_none() {
        changes.share(own_config("http", &format!("http.workers = {workers}")));
    }
}

/// A server block is too varied to edit, so the `task` of including the snippet is the operator's.
fn offer_snippet(changes: &mut Changes, file: &str, text: &str, task: String) {
    if !Path::new(file).exists() {
        changes.push(add(file, '#', text.replace(USUAL_SHIMS, &changes.shims.to_string_lossy()).trim_end()));
    }
    if includer(changes.server.software, Path::new(file)).is_none() {
        changes.left.push(task);
    }
}

/// Takes back as much of a unit's sandbox as would shut the shim out or blind it.
pub fn open_sandbox(changes: &mut Changes, setup: &Setup) {
    let Some(unit) = running::unit(&changes.server) else { return };
    let general = &setup.config.general;
    let mut lines = Vec::new();
    if unit.property("ProtectSystem") == "strict" || !unit.property("ReadOnlyPaths").is_empty() {
        let usual = SYSTEM_FOLDERS.map(Path::new);
        let is_cache_in_tmp =
            general.cache.enabled && general.cache.dir.is_none() && unit.property("PrivateTmp") == "no";
        let chosen = [
            general.state_dir.as_deref(),
            general.history.dir.as_deref(),
            general.cache.dir.as_deref(),
            general.log.as_deref().and_then(Path::parent),
            is_cache_in_tmp.then_some(Path::new(var_tmp::PATH)),
        ];
        let open = unit.property("ReadWritePaths");
        let paths =
            usual.into_iter().chain(chosen.into_iter().flatten().filter(|path| !usual.contains(path)));
        // A dash tells systemd that the path need not exist.
        let entries = paths.map(|path| format!("-{}", path.display()));
        let missing: Vec<String> =
            entries.filter(|entry| is_plain(entry) && !open.split(' ').any(|known| known == entry)).collect();
        if !missing.is_empty() {
            lines.push(format!("ReadWritePaths={}", missing.join(" ")));
        }
    }
    if unit.property("ProcSubset") == "pid" {
        lines.push("ProcSubset=all".into());
    }
    // A filter that forbids one of these calls kills whoever lowers a priority.
    let calls = ["setpriority", "sched_setattr", "sched_setscheduler"];
    let filter = unit.property("SystemCallFilter");
    let is_deny_list = filter.starts_with('~');
    let is_listed = |call: &str| filter.split([' ', '~']).any(|listed| listed == call);
    let is_forbidden = |call: &&str| !filter.is_empty() && is_listed(call) == is_deny_list;
    let forbidden: Vec<&str> = calls.into_iter().filter(is_forbidden).collect();
    if !forbidden.is_empty() {
        lines.push(format!("SystemCallFilter={}", forbidden.join(" ")));
    }
    if !lines.is_empty() {
        changes.push(add(unit.drop_in(), '#', &format!("[Service]\n{}", lines.join("\n"))));
    }
}
