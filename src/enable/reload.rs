//! Having a server take up a change, in this host's way.

use std::io::{self, Seek};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::host::running;
use crate::host::servers::{Server, Software};
use crate::host::systemd::Unit;
use crate::host::tools::tool;
use crate::sys::process::in_own_session;

/// How long a server may take to come back, and how long its old processes may go on answering.
pub const STARTS_WITHIN: Duration = Duration::from_secs(120);
pub const CHANGES_WITHIN: Duration = Duration::from_secs(5);
const READS_WITHIN: Duration = Duration::from_secs(10);

pub struct Reload {
    /// Such as "reload sshd".
    pub task: String,
    /// `None` if only the operator knows how.
    pub command: Option<Vec<String>>,
    /// Whether it ends the requests that are running.
    pub is_a_restart: bool,
    /// The server that reads its config some time after the command has returned.
    reader: Option<Software>,
}

fn words(words: &[&str]) -> Option<Vec<String>> {
    Some(words.iter().map(|&word| word.into()).collect())
}

impl Reload {
    pub fn of_systemd() -> Self {
        let command = words(&["systemctl", "daemon-reload"]);
        Self { task: "have systemd read its units".into(), command, is_a_restart: false, reader: None }
    }

    /// Reloads sshd, nginx or Apache; `None` if that server is not running, and so will read its config when it starts.
    pub fn of_config(software: Software) -> Option<Self> {
        let master = running::master(software)?;
        let command = match Unit::of(master) {
            Some(Unit(unit)) => words(&["systemctl", "reload", &unit]),
            // A signal would end Apache if its config had a fault.
            None if software == Software::Apache => words(&["apachectl", "graceful"]),
            None => words(&["sh", "-c", &format!("kill -HUP {master}")]),
        };
        let name = if software.is_web() { software.name() } else { "sshd" };
        Some(Self { task: format!("reload {name}"), command, is_a_restart: false, reader: Some(software) })
    }

    /// Restarts the service that starts git, since its groups and sandbox are set only when it starts; `None` if it is
    /// not running.
    pub fn of_service(server: &Server) -> Option<Self> {
        running::worker(server)?;
        let name = match server.software {
            Software::Gitea => "Gitea or Forgejo",
            Software::Nginx => "fcgiwrap",
            _ => "apache",
        };
        let command = match (running::unit(server), server.software) {
            // With a fault in its config, Apache would stop and not start again.
            (Some(Unit(unit)), Software::Apache) => {
                words(&["sh", "-c", "apachectl configtest && systemctl restart \"$0\"", &unit])
            }
            (Some(Unit(unit)), _) => words(&["systemctl", "restart", &unit]),
            (None, Software::Gitea) => {
                running::init_script_of_forge().and_then(|script| words(&[script.to_str()?, "restart"]))
            }
            (None, _) => None,
        };
        Some(Self { task: format!("restart {name}"), command, is_a_restart: true, reader: None })
    }

    /// Restarts Apache where that can be done, and reloads it otherwise.
    pub fn of_apache(server: &Server) -> Option<Self> {
        Self::of_service(server)
            .filter(|restart| restart.command.is_some())
            .or_else(|| Self::of_config(Software::Apache))
    }

    pub fn describe(&self) -> String {
        let command = self.command.iter().flatten().map(String::as_str);
        let cost = if self.is_a_restart { ", which ends its running requests" } else { "" };
        format!("Then {}{cost}: {}", self.task, shlex::try_join(command).unwrap_or_default())
    }

    pub fn run(&self) -> Result<()> {
        let Some([program, arguments @ ..]) = self.command.as_deref() else { return Ok(()) };
        // A daemon that the command starts would keep a pipe open.
        let mut said = tempfile::tempfile()?;
        let mut command = tool(program);
        in_own_session(command.args(arguments).stdout(said.try_clone()?).stderr(said.try_clone()?));
        if !command.status().with_context(|| format!("cannot run {program}"))?.success() {
            said.rewind()?;
            bail!("cannot {}: {}", self.task, io::read_to_string(said).unwrap_or_default().trim());
        }
        let started = Instant::now();
        let is_reading = |software| running::master(software).is_none() || running::master_is_stale(software);
        while self.reader.is_some_and(is_reading) && started.elapsed() < READS_WITHIN {
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }
}
