//! Clients that cost next to nothing: they send a ready request and throw the answer away.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::Result;
use git_throttle::load::{Access, Rig, git};

pub struct Repo {
    pub path: PathBuf,
    tip: String,
}

fn packet(text: &str) -> String {
    format!("{:04x}{text}\n", text.len() + 5)
}

impl Repo {
    pub fn at(rig: &Rig, path: PathBuf) -> Result<Self> {
        Ok(Self { tip: git(&rig.git, &path, &["rev-parse", "HEAD"])?, path })
    }

    pub fn clone_request(&self) -> String {
        let want = format!("want {} side-band-64k thin-pack ofs-delta include-tag no-progress", self.tip);
        format!("{}0000{}", packet(&want), packet("done"))
    }

    pub fn clone_request_in_protocol_2(&self) -> String {
        let arguments = ["thin-pack", "ofs-delta", "no-progress", &format!("want {}", self.tip), "done"];
        format!("{}0001{}0000", packet("command=fetch"), arguments.map(packet).concat())
    }
}

/// The server's side of a fetch by the client with this `number`.
pub fn serve(access: &Access, number: u32, repo: &Repo) -> Command {
    let mut server = access.upload_pack(number);
    server.arg(&repo.path).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    server
}

/// Sends `request` and reads the reply.
pub fn fetch(server: &mut Child, request: &str) -> bool {
    let (Some(mut input), Some(output)) = (server.stdin.take(), server.stdout.take()) else {
        return false;
    };
    let mut output = io::BufReader::with_capacity(65536, output);
    input.write_all(request.as_bytes()).is_ok() && io::copy(&mut output, &mut io::sink()).is_ok()
}
