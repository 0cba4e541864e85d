//! Having a server take up a change, in this host's way.

use anyhow::Result;

use crate::host::running;
use crate::host::servers::{Server, Software};
use crate::host::systemd::Unit;
use crate::host::tools::{output_of, tool};

pub struct Reload {
    /// Such as "reload sshd".
    pub task: String,
    /// `None` if only the operator knows how.
    pub command: Option<Vec<String>>,
    /// Whether it ends the requests that are running.
    pub is_a_restart: bool,
}

fn words(words: &[&str]) -> Option<Vec<String>> {
    Some(words.iter().map(|&word| word.into()).collect())
}

impl Reload {
    pub fn of_systemd() -> Self {
        let command = words(&["systemctl", "daemon-reload"]);
        Self { task: "have systemd read its units".into(), command, is_a_restart: false }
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
        Some(Self { task: format!("reload {name}"), command, is_a_restart: false })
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
        let command = running::unit(server).and_then(|Unit(unit)| match server.software {
            // With a fault in its config, Apache would stop and not start again.
            Software::Apache => {
                words(&["sh", "-c", "apachectl configtest && systemctl restart \"$0\"", &unit])
            }
            _ => words(&["systemctl", "restart", &unit]),
        });
        Some(Self { task: format!("restart {name}"), command, is_a_restart: true })
    }

    pub fn describe(&self) -> String {
        let command = self.command.iter().flatten().map(String::as_str);
        let cost = if self.is_a_restart { ", which ends its running requests" } else { "" };
        format!("Then {}{cost}: {}", self.task, shlex::try_join(command).unwrap_or_default())
    }

    pub fn run(&self) -> Result<()> {
        let Some([program, arguments @ ..]) = self.command.as_deref() else { return Ok(()) };
        output_of(tool(program).args(arguments)).map(drop)
    }
}
