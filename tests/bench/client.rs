//! Clients that cost next to nothing: they send a ready request and throw the answer away.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use git_throttle::load::{Access, Rig, git};

pub struct Repo {
    pub path: PathBuf,
    tip: String,
    /// Five commits before the tip.
    recent: String,
}

fn packet(text: &str) -> String {
    format!("{:04x}{text}\n", text.len() + 5)
}

impl Repo {
    pub fn at(rig: &Rig, path: PathBuf) -> Result<Self> {
        let commit = |name: &str| git(&rig.git, &path, &["rev-parse", name]);
        Ok(Self { tip: commit("HEAD")?, recent: commit("HEAD~5")?, path })
    }

    fn request(&self, haves: &str) -> String {
        let want = format!("want {} side-band-64k thin-pack ofs-delta include-tag no-progress", self.tip);
        format!("{}0000{haves}{}", packet(&want), packet("done"))
    }

    pub fn clone_request(&self) -> String {
        self.request("")
    }

    pub fn small_request(&self) -> String {
        self.request(&packet(&format!("have {}", self.recent)))
    }
}

/// The server's side of a fetch by the client with this `number`.
pub fn serve(access: &Access, number: u32, repo: &Repo) -> Command {
    let mut server = access.upload_pack(number);
    server.arg(&repo.path).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    server
}

/// Sends `request` and reads the reply, at no more than `bytes_per_second` once the pack flows.
/// Time in which the server sends nothing earns no credit, as on a real link.
pub fn fetch(server: &mut Child, request: &str, bytes_per_second: Option<f64>) -> bool {
    let (Some(mut input), Some(mut output)) = (server.stdin.take(), server.stdout.take()) else {
        return false;
    };
    if input.write_all(request.as_bytes()).is_err() {
        return false;
    }
    let mut buffer = vec![0; 65536];
    let mut free_at = Instant::now();
    loop {
        match (output.read(&mut buffer), bytes_per_second) {
            (Ok(0), _) => return true,
            (Err(_), _) => return false,
            (Ok(length), Some(rate)) => {
                let slack = Duration::from_millis(20);
                free_at = free_at.max(Instant::now() - slack) + Duration::from_secs_f64(length as f64 / rate);
                std::thread::sleep(free_at.saturating_duration_since(Instant::now()));
            }
            (Ok(_), None) => {}
        }
    }
}
