//! Real git clients of a scratch server, each as if it came through sshd.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::{Command, Stdio};

use super::git::ALLOW_BARE;
use super::rig::Rig;
use crate::sys::process::in_own_session;
use crate::text::quote;

/// How clients reach the server side: through the shims, or straight.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub rig: &'a Rig,
    pub is_throttled: bool,
    pub config: Option<&'a Path>,
    pub pool: &'a str,
    /// Shell words to put before the service's command.
    pub wrapper: &'a str,
}

impl<'a> Access<'a> {
    pub fn plain(rig: &'a Rig) -> Self {
        Self { rig, is_throttled: false, config: None, pool: "unused", wrapper: "" }
    }

    /// The shell command that runs `service` our way, after `prefix`.
    fn service(&self, prefix: &str, service: &str) -> OsString {
        let command = if self.is_throttled {
            quote(self.rig.path(&format!("shims/git-{service}")).as_os_str().as_bytes())
        } else {
            [&quote(self.rig.git.as_os_str().as_bytes()), &b" "[..], service.as_bytes()].concat()
        };
        OsString::from_vec([format!("{prefix}{} ", self.wrapper).into_bytes(), command].concat())
    }

    /// `git clone`, which has no remote yet to take the service from.
    pub fn git_clone(&self, client: u32) -> Command {
        let mut git = self.git(client);
        git.args(["clone", "--quiet", "--no-local"]).arg(self.service("--upload-pack=", "upload-pack"));
        git
    }

    /// `program` in the rig's folder, in a process session of its own. Each `client` has its own address.
    fn command(&self, program: &Path, client: u32) -> Command {
        let mut command = self.rig.command(program, self.config, self.pool);
        let address = std::net::Ipv4Addr::from(0x7f01_0000 + client);
        command.env("SSH_CONNECTION", format!("{address} 1 127.0.0.1 22")).env_remove("SSH_TTY");
        command.current_dir(self.rig.path(""));
        in_own_session(&mut command);
        command
    }

    /// The server's side alone.
    pub fn upload_pack(&self, client: u32) -> Command {
        if self.is_throttled {
            return self.command(&self.rig.shim(), client);
        }
        let mut git = self.command(&self.rig.git, client);
        git.arg("upload-pack");
        git
    }

    pub fn git(&self, client: u32) -> Command {
        let mut git = self.command(&self.rig.git, client);
        git.arg("-c").arg(self.service("remote.origin.uploadpack=", "upload-pack"));
        git.arg("-c").arg(self.service("remote.origin.receivepack=", "receive-pack"));
        git.args(ALLOW_BARE)
            .args(["-c", "maintenance.auto=false"])
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        git
    }
}
