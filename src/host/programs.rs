//! Which other programs run here. This walks every process, so a shim does it at most once a minute.

use std::collections::BTreeMap;

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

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
    let named =
        |name: &str| system.processes_by_exact_name(name.as_ref()).map(|process| process.pid()).collect();
    let direct: usize = ENGINES.iter().map(|engine| Vec::len(&named(engine))).sum();
    // Reading a command line can block on that process's memory, so only Java's are read.
    let java: Vec<Pid> = named("java");
    let commands = ProcessRefreshKind::nothing().without_tasks().with_cmd(UpdateKind::Always);
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&java), true, commands);
    let is_engine =
        |word: &str| ENGINES.iter().any(|engine| word.contains(&format!("org.{engine}.bootstrap.")));
    let java = java.iter().filter_map(|&pid| system.process(pid));
    (direct
        + java.filter(|process| process.cmd().iter().any(|word| is_engine(&word.to_string_lossy()))).count())
        as u64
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
    // One that does not prefork is its own only worker.
    groups.into_iter().map(|(pid, workers): (u32, usize)| (pid, workers.max(1))).collect()
}

/// A running Gitea or Forgejo.
pub struct Forge {
    pub command: Vec<String>,
    pub age_seconds: u64,
}

pub fn forges() -> Vec<Forge> {
    let Some(system) = processes() else { return Vec::new() };
    let named = ["gitea", "forgejo"]
        .into_iter()
        .flat_map(|name| system.processes_by_name(name.as_ref()).collect::<Vec<_>>());
    named
        .map(|forge| Forge {
            command: super::process::command(forge.pid().as_u32()),
            age_seconds: forge.run_time(),
        })
        .collect()
}
