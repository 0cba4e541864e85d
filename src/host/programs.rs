//! Which other programs run here. This walks every process, so a shim does it at most once a minute.

use std::collections::BTreeMap;

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

use super::process::{self, executed_name};

fn processes() -> Option<System> {
    let mut system = System::new().ok()?;
    system.refresh_processes_specifics(
        ProcessesToUpdate::All,
        true,
        ProcessRefreshKind::nothing().without_tasks(),
    );
    Some(system)
}

/// How many Elasticsearch and OpenSearch processes there are.
pub fn search_engines() -> u64 {
    const ENGINES: [&str; 2] = ["elasticsearch", "opensearch"];
    let Some(mut system) = processes() else { return 0 };
    let named = |name: &str| -> Vec<Pid> {
        system.processes_by_exact_name(name.as_ref()).map(|process| process.pid()).collect()
    };
    let direct: usize = ENGINES.iter().map(|engine| named(engine).len()).sum();
    // Reading a command line can block on that process's memory, so only Java's are read.
    let java = named("java");
    let commands = ProcessRefreshKind::nothing().without_tasks().with_cmd(UpdateKind::Always);
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&java), true, commands);
    let is_engine =
        |word: &str| ENGINES.iter().any(|engine| word.contains(&format!("org.{engine}.bootstrap.")));
    let java = java.iter().filter_map(|&pid| system.process(pid));
    let in_java = java.filter(|process| process.cmd().iter().any(|word| is_engine(&word.to_string_lossy())));
    (direct + in_java.count()) as u64
}

/// For each running fcgiwrap, its process id and how many workers it has.
pub fn cgi_workers() -> BTreeMap<u32, usize> {
    let Some(system) = processes() else { return BTreeMap::new() };
    let all: Vec<_> = system.processes_by_exact_name("fcgiwrap".as_ref()).collect();
    let mut groups = BTreeMap::new();
    for process in &all {
        match process.parent().filter(|&parent| all.iter().any(|other| other.pid() == parent)) {
            Some(parent) => *groups.entry(parent.as_u32()).or_default() += 1,
            None => _ = groups.entry(process.pid().as_u32()).or_default(),
        }
    }
    // An fcgiwrap that does not prefork is its own only worker.
    groups.into_iter().map(|(pid, workers): (u32, usize)| (pid, workers.max(1))).collect()
}

/// This host's processes whose names start with one of `names`, oldest first. Any account can give a process any name.
pub fn named(names: &[&str]) -> Vec<u32> {
    let is_wanted =
        |pid: &u32| executed_name(*pid).is_some_and(|name| names.iter().any(|start| name.starts_with(start)));
    let mut found: Vec<u32> = process::of_this_host().filter(is_wanted).collect();
    found.sort_by_key(|&pid| (process::started(pid), pid));
    found
}

pub const FORGES: [&str; 2] = ["gitea", "forgejo"];

/// Every process that may be Gitea's or Forgejo's, including those that we may not look into.
pub fn forges() -> Vec<u32> {
    let is_a_forge =
        |pid: &u32| executed_name(*pid).is_some_and(|name| FORGES.iter().any(|part| name.contains(part)));
    process::all().into_iter().filter(is_a_forge).collect()
}
